"""`export` and `generate` after a run on the device. Every run in this folder also writes sample replies."""

import json

import pytest

from tests.accelerator.test_devices import train
from tests.engine.conftest import VALIDATION, Job
from tests.engine.test_best import assert_same_files, export
from tests.replies.test_generate import expected
from tests.support import jobs, tiny


def on_the_device(*arguments):
    from nemo_mwpo.backends import current_backend

    jobs.command_line(*arguments)
    assert current_backend().name != "cpu" and current_backend().peak_memory() > 0


def generate(job, precision, *more, function=on_the_device):
    file = job.folder / f"{precision}.json"
    arguments = [job.output, "validation.jsonl", f"train.precision={precision}", "--max-new-tokens=6", "-o", file]
    jobs.fork(job.folder, "generate", *arguments, *more, function=function).succeeded()
    return [row["output"] for row in json.loads(file.read_text())]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_generate_gives_the_replies_of_plain_transformers(tmp_path, family):
    job = Job(tmp_path, tiny.save_model(tmp_path / "model", family, tie_word_embeddings=False))
    train(job, 1)
    wanted = [expected(job.output / "model", row["prompt"]) for row in VALIDATION]
    assert generate(job, "fp32") == wanted
    assert len(generate(job, "bf16")) == len(wanted)
    sampled = "--samples=4", "--top-p=0.9"
    on_the_cpu = generate(job, "fp32", *sampled, "backend=cpu", function=jobs.command_line)
    assert generate(job, "fp32", *sampled) == on_the_cpu
    assert generate(job, "fp32", *sampled, "--batch-size=2", function=jobs.command_line) == on_the_cpu  # all devices


def test_a_devices_checkpoint_exports_on_the_cpu(tmp_path, llama):
    train(job := Job(tmp_path, llama), 1, "train.precision=bf16", "lora.rank=2")
    export(job, "last", "--step", "last").succeeded()
    assert_same_files(tmp_path / "last", job.output / "model")
