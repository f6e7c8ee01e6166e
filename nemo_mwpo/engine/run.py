"""The entry points of ``train`` and ``evaluate``, which the commands and the Python API share.

Each starts the ranks, and returns in every rank. A process that only launches them exits when they do.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nemo_mwpo.backends import current_backend
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import say
from nemo_mwpo.engine.checkpoint.best import History
from nemo_mwpo.engine.checkpoint.format import latest_checkpoint
from nemo_mwpo.engine.job import Job, start_job, start_world
from nemo_mwpo.engine.layout.checks import SAVE_MEMORY
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.collapse import Health
from nemo_mwpo.runs.folder import CHECKPOINTS, RunFolder
from nemo_mwpo.runs.memory import within_memory
from nemo_mwpo.runs.resume.earlier import end_restart
from nemo_mwpo.scoring.fixed_scores import OutOfTime

Follow = Callable[[Json], None]  # is called with each new line of metrics


class Outcome(NamedTuple):
    """The result of a run, or of the last run of a sweep."""

    finished: bool  # False if it stopped early, to be resumed
    lines: list[Json]  # its metrics
    best: Json | None = None  # the validation metrics of its best checkpoint that has not collapsed
    collapse: Sequence[str] = ()  # the signs that the model had collapsed by its last checkpoint


def for_training(settings: Settings, name_in_sweep: str = "") -> Settings:
    """Checks that ``settings`` name a model and training data, and returns them with their output folder."""
    if not settings.model.name or not settings.data.train:
        raise UserError("Training needs model.name and data.train, or a recipe. To try it out, give recipe=example.")
    folder = settings.output_dir or f"outputs/{'sweep' if name_in_sweep else settings.method['name']}"
    return replace(settings, output_dir=str(Path(folder, name_in_sweep)))


def train(runs: Sequence[Settings], follow: Follow | None = None) -> Outcome:
    """Trains each of ``runs`` in turn. They come from `for_training`."""
    with start_world(runs) as world:
        from nemo_mwpo.engine import loop  # It imports Megatron, which `start_world` has set up.

        for settings in runs:
            world.on_rank_zero(settings.mlflow.check_server)
        for number, settings in enumerate(runs, 1):
            if len(runs) > 1:
                say(f"Run {number} of {len(runs)}: {settings.output_dir}")
            folder = RunFolder(str(settings.output_dir))
            try:
                with within_memory("The job", SAVE_MEMORY):
                    # No variable holds the job, so it is freed before the next run starts.
                    loop.train(_with_listener(start_job(world, settings, settings.data, trains=True), follow))
            except OutOfTime as stop:
                say(str(stop))
                return world.on_rank_zero(partial(_outcome, False, folder))
            current_backend().release_memory()
        # This comes after the whole sweep. Otherwise, one that is resumed would restart the runs that it has finished.
        for settings in runs:
            world.on_rank_zero(partial(end_restart, Path(str(settings.output_dir))))
        return world.on_rank_zero(partial(_outcome, True, folder))


def _outcome(finished: bool, folder: RunFolder) -> Outcome:
    latest = latest_checkpoint(folder.path / CHECKPOINTS)
    if latest is None:
        return Outcome(finished, folder.metrics())
    best = History.read(folder, latest).best
    signs = Health(folder).signs(latest.step)
    return Outcome(finished, folder.metrics(), best, [sign.text for sign in signs])


def _with_listener(job: Job, follow: Follow | None) -> Job:
    if follow:
        job.records.listeners.append(lambda step, split, metrics: follow({"step": step, "split": split, **metrics}))
    return job


def for_evaluation(settings: Settings) -> Settings:
    """Checks that ``settings`` name a model and a validation set, and returns them with their output folder."""
    if not settings.model.name or not (settings.data.validation or settings.data.validation_size):
        raise UserError("Evaluation needs model.name and data.validation.")
    return replace(settings, output_dir=settings.output_dir or "outputs/evaluate")


def evaluate(settings: Settings, follow: Follow | None = None) -> Outcome:
    """Evaluates a model on the validation set. ``settings`` come from `for_evaluation`."""
    # The training data is read only if the validation set is split off from it.
    data = settings.data if settings.data.validation_size else replace(settings.data, train=None)
    with start_world([settings]) as world:
        from nemo_mwpo.engine import evaluation  # It imports Megatron, which `start_world` has set up.

        try:
            with within_memory("The job", SAVE_MEMORY):
                job = start_job(world, settings, data, trains=False)
                line = evaluation.evaluate(job)
        except OutOfTime as stop:
            say(str(stop))
            return Outcome(False, [])
        if follow:
            follow(line)
        return Outcome(True, [line], line)
