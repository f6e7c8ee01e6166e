"""Runs that read from a real S3-compatible server and log to a real MLflow server, and exports on several ranks."""

import json
import os

import pytest
import torch

from nemo_mwpo.engine.export import targets
from nemo_mwpo.models import export as model_export
from nemo_mwpo.models.hub import files
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.urls import Url
from tests.engine.conftest import TRAIN, VALIDATION, Job
from tests.support import jobs, plain, servers, tiny


def test_a_run_reads_a_bucket_and_resumes_in_its_mlflow_run(job, bucket, experiment):
    for number, rows in enumerate((TRAIN[:5], TRAIN[5:])):
        bucket.put(f"train/{number}.jsonl", tiny.write_jsonl(job.folder / "part.jsonl", rows))
    signed = bucket.files.sign(bucket.put("held.jsonl", tiny.write_jsonl(job.folder / "part.jsonl", VALIDATION)))
    settings = [f"data.train={bucket.url}/train/*.jsonl", f"data.validation={signed}", "train.validation_interval=1"]
    settings += [experiment.setting, "mlflow.tags.team=007"]

    job.run(*settings, "train.keep_checkpoints=5", function=out_of_time_after_a_step, ranks=2).succeeded()
    assert [run["status"] for run in experiment.runs()] == ["KILLED"]
    job.run(*settings).succeeded()

    (run,) = experiment.runs()
    assert (run["status"], run["run_name"], run["tags"]["team"]) == ("FINISHED", "run", "007")
    assert (run["params"]["optim.lr"], run["params"]["data.validation"]) == ("0.01", Url(signed))
    assert run["params"]["train.keep_checkpoints"] == "5" != run["tags"]["resumed.train.keep_checkpoints"]
    assert sum(line["pairs"] for line in job.metrics()) == len(TRAIN)
    assert experiment.history(run, "train/loss") == [(line["step"], line["loss"]) for line in job.metrics()]
    validations = {(line["step"], line["loss"]) for line in job.metrics("validation")}
    assert set(experiment.history(run, "validation/loss")) == validations
    replies = [line for line in tiny.read_jsonl(job.output / "samples.jsonl") if line["step"] == 2]
    assert experiment.artifact(run, "samples/step-000002.json") == {"replies": replies}
    for secret in (servers.KEY, servers.SECRET):  # A signed URL has the first.
        servers.assert_nowhere(secret, job.folder)
        assert secret not in json.dumps(run)


def out_of_time_after_a_step(*arguments):
    from nemo_mwpo.engine.job import Job

    Job.must_stop = lambda job: job.world.on_rank_zero(lambda: bool(job.records.folder.metrics("train")))
    jobs.command_line(*arguments)


def test_bad_credentials_give_one_message(job, bucket):
    bucket.use(AWS_SECRET_ACCESS_KEY="mistaken")
    job.run(f"data.train={bucket.url}/a.jsonl", ranks=2).refused("a.jsonl cannot be read", "AWS_SECRET_ACCESS_KEY")


def with_small_shares(*arguments):
    """Has every rank of an export write, however small the model, and prints which rank hashes which file."""
    model_export.MIN_BYTES_PER_WRITER = 1
    file_digest = files.file_digest

    def announced(path):
        os.write(1, f"\nHASHED {path.name} {os.environ['RANK']}\n".encode())
        return file_digest(path)

    files.file_digest = announced
    jobs.command_line(*arguments)


