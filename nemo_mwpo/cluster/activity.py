"""Looks at this process from a thread beside its work: whether it makes progress, and whether it waits for others."""

import linecache
import pickle
import re
import resource
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FrameType
from typing import Literal, NamedTuple

import psutil
import torch

from nemo_mwpo.console import Progress

_MODEL_CODE = ("torch/nn/modules/module.py", "torch/autograd/graph.py")  # Every forward or backward pass is within.
# A thread that waits for other ranks is in one of these files, or on a line that waits for a handle or for the device.
_WAITING_FILES = re.compile(r"distributed_c10d\.py|_functional_collectives\.py|p2p_communication\.py")
_WAITING_LINES = re.compile(r"\.(wait|item|cpu|tolist|synchronize)\(")
_UNTIMED_FILE = "cluster/world.py"  # Its collectives wait for as long as slow work takes.
_LOCK_FILE = "/filelock/"
_FLIGHT_RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")  # gloo's and NCCL's, where torch has them
_SHOWN_FRAMES = 25
# More than this must be read or written between two looks. Logs, and the store's traffic for each rank, are less.
_IDLE_BYTES, _IDLE_BYTES_PER_RANK = 32 << 10, 1 << 10

# A collective that fails at the timeout, one that waits for as long as it takes, or a cache that another process builds
Awaited = Literal["timed collective", "untimed collective", "lock"]


class Report(NamedTuple):
    """What a rank is doing."""

    awaited: Awaited | None
    idle_seconds: float  # since its last progress
    stack: str


class Activity:
    """Tells progress from standing still.

    Progress is reading or writing data, moving through a model's layers, advancing a `Progress`, or a call of `mark`.
    Using the processor is not, since an endless loop does that, and so does waiting for a GPU.
    """

    _marks = 0

    def __init__(self, ranks: int) -> None:
        self._idle_bytes = _IDLE_BYTES + _IDLE_BYTES_PER_RANK * ranks
        self._bytes = _bytes_moved()
        self._place: object = None

    @classmethod
    def mark(cls) -> None:
        cls._marks += 1

    @property
    def sees_storage(self) -> bool:
        """Whether the system counts this process's bytes, without which a download looks like standing still."""
        return self._bytes > 0

    def has_progressed(self) -> bool:
        """Returns whether there has been progress since the last call."""
        moved, place = _bytes_moved(), (Activity._marks, Progress.advances, _place_in_model())
        has_progressed = moved - self._bytes > self._idle_bytes or place != self._place
        self._bytes, self._place = moved, place
        return has_progressed

    def report(self, idle_seconds: float) -> Report:
        """Describes the threads that do this rank's work: the main one, and any that writes a checkpoint."""
        before = _bytes_moved()
        stacks = {name: traceback.extract_stack(frame) for name, frame in _working_threads()}
        text = "".join(f"{name}:\n{_innermost_calls(stack)}" for name, stack in stacks.items())
        awaited = _awaited(stacks.values())
        self._bytes += _bytes_moved() - before  # Reading source files and libraries for this is no progress.
        return Report(awaited, idle_seconds, text.rstrip())


def _innermost_calls(stack: traceback.StackSummary) -> str:
    return "".join(traceback.format_list(stack[-_SHOWN_FRAMES:]))


def _awaited(stacks: Collection[traceback.StackSummary]) -> Awaited | None:
    if any(_LOCK_FILE in frame.filename for stack in stacks for frame in stack):
        return "lock"
    if waits := [stack for stack in stacks if _is_waiting(stack[-1])]:
        is_untimed = all(_caller_of_torch(stack).endswith(_UNTIMED_FILE) for stack in waits)
        return "untimed collective" if is_untimed else "timed collective"
    return "timed collective" if _has_open_collective() else None


def _working_threads() -> Iterator[tuple[str, FrameType]]:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        is_idle = frame is None or frame.f_code.co_name == "_worker"  # of a thread pool
        if frame and not is_idle and (thread is threading.main_thread() or not thread.daemon):
            yield thread.name, frame


def _is_waiting(frame: traceback.FrameSummary) -> bool:
    line = linecache.getline(frame.filename, frame.lineno or 0)
    return bool(_WAITING_FILES.search(frame.filename) or _WAITING_LINES.search(line))


def _caller_of_torch(stack: traceback.StackSummary) -> str:
    return next((frame.filename for frame in reversed(stack) if "/torch/" not in frame.filename), "")


def _has_open_collective() -> bool:
    """Returns whether a collective of this rank is unfinished. On a GPU, the host may be blocked anywhere after it."""
    for name in _FLIGHT_RECORDERS:
        if dump := getattr(torch._C._distributed_c10d, name, None):
            groups = pickle.loads(dump(includeCollectives=False)).get("pg_status", {}).values()
            if any(group["last_enqueued_collective"] != group["last_completed_collective"] for group in groups):
                return True
    return False


def _place_in_model() -> list[tuple[int, int]]:
    """Returns the main thread's calls down to the innermost layer that it runs, or none if it is outside a model."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    layer = next((n for n, frame in enumerate(frames) if frame.f_code.co_filename.endswith(_MODEL_CODE)), len(frames))
    return [(id(frame), frame.f_lasti) for frame in frames[layer:]]


def _bytes_moved() -> int:
    """Returns a count that grows with what this process reads, writes or maps in, or 0 if the system keeps none."""
    with suppress(AttributeError, psutil.Error, OSError, ValueError):
        io = psutil.Process().io_counters()
        if io.read_chars:
            mapped = resource.getrusage(resource.RUSAGE_SELF).ru_majflt * resource.getpagesize()
            return io.read_chars + io.write_chars + io.read_bytes + io.write_bytes + mapped
    return 0
