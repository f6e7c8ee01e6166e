"""A run's config.yaml, given back as a recipe."""

from transformers import AutoTokenizer

from nemo_mwpo.runs.speed import MEASURED
from tests.engine.conftest import Job
from tests.support import jobs, plain, stored, tiny


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_repeat_has_the_same_metrics_and_leaves_the_first_run_alone(job):
    template = "{# ${price} ${{ 5 }} #}" + AutoTokenizer.from_pretrained(job.model).chat_template
    escaped = template.replace("${", "\\${").replace("'", "\\'")
    settings = ("method=hypo", "method.margin=0.5", "train.seed=3", "train.restart=true", "data.wrap_in_chat=true")
    job.run(*settings, f"data.chat_template='{escaped}'").succeeded()
    first, command = contents(job.output), ("train", f"recipe={job.output / 'config.yaml'}")

    jobs.fork(job.folder, *command).succeeded()
    repeat = Job(job.folder, job.model, "outputs/run-repeat")
    repeat.assert_same_run(job)
    assert AutoTokenizer.from_pretrained(repeat.output / "model").chat_template == template
    again = jobs.fork(job.folder, *command).succeeded().output
    assert "already finished" in again and "train.restart=true" in again
    assert contents(job.output) == first


def test_a_run_of_the_first_release_repeats(tmp_path):
    folder = stored.copy_to(tmp_path)
    jobs.fork(folder, "train", "recipe=train/config.yaml").succeeded()
    found = tiny.read_jsonl(folder / "outputs/train-repeat/metrics.jsonl")
    for line, expected in zip(found, tiny.read_jsonl(folder / "train-whole.jsonl"), strict=True):
        plain.assert_metrics(line, expected, skip=(*MEASURED, "split"))
