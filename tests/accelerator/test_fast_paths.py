"""In a real run's steps, CUDA's fast paths are all on, nothing is compiled, and nothing waits before the metrics."""

import pytest
import torch

from tests.accelerator.conftest import has_every_path
from tests.engine.conftest import Job
from tests.support import families, jobs

FLASH, GROUPED, COMPILED = "aten::_flash_attention_backward", "aten::_grouped_mm", "Torch-Compiled Region"
FLEX = "CompiledFunctionBackward"  # Nothing else is compiled with its gradient.
# Of the plain paths: attention in blocks, RoPE, the gates and the head
PLAIN = ("aten::bmm", "aten::addcmul_", "aten::silu_backward", "aten::gelu_backward", "aten::exp2_")


def watching_steps(*arguments):
    from nemo_mwpo.backends.kernels import fusion
    from nemo_mwpo.engine.megatron_setup import set_up_megatron

    set_up_megatron()
    from nemo_mwpo.engine.training import step as steps

    accumulate, totals, compile_graph = steps._accumulate_gradients, steps.global_totals, fusion.compile_graph

    def watched(*given):
        fusion.compile_graph = None
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.cuda.set_sync_debug_mode("error")
            metrics = accumulate(*given)
        fusion.compile_graph = compile_graph
        print("Operators:", *sorted({event.name for event in profile.events()}), sep="\n")
        return metrics

    steps._accumulate_gradients = watched
    steps.global_totals = lambda *given: torch.cuda.set_sync_debug_mode("default") or totals(*given)
    jobs.command_line(*arguments)


@pytest.mark.parametrize(
    ("family", "overrides", "wanted"),
    [
        ("llama", [], [FLASH]),
        ("llama", ["lora.rank=8", "train.recompute=true"], [FLASH]),
        ("gemma2", ["train.recompute=true"], [FLEX]),
        ("qwen3_moe", [], [FLASH, GROUPED]),
        ("qwen3_moe", ["lora.rank=4"], [FLASH, GROUPED]),
        ("gpt_oss", [], [FLASH, GROUPED]),
    ],
)
def test_a_step_takes_the_fast_paths(tmp_path, family, overrides, wanted):
    if not has_every_path():
        pytest.skip("needs Hopper and torch 2.11")
    sizes = {"qwen3_moe": {"moe_intermediate_size": 16}, "gpt_oss": {"swiglu_limit": 7.0}}.get(family, {})
    job = Job(tmp_path, families.save(tmp_path / "model", family, **sizes))
    output = job.run("method=hypo_mwpo", "train.precision=bf16", *overrides, function=watching_steps).succeeded().output
    assert "The fast path" not in output, output
    assert [name for name in (COMPILED, *wanted) if name not in output] == []
    assert [name for name in PLAIN if name in output.splitlines()] == []
