"""The names of the files in a run's folder, and reading and writing them."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import yaml

from nemo_mwpo.atomic import atomic_write, remove_abandoned, writing
from nemo_mwpo.console import is_first_rank
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods import PairScores
from nemo_mwpo.versions import versions

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
DROPPED = "dropped.jsonl"
PAIRS = "pairs.jsonl"  # each pair's scores, from `evaluate`
HELD_OUT = "held_out.jsonl"  # each pair's scores, from a run's latest validation
SAMPLES = "samples.jsonl"
VALIDATIONS = "validations"
CHECKPOINTS = "checkpoints"
MODEL = "model"  # `train` has this export, and the next, only while the run is finished.
ADAPTER = "adapter"
TEXTS = f"{VALIDATIONS}/texts.jsonl"  # the validation pairs' texts, in the order of their scores
WATCHED = f"{VALIDATIONS}/training-pairs.jsonl"  # with nothing held out: a few pairs' mean scores, by step
PROGRESS = "run_progress.json"
RECORDS = (CONFIG, METRICS, DROPPED, HELD_OUT, VALIDATIONS, PROGRESS)  # what a restart moves aside
Origin = tuple[str | None, int | None]  # a pair's file and row


def validation_at(step: int) -> str:
    """Returns the file of the validation pairs' scores after ``step``. Step 0 has the starting model's."""
    return f"{VALIDATIONS}/step-{step:06}.jsonl"


def checkpoint_at(step: int) -> str:
    """Returns the name, within `CHECKPOINTS`, of the checkpoint that `train` saves after ``step``."""
    return f"step-{step:06}"


class RunFolder:
    """Reads and writes the files of one run. Every rank may hold one, but only rank 0 writes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def write_config(self, settings: Mapping[str, object]) -> None:
        plain = json.loads(json.dumps({**settings, "versions": versions()}, default=str))  # a script may set a Path
        self._replace(CONFIG, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True))

    def write_pairs(
        self, name: str, origins: Iterable[Origin], scores: PairScores, prompt_keys: np.ndarray | None = None
    ) -> None:
        """Writes each validation pair's file, row and scores, with a number that pairs of the same prompt share."""
        given = {key: column.tolist() for key, column in vars(scores).items() if column is not None}
        # A reward that a row lacks is NaN, which JSON does not have.
        columns = {key: [None if math.isnan(value) else value for value in column] for key, column in given.items()}
        if prompt_keys is not None:
            columns["prompt"] = np.unique(prompt_keys, return_inverse=True)[1].tolist()
        lines = (
            {"row": row, "file": file} | {key: column[number] for key, column in columns.items()}
            for number, (file, row) in enumerate(origins)
        )
        self.write_lines(name, lines)

    def write_lines(self, name: str, lines: Iterable[Mapping[str, object]]) -> None:
        """Replaces the file ``name`` atomically with ``lines``, as JSON Lines."""
        self._replace(name, _as_text(lines))

    def rewind(self, step: int, validates: bool) -> None:
        """Deletes the records of the steps after ``step``, which a resumed run is about to take again."""
        if not is_first_rank():
            return
        self.write_lines(METRICS, [line for line in self.metrics() if line["step"] <= step])
        if self.has_samples():
            self.write_lines(SAMPLES, [line for line in self.samples() if step and line["step"] <= step])
        if watched := self.watched():
            self.write_lines(WATCHED, [line for line in watched if step and line["step"] <= step])
        for path in (self.path / VALIDATIONS).glob("step-[0-9]*.jsonl"):
            if int(path.stem.removeprefix("step-")) > step:
                path.unlink()
        if not (validates and step):  # They would pass for the scores of the model that this run ends with.
            (self.path / HELD_OUT).unlink(missing_ok=True)

    def rate_of(self, step: int) -> float | None:
        """Returns the learning rate that was logged for ``step``, if any."""
        lines = (line for line in self.metrics("train") if line["step"] == step)
        return next(lines, {}).get("lr")

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        self.add_lines(METRICS, [{"step": step, "split": split, **metrics}])

    def add_lines(self, name: str, lines: Iterable[Mapping[str, object]]) -> None:
        if is_first_rank():
            with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
                file.write(_as_text(lines))

    def metrics(self, split: str | None = None) -> list[Json]:
        """Returns the lines of metrics.jsonl whose split is "train" or "validation", or by default all."""
        # A long run has few validations among its lines, and parsing the others would take most of the time.
        lines = (json.loads(line) for line in self._lines(METRICS) if split is None or f'"{split}"' in line)
        return [line for line in lines if split in (None, line["split"])]

    def has_samples(self) -> bool:
        """Whether samples.jsonl was written by a run. A file of that common name may well be the user's."""
        if not (self.path / SAMPLES).is_file():
            return False
        with (self.path / SAMPLES).open("rb") as file:
            return bool(re.match(rb'$|{"step": \d+, "row": \d+, "prompt": ', file.read(64)))

    def samples(self) -> list[Json]:
        return [json.loads(line) for line in self._lines(SAMPLES)] if self.has_samples() else []

    def watched(self) -> list[Json]:
        """Returns the mean scores, by step, of the training pairs that stand in for a validation set."""
        return [json.loads(line) for line in self._lines(WATCHED)]

    def _lines(self, name: str) -> list[str]:
        path = self.path / name
        if not path.exists():
            return []
        # What follows the last line end is nothing, or half a line from a job that was killed.
        return path.read_text(encoding="utf-8").split("\n")[:-1]

    def _replace(self, name: str, text: str) -> None:
        if is_first_rank():
            with writing(path := self.path / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                remove_abandoned(path)
                with atomic_write(path) as partial:
                    partial.write_text(text, encoding="utf-8")


def _as_text(lines: Iterable[Mapping[str, object]]) -> str:
    return "".join(f"{json.dumps(line)}\n" for line in lines)
