"""Checkpoints, resuming, and the saved model."""

import shutil

import pytest
import torch

from nemo_mwpo.models.nemo.convert import convert
from nemo_mwpo.runs.speed import MEASURED
from tests.aligner import entry
from tests.aligner.conftest import TRAIN, Job
from tests.support import jobs, plain, tiny

SIX_STEPS = [
    "method=mwpo",
    "model.global_batch_size=4",
    "trainer.dpo.max_epochs=3",
    "trainer.dpo.val_check_interval=1",
    "model.optim.lr=1e-2",
    "model.optim.sched.warmup_steps=2",
    "model.optim.sched.constant_steps=0",
]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ["model.hidden_dropout=0.1", "model.attention_dropout=0.1"]),
        (2, ["trainer.precision=bf16", "model.pipeline_model_parallel_size=2"]),
        (2, ["model.optim.name=mcore_distributed_optim", "trainer.precision=bf16"]),
        (2, ["model.peft.peft_scheme=lora", "model.tensor_model_parallel_size=2"]),
    ],
    ids=["dropout", "bf16-pp", "distributed-optimizer", "lora-tp"],
)
@pytest.mark.wide(but=["dropout", "distributed-optimizer"])
def test_a_resumed_run_continues_as_the_uninterrupted_one(job, ranks, overrides):
    job.run(*SIX_STEPS, *overrides, ranks=ranks).succeeded()
    whole = job.metrics()
    assert abs(whole[-1]["reward_margin"]) > 1e-3

    job.name = "warmup_step=100/run"  # The host would take 100 for the step.
    arguments = job.arguments(*SIX_STEPS, *overrides)
    jobs.fork(job.folder, "aligner", *arguments, ranks=ranks, function=entry.out_of_time).succeeded()
    assert len(job.metrics()) == 1
    with (job.log_dir / "metrics.jsonl").open("a") as file:  # As if it had been killed later, without a checkpoint.
        file.write('{"step": 2, "split": "train"}\n{"step": 3, "sp')
    job.run(*SIX_STEPS, *overrides, ranks=ranks).succeeded()
    for resumed, expected in zip(job.metrics(), whole, strict=True):
        plain.assert_metrics(resumed, expected, skip=(*MEASURED, "split"))


def test_only_the_same_run_resumes(job, tmp_path):
    job.run("method=hypo").succeeded()
    metrics = job.metrics()
    job.run("method=mwpo").refused('its method is "hypo"', "explicit_log_dir")
    job.run("method=hypo", "method.beta=0.3").refused("its beta is 0.1")
    job.run("method=hypo", train=TRAIN[::-1]).refused("its data set is")
    same = shutil.copy(job.model, tmp_path / "moved.nemo")
    job.model = tmp_path / "other.nemo"
    convert(str(tiny.save_model(tmp_path / "other", seed=1)), job.model)
    job.run("method=hypo").refused("its model is")
    job.model = same
    assert "already finished" in job.run("method=hypo").succeeded().output
    assert job.metrics() == metrics


@pytest.mark.wide
def test_yesterdays_stock_checkpoint_is_not_resumed(job):
    stock = job.arguments("model.optim.name=adamw", "~model.optim.bucket_cap_mb", validation=TRAIN)
    jobs.fork(job.folder, *stock, function=entry.stock_script).succeeded()
    job.run("--script", entry.SCRIPT, "method=mwpo").refused("made without nemo_mwpo")


@pytest.mark.wide
def test_mwpo_ranks_checkpoints_by_the_unweighted_loss(job):
    job.run("method=mwpo").succeeded()
    (validation,) = job.metrics("validation")
    assert validation["loss"] < 0.5 < validation["unweighted_loss"]
    assert list(job.log_dir.glob(f"checkpoints/*val_loss={validation['unweighted_loss']:.3f}-step=2-*"))


@pytest.mark.wide
def test_the_saved_model_is_a_plain_gpt_that_carries_its_tokenizer(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    source = tiny.save_model(tmp_path / "source", rope_scaling=rope | {"original_max_position_embeddings": 32})
    job = Job(tmp_path, tmp_path / "model.nemo")
    convert(str(source), job.model)
    shutil.rmtree(source)
    job.run("method=mwpo", "model.optim.lr=1e-2").succeeded()

    jobs.fork(tmp_path, job.saved, function=entry.plain_gpt_logits).succeeded()
    tokens, logits = torch.load(job.saved.with_suffix(".logits"))
    assert tiny.tokenizer().decode(tokens[0]).startswith("The answer is Paris")
    torch.testing.assert_close(logits, job.trained()(tokens).logits, rtol=0, atol=1e-5)


def test_a_checkpoint_cannot_run_code(job, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    shutil.unpack_archive(job.model, tmp_path / "unpacked", "tar")
    torch.save({"extra": Payload()}, tmp_path / "unpacked/model_weights/common.pt")
    job.model = tmp_path / "unpacked"
    job.run().refused("could run code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.wide
def test_a_method_that_was_edited_between_two_jobs_is_noticed(job):
    source = "from nemo_mwpo import Method\nclass Mine(Method):\n    def preference_loss(self, scores): return {}\n"
    (job.folder / "mine.py").write_text(source.format("(1 - self.reward_margin(scores)).relu()"))
    assert "code has changed" not in job.run("method=mine.Mine").succeeded().output
    (job.folder / "mine.py").write_text(source.format("(1 - self.reward_margin(scores)).square()"))
    output = job.run("method=mine.Mine").succeeded().output
    assert "already finished" in output and "code has changed since" in output
