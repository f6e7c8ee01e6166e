"""Writes a run's config, metrics, validation scores and sample replies as it goes, in either trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from statistics import fmean

import numpy as np

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import World
from nemo_mwpo.console import say
from nemo_mwpo.data.tokens.pairs import Dropped
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods import Method, PairScores
from nemo_mwpo.runs.dashboards import Dashboards
from nemo_mwpo.runs.folder import DROPPED, HELD_OUT, SAMPLES, Origin, RunFolder, validation_at
from nemo_mwpo.runs.progress import RunProgress, State
from nemo_mwpo.runs.shared_folder import writing_together
from nemo_mwpo.runs.speed import StepWork, measure
from nemo_mwpo.scoring.metrics import Diverged, Metrics, summary

Listener = Callable[[int, str, Metrics], None]  # called with a step's number, "train" or "validation", and its metrics


class Records:
    """A run's logger. Each method is a collective, so every rank must call it."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        self.folder, self.world = folder, world
        self.listeners: list[Listener] = []
        self.dashboards: Dashboards | None = None

    def describe(
        self, settings: Mapping[str, object], name: str, method: Method, dropped: Mapping[str, Iterable[Dropped]]
    ) -> None:
        """Writes config.yaml and dropped.jsonl. ``name`` is the method's, and ``dropped`` has each split's rows."""
        resolved = {"method": {"name": name, **asdict(method)}, "backend": current_backend().name}
        self.config = {**settings, **resolved}
        lines = ({"split": split, **asdict(row)} for split, rows in dropped.items() for row in rows)
        with self.world.fail_together():
            self.folder.write_config(self.config)
            self.folder.write_lines(DROPPED, lines)

    def rewind(self, step: int, validates: bool = True) -> None:
        """Deletes the records of the steps after ``step``. ``validates`` says whether the run has a validation set."""
        with writing_together(self.folder.path, self.world):
            self.folder.rewind(step, validates)

    def _set_progress(self, steps: int, state: State) -> None:
        self.world.on_rank_zero(partial(RunProgress(steps, state).write, self.folder))

    @contextmanager
    def training(self, steps: int) -> Iterator[None]:
        """Records the run as under way within the block, and as diverged if it raises `Diverged`."""
        self._set_progress(steps, "training")
        try:
            yield
        except Diverged:
            self._set_progress(steps, "diverged")
            raise

    def finish(self, steps: int) -> None:
        """Records the run as finished, unless it diverged and was then only shortened to end at the same weights."""
        progress = self.world.on_rank_zero(partial(RunProgress.read, self.folder))
        if progress is None or progress.state != "diverged":
            self._set_progress(steps, "finished")

    def log(self, step: int, split: str, metrics: Metrics, started: float, work: StepWork | None = None) -> Metrics:
        """Logs ``metrics`` with the peak memory and the speed since the time ``started``, and returns all of them."""
        metrics = metrics | measure(metrics["pairs"] or 0, work, started)
        with self.world.fail_together():  # Only the first rank writes, and so only it meets a full disk.
            self.folder.log(step, split, metrics)
            if self.dashboards:
                self.dashboards.log(step, split, metrics)
        for listener in self.listeners:
            listener(step, split, metrics)
        return metrics

    def log_samples(self, step: int, lines: Sequence[Json], validates: bool) -> Metrics:
        """Logs sample replies, and returns their metrics. If the step ``validates``, its validation logs those."""
        metrics: Metrics = {f"reply_{name}": fmean(line[name] for line in lines) for name in ("tokens", "stopped")}
        with self.world.fail_together():
            self.folder.add_lines(SAMPLES, lines)
            if self.dashboards:
                self.dashboards.show_samples(step, lines)
                if not validates:
                    self.dashboards.log(step, "validation", metrics)
        return metrics

    def log_validation(
        self,
        step: int,
        metrics: Metrics,
        started: float,
        origins: Iterable[Origin],
        scores: PairScores,
        prompt_keys: np.ndarray | None,
    ) -> Metrics:
        """Logs a validation's metrics as `log` does, writes each pair's scores, and prints a summary."""
        metrics = self.log(step, "validation", metrics, started)
        rows = list(origins)
        for name in (validation_at(step), HELD_OUT):
            self.world.on_rank_zero(partial(self.folder.write_pairs, name, rows, scores, prompt_keys))
        say(f"Validation after step {step}: {summary(metrics)}")
        return metrics
