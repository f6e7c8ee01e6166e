"""One training step (loss, gradients, update and metrics), and the dry run that shows that a step fits in memory."""

import time

import numpy as np
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.data.batches.micro_batches import fill
from nemo_mwpo.data.batches.order import heaviest
from nemo_mwpo.engine.layout.checks import SAVE_MEMORY
from nemo_mwpo.engine.optimizer.base import Optimizer
from nemo_mwpo.engine.parallel.groups import score_groups
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.engine.scored_set import ScoredSet
from nemo_mwpo.engine.training.reference import Reference
from nemo_mwpo.runs.records import Records
from nemo_mwpo.runs.stopping import dry_run_guard, within_memory
from nemo_mwpo.scoring.fixed_scores import check_finite
from nemo_mwpo.scoring.metrics import Columns, Metrics, global_totals, means, no_scores, not_finite


def take_step(
    optimizer: Optimizer, data: ScoredSet, reference: Reference, records: Records, step: int, rate: float
) -> Metrics:
    """Takes step number ``step``, counted from 1, at the learning rate ``rate``. Logs and returns its metrics."""
    started = time.perf_counter()
    with within_memory(f"Step {step}", f"{SAVE_MEMORY} The run then resumes from its last checkpoint."):
        reference.prepare_step(data, step - 1)
        optimizer.zero_gradients()
        metrics = _accumulate_gradients(optimizer.policy, data, step - 1)
        metrics |= {"grad_norm": optimizer.step(step, rate), "lr": rate}
    return records.log(step, "train", metrics, started)


def _accumulate_gradients(policy: Policy, data: ScoredSet, step: int) -> Metrics:
    """Runs the forward and backward passes for the mean loss of the batch after ``step``, and returns its metrics."""
    indices = data.batches[step]
    mismatched = data.mismatched_log_ratio(policy, step)
    examples = data.pairs.examples(indices)
    micro_batches = policy.micro_batches(examples)
    # The schedule divides by the number of micro-batches and multiplies by the context-parallel size; gradients
    # are then averaged over the data- and context-parallel ranks. This leaves one division, by the step's pairs.
    scale = len(micro_batches) * policy.batcher.ranks / len(indices)

    def loss(micro_batch: np.ndarray, sums: Tensor, tokens: Tensor) -> tuple[Tensor, Columns]:
        scores = data.scores(indices[micro_batch], sums, tokens, mismatched)
        columns = data.columns(indices[micro_batch], scores)
        return scale * columns["loss"].sum(), {name: column.detach() for name, column in columns.items()}

    results = policy.run(examples, micro_batches, loss, forward_only=False)
    # Only the last pipeline stage has results. The others need the metrics' names to take part in the all-reduce.
    empty = data.columns(indices[:0], no_scores(current_backend().device, bool(data.reference)))
    local_indices = [indices[micro_batch].tolist() for micro_batch in micro_batches]
    totals, failed_pair = global_totals([empty, *results], local_indices, score_groups())
    if failed_pair is not None:
        # One pair's NaN can spread within a micro-batch. `Policy.score` finds the pair at fault.
        check_finite(data.pairs, indices, policy.score(examples), step)
        raise not_finite(data.pairs.place(failed_pair), step)
    return means(totals) | {"expert_load": policy.model.take_expert_load()}


def dry_run(optimizer: Optimizer, data: ScoredSet, step: int) -> None:
    """Runs the longest micro-batch after ``step`` forward and backward, so that a job runs out of memory early."""
    policy = optimizer.policy
    indices = _longest_micro_batch(policy, data, step)
    # The first stage holds the activations of one micro-batch for each stage.
    micro_batches = [np.arange(len(indices))] * policy.parallel.pipeline
    with dry_run_guard(f"micro-batch (with {data.pairs.place(indices[0])})", SAVE_MEMORY):
        optimizer.zero_gradients()
        examples = data.pairs.examples(indices)
        policy.run(examples, micro_batches, lambda _, sums, __: (sums.sum(), None), forward_only=False)
    policy.model.take_expert_load()  # This resets the count.
    # After a backward pass Megatron expects new weights, and would all-gather them during the reference's pass.
    optimizer.gather_weights()


def _longest_micro_batch(policy: Policy, data: ScoredSet, step: int) -> np.ndarray:
    """Returns the pairs of the micro-batch with the most tokens, on any rank, in the largest batches after ``step``."""
    longest = np.arange(0)
    most_tokens = 0
    for batch in heaviest(data.pairs, data.batches[step:]):
        tree = policy.tree(data.pairs.examples(batch))
        for rank_pairs in policy.batcher.shares(tree):
            for micro_batch in fill(tree, rank_pairs, policy.batcher.tokens):
                if micro_batch.tokens > most_tokens:
                    longest, most_tokens = batch[micro_batch.pairs], micro_batch.tokens
    return longest
