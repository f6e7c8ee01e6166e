"""Trains a tiny model on many CPU ranks, kills them, resumes on fewer, and compares the result with one rank's.

    python -m scripts.try_many_ranks [RANKS [RANKS AFTER THE KILL]]

The defaults are 32 and 24. Each job is the real command with `devices=N`, under `ulimit -Sn 128`.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from transformers.utils.logging import disable_progress_bar

from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import jobs, tiny

OPEN_FILES = 128
STEPS, KILLED_AFTER = 8, 2
LIMIT_SECONDS = 3600


class Peaks:
    """The most that any rank has held."""

    def __init__(self) -> None:
        self.files = self.memory = 0

    def measure(self, ranks: list[psutil.Process]) -> None:
        for rank in ranks:
            with suppress(psutil.Error):
                self.files = max(self.files, rank.num_fds())
                self.memory = max(self.memory, rank.memory_full_info().uss)

    def __str__(self) -> str:
        return f"a rank held at most {self.files} descriptors and {self.memory >> 20} MiB of its own"


def limit_open_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def train(job: Job, arguments: list[str], ranks: int, kill_when: Callable[[], bool] = lambda: False) -> jobs.Outcome:
    """Runs the command until it ends, or until ``kill_when``, when all of its processes get SIGKILL."""
    command = [sys.executable, "-m", "nemo_mwpo", "train", *arguments, f"devices={ranks}"]
    log, peaks, began = job.folder / "output.txt", Peaks(), time.monotonic()
    with log.open("w") as output:
        launcher = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, preexec_fn=limit_open_files)
    next_look = began
    try:
        while launcher.poll() is None and not kill_when():
            assert time.monotonic() - began < LIMIT_SECONDS, f"The job hangs:\n{log.read_text()}"
            if time.monotonic() > next_look:
                peaks.measure(launcher.children() if ranks > 1 else [launcher])
                next_look = time.monotonic() + 0.5
            time.sleep(0.01)
    finally:
        kill(launcher)
    print(f"devices={ranks}: exit code {launcher.wait()} after {time.monotonic() - began:.0f} s; {peaks}", flush=True)
    return jobs.Outcome(launcher.wait(), log.read_text())


def kill(launcher: psutil.Popen) -> None:
    processes = [launcher, *launcher.children(recursive=True)] if launcher.poll() is None else []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    jobs.wait_for(lambda: all(map(jobs.is_gone, processes)))


def try_ranks(folder: Path, before: int, after: int) -> None:
    model = tiny.save_model(folder / "model")
    alone, many = Job(folder, model, "alone"), Job(folder, model, "many")
    batch = max(before, after) + 5  # Every rank has a pair, and some have more than others.
    rows = tiny.rows(batch * STEPS)
    settings = ["backend=cpu", "method=hypo_mwpo", *GRADIENT_RUN, "optim.lr=10", "optim.betas=[0.9,0.99]"]
    settings += [f"train.global_batch_size={batch}", f"train.save_interval={KILLED_AFTER}"]
    # The planner shares out the memory that is free, of which so many ranks leave little.
    settings += ["device_memory=4GB"]
    train(alone, alone.arguments(*settings, train=rows), 1).succeeded()

    arguments = many.arguments(*settings, f"cache_dir={folder / 'other'}", train=rows)
    checkpoint = many.output / f"checkpoints/step-{KILLED_AFTER:06}"
    killed = train(many, arguments, before, kill_when=checkpoint.exists)
    assert killed.code == -9 and not (many.output / "model").exists(), killed.output
    assert len(list(checkpoint.glob("rank-*"))) == before
    resumed = train(many, arguments, after).succeeded()
    assert "Resuming after step" in resumed.output, resumed.output
    assert len(many.metrics()) == STEPS
    many.assert_same_run(alone)
    print(f"{before} ranks, killed and resumed on {after}, have the metrics, replies and weights of one rank.")


def main(before: int = 32, after: int = 24) -> None:
    disable_progress_bar()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        try_ranks(Path(folder), before, after)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
