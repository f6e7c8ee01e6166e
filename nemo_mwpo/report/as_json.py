"""Converts the report to the JSON that ``--json`` prints. docs/report.md lists the keys."""

from collections.abc import Mapping
from dataclasses import asdict

from nemo_mwpo.json_type import Json
from nemo_mwpo.report.intervals import KEYS, Estimate
from nemo_mwpo.report.learning import Learning
from nemo_mwpo.report.ranking import Ranking, Report, ReportRow
from nemo_mwpo.report.reading.run import Run
from nemo_mwpo.report.reply_stats import reply_stats
from nemo_mwpo.report.text.advice import command_to_export
from nemo_mwpo.report.text.answer import answer_lines
from nemo_mwpo.report.text.status import status_lines, why_unranked


def report_as_json(report: Report) -> Json:
    return {
        "rankings": [_ranking(ranking, report) for ranking in report.rankings],
        "unranked": [_row(row) for row in report.unranked],
        "not_begun": [str(folder) for folder in report.not_begun],
        "status": [line.text for line in status_lines(report)],
    }


def _ranking(ranking: Ranking, report: Report) -> Json:
    best = ranking.rows[0]
    starts = [
        {
            "model": start.name,
            "of": [row.name for row in start.rows],
            "metrics": _metrics(start.estimates),
            "replies": reply_stats(start.replies),
        }
        for start in ranking.starts
    ]
    return {
        "pairs": ranking.pairs,
        "prompts": ranking.prompts,
        "metric": KEYS[ranking.metric],
        "answer": {
            "name": best.name,
            "folder": str(best.runs[0].folder),
            "step": best.runs[0].step,
            "collapsed": best.has_collapsed,
            "from_start": _estimate(best.from_start.get(ranking.metric), is_difference=True),
            "from_next": _estimate(ranking.lead, is_difference=True),
            "learning": _learning(best.learning),
            "export": command_to_export(best.runs[0]),
            "text": [line.text for line in answer_lines(ranking, report)],
        },
        "first": ranking.first.name,
        "starts": starts,
        "rows": [_row(row) for row in ranking.rows],
    }


def _row(row: ReportRow) -> Json:
    return {
        "name": row.name,
        "method": row.runs[0].method_settings,
        "runs": [_run(run) for run in row.runs],
        "metrics": _metrics(row.estimates),
        "from_start": _metrics(row.from_start, is_difference=True),
        "from_first": _metrics(row.from_first, is_difference=True),
        "learning": _learning(row.learning),
        "replies": reply_stats(row.replies),
        "collapsed": row.has_collapsed,
        "flags": [{"folder": str(run.folder), **asdict(flag)} for run, flags in row.flags.items() for flag in flags],
    }


def _run(run: Run) -> Json:
    return {
        "folder": str(run.folder),
        "step": run.step,
        "steps": run.steps,
        "planned_steps": run.state.max_steps,
        "state": run.state.kind,
        "why_unranked": why_unranked(run),
    }


def _learning(learning: Learning | None) -> Json | None:
    if learning is None:
        return None
    return {
        "has_learnt": learning.has_learnt,
        "reward_accuracy": _estimate(learning.reward_accuracy),
        "margin": _estimate(learning.margin, is_difference=True),
        "per_token": learning.per_token,
    }


def _metrics(values: Mapping[str, Estimate], is_difference: bool = False) -> Json:
    return {KEYS[name]: _estimate(value, is_difference) for name, value in values.items()}


def _estimate(estimate: Estimate | None, is_difference: bool = False) -> Json | None:
    """Returns the value and its interval."""
    if estimate is None:
        return None
    return estimate.as_json() | ({"beyond_noise": estimate.excludes_zero} if is_difference else {})
