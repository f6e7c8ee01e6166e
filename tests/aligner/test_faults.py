"""What clusters do to jobs."""

import signal
from functools import partial

import pytest

from nemo_mwpo.runs.resume.lock import lock
from tests.aligner import entry
from tests.aligner.conftest import BETA, SGD
from tests.aligner.test_layouts import PP, TP
from tests.support import jobs, nodes, spy


@nodes.needs_namespaces
@pytest.mark.wide
def test_two_nodes(job, llama):
    arguments = job.arguments("method=mwpo", f"method.beta={BETA}", TP, *SGD)
    nodes.spawn(
        job.folder, partial(nodes.pytorchjob, processes=2), "-m", "nemo_mwpo", "aligner", *arguments
    ).succeeded()
    job.assert_matches_plain(llama, "mwpo")


def test_a_warning_to_any_rank_saves_and_stops(job, llama):
    arguments = job.arguments("method=hypo", f"method.beta={BETA}", *SGD)
    outcome = jobs.fork(job.folder, signal.SIGUSR1, 0, *arguments, ranks=2, function=entry.signalled).succeeded()
    assert "Stopped in time, after step 1 of 2" in outcome.output
    assert "Resuming after step 1" in jobs.fork(job.folder, "aligner", *arguments, ranks=2).succeeded().output
    job.assert_matches_plain(llama, "hypo")


def test_saving_starts_no_process(job):
    """A child of a rank can hang on a lock that another thread held, and can outlive a killed rank."""
    arguments = job.arguments("++exp_manager.checkpoint_callback_params.async_save=true")
    outcome = jobs.fork(job.folder, "aligner", *arguments, function=entry.without_processes).succeeded()
    assert "async_save is turned off" in outcome.output
    assert job.saved.exists() and list(job.saved.parent.glob("*-last/.metadata"))


def test_two_jobs_cannot_write_one_folder(job):
    lock(job.log_dir)
    job.run().refused("Another job is writing")
    assert [path.name for path in job.log_dir.iterdir()] == [".lock"]


def test_hccl_has_every_collective_that_is_issued(job):
    arguments = job.arguments("method=mwpo", "trainer.precision=bf16", PP)
    jobs.fork(job.folder, "aligner", *arguments, ranks=4, function=spy.command_line).succeeded()
    spy.assert_hccl_can(spy.calls(job.folder))


def test_a_model_that_has_collapsed_is_not_handed_over(job):
    output = job.run("model.optim.name=adamw", "~model.optim.sched", "model.optim.lr=10").succeeded().output
    assert "has collapsed, so do not use it" in output and "The trained model is" not in output
    assert job.saved.exists()
