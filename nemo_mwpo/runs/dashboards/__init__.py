"""Logs metrics and sample replies to TensorBoard and, if asked for, to Weights & Biases and MLflow."""

from collections.abc import Mapping, Sequence

from nemo_mwpo.console import is_first_rank
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.dashboards.base import Dashboard, LoggedRun, named_values
from nemo_mwpo.runs.dashboards.mlflow_log import MlflowLog
from nemo_mwpo.runs.dashboards.mlflow_server import MlflowSettings
from nemo_mwpo.runs.dashboards.wandb_log import WandbLog, WandbSettings

__all__ = ["Dashboards", "LoggedRun", "MlflowSettings", "WandbSettings"]


class Dashboards:
    """A context manager that every rank may hold. Only rank 0 writes, and a write that fails is a `UserError`."""

    def __init__(
        self, run: LoggedRun, wandb: WandbSettings | None, mlflow: MlflowSettings, tensorboard: bool = True
    ) -> None:
        self._dashboards: list[Dashboard] = []
        if not is_first_rank():
            return
        if tensorboard:
            from nemo_mwpo.runs.dashboards.tensorboard_log import TensorBoardLog  # Its imports are slow.

            self._dashboards.append(TensorBoardLog(run))
        if wandb and wandb.project:
            self._dashboards.append(WandbLog(run, wandb))
        if mlflow.experiment:
            self._dashboards.append(MlflowLog(run, mlflow))

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        for dashboard in self._dashboards:
            dashboard.log(step, named_values(split, metrics))

    def show_samples(self, step: int, lines: Sequence[Json]) -> None:
        for dashboard in self._dashboards:
            dashboard.show_samples(step, lines)

    def __enter__(self) -> "Dashboards":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for dashboard in self._dashboards:
            dashboard.close(error)
