"""The planner's estimates of time and disk, on models of real shapes that have no weights."""

import json
import re

import pytest

from benchmarks.random_model import SHAPES, write_without_weights
from nemo_mwpo import UserError
from nemo_mwpo.backends.rates import accelerator_rates
from nemo_mwpo.commands import plan
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.engine.layout.estimates.timing import ALL_TO_ALL
from nemo_mwpo.engine.layout.machine import planned_machine
from tests.support import tiny

H100S = ("device=h100", "devices=8")
# The nodes and layouts of Megatron-Bridge's performance summary
PUBLISHED = {
    "llama-3.1-8b": (1, "model.implementation=transformers parallel.shard_weights=true"),
    "llama-3.1-70b": (8, "parallel.tensor=4 parallel.pipeline=8 parallel.virtual_pipeline=5"),
    "gpt-oss-120b": (8, "parallel.tensor=1 parallel.pipeline=4 parallel.virtual_pipeline=1 parallel.expert=8"),
    "qwen3-30b-a3b": (2, "parallel.tensor=1 parallel.pipeline=2 parallel.virtual_pipeline=24 parallel.expert=8"),
    "qwen3-235b-a22b": (32, "parallel.tensor=2 parallel.pipeline=8 parallel.virtual_pipeline=4 parallel.expert=32"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name in PUBLISHED:
        write_without_weights(SHAPES[name] | {"max_position_embeddings": 131072}, folder / name, pairs=256)
    return folder


@pytest.fixture
def best(models):
    def search(name, nodes, *arguments):
        settings = read_settings([f"model.name={models / name}", *arguments])
        return plan.planned_search(settings, planned_machine(settings, nodes)).best()

    return search


@pytest.fixture
def printed(models, capsys, tmp_path):
    def run(name, *arguments):
        plan.main([f"model.name={models / name}", f"cache_dir={tmp_path}", *arguments])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_first_choice_is_no_slower_than_nvidias(best, name):
    nodes, layout = PUBLISHED[name]
    ours, theirs = best(name, nodes, *H100S), best(name, nodes, *H100S, "parallel.context=1", *layout.split())
    assert ours.step.total <= theirs.step.total
    assert ours.step.parts.get(ALL_TO_ALL, 0) < 0.4 * ours.step.total


def test_a_dense_step_takes_six_flops_for_each_parameter_and_token_at_a_likely_mfu(best):
    step = best("llama-3.1-8b", 4, *H100S).step.total
    assert 0.35 < 6 * 7.5e9 * 128 * 3072 / (32 * 989e12) / step < 0.65


def test_the_device_and_the_users_rates_set_the_time(best):
    def seconds(*arguments):
        return best("llama-3.1-8b", 4, "devices=8", "parallel.tensor=2", "parallel.pipeline=1", *arguments).step.total

    assert seconds("device=b200") < seconds("device=H100") < seconds("device=a100") <= seconds("device=910b")
    a100 = "tflops=312", "memory_bandwidth=2039", "link_bandwidth=300", "network_bandwidth=25"
    assert seconds("device_memory=79GiB", *(f"device_rates.{rate}" for rate in a100)) == seconds("device=a100")
    with pytest.raises(UserError, match="device=910b needs backend=ascend"):
        seconds("device=910b", "backend=cuda")


def test_experts_stay_in_a_node_unless_the_network_is_as_fast(best):
    given = "qwen3-30b-a3b", 4, *H100S, "parallel.pipeline=1", "parallel.tensor=1", "parallel.context=1"
    spread, in_a_node = (best(*given, f"parallel.expert={size}").step.parts[ALL_TO_ALL] for size in (32, 8))
    fast = best(*given, "parallel.expert=32", "device_rates.network_bandwidth=450").step.parts[ALL_TO_ALL]
    assert spread > 5 * in_a_node and fast < 2 * in_a_node


def test_plan_gives_hours_disk_and_host_memory_as_estimates(printed):
    given = "llama-3.1-70b", *H100S, "nodes=8", "train.max_steps=1000"
    first = json.loads(printed(*given, "--json"))["layouts"][0]
    assert first["checkpoint_bytes"] == 12 * 70_553_706_496
    assert 1000 * first["step_seconds"] < 3600 * first["hours"] < 1500 * first["step_seconds"]
    assert first["settings"]["train.micro_batch_tokens"] >= 2048
    text = printed(*given)
    hours, device_hours = map(float, re.search(r"Estimated time .*: (\S+) hours, or (\S+) device-hours", text).groups())
    assert hours == pytest.approx(first["hours"], rel=0.05) and device_hours == pytest.approx(64 * hours, rel=0.05)
    assert "Estimated disk: up to 3.39 TB, with 847 GB for each checkpoint" in text
    assert "Estimated host memory" in text


def test_ranks_without_pairs_are_avoided_or_named(best, printed):
    assert not best("llama-3.1-8b", 64, *H100S).setup.batches.idle
    unsplit = "parallel.tensor=1", "parallel.pipeline=1", "parallel.context=1"
    assert "384 of the 512 devices get no pair" in printed("llama-3.1-8b", *H100S, "nodes=64", *unsplit)


def test_a_row_that_alone_decides_the_layout_is_named(models, printed, tmp_path):
    rows = tiny.read_jsonl(models / "llama-3.1-8b/pairs.jsonl")
    given = "llama-3.1-8b", *H100S, "data.max_length=100000"
    assert "decided by" not in printed(*given, f"data.train={tiny.write_jsonl(tmp_path / 'even.jsonl', rows)}")
    rows[41]["chosen_response"] = " 5" * 64_000
    text = printed(*given, f"data.train={tiny.write_jsonl(tmp_path / 'long.jsonl', rows)}")
    assert re.search(r"decided by .*42.*, which has 64,\d+ tokens\. With data.max_length=\d+, another layout", text)


@pytest.mark.parametrize(
    ("name", "is_known", "link"),
    [
        ("NVIDIA H100 80GB HBM3", True, 450),
        ("NVIDIA A100-SXM4-80GB", True, 300),
        ("NVIDIA H100 PCIe", False, 32),
        ("NVIDIA RTX A1000", False, 32),
        ("NVIDIA GB200", False, 450),
        ("Ascend910B3", True, 196),
    ],
)
def test_a_devices_rates_are_found_by_its_name(name, is_known, link):
    rates = accelerator_rates("ascend" if "Ascend" in name else "cuda", name)
    assert (rates.is_known, rates.link_bandwidth) == (is_known, link * 1e9)
