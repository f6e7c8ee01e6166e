"""Translates each launcher's environment variables into torchrun's, so that other code needs to know only those.

A launcher starts either one process for each device, or one for each node. The latter is described as a rank on a node
of one device, and `WHOLE_NODE` says that it stands for its whole node.
"""

import re
import zlib
from collections.abc import Mapping, MutableMapping

from nemo_mwpo.cluster import slurm
from nemo_mwpo.errors import UserError

WHOLE_NODE = "NEMO_MWPO_WHOLE_NODE"  # Set in a process that a launcher has started as its node's only one.
PROCESSES_PER_NODE = "PET_NPROC_PER_NODE"  # What an operator expects that process to start: a number, or "auto".
RESTARTS = "TORCHELASTIC_RESTART_COUNT"  # torchrun sets it for its ranks, and so does our own launcher.
_DEFAULT_PORT = "29500"  # torch's
# The variables with a task's rank, the number of tasks, and the same two within its node.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # Hydra, the mpiexec of MPICH and Intel MPI
)
_MPI_SIZES = tuple(size for _, size, *_ in _MPI)
_VOLCANO_SIZE = re.compile(r"VC_\w+_NUM")  # The number of a task's pods, from Volcano's svc plugin


def set_torchrun_variables(env: MutableMapping[str, str]) -> None:
    """Adds ``RANK``, ``WORLD_SIZE`` and the like to ``env``, if a launcher started its process and it lacks them."""
    slurm.drop_enroot_ranks(env)
    if RESTARTS in env:
        env.pop(WHOLE_NODE, None)
    if WHOLE_NODE in env or _is_rank(env):
        return
    # mpirun comes first, since within a Slurm job its tasks inherit the variables of the step that runs its daemons.
    is_mpi = any(local_rank in env for _, _, local_rank, _ in _MPI)
    if variables := (_mpi_variables(env) if is_mpi else slurm.step_variables(env) or _pod_variables(env)):
        env.update(variables)
        if variables["LOCAL_WORLD_SIZE"] == "1":
            env[WHOLE_NODE] = "1"
    elif any(env.get(name) == "1" for name in ("SLURM_STEP_NUM_TASKS", *_MPI_SIZES)):
        env[WHOLE_NODE] = "1"
        env.pop("WORLD_SIZE", None)  # One that a batch script has exported would be read as the number of nodes.
    elif env.get("PMI_SIZE"):
        raise UserError(
            f"A launcher started {env['PMI_SIZE']} tasks, but does not say which share a node. "
            "Set RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each."
        )


def forget_launcher(env: MutableMapping[str, str]) -> None:
    """Removes the launcher's counts, so that a job which this process starts does not take them for its own."""
    for name in (WHOLE_NODE, "PET_NNODES", *_MPI_SIZES, *filter(_VOLCANO_SIZE.fullmatch, env)):
        env.pop(name, None)


def refuse_copies(env: Mapping[str, str]) -> None:
    """Raises a `UserError` if this process, which has no rank, is in one of several pods of a Volcano job."""
    pods = sum(whole_number(env, name) for name in env if _VOLCANO_SIZE.fullmatch(name))
    if pods > 1:
        raise UserError(
            f"This Volcano job has {pods} pods, but sets no RANK, so each would train a copy of its own. Add the "
            "pytorch plugin, as in examples/kubernetes. If the pods are to run apart, set RANK=0 and WORLD_SIZE=1."
        )


def is_one_of_tasks(env: Mapping[str, str]) -> bool:
    """Returns whether srun or mpirun started this process itself, and others beside it on this node."""
    if RESTARTS in env:
        return False
    is_srun = "SLURM_STEP_ID" in env and env.get("LOCAL_WORLD_SIZE", env.get("WORLD_SIZE", "1")) != "1"
    return is_srun or any(env.get(local_size, "1") != "1" for *_, local_size in _MPI)


def node_variables(node: int, nodes: int) -> dict[str, str]:
    """Returns the variables of the one process that a launcher has started on this node."""
    if not 0 <= node < nodes:
        raise UserError(f"The launcher numbers this node {node}, but counts {nodes} nodes. Number them from 0.")
    return {WHOLE_NODE: "1", **rank_variables(node, nodes, 0, 1)}


