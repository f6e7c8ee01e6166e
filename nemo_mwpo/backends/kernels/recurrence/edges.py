"""Cuts a prefix tree into edges, the form in which a recurrence can follow it.

An edge is the tokens from a root or a fork up to the next fork or a leaf. It starts from its parent's final state, so
the edges of one level are independent sequences.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

import numpy as np

Derived = TypeVar("Derived")


class Level(NamedTuple):
    """The edges that have the same number of ancestors."""

    lengths: Sequence[int]
    parents: Sequence[int]  # each edge's number in the level before; empty for the roots


@dataclass(frozen=True, eq=False)
class Edges:
    """A tree's edges. The scan takes their tokens end to end, level after level."""

    levels: Sequence[Level]
    places: np.ndarray  # [tokens]: where each of those tokens is in the pack
    _cache: dict[Hashable, object] = field(default_factory=dict, repr=False)

    @classmethod
    def of_sequences(cls, lengths: Sequence[int]) -> "Edges":
        """Returns the edges of sequences that share nothing, and lie end to end."""
        return cls([Level(lengths, [])], np.arange(sum(lengths)))

    @classmethod
    def of_tree(cls, previous: np.ndarray, places: np.ndarray) -> "Edges":
        """Returns the edges of a tree, longest first in each level.

        ``previous`` has the number of the token before each one in its sequence, which is lower, or -1 for a root.
        ``places`` says where each token is in the pack.
        """
        is_start = np.r_[previous != np.arange(len(previous)) - 1, True]
        is_start[previous[is_start[:-1]] + 1] = True  # The token after a fork begins an edge too.
        is_start[0] = True
        bounds = np.flatnonzero(is_start)
        starts, lengths = bounds[:-1], np.diff(bounds)
        parents = np.searchsorted(starts, previous[starts], side="right") - 1

        depths: list[int] = []
        for parent in parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        order = np.lexsort((-lengths, np.array(depths)))
        number_in_level = np.empty_like(order)
        levels = []
        for depth, edges in enumerate(np.split(order, np.cumsum(np.bincount(depths))[:-1])):
            number_in_level[edges] = np.arange(len(edges))
            levels.append(Level(lengths[edges].tolist(), number_in_level[parents[edges]].tolist() if depth else []))
        return cls(levels, np.concatenate([places[bounds[edge] : bounds[edge + 1]] for edge in order]))

    def cached(self, make: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """Returns ``make(self, *arguments)``, which is computed once and shared by all layers."""
        if (make, arguments) not in self._cache:
            self._cache[make, arguments] = make(self, *arguments)
        return cast(Derived, self._cache[make, arguments])
