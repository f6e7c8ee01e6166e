"""What compare_hypo.py and compare_mwpo.py share: training a run once, and comparing methods at an equal effect."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import nemo_mwpo
from nemo_mwpo.report.intervals import mean_estimate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Outcomes = dict[tuple[str, float, int], dict[str, float]]  # each run's figures, by its method, rate and seed


def train(folder: Path, settings: dict[str, Any]) -> None:
    """Trains unless an earlier call has finished. The checkpoints then go, as each takes 1.6 GB."""
    if not (folder / "model").exists():
        if not nemo_mwpo.train({"model.name": MODEL} | settings, output_dir=folder).finished:
            raise SystemExit("Stopped. The same command goes on.")
        shutil.rmtree(folder / "checkpoints")


def print_means(outcomes: Outcomes) -> None:
    """Prints each figure's mean over the seeds."""
    methods, rates, seeds = _axes(outcomes)
    for method in methods:
        for rate in rates:
            runs = [outcomes[method, rate, seed] for seed in seeds]
            print(method, rate, *(f"{name} {np.mean([run[name] for run in runs]):.3f}" for name in runs[0]), sep=" | ")


def print_at_equal(outcomes: Outcomes, matched: str, levels: Sequence[float], compared: str) -> None:
    """Prints each method's figure ``compared`` where its figure ``matched`` has each of ``levels``.

    Each seed's value is interpolated between the first two neighbouring rates that enclose the level. The difference
    from the first method is paired by seed, and its 95% interval covers the seeds alone.
    """
    methods, rates, seeds = _axes(outcomes)

    def at(level: float, method: str, seed: int) -> float:
        points = [(outcomes[method, rate, seed][matched], outcomes[method, rate, seed][compared]) for rate in rates]
        enclosing = (sorted(points[n : n + 2]) for n in range(len(points) - 1))
        ends = next((ends for ends in enclosing if ends[0][0] <= level <= ends[1][0]), None)
        return float(np.interp(level, *zip(*ends, strict=True))) if ends else np.nan

    for level in levels:
        values = {method: np.array([at(level, method, seed) for seed in seeds]) for method in methods}
        for method in methods:
            line = f"{matched} {level} | {method} | {compared} {values[method].mean():.3f}"
            differences = values[method] - values[methods[0]]
            if method != methods[0] and not np.isnan(differences).any():
                gain = mean_estimate(differences)
                line += f" | {gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
            print(line)


def _axes(outcomes: Outcomes) -> list[list[Any]]:
    return [list(dict.fromkeys(axis)) for axis in zip(*outcomes, strict=True)]
