"""Times work on a device without making the host wait for it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol


class Event(Protocol):
    """A moment in a device's queue of work, as ``torch.cuda.Event`` marks it."""

    def elapsed_time(self, end: Any) -> float:
        """Returns the milliseconds until ``end``. The device must have reached both."""


class HostEvent:
    """The `Event` of a device that computes as it is called."""

    def __init__(self) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end.moment - self.moment)


class Stopwatch:
    """Adds up a device's time in some blocks of code."""

    def __init__(self, record_event: Callable[[], Event]) -> None:
        self._record_event = record_event
        self._spans: list[tuple[Event, Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        start = self._record_event()
        yield
        self._spans.append((start, self._record_event()))

    def seconds(self) -> float:
        """Returns the time in all blocks. The host must have waited for the device since the last."""
        return sum(start.elapsed_time(end) for start, end in self._spans) / 1000
