"""Runs that an earlier release began."""

import math

import pytest

from tests.support import jobs, stored

RUN = [
    *("method=mwpo", "model.name=model", "data.validation=validation.jsonl", "train.precision=fp32"),
    *("train.global_batch_size=4", "optim.lr=0.01", "optim.eps=1e-3"),
]
SAME_TOKENS = [*RUN, "data.train=[plain.jsonl,chat.jsonl]", "output_dir=train"]
OTHER_TOKENS = [*RUN, "output_dir=train-strings", "train.epochs=3"]
WATCHED = [
    *("method=mwpo", "data.train=[plain.jsonl,chat.jsonl]", "data.validation=validation.jsonl", "optim.eps=1e-3"),
    *("train.precision=fp32", "train.global_batch_size=4", "train.epochs=3", "train.validation_interval=2"),
    *("train.sample_prompts=2", "train.sample_tokens=4"),
]
KINDS = {
    "train-lora": ["model.name=model", "lora.rank=2", "optim.lr=0.01"],
    "train-lora-default-rate": ["model.name=model", "lora.rank=2"],
    "train-experts": ["model.name=model-experts", "optim.lr=0.01"],
    "train-qwen3_5": ["model.name=model-qwen3_5", "optim.lr=0.01"],
}


@pytest.fixture
def folder(tmp_path):
    return stored.copy_to(tmp_path)


def test_format_1_ends_as_its_release_would_have(folder):
    assert "ramps" not in jobs.fork(folder, "train", *SAME_TOKENS, "train.epochs=3").succeeded().output
    stored.assert_ends_as_uninterrupted(folder / "train")


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_stored_run_resumes_and_exports(folder, name):
    arguments = [*WATCHED, *KINDS[name], f"output_dir={name}"]
    model = KINDS[name][0].removeprefix("model.name=")
    jobs.fork(folder, "export", name, "stopped", "--step", "3", "--model", model).succeeded()
    assert "Resuming after step 3 of 6" in jobs.fork(folder, "train", *arguments).succeeded().output
    stored.assert_ends_as_uninterrupted(folder / name)
    assert stored.rates(folder / name) == pytest.approx(stored.whole_rates(name), rel=1e-9)
    assert (folder / name / "model/model.safetensors").exists()


def test_experts_that_were_split_by_the_tensor_size_resume_whole(folder):
    name, model = "train-split-experts", "model-gpt_oss"
    jobs.fork(folder, "export", name, "stopped", "--step", "3", "--model", model).succeeded()
    arguments = [*WATCHED, f"model.name={model}", "optim.lr=0.01", f"output_dir={name}"]
    layout = ["parallel.tensor=2", "parallel.expert=2", "parallel.expert_tensor=1"]
    assert "Resuming after step 3 of 6" in jobs.fork(folder, "train", *arguments, *layout, ranks=2).succeeded().output
    stored.assert_ends_as_uninterrupted(folder / name)


def test_format_1_ramps_to_a_longer_schedule(folder):
    assert "ramps from 0.00905" in jobs.fork(folder, "train", *SAME_TOKENS, "train.epochs=5").succeeded().output
    rates, cosine = stored.rates(folder / "train"), [0.005 * (1 + math.cos(math.pi * n / 9)) for n in range(2, 9)]
    assert rates[3:] == pytest.approx(stored.ramped(rates[2], cosine, 4))


def test_data_that_tokenises_differently_resumes_once_that_is_accepted(folder):
    arguments = ["train", *OTHER_TOKENS, "data.train=strings.jsonl"]
    jobs.fork(folder, *arguments).refused("other tokens", "accept_changed_data=true")
    assert "Resuming after step 3 of 6" in jobs.fork(folder, *arguments, "accept_changed_data=true").succeeded().output
    assert "already finished" in jobs.fork(folder, *arguments).succeeded().output


def test_changed_data_may_end_before_the_checkpoint(folder):
    arguments = ["train", *RUN, "output_dir=train-strings", "data.train=plain.jsonl", "accept_changed_data=true"]
    jobs.fork(folder, *arguments, "train.seed=1").refused("its seed is 0")
    assert "changed data ends at step 1" in jobs.fork(folder, *arguments).succeeded().output
    assert (folder / "train-strings/model/model.safetensors").exists()
