"""Logs metrics and sample replies to TensorBoard and, if asked for, to Weights & Biases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from nemo_mwpo.cache import digest_of
from nemo_mwpo.console import is_first_rank, say
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.folder import writing

_STEP = "step"  # the metric that Weights & Biases plots the others against


@dataclass
class WandbSettings:
    project: Annotated[str | None, "Log to this Weights & Biases project. Needs pip install wandb."] = None
    entity: Annotated[str | None, "The Weights & Biases user or team"] = None
    name: Annotated[str | None, "The run's name in Weights & Biases. If null, its folder's."] = None

    def __post_init__(self) -> None:
        if not self.project and (self.entity or self.name):
            raise UserError("Weights & Biases is off until wandb.project is set.")
        if self.project and find_spec("wandb") is None:
            raise UserError("wandb.project needs the wandb package: pip install wandb")


@dataclass
class MlflowSettings:
    experiment: Annotated[str | None, "Log to this MLflow experiment. Needs pip install mlflow-skinny."] = None


class Dashboards:
    """A context manager that every rank may hold. Only rank 0 writes, and a write that fails is a `UserError`."""

    def __init__(self, folder: Path, step: int, wandb: WandbSettings, config: Mapping[str, object], run: str) -> None:
        """``step`` is the last step taken. ``run`` identifies the run, and stays the same when it resumes."""
        self.folder = folder
        self.tensorboard = self.wandb = None
        if not is_first_rank():
            return
        from nemo_mwpo.runs.tensorboard_log import TensorBoardLog

        self.tensorboard = TensorBoardLog(folder / "tensorboard", step + 1 if step else 0)
        if wandb.project:
            import wandb as library

            with self._calling_wandb("did not start"):
                self.wandb = library.init(
                    entity=wandb.entity,
                    project=wandb.project,
                    name=wandb.name or folder.name,
                    id=digest_of(run),
                    resume="allow",
                    dir=folder,
                    config=dict(config),
                )
                # W&B's own step cannot go back, so it would drop the steps that a resumed run takes again.
                # With the step as a metric, it shows both attempts.
                self.wandb.define_metric(_STEP)
                self.wandb.define_metric("*", step_metric=_STEP)

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        values = {f"{split}/{name}": value for name, value in metrics.items() if value is not None}
        if self.tensorboard:
            self.tensorboard.add_scalars(step, values)
        self._log_to_wandb(step, values)

    def show_samples(self, step: int, lines: Sequence[Json]) -> None:
        if self.tensorboard:
            for number, line in enumerate(lines, 1):
                # It takes Markdown, in which indented lines stay text.
                texts = (f"{name}:\n\n    " + "\n    ".join(line[name].splitlines()) for name in ("prompt", "reply"))
                self.tensorboard.add_text(step, f"samples/{number}", "\n\n".join(texts))
        if self.wandb:
            from wandb import Table

            self._log_to_wandb(step, {"samples": Table(list(lines[0]), [list(line.values()) for line in lines])})

    def __enter__(self) -> "Dashboards":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.wandb:
            # This rank alone must not fail here, nor hide the error that is ending the job.
            try:
                with self._calling_wandb("did not finish"):
                    self.wandb.finish(exit_code=_exit_code(error))
            except UserError as failure:
                say(str(failure))

    def _log_to_wandb(self, step: int, values: Mapping[str, object]) -> None:
        if self.wandb:
            with self._calling_wandb("has failed"):
                self.wandb.log({**values, _STEP: step})

    @contextmanager
    def _calling_wandb(self, failure: str) -> Iterator[None]:
        from wandb import Error

        try:
            with writing(self.folder / "wandb"):
                yield
        except Error as error:
            raise UserError(f"Weights & Biases {failure}: {error}") from error


def _exit_code(error: BaseException | None) -> int:
    """Weights & Biases shows a run as finished only for 0."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return 0 if error is None else 1
