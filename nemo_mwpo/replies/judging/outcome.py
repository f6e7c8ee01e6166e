"""Runs a judge over the matches, and summarises its verdicts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Protocol

import numpy as np

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.files import prompt_of
from nemo_mwpo.replies.judging import win_rates
from nemo_mwpo.replies.judging.matches import Match, Verdict


class Judge(Protocol):
    """Decides which of two replies is better: a reward or a chat model."""

    def verdicts(self, matches: Sequence[Match]) -> list[Verdict]:
        """Returns a verdict for each match, in their order. Identical replies tie."""


def judge_matches(matches: Sequence[Match], judge: Judge) -> list[Json]:
    """Returns a row with the verdict of each match."""
    return [
        {
            **prompt_of(match.a),
            "output_a": match.a["output"],
            "output_b": match.b["output"],
            "identical": match.is_identical,
            "preference": verdict.preference,
            "no_verdict": verdict.reason,
            **(verdict.evidence or {}),
        }
        for match, verdict in zip(matches, judge.verdicts(matches), strict=True)
    ]


def summarise_verdicts(rows: Sequence[Json]) -> Json:
    """Returns the win rates and counts for the rows of `judge_matches`. Rows with no verdict are counted by reason."""
    reasons = Counter(row["no_verdict"] for row in rows if row["preference"] is None)
    rows = [row for row in rows if row["preference"] is not None]
    if reasons and all(row["identical"] for row in rows):
        raise UserError(f"The judge gave no verdict on any pair: {reasons.most_common(1)[0][0]}.")
    preferences = np.array([row["preference"] for row in rows])
    differ = np.array([not row["identical"] for row in rows])
    lengths_a = np.array([len(row["output_a"]) for row in rows])
    lengths_b = np.array([len(row["output_b"]) for row in rows])
    controlled = win_rates.length_controlled(preferences[differ], (lengths_a - lengths_b)[differ], int((~differ).sum()))
    masks = {
        "wins": preferences > 0.5,
        "ties": preferences == 0.5,
        "losses": preferences < 0.5,
        "identical": ~differ,
        "orders_disagree": [row.get("orders_agree") is False for row in rows],
        "a_longer": differ & (lengths_a > lengths_b),
        "b_longer": differ & (lengths_b > lengths_a),
    }
    return {
        "win_rate": asdict(win_rates.raw(preferences)),
        "length_controlled_win_rate": asdict(controlled) if controlled else None,
        "pairs": len(rows),
        **{name: int(np.sum(mask)) for name, mask in masks.items()},
        "characters_a": float(lengths_a.mean()),
        "characters_b": float(lengths_b.mean()),
        "reward_a": _mean_of(rows, "score_a"),
        "reward_b": _mean_of(rows, "score_b"),
        "no_verdict": dict(reasons.most_common()),
    }


def _mean_of(rows: Sequence[Json], column: str) -> float | None:
    values = [row[column] for row in rows if column in row]
    return float(np.mean(values)) if values else None
