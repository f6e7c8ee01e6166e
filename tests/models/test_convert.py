"""Conversion needs no NeMo, so it runs under transformers 4 and 5. tests/aligner checks that NeMo agrees."""

import json
import shutil
import tarfile

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.utils.sentencepiece_model_pb2_new import ModelProto

from nemo_mwpo import UserError
from nemo_mwpo.models.export import write_model
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.native.tensor_map import TensorMap, as_stored
from nemo_mwpo.models.nemo.archive import CONFIG
from nemo_mwpo.models.nemo.convert import convert
from tests.support import families, plain, tiny
from tests.support.convertible import CONVERTIBLE, save_convertible

TOKENS = torch.arange(100)[None]


def edit(path, remove=(), **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in settings.items() if name not in remove}))


def round_trip(source, folder):
    convert(str(source), folder / "model.nemo")
    convert(str(folder / "model.nemo"), folder / "back")
    return folder / "back"


def assert_same_tensors(found, expected):
    found, expected = (load_file(folder / "model.safetensors") for folder in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def with_settings(source, folder, **changes):
    """As a .nemo that NeMo made, which names its tokenizer and carries no config.json."""
    convert(str(source), folder / "model.nemo")
    with tarfile.open(folder / "model.nemo") as tar:
        tar.extractall(folder / "unpacked", filter="data")
    settings = yaml.safe_load((path := folder / "unpacked" / CONFIG).read_text())
    del settings["tokenizer"]["model"]
    path.write_text(yaml.safe_dump(settings | changes))
    return str(path.parent)


def in_shards(folder):
    tensors = [(name, tensor) for name, tensor in plain.load(folder).state_dict().items() if "lm_head" not in name]
    write_model(folder, NativeModel(str(folder)).metadata_files(), tensors, shard_bytes=50_000)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_a_round_trip_changes_nothing(tmp_path, name):
    family, source = name.partition("-")[0], save_convertible(tmp_path / "source", name)
    edit(source / "generation_config.json", max_new_tokens=7)
    back = round_trip(source, tmp_path)
    model = plain.load(back)
    assert torch.equal(model(TOKENS).logits, plain.load(source)(TOKENS).logits)
    assert_same_tensors(back, source)
    assert (model.config.model_type, model.generation_config.max_new_tokens) == (family, 7)
    tokenizer = AutoTokenizer.from_pretrained(back)
    assert tokenizer.chat_template == tiny.CHATML
    assert model.generate(**tokenizer("The cat", return_tensors="pt")).shape[1] > 2
    assert (back / "model.safetensors").stat().st_mode == (back / "config.json").stat().st_mode


def test_stacked_experts_come_back_stacked(tmp_path):
    source = save_convertible(tmp_path / "source", "mixtral")
    model, tensors = NativeModel(str(source)).architecture, load_file(source / "model.safetensors")
    parts = [(part, tensors[location.name]) for part, location in TensorMap(model).stored_locations().items()]
    names = [
        f"model.layers.{n}.mlp.{x}"
        for n in (0, 1)
        for x in ("experts.gate_up_proj", "experts.down_proj", "gate.weight")
    ]
    stacked = dict(as_stored(parts, TensorMap(model, names).stored_locations()))
    assert stacked.keys() >= set(names)
    save_file(stacked, source / "model.safetensors")
    assert_same_tensors(round_trip(source, tmp_path), source)


@pytest.mark.parametrize("name", ["llama-biases", "llama-gelu", "qwen2", "mixtral"])
def test_nemos_own_model_gets_its_config_from_its_settings(tmp_path, name):
    source = save_convertible(tmp_path / "source", name)
    convert(with_settings(source, tmp_path), tmp_path / "back")
    assert torch.equal(plain.load(tmp_path / "back")(TOKENS).logits, plain.load(source)(TOKENS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"softmax_scale": 1.0}, "attention_scale=1.0"),
        ({"rotary_interleaved": True}, "rope_in_pairs"),
        ({"rotary_percentage": 0.5}, "rope_share"),
        ({"activation": "geglu"}, "activation=geglu"),
        ({"mcore_customization_config": {"final_logit_softcapping": 30}}, "softcapping"),
        ({"moe_router_score_function": "sigmoid"}, "sigmoid"),
        ({"num_moe_experts": 2}, "where its config has"),
    ],
)
def test_settings_that_transformers_would_not_see_are_refused(tmp_path, changes, message):
    source = with_settings(save_convertible(tmp_path / "source", "mixtral"), tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        convert(source, tmp_path / "back")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        *((family, {}, "norms on queries and keys") for family in ("qwen3", "qwen3_moe", "olmo2", "gemma3_text")),
        *((family, {}, "norms after attention") for family in ("gemma2", "glm4")),
        ("qwen2", {}, "'yarn'"),
        ("phi3", {}, "'longrope'"),
        ("granite", {}, "scaled embeddings, scaled residual branches, scaled logits"),
        ("smollm3", {}, "layers without RoPE"),
        ("qwen2_moe", {}, "experts unlike Mixtral's"),
        ("mixtral", {"num_experts_per_tok": 1}, "one expert for each token"),
        ("deepseek_v3", {"n_shared_experts": 1, "routed_scaling_factor": 1}, "latent attention"),
        ("gpt_oss", {}, "attention sinks"),
    ],
)
def test_a_family_that_nemo_cannot_compute_is_refused_by_its_config_alone(llama, tmp_path, family, settings, reason):
    shape = json.loads((llama / "config.json").read_text())
    shape = {key: value for key, value in shape.items() if key != "architectures" and not key.startswith("rope")}
    config = shape | families.SHAPE | {"num_hidden_layers": 6, "model_type": family} | families.FAMILIES[family]
    (tmp_path / "config.json").write_text(json.dumps(config | settings))
    with pytest.raises(UserError, match=f"{family} model with .*{reason}.*`nemo-mwpo train`"):
        convert(str(tmp_path), tmp_path / "model.nemo")


