"""What every dashboard is given, and what it must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.folder import RunFolder


@dataclass(frozen=True)
class LoggedRun:
    folder: RunFolder
    id: str  # It stays the same when the run resumes.
    step: int  # the last that an earlier job took, or 0
    config: Mapping[str, object]


class Dashboard(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def show_samples(self, step: int, lines: Sequence[Json]) -> None: ...

    def close(self, error: BaseException | None) -> None:
        """Records how the job has ended. It must not raise, which would fail one rank alone or hide ``error``."""


def named_values(split: str, metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Returns the metrics that have a value, under names such as train/loss."""
    return {f"{split}/{name}": value for name, value in metrics.items() if value is not None}
