"""The jobs to simulate, on nodes of eight H100s, with pairs of about UltraFeedback's lengths."""

import multiprocessing
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from benchmarks.random_model import SHAPES, write_without_weights
from nemo_mwpo.commands.plan import planned_search
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.engine.layout.choice import as_arguments
from nemo_mwpo.engine.layout.layout import Layout
from nemo_mwpo.engine.layout.machine import planned_machine
from nemo_mwpo.engine.layout.search import LayoutSearch
from nemo_mwpo.engine.megatron_setup import MODULES
from nemo_mwpo.patches.megatron.warnings import import_quietly
from scripts.simulation.rank import simulate
from scripts.simulation.trace import Trace

DEVICES = 8


@dataclass(frozen=True)
class Job:
    shape: str
    nodes: int
    pairs: int  # in a step
    overrides: Sequence[str] = ()

    def write(self, folder: Path) -> list[str]:
        """Writes a config and data for two steps, and returns the arguments of ``train``."""
        model = folder / "model"
        write_without_weights(SHAPES[self.shape], model, 2 * self.pairs)
        return [
            *(f"model.name={model}", f"data.train={model}/pairs.jsonl", f"cache_dir={folder}/cache"),
            *("device=h100", f"devices={DEVICES}", f"train.global_batch_size={self.pairs}"),
            *("train.sample_prompts=0", "train.check_disk=false", *self.overrides),
        ]

    def search(self, arguments: Sequence[str]) -> LayoutSearch:
        settings = read_settings(arguments)
        return planned_search(settings, planned_machine(settings, self.nodes))


JOBS = {
    "8b": Job("llama-3.1-8b", nodes=8, pairs=1024),
    "70b": Job("llama-3.1-70b", nodes=64, pairs=2048),
    "235b": Job("qwen3-235b-a22b", nodes=32, pairs=1024),
    "hybrid": Job("qwen3.5-35b-a3b", nodes=2, pairs=128),
}


def chosen_ranks(layout: Layout) -> list[int]:
    """Returns the ends of the first pipeline, a neighbour of rank 0 in each of its groups, and the last rank."""
    split, ranks = layout.split, layout.setup.machine.ranks
    stage = ranks // split.pipeline
    neighbours = {1, split.tensor, split.tensor * split.context, split.expert_tensor * split.expert}
    pipeline = {number % split.pipeline * stage for number in (0, 1, -2, -1)}
    return sorted({rank for rank in neighbours if rank < stage} | pipeline | {ranks - 1})


def simulate_ranks(layout: Layout, arguments: Sequence[str], ranks: Sequence[int], folder: Path) -> dict[int, Trace]:
    """Simulates each rank in a process of its own."""
    import_quietly(MODULES)  # once for all ranks
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        traces = pool.starmap(_simulate, [(layout, arguments, rank, folder) for rank in ranks], chunksize=1)
    return dict(zip(ranks, traces, strict=True))


def _simulate(layout: Layout, arguments: Sequence[str], rank: int, folder: Path) -> Trace:
    machine = layout.setup.machine
    # Scores that another rank has stored would spare this one the reference's pass.
    own = [f"output_dir={folder}/rank-{rank}", f"cache_dir={folder}/cache-{rank}"]
    given = {text.partition("=")[0]: text for text in [*arguments, *as_arguments(layout.keys()).split(), *own]}
    with (folder / f"rank-{rank}.log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        return simulate(list(given.values()), rank, machine.devices, machine.nodes, machine.memory)
