"""Unpaired feedback and SFT's average over tokens, against TRL's real trainers."""

import json

import pytest
from datasets import Dataset
from trl import KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from nemo_mwpo.commands import report
from nemo_mwpo.data.batches.order import training_batches
from tests.engine.conftest import BETA, GRADIENT_RUN, LIKE_SGD, Job
from tests.support import plain, tiny

RATE = LIKE_SGD["lr"] / LIKE_SGD["eps"]
# The first row is longer than any mismatched one, so neither trainer cuts any.
ROWS = [
    {"prompt": row["prompt"], "completion": row["chosen_response"], "label": number % 3 > 0}
    for number, row in enumerate([{"prompt": "The" + " cat" * 30, "chosen_response": " red" * 70}, *tiny.rows(7)])
]
ONE_STEP = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), len(ROWS)),
    **{"max_steps": 1, "optim": "adamw_torch", "lr_scheduler_type": "constant", "max_grad_norm": 0},
    **{"learning_rate": LIKE_SGD["lr"], "adam_epsilon": LIKE_SGD["eps"], "adam_beta1": 0.0, "adam_beta2": 0.0},
    **{"bf16": False, "use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True},
    "logging_steps": 1,
}


@pytest.fixture(autouse=True)
def in_our_order(monkeypatch):
    monkeypatch.setenv("CI", "1")  # no telemetry
    (order,) = training_batches(len(ROWS), len(ROWS), 1, 0)
    monkeypatch.setattr(Dataset, "shuffle", lambda self, seed: self.select(order))


def assert_same_step(job, trainer):
    trainer.train()
    assert job.metrics()[0]["loss"] == pytest.approx(trainer.state.log_history[0]["loss"], rel=1e-4)
    plain.assert_same_gradients(plain.load(job.model), job.trained(), trainer.model, RATE)
    return trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("settings", "trl", "ranks"),
    [
        (
            ["method=kto", "method.desirable_weight=0.7", "method.undesirable_weight=1.6", "parallel.pipeline=2"],
            {"desirable_weight": 0.7, "undesirable_weight": 1.6},
            4,
        ),
        (["method=apo_zero"], {"loss_type": "apo_zero_unpaired"}, 1),
    ],
    ids=["kto", "apo_zero"],
)
def test_a_step_is_trls(tmp_path, settings, trl, ranks):
    # With the flatter model as the policy, its estimate of the divergence is above 0.
    job = Job(tmp_path, tiny.save_model(tmp_path / "flat", initializer_range=0.05))
    reference = tiny.save_model(tmp_path / "reference", seed=1)
    job.run(
        *settings, *GRADIENT_RUN, f"reference.name={reference}", train=ROWS, validation=ROWS, ranks=ranks
    ).succeeded()
    trainer = KTOTrainer(
        plain.load(job.model),
        plain.load(reference),
        KTOConfig(str(tmp_path / "trl"), beta=BETA, **ONE_STEP | trl),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=tiny.tokenizer(),
    )
    theirs, ours = assert_same_step(job, trainer), job.metrics()[0]
    assert theirs["kl"] > 0.1 or "loss_type" in trl
    assert (ours["chosen_logp"], ours["rejected_logp"], ours["desirable_share"]) == pytest.approx(
        (theirs["logps/chosen"], theirs["logps/rejected"], 5 / 8), rel=1e-4
    )


def test_sft_that_averages_over_tokens_is_trls(job, tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["completion"]} for row in ROWS]
    settings = "method=sft", "method.average_over_tokens=true", *GRADIENT_RUN[:-1]
    job.run(*settings, train=rows, validation=rows, ranks=2).succeeded()
    config = SFTConfig(str(tmp_path / "trl"), **ONE_STEP)
    assert_same_step(
        job, SFTTrainer(plain.load(job.model), config, None, Dataset.from_list(rows), None, tiny.tokenizer())
    )
    line = job.metrics("validation")[-1]
    assert line["loss"] == pytest.approx(-line["chosen_logp"] / line["chosen_tokens"], rel=1e-5)


@pytest.mark.parametrize("held_out", ["both kinds", "undesirable alone", "none"])
def test_a_fall_of_undesirable_responses_is_no_collapse(job, held_out, capsys):
    rows = [{"prompt": f"The {word}", "completion": " red", "label": "up"} for word in tiny.WORDS[:3]]
    rows += [{"prompt": f"The {word}", "completion": " blue", "label": "down"} for word in tiny.WORDS]
    settings = ["method=kto", "train.epochs=6", "train.global_batch_size=4", "train.sample_tokens=1"]
    settings += ["data.validation=null"] * (held_out == "none")
    outcome = job.run(*settings, train=rows, validation=rows[3 * (held_out != "both kinds") :]).succeeded()
    assert "3 are desirable" in outcome.output and "The aligned model is in" in outcome.output
    falls = [line["rejected_logp"] for line in job.metrics() if line["rejected_logp"]]
    assert falls[-1] < falls[0] - 4 and any(line["chosen_logp"] is None for line in job.metrics())
    report.main([str(job.output), "--json", "-o", str(job.folder / "report.html")])
    rankings = json.loads(capsys.readouterr().out)["rankings"]
    assert [ranking["rows"][0]["metrics"]["reward_accuracy"]["value"] for ranking in rankings] == [1] * (
        held_out != "none"
    )
    report.main([str(job.output), "-o", str(job.folder / "report.html")])
