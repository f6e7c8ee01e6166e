"""Finds out how far a run has got, and whether it is running, stopped or finished."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nemo_mwpo.runs.folder import MODEL, RunFolder
from nemo_mwpo.runs.progress import RunProgress
from nemo_mwpo.runs.resume.lock import is_locked

StateName = Literal["finished", "running", "stopped", "diverged", "unknown"]


@dataclass(frozen=True)
class ProgressState:
    """Whether a run has ended, and how many steps it has taken."""

    kind: StateName
    steps_taken: int
    max_steps: int | None  # None in the folder of an earlier release

    @property
    def is_unfinished(self) -> bool:
        """Whether more steps may come."""
        return self.kind in ("running", "stopped")

    @property
    def total_steps(self) -> int:
        """The length of the whole run, which is below ``max_steps`` after early stopping."""
        return self.steps_taken if self.kind == "finished" or self.max_steps is None else self.max_steps

    @property
    def label(self) -> str:
        """The state in words, or an empty string for a run that has finished."""
        steps = f"step {self.steps_taken}"
        if self.max_steps is not None:
            steps += f" of {self.max_steps}"
        return {
            "finished": "",
            "running": f"unfinished (still running) at {steps}",
            "stopped": f"unfinished (stopped or crashed) at {steps}",
            "diverged": f"diverged after {steps}",
            "unknown": f"perhaps unfinished (no final model) at {steps}",
        }[self.kind]


def read_state(folder: Path, command: object, steps_taken: int) -> ProgressState:
    """Returns the state of the run that ``command`` wrote into ``folder``."""
    if command == "evaluate":
        return ProgressState("finished", steps_taken, None)
    progress = RunProgress.read(RunFolder(folder))
    if progress is None:  # Earlier releases record no progress. Only `train`'s final model shows that it finished.
        lacks_model = command == "train" and not (folder / MODEL).is_dir()
        return ProgressState("unknown" if lacks_model else "finished", steps_taken, None)
    if progress.state == "training":
        return ProgressState("running" if is_locked(folder) else "stopped", steps_taken, progress.steps)
    return ProgressState(progress.state, steps_taken, progress.steps)
