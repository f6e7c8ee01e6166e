"""Decides when a job must stop for its time limit or a signal."""

import time

import psutil
import torch

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.collectives import global_max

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
