"""Extending, restarting and interrupting a run."""

import math
import os
import signal

import psutil
import pytest

from tests.engine.conftest import VALIDATION
from tests.support import jobs, stored

COSINE = ["optim.schedule=cosine", "train.global_batch_size=3"]
OUT_OF_TIME, RESTART = "train.max_time=0", "train.restart=true"


def test_an_extended_run_is_unfinished_and_ramps_through_a_stop(job):
    job.run(*COSINE, "train.epochs=2").succeeded()
    weights = (job.output / "model/model.safetensors").read_bytes()
    output = job.run(*COSINE, "train.epochs=4", OUT_OF_TIME).succeeded().output
    assert "Resuming after step 6 of 12" in output and RESTART in output and "ramps from 0.00067" in output
    assert not (job.output / "model").exists()
    assert (job.output / "earlier/model-step-6/model.safetensors").read_bytes() == weights
    assert "Held out" in job.run(*COSINE, "train.epochs=4").succeeded().output
    rates, cosine = stored.rates(job.output), [0.005 * (1 + math.cos(math.pi * n / 12)) for n in range(6, 12)]
    assert rates[6:] == pytest.approx(stored.ramped(rates[5], cosine, 3))


def test_the_closing_table_is_of_this_model_and_these_pairs(job):
    job.run(*COSINE, "train.max_steps=1").succeeded()
    assert "Held out" in job.run(*COSINE, "train.max_steps=1").succeeded().output
    assert "Held out" not in job.run(*COSINE, "train.max_steps=1", validation=VALIDATION[:2]).succeeded().output
    assert "Held out" not in job.run(*COSINE, "data.validation=null").succeeded().output
    assert not (job.output / "held_out.jsonl").exists()


def test_a_restart_keeps_the_trial_and_is_not_repeated_by_a_requeue(job):
    job.run(*COSINE, "method=hypo").succeeded()
    (job.output / "notes.txt").write_text("mine")
    names = [path.relative_to(job.output) for path in job.output.rglob("*") if path.is_file()]
    trial = {name: (job.output / name).read_bytes() for name in names if name.name not in ("lock", "notes.txt")}
    job.run(*COSINE, RESTART, f"model.name={job.output}/model").refused("would move")

    assert "after step 1 of 3" in job.run(*COSINE, RESTART, OUT_OF_TIME).succeeded().output
    assert "Resuming after step 1" in job.run(*COSINE, RESTART).succeeded().output
    assert [path.name for path in (job.output / "earlier").iterdir()] == ["run-1"]
    assert trial == {name: (job.output / "earlier/run-1" / name).read_bytes() for name in trial}
    assert (job.output / "notes.txt").exists() and job.metrics()[0]["loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("launcher", ["ours", "torchrun"])
@pytest.mark.wide(but=["ours"])
def test_a_signal_to_the_launcher_saves_and_stops(job, launcher):
    def interrupt(processes):
        jobs.wait_for(lambda: (job.output / "metrics.jsonl").exists() and job.metrics())
        if launcher == "ours":  # Ctrl-C
            os.killpg(processes[0].pid, signal.SIGINT)
        else:  # as Slurm sends it: to every process
            for process in (parent := psutil.Process(processes[0].pid), *parent.children()):
                process.terminate()

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={jobs.free_port()}"]
    command = [*(torchrun if launcher == "torchrun" else []), "-m", "nemo_mwpo", "train"]
    outcome = jobs.spawn(job.folder, *command, *job.arguments("devices=2", "train.epochs=500"), meanwhile=interrupt)
    step = job.metrics()[-1]["step"]
    assert f"Stopped by {'SIGINT' if launcher == 'ours' else 'SIGTERM'}, after step {step} of" in outcome.output
    assert (job.output / f"checkpoints/step-{step:06}").exists()
    assert launcher == "torchrun" or (outcome.code == 130 and "Traceback" not in outcome.output)
