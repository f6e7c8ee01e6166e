"""What a job says of its speed, and of the disk that it needs."""

import os
import shutil
import time
from functools import partial

import pytest

from tests.engine.conftest import TRAIN, Job
from tests.support import jobs, plain, tiny


def with_a_slow_second_rank(*arguments):
    from nemo_mwpo.engine.megatron_setup import set_up_megatron

    set_up_megatron()
    from nemo_mwpo.engine.native.gpt import PackGPT

    forward = PackGPT.forward
    if os.environ["RANK"] == "1":
        PackGPT.forward = lambda chunk, pack: time.sleep(0.2 * chunk.training) or forward(chunk, pack)
    jobs.command_line(*arguments)


def test_tokens_mfu_and_the_slowest_rank(job):
    rows = [TRAIN[0] | {"prompt": "The cat", "chosen_response": " sat on the mat", "rejected_response": " ran"}]
    job.run("device_rates.tflops=0.001", ranks=3, function=with_a_slow_second_rank, train=rows).succeeded()
    (line,) = job.metrics()
    assert line["slowest_rank"] == 1 and 1 < line["slowest_rank_ratio"] <= 3

    seconds = 1 / line["pairs_per_second"]
    prompt = len(tiny.tokenizer().encode("The cat"))
    responses = [int(line[f"{side}_tokens"]) for side in ("chosen", "rejected")]
    assert line["tokens_per_second"] * seconds == pytest.approx(2 * prompt + sum(responses))

    model = plain.load(job.model)
    matrices = sum(x.numel() for x in model.model.layers.parameters() if x.dim() == 2)
    # A response's last token is no input, and the prompt and its last logits are computed once.
    positions = [*range(prompt), *(x for length in responses for x in range(prompt, prompt + length - 1))]
    heads = model.config.num_hidden_layers * model.config.num_attention_heads * model.config.head_dim
    attention = 2 * heads * sum(position + 1 for position in positions)
    flops = 6 * (matrices * len(positions) + model.lm_head.weight.numel() * (sum(responses) - 1) + attention)
    assert line["mfu"] * seconds * 3e9 == pytest.approx(flops)


def with_free_bytes(free, *arguments):
    usage = shutil.disk_usage(".")._replace(free=free)
    shutil.disk_usage = lambda path: usage
    jobs.command_line(*arguments)


def test_the_disk_is_checked_before_the_first_step(job: Job):
    weights = 4 * sum(parameter.numel() for parameter in plain.load(job.model).parameters())
    one_checkpoint_and_the_model = partial(with_free_bytes, 3 * weights + weights)
    outcome = job.run("train.save_interval=1", function=one_checkpoint_and_the_model)
    outcome.refused("of disk", "has room for", "train.keep_checkpoints")
    assert not (job.output / "metrics.jsonl").exists()
    outcome = job.run("train.validation_interval=1", function=one_checkpoint_and_the_model).succeeded()
    assert "may need up to" in outcome.output
    # Its own checkpoints count, but the next one is written beside them.
    job.run("train.epochs=2", function=partial(with_free_bytes, weights)).refused("of disk")
    job.run("train.epochs=2", function=one_checkpoint_and_the_model).succeeded()
    job.run("train.epochs=3", "train.check_disk=false", function=partial(with_free_bytes, 0)).succeeded()
