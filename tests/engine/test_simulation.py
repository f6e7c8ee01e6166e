"""Simulated ranks of CUDA jobs, which need no GPU. `python -m scripts.simulation` runs the larger ones."""

import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from scripts.simulation.agreement import disagreements
from scripts.simulation.trace import Collective, Phase
from tests.engine.conftest import Job
from tests.support import families, jobs

AT_THE_STEPS_END = {"global_sums", "take_load_imbalance", "get_grad_norm_fp32", "measure", "global_max"}


def test_the_ranks_of_an_8b_job_agree_with_each_other_and_with_the_planner(tmp_path):
    layout = "parallel.tensor=2", "parallel.pipeline=2", "parallel.virtual_pipeline=2", "parallel.context=1"
    command = "-m", "scripts.simulation", "--job=8b", "--pairs=256", *layout
    outcome = jobs.spawn(tmp_path, *command, environments=[{"PYTHONPATH": str(Path(__file__).parents[2])}]).succeeded()
    assert "on 64 devices" in outcome.output and "GB in the pipeline group" in outcome.output


def simulate_one_gpu(command, *arguments):
    from scripts.simulation.rank import simulate

    Path("trace").write_bytes(pickle.dumps(simulate(arguments, rank=0, devices=1, nodes=1, memory=80 << 30)))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ["method=hypo_mwpo"]),
        ("gemma2", ["method=hypo", "lora.rank=4", "train.recompute=true"]),
        ("deepseek_v3", ["method=mwpo", "train.recompute=true"]),
        ("gpt_oss", ["method=rainbowpo"]),
        ("qwen3_5_text", ["method=dpo"]),
    ],
)
def test_the_host_waits_for_the_device_only_at_the_end_of_a_step(tmp_path, family, overrides):
    sizes = {"moe_intermediate_size": 16} if family == "deepseek_v3" else {}
    job = Job(tmp_path, families.save(tmp_path / "model", family, **sizes))
    job.run("train.precision=bf16", "train.sample_prompts=0", *overrides, function=simulate_one_gpu).succeeded()
    step = pickle.loads((tmp_path / "trace").read_bytes())["step 1"]
    assert step.kernels > 100 and 0 < step.waits.total() <= 8
    assert {caller.rpartition(".")[2] for caller in step.waits} <= AT_THE_STEPS_END


def test_ranks_that_differ_are_found():
    first, second = (Collective("all-reduce", name, (0, 1), 8) for name in ("tensor", "data"))
    send, receive = (Collective(kind, "pipeline", (0, 1), 8) for kind in ("send", "receive"))

    def found(*calls):
        return " ".join(disagreements({rank: {"step": Phase(own)} for rank, own in enumerate(calls)}))

    assert not found([first, send, second], [first, receive, second]) and not found([first, send])
    assert "waits for ever" in found([first, second], [second, first])
    assert "waits for ever" in found([first], [replace(first, bytes=4)])
    assert "waits for ever" in found([first, second], [first])
    assert "other messages" in found([send], [replace(receive, bytes=4)])
