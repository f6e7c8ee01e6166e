"""Recurrent layers share tokens through a deep prefix tree, and still compute what transformers does."""

import random

import numpy as np
import pytest

from nemo_mwpo.data.batches.packing import build_pack
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import Example
from tests.engine.conftest import GRADIENT_RUN, TRAIN, Job
from tests.support import families, plain, tiny

WITHOUT_EXPERTS = {"hybrid_override_pattern": "M*M-", "num_hidden_layers": 4, "use_conv_bias": False}


def forking_rows():
    """A system prompt that ends within a second chunk, then questions and replies that fork every token or two."""
    generator = random.Random(0)
    system = "The" + "".join(f" {word}" for word in generator.choices(tiny.WORDS, k=70))
    questions = [" cat", " cat red", " blue cat red blue cat", " blue cat red", ""]
    replies = [(" red", " blue"), (" cat red cat blue red", " cat red blue")]
    texts = [(system + question, *pair) for question in questions for pair in replies]
    columns = "prompt", "chosen_response", "rejected_response"
    return [row | dict(zip(columns, text, strict=True)) for row, text in zip(TRAIN, texts, strict=False)]


def test_the_rows_make_a_deep_tree_with_short_edges():
    examples = [Example(*map(np.array, plain.tokens_of(row))) for row in forking_rows()]
    levels = build_pack(Tree(examples)).edges().levels
    assert len(levels) >= 3 and levels[0].lengths[0] > 64 and 1 in levels[1].lengths


@pytest.mark.parametrize(("family", "settings"), [("qwen3_5_text", {}), ("nemotron_h", WITHOUT_EXPERTS)])
def test_a_deep_tree_and_a_resume_at_another_layout(tmp_path, family, settings):
    job, rows = Job(tmp_path, families.save(tmp_path / "model", family, **settings)), forking_rows()
    run = ["method=hypo", *GRADIENT_RUN, "train.micro_batch_tokens=200"]
    job.run(*run, "train.max_time=0", "parallel.context=2", "train.recompute=true", train=rows, ranks=2).succeeded()
    job.run(*run, "parallel.tensor=2", "train.micro_batch_tokens=16", train=rows, ranks=2).succeeded()
    job.assert_matches_plain("hypo", train=rows)


def test_sharding_takes_a_new_run_through_transformers(tmp_path):
    job = Job(tmp_path, families.save(tmp_path / "model", "qwen3_5_text"))
    output = job.run("parallel.shard_weights=true", "devices=2", command="plan").succeeded().output
    assert "in the transformers implementation (its weights are to be sharded)" in output


def test_tensor_and_context_parallelism_must_divide_the_groups(tmp_path):
    job = Job(tmp_path, families.save(tmp_path / "model", "qwen3_5_text"))
    job.run("parallel.context=3", ranks=3).refused("parallel.context=3 does not divide the 4 groups", "1, 2, 4")
