"""Ranks that are stuck, and ranks that are only slow. test_faults.py has the same in a real job."""

import ctypes
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

from nemo_mwpo.cluster.activity import Report
from nemo_mwpo.cluster.watchdog import _has_recovered
from nemo_mwpo.cluster.world import World
from nemo_mwpo.console import Progress
from tests.support import jobs

TIMEOUT = 2
LONG = 2.5 * TIMEOUT  # A job without progress would have ended.


def run(folder, *work):
    """Each rank does its part of ``work``, and then waits for the others."""
    return jobs.fork(folder, work, ranks=len(work), function=rank)


def rank(work):
    dist.init_process_group("gloo")  # Under load, the ranks may take longer than TIMEOUT to connect.
    with World(TIMEOUT, owns_group=True) as world:
        work[world.rank]()


def idle():
    pass


def read_from_dead_storage():
    os.mkfifo("dead")
    Path("dead").read_bytes()


def hang_with_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def repeat(step):
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        step()
        time.sleep(0.02)


def load():
    Path("weights").write_bytes(bytes(1 << 20))
    repeat(Path("weights").read_bytes)


def tokenise():
    repeat(Progress("Tokenising", 1, "rows", shown=False).advance)


class SlowLayer(torch.nn.Module):
    def forward(self, hidden):
        time.sleep(0.1)
        return hidden


def run_a_long_pass():
    torch.nn.Sequential(*(SlowLayer() for _ in range(int(LONG / 0.1))))(None)


def wait_for_another_job():
    with FileLock("cache.lock"):
        pass


def test_a_stuck_rank_is_named_even_while_another_works_and_then_ends_the_job(tmp_path):
    outcome = run(tmp_path, idle, tokenise, read_from_dead_storage)
    outcome.refused("No rank has made progress", "Rank 2 is stuck", "in read_from_dead_storage")
    warning = outcome.output.partition("error: ")[0]
    assert "for 1 seconds. Rank 2 is stuck" in warning and "in tokenise" not in warning


def test_a_rank_that_holds_the_gil_shows_its_own_stack(tmp_path):
    outcome = run(tmp_path, idle, hang_with_the_gil).refused("Rank 1 has been silent")
    assert "in hang_with_the_gil" in outcome.output


def test_slow_work_is_left_alone(tmp_path):
    assert "warning" not in run(tmp_path, idle, load, run_a_long_pass).succeeded().output


def test_ranks_that_have_moved_on_since_the_alarm_are_not_named():
    working, stuck = Report(None, 0, ""), Report(None, 9, "")
    patient, about_to_time_out = Report("untimed collective", 9, ""), Report("timed collective", 9, "")
    assert _has_recovered({0: patient, 1: working, 2: working}, 5)
    for other in (stuck, about_to_time_out, None):
        assert not _has_recovered({0: other, 1: working}, 5)
    assert not _has_recovered({0: patient, 1: patient}, 5)


def test_a_job_waits_for_a_cache_that_another_job_builds(tmp_path):
    def release():
        jobs.wait_for(lambda: any("has locked" in log.read_text() for log in tmp_path.glob("output-*")), 60)
        time.sleep(LONG)
        lock.release()

    lock = FileLock(tmp_path / "cache.lock", thread_local=False)
    lock.acquire()
    threading.Thread(target=release, daemon=True).start()
    run(tmp_path, idle, wait_for_another_job).succeeded()
