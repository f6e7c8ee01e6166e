"""What clusters do to jobs. NEMO_MWPO_KILLS=30 runs the soak in full."""

import errno
import json
import os
import random
import resource
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from nemo_mwpo.runs.resume.lock import lock
from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import jobs, nodes

RUN = ["method=mwpo", "train.global_batch_size=3", "train.save_interval=1", "train.validation_interval=2"]
PHASES = ("fixed_scores", "take_step", "write_checkpoint", "export_last_step")


def killed(rank, phase, moment, *arguments):
    """The command. ``rank`` gets SIGKILL at its ``moment``-th call, of a function or the system, within ``phase``."""
    calls, stacks = Counter(), defaultdict(list)

    def count(frame, event, argument):
        inside = stacks[threading.get_ident()]
        if frame.f_code.co_name in PHASES and "nemo_mwpo" in frame.f_code.co_filename and event in ("call", "return"):
            inside.append(frame.f_code.co_name) if event == "call" else inside.pop()
        elif inside and event != "return" and any(x in frame.f_code.co_filename for x in ("nemo_mwpo/", "shutil")):
            calls[inside[0]] += 1
            if (inside[0], calls[phase]) == (phase, moment):
                os.kill(os.getpid(), signal.SIGKILL)

    if int(os.environ["RANK"]) == rank or rank is None:
        sys.setprofile(count)
        threading.setprofile(count)
    jobs.command_line(*arguments)
    Path(f"calls-{os.environ['RANK']}").write_text(json.dumps(calls))


@pytest.fixture(scope="module")
def whole(tmp_path_factory, llama):
    job = Job(tmp_path_factory.mktemp("whole"), llama)
    job.run(*RUN, ranks=2, function=partial(killed, None, None, None)).succeeded()
    return job


def assert_ends_as(job, whole):
    job.assert_same_run(whole)
    assert len({(x.output / "model/model.safetensors").read_bytes() for x in (job, whole)}) == 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("NEMO_MWPO_KILLS", "4"))))
def test_a_job_that_is_killed_at_any_moment_ends_with_the_same_weights(job, whole, seed):
    generator, phase = random.Random(seed), PHASES[seed % len(PHASES)]
    rank = generator.randrange(2)
    moment = generator.randint(1, json.loads((whole.folder / f"calls-{rank}").read_text())[phase])
    assert job.run(*RUN, ranks=2, function=partial(killed, rank, phase, moment)).code
    job.run(*RUN, ranks=2).succeeded()
    assert_ends_as(job, whole)


