"""The variables of Slurm's tasks. scripts/try_slurm.py runs whole jobs under Slurm itself."""

import pytest

from nemo_mwpo.cluster.launchers import set_torchrun_variables
from tests.support import jobs

JOB = {"ENVIRONMENT": "BATCH", "SLURM_JOB_ID": "12", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TASK = JOB | {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "6"}
TASK |= {"SLURM_PROCID": "11", "SLURM_LOCALID": "3", "SLURM_NODEID": "1"}


def in_enroot(env):
    ranks = {"RANK": env["SLURM_PROCID"], "LOCAL_RANK": env["SLURM_LOCALID"], "WORLD_SIZE": env["SLURM_NTASKS"]}
    return env | ranks | {"PYTORCH_VERSION": "2.6.0a0", "MASTER_PORT": "61012"}


def adopted(env):
    set_torchrun_variables(env := dict(env))
    return env


@pytest.mark.parametrize("place", [dict, in_enroot])
@pytest.mark.parametrize("env", [JOB, JOB | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "1"}])
def test_a_batch_script_or_a_step_of_one_task_is_not_a_rank(place, env):
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} & adopted(place(env)).keys()


def test_a_step_of_one_task_is_one_node_whatever_its_script_has_exported():
    assert "WORLD_SIZE" not in adopted(JOB | {"SLURM_STEP_NUM_TASKS": "1", "WORLD_SIZE": "8"})


@pytest.mark.parametrize("place", [dict, in_enroot])
@pytest.mark.parametrize(("hosts", "first"), [("gpu[07-08,11],cpu1", "gpu07"), ("r[1-2]n[3,5]", "r1n3"), ("a,b", "a")])
def test_an_srun_step(place, hosts, first):
    expected = {"RANK": "11", "WORLD_SIZE": "16", "LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "8", "GROUP_RANK": "1"}
    expected |= {"MASTER_ADDR": first, "OMP_NUM_THREADS": "6"}
    assert expected.items() <= adopted(place(TASK | {"SLURM_STEP_NODELIST": hosts})).items()


def test_another_launcher_within_a_job_keeps_its_ranks():
    for env in (in_enroot(JOB) | {"LOCAL_WORLD_SIZE": "8"}, JOB | {"RANK": "0", "WORLD_SIZE": "16", "LOCAL_RANK": "0"}):
        assert adopted(env) == env


def test_a_mistake_is_reported_once_even_if_the_first_task_never_finds_it(tmp_path):
    program = "from nemo_mwpo.cluster.launch import *; started_ranks(); report_once('a typo'); sys.exit(2)"
    jobs.spawn(tmp_path, "-c", program, environments=jobs.srun(3)[1:]).refused("a typo")
