"""Changing, restarting and interrupting a run."""

import math
import signal

import pytest

from tests.aligner import entry
from tests.support import jobs, stored, tiny

FOUR_STEPS = [
    *("model.global_batch_size=4", "model.optim.sched.warmup_steps=0", "model.optim.sched.constant_steps=0"),
    "model.optim.sched.min_lr=0",
]


def test_sigterm_saves_at_once_and_a_resume_takes_the_new_learning_rate(job):
    arguments = job.arguments(*FOUR_STEPS, "model.optim.lr=0.01", "model.data.num_workers=1")
    outcome = jobs.fork(job.folder, signal.SIGTERM, 0, *arguments, ranks=2, function=entry.signalled)
    assert outcome.code == 143 and "Stopped by SIGTERM, after step 1 of 4" in outcome.output, outcome.output
    assert not job.metrics("validation") and not job.saved.exists()

    output = job.run(*FOUR_STEPS, "model.optim.lr=0.002").succeeded().output
    assert "model.optim.lr was 0.01 up to step 1, and is 0.002" in output
    cosine = [0.001 * (1 + math.cos(math.pi * step / 4)) for step in (1, 2, 3)]
    assert stored.rates(job.log_dir) == pytest.approx([0.01, *cosine])
    job.run(*FOUR_STEPS, "model.optim.lr=0.5").refused("its model.optim.lr is 0.002", "train.restart=true")


@pytest.mark.wide
def test_a_users_script_restarts_once_and_keeps_the_trial(job):
    job.run("method=hypo").succeeded()
    model, metrics = job.saved.read_bytes(), (job.log_dir / "metrics.jsonl").read_bytes()
    arguments = ["aligner", "--script", entry.SCRIPT, *job.arguments("trainer.devices=2", "train.restart=true")]
    jobs.fork(job.folder, 1, *arguments, ranks=2, function=entry.warned_in_step).succeeded()
    assert "Resuming after step 1" in jobs.fork(job.folder, *arguments, ranks=2).succeeded().output
    (trial,) = (job.log_dir / "earlier").iterdir()
    assert (trial / "checkpoints" / job.saved.name).read_bytes() == model != job.saved.read_bytes()
    assert (trial / "metrics.jsonl").read_bytes() == metrics
    assert tiny.read_jsonl(job.log_dir / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2))


def test_the_distributed_optimizer_stops_before_an_update_that_is_not_finite(job):
    overrides = ["model.optim.name=mcore_distributed_optim", "trainer.precision=bf16"]
    outcome = jobs.fork(job.folder, "aligner", *job.arguments(*overrides), function=entry.with_infinite_gradient)
    outcome.refused("gradient of step 1 is not finite")
    assert (job.folder / "weights").read_text() == "unchanged"
