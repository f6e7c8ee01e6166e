"""A run's files on a shared file system, on a full disk, and while another process reads them."""

import json
import os
import shutil
import struct
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from nemo_mwpo import UserError
from nemo_mwpo.engine.checkpoint import format as checkpoints
from tests.engine.conftest import Job
from tests.support import jobs

RUN = ["train.global_batch_size=3", "train.save_interval=1", "train.keep_checkpoints=3", "train.sample_prompts=0"]


def on_nfs(*arguments):
    """The command, in which listings lack the other ranks' new files. Each save notes the folder that it wrote to."""
    save, iterdir = checkpoints.save_tensors, Path.iterdir

    def noting(tensors, path):
        with Path(f"folders-{os.environ['RANK']}").open("a") as file:
            print(path.parent.name, file=file)
        save(tensors, path)

    checkpoints.save_tensors = noting
    Path.iterdir = lambda folder: (path for path in iterdir(folder) if path.name != "rank-00001.safetensors")
    jobs.command_line(*arguments)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, llama):
    job = Job(tmp_path_factory.mktemp("finished"), llama)
    for leftover in (".partial", ".step-000009.elsewhere-1-a.partial"):
        (job.output / "checkpoints" / leftover).mkdir(parents=True)
    job.run(*RUN, "train.validation_interval=1", "optim.lr=1e-4", ranks=2, function=on_nfs).succeeded()
    return job


def test_each_save_has_its_own_folder_and_records_every_ranks_file(finished):
    first, second = ((finished.folder / f"folders-{rank}").read_text().split() for rank in range(2))
    assert first == second and len(set(first)) == 3
    folders = sorted((finished.output / "checkpoints").iterdir())
    assert [folder.name for folder in folders] == ["step-000001", "step-000002", "step-000003"]
    for folder in folders:
        sizes = {path.name: path.stat().st_size for path in folder.glob("rank-*")}
        assert len(sizes) == 2 and json.loads((folder / "state.json").read_text())["files"] == sizes


def in_small_files(*arguments):
    checkpoints._MIN_FILE_BYTES = 1000
    jobs.command_line(*arguments)


def test_a_large_checkpoint_is_written_in_several_files_that_give_the_same_model(job, finished):
    job.run(*RUN, "optim.lr=1e-4", function=in_small_files).succeeded()
    sizes = [path.stat().st_size for path in job.output.glob("checkpoints/step-000003/rank-*")]
    assert len(sizes) == 4 and max(sizes) < 2 * min(sizes)
    torch.testing.assert_close(job.trained().state_dict(), finished.trained().state_dict())


def losing_a_file(*arguments):
    """The command, in which the first rank does not see all that the second has written."""
    from nemo_mwpo.cluster.world import World

    def gather(world, value):
        values = real(world, value)
        if world.rank == 0 and isinstance(value, list):
            for path in Path().glob("run/checkpoints/.*partial/rank-00001.safetensors"):
                os.truncate(path, 1000)
        return values

    real, World.gather = World.gather, gather
    jobs.command_line(*arguments)


def test_a_checkpoint_whose_files_did_not_arrive_is_not_published(job):
    job.run(*RUN, ranks=2, function=losing_a_file).refused("step-000001 cannot be written", "has 1,000 of its")
    assert not any((job.output / "checkpoints").iterdir())


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.output, tmp_path / "run")


def test_a_pruned_checkpoint_is_not_called_damaged(copy, monkeypatch, capsys):
    folder, safe_open = copy / "checkpoints", checkpoints.safe_open

    def pruning(path, **options):
        """The run goes on by a step just as its newest checkpoint is being opened."""
        if path.parent.name == "step-000003":
            path.parent.rename(folder / "step-000004")
        return safe_open(path, **options)

    monkeypatch.setattr(checkpoints, "safe_open", pruning)
    assert checkpoints.latest_checkpoint(folder).path.name == "step-000004"
    assert capsys.readouterr().out == ""
    with pytest.raises(UserError, match="step-000003 was removed while it was read"):
        checkpoints.open_checkpoint(folder / "step-000003")


def exporting_during_pruning(moment, *arguments):
    """The command. Just before ``moment``, the run saves step 3, which is its new best, and prunes the others."""
    from nemo_mwpo.engine.checkpoint import best as history
    from nemo_mwpo.engine.export import from_folder as stored_export

    def pruning(*args):
        setattr(owner, moment, real)
        Path("step-000003").rename("run/checkpoints/step-000003")
        for step in (1, 2):
            shutil.rmtree(f"run/checkpoints/step-00000{step}")
        return real(*args)

    owner = stored_export if moment == "_prepare" else history
    real = getattr(owner, moment)
    setattr(owner, moment, pruning)
    jobs.command_line(*arguments)


