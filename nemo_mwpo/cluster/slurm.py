"""Reads the environment variables of Slurm's tasks."""

import re
from collections.abc import Mapping, MutableMapping

from nemo_mwpo.errors import UserError


def drop_enroot_ranks(env: MutableMapping[str, str]) -> None:
    """Removes the rank's variables, if they come from the PyTorch hook of enroot, the container runtime.

    In NVIDIA's images that hook sets them for every task, even for a single shell, and omits ``LOCAL_WORLD_SIZE``.
    """
    is_task = "PYTORCH_VERSION" in env and env.get("RANK") == env.get("SLURM_PROCID", "")
    if is_task and env.get("WORLD_SIZE") == env.get("SLURM_NTASKS") and "LOCAL_WORLD_SIZE" not in env:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            env.pop(name, None)


def unused_nodes(env: Mapping[str, str]) -> int:
    """Returns how many of its job's nodes a batch script leaves idle, if it runs a command without srun."""
    return 0 if "SLURM_STEP_ID" in env else int(env.get("SLURM_JOB_NUM_NODES", "1")) - 1


def step_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns torchrun's variables for a task of a Slurm step with several tasks, and no variables otherwise."""
    # A batch script or an salloc shell has the job's task count too, though it is a single process.
    is_shell = env.get("ENVIRONMENT") == "BATCH" or env.get("SLURM_JOB_NAME") == "interactive"
    job_tasks = "1" if is_shell else env.get("SLURM_NTASKS", "1")
    tasks = int(env.get("SLURM_STEP_NUM_TASKS") or job_tasks)
    if tasks == 1 or "SLURM_PROCID" not in env:
        return {}
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
    if tasks % nodes:
        raise UserError(f"srun started {tasks} tasks on {nodes} nodes. Use --ntasks-per-node, one task per device.")
    node_list = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]  # "gpu[03-05,09]" gives "gpu03".
    job, step = int(env.get("SLURM_JOB_ID", 0)), int(env.get("SLURM_STEP_ID", 0))
    port = 15000 + (job + 997 * step) % 10000  # The same on all tasks, and unlikely to be another step's.
    variables = {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks // nodes),
        "GROUP_RANK": env.get("SLURM_NODEID", "0"),
        "MASTER_ADDR": env.get("MASTER_ADDR", first_node),
        "MASTER_PORT": env.get("MASTER_PORT", str(port)),
    }
    if tasks > nodes:  # Where Slurm binds no task to its cores, each would start a thread for every core of the node.
        variables["OMP_NUM_THREADS"] = env.get("OMP_NUM_THREADS") or env.get("SLURM_CPUS_PER_TASK", "1")
    return variables
