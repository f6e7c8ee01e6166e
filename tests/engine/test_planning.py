"""`plan`, on models that have a config and no weights."""

import json
import re
import shlex

import pytest
from transformers import Qwen3_5Config

from nemo_mwpo import UserError
from nemo_mwpo.commands import plan
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.engine.layout import checks
from nemo_mwpo.engine.layout.sizes import size_of
from nemo_mwpo.models.hf.model import TransformersModel
from nemo_mwpo.models.native.model import NativeModel
from tests.support import tiny

LLAMA_8B = {
    **{"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192},
}
SMALL = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 1000}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32000}
LLAMA_70B = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
QWEN_27B = {
    **{"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408},
    **{"num_attention_heads": 24, "linear_num_value_heads": 48},
}
TRANSFORMERS, SHARDED, NF4 = "model.implementation=transformers", "parallel.shard_weights=true", "lora.quantize=nf4"
NODE = ("devices=8", "device_memory=80GB")
PLAIN = {
    **{"devices": 8, "parallel.tensor": 1, "parallel.sequence": False, "parallel.pipeline": 1, "parallel.context": 1},
    **{"parallel.expert": 1, "train.recompute": False, "train.micro_batch_tokens": 16384},
}


@pytest.fixture
def model(tmp_path):
    def write(name="model", **changes):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(LLAMA_8B | changes))
        return str(tmp_path / name)

    return write


@pytest.fixture
def qwen(tmp_path):
    Qwen3_5Config(text_config=QWEN_27B).save_pretrained(tmp_path / "qwen")
    return str(tmp_path / "qwen")


