"""Draws the page's plots as SVG. None holds a user's text: the names and legends are in the HTML."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nemo_mwpo.report.html.curves import Curve
from nemo_mwpo.report.ranking import Report, ReportRow

# Okabe and Ito's palette, which readers with any kind of colour blindness can tell apart
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_HIGHLIGHTED_AMONG_MANY = 5  # rows, if there are more of them than colours
_MAX_MARKED_POINTS = 12  # in a curve that has a marker on each
_MAX_SCATTER_POINTS = 5000


@dataclass(frozen=True)
class PlotStyle:
    """How one row's curves are drawn."""

    id: str  # the prefix of their SVG ids, by which the page's CSS turns them grey
    colour: str
    line: str  # a line style whose name is the same in matplotlib and CSS
    is_highlighted: bool  # whether they are in colour when the page opens


def assign_styles(report: Report) -> dict[ReportRow, PlotStyle]:
    """Returns each row's style. The best row of each ranking comes first, then the second of each, and so on."""
    by_rank = itertools.zip_longest(*(ranking.rows for ranking in report.rankings))
    rows = [row for same_rank in by_rank for row in same_rank if row] + report.unranked
    looks = itertools.cycle((colour, line) for line in ("solid", "dashed", "dotted") for colour in _COLOURS)
    highlighted = len(rows) if len(rows) <= len(_COLOURS) else _HIGHLIGHTED_AMONG_MANY
    return {row: PlotStyle(f"run-{index}", *next(looks), index < highlighted) for index, row in enumerate(rows)}


def over_steps(name: str, curves: Mapping[PlotStyle, Sequence[Curve]], has_markers: bool) -> str | None:
    """Plots one metric against the step, or returns None if no row has it. ``name`` must be unique in the page."""
    if not any(curves.values()):
        return None
    axes = _axes(2.3, "step", "")
    max_marked = _MAX_MARKED_POINTS if has_markers else 1  # A single point is invisible without a marker.
    for style, lines in reversed(list(curves.items())):  # The best row is drawn last, on top.
        for index, (steps, values) in enumerate(lines):
            marker = "o" if len(steps) <= max_marked else ""
            (line,) = axes.plot(steps, values, color=style.colour, linestyle=style.line, marker=marker, markersize=3.5)
            line.set(linewidth=0.8 if index else 1.7, gid=f"{style.id}-{name}-{index}")
    if name.endswith("stopped"):
        axes.set_ylim(-0.05, 1.05)
    else:
        _limit_y_axis(axes, [values for style, lines in curves.items() if style.is_highlighted for _, values in lines])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return _svg(axes)


def over_rounds(numbers: Sequence[int], values: Sequence[float]) -> str:
    """Plots one figure of each round against its number."""
    axes = _axes(2.3, "round", "")
    axes.plot(numbers, values, color=_COLOURS[0], marker="o", markersize=3.5, linewidth=1.7)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


def _limit_y_axis(axes: Axes, highlighted: Sequence[np.ndarray]) -> None:
    """Keeps the y-axis near the ``highlighted`` values, so that one run that diverged does not flatten the best."""
    if not highlighted:
        return
    low, high = min(map(np.min, highlighted)), max(map(np.max, highlighted))
    padding = 2 * (high - low)
    if padding:
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, low - padding), min(top, high + padding))


def margins(row: ReportRow, colour: str) -> str | None:
    """Plots each pair's policy margin Δθ against its reference margin Δref, or returns None without a reference."""
    if not row.estimates.keys() >= {"reward accuracy", "absolute margin"}:
        return None
    points = np.hstack([[seed.reference_margin(), seed.policy_margin()] for seed in row.scores])  # [2, seeds × pairs]
    left, low = 1.05 * points.min(1, initial=-0.01)
    right, high = 1.05 * points.max(1, initial=0.01)
    reference, policy = points
    premature = ((reference < policy) & (policy < 0)).mean()
    axes = _axes(3.2, "Δref", "Δθ")
    axes.fill([left, 0, left], [left, 0, 0], color="#f0e442", alpha=0.45, linewidth=0)  # Δref < Δθ < 0
    axes.plot([left, right], [left, right], [left, right], [0, 0], color="grey", linewidth=0.7)  # Δθ = Δref, Δθ = 0
    axes.set(xlim=(left, right), ylim=(min(low, max(left, -high / 4)), high))
    axes.text(0.98, 0.03, f"{premature:.0%} prematurely satisfied", ha="right", transform=axes.transAxes)
    return _scatter(axes, points, colour)


def weights(row: ReportRow, colour: str) -> str | None:
    """Plots each pair's weight in the loss against its length difference, or returns None if the method has none."""
    method = row.runs[0].method
    if method is None:
        return None
    points = []
    for seed in row.scores:
        weight = method.metrics(seed).get("weight")
        if weight is not None:
            points.append([seed.chosen_tokens - seed.rejected_tokens, weight])
    if not points:
        return None
    return _scatter(_axes(3.2, "chosen − rejected tokens", "weight"), np.hstack(points), colour)


def _axes(height: float, x_label: str, y_label: str) -> Axes:
    """Returns the axes of a new figure. It is as wide as a phone, so that its text keeps its size there."""
    figure = Figure((3.4, height))
    left, width = (0.21, 0.74) if y_label else (0.16, 0.79)
    axes = figure.add_axes((left, 0.42 / height, width, 1 - 0.52 / height))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.labelpad = axes.yaxis.labelpad = 2
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    axes.ticklabel_format(useOffset=False)
    axes.grid(alpha=0.25)
    return axes


def _scatter(axes: Axes, points: np.ndarray, colour: str) -> str:
    """Draws [2, count] ``points``, or an even sample of them if there are many, and returns the SVG."""
    stride = math.ceil(points.shape[1] / _MAX_SCATTER_POINTS)
    x, y = points[:, ::stride]
    axes.scatter(x, y, s=9 if len(x) < 1000 else 3, color=colour, alpha=0.55, linewidths=0, rasterized=True)
    return _svg(axes)


def _svg(axes: Axes) -> str:
    file = io.StringIO()
    # Text stays text. With a fixed salt and no metadata, the same runs give the same page.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "svg.image_inline": True}):
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(file, format="svg", dpi=150, metadata=no_metadata)  # type: ignore[union-attr]
    text = file.getvalue()
    return text[text.index("<svg") :]
