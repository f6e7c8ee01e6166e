"""Joins a data set with its reference scores, and turns the policy's scores of it into losses and metrics.

A response's scores are its summed log-probability and its summed entropy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.data.batches.mismatched import Mismatched
from nemo_mwpo.data.batches.order import held_out_batches, sharing_batches
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.engine.weight_files import unchanged_weights
from nemo_mwpo.methods import Method, PairScores
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.scoring.fixed_scores import Scorer, ScoringRequest, check_finite, fixed_scores
from nemo_mwpo.scoring.metrics import Columns, Metrics, by_source, global_sums, means, pair_metrics, pair_scores
from nemo_mwpo.scoring.store import PAIR_SCORES_SHAPE, ScoreStore

# For each `ScoringRequest`, the scores of its data as [pairs, 2 (chosen, rejected), 2 (log-probability, entropy)]
Tables = list[np.ndarray]
StoredScores = Callable[
    [ModelSource, str, Sequence[ScoringRequest]], Tables
]  # `stored_scores`, with its first arguments bound


class ScoredSet:
    """The training or validation pairs, with their batches and the reference's scores.

    A `ScoringRequest` is a list of batches to score. The first has the pairs themselves. KTO needs a second, of
    prompts with another pair's responses, from which it estimates the KL divergence. ``indices`` always index `pairs`.
    """

    def __init__(
        self, method: Method, pairs: PairSet, batches: Sequence[np.ndarray], mismatch_across_batches: bool = False
    ) -> None:
        """With ``mismatch_across_batches``, the KL estimate is the whole set's, and independent of the batch size."""
        self.method = method
        self.pairs = pairs
        self.batches = batches
        self.mismatched: Mismatched | None = None
        self._requests: list[ScoringRequest] = [ScoringRequest(pairs, batches)]
        if method.needs.mismatched_pairs:
            self.mismatched = Mismatched(pairs, [np.arange(len(pairs))] if mismatch_across_batches else batches)
            ends = np.cumsum([len(batch) for batch in batches])
            self._requests.append(ScoringRequest(self.mismatched, np.split(np.arange(ends[-1]), ends[:-1])))
        self.reference: Tables = []  # the reference's scores of `scoring_requests`, if there is a reference

    @classmethod
    def held_out(cls, inputs: Inputs, batch_size: int) -> "ScoredSet | None":
        """Returns the validation set, or None if there is none."""
        pairs = inputs.data.get("validation")
        if pairs is None:
            return None
        batches = held_out_batches(pairs, batch_size)
        return cls(inputs.method, pairs, batches, mismatch_across_batches=True)

    def scoring_requests(self, steps: slice | None = None) -> list[ScoringRequest]:
        """Returns what must be scored for the batches in ``steps``, or for all of them.

        The first of these batches is packed as in training, so that equal weights give bitwise equal scores. The later
        ones are regrouped so that their pairs share as many prefix tokens as they can.
        """
        if steps is None:
            return list(self._requests)
        requests = [ScoringRequest(request.data, request.batches[steps]) for request in self._requests]
        batches = requests[0].batches
        if len(batches) > 1:
            later = np.setdiff1d(np.concatenate(batches[1:]), batches[0])
            batch_size = max(map(len, batches))
            requests[0] = ScoringRequest(self.pairs, [batches[0], *sharing_batches(self.pairs, later, batch_size)])
        return requests

    def origins(self) -> Iterator[tuple[str, int]]:
        """Yields each pair's source and row."""
        return map(self.pairs.origin, range(len(self.pairs)))

    def scores(
        self, indices: np.ndarray, sums: Tensor, tokens: Tensor, batch: np.ndarray, mismatched: float | None
    ) -> PairScores:
        """Returns a method's input for some pairs of ``batch``, whose mismatched pairs have that mean log-ratio.

        ``sums`` are the policy's scores, ``[pairs, 2, 2]``, and ``tokens`` the responses' lengths, ``[pairs, 2]``.
        """
        to_device = _to_device_of(sums)
        reference = to_device(self.reference[0][indices]) if self.reference else None
        scores = pair_scores(sums, tokens, reference, to_device(self.pairs.rewards(indices)), mismatched)
        if self.pairs.is_unpaired:
            scores.desirable = to_device(self.pairs.index["label"][indices].astype("f4"))
        if self.method.needs.mean_tokens:
            scores.mean_chosen_length = sums.new_full((len(sums),), self.pairs.index["scored"][batch, 0].mean())
        return scores

    def all_scores(self, policy: Tables) -> PairScores:
        """Returns a method's input for the whole set, from the policy's scores of all `scoring_requests`."""
        indices = np.arange(len(self.pairs))
        tokens = torch.tensor(self.pairs.index["scored"].copy())
        mismatched = self._mean_log_ratio(indices, policy[1]) if self.mismatched else None
        return self.scores(indices, torch.tensor(policy[0]), tokens, indices, mismatched)

    def columns(self, indices: np.ndarray, scores: PairScores) -> Columns:
        """Returns the loss and each metric as ``[pairs]``, and also by data source if there are several."""
        columns = pair_metrics(self.method, scores)
        if len(self.pairs.entries) < 2:
            return columns
        sources = _to_device_of(scores.policy_chosen)(self.pairs.entry_numbers[indices])
        return columns | by_source(columns, sources, [*self.pairs.entries])

    def metrics(self, scores: PairScores) -> Metrics:
        """Returns each metric's mean over the whole set. ``scores`` come from `all_scores`."""
        return means(global_sums([self.columns(np.arange(len(self.pairs)), scores)], []))

    def mismatched_log_ratio(self, policy: Policy, step: int) -> float | None:
        """Scores the mismatched pairs of the batch after ``step``, if any, and returns their mean log-ratio."""
        if self.mismatched is None:
            return None
        batch = self._requests[1].batches[step]
        return self._mean_log_ratio(batch, policy.score(self.mismatched.examples(batch)))

    def _mean_log_ratio(self, batch: np.ndarray, policy: np.ndarray) -> float:
        assert self.mismatched
        log_ratios = (policy - self.reference[1][batch])[..., 0]
        return self.mismatched.mean(batch, log_ratios, self.method.average_log_probs)


