"""Runs one round's `train` in a process of its own, and provides its best sound model."""

import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

from nemo_mwpo import api
from nemo_mwpo.atomic import remove
from nemo_mwpo.cluster import signals
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.errors import UserError
from nemo_mwpo.runs.folder import MODEL
from nemo_mwpo.runs.rounds import BEST_MODEL, HELD_OUT_PAIRS, HELD_OUT_REPLIES
from nemo_mwpo.runs.stopping import is_older, job_age


class Paused(Exception):
    """The job has reached its time limit, or has had a scheduler's warning. The same command goes on."""


class Collapsed(Exception):
    """A round has left no sound model. The message has the signs."""


def pause_if_due(settings: Settings) -> None:
    if signals.was_warned() or is_older(settings.train.time_limit):
        raise Paused


def train_round(settings: Settings, start: str, pairs: Path, held_out_pairs: Path | None, folder: Path) -> Path:
    """Trains the model ``start`` in ``folder``, or goes on with that, and returns the best sound model's folder."""
    pause_if_due(settings)
    if settings.train.restart:
        _discard_results(folder)
    changes: dict[str, object] = {"model.name": start, "output_dir": folder}
    changes |= {"data.train": pairs, "data.validation": held_out_pairs}
    if settings.train.max_time is not None:
        changes["train.max_time"] = f"{max(0.0, settings.train.time_limit - job_age()):f}"
    for dashboard in ("wandb", "mlflow"):
        if name := getattr(settings, dashboard).name:
            changes[f"{dashboard}.name"] = f"{name}-{folder.name}"
    for_pairs = replace(settings, data=replace(settings.data, columns={}))  # The user's columns are the prompts'.
    result = api.train(asdict(for_pairs), callbacks=[_pause_if_warned], **changes)
    if not result.finished:
        raise Paused
    if result.best is None and result.collapsed:
        raise Collapsed(" ".join(result.collapse))
    if result.best is None or result.best["step"] == result.history[-1]["step"]:
        return folder / MODEL
    if not (folder / BEST_MODEL).exists():
        _export(folder, result.best["step"], settings.model.trust_remote_code)
    return folder / BEST_MODEL


def _discard_results(folder: Path) -> None:
    """Deletes what was made of an earlier run in ``folder``, which would pass for the new run's."""
    for name in (BEST_MODEL, HELD_OUT_REPLIES, HELD_OUT_PAIRS):
        if (folder / name).exists():
            remove(folder / name)


def _pause_if_warned(line: object) -> None:
    """The warning signal reaches only this process. When a callback raises, the run saves and stops."""
    if signals.was_warned():
        raise Paused


def _export(folder: Path, step: int, trust_remote_code: bool) -> None:
    """Runs `nemo-mwpo export`, which needs a process whose backend is the CPU."""
    run = folder.absolute()
    command = [sys.executable, "-m", "nemo_mwpo", "export", str(run), str(run / BEST_MODEL), f"--step={step}"]
    if subprocess.run([*command, *(["--trust-remote-code"] if trust_remote_code else [])]).returncode:
        raise UserError(f"Step {step} of {folder} could not be exported. The same command tries again.")