@pytest.fixture
def printed(capsys):
    def run(name, *arguments):
        plan.main([f"model.name={name}", *arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def layouts(printed):
    return lambda *arguments: json.loads(printed(*arguments, "--json"))["layouts"]


def sharding(layout):
    return layout["settings"]["parallel.shard_weights"], layout["settings"]["parallel.shard_group"]


@pytest.mark.parametrize("kind", [NativeModel, TransformersModel])
@pytest.mark.parametrize(("changes", "published"), [({}, 8_030_261_248), (EXPERTS, 46_702_792_704)])
def test_the_parameters_are_those_of_llama_3_and_mixtral(model, kind, changes, published):
    size = size_of(kind(model(**changes)))
    assert size.parameters == published
    if not changes:  # PEFT's count at rank 16
        assert 16 * sum(layer.adapter.sum() for layer in size.layers) == 41_943_040


def test_where_everything_fits_the_first_is_plain_data_parallelism(model, layouts):
    first, *others = layouts(model(**SMALL), *NODE)
    assert first.keys() == {"settings", "memory", "step_seconds", "hours", "checkpoint_bytes"}
    assert first["settings"] == PLAIN and isinstance(first["memory"], int) and others


def test_every_layout_fits_and_keeps_what_was_set(model, layouts):
    found = layouts(
        model(), "devices=4", "nodes=4", "device_memory=40GB", "parallel.pipeline=2", "train.recompute=false"
    )
    assert found
    for layout in found:
        settings = read_settings([f"{key}={value}" for key, value in layout["settings"].items()])
        split = settings.parallel.split
        assert (split.pipeline, settings.train.recompute) == (2, False) and split.tensor <= settings.devices == 4
        assert 16 % (split.tensor * split.pipeline * split.context) == 0
        assert 18 * 8e9 / 16 < layout["memory"] <= 40e9


def test_the_printed_command_has_the_first_layout(model, layouts, printed):
    arguments = model("a b"), *NODE, "nodes=2", "method=hypo", "parallel.tensor=null"
    launcher, _, command = printed(*arguments).splitlines()[-1].partition("nemo-mwpo train ")
    assert launcher.split() == ["srun", "--nodes=2", "--ntasks-per-node=8"]
    chosen = [f"{key}={value}" for key, value in layouts(*arguments)[0]["settings"].items()]
    given = [f"model.name={arguments[0]}", "method=hypo", "device_memory=80GB", "data.train=FILE"]
    assert read_settings(shlex.split(command)) == read_settings(given + chosen)


def test_experts_are_spread_and_a_transformers_model_is_not_split(model, layouts):
    assert any(x["settings"]["parallel.expert"] > 1 for x in layouts(model(**EXPERTS), *NODE, "nodes=4"))
    found = layouts(model(**SMALL), *NODE, "model.implementation=transformers")
    whole = PLAIN | {"train.micro_batch_tokens": 4096, "parallel.shard_weights": False, "parallel.shard_group": None}
    sharded = whole | {"parallel.shard_weights": True, "parallel.shard_group": 8}
    recomputed = [settings | {"train.recompute": True} for settings in (whole, sharded)]
    settings = [layout["settings"] for layout in found]
    assert settings[:2] == [whole, sharded] and settings[2:] in (recomputed, recomputed[::-1])


def test_qwen_27b_trains_in_full_on_16_devices_and_with_lora_on_2(qwen, layouts):
    parameters = size_of(TransformersModel(qwen)).parameters
    assert parameters == pytest.approx(27e9, rel=0.02)
    first = layouts(qwen, *NODE, "nodes=2")[0]
    assert sharding(first) == (True, 16) and 16 * parameters / 16 < first["memory"] < 60e9
    found = layouts(qwen, "devices=2", "device_memory=80GB", "lora.rank=16")
    assert {sharding(layout) for layout in found} == {(False, None), (True, 2)}


@pytest.mark.parametrize("implementation", ["megatron", "transformers"])
def test_llama_70b_fits_one_device_on_a_4_bit_base(model, layouts, printed, implementation):
    given = model(**LLAMA_70B), "device_memory=80GB", f"model.implementation={implementation}"
    assert layouts(*given, "lora.rank=16", NF4) and not layouts(*given, "lora.rank=16")
    assert f"changes the model: lora.rank=16 {NF4}" in printed(*given)
    assert f"changes the model: {NF4}" in printed(*given, "lora.rank=16")


def test_a_4_bit_base_is_not_offered_where_lora_fits(model, printed):
    for arguments in (), ("lora.rank=16", "train.recompute=false", "train.micro_batch_tokens=4096"):
        text = printed(model(), "device_memory=32GB", *arguments)
        assert "does not fit" in text and "quantize" not in text


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [([], 1), ([TRANSFORMERS], 1), (["parallel.expert=2"], 2), ([TRANSFORMERS, SHARDED], 2)],
)
def test_quantised_matrices_take_four_and_a_half_bits(model, layouts, arguments, ranks):
    """The saving is taken for one more layer, so that the working space cancels."""

    def memory(layers, *more):
        given = "devices=2", "device_memory=1TB", "lora.rank=1", "train.recompute=true", "train.micro_batch_tokens=4096"
        return layouts(model(**EXPERTS, num_hidden_layers=layers), *given, *arguments, *more)[0]["memory"]

    saved = [memory(layers) - memory(layers, NF4) for layers in (8, 9)]
    attention, experts = 2 * 4096 * (4096 + 1024), 8 * 3 * 4096 * 14336
    on_a_rank = attention / (ranks if SHARDED in arguments else 1) + experts / ranks
    assert saved[1] - saved[0] == pytest.approx((16 - 4.5) / 8 * on_a_rank, abs=2)


def test_weights_are_sharded_in_each_node_if_the_network_is_slow_and_there_is_room(model, layouts):
    def chosen(*arguments):
        slow = "device_rates.network_bandwidth=2", "train.global_batch_size=1024"
        return sharding(layouts(model(), TRANSFORMERS, "devices=8", "nodes=4", *slow, *arguments)[0])

    found = [chosen(f"device_memory={size}GB") for size in (200, 75, 30)]
    assert found == [(False, None), (True, 8), (True, 32)]
    assert chosen("device_memory=200GB", SHARDED) == (True, 8)
    assert chosen("device_memory=200GB", "parallel.shard_group=16") == (True, 16)


def test_the_printed_command_has_the_sharding(model, printed):
    for memory, expected in ("80GB", (True, 8)), ("1TB", (False, None)):
        text = printed(model(), TRANSFORMERS, "devices=8", f"device_memory={memory}")
        parallel = read_settings(shlex.split(text.rpartition("nemo-mwpo train ")[2])).parallel
        assert (parallel.shard_weights, parallel.shard_group) == expected


def test_sharding_is_advised_and_on_one_rank_changes_nothing(qwen, model, layouts, printed):
    assert f"those given: {SHARDED}" in printed(qwen, *NODE, "nodes=2", "parallel.shard_weights=false")
    assert "those given: parallel.shard_group=16" in printed(qwen, *NODE, "nodes=2", "parallel.shard_group=2")
    given = model(), TRANSFORMERS, "device_memory=1TB"
    assert layouts(*given, SHARDED) == layouts(*given)


def test_more_shards_than_stacked_experts_save_nothing(model, layouts):
    def memory(shards):
        given = TRANSFORMERS, "devices=16", "device_memory=1TB", f"parallel.shard_group={shards}"
        return layouts(model(**EXPERTS), *given)[0]["memory"]

    assert memory(4) > memory(8) < memory(16)


def test_only_the_transformers_one_of_two_models_is_sharded(qwen, model, layouts):
    small = model("small", **SMALL)
    assert sharding(layouts(small, f"reference.name={qwen}", "devices=8", "device_memory=40GB")[0]) == (True, 8)
    assert not layouts(qwen, f"reference.name={model(**LLAMA_70B)}", *NODE, "nodes=2")


def test_an_older_torch_does_not_shard(model, layouts, printed, monkeypatch, request):
    monkeypatch.setattr(checks, "version", lambda name: "2.7.1")
    checks.torch_can_shard.cache_clear()
    request.addfinalizer(checks.torch_can_shard.cache_clear)
    given = model(), TRANSFORMERS, "devices=8"
    assert {sharding(layout) for layout in layouts(*given, "device_memory=1TB")} == {(False, None)}
    assert "With torch 2.11 or later" in printed(*given, "device_memory=40GB")
    with pytest.raises(UserError, match=f"{SHARDED} needs torch 2.11 or later"):
        printed(*given, "device_memory=1TB", SHARDED)


def test_what_else_takes_memory(model, layouts):
    def memory(name, *arguments):
        return layouts(name, "device_memory=1TB", "train.micro_batch_tokens=4096", *arguments)[0]["memory"]

    assert memory(model(), "method=tr_dpo") - memory(model()) == pytest.approx(4 * 8.03e9, rel=0.001)
    assert memory(model("small", **SMALL), f"reference.name={model()}") > 2 * 8.03e9
    assert memory(model(), "lora.rank=16", "lora.targets=[q_proj]") < memory(model(), "lora.rank=16") < 50e9


def test_the_data_is_used_if_it_is_given(llama, layouts, tmp_path):
    data = f"data.train={tiny.write_jsonl(tmp_path / 'pairs.jsonl', tiny.rows(3))}"
    assert layouts(llama, data)[0]["memory"] < layouts(llama)[0]["memory"]


def test_micro_batches_grow_where_that_gains_and_there_is_room(model, llama, layouts, tmp_path):
    def tokens(*arguments):
        return layouts(*arguments)[0]["settings"]["train.micro_batch_tokens"]

    assert [tokens(model(), f"device_memory={size}GB") for size in (210, 400)] == [4096, 8192]
    assert tokens(model(), "lora.rank=8", "device_memory=400GB") == 4096  # Twice that takes 23 GB to save under 3%.
    rows = [row | {"prompt": "The" + " cat dog" * 450 + row["prompt"]} for row in tiny.rows(60)]
    given = llama, "backend=cpu", "data.max_length=2000"
    assert tokens(*given, f"data.train={tiny.write_jsonl(tmp_path / 'short.jsonl', tiny.rows(9))}") == 1024
    assert tokens(*given, f"data.train={tiny.write_jsonl(tmp_path / 'shared.jsonl', rows)}") > 1024


def test_of_limits_below_the_longest_pair_the_largest_is_taken(model, layouts):
    found = layouts(model(), "lora.rank=8", "train.recompute=false", "device_memory=40GB")
    assert found[0]["settings"]["train.micro_batch_tokens"] == 2048


def test_where_nothing_fits_each_remedy_does(model, layouts, printed):
    machine = "device_memory=24GB"
    assert layouts(model(), machine) == []
    text = printed(model(), machine)
    assert "lora.rank=16" in text and layouts(model(), machine, "lora.rank=16")
    assert "More devices: 8 devices" in text and layouts(model(), machine, "devices=8")
    assert not layouts(model(), machine, "devices=4")
    assert layouts(model(), re.search(r"device_memory=\w+", text)[0])
    shorter = re.search(r"data.max_length=\d+", printed(model(), machine, "lora.rank=16", "data.max_length=32768"))
    assert layouts(model(), machine, "lora.rank=16", shorter[0])
    assert "given: train.recompute=true" in printed(model(), machine, "lora.rank=16", "train.recompute=false")


def test_the_length_advised_for_sft_is_the_longest_that_fits(model, layouts, printed):
    given = model(), "method=sft", "lora.rank=16", "device_memory=28GB"
    length = int(re.search(r"data.max_length=(\d+)", printed(*given, "data.max_length=65536"))[1])
    assert layouts(*given, f"data.max_length={length}") and not layouts(*given, f"data.max_length={2 * length}")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("device_memory=80", "with a unit"),
        ("device_memory=lots", "with a unit"),
        ("nodes=0", "at least 1"),
        ("nodes=99999999999", "at most"),
        ("parallel.tensor=3", "multiple of 3 ranks"),
        ("parallel.expert=2", "no experts"),
        (NF4, "Set lora.rank"),
        ("lora.quantize=int8", "not one of nf4"),
        ("backend=ascend", "Give device_memory"),
        ("device=cuda", "not one of a100, .* set backend"),
        ("device_rates.tflops=0", "at least"),
    ],
)
def test_mistakes(model, printed, argument, message):
    with pytest.raises(UserError, match=message):
        printed(model(), "devices=8", argument)


@pytest.mark.parametrize("argument", [SHARDED, "parallel.shard_group=2"])
def test_a_native_model_is_not_sharded(model, printed, argument):
    with pytest.raises(UserError, match=f"{argument} is for a model that runs through transformers"):
        printed(model(), *NODE, "model.implementation=megatron", argument)


def test_a_shard_group_must_divide_the_ranks(model, printed):
    with pytest.raises(
        UserError, match=r"shard_group=3 does not divide the number of ranks, 8\. Choose from 1, 2, 4, 8"
    ):
        printed(model(), *NODE, TRANSFORMERS, "parallel.shard_group=3")
