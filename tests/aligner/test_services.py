"""Runs that read from a real S3-compatible server and log to a real MLflow server."""

import signal

import pytest

from tests.aligner import entry
from tests.aligner.conftest import TRAIN, VALIDATION
from tests.support import jobs, servers, tiny


@pytest.mark.wide
def test_a_run_reads_a_bucket_and_resumes_in_its_mlflow_run(job, bucket, experiment):
    train = bucket.put("train.jsonl", tiny.write_jsonl(job.folder / "part.jsonl", TRAIN))
    validation = bucket.put("validation.jsonl", tiny.write_jsonl(job.folder / "part.jsonl", VALIDATION))
    settings = [f"model.data.data_prefix={{train: [{train}], validation: [{validation}]}}"]
    settings += [experiment.setting, "mlflow.name=1e3", "mlflow.tags.team=007"]

    job.run(*settings, "trainer.dpo.max_epochs=1", ranks=2).succeeded()
    job.run(*settings).succeeded()

    (run,) = experiment.runs()
    assert (run["status"], run["run_name"], run["tags"]["team"]) == ("FINISHED", "1e3", "007")
    assert (run["params"]["model.global_batch_size"], run["tags"]["resumed.trainer.dpo.max_epochs"]) == ("8", "2")
    assert experiment.history(run, "train/loss") == [(step, job.metrics()[step - 1]["loss"]) for step in (1, 2)]
    assert experiment.history(run, "validation/loss")[-1] == (2, job.metrics("validation")[-1]["loss"])
    servers.assert_nowhere(servers.SECRET, job.folder)

    # A restart is another run. This one is a user's script, and is told that its time is up.
    arguments = ["--script", entry.SCRIPT, *job.arguments(*settings, "train.restart=true")]
    jobs.fork(job.folder, signal.SIGUSR1, 0, *arguments, function=entry.signalled).succeeded()
    assert [run["status"] for run in experiment.runs()] == ["FINISHED", "KILLED"]


def test_a_url_with_a_secret_is_refused(job):
    url = f"http://127.0.0.1:{jobs.free_port()}/a.jsonl?signature=hush"
    job.run(f"model.data.data_prefix.train=['{url}']").refused("a.jsonl?*** has a password or a query")
    servers.assert_nowhere("hush", job.folder)