def test_a_folder_saved_by_transformers_5_reads_the_same_in_4(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    rope = {"rope_type": "default", "rope_theta": 500.0}
    edit(source / "config.json", remove=["rope_theta", "rope_scaling"], rope_parameters=rope)
    new = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|start|>"]}
    edit(source / "tokenizer_config.json", remove=["chat_template"], **new)
    (source / "chat_template.jinja").write_text(tiny.CHATML)
    back = round_trip(source, tmp_path)
    with tarfile.open(tmp_path / "model.nemo") as tar:
        assert yaml.safe_load(tar.extractfile("./model_config.yaml"))["rotary_base"] == 500
    assert torch.equal(plain.load(back)(TOKENS).logits, plain.load(llama)(TOKENS).logits)
    tokenizer = AutoTokenizer.from_pretrained(back)
    assert tokenizer.chat_template == tiny.CHATML
    assert "<|start|>" in tokenizer.all_special_tokens


def test_a_model_in_several_shards(llama, tmp_path):
    in_shards(shutil.copytree(llama, tmp_path / "sharded"))
    assert len(list(tmp_path.glob("sharded/model-*-of-*.safetensors"))) > 1
    for folder in (tmp_path / "sharded", round_trip(tmp_path / "sharded", tmp_path)):
        assert torch.equal(plain.load(folder)(TOKENS).logits, plain.load(llama)(TOKENS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*`nemo-mwpo train`"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a language model"),
        ({"attention_bias": True}, "biases only in qkv and output"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "'yarn'"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ],
)
def test_what_would_not_be_exact_is_refused_and_leaves_nothing(llama, tmp_path, changes, message):
    source = shutil.copytree(llama, tmp_path / "source")
    edit(source / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        convert(str(source), tmp_path / "model.nemo")
    assert list(tmp_path.iterdir()) == [source]


def test_wrong_paths(llama, tmp_path):
    (tmp_path / "taken.nemo").write_text("not a model")
    with pytest.raises(UserError, match="already exists"):
        convert(str(llama), tmp_path / "taken.nemo")
    with pytest.raises(UserError, match=r"must end in \.nemo"):
        convert(str(llama), tmp_path / "folder")
    with pytest.raises(UserError, match=r"not a whole \.nemo"):
        convert(str(tmp_path / "taken.nemo"), tmp_path / "folder")


@pytest.mark.parametrize(
    ("turn_start", "changes", "stops", "said"),
    [
        ("<|start|>", {}, [1, 2], ""),
        ("<extra_id_1>", {"chat": True}, 1, "stop string '\\n<extra_id_1>'"),
        ("<|start|>", {"chat": False}, None, "no chat template"),
    ],
)
def test_nemos_chat_format_becomes_the_template(llama, tmp_path, capsys, turn_start, changes, stops, said):
    tokens = {"system_turn_start": "#", "turn_start": turn_start, "end_of_turn": "\n", "end_of_name": ":"}
    convert(with_settings(llama, tmp_path, data={"chat_prompt_tokens": tokens} | changes), tmp_path / "back")
    assert said in "".join(capsys.readouterr())
    tokenizer, turns = AutoTokenizer.from_pretrained(tmp_path / "back"), [{"role": "user", "content": "cat"}]
    if stops is None:
        assert tokenizer.chat_template == tiny.CHATML
    else:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        assert text == f"#System:\n{turn_start}User:cat\n{turn_start}Assistant:"
        assert plain.load(tmp_path / "back").generation_config.eos_token_id == stops


def test_a_sentencepiece_model_needs_no_sentencepiece(llama, tmp_path):
    """tests/aligner compares the tokens with SentencePiece's own."""
    model = ModelProto(trainer_spec={"model_type": "BPE"})
    for piece, kind in {"<unk>": "UNKNOWN", "<s>": "CONTROL", "</s>": "CONTROL", "<x>": "USER_DEFINED"}.items():
        model.pieces.add(piece=piece, type=kind)
    for score, piece in enumerate(["at", "▁c", "▁cat", "▁", "c", "a", "t"]):
        model.pieces.add(piece=piece, score=-score)
    source = with_settings(llama, tmp_path, tokenizer={"library": "sentencepiece", "model": "nemo:sp.model"})
    (file := tmp_path / "unpacked/sp.model").write_bytes(b"not a model")
    with pytest.raises(UserError, match="tokenizer cannot be read"):
        convert(source, tmp_path / "back")
    file.write_bytes(model.SerializeToString())
    convert(source, tmp_path / "back")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "back")
    assert tokenizer.encode("<x>at cat</s>") == [1, 7, 3, 4, 6, 2]
    assert tokenizer.decode([1, 7, 3, 4, 6, 2], skip_special_tokens=True) == "<x>at cat"
    assert tokenizer.eos_token_id == plain.load(tmp_path / "back").generation_config.eos_token_id == 2
