"""Defines what every kind of reward offers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from nemo_mwpo.json_type import Json


@dataclass(frozen=True)
class Score:
    """A reply's reward, or why it has none."""

    value: float | None
    reason: str | None = None

    @staticmethod
    def of(value: float, name: str) -> "Score":
        """Returns ``value`` as a score if it is finite. ``name`` is what a message calls it."""
        return Score(value) if math.isfinite(value) else Score(None, f"{name} is not a number")


class Reward(Protocol):
    """A function, a reward model or a chat model."""

    def scores(self, rows: Sequence[Json]) -> list[Score]:
        """Returns a score for each row of a file of replies. A higher one is better."""
