"""``nemo-mwpo export``: writes one of a run's checkpoints as a Hugging Face model."""

import argparse
from pathlib import Path

from nemo_mwpo.cluster.launch import leave_launcher
from nemo_mwpo.console import say
from nemo_mwpo.engine.export.from_folder import export_step
from nemo_mwpo.revisions import pinning
from nemo_mwpo.runs.resume.recorded import recorded_commits, recorded_config
from nemo_mwpo.urls import hiding_secrets

_DESCRIPTION = "Write a kept checkpoint as a Hugging Face model. It needs no accelerator, and the run may be going on."


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="nemo-mwpo export", description=_DESCRIPTION)
    parser.add_argument("run", type=Path, metavar="RUN", help="the output_dir of a run of train")
    parser.add_argument("target", type=hiding_secrets, metavar="TARGET", help="a new folder, or a URL such as s3://…")
    parser.add_argument("--step", type=step, metavar="N|best|last", help="by default the best that has not collapsed")
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapter alone, instead of merging it")
    parser.add_argument("--model", metavar="NAME", help="the starting model, if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the Python files that come with it")
    parser.add_argument("--distributed", action="store_true", help="share the work among a launcher's ranks")
    options = parser.parse_args(arguments)
    if not options.distributed:
        leave_launcher()
    run = options.run.expanduser()
    with pinning(recorded_commits(recorded_config(run))):
        export_step(run, options.target, options.step, options.model, options.trust_remote_code, options.adapter)
    say(f"Wrote {options.target}")


def step(text: str) -> int | str:
    """Parses --step. argparse puts this function's name in its error message."""
    return text if text in ("best", "last") else int(text)