def _to_device_of(tensor: Tensor) -> Callable[[np.ndarray], Tensor]:
    """Returns a function that puts an array on the device of ``tensor``."""
    return torch.as_tensor if tensor.is_cpu else current_backend().put


def stored_scores(
    settings: Settings,
    world: World,
    must_stop: Callable[[], bool],
    source: ModelSource,
    what: str,
    requests: Sequence[ScoringRequest],
    reuse: Callable[[ModelSource], Policy | None] = lambda source: None,
) -> Tables:
    """Returns the scores of ``requests`` under a model on disk, which messages call ``what``.

    Scores are cached on disk. If some are missing, the model is loaded just to compute them, unless ``reuse`` returns
    one that is already in memory.
    """

    @contextmanager
    def load() -> Iterator[Scorer]:
        with unchanged_weights(source, world):  # The scores are stored under the digest that it had at first.
            reused = reuse(source)
            policies = [reused or Policy(source, settings, world)]
        yield lambda data, batch: policies[0].score(data.examples(batch), wait_for_all=True)
        policies.clear()  # The caller may still hold the function above, which must not keep the model in memory.
        if not reused:
            current_backend().release_memory()

    store = ScoreStore(
        model=(world.on_rank_zero(source.digest), source.score_dependencies()),
        adapter_is_merged=source.adapter is not None,  # It rounds differently from one that is trained further.
        precision=settings.train.precision,
        fused=settings.train.transformer_engine,
        backend=current_backend().name,
    )
    return fixed_scores(requests, what, store, load, world, must_stop)


def live_scores(policy: Policy, requests: Sequence[ScoringRequest], step: int) -> Tables:
    """Returns the scores of ``requests`` under the weights that ``policy`` has now. ``step`` is for error messages."""
    tables = [np.full((len(request.data.keys), *PAIR_SCORES_SHAPE), np.nan, "f4") for request in requests]
    for request, table in zip(requests, tables, strict=True):
        for batch in request.batches:
            table[batch] = policy.score(request.data.examples(batch))
            check_finite(request.data, batch, table[batch], step)
    return tables
