"""Each launcher's variables, on two nodes. Nothing here needs Megatron, but one environment is enough to run it."""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from nemo_mwpo.cluster.launch import report_once
from nemo_mwpo.errors import UserError
from tests.support import jobs, nodes

pytestmark = nodes.needs_namespaces

# The ranks' program. It imports far less than `train`, which test_faults.py runs on two nodes.
RANK = """
import os, sys
from nemo_mwpo.backends import use_backend
from nemo_mwpo.cluster.launch import start_local_ranks
from nemo_mwpo.cluster.world import World
from nemo_mwpo.console import say

start_local_ranks(None, int(os.environ["DEVICES"]))
with World.start(use_backend("cpu"), 120) as world:
    say(f"Met {world.gather(os.environ['NODE'] + os.environ['LOCAL_RANK'])}")
"""
FOUR_RANKS = "Met ['a0', 'a1', 'b0', 'b1']"


def task(name, variables):
    """What a launcher starts on the node ``name``. It is forked, and so spared the import of torch."""
    nodes.enter(name)
    for inherited in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"):
        del os.environ[inherited]
    os.environ.update(variables)
    resource.setrlimit(resource.RLIMIT_NOFILE, (24, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    sys.orig_argv = [sys.executable, "-c", RANK]
    try:
        exec(RANK, {})
    except UserError as error:
        report_once(str(error))
        sys.exit(2)


@pytest.fixture
def run(tmp_path):
    """Starts a task for each (node, variables), where the nodes have ``devices``, and returns their outcomes."""

    def run_tasks(*tasks, devices=(2, 2)):
        def run_task(node, variables):
            variables = variables | {"NODE": "ab"[node], "DEVICES": str(devices[node])}
            return jobs.fork(tmp_path, names[node], variables, function=task)

        with ThreadPoolExecutor(len(tasks)) as pool:
            return list(pool.map(run_task, *zip(*tasks, strict=True)))

    jobs.fork(tmp_path, function=int).succeeded()  # Threads must not race to start the fork server.
    with nodes.namespaces() as names:
        yield run_tasks


def output_of(outcomes):
    return "".join(outcome.succeeded().output for outcome in outcomes).strip()


LAUNCHERS = {
    "TrainJob": nodes.trainjob,
    "PyTorchJob": nodes.pytorchjob,
    "PyTorchJob with nprocPerNode": partial(nodes.pytorchjob, processes=2),
    "Volcano": nodes.volcano,
    "AscendJob": nodes.ascendjob,
    "mpirun": nodes.mpirun,
    "srun": nodes.srun,
}


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
@pytest.mark.wide(but=["TrainJob", "Volcano", "srun"])
def test_one_task_on_each_node_uses_every_device(run, launcher):
    assert output_of(run((0, launcher(0)), (1, launcher(1)))).count(FOUR_RANKS) == 1


def test_pods_of_one_device_are_one_job(run):
    assert "Met ['a0', 'b0']" in output_of(run((0, nodes.trainjob(0)), (1, nodes.trainjob(1)), devices=(1, 1)))


def test_mpirun_with_a_task_for_each_device(run):
    tasks = [(node, nodes.mpirun(node, local_rank, tasks=2)) for node in range(2) for local_rank in range(2)]
    assert output_of(run(*tasks)).count(FOUR_RANKS) == 1


@pytest.mark.wide
def test_torchrun_takes_an_operators_variables(tmp_path):
    arguments = ("-m", "torch.distributed.run", "--no-python", sys.executable, "-c", RANK)

    def pod(node):
        return nodes.trainjob(node, processes=1) | {"NODE": "ab"[node], "DEVICES": "2"}

    output = nodes.spawn(tmp_path, pod, *arguments).succeeded().output
    assert "Met ['a0', 'b0']" in output and "uses 1 of the 2 devices" in output


def test_a_node_that_lacks_a_device_is_refused_in_every_pod(run):
    for outcome in run((0, nodes.volcano(0)), (1, nodes.volcano(1)), devices=(2, 1)):
        outcome.refused("Node 0 has 2 devices, but node 1 has 1")


@pytest.mark.parametrize(("node", "awaited"), [(0, "1 of 2 nodes (1) to join"), (1, "the first of 2 nodes to answer")])
def test_a_wait_for_a_node_is_announced_and_ends(run, node, awaited):
    (outcome,) = run((node, nodes.trainjob(node) | {"NEMO_MWPO_JOIN_SECONDS": "1"}))
    assert f"Waiting for {awaited}" in outcome.refused(f"Waited 1 seconds for {awaited}").output


def without(variables, *names):
    return {name: value for name, value in variables.items() if name not in names}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (nodes.trainjob(0, processes=96), "asks for 96 processes on this node"),
        (nodes.pytorchjob(0) | {"PET_NNODES": "1:4"}, "This job is elastic"),
        (without(nodes.trainjob(0), "PET_NODE_RANK"), "needs a Master replica"),
        (without(nodes.volcano(0), "RANK", "WORLD_SIZE"), "Add the pytorch plugin"),
        (nodes.volcano(0) | {"RANK": "2"}, "numbers this node 2"),
        (nodes.volcano(0) | {"RANK": "$(INDEX)"}, "RANK must be a whole number"),
        (without(nodes.mpirun(0), "MASTER_ADDR"), "mpirun -x MASTER_ADDR"),
        (nodes.mpirun(0, tasks=2) | {"OMPI_COMM_WORLD_RANK": "1"}, "consecutive ranks"),
    ],
)
def test_what_cannot_be_one_job_is_refused(run, variables, message):
    run((0, variables))[0].refused(message)
