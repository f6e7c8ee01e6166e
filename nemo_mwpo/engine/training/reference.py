"""Computes the reference model's scores: each response's summed log-probabilities and summed entropies.

They are computed before training, unless the reference moves, as TR-DPO's does.
"""

from collections.abc import Sequence
from itertools import groupby

import torch

from nemo_mwpo.engine.optimizer.base import Optimizer
from nemo_mwpo.engine.parallel.groups import shard_of
from nemo_mwpo.engine.scored_set import ScoredSet, StoredScores, Tables, live_scores
from nemo_mwpo.methods import Method
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.scoring.fixed_scores import ScoringRequest

# The key of a moving reference's weights in `Slice.state`, and so in a checkpoint. A `Slice` is this rank's shard of
# the optimizer's state for one parameter.
_FIELD = "reference"
_STEPS_AT_A_TIME = 8  # how many steps a moving reference scores ahead: few, since a job cannot stop meanwhile


class Reference:
    """The training loop's hooks for the reference. A fixed one needs none. ``step`` is the last step taken."""

    def attach(self, optimizer: Optimizer) -> None:
        """Is called once the policy has been loaded, before a checkpoint is read into ``optimizer``."""

    def detach(self) -> None:
        """Is called when the policy is unloaded."""

    def prepare_step(self, data: ScoredSet, step: int) -> None:
        """Makes sure that ``data.reference`` has the scores of the batch after ``step``."""

    def prepare_validation(self, data: ScoredSet, step: int) -> None:
        """Makes sure that ``data.reference`` has the current scores of the whole validation set."""

    def after_step(self, step: int) -> None:
        """Is called after each step and its validation, before its checkpoint."""


def make_reference(source: ModelSource | None, method: Method) -> Reference:
    moving = method.needs.moving_reference
    return MovingReference(source, *moving) if source and moving else Reference()


def score_reference(
    source: ModelSource | None, score: StoredScores, data: ScoredSet, held_out: ScoredSet | None, step: int
) -> None:
    """Fills in the reference's scores of the validation set, and of the batches after ``step`` until it first moves."""
    if source is None:
        return
    moving = data.method.needs.moving_reference
    first_move = moving[0] if moving else None
    requests = data.scoring_requests(slice(step, first_move))
    tables = score(source, "the reference", requests + (held_out.scoring_requests() if held_out else []))
    data.reference = tables[: len(requests)]
    if held_out:
        held_out.reference = tables[len(requests) :]


class MovingReference(Reference):
    """TR-DPO's reference, which moves by the fraction ``mix`` towards the policy every ``interval`` steps.

    Its float32 weights are sharded and saved like Adam's moments. Once they have moved, they are swapped into the
    policy now and then to score the next few steps' pairs, so no second model is ever in memory.
    """

    def __init__(self, source: ModelSource, interval: int, mix: float) -> None:
        self.source = source
        self.interval = interval
        self.mix = mix
        self.scored_until = interval  # the last step whose pairs have their scores

    def attach(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        policy = optimizer.policy
        weights = [part.weight for part in optimizer.slices]
        source, dtype = policy.adapter or self.source, policy.config.params_dtype
        runs = groupby(weights, shard_of)  # Experts may be split over fewer ranks than the rest.
        shards = (shard for place, run in runs for shard in source.read_all(list(run), dtype, *place))
        for part, shard in zip(optimizer.slices, shards, strict=True):
            part.state[_FIELD] = shard.flatten()[part.span].to(part.state["weight"], copy=True)

    def detach(self) -> None:
        del self.optimizer

    def prepare_step(self, data: ScoredSet, step: int) -> None:
        if step >= self.scored_until:
            next_move = (step // self.interval + 1) * self.interval
            self.scored_until = min(step + _STEPS_AT_A_TIME, next_move)
            data.reference = self._scores(data.scoring_requests(slice(step, self.scored_until)), step)

    def prepare_validation(self, data: ScoredSet, step: int) -> None:
        if step > self.interval:
            data.reference = self._scores(data.scoring_requests(), step)

    def after_step(self, step: int) -> None:
        if step % self.interval == 0:
            for part in self.optimizer.slices:
                part.state[_FIELD].lerp_(part.state["weight"], self.mix)

    def _scores(self, requests: Sequence[ScoringRequest], step: int) -> Tables:
        self._swap_with_policy()
        tables = live_scores(self.optimizer.policy, requests, step)
        self._swap_with_policy()
        return tables

    @torch.no_grad()
    def _swap_with_policy(self) -> None:
        self.optimizer.before_change()
        for part in self.optimizer.slices:
            previous = part.state["weight"].clone()
            part.state["weight"].copy_(part.state[_FIELD])
            part.state[_FIELD] = previous
        self.optimizer.gather_weights()
