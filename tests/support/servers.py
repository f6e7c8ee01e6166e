"""A real MLflow server and a real S3-compatible one, on loopback. `scripts/install servers` installs both."""

import os
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests

from tests.support import jobs

KEY, SECRET = "tests-key", "s3cret-of-the-tests"
_FOLDER = "NEMO_MWPO_SERVERS"


@dataclass
class Server:
    address: str
    process: subprocess.Popen

    @contextmanager
    def frozen(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)


def _program(name):
    path = Path(os.environ.get(_FOLDER) or Path(__file__).parents[2] / ".venv/servers", "bin", name)
    if not path.exists():
        (pytest.fail if _FOLDER in os.environ else pytest.skip)(f"There is no {path}. Run scripts/install servers.")
    return path


@contextmanager
def _serving(command, port, health, folder, env):
    address, log = f"http://127.0.0.1:{port}", folder / "log.txt"
    env = {**os.environ, **env, "HOME": str(folder), "PYTHONPATH": ""}
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(requests.RequestException):
            return requests.get(address + health, timeout=5).ok

    try:
        jobs.wait_for(is_ready)
        yield Server(address, process)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def minio(folder):
    port = jobs.free_port()
    command = [_program("minio"), "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "objects"]
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off")
    return _serving(command, port, "/minio/health/cluster", folder, env)


def mlflow(folder):
    port = jobs.free_port()
    command = [_program("mlflow"), "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    env = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return _serving(command, port, "/health", folder, env)


class Bucket:
    """A new bucket. The environment leads to its server, with explicit keys."""

    def __init__(self, server, monkeypatch):
        import s3fs

        self._monkeypatch = monkeypatch
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        self.use(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL=server.address, AWS_DEFAULT_REGION="us-east-1")
        self.use(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
        self.use(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
        self.files = s3fs.S3FileSystem(use_listings_cache=False)
        assert self.files.s3.meta.endpoint_url == server.address  # before any request
        self.url = f"s3://{uuid.uuid4().hex}"
        self.files.mkdir(self.url)

    def use(self, **variables):
        import s3fs

        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()  # An instance keeps the keys that it began with.

    def put(self, name, path):
        self.files.put(str(path), f"{self.url}/{name}", recursive=path.is_dir())
        return f"{self.url}/{name}"

    def get(self, name, folder):
        self.files.get(f"{self.url}/{name}", str(folder), recursive=True)
        return folder

    def names(self, folder):
        return {Path(path).name for path in self.files.find(f"{self.url}/{folder}")}


class Experiment:
    """A new experiment's name, and what the server holds under it. The environment leads to that server."""

    def __init__(self, server, monkeypatch):
        self.server, self.name = server, uuid.uuid4().hex
        self.setting = f"mlflow.experiment={self.name}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)

    def _ask(self, method, path, **options):
        answer = requests.request(method, f"{self.server.address}/api/2.0/{path}", timeout=60, **options)
        answer.raise_for_status()
        return answer.json()

    def runs(self):
        """Returns each run's description, with its parameters and tags as dictionaries, oldest first."""
        found = self._ask("GET", "mlflow/experiments/get-by-name", params={"experiment_name": self.name})
        query = {"experiment_ids": [found["experiment"]["experiment_id"]], "order_by": ["start_time"]}
        runs = self._ask("POST", "mlflow/runs/search", json=query).get("runs", [])
        for run in runs:
            for kind in ("params", "tags"):
                run["info"][kind] = {entry["key"]: entry["value"] for entry in run["data"].get(kind, [])}
        return [run["info"] for run in runs]

    def history(self, run, metric):
        query = {"run_id": run["run_id"], "metric_key": metric, "max_results": 1000}
        points = self._ask("GET", "mlflow/metrics/get-history", params=query).get("metrics", [])
        return sorted((point["step"], point["value"]) for point in points)

    def artifact(self, run, name):
        folder = run["artifact_uri"].partition(":")[2].lstrip("/")
        return self._ask("GET", f"mlflow-artifacts/artifacts/{folder}/{name}")


def assert_nowhere(secret, folder):
    """Checks the names and the contents of all files, among which are the jobs' logs."""
    for path in folder.rglob("*"):
        assert secret not in str(path)
        assert path.is_dir() or secret.encode() not in path.read_bytes(), path
