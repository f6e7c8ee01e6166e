"""Logging to a real MLflow server, when it or the settings go wrong. The trainers' tests cover whole runs."""

import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nemo_mwpo import UserError
from nemo_mwpo.runs.dashboards import Dashboards, LoggedRun, MlflowSettings, mlflow_log
from nemo_mwpo.runs.dashboards.mlflow_server import connect
from nemo_mwpo.runs.folder import RunFolder
from tests.support import jobs


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(mlflow_log, "_SEND_SECONDS", 0.05)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


def dashboards(folder, experiment, step=0, config=None):
    run = LoggedRun(RunFolder(folder), "id", step, config or {})
    return Dashboards(run, None, MlflowSettings(experiment), tensorboard=False)


def test_an_outage_delays_nothing_and_loses_nothing(experiment, tmp_path, monkeypatch, capsys):
    MlflowSettings(experiment.name).check_server()
    with dashboards(tmp_path, experiment.name) as boards:
        boards.log(1, "train", {"loss": 0.5, "agreement/s3://b/*.jsonl": 1.0, "margin": None})
        jobs.wait_for(lambda: any(experiment.history(run, "train/loss") for run in experiment.runs()))
        with monkeypatch.context() as patch, experiment.server.frozen():
            patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
            started = time.monotonic()
            boards.log(2, "train", {"loss": 0.25})
            assert time.monotonic() - started < 0.5
            jobs.wait_for(lambda: "Training goes on" in capsys.readouterr().out)
        boards.log(3, "train", {"loss": 0.125})
    (run,) = experiment.runs()
    assert (run["status"], experiment.history(run, "train/loss")) == ("FINISHED", [(1, 0.5), (2, 0.25), (3, 0.125)])
    assert experiment.history(run, "train/agreement/s3_/b/_.jsonl") == [(1, 1.0)]
    assert "MLflow has caught up" in capsys.readouterr().out


def test_a_resumed_run_sends_what_a_dead_server_missed(experiment, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{jobs.free_port()}")
        MlflowSettings(experiment.name).check_server()
        with dashboards(tmp_path, experiment.name) as boards:
            for log in (boards.log, RunFolder(tmp_path).log):
                log(1, "train", {"loss": 0.5})
    said = "".join(capsys.readouterr())
    assert "is not answering: Connection refused" in said and "MLflow lacks some of this run" in said
    assert "secret" not in said

    with pytest.raises(ZeroDivisionError), dashboards(tmp_path, experiment.name, step=1) as boards:
        boards.log(2, "train", {"loss": 0.25})
        raise ZeroDivisionError
    (run,) = experiment.runs()
    assert (run["status"], experiment.history(run, "train/loss")) == ("FAILED", [(1, 0.5), (2, 0.25)])


def test_a_deleted_experiment(experiment):
    client = connect()
    client.delete_experiment(client.create_experiment(experiment.name))
    with pytest.raises(UserError, match="was deleted"):
        MlflowSettings(experiment.name).check_server()


@pytest.mark.parametrize("status", [401, 503])
def test_a_gateway_that_refuses_ends_the_job_but_one_that_is_down_does_not(status, monkeypatch, capsys):
    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{server.server_port}")
        try:
            MlflowSettings("any").check_server()
            said = capsys.readouterr().out
        except UserError as error:
            said = str(error)
        server.shutdown()
    assert ("UNAUTH" if status == 401 else "Training goes on") in said
    assert "secret" not in said


def test_mistakes_in_the_settings(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(UserError, match=r"off until mlflow\.experiment"):
        MlflowSettings(name="run")
    with pytest.raises(UserError, match="Set MLFLOW_TRACKING_URI"):
        MlflowSettings("any").check_server()
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match="pip install mlflow-skinny"):
        MlflowSettings("any").check_server()
