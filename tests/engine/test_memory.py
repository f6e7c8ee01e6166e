"""A job's use of the planner, the order in which it fills memory, and what it says when there is none."""

import gc
import os
import resource
import shutil
import weakref
from functools import partial

import pytest
import torch
import yaml

from tests.engine.conftest import GRADIENT_RUN
from tests.engine.test_faults import disturbed
from tests.support import jobs, tiny


def without_a_process(*arguments):
    """Beside a tiny model, the process's own memory would hide every difference between layouts."""
    from dataclasses import replace

    from nemo_mwpo.backends.cpu import CPU

    profile = replace(CPU.profile(), process=0, head_tile=1)
    CPU.profile = lambda self: profile
    jobs.command_line(*arguments)


def test_a_run_takes_a_layout_that_fits_and_records_it(job):
    job.model = tiny.save_model(job.folder / "wide", intermediate_size=512)
    given = ("method=dpo", *GRADIENT_RUN, "train.recompute=false", "device_memory=3MB")
    output = job.run(*given, ranks=2, function=without_a_process).succeeded().output
    assert output.count("Layout: devices=2 ") == 1
    job.assert_matches_plain("dpo")
    config = yaml.safe_load((job.output / "config.yaml").read_text())
    # Which split is fastest depends on this CPU's measured rate.
    [split] = [key for key in ("tensor", "pipeline", "context") if config["parallel"][key] == 2]
    assert config["devices"] is None and f"parallel.{split}=2" in output
    assert (config["train"]["recompute"], config["train"]["micro_batch_tokens"]) == (False, 100)


@pytest.mark.wide
def test_a_transformers_model_that_does_not_fit_whole_is_sharded(job):
    job.model = tiny.save_model(job.folder / "deep", intermediate_size=512, num_hidden_layers=20)
    given = ("model.implementation=transformers", "train.recompute=true")
    outcome = job.run(*given, "device_memory=15MB", ranks=2, function=without_a_process).succeeded()
    assert "parallel.shard_weights=true parallel.shard_group=2" in outcome.output and "sharded over 2" in outcome.output
    parallel = yaml.safe_load((job.output / "config.yaml").read_text())["parallel"]
    assert (parallel["shard_weights"], parallel["shard_group"]) == (True, 2)


def test_a_job_that_cannot_fit_stops_before_it_asks_for_weights(job):
    job.model = shutil.copytree(job.model, job.folder / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    job.run("device_memory=100MB", ranks=2).refused("does not fit on 2 devices", "device_memory=1GiB")
    job.run("device_memory=1GiB").refused("has no model.safetensors")


def telling_of_loads(*arguments):
    from nemo_mwpo.engine.policy import Policy

    load, earlier = Policy.__init__, []

    def tell(self, source, *args, **kwargs):
        gc.collect()
        assert not any(parameter() is not None for parameter in earlier)
        load(self, source, *args, **kwargs)
        earlier.extend(weakref.ref(parameter) for _, parameter in self.weights())
        print(f"Loaded {source.folder.name}", flush=True)

    Policy.__init__ = tell
    jobs.command_line(*arguments)


def test_a_model_that_is_its_own_reference_loads_once_and_no_two_are_in_memory(job):
    assert job.run(function=telling_of_loads).succeeded().output.count("Loaded ") == 1
    reference = tiny.save_model(job.folder / "reference", seed=1)
    given = f"reference.name={reference}", "method=tr_dpo", "method.sync_steps=1", "train.restart=true"
    assert job.run(*given, function=telling_of_loads).succeeded().output.count("Loaded reference") == 1


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def with_limited_addresses(*arguments):
    resource.setrlimit(resource.RLIMIT_AS, (2**50, resource.RLIM_INFINITY))
    disturbed("run", allocate_too_much, *arguments)


def test_the_longest_micro_batch_is_tried_before_the_reference_pass_unless_memory_is_ample(job):
    job.run(function=partial(disturbed, "run", allocate_too_much)).refused("The job does not fit in memory")
    outcome = job.run(function=with_limited_addresses)
    outcome.refused("The longest micro-batch (with", "does not fit in memory")
    assert not (job.folder / "cache/scores").exists()


def failing_as_under_srun(*arguments):
    def fail(optimizer):
        optimizer.zero_gradients = allocate_too_much

    del os.environ["TORCHELASTIC_RESTART_COUNT"]
    disturbed("take_step", fail, *arguments)


def test_a_rank_that_runs_out_of_memory_in_a_step_says_so_itself(job):
    outcome = job.run(ranks=2, function=failing_as_under_srun)
    assert outcome.code == 2 and "Traceback" not in outcome.output
    assert "error: Step 1 does not fit in memory on rank 1." in outcome.output
