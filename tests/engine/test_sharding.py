"""A transformers model whose weights FSDP2 shards, through the real commands."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.conftest import GRADIENT_RUN, TRAIN, Job
from tests.engine.test_transformers import ONE_STEP, TRANSFORMERS, compare_own_code, trusting
from tests.support import any_model, jobs, own_code, plain, tiny

SHARDED = "parallel.shard_weights=true"


@pytest.mark.parametrize(
    ("kind", "ranks", "method", "others"),
    [
        ("gpt2", 3, "mwpo", ["train.recompute=true"]),  # packed, tied, and with rows that three ranks do not divide
        ("bloom", 2, "kto", []),  # padded, so that the ranks need different numbers of passes
        ("olmoe", 4, "hypo", ["parallel.shard_group=2", "train.micro_batch_tokens=40"]),
    ],
)
def test_losses_gradients_replies_and_exports_are_the_plain_ones(tmp_path, kind, ranks, method, others):
    """The last step has one pair, and so fewer than there are ranks."""
    job = Job(tmp_path, any_model.save(tmp_path / kind, kind))
    job.run(f"method={method}", *GRADIENT_RUN, SHARDED, *others, ranks=ranks, function=_one_layer_whole).succeeded()
    job.assert_matches_plain(method)


def _one_layer_whole(*arguments):
    """Fails unless each layer is the only one that is all-gathered when it is called."""
    from nemo_mwpo.engine.hf.layers import layers_of
    from nemo_mwpo.engine.parallel.fsdp import ShardedModel

    calls = []

    def start(self, real=ShardedModel.start):
        layers = list(layers_of(self._root.model).values())

        def check(called, inputs):
            assert [x for x in layers if not all(hasattr(y, "to_local") for y in x.parameters())] == [called]
            calls.append(called)

        for layer in layers:
            layer.register_forward_pre_hook(check)
        real(self)

    ShardedModel.start = start
    jobs.command_line(*arguments)
    assert calls


def test_an_expert_that_gets_no_token_on_some_ranks_or_on_any(tmp_path):
    job = Job(tmp_path, own_code.save(tmp_path / "own", tmp_path / "ran", [" cat", "user", "assistant"]))
    rows = [TRAIN[0] | {"prompt": "user"}, *TRAIN[1:]]
    job.run(*GRADIENT_RUN, SHARDED, "model.trust_remote_code=true", train=rows, ranks=3, function=trusting).succeeded()
    jobs.fork(tmp_path, job, rows, function=compare_own_code).succeeded()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma4_text", {"num_kv_shared_layers": 2}),  # Layers pass their keys and values on in a dict.
        ("zamba2", {}),  # Several layers have one block in common.
        ("llava", {}),  # The vision tower's layers are never called.
    ],
)
@pytest.mark.wide
def test_layers_that_do_not_keep_to_themselves(tmp_path, kind, settings):
    job = Job(tmp_path, any_model.save(tmp_path / kind, kind, **settings))
    job.run(*ONE_STEP, SHARDED, "train.recompute=true", train=TRAIN[2:5], ranks=2).succeeded()
    any_model.assert_same_step(job, kind, any_model.plain_step(job.model, kind, TRAIN[2:5]))


def test_a_run_resumes_sharded_or_not_at_any_size_with_a_moving_reference(tmp_path):
    job = Job(tmp_path, any_model.save(tmp_path / "gpt2", "gpt2"))
    run = ["method=tr_dpo", f"method.sync_steps={plain.SYNC_STEPS}", *GRADIENT_RUN, "optim.lr=10", "train.epochs=2"]
    for ranks, is_sharded in ((3, True), (2, False), (2, True)):
        job.run(*run, "train.max_time=0", f"parallel.shard_weights={is_sharded}", ranks=ranks).succeeded()
    job.run(*run).succeeded()
    job.assert_matches_plain("tr_dpo", epochs=2, lr=10)


def test_adam_with_decay_and_clipping_in_bf16_is_that_of_whole_weights(tmp_path):
    """deepseek_v2 keeps its routers in float32, so FSDP2 leaves those whole."""
    model = any_model.save(tmp_path / "model", "deepseek_v2")
    run = ["train.precision=bf16", "optim.weight_decay=0.5", "optim.clip_grad=0.01", "optim.eps=1", "train.max_steps=1"]
    whole, sharded = Job(tmp_path, model, "whole"), Job(tmp_path, model, "sharded")
    whole.run(*run, ranks=2).succeeded()
    sharded.run(*run, SHARDED, ranks=2).succeeded()
    assert sharded.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert sharded.metrics()[0]["grad_norm"] == pytest.approx(whole.metrics()[0]["grad_norm"], rel=0.01)
    found, expected = (load_file(job.output / "model/model.safetensors") for job in (sharded, whole))
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-6)


def test_a_separate_reference_and_evaluate(tmp_path, llama):
    reference = tiny.save_model(tmp_path / "reference", seed=1)
    job = Job(tmp_path, llama)
    settings = [TRANSFORMERS, SHARDED, f"reference.name={reference}", *GRADIENT_RUN]
    job.run(*settings, ranks=2).succeeded()
    job.assert_matches_plain("dpo", reference=reference)
    scored = Job(tmp_path, job.output / "model", "scored")
    scored.run(*settings, command="evaluate", ranks=3).succeeded()
    assert scored.metrics("validation")[-1]["loss"] == pytest.approx(job.metrics("validation")[-1]["loss"], abs=1e-5)
