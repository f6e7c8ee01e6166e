"""The ``wandb`` settings, and logging to Weights & Biases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from nemo_mwpo.atomic import writing
from nemo_mwpo.cache import digest_of
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.dashboards.base import LoggedRun
from nemo_mwpo.scoring.fixed_scores import OutOfTime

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


class WandbLog:
    def __init__(self, run: LoggedRun, settings: WandbSettings) -> None:
        import wandb

        self._folder = run.folder.path
        with self._calling("did not start"):
            self._run = wandb.init(
                entity=settings.entity,
                project=settings.project,
                name=settings.name or self._folder.name,
                id=digest_of(run.id),
                resume="allow",
                dir=self._folder,
                config=dict(run.config),
            )
            # W&B's own step cannot go back, so it would drop the steps that a resumed run takes again.
            # With the step as a metric, it shows both attempts.
            self._run.define_metric(_STEP)
            self._run.define_metric("*", step_metric=_STEP)

    def log(self, step: int, values: Mapping[str, object]) -> None:
        with self._calling("has failed"):
            self._run.log({**values, _STEP: step})

    def show_samples(self, step: int, lines: Sequence[Json]) -> None:
        from wandb import Table

        self.log(step, {"samples": Table(list(lines[0]), [list(line.values()) for line in lines])})

    def close(self, error: BaseException | None) -> None:
        try:
            with self._calling("did not finish"):
                self._run.finish(exit_code=_exit_code(error))
        except UserError as failure:
            say(str(failure))

    @contextmanager
    def _calling(self, failure: str) -> Iterator[None]:
        from wandb import Error

        try:
            with writing(self._folder / "wandb"):
                yield
        except Error as error:
            raise UserError(f"Weights & Biases {failure}: {error}") from error


def _exit_code(error: BaseException | None) -> int:
    """Weights & Biases shows a run as finished only for 0."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return 0 if error is None or isinstance(error, OutOfTime) else 1
