"""Estimates the size and number of a job's micro-batches, from its data or from an assumed sequence length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from nemo_mwpo.config.settings import Settings
from nemo_mwpo.data.batches.micro_batches import Groups, MicroBatcher, fill, tokens_of
from nemo_mwpo.data.batches.order import heaviest
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.engine.layout.estimates.flops import Work
from nemo_mwpo.models.sizes import ModelSize

ASSUMED_PAIRS = 10_000
# Evenly spaced steps stand for the whole job: as many as have about this many pairs, within a limit.
_SAMPLED_PAIRS, _MAX_SAMPLED_STEPS = 1024, 8


class MicroBatchStats(NamedTuple):
    """Describes the micro-batches of the data-parallel ranks."""

    # In the worst step, which decides the memory
    longest: int  # in tokens
    most: int  # on a rank
    # In a usual step, which decides the time
    number: float  # on each rank
    usual_longest: float
    work: Work  # of the busiest rank
    idle: int  # ranks that get no pair


class Workload(Protocol):
    @property
    def length(self) -> int:
        """The length of the longest prompt with one response."""

    @property
    def steps(self) -> int:
        """The number of steps in the job."""

    @property
    def distinct_share(self) -> float:
        """The share of the steps' pairs that come for the first time, and that a fixed reference must score."""

    def micro_batches(self, ranks: int, tokens: int) -> MicroBatchStats:
        """Describes the micro-batches with ``ranks`` data-parallel ranks and a limit of ``tokens`` in each."""


@dataclass(frozen=True)
class AssumedWorkload:
    """A workload without data. Every sequence has ``length`` tokens, half of them in the prompt."""

    length: int
    batch_size: int
    responses: int  # in each pair: 1 if the method needs no rejected response
    steps: int
    distinct_share: float

    @classmethod
    def of(cls, length: int, settings: Settings) -> "AssumedWorkload":
        train = settings.train
        responses = 2 if settings.make_method().needs.rejected else 1
        steps = train.max_steps or train.epochs * math.ceil(ASSUMED_PAIRS / train.global_batch_size)
        return cls(length, train.global_batch_size, responses, steps, 1 / train.epochs)

    def micro_batches(self, ranks: int, tokens: int) -> MicroBatchStats:
        prompt = self.length // 2
        pairs, pair_tokens = math.ceil(self.batch_size / ranks), prompt + self.responses * (self.length - prompt)
        starts = [0, prompt][: self.responses] * pairs
        work = Work(starts, [self.length] * len(starts), pairs * (pair_tokens - prompt))
        # Real pairs differ in length, and so come close to any limit.
        longest = max(pair_tokens, min(tokens, pairs * pair_tokens))
        number = math.ceil(pairs * pair_tokens / longest)
        idle = max(0, ranks - self.batch_size)
        return MicroBatchStats(longest, number, number, longest, work, idle)


class _Share(NamedTuple):
    """One data-parallel rank's pairs in one step."""

    groups: Groups
    tokens: int  # as a single micro-batch


class _Step:
    """One step's pairs, and their division among any number of ranks."""

    def __init__(self, pairs: PairSet, batch: np.ndarray, model: ModelSize) -> None:
        self.model = model
        self.tree = Tree(pairs.examples(batch), model.rope_switch, model.shares_prefixes)
        self.longest_pair = max(tokens_of(self.tree, [pair]) for pair in range(len(batch)))
        self._cached_shares: dict[int, list[_Share]] = {}

    def shares(self, ranks: int) -> list[_Share]:
        """Returns the shares that have any pairs."""
        ranks = min(ranks, len(self.tree.examples))
        if ranks not in self._cached_shares:
            shares = filter(None, MicroBatcher(ranks, tokens=1).shares(self.tree))
            self._cached_shares[ranks] = [_Share(x, tokens_of(self.tree, chain.from_iterable(x))) for x in shares]
        return self._cached_shares[ranks]

    def busiest(self, ranks: int, tokens: int) -> list[Sequence[int]]:
        """Returns the pairs in each micro-batch of the rank that has most tokens."""
        share = max(self.shares(ranks), key=lambda share: share.tokens)
        return [micro_batch.pairs for micro_batch in fill(self.tree, share.groups, tokens)]

    def work(self, micro_batches: Sequence[Sequence[int]]) -> Work:
        examples = ([self.tree.examples[pair] for pair in pairs] for pairs in micro_batches)
        return Work.of([Tree(x, self.model.rope_switch, self.model.shares_prefixes) for x in examples])


class MeasuredWorkload:
    """A workload measured by dividing the data's largest steps, and a sample of the others, as the job will."""

    def __init__(self, pairs: PairSet, batches: Sequence[np.ndarray], model: ModelSize) -> None:
        self.pairs = pairs
        self.batches = batches
        used = np.concatenate(batches)
        self.length = int(pairs.sequence_lengths[used].max())
        self.steps = len(batches)
        self.distinct_share = len(np.unique(used)) / len(used)
        count = min(len(batches), _MAX_SAMPLED_STEPS, math.ceil(_SAMPLED_PAIRS / len(batches[0])))
        self._usual = [_Step(pairs, batches[n * len(batches) // count], model) for n in range(count)]
        self._heaviest = [_Step(pairs, batch, model) for batch in heaviest(pairs, batches)]
        self._cached_stats: dict[tuple[int, int], MicroBatchStats] = {}

    def micro_batches(self, ranks: int, tokens: int) -> MicroBatchStats:
        if (ranks, tokens) not in self._cached_stats:
            self._cached_stats[ranks, tokens] = self._measure(ranks, tokens)
        return self._cached_stats[ranks, tokens]

    def _measure(self, ranks: int, tokens: int) -> MicroBatchStats:
        most_tokens = max(share.tokens for step in self._heaviest for share in step.shares(ranks))
        # If any share must be split, some step may fill a micro-batch to the limit.
        longest = max(min(most_tokens, tokens), *(step.longest_pair for step in self._heaviest))
        # A lighter step may have more micro-batches, but they hold no more tokens.
        most = max(len(step.busiest(ranks, tokens)) for step in self._heaviest)

        usual = [step.busiest(ranks, tokens) for step in self._usual]
        number, work = fmean(map(len, usual)), Work.mean(list(map(_Step.work, self._usual, usual)))
        usual_longest = max(work.tokens / number, fmean(step.longest_pair for step in self._usual))
        idle = ranks - max(len(step.shares(ranks)) for step in self._usual)
        return MicroBatchStats(longest, most, number, usual_longest, work, idle)
