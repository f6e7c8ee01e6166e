"""Describes a LoRA adapter, by the names that parameters have in a loaded transformers model, as PEFT does.

The factors A and B are called ``down`` and ``up``. An adapter adds ``scale × B A`` to each matrix that it targets.
"""

import functools
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nemo_mwpo.cache import digest_of
from nemo_mwpo.errors import UserError, suggest
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.lora import merge

Factors = tuple[Tensor, Tensor]  # A as [experts, rank, inputs], and B as [experts, outputs, rank]
# If lora.targets names all the parts of a fused matrix, it means that matrix.
_FUSED = {"gate_up_proj": {"gate_proj", "up_proj"}, "qkv_proj": {"q_proj", "k_proj", "v_proj"}}


@dataclass(frozen=True)
class Parameter:
    """Describes one parameter of a transformers model, without its values."""

    name: str
    shape: tuple[int, ...]  # With three dimensions, it holds all of a layer's experts.
    is_linear: bool = False  # a linear layer of a block that LoRA can adapt: no router, and not tied
    transposed: bool = False  # stored as [inputs, outputs]
    is_tied: bool = False  # to another parameter, from which it cannot be separated

    @property
    def module(self) -> str:
        """The name by which PEFT knows the parameter's layer."""
        return self.name.removesuffix(".weight")

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of experts, outputs and inputs. A plain matrix has one expert."""
        experts, first, second = (1, *self.shape)[-3:]
        return (experts, second, first) if self.transposed else (experts, first, second)

    def oriented(self, values: Tensor) -> Tensor:
        """Returns a view of the parameter's values as ``[..., outputs, inputs]``, or the reverse."""
        return values.mT if self.transposed else values


