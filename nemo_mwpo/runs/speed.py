"""Turns the time and the work of a step into its metrics of speed and memory."""

import time
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.scoring.metrics import Metrics

# The metrics that differ between two runs of one job
MEASURED = ("pairs_per_second", "tokens_per_second", "mfu", "slowest_rank", "slowest_rank_ratio", "peak_memory")


class StepWork(NamedTuple):
    """What a training step has computed."""

    tokens: int  # in all ranks' sequences, in which a pair's prompt counts twice
    ideal_seconds: float | None  # that its FLOPs take at all devices' peak rate, if that is known
    forward_seconds: float  # this rank's, in its forward passes


def measure(pairs: float, work: StepWork | None, started: float) -> Metrics:
    """Returns the metrics of ``pairs`` computed since the time ``started``. This is a collective."""
    backend = current_backend()
    by_rank = np.zeros((2, dist.get_world_size()), "i8")
    by_rank[:, dist.get_rank()] = backend.peak_memory(), round(1e9 * work.forward_seconds) if work else 0
    table = backend.put(by_rank)
    all_reduce(table, dist.group.WORLD)
    memories, forward_times = table.tolist()  # This also waits for the device.
    seconds = time.perf_counter() - started
    metrics: Metrics = {"pairs_per_second": pairs / seconds, "peak_memory": max(memories)}
    if work:
        metrics["tokens_per_second"] = work.tokens / seconds
        metrics["mfu"] = work.ideal_seconds / seconds if work.ideal_seconds else None
    if work and len(forward_times) > 1:
        metrics["slowest_rank"] = forward_times.index(max(forward_times))
        metrics["slowest_rank_ratio"] = max(forward_times) / fmean(forward_times)
    return metrics
