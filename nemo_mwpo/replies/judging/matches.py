"""Reads two files of replies, A and B, and matches their rows by prompt."""

from dataclasses import dataclass

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.files import prompt_key, read_replies


@dataclass(frozen=True)
class Match:
    """A's row and B's row for one prompt."""

    a: Json
    b: Json

    @property
    def is_identical(self) -> bool:
        return self.a["output"].strip() == self.b["output"].strip()


@dataclass(frozen=True)
class Verdict:
    """A judge's decision on one match."""

    preference: float | None  # for A, from 0 to 1. None where there is no verdict.
    reason: str | None = None  # why there is none
    evidence: Json | None = None  # what the judge gave


def read_matches(a: str, b: str) -> tuple[list[Match], list[str], list[str]]:
    """Returns the matches in A's order, the instructions that only A has, and those that only B has."""
    rows_a, rows_b = _rows_by_prompt(a), _rows_by_prompt(b)
    matches = [Match(row, rows_b[key]) for key, row in rows_a.items() if key in rows_b]
    if not matches:
        raise UserError(f"{a} and {b} have no prompt in common. Generate both from the same file.")
    only_in_a = [row["instruction"] for key, row in rows_a.items() if key not in rows_b]
    only_in_b = [row["instruction"] for key, row in rows_b.items() if key not in rows_a]
    return matches, only_in_a, only_in_b


def _rows_by_prompt(name: str) -> dict[str, Json]:
    """Returns a file's rows by `prompt_key`. A prompt may be repeated only with the same reply."""
    rows: dict[str, Json] = {}
    for row, values in read_replies(name):
        if rows.setdefault(prompt_key(values), values)["output"] != values["output"]:
            raise row.error("an earlier row has another reply to the same prompt. Keep one, or generate one sample.")
    return rows
