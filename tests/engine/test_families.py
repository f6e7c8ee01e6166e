"""Every native family computes what transformers does, and is written back as it was read."""

import pytest
from safetensors import safe_open

from nemo_mwpo.data.batches.order import training_batches
from nemo_mwpo.models.native.families import FAMILIES
from tests.engine.conftest import GRADIENT_RUN, TRAIN, Job
from tests.support import accelerated, families, plain

SPLIT = ["parallel.tensor=2", "parallel.sequence=true"]
# Between them, these meet each kind of layer with each way to split it.
LAYOUTS = {
    "llama": (2, SPLIT),
    "mistral": (2, ["parallel.context=2"]),
    "qwen2": (2, ["parallel.pipeline=2"]),
    "qwen3": (2, ["parallel.tensor=2"]),
    "gemma2": (4, [*SPLIT, "parallel.context=2"]),
    "gemma3_text": (4, [*SPLIT, "parallel.pipeline=2"]),
    "phi3": (4, ["parallel.tensor=2", "parallel.context=2"]),
    "olmo2": (2, SPLIT),
    "granite": (2, ["parallel.tensor=2", "train.recompute=true"]),
    "smollm3": (3, ["parallel.pipeline=3"]),
    "glm": (2, ["parallel.tensor=2"]),
    "glm4": (2, SPLIT),
    "mixtral": (4, ["parallel.expert=2"]),
    "qwen2_moe": (4, [*SPLIT, "parallel.expert=2"]),
    "qwen3_moe": (2, ["parallel.context=2", "parallel.expert=2", "train.recompute=true"]),
    "deepseek_v3": (4, [*SPLIT, "parallel.pipeline=2", "parallel.expert=2"]),
    "gpt_oss": (4, ["parallel.tensor=2", "parallel.expert=2", "parallel.expert_tensor=2"]),
    "qwen3_5_text": (4, [*SPLIT, "parallel.context=2"]),
    "qwen3_5_moe_text": (4, ["parallel.tensor=2", "parallel.pipeline=2", "parallel.expert=2", "train.recompute=true"]),
    "qwen3_next": (4, ["parallel.tensor=4"]),
    "nemotron_h": (4, [*SPLIT, "parallel.pipeline=2", "parallel.expert=2"]),
    "gemma4_text": (4, [*SPLIT, "parallel.context=2", "parallel.expert=2"]),
    "gemma4_unified_text": (2, ["parallel.pipeline=2"]),
    "glm4_moe": (2, ["parallel.tensor=2", "parallel.expert=2"]),
    "olmo3": (2, SPLIT),
    "ministral3": (2, ["parallel.context=2"]),
    "minimax_m2": (2, [*SPLIT, "parallel.expert=2"]),
}


def shapes(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradients_and_export_are_those_of_transformers(tmp_path, family):
    job = Job(tmp_path, families.save(tmp_path / "model", family))
    job.run("method=hypo", *GRADIENT_RUN).succeeded()
    job.assert_matches_plain("hypo")
    assert shapes(job.output / "model") == shapes(job.model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.wide(but=["gemma2", "deepseek_v3", "gpt_oss", "qwen3_5_text", "nemotron_h", "gemma4_text"])
def test_a_split_model_on_the_accelerators_paths_is_the_same(tmp_path, family):
    job, (ranks, layout) = Job(tmp_path, families.save(tmp_path / "model", family)), LAYOUTS[family]
    job.run("method=hypo", *GRADIENT_RUN, *layout, ranks=ranks, function=accelerated.command_line).succeeded()
    job.assert_matches_plain("hypo")
    assert shapes(job.output / "model") == shapes(job.model)


@pytest.mark.parametrize("family", ["gemma2", "olmo2", "deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h"])
@pytest.mark.wide(but=["gpt_oss", "nemotron_h"])
def test_bf16_is_close(tmp_path, family):
    job = Job(tmp_path, families.save(tmp_path / "model", family))
    job.run("train.precision=bf16", "train.max_steps=1", "parallel.tensor=2", ranks=2).succeeded()
    model = plain.load(job.model)
    _, expected = plain.evaluate(model, model, [TRAIN[n] for n in training_batches(9, 8, 1, 0)[0]], "dpo", 0.1)
    assert job.metrics()[0]["chosen_logp"] == pytest.approx(expected["chosen_logp"], rel=3e-3)
