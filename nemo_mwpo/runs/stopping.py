"""Decides when a job must stop for its time limit or a signal, and reports running out of memory."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import psutil
import torch

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.out_of_memory import is_out_of_memory
from nemo_mwpo.cluster import signals
from nemo_mwpo.errors import RankError, UserError
from nemo_mwpo.scoring.metrics import global_max

_began: float | None = None


def largest(value: int) -> int:
    """All-reduces ``value`` over all ranks, taking the maximum."""
    return global_max(value, current_backend().device, [torch.distributed.group.WORLD])


def must_stop(mine: bool) -> bool:
    """Whether ``mine`` is true on any rank, or any rank has had SIGUSR1. This is a collective."""
    return bool(largest(mine or signals.was_warned()))


def count_time_from(moment: float) -> None:
    """Counts the job's age from ``moment``, for a call from Python that began before this process did."""
    global _began
    _began = moment


def job_age() -> float:
    """Returns the seconds for which this job has run."""
    return time.time() - (_began or psutil.Process().create_time())


def is_older(limit: float) -> bool:
    """Whether this job has run for at least ``limit`` seconds."""
    return job_age() >= limit


def stopped_in_time(step: int, steps: int) -> str:
    """Returns the message for a job that has saved and stopped before its last step."""
    return f"Stopped in time, after step {step} of {steps}. Run the same command to go on."


@contextmanager
def within_memory(what: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into a `RankError`, since the other ranks may be waiting in a collective."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RankError(f"{what} does not fit in memory on rank {os.environ.get('RANK', 0)}. {advice}") from error


def dry_run_guard(what: str, advice: str) -> AbstractContextManager[None]:
    """Reports running out of memory in the dry run of the longest batch, which comes before any training."""
    return within_memory(f"The longest {what}", advice)


def seconds(key: str, duration: str) -> float:
    """Parses a duration: ``90``, ``30m``, ``4h``, ``[[DAYS:]HOURS:]MINUTES:SECONDS``, or Slurm's ``DAYS-…``."""
    if match := re.fullmatch(r"(\d+\.?\d*)([smhd]?)", duration):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if re.fullmatch(r"((\d+[:-])?\d+:)?\d+:\d+", duration):
        parts = reversed(re.split("[:-]", duration))
        return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
    raise UserError(f"{key}={duration} is not a length of time. Write seconds, or 30m, 4h or 03:50:00.")
