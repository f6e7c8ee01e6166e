"""Creates Megatron's process groups for a job's layout, and says which of them splits a weight."""

import functools
from dataclasses import replace

import torch
from megatron.core import parallel_state, tensor_parallel

from nemo_mwpo.cluster.collectives import Group
from nemo_mwpo.config.settings import ParallelSettings, ParallelSizes
from nemo_mwpo.models.sizes import OF_AN_EXPERT
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.patches.torch_process_groups import open_process_groups

_groups: list[torch.distributed.ProcessGroup] = []  # those that Megatron made for the current layout


def start_groups(parallel: ParallelSettings) -> None:
    """Creates Megatron's process groups for a layout, and destroys those of the layout before it."""
    _start_groups(replace(parallel.split, sequence=False, shards=1), parallel.timeout_seconds)  # Those need none.


@functools.lru_cache(maxsize=1)  # A sweep keeps its groups until the layout changes.
def _start_groups(split: ParallelSizes, timeout: float) -> None:
    parallel_state.destroy_model_parallel()  # It forgets most groups without destroying them.
    for group in _groups:
        if group in open_process_groups():
            torch.distributed.destroy_process_group(group)
    others = set(open_process_groups())
    parallel_state.initialize_model_parallel(
        split.tensor,
        split.pipeline,
        split.chunks if split.chunks > 1 else None,
        context_parallel_size=split.context,
        expert_model_parallel_size=split.expert,
        expert_tensor_parallel_size=split.expert_tensor,
        distributed_timeout_minutes=timeout / 60,
    )
    _groups[:] = [group for group in open_process_groups() if group not in others]
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is random, but Megatron forks its generators.


def tensor_group_of(weight: Weight) -> torch.distributed.ProcessGroup:
    """Returns the ranks that each hold a shard of ``weight``, or a copy if it is of a kind that is not split."""
    if OF_AN_EXPERT.search(weight.key):  # An adapter's factors have their matrix's name in theirs.
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()


def shard_of(weight: Weight) -> tuple[int, int]:
    """Returns this rank's place in `tensor_group_of` the weight, and the size of that group."""
    group = tensor_group_of(weight)
    return group.rank(), group.size()


def is_tensor_copy(weight: Weight) -> bool:
    """Returns whether an earlier rank of that group has the same values, and so counts and saves them."""
    return weight.split_dimension is None and tensor_group_of(weight).rank() > 0


def count_once_in_norm(weight: Weight, parameter: torch.nn.Parameter) -> None:
    """Tells Megatron whether this rank's ``parameter`` counts in the gradient norm.

    Without this flag it counts only the first tensor-parallel rank's, though the others have other shards or experts.
    """
    vars(parameter)["tensor_model_parallel"] = not is_tensor_copy(weight)


def score_groups() -> tuple[Group, Group]:
    """Returns the process groups over which to all-reduce the last pipeline stages' results, for all ranks to have."""
    # Without context parallelism the gradients' group has the same ranks, and using it saves a communicator.
    data = parallel_state.get_data_parallel_group(parallel_state.get_context_parallel_world_size() == 1)
    return data, parallel_state.get_pipeline_model_parallel_group()
