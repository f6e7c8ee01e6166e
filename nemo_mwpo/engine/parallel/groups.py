"""Creates Megatron's process groups for a job's layout."""

import functools

import torch
from megatron.core import parallel_state, tensor_parallel

from nemo_mwpo.config.settings import ParallelSettings
from nemo_mwpo.patches.torch_process_groups import open_process_groups
from nemo_mwpo.scoring.sums import Group

_groups: list[torch.distributed.ProcessGroup] = []  # those that Megatron made for the current layout


def start_groups(parallel: ParallelSettings) -> None:
    """Creates Megatron's process groups for a layout, and destroys those of the layout before it."""
    split = parallel.split
    _start_groups(split.tensor, split.pipeline, split.chunks, split.context, split.expert, parallel.timeout_seconds)


@functools.lru_cache(maxsize=1)  # A sweep keeps its groups until the layout changes.
def _start_groups(tensor: int, pipeline: int, chunks: int, context: int, expert: int, timeout: float) -> None:
    parallel_state.destroy_model_parallel()  # It forgets most groups without destroying them.
    for group in _groups:
        if group in open_process_groups():
            torch.distributed.destroy_process_group(group)
    others = set(open_process_groups())
    parallel_state.initialize_model_parallel(
        tensor,
        pipeline,
        chunks if chunks > 1 else None,
        context_parallel_size=context,
        expert_model_parallel_size=expert,
        distributed_timeout_minutes=timeout / 60,
    )
    _groups[:] = [group for group in open_process_groups() if group not in others]
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is random, but Megatron forks its generators.


def score_groups() -> tuple[Group, Group]:
    """Returns the process groups over which to all-reduce the last pipeline stages' results, for all ranks to have."""
    return parallel_state.get_data_parallel_group(), parallel_state.get_pipeline_model_parallel_group()
