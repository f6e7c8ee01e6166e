"""Replicas reduce their gradient buckets in one order, whichever path each has taken through the model."""

import os

import pytest

from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import accelerated, families, jobs


def experts_job(tmp_path):
    """With one expert for each token, so that an idle rank's single token leaves the others without any."""
    settings = {"num_hidden_layers": 2, "moe_intermediate_size": 16, "num_experts_per_tok": 1, "norm_topk_prob": False}
    return Job(tmp_path, families.save(tmp_path / "model", "qwen3_moe", **settings))


def without_the_loop(*arguments):
    accelerated.force_paths()
    from nemo_mwpo.engine.native.moe import MoELayer

    del MoELayer._run_one_expert
    jobs.command_line(*arguments)


def test_a_rank_whose_experts_get_no_token_keeps_to_the_grouped_matmul(tmp_path):
    job = experts_job(tmp_path)
    job.run(*GRADIENT_RUN, "parallel.expert=2", ranks=4, function=without_the_loop).succeeded()
    job.assert_matches_plain("dpo")


def with_one_failed_check(*arguments):
    from nemo_mwpo.backends.kernels.grouped_matmul import GroupedMatmul

    GroupedMatmul.apply = None
    accelerated.with_one_rank_falling_back(*arguments)


def test_all_ranks_take_the_loop_if_the_grouped_matmul_fails_its_check_on_one(tmp_path):
    job = experts_job(tmp_path)
    job.run(*GRADIENT_RUN, ranks=2, function=with_one_failed_check).succeeded()
    job.assert_matches_plain("dpo")


def disagreeing(*arguments):
    """The first rank takes the loop and the other the grouped matmul, so their buckets become ready in two orders."""
    accelerated.force_paths()
    from nemo_mwpo.engine.native.moe import MoELayer

    if os.environ["RANK"] == "0":
        MoELayer.use_kernel = lambda self, kernel: None
    jobs.command_line(*arguments)


def test_buckets_are_reduced_in_one_order_though_they_become_ready_in_two(tmp_path):
    job = experts_job(tmp_path)
    job.run(*GRADIENT_RUN, ranks=2, function=disagreeing).succeeded()
    job.assert_matches_plain("dpo")


def disagreeing_in_megatrons_order(*arguments):
    from nemo_mwpo.engine.optimizer import distributed as optimizer

    optimizer.reduce_buckets_in_order = lambda model: None
    disagreeing(*arguments)


def test_megatron_alone_would_mix_the_buckets_up_and_the_recorder_sees_it(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)collectives differ.*reduce_scatter.* of gradients 0"):
        experts_job(tmp_path).run(ranks=2, function=disagreeing_in_megatrons_order)


@pytest.mark.parametrize(
    "overrides",
    [
        ["lora.rank=3", "parallel.expert=2"],
        ["lora.rank=3", "parallel.tensor=2", "parallel.expert_tensor=2"],
        ["model.implementation=transformers"],
    ],
    ids=["adapters", "adapters of split experts", "transformers"],
)
def test_idle_ranks_and_experts_change_nothing(tmp_path, overrides):
    job, common = experts_job(tmp_path), [*GRADIENT_RUN, "train.epochs=2"]  # In the first step, A has no gradient.
    job.run(*common, overrides[0]).succeeded()
    split = Job(tmp_path, job.model, "split")
    split.run(*common, *overrides, ranks=4, function=without_the_loop).succeeded()
    split.assert_same_run(job)
