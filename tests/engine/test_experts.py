"""Mixtures of experts: their layouts, their load and their checkpoints."""

import pytest
import torch
from safetensors.torch import save_file

from nemo_mwpo.data.batches.order import training_batches
from tests.engine.conftest import GRADIENT_RUN, TRAIN, Job
from tests.engine.test_families import shapes
from tests.support import accelerated, families, jobs, plain


def job_of(tmp_path, family, **settings):
    return Job(tmp_path, families.save(tmp_path / "model", family, **settings))


@pytest.mark.wide
def test_a_stage_without_experts_and_queries_without_a_narrow_layer(tmp_path):
    settings = {"num_hidden_layers": 4, "first_k_dense_replace": 3, "q_lora_rank": None, "rope_interleave": False}
    job = job_of(tmp_path, "deepseek_v3", attention_bias=True, **settings)
    layout = ["parallel.tensor=2", "parallel.pipeline=2", "parallel.virtual_pipeline=2", "parallel.expert=2"]
    job.run("method=mwpo", *GRADIENT_RUN, *layout, ranks=8).succeeded()
    job.assert_matches_plain("mwpo")


def with_grouped_products(*arguments):
    """In a single bucket, so that a layer's experts stand at even distances."""
    from nemo_mwpo.backends.kernels import grouped_matmul as grouped

    def as_one(matrices, view=grouped._stacked_view):
        print("in place" if (found := view(matrices)) is not None else "copied", flush=True)
        return found

    grouped._stacked_view = as_one
    accelerated.force_paths(bucket_size=None)
    jobs.command_line(*arguments)


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_moe", 1), ("gpt_oss", 4)])
def test_grouped_products(tmp_path, family, ranks):
    job, layout = job_of(tmp_path, family), ["parallel.tensor=2", "parallel.expert=2"] * (ranks > 1)
    output = (
        job.run("method=mwpo", *GRADIENT_RUN, *layout, ranks=ranks, function=with_grouped_products).succeeded().output
    )
    job.assert_matches_plain("mwpo")
    assert "in place" in output and "copied" not in output


def test_each_layer_waits_for_its_new_weights(tmp_path):
    """With small buckets they arrive in many parts, as in a large model, each while an earlier layer computes."""
    job = job_of(tmp_path, "qwen2_moe", tie_word_embeddings=False)
    job.run(*GRADIENT_RUN, "parallel.expert=2", ranks=4, function=accelerated.command_line).succeeded()
    job.assert_matches_plain("dpo")


def test_a_checkpoint_resumes_at_another_expert_size(tmp_path):
    job = job_of(tmp_path, "gpt_oss")
    settings = ["method=tr_dpo", "method.sync_steps=2", "train.epochs=2", "optim.eps=1e-3", "optim.clip_grad=0.1"]
    job.run(*settings).succeeded()
    moved = Job(tmp_path, job.model, "moved")
    moved.run(*settings, "train.max_steps=3", "parallel.expert=4", ranks=4).succeeded()
    moved.run(*settings, "parallel.expert=2", "parallel.tensor=2", ranks=4).succeeded()
    torch.testing.assert_close(moved.trained().state_dict(), job.trained().state_dict(), rtol=0, atol=1e-5)


def test_the_load_is_that_of_the_routers_in_transformers(tmp_path):
    job = job_of(tmp_path, "qwen3_moe")
    job.run("parallel.expert=2", "parallel.pipeline=2", "train.recompute=true", ranks=4).succeeded()
    model, counts = plain.load(job.model), 0
    for number in training_batches(len(TRAIN), 8, 1, 0)[0]:
        prompt, *replies = plain.tokens_of(TRAIN[number])
        # A pair's prompt is computed once.
        for reply, start in zip(replies, (0, len(prompt) - 1), strict=True):
            logits = torch.stack(model(torch.tensor([prompt + reply]), output_router_logits=True).router_logits)
            counts += torch.nn.functional.one_hot(logits[:, start:-1].topk(2).indices, 8).sum((1, 2))
    assert job.metrics()[0]["expert_load"] == pytest.approx((counts.amax(1) / counts.float().mean(1)).max().item())


def test_experts_that_are_stored_in_one_tensor_stay_so(tmp_path):
    job = job_of(tmp_path, "mixtral", tie_word_embeddings=False)
    save_file(plain.load(job.model).state_dict(), job.model / "model.safetensors", {"format": "pt"})
    assert "model.layers.0.mlp.experts.gate_up_proj" in shapes(job.model)
    job.run(*GRADIENT_RUN, "parallel.tensor=2", ranks=2).succeeded()
    job.assert_matches_plain("dpo")
    assert shapes(job.output / "model") == shapes(job.model)


def test_a_dense_reference_beside_spread_experts(tmp_path, llama):
    job = job_of(tmp_path, "qwen2_moe")
    job.run(*GRADIENT_RUN, f"reference.name={llama}", "parallel.expert=2", ranks=2).succeeded()
    job.assert_matches_plain("dpo", reference=llama)


def test_a_layout_that_does_not_fit_is_refused_with_one_that_does(tmp_path, llama):
    job = job_of(tmp_path, "mixtral")
    (job.model / "model.safetensors").unlink()
    job.run("parallel.expert=3", ranks=3).refused("does not divide the 4 experts", "Choose from 1, 2, 4")
    split = ["parallel.tensor=2", "parallel.expert_tensor=2"]
    job.run("parallel.expert=2", *split, ranks=2).refused("multiple of 4 ranks", "a divisor of 1")
    odd = job_of(tmp_path / "odd", "qwen3_moe", moe_intermediate_size=9)
    odd.run(*split, ranks=2).refused("parallel.expert_tensor=2 does not divide the 9 units in each expert")
    Job(tmp_path, llama).run("parallel.expert=2", ranks=2).refused("no experts", "parallel.expert=1")
