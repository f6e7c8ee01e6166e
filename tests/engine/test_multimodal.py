"""The text model of a multimodal checkpoint is native, and the export is still the whole model."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from nemo_mwpo.models.loading import open_model
from nemo_mwpo.models.native.multimodal import MULTIMODAL
from tests.engine.conftest import GRADIENT_RUN, TRAIN, Job
from tests.models.test_convert import TOKENS
from tests.support import any_model, families

ONE_STEP = ["method=cpo", *GRADIENT_RUN, "train.sample_prompts=0", "train.max_steps=1"]


def save(folder, kind, **text):
    config_class = any_model.CONFIG_MAPPING[kind]
    text_config = any_model.small_settings(config_class)["text_config"] | text
    text_config |= {"hidden_size_per_layer_input": 0} if kind == "gemma4" else {}
    any_model.save(folder, kind, text_config=text_config)
    (folder / "preprocessor_config.json").write_text("{}")
    families.perturb(folder)
    return folder


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_step_is_that_of_transformers_and_the_towers_pass_through(tmp_path, kind):
    job = Job(tmp_path, save(tmp_path / "model", kind))
    assert "in the megatron implementation" in job.run(*ONE_STEP, train=TRAIN[2:5]).succeeded().output
    any_model.assert_same_step(job, kind, any_model.plain_step(job.model, kind, TRAIN[2:5]))
    shapes = [{name: x.shape for name, x in tensors(folder).items()} for folder in (job.model, job.output / "model")]
    assert shapes[0] == shapes[1] and (job.output / "model/preprocessor_config.json").exists()


def test_peft_loads_an_adapter_of_the_text_model(tmp_path):
    job = Job(tmp_path, save(tmp_path / "model", "gemma3"))
    job.run("lora.rank=2", "parallel.tensor=2", ranks=2).succeeded()
    adapted = PeftModel.from_pretrained(any_model.Plain(job.model, "gemma3").model, job.output / "adapter")
    assert not any("lora" in name for name in adapted.model.model.vision_tower.state_dict())
    merged, start = (any_model.Plain(folder, "gemma3")(TOKENS).logits for folder in (job.output / "model", job.model))
    torch.testing.assert_close(adapted(input_ids=TOKENS).logits, merged, rtol=0, atol=2e-5)
    assert not torch.allclose(merged, start, atol=1e-3)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_are_read_in_either_orientation(tmp_path, is_transposed):
    folder = save(tmp_path, "qwen3_vl_moe", moe_intermediate_size=12)
    loaded = any_model.Plain(folder, "qwen3_vl_moe").model.state_dict()
    stored = {name: (x.mT if is_transposed and ".experts." in name else x).contiguous() for name, x in loaded.items()}
    save_file(stored, folder / "model.safetensors")
    model, _ = open_model(str(folder), "megatron", False)
    weight = next(x for x in model.weights() if x.name.endswith("layers.0.mlp.experts.1.linear_fc1.weight"))
    assert torch.equal(model.read(weight), loaded["model.language_model.layers.0.mlp.experts.gate_up_proj"][1])
    torch.testing.assert_close(dict(model.exported(model.weights(), None, torch.float32, True)), stored)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input"),
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_what_the_native_layers_lack_goes_to_transformers(tmp_path, change, reason):
    config = any_model.CONFIG_MAPPING["gemma4"](architectures=["Gemma4ForConditionalGeneration"]).to_dict()
    config["text_config"] |= {"hidden_size_per_layer_input": 0} | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, why = open_model(str(tmp_path), "auto", False)
    assert model.implementation == "transformers" and reason in why
