"""SIGKILL while NeMo saves. NEMO_MWPO_KILLS=30 runs the soak in full."""

import json
import os
import random
import shutil
import signal
import sys
import tarfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from nemo_mwpo.runs.speed import MEASURED
from tests.aligner.conftest import Job
from tests.support import jobs, plain

RUN = ["method=mwpo", "model.optim.lr=1e-2", "trainer.dpo.val_check_interval=1", "trainer.dpo.save_interval=1"]
PHASES = ("save", "save_to", "train_single_step", "store_reference")
WATCHED = ("nemo_mwpo/", "shutil", "tarfile", "model_checkpoint", "dist_checkpointing/s")


def killed(rank, phase, moment, *arguments):
    """The command. ``rank`` gets SIGKILL at its ``moment``-th call, of a function or the system, within ``phase``."""
    import nemo_mwpo

    nemo_mwpo.register()
    from nemo_mwpo.aligner.batch_builder import BatchBuilder
    from nemo_mwpo.aligner.trainer import PreferenceTrainer

    calls, inside, pid = Counter(), [], os.getpid()

    def count(frame, event, argument):
        if event in ("call", "c_call") and any(name in frame.f_code.co_filename for name in WATCHED):
            calls[inside[-1]] += 1
            if (inside[-1], calls[phase]) == (phase, moment):
                os.kill(pid, signal.SIGKILL)

    def watch(owner, name):
        def watched(*args, **kwargs):
            inside.append(name)
            sys.setprofile(count)
            result = real(*args, **kwargs)
            sys.setprofile(count if len(inside) > 1 else None)
            inside.pop()
            return result

        real = getattr(owner, name)
        setattr(owner, name, watched)

    from nemo.core import ModelPT

    if rank in (None, int(os.environ["RANK"])):
        os.register_at_fork(after_in_child=lambda: sys.setprofile(None))
        for owner, name in zip((PreferenceTrainer, ModelPT, PreferenceTrainer, BatchBuilder), PHASES, strict=True):
            watch(owner, name)
    jobs.command_line(*arguments)
    Path(f"calls-{os.environ['RANK']}").write_text(json.dumps(calls))


def run(job, function=jobs.command_line, ranks=2):
    arguments = job.arguments(*RUN, f"cache_dir={job.folder}/cache")
    return jobs.fork(job.folder, "aligner", *arguments, ranks=ranks, function=function)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, nemo):
    job = Job(tmp_path_factory.mktemp("whole"), nemo)
    run(job, partial(killed, None, None, None)).succeeded()
    job.weights = job.trained().state_dict()
    return job


def assert_ends_as(job, whole, tolerance=0):
    for split in ("train", "validation"):
        for found, expected in zip(job.metrics(split), whole.metrics(split), strict=True):
            plain.assert_metrics(found, expected, skip=(*MEASURED, "split"))
    torch.testing.assert_close(job.trained().state_dict(), whole.weights, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NEMO_MWPO_KILLS", "1"))))
def test_a_job_that_is_killed_at_any_moment_ends_with_the_same_weights(job, whole, seed):
    generator, phase = random.Random(seed), PHASES[seed % len(PHASES)]
    rank = 0 if phase.startswith("save") and seed % 3 < 2 else generator.randrange(2)
    # The count varies a little from run to run.
    moment = generator.randint(1, int(0.98 * json.loads((whole.folder / f"calls-{rank}").read_text())[phase]))
    assert run(job, partial(killed, rank, phase, moment)).code
    run(job).succeeded()
    assert_ends_as(job, whole)


def killed_before(moment, *arguments):
    from nemo.utils.callbacks import NeMoModelCheckpoint

    owner, name, applies = {
        "a last checkpoint is whole": (NeMoModelCheckpoint, "remove_checkpoint_unfinished_marker", "-last"),
        "the one before is removed": (NeMoModelCheckpoint, "_remove_checkpoint", "-last"),
        "the model is packed": (tarfile.TarFile, "addfile", "model_config"),
    }[moment]

    def call(*args, **kwargs):
        if any(applies in str(argument) for argument in args):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    real = getattr(owner, name)
    setattr(owner, name, staticmethod(call) if name.endswith("marker") else call)
    jobs.command_line(*arguments)


@pytest.mark.wide
def test_kills_at_the_moments_that_nemo_does_not_get_over(job):
    for moment in ("a last checkpoint is whole", "the one before is removed", "the model is packed"):
        outcome = run(job, partial(killed_before, moment), ranks=1)
        assert outcome.code == -signal.SIGKILL and not job.saved.exists(), outcome.output
    assert "The trained model is" in run(job, ranks=1).succeeded().output
    assert [line["step"] for line in job.metrics()] == [1, 2]
    job.trained()


def test_a_finished_run_replaces_a_model_that_is_not_whole(job, whole):
    shutil.copytree(whole.log_dir, job.log_dir, ignore=shutil.ignore_patterns("exported", ".megatron_gpt.*"))
    job.saved.write_bytes(b"")
    assert "already finished" in run(job, ranks=1).succeeded().output
    assert_ends_as(job, whole)
