"""Loads one run's folder: its settings, its metrics, and each validation pair's scores at one step."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
import yaml

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods import Method, PairScores, is_dotted, make_method
from nemo_mwpo.report.reading.jsonl import ColumnTable, parse_columns, read_complete_lines
from nemo_mwpo.report.reading.state import read_state
from nemo_mwpo.runs.best import DEFAULT_METRIC, best_line, best_sound_line
from nemo_mwpo.runs.collapse import Health
from nemo_mwpo.runs.folder import (
    CHECKPOINTS,
    CONFIG,
    HELD_OUT,
    METRICS,
    PAIRS,
    TEXTS,
    RunFolder,
    checkpoint_at,
    validation_at,
)
from nemo_mwpo.runs.samples import read_replies

PLOTTED_METRICS = (
    *("loss", "grad_norm", "agreement", "pessimistic_agreement", "reward_accuracy", "absolute_margin"),
    *("pessimistic_margin", "chosen_logp", "rejected_logp"),
)
_PAIR_KEY_COLUMNS = ("row", "chosen_tokens", "rejected_tokens")  # by which two validation sets count as the same


class Run:
    """The folder that `train`, `evaluate` or `aligner` wrote, at the one validation that the report shows.

    That is the best validation at which the model had not collapsed, or with ``at_last`` the last one. If the model
    had collapsed at all of them, it is the one that scores highest.
    """

    def __init__(self, folder: Path, at_last: bool = False) -> None:
        self.folder = folder
        self.config: Json = yaml.safe_load((folder / CONFIG).read_bytes())
        self.method_settings: Json = {"name": self.config["method"]["name"], **self.config["method"]}
        self.method = _installed_method(self.method_settings)
        self.is_evaluation = self.config.get("command") == "evaluate"
        self.is_from_train = self.config.get("command") == "train"
        self.best_metric = str(self.setting("train.best_metric") or DEFAULT_METRIC)

        self.training, self.validations, self.steps = _read_metrics(folder / METRICS)
        self.state = read_state(folder, self.config.get("command"), self.steps)

        files = self._score_files()
        scored = [line for line in self.validations if line["step"] in files]
        candidates = scored[-1:] if at_last else scored
        last_scored = scored[-1] if scored else {}
        # The check for a collapse needs the starting model's scores, so a validation is selected before it.
        self._select(best_line(candidates, self.best_metric) or last_scored, files)
        start = self.start_scores
        starting_logp = None if start is None or start.desirable is not None else float(start.policy_chosen.mean())
        self.health = Health(RunFolder(folder), starting_logp)
        sound = self.best_sound_validation(candidates)
        if sound and sound is not self.validation:
            self._select(sound, files)
        self.has_collapsed = not self.health.is_sound(self.shown_step)

        # A better validation than the one shown is possible where the folder lacks its pairs' scores.
        best = None if at_last else self.best_sound_validation(self.validations)
        self.better_validation = best if self.validation and best is not self.validation else None

        self.prompt_ids = _prompt_ids(self.pairs)
        # This is equal for two runs with the same validation pairs, whatever their files were called.
        self.validation_key = b"".join(self.pairs[name].tobytes() for name in _PAIR_KEY_COLUMNS) if self.pairs else b""
        self.replies = read_replies(RunFolder(folder))

    def _select(self, validation: Json, files: dict[int, Path]) -> None:
        """Makes this line of metrics the validation shown, and loads its scores. It is empty if there is none."""
        self.validation = validation
        self.step: int | None = validation.get("step")
        self.pairs = _read_pairs(files[validation["step"]]) if validation else {}
        self.scores = _as_scores(self.pairs)
        self.start_scores = self._read_start_scores()

    @property
    def shown_step(self) -> int:
        """The step of the validation that is shown, or the last step of a run without scores."""
        return self.steps if self.step is None else self.step

    @property
    def reply_step(self) -> int:
        """The step whose sample replies are shown. A run without scores shows its last after step 0, or has −1."""
        return self.step or max((step for step in self.replies if step), default=-1)

    def best_sound_validation(self, validations: list[Json]) -> Json | None:
        """Returns the best of ``validations`` at which the model had not collapsed, if there is one."""
        highest = best_line(validations, self.best_metric)
        if highest is None or self.health.is_sound(highest["step"]):  # Most runs then need no check of every step.
            return highest
        return best_sound_line(validations, self.best_metric, self.health)

    def has_checkpoint(self, step: int) -> bool:
        return (self.folder / CHECKPOINTS / checkpoint_at(step)).is_dir()

    def setting(self, key: str) -> object:
        """Returns the value of a dotted key in config.yaml, or None if it is absent."""
        node: object = self.config
        for name in key.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        return node

    @property
    def starting_model_name(self) -> str:
        if self.is_evaluation:
            return str(self.setting("reference.name") or "")
        return str(self.setting("model.name") or self.setting("pretrained_checkpoint.restore_from_path") or "")

    def pair_texts(self, indices: Sequence[int]) -> list[Json]:
        """Returns the texts of the validation pairs at ``indices``. Each is empty if the folder does not store them."""
        with reading_run(self.folder):
            path = self.folder / TEXTS
            lines = read_complete_lines(path).splitlines() if path.exists() else []
            if len(lines) != len(self.pairs["row"]):
                return [{} for _ in indices]
            return [json.loads(lines[index]) for index in indices]

    def _score_files(self) -> dict[int, Path]:
        """Returns the files with each pair's scores, by step. The last validation may not have written its own yet."""
        paths = {line["step"]: self.folder / validation_at(line["step"]) for line in self.validations}
        files = {step: path for step, path in paths.items() if path.exists()}
        if files and not self.is_evaluation:
            return files
        # Folders of earlier releases have the scores of their last validation alone.
        path = self.folder / (PAIRS if self.is_evaluation else HELD_OUT)
        return {self.validations[-1]["step"]: path} if self.validations and path.exists() else {}

    def _read_start_scores(self) -> PairScores | None:
        """Returns the starting model's scores of the same pairs, if known. For `evaluate`, they are the reference's."""
        scores = self.scores
        if scores is None:
            return None
        path = self.folder / validation_at(0)
        if not self.is_evaluation and path.exists():
            pairs = _read_pairs(path)
            are_same_pairs = all(np.array_equal(pairs[name], self.pairs[name]) for name in _PAIR_KEY_COLUMNS)
            return _as_scores(pairs) if are_same_pairs else None
        if scores.reference_chosen is None or not self._reference_is_starting_model():
            return None
        start = replace(
            scores, policy_chosen=scores.reference_chosen, policy_rejected=scores.need("reference_rejected")
        )
        if start.mismatched_log_ratio is not None:
            start.mismatched_log_ratio = torch.zeros_like(start.policy_chosen)
        return start

    def _reference_is_starting_model(self) -> bool:
        """Whether the reference has the starting model's weights at the step shown. TR-DPO's does until it is moved."""
        reference = self.setting("reference.name") or self.setting("model.dpo.reference")
        if self.is_evaluation:
            return bool(reference)
        if self.method is None or reference not in (None, self.starting_model_name):
            return False
        moving_reference = self.method.needs.moving_reference
        if not moving_reference:
            return True
        first_update = moving_reference[0]
        return self.validation["step"] <= first_update


