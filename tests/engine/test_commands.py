"""Launching, evaluating, records, and mistakes."""

import json
import shutil

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_mwpo.scoring.metrics import METRICS
from tests.engine.conftest import BETA, GRADIENT_RUN, TRAIN, VALIDATION
from tests.support import jobs, plain, tiny


def test_devices_starts_the_ranks(job):
    outcome = jobs.spawn(job.folder, "-m", "nemo_mwpo", "train", *job.arguments("devices=2", *GRADIENT_RUN)).succeeded()
    job.assert_matches_plain("dpo")
    assert outcome.output.count("Held out") == 1
    assert outcome.output.endswith(f"The aligned model is in {job.output / 'model'}\n")


@pytest.mark.wide
def test_srun_with_one_task_per_device(job):
    arguments = job.arguments("parallel.pipeline=2", *GRADIENT_RUN)
    jobs.spawn(job.folder, "-m", "nemo_mwpo", "train", *arguments, environments=jobs.srun(2)).succeeded()
    job.assert_matches_plain("dpo")


def test_the_runs_records(job, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    job.run("method=mwpo", "method.alpha=0.5", "train.validation_interval=1", "wandb.project=2024_01").succeeded()
    lines = tiny.read_jsonl(job.output / "metrics.jsonl")
    assert [(line["step"], line["split"]) for line in lines] == [
        (s, x) for s in (1, 2) for x in ("train", "validation")
    ]
    assert all(tuple(line) == ("step", "split", *METRICS) for line in lines)
    config = OmegaConf.load(job.output / "config.yaml")
    assert (config.method.alpha, config.method.beta, config.wandb.project) == (0.5, 0.01, "2024_01")
    assert torch.__version__.startswith(config.versions.torch)
    events = EventAccumulator(str(job.output / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx([x["loss"] for x in job.metrics()])
    (record,) = job.output.glob("wandb/offline-run-*/*.wandb")
    assert b"validation/unweighted_loss" in record.read_bytes()


def test_evaluate_scores_each_pair(job, tmp_path):
    reference = tiny.save_model(tmp_path / "reference", "mistral", seed=1)
    rows = [VALIDATION[0], VALIDATION[0] | {"chosen_response": ""}, *VALIDATION[1:]]
    overrides = ["method=hypo", f"method.beta={BETA}", f"reference.name={reference}", "parallel.context=2"]
    job.run(*overrides, command="evaluate", validation=rows, ranks=4).succeeded()
    models = plain.load(job.model), plain.load(reference)
    plain.assert_metrics(job.metrics("validation")[0], plain.evaluate(*models, VALIDATION, "hypo", BETA)[1])
    pairs = tiny.read_jsonl(job.output / "pairs.jsonl")
    assert [pair["row"] for pair in pairs] == [1, 3, 4]
    prompt, rejected = (tiny.tokenizer().encode(rows[3][key]) for key in ("prompt", "rejected_response"))
    assert pairs[2]["reference_rejected"] == pytest.approx(plain.log_prob(models[1], prompt, rejected).item())
    assert (pairs[2]["rejected_tokens"], pairs[2]["chosen_reward"]) == (
        len(rejected),
        pytest.approx(rows[3]["chosen_reward"]),
    )


def test_evaluate_leaves_the_records_of_a_run_whose_checkpoints_are_gone(job):
    (job.output / "model").mkdir(parents=True)
    records = {"model/nemo_mwpo.json": "{}", "config.yaml": "command: train\n", "metrics.jsonl": '{"step": 1}\n'}
    for name, text in records.items():
        (job.output / name).write_text(text)
    job.run(command="evaluate").succeeded()
    assert {name: (job.output / name).read_text() for name in records} == records


def test_a_layout_that_cannot_be(job):
    job.run("parallel.tensor=2").refused("multiple of 2 ranks")
    job.run("parallel.tensor=3", ranks=3).refused("2 key-value heads", "Choose from 1, 2")
    job.run("parallel.pipeline=3", ranks=3).refused("only 2 layers")


def test_a_wrong_row_on_several_ranks_is_one_message(job):
    job.run(train=[*TRAIN, {"prompt": "a"}], ranks=2).refused("train.jsonl, row 10")


def test_a_reference_whose_tokenizer_gives_other_ids(job, tmp_path):
    reference = shutil.copytree(job.model, tmp_path / "reference")
    rules = json.loads((reference / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["Ġcat"], vocabulary["Ġdog"] = vocabulary["Ġdog"], vocabulary["Ġcat"]
    (reference / "tokenizer.json").write_text(json.dumps(rules))
    job.run(f"reference.name={reference}").refused("gives other ids")


def test_a_score_that_is_not_finite_on_one_rank_stops_all_and_names_the_row(job, tmp_path):
    healthy = tiny.save_model(tmp_path / "healthy", tie_word_embeddings=False)
    job.model = shutil.copytree(healthy, tmp_path / "broken")
    weights = load_file(healthy / "model.safetensors")
    weights["model.embed_tokens.weight"][tiny.tokenizer().encode("!")] = torch.nan
    save_file(weights, job.model / "model.safetensors")
    rows = [*TRAIN[:6], TRAIN[6] | {"prompt": "The!"}, TRAIN[7]]
    for reference in (job.model, healthy):
        job.run(f"reference.name={reference}", "parallel.pipeline=2", train=rows, ranks=4).refused(
            "row 7", "not finite"
        )
        assert job.metrics() == []