def assert_hashing_was_shared(outcome, model):
    hashed = {tuple(line.split()[1:]) for line in outcome.output.splitlines() if line.startswith("HASHED")}
    assert sorted(name for name, _ in hashed) == sorted(path.name for path in model.glob("*.safetensors"))
    assert {rank for _, rank in hashed} == {"0", "1"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    """A run with LoRA, whose export reads the starting model. That has several files."""
    folder = tmp_path_factory.mktemp("trained")
    plain.load(llama).save_pretrained(folder / "start", max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(folder / "start")
    job = Job(folder, folder / "start")
    outcome = job.run("lora.rank=2", "train.sample_prompts=0", ranks=2, function=with_small_shares).succeeded()
    assert_hashing_was_shared(outcome, job.model)
    return job


def export(job, target, *options, ranks=1, function=with_small_shares):
    options += ("--distributed",) * (ranks > 1)
    return jobs.fork(job.folder, "export", job.output, target, "--step=last", *options, ranks=ranks, function=function)


def assert_same_model(folder, job):
    torch.testing.assert_close(plain.load(folder).state_dict(), job.trained().state_dict(), rtol=0, atol=0)


def test_shared_hashing_gives_the_digest_of_one_process(trained):
    model = NativeModel(str(trained.model))
    state = json.loads((trained.output / "checkpoints/step-000002/state.json").read_text())
    assert state["run"]["model"] == model.digest()
    for ranks in (2, 3, 64):
        assert [x for rank in range(ranks) for x in model.file_digests(rank, ranks)] == model.initial_digests


def test_an_export_in_a_pod_of_a_job_runs_alone(trained, tmp_path):
    assert "Wrote " in export(trained, tmp_path / "model", function=in_a_workers_pod).succeeded().output
    assert_same_model(tmp_path / "model", trained)


def in_a_workers_pod(*arguments):
    del os.environ["LOCAL_RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    os.environ.update(PET_NNODES="2", PET_NODE_RANK="1", RANK="1", WORLD_SIZE="2")
    jobs.command_line(*arguments)


def test_ranks_share_an_export_to_a_folder(trained, tmp_path):
    outcome = export(trained, tmp_path / "new/model", ranks=2).succeeded()
    assert outcome.output.count("Wrote ") == 1
    assert_hashing_was_shared(outcome, trained.model)
    assert len(list(tmp_path.glob("new/model/model-0000?-of-00002.safetensors"))) == 2
    assert_same_model(tmp_path / "new/model", trained)


def test_ranks_share_an_export_to_a_bucket(trained, bucket, tmp_path):
    export(trained, f"{bucket.url}/model/", ranks=2).succeeded()
    assert len(list(bucket.get("model", tmp_path / "model").glob("*.safetensors"))) == 2
    assert_same_model(tmp_path / "model", trained)
    export(trained, f"{bucket.url}/model").refused("exists. Name a new folder")


def test_an_adapter_goes_to_a_bucket(trained, bucket, tmp_path):
    export(trained, f"{bucket.url}/adapter", "--adapter").succeeded()
    found, expected = bucket.get("adapter", tmp_path / "adapter"), trained.output / "adapter"
    assert {x.name: x.read_bytes() for x in found.iterdir()} == {x.name: x.read_bytes() for x in expected.iterdir()}


def dying_before_the_last_upload(*arguments):
    store = targets.RemoteTarget.store

    def store_or_die(target, file):
        if file.suffix != ".safetensors" and list(file.parent.iterdir()) == [file]:
            os._exit(9)
        store(target, file)

    targets.RemoteTarget.store = store_or_die
    jobs.command_line(*arguments)


def test_an_export_that_is_cut_off_does_not_look_whole(trained, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert export(trained, f"{bucket.url}/model", function=dying_before_the_last_upload).code == 9
    assert "tokenizer.json" in bucket.names("model") and "config.json" not in bucket.names("model")
    export(trained, f"{bucket.url}/model").refused("unfinished")


def test_an_export_needs_a_bucket_and_the_keys_to_it(trained, bucket):
    export(trained, f"{bucket.url}-absent/model").refused("cannot be written", "does not exist")
    assert not bucket.files.exists(f"{bucket.url}-absent")
    bucket.use(AWS_SECRET_ACCESS_KEY="mistaken")
    export(trained, f"{bucket.url}/model", ranks=2).refused("cannot be listed", "AWS_SECRET_ACCESS_KEY")
