"""Checkpoints, stored reference scores, and the exported model."""

import itertools
import json
import math
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from nemo_mwpo.engine.checkpoint.reshard import resharded
from nemo_mwpo.models import export as model_export
from nemo_mwpo.models.weight import Kind, Weight
from tests.engine.conftest import TRAIN, Job
from tests.support import families, jobs, tiny

SIX_STEPS = ["method=mwpo", "train.epochs=2", "train.global_batch_size=3", "optim.schedule=cosine", "optim.eps=1e-3"]
OUT_OF_TIME = "train.max_time=0"


def test_a_run_resumes_at_any_layout(tmp_path):
    model = tiny.save_model(tmp_path / "qwen", "qwen2", num_hidden_layers=4, vocab_size=321)
    whole, job = Job(tmp_path, model, "whole"), Job(tmp_path, model)
    whole.run(*SIX_STEPS).succeeded()
    layouts = [
        (4, ["parallel.tensor=2"]),
        (3, []),
        (4, ["parallel.pipeline=2", "parallel.virtual_pipeline=2"]),
        (4, ["parallel.tensor=2", "parallel.context=2"]),
    ]
    for step, (ranks, overrides) in enumerate(layouts, 1):
        outcome = job.run(*SIX_STEPS, OUT_OF_TIME, *overrides, ranks=ranks).succeeded()
        assert f"Stopped in time, after step {step} of 6" in outcome.output
        assert not (job.output / "model").exists()
    shutil.rmtree(tmp_path / "cache")
    job.run(*SIX_STEPS, "parallel.tensor=2", "parallel.pipeline=2", ranks=4).succeeded()
    job.assert_same_run(whole)
    assert sorted(path.name for path in (job.output / "checkpoints").iterdir()) == ["step-000004", "step-000006"]


def test_bf16_resumes_to_the_bit(job):
    whole = Job(job.folder, job.model, "whole")
    whole.run(*SIX_STEPS, "train.precision=bf16", ranks=2).succeeded()
    job.run(*SIX_STEPS, "train.precision=bf16", OUT_OF_TIME, ranks=2).succeeded()
    job.run(*SIX_STEPS, "train.precision=bf16", ranks=2).succeeded()
    assert (job.output / "model/model.safetensors").read_bytes() == (
        whole.output / "model/model.safetensors"
    ).read_bytes()


def test_only_the_same_run_resumes(job, tmp_path):
    job.run("method=hypo").succeeded()
    records = {name: (job.output / name).read_text() for name in ("metrics.jsonl", "config.yaml")}
    other = tiny.save_model(tmp_path / "other", seed=1)
    job.run("method=mwpo").refused('its method is "hypo"', "output_dir")
    job.run("method=hypo", "method.margin=1").refused("its margin is 0.0")
    job.run("method=hypo", train=TRAIN[::-1]).refused("its data set is")
    job.run("method=hypo", f"model.name={other}").refused("its model is")
    job.run("method=hypo", f"reference.name={other}").refused("its reference is")
    job.run("method=hypo", "optim.lr=0.5").refused("its optim.lr is 0.01")
    moved = shutil.copytree(job.model, tmp_path / "moved")
    assert "already finished" in job.run("method=hypo", f"model.name={moved}").succeeded().output
    assert records == {name: (job.output / name).read_text() for name in records}


def test_a_finished_run_can_go_on_and_replaces_its_model(job):
    whole = Job(job.folder, job.model, "whole")
    whole.run("train.epochs=2", "train.validation_interval=2").succeeded()
    job.run().succeeded()
    job.run("train.epochs=2").succeeded()
    job.assert_same_run(whole)


def test_results_that_are_not_this_runs_are_never_replaced(job):
    shutil.copytree(job.model, job.output / "model")
    job.run().refused("was not written by a run")


