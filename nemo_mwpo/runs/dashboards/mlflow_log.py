"""Logs a run to MLflow from a thread, so that a slow or absent server neither delays nor stops the training."""

import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from nemo_mwpo.cluster.signals import Interrupted
from nemo_mwpo.console import say
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.dashboards.base import LoggedRun, named_values
from nemo_mwpo.runs.dashboards.mlflow_server import MlflowSettings, cause_of, connect, experiment_id, server
from nemo_mwpo.runs.folder import METRICS, SAMPLES
from nemo_mwpo.scoring.fixed_scores import OutOfTime
from nemo_mwpo.versions import versions

_ID_TAG = "nemo_mwpo.id"  # MLflow chooses a run's id, so a resumed run is found by this.
_SEND_SECONDS = 5
_CLOSE_SECONDS = 20  # within the 30 that a scheduler leaves between SIGTERM and the kill
_LINES_AT_ONCE = 100
_MAX_NAME = 250


class MlflowLog:
    """What the server has not taken yet waits in memory, and is tried again."""

    def __init__(self, run: LoggedRun, settings: MlflowSettings) -> None:
        self._run, self._settings = run, settings
        self._client = connect()
        self._id = ""  # MLflow's, once the server has started the run
        self._earlier = run.folder.metrics(), run.folder.samples()  # what earlier jobs have recorded
        self._metrics: deque[tuple[int, float, Mapping[str, float]]] = deque()  # each with its step and time
        self._samples: deque[tuple[int, Sequence[Json]]] = deque()
        self._status = "RUNNING"
        self._is_failing = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="mlflow", daemon=True)
        self._thread.start()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._metrics.append((step, time.time(), values))

    def show_samples(self, step: int, lines: Sequence[Json]) -> None:
        self._samples.append((step, lines))

    def close(self, error: BaseException | None) -> None:
        is_stopped = isinstance(error, OutOfTime | Interrupted)
        self._status = "FINISHED" if error is None else "KILLED" if is_stopped else "FAILED"
        self._closed.set()
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive() or self._is_failing:
            say(f"MLflow lacks some of this run. {METRICS} and {SAMPLES} in {self._run.folder.path} have all of it.")

    def _keep_sending(self) -> None:
        self._try_sending("RUNNING")
        while not self._closed.wait(_SEND_SECONDS):
            self._try_sending("RUNNING")
        self._try_sending(self._status)

    def _try_sending(self, status: str) -> None:
        try:
            self._id = self._id or self._start()
            self._send_metrics()
            if status != "RUNNING":
                self._client.set_terminated(self._id, status)
            self._send_samples()  # last, since artifacts may go to a store of their own, which can fail alone
        except Exception as error:
            if not self._is_failing:
                say(f"Logging to MLflow at {server()} has failed: {cause_of(error)}. Training goes on.")
            self._is_failing = True
        else:
            if self._is_failing:
                say("MLflow has caught up.")
            self._is_failing = False

    def _start(self) -> str:
        """Finds the run on the server or creates it, logs its settings, and returns its id."""
        from mlflow.entities import Param, RunTag
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        client, settings = self._client, self._settings
        experiment = experiment_id(client, str(settings.experiment))
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{self._run.id}'", max_results=1)
        name = settings.name or self._run.folder.path.resolve().name
        run = found[0] if found else client.create_run(experiment, tags={_ID_TAG: self._run.id}, run_name=name)
        run_id, known = run.info.run_id, run.data.params

        config = {**self._run.config, "versions": versions()}
        values = {_valid_name(key): str(value)[:MAX_PARAM_VAL_LENGTH] for key, value in _flattened(config)}
        # A parameter cannot change, so one that a resumed run has changed becomes a tag.
        changed = {
            f"resumed.{key}": value
            for key, value in values.items()
            if known.get(key, value) != value or f"resumed.{key}" in run.data.tags
        }
        params = [Param(key, value) for key, value in values.items() if key not in known]
        tags = [RunTag(_valid_name(key), str(value)) for key, value in (changed | settings.tags).items()]
        client.log_batch(run_id, params=params, tags=tags)
        client.update_run(run_id, "RUNNING")
        self._add_earlier(max((x.step for x in client.get_metric_history(run_id, "train/loss")), default=0))
        return run_id

    def _add_earlier(self, last_step: int) -> None:
        """Queues what earlier jobs have recorded from ``last_step`` on, which the server may have only in part."""
        (metrics, samples), self._earlier = self._earlier, ([], [])
        for line in reversed(metrics):
            step, split = line.pop("step"), line.pop("split")
            if step > last_step or (step == last_step and split != "train"):
                self._metrics.appendleft((step, time.time(), named_values(split, line)))
        for step in sorted({line["step"] for line in samples if line["step"] >= last_step}, reverse=True):
            self._samples.appendleft((step, [line for line in samples if line["step"] == step]))

    def _send_metrics(self) -> None:
        from mlflow.entities import Metric

        while lines := list(islice(self._metrics.copy(), _LINES_AT_ONCE)):  # The training thread may append meanwhile.
            batch = [
                Metric(_valid_name(name), value, int(seconds * 1000), step)
                for step, seconds, values in lines
                for name, value in values.items()
            ]
            self._client.log_batch(self._id, batch, synchronous=True)
            for _ in lines:
                self._metrics.popleft()

    def _send_samples(self) -> None:
        while self._samples:
            step, lines = self._samples[0]
            self._client.log_dict(self._id, {"replies": list(lines)}, f"samples/step-{step:06}.json")
            self._samples.popleft()


def _flattened(tree: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _valid_name(name: str) -> str:
    """Returns a name that MLflow takes: a plain relative path. A metric's may hold a data source's pattern or URL."""
    parts = re.sub(r"[^\w./ -]", "_", name[:_MAX_NAME]).split("/")
    return "/".join(part for part in parts if part.strip("."))
