"""What is found out about a transformers model before training, and what is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.engine.hf.probe import probe
from nemo_mwpo.engine.hf.probe_model import ProbeModel
from nemo_mwpo.engine.input_loading import read_inputs
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.hf.model import TransformersModel
from nemo_mwpo.models.hf.probe_results import LinearHead
from tests.support import any_model, own_code, quantised, tiny

FIRST = "original_max_position_embeddings"
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 1.5, 2.0, 2.0]}


def inputs_of(model, *overrides, length=40):
    """Of data whose longest sequence has ``length`` tokens."""
    row = {"prompt": " cat" * 5, "chosen_response": " red" * (length - 5), "rejected_response": " blue dog one over"}
    data = tiny.write_jsonl(model.with_name("pairs.jsonl"), [row])
    settings = read_settings([f"model.name={model}", f"data.train={data}", *overrides])
    return read_inputs(settings, settings.data, settings.make_method(), saved={})


def probe_results(model, *overrides, length=40):
    inputs = inputs_of(model, "model.implementation=transformers", *overrides, length=length)
    assert inputs.data["train"].sequence_lengths.max() == length
    return probe(inputs.model, inputs.data.values(), 64)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def test_chunked_attention_counts_once_one_token_is_past_a_chunk(tmp_path):
    model = any_model.save(tmp_path / "model", "llama4_text", attention_chunk_size=60, attn_temperature_tuning=False)
    assert [probe_results(model, length=length).batching for length in (61, 62)] == ["packed", "padded"]


def test_what_goes_by_the_place_in_a_pack_counts_though_no_sequence_is_so_long(tmp_path):
    layers = {"no_rope_layers": [1, 0, 1, 0], "layer_types": ["full_attention"] * 4}
    model = any_model.save(tmp_path / "model", "llama4_text", floor_scale=100, **layers)
    assert probe_results(model).batching == "padded"


def test_long_rope_counts_once_a_sequence_is_past_the_first_context(tmp_path):
    model = tiny.save_model(tmp_path / "model", "phi3", rope_scaling=LONG_ROPE, pad_token_id=None, **{FIRST: 60})
    assert [probe_results(model, length=length).batching for length in (60, 61)] == ["packed", "single"]


def test_a_recurrence_counts_though_it_starts_shut(tmp_path):
    model = any_model.save(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"] * 2)
    rewrite(model, lambda tensors: {name: x.bfloat16() * ("conv.out_proj" not in name) for name, x in tensors.items()})
    assert probe_results(model).batching == "padded"


def test_a_cap_counts_though_no_logit_comes_near_it(tmp_path):
    model = tiny.save_model(tmp_path / "model", "gemma2", final_logit_softcapping=3000.0, sliding_window=12)
    assert (probe_results(model).batching, probe_results(model).head) == (
        "packed",
        LinearHead(320, pytest.approx(1), 3000),
    )


def test_logits_that_no_head_of_ours_gives_are_the_models_own(tmp_path, monkeypatch):
    import transformers

    forward = transformers.GPT2LMHeadModel.forward

    def bent(self, input_ids, **kwargs):
        output = forward(self, input_ids, **kwargs)
        output.logits = output.logits.clamp(min=-50)
        return output

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", bent)
    found = probe_results(any_model.save(tmp_path / "model", "gpt2"))
    assert (found.batching, found.head) == ("packed", None)


@pytest.mark.parametrize(
    ("kind", "changes", "overrides", "message"),
    [
        ("gpt2", {}, ["parallel.tensor=2", "parallel.sequence=true"], "Set parallel.tensor=1 parallel.sequence=false"),
        ("gpt2", {}, ["parallel.pipeline=2", "parallel.context=2"], "Set parallel.pipeline=1 parallel.context=1"),
        ("gpt2", {}, ["parallel.expert=2"], "cannot take parallel.expert=2"),
        ("gpt2", {}, ["model.implementation=megatron"], "'gpt2'.*Set model.implementation=auto"),
        ("gpt2", {}, ["model.implementation=hf"], "not one of auto, megatron, transformers"),
        ("gpt2", {"quantization_config": {"quant_method": "gptq"}}, [], "quantised with gptq"),
        ("bert", {"architectures": ["BertForMaskedLM"]}, [], "BertForMaskedLM of the type 'bert', not a causal"),
        ("t5", {"architectures": ["T5ForConditionalGeneration"]}, [], "'t5', not a causal language model"),
        ("vit", {}, [], "'vit', not a causal language model"),
        ("new", {}, [], "'new', which transformers .* does not know"),
    ],
)
def test_refusals_that_need_no_weights(tmp_path, kind, changes, overrides, message):
    tiny.tokenizer().save_pretrained(model := tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"model_type": kind, **changes}))
    with pytest.raises(UserError, match=message):
        inputs_of(model, *overrides)


def test_refusals_of_the_loaded_model(tmp_path):
    with pytest.raises(UserError, match="'bert', is not a causal language model"):
        probe_results(any_model.save(tmp_path / "bert", "bert", is_decoder=False))
    dynamic = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32}
    with pytest.raises(UserError, match=r"dynamic RoPE.*data\.max_length=32"):
        probe_results(tiny.save_model(tmp_path / "llama", **dynamic), "data.max_length=64")
    model = any_model.save(tmp_path / "gpt2", "gpt2", n_positions=32)
    with pytest.raises(UserError, match=r"cannot be run on text.*40 tokens"):
        probe_results(model, "data.max_length=64")
    rewrite(model, lambda tensors: {name: x for name, x in tensors.items() if "ln_f.bias" not in name})
    with pytest.raises(UserError, match=r"lacks the tensor transformer\.ln_f\.bias"):
        probe_results(model, length=20)


def test_auto_falls_back_for_a_setting_that_is_not_native(tmp_path, capsys):
    assert isinstance(inputs_of(tiny.save_model(tmp_path / "model", hidden_act="relu")).model, TransformersModel)
    assert "transformers implementation (the model has the activation 'relu'" in capsys.readouterr().out


def test_a_known_type_ignores_code_that_is_not_trusted(tmp_path):
    model, mark = any_model.save(tmp_path / "model", "gpt2"), tmp_path / "ran"
    (model / "own.py").write_text(own_code.MARK.format(str(mark)))
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    own_code.change(model / "config.json", auto_map=names, attn_implementation="someone/kernel")
    own_code.change(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    assert probe_results(model).batching == "packed"
    assert not any(
        b"own." in content for name, content in inputs_of(model).metadata_files().items() if "config" in name
    )
    assert not mark.exists()


def test_a_quantised_model_is_read_and_written_as_a_plain_one(tmp_path):
    model, name = any_model.save(tmp_path / "model", "olmoe"), "model.layers.0.mlp.experts.1.up_proj.weight"
    values, scales = torch.randn(48, 32).to(torch.float8_e4m3fn), torch.rand(3, 2)
    rewrite(model, lambda tensors: tensors | {name: values, f"{name}_scale_inv": scales})
    own_code.change(model / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    source = TransformersModel(str(model)).with_probe_results(probe_results(model))
    exported = dict(source.exported(source.weights(), None, torch.float32, with_untrained=True))
    assert torch.equal(exported[name], quantised.from_fp8(values, scales))
    assert f"{name}_scale_inv" not in exported
    assert b"quant" not in source.metadata_files()["config.json"]


def test_a_short_cut_without_gradients_is_refused(tmp_path, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    forward = GPT2MLP.forward
    monkeypatch.setattr(
        GPT2MLP, "forward", lambda self, x: forward(self, x) if self.training else forward(self, x).detach()
    )
    with pytest.raises(UserError, match="a gradient only in training mode"):
        probe_results(any_model.save(tmp_path / "model", "gpt2"))


def test_the_probe_reads_one_layers_matrices_and_still_sees_a_nan_in_another(tmp_path):
    model = any_model.save(tmp_path / "model", "gpt2")
    probe_model = ProbeModel(TransformersModel(str(model)))
    probe_model.move_to_device()
    matrices = [layer.mlp.c_fc.weight for layer in probe_model.model.transformer.h]
    assert len({matrix.untyped_storage().data_ptr() for matrix in matrices}) == 1 < len(matrices)
    assert not torch.equal(matrices[1], matrices[2])
    name = "transformer.h.3.mlp.c_fc.weight"
    rewrite(model, lambda tensors: tensors | {name: tensors[name].fill_diagonal_(torch.nan)})
    with pytest.raises(UserError, match="not finite"):
        probe_results(model)


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_head_that_is_stored_too_is_tied_only_if_it_is_equal_in_every_precision(tmp_path, is_equal):
    model = any_model.save(tmp_path / "model", "gpt2")
    table = load_file(model / "model.safetensors")["transformer.wte.weight"]
    rewrite(
        model, lambda tensors: tensors | {"lm_head.weight": table.clone() if is_equal else table.bfloat16().float()}
    )
    assert ("lm_head.weight" not in probe_results(model).trained) == is_equal
    loaded = TransformersModel(str(model)).load(torch.bfloat16, only=())
    assert (loaded.lm_head.weight is loaded.transformer.wte.weight) == is_equal
