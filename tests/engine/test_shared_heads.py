"""Tensor parallelism over more ranks than there are key-value heads."""

import pytest
import torch

from nemo_mwpo import UserError
from nemo_mwpo.config.settings import ParallelSizes
from nemo_mwpo.engine.layout.checks import check_split
from nemo_mwpo.models.native.model import NativeModel
from tests.engine.conftest import GRADIENT_RUN, Job
from tests.engine.test_folding import ACCELERATED, PLAIN, layout
from tests.support import families

CASES = {
    "a norm of each head, and biases": ("qwen3", {}, 4, layout(tensor=4), ACCELERATED),
    "a norm of all heads": ("olmo2", {}, 4, layout(tensor=4, sequence=True), PLAIN),
    "sinks": ("gpt_oss", {"num_key_value_heads": 1}, 4, layout(tensor=4, expert=4), PLAIN),
    "context": ("gemma3_text", {"num_key_value_heads": 1}, 4, layout(tensor=2, sequence=True, context=2), ACCELERATED),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.wide(but=["a norm of all heads", "sinks"])
def test_loss_gradients_and_replies_are_the_plain_ones(tmp_path, case):
    family, settings, ranks, overrides, function = CASES[case]
    job = Job(tmp_path, families.save(tmp_path / "model", family, num_hidden_layers=2, **settings))
    job.run("method=hypo", *GRADIENT_RUN, *overrides, ranks=ranks, function=function).succeeded()
    job.assert_matches_plain("hypo")


@pytest.mark.wide
def test_a_run_resumes_with_its_heads_shared_or_not(job):
    settings = ["method=tr_dpo", "method.sync_steps=2", "train.epochs=3", "optim.eps=1e-3"]
    job.run(*settings, "train.max_steps=5").succeeded()
    moved = Job(job.folder, job.model, "moved")
    for steps, ranks in enumerate([2, 4, 1], 3):
        moved.run(*settings, f"train.max_steps={steps}", *layout(tensor=ranks), ranks=ranks).succeeded()
    torch.testing.assert_close(moved.trained().state_dict(), job.trained().state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [(6, "neither divides the 4 key-value heads"), (16, "the 24 attention heads"), (12, "the 32 channels in the keys")],
)
def test_a_size_that_cannot_be_had_is_refused_with_those_that_can(tmp_path, tensor, reason):
    sizes = {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 8}
    limits = NativeModel(str(families.save(tmp_path, "qwen3", **sizes))).split_limits
    with pytest.raises(UserError, match=f"{reason} .* Choose from 1, 2, 4, 8.$"):
        check_split({"the model": limits}, ParallelSizes(tensor=tensor))
