"""Reports on a folder of `nemo-mwpo rounds`: the held-out reward and the replies' length by round."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nemo_mwpo.console import aligned
from nemo_mwpo.json_type import Json
from nemo_mwpo.report.intervals import mean_estimate
from nemo_mwpo.runs.rounds import Round, RoundsRecord

COLUMNS = ("Round", "Held-out reward", "Gain, with its 95% interval", "Tokens", "Stopped")


def rounds_as_json(record: RoundsRecord, folder: Path) -> Json:
    """Returns each round's figures, and the best model. That is None unless it is better than the starting one."""
    rows = [
        {
            "round": entry.number,
            "model": entry.model_in(folder),
            "reward": _estimate(entry, None),
            "gain": _estimate(entry, record.rounds[0]) if entry.number else None,
            "tokens": entry.tokens,
            "stopped": entry.stopped,
        }
        for entry in record.rounds
    ]
    best = rows[record.best.number] if rows and record.best.number else None
    return {"rounds": rows, "best": best, "ending": record.ending}


def rounds_lines(report: Json) -> Iterator[str]:
    """Yields the table of `rounds_as_json`'s ``report``, and then its conclusions."""
    yield from aligned([COLUMNS, *map(cells, report["rounds"])])
    yield ""
    yield from conclusions(report)


def cells(row: Json) -> tuple[str, ...]:
    """Returns the texts of one round under `COLUMNS`."""
    reward, gain = row["reward"], row["gain"]
    gain_text = f"{gain['value']:+.3g}" if gain else ""
    if gain and gain["low"] is not None:
        gain_text += f" ({gain['low']:+.3g} to {gain['high']:+.3g})"
    reward_text = f"{reward['value']:.4g}" if reward else "none"
    return str(row["round"] or "start"), reward_text, gain_text, f"{row['tokens']:.1f}", f"{row['stopped']:.0%}"


def conclusions(report: Json) -> list[str]:
    """Returns which model to use, and why the rounds have ended."""
    best = report["best"]
    if best is None:
        verdict = "No round has improved on the starting model."
    else:
        is_clear = best["gain"]["low"] is not None and best["gain"]["low"] > 0
        verdict = f"The best model is {best['model']}. Its gain is {'beyond' if is_clear else 'within'} noise."
    return [verdict, report["ending"] or "The rounds have not ended."]


def _estimate(entry: Round, baseline: Round | None) -> Json | None:
    """Returns the mean reward over the prompts, less that of ``baseline``. A bound is None if one prompt counts."""
    values = np.array(entry.rewards, float)
    if baseline:
        values = values - np.array(baseline.rewards, float)
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    return mean_estimate(values).as_json()
