"""TRL's real trainer, held to the same answers as `train`."""

import os
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from nemo_mwpo import PairScores, UserError, make_method
from nemo_mwpo.stacks.trl import PreferenceTrainer
from tests.stacks import problem
from tests.support import jobs, plain, tiny

ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 2,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "optim": "sgd",
    "learning_rate": problem.LR,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


def data(rows):
    return Dataset.from_list(rows).rename_columns({"chosen_response": "chosen", "rejected_response": "rejected"})


def make(folder, output, kind=PreferenceTrainer, rows=problem.TRAIN, arguments=None, **others):
    args = DPOConfig(str(output), **ARGUMENTS | (arguments or {}))
    datasets = {"train_dataset": data(rows), "eval_dataset": data(problem.VALIDATION)}
    return kind(plain.load(folder), args=args, processing_class=tiny.tokenizer(), **datasets | others)


def run(trainer, invalid=problem.INVALID):
    """The weights, the steps' metrics and those of validation. The pair ``invalid`` has no rejected token."""
    trainer.train_dataset = Dataset.from_list(
        [row | {"rejected_ids": []} if number == invalid else row for number, row in enumerate(trainer.train_dataset)]
    )
    trainer.train()
    validation = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    return trainer.model.state_dict(), [x for x in trainer.state.log_history if "loss" in x], validation


def assert_run(folder, found, wanted):
    problem.assert_trained(folder, found[0], wanted[0])
    # For MWPO, eval_loss is the unweighted one.
    validation = wanted[2] | {"loss": wanted[2]["unweighted_loss"] or wanted[2]["loss"]}
    for logged, metrics in zip([*found[1], found[2]], [*wanted[1], validation], strict=True):
        plain.assert_metrics(dict.fromkeys(metrics) | logged, metrics, skip=["grad_norm"])


@pytest.mark.parametrize("method", [*problem.METHODS, "rpo_bwd_kl"])
def test_it_trains_as_train_does(llama, other, tmp_path, method):
    """The second step has micro-batches of one valid pair and of two, and validation ends in a short batch."""
    trainer = make(
        llama, tmp_path, ref_model=plain.load(other), method=method, method_settings=problem.settings(method)
    )
    assert_run(llama, run(trainer), problem.expected(llama, method, other))


def test_a_short_last_step_and_a_moving_reference(llama, tmp_path):
    arguments = {"ref_model_sync_steps": plain.SYNC_STEPS}
    trainer = make(llama, tmp_path, rows=problem.ROWS[:11], arguments=arguments, method="tr_dpo")
    assert_run(llama, run(trainer), problem.expected(llama, "tr_dpo", rows=11))


def test_precomputed_reference_scores(llama, tmp_path):
    trainer = make(llama, tmp_path, arguments={"precompute_ref_log_probs": True}, method="hypo_mwpo")
    assert trainer.ref_model is None
    assert_run(llama, run(trainer), problem.expected(llama, "hypo_mwpo"))


@pytest.mark.parametrize("case", ["whole", "lora", "experts"])
def test_its_dpo_is_trls_own(llama, tmp_path, case):
    """With LoRA the reference is the model without its adapter, and with experts TRL adds the routers' loss."""
    if case == "experts":
        llama = tiny.save_model(tmp_path / "model", "mixtral", num_local_experts=4, router_aux_loss_coef=0.1)
    runs = []
    for choice in ({"kind": DPOTrainer}, {"method": "dpo"}):
        lora = LoraConfig(target_modules=["q_proj", "down_proj"]) if case == "lora" else None
        trainer = make(llama, tmp_path, arguments={"beta": 0.3}, peft_config=lora, **choice)
        runs.append(run(trainer, invalid=None))
    theirs, ours = runs
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=1e-6)
    assert abs(theirs[1][1]["rewards/margins"]) > 0.01
    for mine, stock in zip([*ours[1], ours[2]], [*theirs[1], theirs[2]], strict=True):
        assert mine["loss"] == pytest.approx(stock["loss"], abs=1e-5)


@pytest.mark.parametrize("rejected", [-1e-5, -0.01, -0.7, -3.0, -200.0])
def test_orpo_is_trls_own(rejected):
    """The values are log-probabilities per token."""
    means = torch.tensor([[-1e-5, -1e-3, -0.5, -0.9, -20, -3000], [rejected] * 6], requires_grad=True)
    trainer = SimpleNamespace(beta=ORPOConfig.beta, accelerator=SimpleNamespace(device="cpu"))
    theirs = -means[0] - ORPOTrainer.odds_ratio_loss(trainer, *means)[0]
    tokens = torch.tensor([[4, 64]] * 6)
    ours = make_method("orpo").loss(PairScores.from_sides({"policy_{}": means.T * tokens, "{}_tokens": tokens}))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), means) for loss in (ours, theirs)))


def test_label_smoothing_comes_from_trls_config(llama, tmp_path):
    trainer = make(llama, tmp_path, arguments={"label_smoothing": 0.2}, method="hypo")
    assert trainer.method == make_method("hypo", label_smoothing=0.2)


def rank(folder, output):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    trainer = make(folder, output, arguments={"per_device_train_batch_size": 1, "ddp_backend": "gloo"}, method="mwpo")
    assert trainer.accelerator.num_processes == 2
    torch.save(run(trainer), output / f"{os.environ['RANK']}.pt")


@pytest.mark.wide
def test_two_processes(llama, tmp_path):
    """One has a micro-batch without a valid pair, and validation's last batch is filled up with repeats."""
    jobs.fork(tmp_path, llama, tmp_path, ranks=2, function=rank).succeeded()
    for number in range(2):
        assert_run(llama, torch.load(tmp_path / f"{number}.pt"), problem.expected(llama, "mwpo"))


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"method": "kto"}, "The method kto needs scores of responses under other"),
        ({"method": "sft"}, "The method sft needs training without a rejected response"),
        ({"method": "simpo", "arguments": {"label_smoothing": 0.1}}, "simpo has no label_smoothing"),
        ({"method": "dpo", "arguments": {"loss_type": ["hinge"]}}, "loss_type=.* is a setting of TRL's loss"),
        ({"method": "rpo_sq", "rows": [problem.ROWS[0] | {"chosen_reward": None}]}, "needs chosen_reward and"),
    ],
)
def test_mistakes(llama, tmp_path, choice, message):
    with pytest.raises(UserError, match=message):
        make(llama, tmp_path, **choice)