def rank_variables(node: int, nodes: int, local_rank: int, devices: int) -> dict[str, str]:
    """Returns the variables that place a rank, in a job with ``devices`` ranks on each node."""
    place = {"RANK": node * devices + local_rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node}
    sizes = {"WORLD_SIZE": nodes * devices, "LOCAL_WORLD_SIZE": devices}
    return {name: str(value) for name, value in (place | sizes).items()}


def whole_number(env: Mapping[str, str], name: str) -> int:
    if not env.get(name, "").isdecimal():
        raise UserError(f"The environment variable {name} must be a whole number, but is {env.get(name, 'unset')!r}.")
    return int(env[name])


def _is_rank(env: Mapping[str, str]) -> bool:
    """Returns whether ``RANK`` is that of a device. Operators give the same name to a pod's number."""
    is_local = "," not in env["LOCAL_RANK"] if "LOCAL_RANK" in env else "LOCAL_WORLD_SIZE" in env
    return is_local and "RANK" in env and "WORLD_SIZE" in env


def _mpi_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns torchrun's variables for one of several tasks of mpirun, and no variables otherwise."""
    names = next((names for names in _MPI if all(name in env for name in names)), None)
    if names is None or env[names[1]] == "1":
        return {}
    rank, size, local_rank, local_size = (whole_number(env, name) for name in names)
    if size % local_size or rank % local_size != local_rank:
        raise UserError(
            f"mpirun put {local_size} of its {size} tasks on this node, among them rank {rank}. Every node needs as "
            "many as the others, with consecutive ranks. Start one on each, as with --map-by ppr:1:node."
        )
    variables = rank_variables(rank // local_size, size // local_size, local_rank, local_size)
    job = env.get("PMIX_NAMESPACE")
    port = str(15000 + zlib.crc32(job.encode()) % 10000) if job else _DEFAULT_PORT
    variables["MASTER_PORT"] = env.get("MASTER_PORT", port)
    if local_size > 1:  # As under torchrun. Each task would otherwise start a thread for every core that it may use.
        variables["OMP_NUM_THREADS"] = env.get("OMP_NUM_THREADS", "1")
    if size == local_size:  # Otherwise the user must give the address, since no variable of mpirun's has it.
        variables["MASTER_ADDR"] = env.get("MASTER_ADDR", "127.0.0.1")
    return variables


def _pod_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables for the command of a Kubernetes operator's pod, and no variables otherwise."""
    if "PET_NNODES" in env:  # Kubeflow's TrainJob and PyTorchJob. The latter's WORLD_SIZE may count pods or devices.
        if ":" in env["PET_NNODES"] or "PET_RDZV_ENDPOINT" in env:
            raise UserError(
                "This job is elastic, so torchrun must number its nodes. Leave out elasticPolicy, or make the pod's "
                "command `python -m nemo_mwpo.cluster.torchrun -m nemo_mwpo`, followed by the same arguments."
            )
        nodes = whole_number(env, "PET_NNODES")
        if nodes > 1 and "PET_NODE_RANK" not in env:
            raise UserError(f"PET_NNODES is {nodes}, but PET_NODE_RANK is unset. A PyTorchJob needs a Master replica.")
        variables = node_variables(whole_number(env, "PET_NODE_RANK") if nodes > 1 else 0, nodes)
        variables |= {name: env[f"PET_{name}"] for name in ("MASTER_ADDR", "MASTER_PORT") if f"PET_{name}" in env}
    elif "RANK" in env and "WORLD_SIZE" in env:  # Volcano's pytorch plugin, in which both count pods.
        devices = env.get("LOCAL_RANK", "").count(",") + 1  # An AscendJob lists its devices here, and counts those.
        nodes = whole_number(env, "WORLD_SIZE") // devices
        variables = node_variables(whole_number(env, "RANK"), nodes)
        if devices > 1:
            variables[PROCESSES_PER_NODE] = str(devices)
    else:
        return {}
    return {"MASTER_PORT": env.get("MASTER_PORT", _DEFAULT_PORT)} | variables
