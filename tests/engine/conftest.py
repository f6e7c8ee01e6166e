"""These tests run the real Megatron-Core, and fail where it is not installed."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from nemo_mwpo.data.batches.order import training_batches
from nemo_mwpo.engine.megatron_setup import MODULES
from nemo_mwpo.runs.speed import MEASURED
from tests.support import jobs, plain, tiny

jobs.preload(
    *(*MODULES, "transformers.models.auto.tokenization_auto", "torch.utils.tensorboard"),
    *("nemo_mwpo.commands.train", "nemo_mwpo.engine.loop", "tests.engine.conftest"),
)

TRAIN, VALIDATION = tiny.rows(9), tiny.rows(3, seed=1)
BETA = 0.05
# Without momentum and under a huge epsilon, Adam's step is all but proportional to the gradient, as SGD's is.
LIKE_SGD = {"lr": 100.0, "eps": 1000.0, "betas": [0.0, 0.0]}
GRADIENT_RUN = [
    *(f"optim.{key}={value}" for key, value in LIKE_SGD.items()),
    "optim.clip_grad=0",
    f"method.beta={BETA}",
]


@dataclass
class Job:
    """A tiny job's arguments, and what it leaves behind. Its second and last step has a single pair."""

    folder: Path
    model: Path
    name: str = "run"

    @property
    def output(self):
        return self.folder / self.name

    def arguments(self, *overrides, train=TRAIN, validation=VALIDATION):
        defaults = [
            f"model.name={self.model}",
            f"data.train={tiny.write_jsonl(self.folder / 'train.jsonl', train)}",
            f"data.validation={tiny.write_jsonl(self.folder / 'validation.jsonl', validation)}",
            f"output_dir={self.output}",
            f"cache_dir={self.folder / 'cache'}",
            "train.precision=fp32",
            "train.global_batch_size=8",
            "train.micro_batch_tokens=100",
            "train.sample_tokens=6",
            "optim.schedule=constant",
            "optim.warmup_ratio=0",
            "optim.lr=0.01",
        ]
        return list({argument.partition("=")[0]: argument for argument in [*defaults, *overrides]}.values())

    def run(self, *overrides, ranks=1, command="train", function=jobs.command_line, **data):
        return jobs.fork(self.folder, command, *self.arguments(*overrides, **data), ranks=ranks, function=function)

    def metrics(self, split="train"):
        return [line for line in tiny.read_jsonl(self.output / "metrics.jsonl") if line["split"] == split]

    def trained(self):
        return plain.load(self.output / "model")

    def assert_matches_plain(
        self,
        method,
        train=TRAIN,
        validation=VALIDATION,
        reference=None,
        epochs=1,
        beta=BETA,
        lr=LIKE_SGD["lr"],
        final_tolerance=plain.TOLERANCE,
    ):
        """For a job that ran with GRADIENT_RUN. ``final_tolerance`` is for the validation after the last update."""
        batches = [[train[number] for number in batch] for batch in training_batches(len(train), 8, epochs, 0)]

        def adam(model):
            return torch.optim.AdamW(model.parameters(), weight_decay=0, **LIKE_SGD | {"lr": lr})

        expected, steps, final = plain.train(self.model, batches, validation, method, beta, adam, reference)
        assert [line["step"] for line in self.metrics()] == list(range(1, len(steps) + 1))
        for found, step in zip(self.metrics(), steps, strict=True):
            plain.assert_metrics(found, step)
        plain.assert_metrics(
            self.metrics("validation")[-1], final | {"step": len(steps), "lr": None}, (), final_tolerance
        )
        plain.assert_same_gradients(plain.load(self.model), self.trained(), expected, lr / LIKE_SGD["eps"])
        self.assert_replies_are_greedy({0: plain.load(self.model), len(steps): expected})

    def assert_replies_are_greedy(self, models):
        """Under plain transformers, which has no cache here. ``models`` has the weights of some steps."""
        lines = [line for line in tiny.read_jsonl(self.output / "samples.jsonl") if line["step"] in models]
        assert {line["step"] for line in lines} == models.keys()
        for line in lines:
            tokens, count = tiny.tokenizer().encode(line["prompt"], add_special_tokens=False), line["tokens"]
            with torch.no_grad():
                for _ in range(count + line["stopped"]):
                    tokens.append(int(models[line["step"]](torch.tensor([tokens])).logits[0, -1].argmax()))
            assert not line["stopped"] or tokens.pop() == 1
            assert tiny.tokenizer().decode(tokens[len(tokens) - count :]) == line["reply"]

    def assert_same_run(self, other):
        for split in ("train", "validation"):
            for found, expected in zip(self.metrics(split), other.metrics(split), strict=True):
                plain.assert_metrics(found, expected, skip=(*MEASURED, "split"))
        assert (self.output / "samples.jsonl").read_text() == (other.output / "samples.jsonl").read_text()
        torch.testing.assert_close(self.trained().state_dict(), other.trained().state_dict(), rtol=0, atol=1e-5)


@pytest.fixture
def job(tmp_path, llama):
    return Job(tmp_path, llama)
