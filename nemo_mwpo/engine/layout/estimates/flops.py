"""Counts the FLOPs of a model on some pairs, for the planner and for a run's MFU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nemo_mwpo.data.batches.tree import Tree, responses
from nemo_mwpo.models.sizes import LayerSize, ModelSize


@dataclass(frozen=True)
class Work:
    """What there is to compute of some prefix trees."""

    tokens: float
    scored: float  # the tokens that the output head takes
    attended: dict[int | None, float]  # pairs of a query and a key, for each sliding window of the model

    @classmethod
    def of(cls, trees: Sequence[Tree], model: ModelSize) -> "Work":
        starts = [shared for tree in trees for shared in tree.shared]
        ends = [len(inputs) for tree in trees for inputs in tree.inputs]
        return cls.of_branches(np.array(starts), np.array(ends), sum(map(_scored_tokens, trees)), model)

    @classmethod
    def of_branches(cls, starts: np.ndarray, ends: np.ndarray, scored: int, model: ModelSize) -> "Work":
        """Returns the work on branches that run from the positions ``starts`` of their sequences up to ``ends``."""
        attended = {window: _attended(ends, window) - _attended(starts, window) for window in model.windows}
        return cls(int((ends - starts).sum()), scored, attended)

    @classmethod
    def mean(cls, works: Sequence["Work"]) -> "Work":
        def mean(values: Iterable[float]) -> float:
            return sum(values) / len(works)

        attended = {window: mean(work.attended[window] for work in works) for window in works[0].attended}
        return cls(mean(work.tokens for work in works), mean(work.scored for work in works), attended)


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
        attended = sum(size * work.attended[window] for window, size in layers.attention.items())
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
    """Returns the FLOPs that a training step on ``tree`` needs, without any recomputation or padding."""
    flops = Flops.of(model.all_layers, model.embedding_parameters, Work.of([tree], model))
    return matmul_passes(trains_weights) * (flops.dense + flops.experts + flops.head) + 3 * flops.attention
