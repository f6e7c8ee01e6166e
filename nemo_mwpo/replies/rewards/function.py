"""Scores replies with a user's own Python function."""

import copy
import inspect
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import SupportsFloat

from nemo_mwpo.cache import file_digest
from nemo_mwpo.console import Progress
from nemo_mwpo.errors import UserError, suggest
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods.user_modules import import_user_module
from nemo_mwpo.replies.rewards.reward import Score


class RewardFunction:
    """A function of ``(row, reply)`` that returns a number, or None for a reply that it cannot score."""

    def __init__(self, name: str) -> None:
        """Imports ``MODULE.FUNCTION``. This runs the module, so the name must not come from a stored file."""
        self._title = f"The reward {name}"
        module_name, _, function_name = name.rpartition(".")
        if not all(part.isidentifier() for part in name.split(".")) or not module_name or function_name == "py":
            raise UserError(f"{self._title} must be MODULE.FUNCTION, as rewards.score is for `score` in rewards.py.")
        self._module = import_user_module(module_name, self._title)
        function = vars(self._module).get(function_name)
        if not callable(function):
            hint = suggest(function_name, [key for key, value in vars(self._module).items() if callable(value)])
            raise UserError(f"{self._title}: {module_name} has no function {function_name!r}.{hint}")
        try:
            inspect.signature(function).bind({}, "")
        except (TypeError, ValueError) as error:
            raise UserError(f"{self._title} must take two arguments: the row, and the reply's text.") from error
        self._function: Callable[[Json, str], object] = function

    def code_digest(self) -> str:
        """Returns a digest of the module's file, or nothing if it has none."""
        file = Path(getattr(self._module, "__file__", None) or "")
        return file_digest(file) if file.is_file() else ""

    def scores(self, rows: Sequence[Json]) -> list[Score]:
        scores = []
        with Progress("Scoring", len(rows), "replies") as progress:
            for row in rows:
                scores.append(self._score(row))
                progress.advance()
        return scores

    def _score(self, row: Json) -> Score:
        where = f"on a reply to {row['instruction'][:60]!r}"
        try:
            value = self._function(copy.deepcopy(row), row["output"])
        except (Exception, SystemExit) as error:
            own_frames = traceback.extract_tb(error.__traceback__)[1:]
            place = f" at line {own_frames[0].lineno} of {own_frames[0].filename}" if own_frames else ""
            raise UserError(f"{self._title} failed{place}, {where}: {type(error).__name__}: {error}") from error
        if value is None:
            return Score(None, "the reward is None")
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's numbers
        if not isinstance(value, SupportsFloat):
            raise UserError(f"{self._title} returns {value!r:.60} {where}. It must return one number, or None.")
        return Score.of(float(value), "the reward")
