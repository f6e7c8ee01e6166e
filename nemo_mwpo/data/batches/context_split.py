"""Splits a pack's tokens among context-parallel ranks, so that all have as many tokens and query-key pairs.

The tokens lie in a circle, and a window of half of them slides around it. On average the window holds half of the
query-key pairs, and a step changes that by less than one token's keys, so somewhere it holds half to within that. Both
halves are then split in the same way. This makes at most two cuts for each rank, however many branches there are,
which matters because a fused kernel gets one more copy of all the keys before each cut.
"""

from dataclasses import dataclass

import numpy as np

_SCORED_WEIGHT = 4  # An uneven share of the scored tokens counts this many times as much as one of the keys' copies.


@dataclass(frozen=True)
class ContextSplit:
    """Holds what decides the split of one pack. Each array is ``[tokens]``."""

    keys: np.ndarray  # how many keys the token attends to
    branches: np.ndarray  # the number of its branch
    is_scored: np.ndarray  # whether the output head reads it

    def places(self, ranks: int) -> list[np.ndarray]:
        """Returns each rank's places in the pack, ascending. ``ranks`` must divide the pack's length."""
        return self._split(np.arange(len(self.keys)), ranks)

    def segment_ends(self, places: np.ndarray) -> np.ndarray:
        """Returns whether each of the ascending ``places`` is the last of a run of consecutive tokens of one branch."""
        return np.r_[(np.diff(places) != 1) | (np.diff(self.branches[places]) != 0), True]

    def _split(self, places: np.ndarray, ranks: int) -> list[np.ndarray]:
        if ranks == 1:
            return [places]
        half = ranks // 2
        size = len(places) // ranks * half
        in_window = np.roll(np.arange(len(places)) < size, self._best_start(places, size))
        return self._split(places[in_window], half) + self._split(places[~in_window], ranks - half)

    def _best_start(self, places: np.ndarray, size: int) -> int:
        """Returns where a window of ``size`` of ``places`` starts that has its share of the query-key pairs.

        Among those that do, it is the one that best evens out the scored tokens and the copies of keys.
        """
        keys, is_scored, share = self.keys[places], self.is_scored[places], size / len(places)
        excess = _window_sums(keys, size) - share * keys.sum()
        starts = np.flatnonzero(np.abs(excess) <= keys.max() / 2)

        scored_excess = _window_sums(is_scored, size)[starts] - share * is_scored.sum()
        copied = keys * self.segment_ends(places)  # A segment has the keys of its last token.
        added = keys - copied  # by a cut after the token
        whole = _window_sums(copied, size)[starts]
        inside = whole + added[(starts + size - 1) % len(places)]
        outside = copied.sum() - whole + added[starts - 1]
        copies = np.maximum(inside / share, outside / (1 - share)) / copied.sum()
        return int(starts[np.argmin(copies + _SCORED_WEIGHT * np.abs(scored_excess) / size)])


def _window_sums(values: np.ndarray, size: int) -> np.ndarray:
    """Returns the sum of ``size`` values from each one onwards, going round from the last to the first."""
    totals = np.concatenate([[0], values, values[: size - 1]]).cumsum()
    return totals[size:] - totals[:-size]
