"""``nemo-mwpo report``: says which run and step is best, and compares the runs in an HTML page or as JSON."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from nemo_mwpo.atomic import writing
from nemo_mwpo.console import say
from nemo_mwpo.destinations import require_local
from nemo_mwpo.errors import UserError
from nemo_mwpo.report.as_json import report_as_json
from nemo_mwpo.report.html.page import render, render_rounds
from nemo_mwpo.report.ranking import Report, make_report
from nemo_mwpo.report.reading.groups import read_groups, read_sweep_folders
from nemo_mwpo.report.rounds import rounds_as_json, rounds_lines
from nemo_mwpo.report.text.answer import answer_lines
from nemo_mwpo.report.text.status import status_lines
from nemo_mwpo.runs.rounds import RoundsRecord


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="nemo-mwpo report", description="Say which run and step is best, and compare runs in one HTML page."
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the folder of a run, a sweep or `rounds`")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE.html", help="the page (default: report.html)")
    parser.add_argument("--json", action="store_true", help="print the table as JSON; write a page only with --output")
    parser.add_argument(
        "--step", choices=("best", "last"), default="best", help="each run's validation (default: best)"
    )
    options = parser.parse_intermixed_args(arguments)
    output = options.output
    if not output and not options.json:
        output = Path("report.html")
    require_local(output, "--output")
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {output} must end in .html.")
    folder = options.runs[0]
    record = RoundsRecord.read(folder) if len(options.runs) == 1 else None
    if record:
        by_round = rounds_as_json(record, folder)
        _write(output, lambda: render_rounds(by_round, str(folder)))
        say(json.dumps(by_round, indent=2) if options.json else "\n".join(rounds_lines(by_round)))
    else:
        at_last = options.step == "last"
        report = make_report(read_groups(options.runs, at_last), at_last, read_sweep_folders(options.runs))
        _write(output, lambda: render(report))
        if options.json:
            print(json.dumps(report_as_json(report), indent=2, default=str))
        else:
            _say_answers(report)
    if not options.json:
        say(f"Wrote {output}")


def _write(output: Path | None, make_page: Callable[[], str]) -> None:
    if output:
        page = make_page()
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(page, encoding="utf-8")


def _say_answers(report: Report) -> None:
    if len(report.rankings) > 1:
        say(f"These runs held out {len(report.rankings)} different sets of pairs, so each set has its own answer.\n")
    answers = [answer_lines(ranking, report) for ranking in report.rankings]
    for lines in (*answers, status_lines(report)):
        if lines:
            say("".join(f"  {line.text}\n" if line.kind == "command" else f"{line.text}\n" for line in lines))
