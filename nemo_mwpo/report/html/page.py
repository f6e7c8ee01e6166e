"""Fills the Jinja templates of the page, which is one file with no script and nothing to fetch."""

import operator
import re
from collections.abc import Callable, Mapping
from functools import partial

import jinja2
from markupsafe import Markup, escape

from nemo_mwpo.console import printable
from nemo_mwpo.json_type import Json
from nemo_mwpo.report import rounds
from nemo_mwpo.report.html import breakdowns, curves, plots
from nemo_mwpo.report.ranking import Report, ReportRow
from nemo_mwpo.report.reply_stats import reply_stats
from nemo_mwpo.report.text.answer import answer_lines
from nemo_mwpo.report.text.numbers import format_metric
from nemo_mwpo.report.text.status import status_lines
from nemo_mwpo.runs.samples import Reply
from nemo_mwpo.runs.texts import split_shared

_TITLES = {
    "agreement": "Agreement",
    "absolute_margin": "Absolute margin",
    "chosen_logp": "Chosen log-probability",
    "loss": "Loss",
    "pessimistic_agreement": "Agreement, pessimistic pairs",
    "pessimistic_margin": "Absolute margin, pessimistic pairs",
    "reward_accuracy": "Reward accuracy",
}
_PANELS = {
    curves.held_out: _TITLES | {"rejected_logp": "Rejected log-probability"},
    curves.training: {"loss": "Loss", "grad_norm": "Gradient norm, before clipping"} | _TITLES,
    curves.replies: {"tokens": "Mean length, in tokens", "stopped": "Share that stop"},
}
# A part of a name ends at a comma or a slash, where a line should break if it must.
_NAME_PART = re.compile(r"[^,/\s]+[,/]?|.", re.DOTALL)
_HAS_SEPARATOR_OR_IS_LONG = re.compile("[-=/_,]|.{23}")
# A piece of a part is never broken. It ends at a separator, but not at the hyphen of 2e-05, and is short enough to fit.
_UNBROKEN_PIECE = re.compile(r".{1,22}?(?:[,/=_\s]|-(?!\d)|\Z)|.{1,22}", re.DOTALL)


def render(report: Report) -> str:
    """Returns the page's HTML."""
    styles = plots.assign_styles(report)
    highlighted = [row for row in report.rows if styles[row].is_highlighted]
    return _template("page.html").render(
        report=report,
        title=f"Report on {report.rows[0].name}" if len(report.rows) == 1 else "Comparison of runs",
        styles=styles,
        panels={source.__name__: _plot_metrics(source, titles, styles) for source, titles in _PANELS.items()},
        margins=_plot_rows(highlighted, lambda row: plots.margins(row, styles[row].colour)),
        weights=_plot_rows(highlighted, lambda row: plots.weights(row, styles[row].colour)),
        answer=partial(answer_lines, report=report),
        status=status_lines(report),
        breakdowns=breakdowns,
        format_metric=format_metric,
        mark_difference=_mark_difference,
    )


def render_rounds(report: Json, name: str) -> str:
    """Returns the page for `rounds.rounds_as_json`'s ``report`` on the folder ``name``."""
    scored = [row for row in report["rounds"] if row["reward"]]
    by_title = {
        "Held-out reward": [row["reward"]["value"] for row in scored],
        "Mean length, in tokens": [row["tokens"] for row in scored],
    }
    numbers = [row["round"] for row in scored]
    return _template("rounds.html").render(
        name=name,
        styles={},
        conclusions=rounds.conclusions(report),
        columns=rounds.COLUMNS,
        rows=list(map(rounds.cells, report["rounds"])),
        panels=[(title, Markup(plots.over_rounds(numbers, values))) for title, values in by_title.items()],
    )


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nemo_mwpo.report.html", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_make_printable,
    )
    environment.filters |= {
        "wrappable": _wrappable,
        "verbatim": _verbatim,
        "reply_text": _reply_text,
        "reply_stats": reply_stats,
    }
    environment.tests["contains"] = operator.contains
    return environment.get_template(name)


def _plot_metrics(
    source: Callable[[ReportRow], dict[str, list[curves.Curve]]],
    titles: Mapping[str, str],
    styles: Mapping[ReportRow, plots.PlotStyle],
) -> list[tuple[str, Markup]]:
    """Returns the title and the SVG of each metric in ``titles`` for which ``source`` gives any row a curve."""
    by_style = {style: source(row) for row, style in styles.items()}
    panels = []
    for metric, title in titles.items():
        lines = {style: by_metric[metric] for style, by_metric in by_style.items()}
        svg = plots.over_steps(f"{source.__name__}-{metric}", lines, has_markers=source is not curves.training)
        if svg:
            panels.append((title, Markup(svg)))
    return panels


def _plot_rows(rows: list[ReportRow], draw: Callable[[ReportRow], str | None]) -> dict[ReportRow, Markup]:
    """Returns the SVG of each row for which ``draw`` gives one."""
    svgs = {row: draw(row) for row in rows}
    return {row: Markup(svg) for row, svg in svgs.items() if svg}


def _make_printable(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value).replace("\t", "    "))


def _verbatim(text: str) -> Markup:
    """Escapes a user's or a model's text, and keeps all its white space."""
    return escape("\t".join(map(printable, text.split("\t"))))


def _reply_text(reply: Reply) -> Markup:
    """Escapes a reply. One that was cut within a character loses that character's bytes, which decode as U+FFFD."""
    return _verbatim(reply.text if reply.stopped else re.sub("\ufffd{1,3}\\Z", "", reply.text))


def _mark_difference(chosen: str, rejected: str) -> dict[str, Markup]:
    """Returns the HTML of each side that has a response. If the two are mostly the same, what differs is marked."""
    prefix, *middles, suffix = split_shared(chosen, rejected)
    shared = len(prefix + suffix)
    is_marked = shared > 0 and shared >= min(map(len, middles)) and any(middles)
    template = Markup("{}<mark>{}</mark>{}" if is_marked else "{}{}{}")
    return {
        side: template.format(_verbatim(prefix), _verbatim(middle), _verbatim(suffix))
        for side, middle in zip(("chosen", "rejected"), middles, strict=True)
        if prefix + middle + suffix
    }


def _wrappable(text: object) -> Markup:
    """Returns HTML that wraps at a comma or a slash if it can, then at another separator, and never within a number."""
    parts = []
    for part in _NAME_PART.findall(printable(str(text))):
        if _HAS_SEPARATOR_OR_IS_LONG.search(part):
            pieces = [Markup("<span>{}</span>").format(piece) for piece in _UNBROKEN_PIECE.findall(part)]
            part = Markup('<span class="part">{}</span>').format(Markup("<wbr>").join(pieces))
        parts.append(part)
    return Markup("").join(parts)
