"""`train.recompute_layers` recomputes so many layers and no more, and changes no result."""

import os
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import families, jobs

CASES = {
    "the first of each stage": (2, ["parallel.pipeline=2"], {0, 3}),
    "the first of each chunk": (2, ["parallel.pipeline=2", "parallel.virtual_pipeline=2"], {0, 1, 2, 4}),
    "transformers": (1, ["model.implementation=transformers"], {0}),
}


def recording_recomputed_layers(*arguments):
    """Runs the command, and writes down each layer whose attention runs within a backward pass."""

    def record(module, inputs):
        if type(module).__name__.endswith("Attention") and torch._C._current_graph_task_id() >= 0:
            with Path(f"recomputed-{os.environ['RANK']}.txt").open("a") as file:
                print(module.layer_idx if hasattr(module, "layer_idx") else module.layer, file=file)

    register_module_forward_pre_hook(record)
    jobs.command_line(*arguments)


@pytest.mark.parametrize("case", CASES)
def test_some_layers_are_recomputed(tmp_path, case):
    ranks, overrides, expected = CASES[case]
    job = Job(tmp_path, families.save(tmp_path / "model", "qwen3_moe", num_hidden_layers=5))
    settings = [*GRADIENT_RUN, *overrides, "train.recompute_layers=1"]
    job.run(*settings, ranks=ranks, function=recording_recomputed_layers).succeeded()
    job.assert_matches_plain("dpo")
    assert {int(x) for path in tmp_path.glob("recomputed-*.txt") for x in path.read_text().split()} == expected
