"""One training step: its loss, gradients, update and metrics."""

import time

import numpy as np
import torch
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.stopwatch import Stopwatch
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.engine.job import Job
from nemo_mwpo.engine.layout.checks import SAVE_MEMORY
from nemo_mwpo.engine.optimizer.base import Optimizer
from nemo_mwpo.engine.parallel.groups import score_groups
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.engine.scored_set import ScoredSet
from nemo_mwpo.engine.training.reference import Reference
from nemo_mwpo.runs.memory import within_memory
from nemo_mwpo.runs.speed import StepWork
from nemo_mwpo.scoring.fixed_scores import check_finite
from nemo_mwpo.scoring.metrics import Columns, Metrics, global_totals, means, not_finite


def take_step(optimizer: Optimizer, data: ScoredSet, reference: Reference, job: Job, step: int, rate: float) -> Metrics:
    """Takes step number ``step``, counted from 1, at the learning rate ``rate``. Logs and returns its metrics."""
    started = time.perf_counter()
    policy, indices = optimizer.policy, data.batches[step - 1]
    tree = policy.tree(data.pairs.examples(indices))
    forward_passes = Stopwatch(current_backend().record_event)
    with within_memory(f"Step {step}", f"{SAVE_MEMORY} The run then resumes from its last checkpoint."):
        reference.prepare_step(data, step - 1)
        optimizer.zero_gradients()
        metrics = _accumulate_gradients(policy, data, step - 1, tree, forward_passes)
        metrics |= {"grad_norm": optimizer.step(step, rate), "lr": rate}
    # The device is still busy with the update while the host counts.
    work = StepWork(tree.sequence_tokens, job.layout.ideal_seconds(tree), forward_passes.seconds())
    return job.records.log(step, "train", metrics, started, work)


def _accumulate_gradients(policy: Policy, data: ScoredSet, step: int, tree: Tree, stopwatch: Stopwatch) -> Metrics:
    """Runs the forward and backward passes for the mean loss of the batch after ``step``, and returns its metrics.

    ``tree`` has the batch's pairs.
    """
    indices, examples = data.batches[step], tree.examples
    mismatched = data.mismatched_log_ratio(policy, step)
    micro_batches = policy.micro_batches(tree)
    # The schedule divides by the number of micro-batches and multiplies by the context-parallel size; gradients
    # are then averaged over the data- and context-parallel ranks. This leaves one division, by the step's pairs.
    scale = len(micro_batches) * policy.batcher.ranks / len(indices)

    def loss(micro_batch: np.ndarray, sums: Tensor, tokens: Tensor) -> tuple[Tensor, Columns]:
        scores = data.scores(indices[micro_batch], sums, tokens, indices, mismatched)
        columns = data.columns(indices[micro_batch], scores)
        return scale * columns["loss"].sum(), {name: column.detach() for name, column in columns.items()}

    results = policy.run(examples, micro_batches, loss, forward_only=False, stopwatch=stopwatch)
    # Only the last pipeline stage has results. The others need the metrics' names to take part in the all-reduce.
    no_sums = torch.empty(0, 2, 2, device=current_backend().device)
    _, empty = loss(np.arange(0), no_sums, no_sums[..., 0])
    local_indices = [indices[micro_batch].tolist() for micro_batch in micro_batches]
    totals, failed_pair = global_totals([empty, *results], local_indices, score_groups())
    if failed_pair is not None:
        # One pair's NaN can spread within a micro-batch. `Policy.score` finds the pair at fault.
        check_finite(data.pairs, indices, policy.score(examples), step)
        raise not_finite(data.pairs.place(failed_pair), step)
    return means(totals) | {"expert_load": policy.model.take_expert_load()}