@dataclass(frozen=True)
class Target:
    """A parameter that an adapter changes, with the rank and scale of that change."""

    parameter: Parameter
    rank: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. ``factors`` returns a target's A and B, so a new adapter's need not be in memory at once."""

    targets: Mapping[str, Target]  # by the parameter's name
    factors: Callable[[Target], Factors]
    config: Json  # adapter_config.json
    replaced: Mapping[str, Tensor] = field(default_factory=dict)  # whole parameters, such as modules_to_save
    _rounded: dict[tuple[str, torch.dtype], Tensor] = field(default_factory=dict, init=False, repr=False)

    def summary(self) -> str:
        """Returns a line that identifies the adapter's shape. Checkpoints store it."""
        targets = sorted((name, target.rank, target.scale) for name, target in self.targets.items())
        rank, alpha = self.config.get("r"), self.config.get("lora_alpha")
        return f"rank {rank}, alpha {alpha}, {len(targets)} matrices ({digest_of(targets)})"

    def changes(self, name: str) -> bool:
        """Returns whether the adapter targets or replaces the parameter."""
        return name in self.targets or name in self.replaced

    def replacement(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns one of ``replaced`` in ``dtype``. It is cached, since a native model asks once for each part."""
        if (name, dtype) not in self._rounded:
            self._rounded[name, dtype] = merge.rounded(name, self.replaced[name], dtype)
        return self._rounded[name, dtype]

    def merged(self, target: Target, expert: int, rows: slice, base: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns ``base`` with the adapter merged in. It is ``[outputs, inputs]``, for some ``rows`` of an expert."""
        down, up = (factor[expert] for factor in self.factors(target))
        row_numbers = range(len(up))[rows]
        # In float32, the last bit of a result may depend on the matmul's shape, and so could the rounding.
        down, up = down.double(), target.scale * up[rows].double()
        name = f"{target.parameter.name}/{expert}"
        return merge.merged(name, base, lambda block: (up[block] @ down).float(), dtype, row_numbers)

    def merge_into(self, name: str, parameter: Tensor) -> None:
        """Merges the adapter into a whole parameter of a transformers model, in place."""
        if name in self.replaced:
            parameter.copy_(self.replacement(name, parameter.dtype))
        if target := self.targets.get(name):
            matrices = target.parameter.oriented(parameter)
            for expert, matrix in enumerate(matrices if matrices.dim() == 3 else [matrices]):
                matrix.copy_(self.merged(target, expert, slice(None), matrix, parameter.dtype))


def delta(target: Target, down: Tensor, up: Tensor) -> Tensor:
    """Returns what the adapter adds to the target's parameter, in that parameter's shape, or to one expert of it."""
    change = target.parameter.oriented(target.scale * up @ down)
    return change if len(target.parameter.shape) == 3 else change[0]


def new_adapter(
    parameters: Collection[Parameter], rank: int, alpha: float, names: Collection[str] | None, seed: int
) -> Adapter:
    """Returns an adapter with a random A and a zero B, so that it changes nothing yet.

    ``names`` are the ends of the names of the layers to adapt. By default it adapts every linear layer of the blocks
    but routers, layers that share a weight, and Mamba's dt_proj and out_proj. Each of the model's own matrices has its
    own factors: q, k and v in a Llama, qkv_proj in Phi-3, and each expert's gate_up_proj and down_proj.

    The values of A depend only on ``seed`` and the parameter's name, and so are the same at any layout.
    """
    chosen = _choose_targets(parameters, names)

    @functools.lru_cache(maxsize=4)  # Each expert of a layer asks for the same target.
    def factors(target: Target) -> Factors:
        experts, outputs, inputs = target.parameter.sizes
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {target.parameter.name}".encode()))
        down = torch.empty(experts, rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        return down, torch.zeros(experts, outputs, rank)

    matrices = [parameter for parameter in chosen if len(parameter.shape) == 2]
    stacked_experts = [parameter.name for parameter in chosen if len(parameter.shape) == 3]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if float(alpha).is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(matrix.transposed for matrix in matrices),
        "target_modules": _target_modules([matrix.module for matrix in matrices], parameters),
    }
    if stacked_experts:
        config["target_parameters"] = stacked_experts
    targets = {parameter.name: Target(parameter, rank, alpha / rank) for parameter in chosen}
    return Adapter(targets, factors, config)


def _choose_targets(parameters: Collection[Parameter], names: Collection[str] | None) -> list[Parameter]:
    """Returns the linear layers that ``names`` select, or all of them if there are no names."""
    linear = [parameter for parameter in parameters if parameter.is_linear]

    def exists(name: str) -> bool:
        return any(is_named(parameter, name) for parameter in linear)

    for fused, parts in _FUSED.items():
        if names and parts <= set(names) and exists(fused):
            names = [name for name in names if name not in parts or exists(name)] + [fused]
    for name in names or ():
        if not exists(name):
            known = sorted({parameter.module.rpartition(".")[2] for parameter in linear})
            raise UserError(
                f"lora.targets has {name}, and no linear layer of the model's blocks is called so."
                f"{suggest(name, known)} Choose from {', '.join(known)}."
            )
    chosen = [parameter for parameter in linear if not names or any(is_named(parameter, name) for name in names)]
    if not chosen:
        raise UserError("The model's blocks have no linear layer to adapt. Set lora.rank=null to train it in full.")
    return chosen


def is_named(parameter: Parameter, name: str) -> bool:
    """Returns whether the name of the parameter's layer ends with ``name``, as PEFT matches it."""
    return bool(re.search(rf"(^|\.){re.escape(name)}$", parameter.module))


def _target_modules(modules: list[str], parameters: Collection[Parameter]) -> list[str]:
    """Returns short names such as q_proj if PEFT would match only ``modules`` with them, and else the full names.

    PEFT would apply short names to stacked experts too, and to a multimodal model's towers, which a native model's
    ``parameters`` leave out.
    """
    if any(".language_model." in module for module in modules):
        return modules
    short_names = {module.rpartition(".")[2] for module in modules}
    matched = {
        parameter.module
        for parameter in parameters
        if parameter.module.rpartition(".")[2] in short_names or len(parameter.shape) == 3
    }
    return sorted(short_names) if matched == set(modules) else modules
