"""Checks the parallel sizes against the number of ranks and the model. It does not import Megatron."""

import math
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version

from packaging.version import Version

from nemo_mwpo.config.overrides import as_typed
from nemo_mwpo.config.settings import ParallelSettings, ParallelSizes
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.sizes import SplitLimits

SAVE_MEMORY = (
    "Set a lower device_memory, so that the plan leaves more room. Or set train.recompute=true "
    "train.recompute_layers=null, lower train.micro_batch_tokens, or split or shard the model further."
)
OLDEST_TORCH_FOR_SHARDING = "2.11"


def data_parallel_size(parallel: ParallelSizes, ranks: int) -> int:
    """Returns the data-parallel size. Raises `UserError` if the parallel sizes do not divide ``ranks``."""
    replica = parallel.tensor * parallel.pipeline * parallel.context
    if ranks % replica:
        raise UserError(
            f"parallel.tensor={parallel.tensor} × parallel.pipeline={parallel.pipeline} × "
            f"parallel.context={parallel.context} needs a multiple of {replica} ranks, and there are {ranks}. "
            "Set devices, or start more."
        )
    stage = ranks // parallel.pipeline
    if stage % (parallel.expert * parallel.expert_tensor):
        needed = math.lcm(replica, parallel.pipeline * parallel.expert * parallel.expert_tensor)
        raise UserError(
            f"parallel.expert={parallel.expert} × parallel.expert_tensor={parallel.expert_tensor} spreads the experts "
            f"over the ranks of a pipeline stage, and there are {stage}. Start a multiple of {needed} ranks, or lower "
            f"parallel.expert to a divisor of {stage // parallel.expert_tensor}."
        )
    if ranks % parallel.shards:
        raise UserError(
            f"parallel.shard_group={parallel.shards} does not divide the number of ranks, {ranks}. Choose from "
            f"{_listed(divisors_of(ranks))}, or set it to null."
        )
    return ranks // replica


@cache
def torch_can_shard() -> bool:
    """Returns whether the installed torch has all that the engine needs of FSDP2."""
    return Version(version("torch")).release >= Version(OLDEST_TORCH_FOR_SHARDING).release


def check_sharding(models: Mapping[str, SplitLimits | None], parallel: ParallelSettings) -> None:
    """Raises `UserError` if the settings ask for sharding where it cannot be had. None marks a transformers model."""
    if not parallel.asks_for_sharding:
        return
    keys = [key for key in ("shard_weights", "shard_group") if getattr(parallel, key)]
    given = " ".join(f"parallel.{key}={as_typed(getattr(parallel, key))}" for key in keys)
    unset = " ".join(f"parallel.{key}=null" for key in keys)
    if None not in models.values():
        raise UserError(
            f"{given} is for a model that runs through transformers, and this job runs {' and '.join(models)} in the "
            f"megatron implementation. Set {unset}: parallel.tensor, parallel.pipeline and parallel.expert split such "
            "a model, and are planned if unset. Or set model.implementation=transformers."
        )
    if not torch_can_shard():
        raise UserError(
            f"{given} needs torch {OLDEST_TORCH_FOR_SHARDING} or later, and this environment has {version('torch')}. "
            f"Upgrade it, or set {unset}."
        )


def check_split(models: Mapping[str, SplitLimits | None], parallel: ParallelSizes) -> None:
    """Raises `UserError` unless every model can take these parallel sizes. None means that it cannot be split."""
    for name, limits in models.items():
        if limits is None:
            _check_unsplit(name, parallel)
    for name, limits in models.items():
        if limits is not None:
            _check_limits(name, limits, parallel)
    # Expert parallelism is allowed if either the model or its reference has experts.
    if parallel.expert > 1 and not any(limits and limits.experts for limits in models.values()):
        raise UserError(f"{' and '.join(models)}: there are no experts to spread. Set parallel.expert=1.")


def _check_limits(name: str, model: SplitLimits, parallel: ParallelSizes) -> None:
    if model.experts:
        _check_divides("expert", parallel.expert, {"experts": model.experts}, name, divisors_of(model.experts))
    if model.expert_units:
        fits = divisors_of(math.gcd(model.expert_units, parallel.tensor))
        _check_divides(
            "expert_tensor", parallel.expert_tensor, {"units in each expert": model.expert_units}, name, fits
        )
    _check_tensor(name, model, parallel.tensor)
    if groups := model.recurrent_groups:
        sizes = {"groups of recurrent heads on each tensor-parallel rank": groups // parallel.tensor}
        _check_divides("context", parallel.context, sizes, name, divisors_of(groups // parallel.tensor))
    stages = parallel.pipeline * parallel.chunks
    if stages > model.layers:
        raise UserError(
            f"parallel.pipeline × parallel.virtual_pipeline makes {stages} stages, "
            f"but {name} has only {model.layers} layers. Set parallel.pipeline={min(parallel.pipeline, model.layers)} "
            "parallel.virtual_pipeline=null."
        )


def _check_tensor(name: str, model: SplitLimits, ranks: int) -> None:
    def unsuited_heads(size: int) -> list[int]:
        return [heads for heads in model.kv_heads if heads % size and size % heads]

    fits = [size for size in divisors_of(math.gcd(*model.tensor.values())) if not unsuited_heads(size)]
    if heads := unsuited_heads(ranks):
        raise UserError(
            f"parallel.tensor={ranks} neither divides the {heads[0]} key-value heads of {name}, nor is a "
            f"multiple of them. Choose from {_listed(fits)}."
        )
    _check_divides("tensor", ranks, model.tensor, name, fits)


def _check_unsplit(name: str, parallel: ParallelSizes) -> None:
    """Refuses any model parallelism, for a model that runs through transformers."""
    sizes = {key: getattr(parallel, key) for key in ("tensor", "pipeline", "context", "expert")}
    split = [key for key, size in sizes.items() if size > 1]
    if not split:
        return
    given = " ".join(f"parallel.{key}={sizes[key]}" for key in split)
    fixes = [f"parallel.{key}=1" for key in split]
    if parallel.sequence:
        fixes.append("parallel.sequence=false")
    if parallel.chunks > 1:
        fixes.append("parallel.virtual_pipeline=null")
    raise UserError(
        f"{name} runs through transformers, so it cannot take {given}. Set {' '.join(fixes)}. To save memory, "
        "parallel.shard_weights=true shards its weights over the ranks, and is planned if unset."
    )


def _check_divides(key: str, ranks: int, sizes: Mapping[str, int], name: str, fits: list[int]) -> None:
    for what, size in sizes.items():
        if size % ranks:
            raise UserError(
                f"parallel.{key}={ranks} does not divide the {size} {what} of {name}. Choose from {_listed(fits)}."
            )


def divisors_of(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