def test_stored_scores_serve_other_methods_and_orders_but_no_other_weights(job, tmp_path):
    def scored(*overrides, **data):
        job.name = f"run-{len(list(tmp_path.glob('run-*')))}"
        return "Scoring the reference" in job.run(*overrides, **data).succeeded().output

    assert scored("method=hypo")
    cold = Job(job.folder, job.model, job.name)
    assert not scored("method=hypo")
    job.assert_same_run(cold)
    assert not scored("method=mwpo", "train.global_batch_size=9", train=TRAIN[::-1])
    assert job.metrics()[0]["reward_margin"] == pytest.approx(0, abs=1e-6)
    assert job.metrics()[0]["reward_accuracy"] == 0
    assert scored("train.precision=bf16")
    assert scored(train=[TRAIN[0] | {"prompt": "The dog"}, *TRAIN[1:]])

    job.model = shutil.copytree(job.model, tmp_path / "changed")
    assert not scored()
    with (job.model / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert scored()


def test_only_the_pairs_that_the_run_visits_are_scored_and_an_interrupted_pass_goes_on(job):
    overrides = ["train.global_batch_size=2", "train.max_steps=3"]
    assert "with the scores so far stored" in job.run(*overrides, OUT_OF_TIME).succeeded().output
    assert "7/7 pairs" in job.run(*overrides).succeeded().output  # 6 to train on and 3 held out, less the first 2


def test_the_export_keeps_tokenizer_template_and_generation_settings(job, tmp_path):
    job.model = shutil.copytree(job.model, tmp_path / "source")
    (job.model / "generation_config.json").write_text(json.dumps({"max_new_tokens": 5, "pad_token_id": 1}))
    template = "{{ bos_token }}" + tiny.CHATML
    job.run(f"data.chat_template={template}", "data.wrap_in_chat=true").succeeded()
    tokenizer = AutoTokenizer.from_pretrained(job.output / "model")
    assert tokenizer.chat_template == template
    prompt = tokenizer("The cat", return_tensors="pt")
    assert job.trained().generate(**prompt, min_new_tokens=5).shape[1] == prompt.input_ids.shape[1] + 5


def in_small_shares(*arguments):

    model_export.MIN_BYTES_PER_WRITER = 1000
    jobs.command_line(*arguments)


@pytest.mark.parametrize(("family", "more"), [("gpt_oss", []), ("llama", ["lora.rank=2"])])
def test_the_ranks_share_the_export(tmp_path, family, more):
    job = Job(tmp_path, families.save(tmp_path / "source", family))
    job.run(*more, "train.max_steps=1", ranks=2, function=in_small_shares).succeeded()
    shared = (job.output / "model").rename(tmp_path / "shared")
    job.run(*more, "train.max_steps=1").succeeded()
    shards = {path.name: load_file(path) for path in shared.glob("*.safetensors")}
    index = json.loads((shared / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(shards) == 2 and sum(map(len, shards.values())) == len(index)
    found = {name: shards[file][name] for name, file in index.items()}
    torch.testing.assert_close(found, load_file(job.output / "model/model.safetensors"), rtol=0, atol=0)
    assert (shared / "config.json").read_text() == (job.output / "model/config.json").read_text()


@pytest.mark.parametrize(
    "weight",
    [
        Weight("table", None, Kind.VOCABULARY, {"table": (49, 3)}),
        Weight("qkv", None, Kind.QKV, {"q": (48, 3), "k": (24, 3), "v": (24, 3)}, groups=12),
        Weight("shared", None, Kind.QKV, {"q": (48, 3), "k": (12, 3), "v": (12, 3)}, groups=1),
        Weight("biases", None, Kind.COLUMN_PARALLEL, {"gate": (24,), "up": (24,)}),
        Weight("down", None, Kind.ROW_PARALLEL, {"down": (5, 24)}),
    ],
    ids=lambda weight: weight.key,
)
def test_another_tensor_size_reads_only_what_a_rank_needs(weight):
    parts, sizes = {name: torch.rand(shape) for name, shape in weight.parts.items()}, []

    def read(shards, shard, span):
        sizes.append(span.stop - span.start)
        return weight.shard(parts, shard, shards).flatten()[span]

    for shards, ranks in itertools.permutations((1, 2, 3, 4), 2):
        for rank in range(ranks):
            mine = weight.shard(parts, rank, ranks).flatten()
            for span in (slice(0, len(mine)), slice(4, 11), slice(len(mine) - 1, len(mine))):
                sizes.clear()
                assert torch.equal(resharded(weight, partial(read, shards), shards, rank, ranks, span), mine[span])
                if weight.split_dimension == 0:  # but for the rest of its first and last rows
                    assert sum(sizes) <= span.stop - span.start + 4
                else:  # the rows of the old shards that it overlaps
                    assert len(sizes) <= math.ceil(shards / ranks) + 1 and max(sizes) <= 5 * 24 // shards


def watch_reads(*arguments):
    """The command, refusing any read of a whole matrix from the model's files."""
    from nemo_mwpo.models.hub.lazy_tensors import Unmapped

    def watched(self, index):
        tensor = read(self, index)
        assert tensor.dim() == 1 or 2 * tensor.numel() == torch.Size(self.get_shape()).numel()
        return tensor

    read, Unmapped.__getitem__ = Unmapped.__getitem__, watched
    jobs.command_line(*arguments)


def test_each_rank_reads_only_its_shard(job):
    job.run("parallel.tensor=2", ranks=2, function=watch_reads).succeeded()
