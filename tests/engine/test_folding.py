"""Experts are laid over all ranks of a pipeline stage, and are split by `parallel.expert_tensor` alone."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import accelerated, families, jobs

PLAIN, ACCELERATED = jobs.command_line, accelerated.command_line


def layout(tensor=1, expert=1, expert_tensor=1, sequence=False, pipeline=1, context=1):
    return [f"parallel.{name}={size}" for name, size in locals().items()]


CASES = {
    "copies of every expert on the tensor ranks": ("gpt_oss", 2, layout(tensor=2), ACCELERATED),
    "spread over the tensor ranks": ("gpt_oss", 2, layout(tensor=2, expert=2), PLAIN),
    "spread over the tensor and data ranks": ("qwen2_moe", 4, layout(tensor=2, expert=4, sequence=True), ACCELERATED),
    "split, and not spread": ("gpt_oss", 4, layout(tensor=2, expert_tensor=2), ACCELERATED),
    "split by fewer than tensor": ("deepseek_v3", 4, layout(tensor=4, expert_tensor=2, sequence=True), PLAIN),
    "spread and split": ("gpt_oss", 4, layout(tensor=2, expert=2, expert_tensor=2, sequence=True, context=2), PLAIN),
    "spread and split within tensor": (
        "deepseek_v3",
        4,
        [*layout(tensor=4, expert=2, expert_tensor=2), "train.recompute=true"],
        ACCELERATED,
    ),
}


def job_of(tmp_path, family, **settings):
    if family != "gpt_oss":  # The grouped matmul must take half an expert, as it does half of gpt-oss's.
        settings["moe_intermediate_size"] = 16
    return Job(tmp_path, families.save(tmp_path / "model", family, num_hidden_layers=2, **settings))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.wide(but=["spread over the tensor ranks", "spread and split"])
def test_loss_gradients_and_replies_are_the_plain_ones(tmp_path, case):
    family, ranks, overrides, function = CASES[case]
    job = job_of(tmp_path, family)
    job.run("method=mwpo", *GRADIENT_RUN, *overrides, ranks=ranks, function=function).succeeded()
    job.assert_matches_plain("mwpo")


@pytest.mark.wide
def test_split_experts_that_get_no_row(tmp_path):
    """One token is decoded at a time and goes to one expert, and in the last step two ranks are idle."""
    job = job_of(tmp_path, "qwen3_moe", num_experts_per_tok=1, norm_topk_prob=False)
    overrides = [*layout(tensor=2, expert=4, expert_tensor=2), "train.sample_prompts=1"]
    job.run(*GRADIENT_RUN, *overrides, ranks=8, function=ACCELERATED).succeeded()
    job.assert_matches_plain("dpo")


@pytest.mark.wide
def test_experts_with_every_other_kind_of_parallelism(tmp_path):
    model = families.save(tmp_path / "model", "qwen3_moe", num_hidden_layers=5, num_key_value_heads=1)
    job, overrides = Job(tmp_path, model), layout(tensor=2, expert=4, sequence=True, pipeline=2, context=2)
    overrides += ["parallel.virtual_pipeline=2", "train.recompute=true", "train.recompute_layers=1"]
    job.run(*GRADIENT_RUN, *overrides, ranks=8).succeeded()
    job.assert_matches_plain("dpo")


def counting_sent_bytes(*arguments):
    """Writes the bytes of hidden states that this rank gives to all-to-alls."""
    sent = []

    def all_to_all(output, rows, *others, real=dist.all_to_all_single, **options):
        sent.append(rows.nbytes if rows.shape[1:] == (32,) else 0)
        return real(output, rows, *others, **options)

    dist.all_to_all_single = all_to_all
    try:
        jobs.command_line(*arguments)
    finally:
        Path(f"sent-{os.environ['RANK']}.json").write_text(json.dumps(sum(sent)))


@pytest.mark.wide
def test_the_all_to_all_carries_as_many_bytes_at_any_tensor_size(tmp_path):
    """Each job has two data-parallel ranks, and so the same packs."""
    model, totals = job_of(tmp_path, "qwen3_moe").model, []
    splits = {2: [layout(expert=2)], 4: [layout(2, expert=4), layout(2, expert=2, expert_tensor=2, sequence=True)]}
    for ranks, overrides in ((ranks, x) for ranks, layouts in splits.items() for x in layouts):
        (folder := tmp_path / str(len(totals))).mkdir()
        settings = [*overrides, "train.sample_prompts=0", "train.recompute=false", "train.max_steps=1"]
        Job(folder, model).run(*settings, ranks=ranks, function=counting_sent_bytes).succeeded()
        totals.append(sum(json.loads(path.read_text()) for path in folder.glob("sent-*.json")))
    assert totals[0] > 0 and totals == totals[:1] * 3


@pytest.mark.wide
def test_a_run_with_a_moving_reference_resumes_at_any_split_of_its_experts(tmp_path):
    job = job_of(tmp_path, "gpt_oss")
    settings = ["method=tr_dpo", "method.sync_steps=2", "train.epochs=3", "optim.eps=1e-3", "optim.clip_grad=0.1"]
    job.run(*settings, "train.max_steps=5").succeeded()
    moved = Job(tmp_path, job.model, "moved")
    for steps, overrides in enumerate([layout(2, expert=2), layout(2, expert_tensor=2), layout(2)], 3):
        moved.run(*settings, f"train.max_steps={steps}", *overrides, ranks=2).succeeded()
    torch.testing.assert_close(moved.trained().state_dict(), job.trained().state_dict(), rtol=0, atol=1e-5)
    assert [x["expert_load"] for x in moved.metrics()] == pytest.approx([x["expert_load"] for x in job.metrics()])
