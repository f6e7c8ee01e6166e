"""Moves a run's old results to ``earlier/`` for a restart or an extension. Nothing there is ever deleted."""

import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from nemo_mwpo.atomic import writing
from nemo_mwpo.cache import digest_of
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.runs.folder import PAIRS, RECORDS

EARLIER = "earlier"
# These hold the digest of the command that restarted the run. They are in a folder, since NeMo moves files away.
_BEGUN, _DONE = ".restart/begun", ".restart/done"
_ATTEMPTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def set_aside(folder: Path, path: Path, name: str) -> Path:
    """Moves ``path`` to ``earlier/name``, or to a name like it if that is taken."""
    numbered = (f"{number}-{name}" for number in itertools.count(2))
    target = _free_place(folder, itertools.chain([name], numbered))
    with writing(target):
        target.parent.mkdir(exist_ok=True)
        shutil.move(path, target)
    return target


def set_model_aside(folder: Path, model: Path, step: int) -> None:
    """Moves an export that is no longer final, since a model in its place marks the run as finished."""
    target = set_aside(folder, model, f"{model.stem}-step-{step}{model.suffix}")
    say(f"{model} is not this run's final model, and has moved to {target}")


def restart(folder: Path, results: Iterable[Path], inputs: Iterable[str | None], command: object) -> None:
    """Moves the run's records and the trainer's ``results`` to ``earlier/run-N``. The user's own files stay.

    This happens once for each ``command``, which stands for the method, models, data, length and optimizer settings,
    but not the layout or the time limit. The same command then resumes the run until that has finished, and afterwards
    too if Slurm or torchrun has restarted the job.
    """
    digest, begun, done = digest_of(command), folder / _BEGUN, folder / _DONE
    for mark in _restart_marks(folder):
        if mark.read_text() == digest:
            say(f"train.restart=true has already begun this run, which goes on. To begin again, remove {mark.parent}.")
            return
    paths = [path for path in (*results, *(folder / name for name in (*RECORDS, PAIRS))) if path.exists()]
    check_not_needed(paths, (*inputs, str(folder)))
    moving = folder / EARLIER / ".moving"  # If a job is killed meanwhile, the next one adds the rest.
    with writing(moving):
        for path in paths:
            moving.mkdir(parents=True, exist_ok=True)
            shutil.move(path, moving)
        if moving.exists():
            target = moving.rename(_free_place(folder, (f"run-{number}" for number in itertools.count(1))))
            say(f"Starting anew. The earlier run has moved to {target}")
        begun.parent.mkdir(exist_ok=True)
        done.unlink(missing_ok=True)
        begun.write_text(digest)


def is_restart_under_way(folder: Path) -> bool:
    """Whether ``train.restart=true`` began the folder's run, so that the same command would resume it."""
    return bool(_restart_marks(folder))


def _restart_marks(folder: Path) -> list[Path]:
    is_requeued = any(os.environ.get(name, "0") != "0" for name in _ATTEMPTS)
    names = (_BEGUN, _DONE) if is_requeued else (_BEGUN,)
    return [folder / name for name in names if (folder / name).is_file()]


def end_restart(folder: Path) -> None:
    """Marks the restart's run as finished, so that the same command given again means another restart."""
    if (folder / _BEGUN).exists():
        with writing(folder / _DONE):
            (folder / _BEGUN).replace(folder / _DONE)


def check_not_needed(paths: Iterable[Path], inputs: Iterable[str | None]) -> None:
    """Refuses to move aside any of ``paths`` that holds one of the run's ``inputs``."""
    for path, name in itertools.product(paths, filter(None, inputs)):
        if Path(name).expanduser().resolve().is_relative_to(path.resolve()):
            raise UserError(f"This run needs {name}, but would move {path} aside. Give it a folder of its own.")


def _free_place(folder: Path, names: Iterable[str]) -> Path:
    return next(place for name in names if not (place := folder / EARLIER / name).exists())
