"""Counts the FLOPs of a model on some pairs, for the planner and for a run's MFU."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nemo_mwpo.data.batches.tree import Tree, responses
from nemo_mwpo.models.sizes import LayerSize, ModelSize


@dataclass(frozen=True)
class Work:
    """What there is to compute of some prefix trees."""

    # The positions in their sequences at which the branches begin and end
    starts: Sequence[int]
    ends: Sequence[int]
    scored: float  # the tokens that the output head takes
    share: float = 1  # of the branches that counts, as when this is the mean of several steps
    _by_window: dict[int | None, float] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, trees: Sequence[Tree]) -> "Work":
        starts = [shared for tree in trees for shared in tree.shared]
        ends = [len(inputs) for tree in trees for inputs in tree.inputs]
        return cls(starts, ends, sum(map(_scored_tokens, trees)))

    @classmethod
    def mean(cls, works: Sequence["Work"]) -> "Work":
        starts = [start for work in works for start in work.starts]
        ends = [end for work in works for end in work.ends]
        return cls(starts, ends, fmean(work.scored for work in works), 1 / len(works))

    @cached_property
    def tokens(self) -> float:
        return self.share * (sum(self.ends) - sum(self.starts))

    def attended(self, window: int | None) -> float:
        """Returns the pairs of a query and a key, in a layer with this sliding window."""
        if window not in self._by_window:
            pairs = _attended(np.array(self.ends), window) - _attended(np.array(self.starts), window)
            self._by_window[window] = self.share * pairs
        return self._by_window[window]


def _attended(lengths: np.ndarray, window: int | None) -> float:
    """Returns the pairs of a query and a key in causal attention on sequences of these ``lengths``."""
    keys = np.minimum(lengths, window or lengths)  # of the last query
    return float((keys * (keys + 1) / 2 + (lengths - keys) * keys).sum())


def _scored_tokens(tree: Tree) -> int:
    count = 0
    for number, shared in zip(tree.order, tree.shared, strict=True):
        example = tree.examples[number // 2]
        unshared = responses(example)[number % 2][max(0, shared + 1 - len(example.prompt)) :]
        count += int(np.count_nonzero(unshared >= 0))
    return count


class Flops(NamedTuple):
    """The FLOPs of a forward pass."""

    dense: float  # of the layers' matmuls, outside the routed experts
    experts: float
    attention: float  # and the recurrent layers' scans
    head: float

    @classmethod
    def of(cls, layers: LayerSize, head: int, work: Work) -> "Flops":
        """``layers`` is the sum of some layers' sizes, and ``head`` is the number of the head's parameters, or 0."""
        attended = sum(size * work.attended(window) for window, size in layers.attention.items())
        return cls(
            dense=2 * layers.multiplied * work.tokens,
            experts=2 * layers.multiplied_in_experts * work.tokens,
            attention=2 * (attended + layers.scanned * work.tokens),
            head=2 * head * work.scored,
        )


def matmul_passes(trains_weights: bool) -> int:
    """Returns the matmuls that a step takes for each of the forward pass: one more for each operand's gradient."""
    return 3 if trains_weights else 2


def step_flops(model: ModelSize, tree: Tree, trains_weights: bool) -> float:
    """Returns a training step's FLOPs as MFU counts them: all layers on each of ``tree``'s tokens, just once."""
    flops = Flops.of(model.all_layers, model.embedding_parameters, Work.of([tree]))
    return matmul_passes(trains_weights) * (flops.dense + flops.experts + flops.head) + 3 * flops.attention
