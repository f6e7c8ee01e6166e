"""The dry run, which makes a job that does not fit in memory fail at its start."""

import math

import numpy as np
import torch

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.host_memory import free_host_memory
from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.data.batches.micro_batches import fill
from nemo_mwpo.data.batches.order import heaviest
from nemo_mwpo.data.tokens.pairs import Example
from nemo_mwpo.engine.job import Job
from nemo_mwpo.engine.layout.checks import SAVE_MEMORY
from nemo_mwpo.engine.optimizer.base import Optimizer
from nemo_mwpo.engine.parallel.groups import score_groups
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.engine.scored_set import ScoredSet
from nemo_mwpo.runs.memory import dry_run_guard

_SAFE_FILL = 0.5  # of the free memory. A native model's estimate has been at most 10% too low.


def needs_dry_run(job: Job) -> bool:
    """Returns False for a job on the CPU that has ample memory on every node, since a micro-batch takes seconds there.

    On an accelerator it costs little, and also opens the communicators and checks the kernels. This is a collective.
    """
    layout, machine = job.layout, job.layout.setup.machine
    if not (machine.profile.is_host and layout.model.has_exact_activations):
        return True
    return any(job.world.gather(machine.devices * layout.memory.total > _SAFE_FILL * free_host_memory()))


def dry_run(optimizer: Optimizer, data: ScoredSet, step: int) -> None:
    """Runs the longest micro-batch after ``step`` forward and backward, as many times as a step holds at once."""
    policy = optimizer.policy
    indices, most_in_a_step = _longest_micro_batch(policy, data, step)
    # The first stage holds one micro-batch for each stage, or up to two if the stages are interleaved.
    in_flight = policy.parallel.pipeline * (2 if policy.parallel.chunks > 1 else 1)
    with dry_run_guard(f"micro-batch (with {data.pairs.place(indices[0])})", SAVE_MEMORY):
        if policy.world.size > 1:
            _open_communicators(optimizer)
        _run(optimizer, data.pairs.examples(indices), min(in_flight, most_in_a_step))
    policy.model.take_expert_load()  # This resets the count.


def _open_communicators(optimizer: Optimizer) -> None:
    """Makes each of a step's collectives, without any pairs.

    NCCL allocates a group's buffers at its first use, and cannot take the memory that torch has cached by then.
    """
    policy = optimizer.policy
    _run(optimizer, [], policy.batcher.multiple)
    policy.model.take_expert_load()
    for group in (*score_groups(), torch.distributed.group.WORLD):
        all_reduce(torch.zeros(1, device=current_backend().device), group)


def _run(optimizer: Optimizer, examples: list[Example], times: int) -> None:
    """Takes a step on one micro-batch, repeated some ``times``, without its update."""
    micro_batches = [np.arange(len(examples))] * times
    optimizer.zero_gradients()
    optimizer.policy.run(examples, micro_batches, lambda _, sums, __: (sums.sum(), None), forward_only=False)
    optimizer.gradients()
    # After a backward pass Megatron expects new weights, and would all-gather them during the reference's pass.
    optimizer.gather_weights()


def _longest_micro_batch(policy: Policy, data: ScoredSet, step: int) -> tuple[np.ndarray, int]:
    """Returns the longest micro-batch of the largest steps after ``step``, and the most that a rank has in one."""
    batcher = policy.batcher
    longest = np.arange(0)
    most_tokens = count = 0
    for batch in heaviest(data.pairs, data.batches[step:]):
        tree = policy.tree(data.pairs.examples(batch))
        for rank_pairs in batcher.shares(tree):
            micro_batches = fill(tree, rank_pairs, batcher.tokens)
            count = max(count, len(micro_batches))
            for micro_batch in micro_batches:
                if micro_batch.tokens > most_tokens:
                    longest, most_tokens = batch[micro_batch.pairs], micro_batch.tokens
    return longest, math.ceil(count / batcher.multiple) * batcher.multiple
