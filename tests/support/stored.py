"""The runs in tests/fixtures."""

import shutil
from pathlib import Path

from nemo_mwpo.runs.speed import MEASURED
from tests.support import plain, tiny

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def copy_to(folder):
    return shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True)


def rates(run):
    return [line["lr"] for line in tiny.read_jsonl(run / "metrics.jsonl") if line["split"] == "train"]


def whole_rates(name):
    return [line["lr"] for line in tiny.read_jsonl(FORMAT_1 / f"{name}-whole.jsonl") if line["split"] == "train"]


def assert_ends_as_uninterrupted(run):
    whole = tiny.read_jsonl(FORMAT_1 / f"{run.name}-whole.jsonl")
    for found, expected in zip(tiny.read_jsonl(run / "metrics.jsonl"), whole, strict=True):
        plain.assert_metrics(found, expected, skip=(*MEASURED, "split"))


def ramped(last, scheduled, count):
    """The rates that follow ``last``, of which ``count`` are on the way to ``scheduled``."""
    return [last + min(1, number / (count + 1)) * (rate - last) for number, rate in enumerate(scheduled, 1)]
