"""Turns a row's metrics over training into curves to plot."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from nemo_mwpo.errors import UserError
from nemo_mwpo.methods import make_method
from nemo_mwpo.report.ranking import ReportRow
from nemo_mwpo.report.reading.jsonl import ColumnTable
from nemo_mwpo.report.reading.run import PLOTTED_METRICS, Run
from nemo_mwpo.report.reply_stats import reply_stats
from nemo_mwpo.runs.best import metric_in
from nemo_mwpo.scoring.metrics import Metrics, metrics_of

Curve = tuple[np.ndarray, np.ndarray]  # steps and values, each [points]
_SMOOTHED_POINTS = 60


def training(row: ReportRow) -> dict[str, list[Curve]]:
    """Returns the moving average of each metric on the training batches."""
    by_metric = _average_seeds([run.training for run in row.runs])
    radius = max(1, max(run.steps for run in row.runs) // 25)
    return {metric: [_moving_average(*curve, radius) for curve in curves] for metric, curves in by_metric.items()}


def held_out(row: ReportRow) -> dict[str, list[Curve]]:
    """Returns the curves of each metric on the validation set."""
    return _average_seeds([_validation_table(run) for run in row.runs])


def replies(row: ReportRow) -> dict[str, list[Curve]]:
    """Returns the curves of the sample replies' mean length, and of the fraction that stop."""
    tables = []
    for run in row.runs:
        lines = [{"step": step, **(reply_stats(samples) or {})} for step, samples in run.replies.items()]
        tables.append(_as_columns(lines, ("tokens", "stopped")))
    return _average_seeds(tables)


def _validation_table(run: Run) -> ColumnTable:
    """Returns the metrics of each validation, with the starting model's at step 0. `evaluate` has no steps to plot."""
    lines = [] if run.is_evaluation else [{"step": 0, **_starting_metrics(run)}, *run.validations]
    return _as_columns([line | {"loss": line.get(metric_in(line, "loss"))} for line in lines], PLOTTED_METRICS)


def _starting_metrics(run: Run) -> Metrics:
    """Returns the starting model's validation metrics. They lack the loss if the run's method cannot compute it."""
    scores = run.start_scores
    if scores is None:
        return {}
    if run.method:
        with suppress(UserError):  # A folder may lack a score that this release's loss needs.
            return metrics_of(run.method, scores)
    # All metrics but the loss are the same in every method, so one that needs no reference stands in.
    if scores.desirable is not None:
        stand_in = make_method("apo_zero")
    elif scores.rejected_tokens.all():
        stand_in = make_method("cpo", average_log_probs=bool(run.method_settings.get("average_log_probs")))
    else:
        stand_in = make_method("sft")
    return metrics_of(stand_in, scores) | {"loss": None}


def _as_columns(lines: Sequence[Metrics], metrics: Sequence[str]) -> ColumnTable:
    return {name: np.array([line.get(name) for line in lines], float) for name in ("step", *metrics)}


def _average_seeds(seeds: Sequence[ColumnTable]) -> dict[str, list[Curve]]:
    """Returns each metric's mean over the steps that all seeds reached, and then the rest of each seed that went on.

    A mean of whichever seeds are left would jump each time that one ends.
    """
    common_steps = reduce(np.intersect1d, [seed["step"] for seed in seeds])
    common_indices = [np.intersect1d(seed["step"], common_steps, return_indices=True)[1] for seed in seeds]
    tail_masks = [seed["step"] >= common_steps.max(initial=0) for seed in seeds]
    by_metric = {}
    for metric in seeds[0]:
        mean = np.mean([seed[metric][indices] for seed, indices in zip(seeds, common_indices, strict=True)], axis=0)
        curves = [(np.sort(common_steps), mean)]
        for seed, tail in zip(seeds, tail_masks, strict=True):
            if tail.sum() > 1:
                curves.append((seed["step"][tail], seed[metric][tail]))
        by_metric[metric] = _finite_points(curves)
    return by_metric


def _finite_points(curves: Sequence[Curve]) -> list[Curve]:
    """Drops the points whose value is not finite, and the curves that have no others."""
    kept = []
    for steps, values in curves:
        is_finite = np.isfinite(values)
        if is_finite.any():
            kept.append((steps[is_finite], values[is_finite]))
    return kept


def _moving_average(steps: np.ndarray, values: np.ndarray, radius: int) -> Curve:
    """Returns evenly spaced points, each with the mean of the values within ``radius`` points of it."""
    sums = np.concatenate([[0], values.cumsum()])
    centres = np.unique(np.linspace(0, len(values) - 1, _SMOOTHED_POINTS).round().astype(int))
    starts, ends = np.maximum(centres - radius, 0), np.minimum(centres + radius + 1, len(values))
    return steps[centres], (sums[ends] - sums[starts]) / (ends - starts)
