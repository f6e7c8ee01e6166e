"""A model is computed as ``transformers`` computes it, or refused by name."""

import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.native.weights import weights_of
from nemo_mwpo.models.nemo.archive import CONFIG, WEIGHTS
from nemo_mwpo.models.nemo.sharded_weights import write_weights
from nemo_mwpo.models.weight import Kind, Weight
from tests.aligner import own_layers
from tests.aligner.conftest import BETA, LR, SGD, TRAIN
from tests.aligner.test_layouts import PP
from tests.aligner.test_no_code import with_settings
from tests.support import jobs, plain, tiny

GEMMA = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3}
ONE_STEP = ["method=dpo", f"method.beta={BETA}", *SGD, "trainer.dpo.max_steps=1", "trainer.dpo.val_check_interval=1"]
NORMS = {
    "self_attention.linear_proj.post_layernorm.weight": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm_weight": "pre_feedforward_layernorm",
    "mlp.linear_fc2.post_layernorm.weight": "post_feedforward_layernorm",
}


def gemma_2(job, llama, window):
    """Gives the job a Gemma 2 with the settings that NeMo's converter writes, and returns it for transformers."""
    source = tiny.save_model(job.folder / "gemma", "gemma2", head_dim=8, sliding_window=window, **GEMMA)
    settings = {"name": "megatron_gemma2", "window_size": [window, 0], "mcore_customization_config": GEMMA}
    settings |= {"activation": "geglu", "openai_gelu": True, "layernorm_zero_centered_gamma": True}
    model = with_settings(job.model, job.folder / "gemma2.nemo", **settings, apply_embedding_scaling=True)
    job.model = model.with_suffix("")
    shape, tensors = NativeModel(str(llama)).architecture, load_file(source / "model.safetensors")
    weights = [weight for weight in weights_of(shape) if not weight.key.endswith(tuple(NORMS))]
    for layer in range(shape.layers):
        for key, name in NORMS.items():
            weights.append(
                Weight(f"decoder.layers.{key}", layer, Kind.WHOLE, {f"model.layers.{layer}.{name}.weight": ()})
            )
    shutil.rmtree(job.model / WEIGHTS)
    write_weights(job.model / WEIGHTS, weights, lambda weight: weight.shard(tensors))
    return plain.load(source)


def assert_first_step(job, model):
    loss, metrics = plain.evaluate(model, model, TRAIN, "dpo", BETA)
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    expected = {name: metrics[name] for name in ("chosen_logp", "rejected_logp")}
    plain.assert_metrics(job.metrics()[0], expected | {"grad_norm": norm, "lr": LR})


def run(job, function, *overrides, ranks=1):
    return jobs.fork(job.folder, "aligner", *job.arguments(*ONE_STEP, *overrides), function=function, ranks=ranks)


@pytest.mark.wide
def test_gemma_2_keeps_its_soft_caps(job, llama):
    model = gemma_2(job, llama, window=128)
    run(job, own_layers.gemma_2, "model.dpo.tiled_head=true").succeeded()
    assert_first_step(job, model)


@pytest.mark.parametrize("function", [own_layers.gemma_2, own_layers.with_nemos_specs])
def test_gemma_2_with_a_window_shorter_than_the_data(job, llama, function):
    gemma_2(job, llama, window=16)
    run(job, function).refused("Gemma 2", "sliding window", "model.data.seq_length=16")
    assert not (job.log_dir / "metrics.jsonl").exists()


def test_a_script_with_its_own_trainer_gets_no_llama_for_gemma_2(job, llama):
    gemma_2(job, llama, window=128)
    settings = yaml.safe_load((job.model / CONFIG).read_text())
    del settings["mcore_customization_config"]
    (job.model / CONFIG).write_text(yaml.safe_dump(settings))
    outcome = jobs.fork(job.folder, str(job.model), function=own_layers.without_our_trainer)
    assert outcome.code and "Gemma 2 needs Transformer Engine" in outcome.output


def test_a_scripts_own_attention_and_head_are_used(job, llama):
    cache = job.folder / "cache"
    outcome = run(job, own_layers.own_attention_and_doubled_logits, PP, f"cache_dir={cache}", ranks=2).succeeded()
    assert "The model runs tests.aligner.own_layers." in outcome.output and not (cache / "scores").exists()
    model = plain.load(llama)
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: 2 * logits)
    assert_first_step(job, model)


@pytest.mark.wide
def test_a_hooked_reference_does_not_lend_its_scores(job, llama):
    arguments = [f"reference.name={llama}", f"cache_dir={job.folder}/cache"]
    for job.name, function in (("hooked", own_layers.own_attention_and_doubled_logits), ("plain", jobs.command_line)):
        run(job, function, *arguments).succeeded()
        assert job.metrics()[0]["reward_margin"] == pytest.approx(0, abs=1e-5)


def test_a_hook_that_is_added_after_loading_is_noticed(job):
    assert "hooked_late.<locals>" in run(job, own_layers.hooked_late).succeeded().output


def test_a_softmax_scale_on_the_fast_paths(job, llama):
    overrides = ["++model.softmax_scale=1.0", "++model.apply_query_key_layer_scaling=true"]
    run(job, own_layers.noting_shortcuts, *overrides).succeeded()
    model = plain.load(llama)
    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda layer, inputs, query: query * 8**0.5)
    assert_first_step(job, model)
    assert (job.folder / "shortcuts").read_text() == "True True"


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"name": "megatron_gemma2"}, "Gemma 2 needs Transformer Engine"),
        ({"mcore_customization_config": {"attn_logit_softcapping": 50}}, "Gemma 2 needs Transformer Engine"),
        ({"final_logit_softcapping": 30}, "Gemma 2's final_logit_softcapping"),
        ({"mcore_customization_config": {"sink_tokens": 4}}, "sink_tokens"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type=alibi"),
        ({"qk_layernorm": True}, "qk_layernorm=True"),
        ({"window_size": [16, 0]}, "model.data.seq_length=16"),
    ],
    ids=["spec", "cap", "nemo-2.0", "unknown", "alibi", "qk-norm", "window"],
)
def test_a_model_that_would_train_as_another(job, settings, phrase):
    job.model = with_settings(job.model, job.folder / "other.nemo", **settings)
    assert "Loading" not in job.run().refused(phrase).output