@pytest.mark.parametrize("moment", ["kept_checkpoints", "open_checkpoint", "_prepare"])
def test_an_export_during_pruning_gives_a_model_or_the_true_cause(copy, tmp_path, moment):
    (copy / "checkpoints/step-000003").rename(tmp_path / "step-000003")
    arguments = "export", "run", "exported", "--step", "best"
    outcome = jobs.fork(tmp_path, *arguments, function=partial(exporting_during_pruning, moment))
    assert "damaged" not in outcome.output
    if moment == "_prepare":
        outcome.refused("was removed while it was read")
        assert not list(tmp_path.glob("*exported*"))
    else:
        assert "The best checkpoint is of step 3" in outcome.succeeded().output
        assert (tmp_path / "exported/model.safetensors").is_file()


def counting(*arguments):
    """The command, noting this rank's threads and descriptors as each run begins."""
    from nemo_mwpo.engine import run as work

    def start_job(*args, **options):
        with Path(f"counts-{os.environ['RANK']}").open("a") as file:
            print(psutil.Process().num_threads(), psutil.Process().num_fds(), file=file)
        return real(*args, **options)

    real, work.start_job = work.start_job, start_job
    jobs.command_line(*arguments)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sweep_leaks_no_threads_or_descriptors(job, ranks):
    job.run("-m", "train.seed=1,2,3,4,5", "train.max_steps=1", ranks=ranks, function=counting).succeeded()
    for rank in range(ranks):
        counts = np.loadtxt(job.folder / f"counts-{rank}")
        # A leak adds at least one for each run. A thread that is just ending may add one in all.
        assert len(counts) == 5 and (counts[4] - counts[1] < 3).all(), counts


def with_a_full_disk_under(pattern, *arguments):
    """The command, in which the file that matches ``pattern`` has no room once the steps begin."""
    from nemo_mwpo import cli
    from nemo_mwpo.engine import loop

    def filling(*args):
        if os.environ["RANK"] == "0":
            (path,) = Path("run").glob(pattern)
            path.unlink()
            path.symlink_to("/dev/full")
        return take_step(*args)

    def noting(message):
        Path(f"told-{os.environ['RANK']}").write_text(message)
        jobs.wait_for(lambda: [path.read_text() for path in Path().glob("told-*")] == [message] * 2, 20)
        report_once(message)

    take_step, report_once = loop.take_step, cli.report_once
    loop.take_step, cli.report_once = filling, noting
    jobs.command_line(*arguments)


@pytest.mark.parametrize("pattern", ["metrics.jsonl", "tensorboard/events*"])
def test_a_full_disk_under_the_records_is_one_message_on_all_ranks(job, pattern):
    job.run(ranks=2, function=partial(with_a_full_disk_under, pattern)).refused(pattern.strip("*"), "No space left")
    first, second = ((job.folder / f"told-{rank}").read_text() for rank in range(2))
    assert first == second


def wandb_records(file):
    """Of an offline run: a header, then blocks of 32 KiB, in which a record may be split into several parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) < 7:
            at += left
        size, kind = struct.unpack_from("<HB", data, at + 4)
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(record)
            record = b""


def crashing_in_step_2(*arguments):
    from nemo_mwpo.engine import loop

    steps = iter([loop.take_step, lambda *_: 1 / 0])
    loop.take_step = lambda *args: next(steps)(*args)
    jobs.command_line(*arguments)


def test_wandb_has_the_step_as_a_metric_and_shows_a_crash(job, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert "ZeroDivisionError" in job.run("wandb.project=test", function=crashing_in_step_2).output
    job.run("wandb.project=test").succeeded()
    # The folders' names have the time only to the second, and both runs may begin in the same one.
    files = sorted(job.output.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    for file, code, steps in zip(files, (1, 0), (["1"], ["1", "2"]), strict=True):
        records = list(wandb_records(file))
        assert [x.exit.exit_code for x in records if x.HasField("exit")] == [code]
        assert any((x.metric.glob_name, x.metric.step_metric) == ("*", "step") for x in records)
        rows = [{item.key or item.nested_key[0]: item.value_json for item in x.history.item} for x in records]
        assert [row["step"] for row in rows if "train/loss" in row] == steps


METHOD = """
from nemo_mwpo import Method
class Mine(Method):
    def preference_loss(self, scores):
        return (1 - self.reward_margin(scores)).relu()
"""


def test_a_method_that_was_edited_between_two_jobs_is_noticed(job):
    (job.folder / "mine.py").write_text(METHOD)
    assert "code has changed" not in job.run("method=mine.Mine", "train.max_steps=1").succeeded().output
    (job.folder / "mine.py").write_text(METHOD.replace("relu", "square"))
    assert "code has changed: steps up to" in job.run("method=mine.Mine").succeeded().output


def with_old_safetensors(*arguments):
    (folder := Path("site/safetensors-0.7.0.dist-info")).mkdir(parents=True)
    (folder / "METADATA").write_text("Name: safetensors\nVersion: 0.7.0\n")
    sys.path.insert(0, str(folder.parent.resolve()))
    jobs.command_line(*arguments)


def test_old_safetensors_is_named_at_the_start(job):
    output = job.run("train.max_steps=1", function=with_old_safetensors).succeeded().output
    assert "safetensors 0.7.0, each checkpoint stops training" in output.partition("Method:")[0]
