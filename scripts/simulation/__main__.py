"""Simulates some ranks of large jobs, checks that they agree, and holds the planner to what they count."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.random_model import SHAPES
from nemo_mwpo.engine.layout.advice import why_nothing_fits
from nemo_mwpo.engine.layout.choice import as_arguments
from scripts.simulation import comparison
from scripts.simulation.agreement import disagreements
from scripts.simulation.jobs import JOBS, Job, chosen_ranks, simulate_ranks
from scripts.simulation.rank import STEP
from scripts.simulation.trace import Trace


def check(job: Job, ranks: Sequence[int] | None, folder: Path) -> list[str]:
    """Prints a job's figures, and returns its faults."""
    arguments = job.write(folder)
    search = job.search(arguments)
    layout = search.best()
    if layout is None:
        return [why_nothing_fits(search)]
    print(f"{job.shape} on {search.machine.ranks} devices, {job.pairs} pairs a step: {as_arguments(layout.keys())}")
    print(f"Estimated time of a step: {layout.step}", flush=True)
    traces = simulate_ranks(layout, arguments, ranks or chosen_ranks(layout), folder)
    faults = disagreements(traces)
    for rank, trace in traces.items():
        print(_describe(rank, trace))
        faults += [f"Rank {rank} opens {group} after its dry run." for group in comparison.late_communicators(trace)]

    print(f"{'The most on a rank':32}{'planned':>10}{'simulated':>11}{'error':>8}")
    figures, communicators = list(comparison.figures(layout, traces)), comparison.communicators(layout, traces)
    for figure in [*figures, communicators]:
        print(f"{figure.name:32}{figure.planned:10.4g}{figure.simulated:11.4g}{figure.error:+8.1%}")
    if ranks is None:  # Others may leave out the busiest.
        faults += [f"The planner is wrong in {x.name}." for x in figures if abs(x.error) > comparison.TOLERANCE]
    if communicators.error < 0:
        faults.append("The planner leaves no room for some communicators.")
    return faults


def _describe(rank: int, trace: Trace) -> str:
    step = trace[STEP]
    waits = ", ".join(f"{count} in {caller.rpartition('.')[2]}" for caller, count in step.waits.most_common())
    return f"Rank {rank}'s step: {step.kernels:,} kernels, {len(step.collectives):,} collectives, and waits: {waits}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings of `train`, such as parallel.tensor=4")
    parser.add_argument("--job", choices=JOBS, help="only this one")
    parser.add_argument("--shape", choices=SHAPES, help="another model")
    parser.add_argument("--nodes", type=int, help="another number of nodes")
    parser.add_argument("--pairs", type=int, help="another number of pairs in a step")
    parser.add_argument("--ranks", type=int, nargs="+", help="these ranks, instead of one of each kind")
    options = parser.parse_intermixed_args()
    changes = {name: value for name in ("shape", "nodes", "pairs") if (value := getattr(options, name))}
    faults = []
    for name in [options.job] if options.job else JOBS:
        with TemporaryDirectory() as folder:
            faults += check(replace(JOBS[name], overrides=options.overrides, **changes), options.ranks, Path(folder))
        print()
    print("\n".join(faults) or "The ranks agree, and the planner is within its tolerance.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