def with_little_room(*arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
    jobs.command_line(*arguments)


def test_a_full_disk_and_a_truncated_checkpoint_lose_no_earlier_one(job, whole):
    job.run(*RUN, "train.max_steps=2", ranks=2).succeeded()
    job.run(*RUN, "train.keep_checkpoints=1", ranks=2, function=with_little_room).refused("step-000003 cannot be")
    assert sorted(path.name for path in (job.output / "checkpoints").iterdir()) == ["step-000001", "step-000002"]
    os.truncate(job.output / "checkpoints/step-000002/rank-00001.safetensors", 1000)
    output = job.run(*RUN, ranks=2).succeeded().output
    assert "step-000002 is damaged" in output and "Resuming after step 1" in output
    assert_ends_as(job, whole)


def on_a_slow_disk(seconds, fails, *arguments):
    """The command, in which the last rank's first two checkpoints read their tensors late, or fail."""
    from nemo_mwpo.engine.checkpoint import format as checkpoints

    def late(tensors, path):
        time.sleep(next(delays, 0))
        if fails:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        save(tensors, path)

    save, delays = checkpoints.save_tensors, iter([seconds, min(seconds, 1)])
    if os.environ["RANK"] == "1":
        checkpoints.save_tensors = late
    jobs.command_line(*arguments)


@pytest.mark.parametrize(("method", "seconds"), [(["method=mwpo"], 6), (["method=tr_dpo", "method.sync_steps=1"], 1)])
@pytest.mark.wide(but=["method1-1"])
def test_a_checkpoint_on_a_slow_disk_is_of_its_own_step_and_trips_no_time_limit(job, method, seconds):
    run = [*RUN, *method, "train.keep_checkpoints=3", "parallel.timeout=5"]
    job.run(*run, ranks=2, function=partial(on_a_slow_disk, seconds, False)).succeeded()
    stopped = Job(job.folder, job.model, "stopped")
    for _ in range(2):  # The first is written from the weights themselves, and the second from a copy.
        stopped.run(*run, "train.max_time=0", ranks=2).succeeded()
    files = [sorted(x.output.glob("checkpoints/step-00000[12]/rank-*")) for x in (job, stopped)]
    assert len(files[0]) == 4 and [*map(Path.read_bytes, files[0])] == [*map(Path.read_bytes, files[1])]


def test_a_write_that_fails_on_one_rank_stops_all_before_the_next_checkpoint_is_due(job):
    run = [*RUN, "train.epochs=20", "train.save_interval=30", "train.validation_interval=0"]
    job.run(*run, ranks=2, function=partial(on_a_slow_disk, 0, True)).refused("step-000030 cannot be", "Disk quota")
    assert 30 < len(job.metrics()) < 60 and not any((job.output / "checkpoints").iterdir())


def test_a_checkpoint_of_a_later_format_is_refused(job):
    job.run().succeeded()
    path = job.output / "checkpoints/step-000002/state.json"
    state = json.loads(path.read_text())
    assert state["format"] == 1
    path.write_text(json.dumps(state | {"format": 2}))
    job.run().refused("from a later release")


def disturbed(name, action, *arguments):
    """The command, with ``action`` on the last rank before its first call of ``name``."""
    from nemo_mwpo.engine import job, loop, policy

    owner = next(x for x in (job, loop, policy.Policy, loop.Saver) if hasattr(x, name))

    def first_call(*args, **kwargs):
        setattr(owner, name, real)
        action(args[0])
        return real(*args, **kwargs)

    real = getattr(owner, name)
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        setattr(owner, name, first_call)
    jobs.command_line(*arguments)


def send(number, _):
    os.kill(os.getpid(), number)


def dawdle(_):
    time.sleep(7)


def hang(_):
    time.sleep(1000)


def poison(optimizer):
    norm = next(parameter for _, parameter in optimizer.policy.weights() if parameter.dim() == 1)
    norm.register_hook(lambda gradient: gradient * torch.inf)


def test_a_warning_to_any_rank_saves_and_stops(job, whole):
    warned = partial(disturbed, "take_step", partial(send, signal.SIGUSR1))
    assert "Stopped in time, after step 1 of 3" in job.run(*RUN, ranks=2, function=warned).succeeded().output
    job.run(*RUN, ranks=2).succeeded()
    assert_ends_as(job, whole)


def test_sigterm_to_any_rank_saves_and_is_not_a_success(job, whole):
    outcome = job.run(*RUN, ranks=2, function=partial(disturbed, "take_step", partial(send, signal.SIGTERM)))
    assert outcome.code == 143 and "Stopped by SIGTERM, after step 1 of 3" in outcome.output
    job.run(*RUN, ranks=2).succeeded()
    assert_ends_as(job, whole)


@pytest.mark.parametrize("work", ["read_inputs", "score"])
@pytest.mark.wide(but=["score"])
def test_slow_work_on_one_rank_trips_no_time_limit(job, work):
    job.run("parallel.timeout=5", ranks=2, function=partial(disturbed, work, dawdle)).succeeded()


def test_a_gradient_that_is_not_finite_on_one_rank_stops_all_before_the_update(job):
    job.run(*RUN, ranks=2, function=partial(disturbed, "take_step", poison)).refused("gradient of step 1 is not")
    assert job.metrics() == [] and not (job.output / "checkpoints").exists()


def test_a_rank_that_falls_silent_ends_the_job(job):
    frozen = partial(disturbed, "save", partial(send, signal.SIGSTOP))
    job.run("parallel.timeout=5", ranks=2, function=frozen).refused("Rank 1 has been silent for 5 seconds")


@pytest.mark.wide
def test_a_rank_whose_disk_never_answers_is_named_and_ends_the_job(job):
    outcome = job.run(*RUN, "parallel.timeout=4", ranks=2, function=partial(on_a_slow_disk, 1000, False))
    outcome.refused("Rank 1 is stuck", "checkpoint_0:", "in write_checkpoint", "in late")
    assert "Rank 1 is stuck" in outcome.output.partition("error: ")[0]


def test_a_rank_that_others_await_in_a_step_is_named_when_their_collective_times_out(job):
    stuck = partial(disturbed, "take_step", hang)
    outcome = job.run("parallel.timeout=4", "parallel.pipeline=2", ranks=2, function=stuck)
    outcome.refused("A collective has waited for 4 seconds", "Rank 1 is stuck", "in hang")


@pytest.mark.parametrize("victim", ["rank", "launcher"])
@pytest.mark.wide(but=["launcher"])
def test_no_process_is_left_behind(job, victim):
    def kill(launchers):
        jobs.wait_for(lambda: (job.output / "metrics.jsonl").exists() and job.metrics())
        launcher = psutil.Process(launchers[0].pid)
        ranks = launcher.children(recursive=True)
        (ranks[1] if victim == "rank" else launcher).kill()
        jobs.wait_for(lambda: all(map(jobs.is_gone, ranks)), 60)

    arguments = job.arguments("devices=2", "train.epochs=200")
    outcome = jobs.spawn(job.folder, "-m", "nemo_mwpo", "train", *arguments, meanwhile=kill)
    assert outcome.code and "error: " in outcome.output


def test_two_jobs_cannot_write_one_folder(job):
    lock(job.output)
    job.run().refused("Another job is writing")


def test_two_jobs_can_share_their_stored_scores(job, whole, tmp_path):
    twins = [Job(tmp_path / name, job.model) for name in "ab"]
    for twin in twins:
        twin.folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda twin: twin.run(*RUN, f"cache_dir={tmp_path}/cache", ranks=2).succeeded(), twins))
    assert "Scoring" not in job.run(*RUN, ranks=2).succeeded().output
    for run in (*twins, job):
        assert_ends_as(run, whole)


@nodes.needs_namespaces
@pytest.mark.wide
def test_two_nodes(job):
    arguments = job.arguments("method=hypo", "parallel.tensor=2", *GRADIENT_RUN)
    outcome = nodes.spawn(job.folder, partial(nodes.trainjob, processes=2), "-m", "nemo_mwpo", "train", *arguments)
    assert len(list(job.output.glob("checkpoints/step-000002/rank-*"))) == 4, outcome.output
    outcome.succeeded()
    job.assert_matches_plain("hypo")