@contextmanager
def reading_run(folder: Path) -> Iterator[None]:
    """Turns the errors that a damaged folder causes into a `UserError` that names it."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"The run in {folder} cannot be read: {type(error).__name__}: {error}") from error


def _installed_method(settings: Json) -> Method | None:
    """Returns the run's method, or None if it is unknown. A MODULE.CLASS is not imported, since that runs its code.

    The report of such a run therefore has no loss at step 0, and no plot of weights.
    """
    if is_dotted(settings["name"]):
        return None
    try:
        return make_method(settings["name"], **{key: value for key, value in settings.items() if key != "name"})
    except UserError:
        return None


def _read_metrics(path: Path) -> tuple[ColumnTable, list[Json], int]:
    """Returns the training steps' metrics as columns, a line of metrics for each validation, and the last step."""
    text = read_complete_lines(path)
    table = parse_columns(text, ("step", *PLOTTED_METRICS), ["split"])
    is_training = table.pop("split") == "train"
    training = {name: column[is_training] for name, column in table.items()}
    lines = [] if is_training.all() else text.split(b"\n")
    validations = [json.loads(lines[index]) for index in np.flatnonzero(~is_training)]
    # A run may have resumed with another validation set. Only the validations on its latest set count.
    outdated = [line["step"] for line in validations if _set_size(line) != _set_size(validations[-1])]
    last_outdated = max(outdated, default=-1)
    current = [line for line in validations if line["step"] > last_outdated]
    return training, current, int(table["step"].max(initial=0))


def _set_size(validation: Json) -> list[float | None]:
    return [validation.get(key) for key in ("pairs", "chosen_tokens", "rejected_tokens")]


def _read_pairs(path: Path) -> ColumnTable:
    """Returns each pair's file, row, prompt and scores, as columns."""
    numbers = ["row", "prompt", *(field.name for field in fields(PairScores))]
    return parse_columns(read_complete_lines(path), numbers, ["file"])


def _prompt_ids(pairs: ColumnTable) -> np.ndarray:
    """Returns [pairs] integers from 0, which are equal for pairs with the same prompt."""
    if not pairs:
        return np.empty(0, int)
    if not np.isnan(pairs["prompt"]).any():
        return np.unique(pairs["prompt"], return_inverse=True)[1]
    # Earlier releases do not record the prompt, but the pairs from one row of a file share theirs.
    if np.isnan(pairs["row"]).any():
        return np.arange(len(pairs["row"]))
    ids: dict[tuple[str, float], int] = {}
    origins = zip(pairs["file"], pairs["row"], strict=True)
    return np.array([ids.setdefault(origin, len(ids)) for origin in origins], int)


def _as_scores(pairs: ColumnTable) -> PairScores | None:
    """Returns the columns that every pair has as `PairScores`, or None if there are no pairs."""
    if not pairs or not len(pairs["row"]):
        return None
    names = [field.name for field in fields(PairScores) if not np.isnan(pairs[field.name]).any()]
    return PairScores(**{name: torch.tensor(pairs[name], dtype=torch.float32) for name in names})
