"""Two nodes with addresses of their own: network namespaces on this machine, joined by a virtual cable."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import jobs

needs_namespaces = pytest.mark.skipif(
    not os.environ.get("NEMO_MWPO_REQUIRE_NAMESPACES") and (os.geteuid() != 0 or not shutil.which("ip")),
    reason="network namespaces need root and iproute2",
)


# As on Debian and Ubuntu, the first node's name leads that node to its loopback. Nothing tells gloo the cable.
FIRST_NODE = ["127.0.1.1", "10.77.0.1"]


@contextmanager
def namespaces():
    """Yields the two nodes' names."""

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    names = [f"nemo-mwpo-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for node, name in enumerate(names):
            for command in (f"address add 10.77.0.{node + 1}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-netns {name} {command}")
        yield names


def enter(name):
    """Moves this thread, and whatever it starts, to that node."""
    with Path("/run/netns", name).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def spawn(folder, launcher, *arguments):
    """``python ARGUMENTS`` on each node, with the variables that ``launcher`` returns for it."""
    with namespaces() as names:
        prefixes = [["ip", "netns", "exec", name] for name in names]
        return jobs.spawn(folder, *arguments, environments=[launcher(0), launcher(1)], under=prefixes)


def trainjob(node, processes="auto"):
    """Kubeflow Trainer 2, from pkg/runtime/framework/plugins/torch/torch.go."""
    place = {"PET_NNODES": "2", "PET_NODE_RANK": str(node), "PET_NPROC_PER_NODE": str(processes)}
    return place | {"PET_MASTER_ADDR": FIRST_NODE[node], "PET_MASTER_PORT": "29500"}


def pytorchjob(node, processes="auto"):
    """Kubeflow's training operator 1.9, from pkg/controller.v1/pytorch/envvar.go and master.go."""
    first = {"MASTER_ADDR": FIRST_NODE[node], "MASTER_PORT": "23456", "PET_MASTER_PORT": "23456"}
    size = 2 if processes == "auto" else 2 * processes
    return trainjob(node, processes) | first | {"RANK": str(node), "WORLD_SIZE": str(size)}


def volcano(node):
    """Volcano's pytorch plugin, and the svc plugin that it brings in, from pkg/controllers/job/plugins."""
    first = {"MASTER_ADDR": FIRST_NODE[node], "MASTER_PORT": "23456"}
    return first | {"RANK": str(node), "WORLD_SIZE": "2", "VC_MASTER_NUM": "1", "VC_WORKER_NUM": "1"}


def ascendjob(node):
    """MindCluster's ascend-operator with two devices in a pod, from its setPytorchEnv."""
    first = {"MASTER_ADDR": FIRST_NODE[node], "MASTER_PORT": "2222"}
    return first | {"RANK": str(node), "WORLD_SIZE": "4", "LOCAL_RANK": "0,1", "LOCAL_WORLD_SIZE": "2"}


def mpirun(node, local_rank=0, tasks=1):
    """Open MPI, with ``-x MASTER_ADDR`` and ``tasks`` on each node."""
    place = {"RANK": node * tasks + local_rank, "SIZE": 2 * tasks, "LOCAL_RANK": local_rank, "LOCAL_SIZE": tasks}
    variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
    return variables | {"PMIX_NAMESPACE": "1186791425", "MASTER_ADDR": FIRST_NODE[node]}


def srun(node):
    """``srun --nodes=2 --ntasks-per-node=1``."""
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    place = {"SLURM_PROCID": str(node), "SLURM_NODEID": str(node), "SLURM_LOCALID": "0"}
    return step | place | {"SLURM_STEP_NODELIST": f"{FIRST_NODE[node]},second"}
