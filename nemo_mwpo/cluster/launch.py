"""Finds the rank that a launcher gave this process, or launches its node's ranks if it has none."""

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from nemo_mwpo.cluster import launchers, signals, slurm
from nemo_mwpo.cluster.launchers import PROCESSES_PER_NODE, RESTARTS, WHOLE_NODE, set_torchrun_variables, whole_number
from nemo_mwpo.cluster.limits import allow_files_for, raise_file_limit
from nemo_mwpo.cluster.rendezvous import JOB_NUMBER, USE_AGENT_STORE, meet, ranges, serve_store
from nemo_mwpo.cluster.torchrun import run_ranks
from nemo_mwpo.console import complain, is_first_rank, say
from nemo_mwpo.errors import UserError

# How long a node's other ranks wait for its first to report an error that they have all found.
_REPORT_SECONDS = 30


def started_ranks() -> tuple[int, int] | None:
    """Returns (ranks per node, nodes) if this process is a rank, and None if the ranks have yet to be started."""
    if started_nodes() or "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    world_size = whole_number(os.environ, "WORLD_SIZE")
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    return per_node, world_size // per_node


def started_nodes() -> int | None:
    """Returns the number of nodes, if a launcher has started one process on each and this is one of them."""
    set_torchrun_variables(os.environ)
    return int(os.environ.get("WORLD_SIZE", "1")) if WHOLE_NODE in os.environ else None


def leave_launcher() -> None:
    """Makes this process a job of its own, with one rank, whatever a launcher has put in its environment."""
    launchers.forget_launcher(os.environ)
    os.environ.update(launchers.rank_variables(0, 1, 0, 1))
    _use_own_store()


def _use_own_store() -> None:
    """No other node has to find this one, so its store may take any free port."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.pop(USE_AGENT_STORE, None)


def default_ranks(available: int | None, is_given: bool) -> tuple[int, int]:
    """Returns (ranks per node, nodes) as the launcher has started them, or else with all ``available`` devices.

    ``is_given`` says that the settings have their own number of devices, which then needs no checking.
    """
    if started := started_ranks():
        return started
    nodes = started_nodes()
    expected = os.environ.get(PROCESSES_PER_NODE, "") if nodes else ""
    devices = int(expected) if expected.isdecimal() else available or 1
    if available and devices != available and not is_given:
        # Kubeflow Trainer counts a pod's cores, unless the name of one of its resources has "gpu" in it.
        raise UserError(
            f"The operator asks for {devices} processes on this node ({PROCESSES_PER_NODE}), which has {available} "
            f"devices. Set numProcPerNode or nprocPerNode to {available}, or give the devices setting."
        )
    return devices, nodes or 1


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def environment_for_job(number: int) -> dict[str, str]:
    """Returns the environment of the child process that runs this script's job ``number``.

    The child takes over this process's rank or node. Without torchrun's store, the first opens one for all jobs.
    """
    env = {**os.environ, JOB_NUMBER: str(number)}
    set_torchrun_variables(env)
    has_address = "MASTER_ADDR" in env and "MASTER_PORT" in env
    if env.get("RANK") == "0" and has_address and env.get(USE_AGENT_STORE) != "True":
        raise_file_limit()  # Every rank connects to this process.
        env |= {USE_AGENT_STORE: "True", "MASTER_PORT": str(serve_store(whole_number(env, "MASTER_PORT")).port)}
    return env


def become_a_rank(devices: int, nodes: int = 1, available: int | None = None) -> None:
    """Makes sure that the rest of the program runs as ``devices`` × ``nodes`` ranks.

    It returns if this process is a rank already, or if one is enough for its node. Otherwise it runs this program again
    for each device, and exits with the job's exit code. It says so if that leaves ``available`` devices idle.
    """
    allow_files_for(devices * nodes)
    started = started_ranks()
    if started is None:
        _start_node(devices, nodes, available)
    elif started[0] * started[1] != devices * nodes:
        raise UserError(
            f"The settings ask for {devices} devices on each of {nodes} nodes, but the launcher started "
            f"{started[0]} ranks on each of {started[1]}. Make them agree."
        )
    launchers.forget_launcher(os.environ)
    if available and devices < available:
        say(f"This job uses {devices} of the {available} devices on a node.")
    if devices * nodes > 1:
        meet("ranks")
    if nodes > 1:
        from nemo_mwpo.cluster.network import choose_interface

        choose_interface()


def require_devices(devices: int, available: int | None) -> None:
    """Raises if this node has fewer than ``devices``. ``available`` is None where there is no limit."""
    if available and devices > available:
        raise UserError(f"devices={devices}, but this machine has {available}.")


def start_local_ranks(devices: int | None, available: int | None, check: Callable[[int], object] | None = None) -> None:
    """Validates the ``devices`` setting and calls `become_a_rank`.

    The default is that of `default_ranks`. ``check`` is called with the world size before any rank is launched.
    """
    per_node, nodes = default_ranks(available, devices is not None)
    if devices is None:
        devices = per_node
    if devices < 1:
        raise UserError(f"devices={devices} must be at least 1.")
    if started_ranks() is None:
        require_devices(devices, available)
    if check is not None:
        check(devices * nodes)
    become_a_rank(devices, nodes, available)


def _start_node(devices: int, nodes: int, available: int | None) -> None:
    """Meets the other nodes. Then this process is its node's one rank, or runs the ranks and exits."""
    node = _join_nodes(devices, nodes)
    launchers.forget_launcher(os.environ)
    if nodes == 1 and (idle := slurm.unused_nodes(os.environ)):
        say(f"This command leaves {idle} of its Slurm job's nodes idle. Start it with srun to use them all.")
    if nodes == 1:
        _use_own_store()
    if devices == 1:
        os.environ.update(launchers.rank_variables(node, nodes, 0, 1))
        if nodes > 1 and "SLURM_CPUS_PER_TASK" in os.environ and "OMP_NUM_THREADS" not in os.environ:
            import torch  # It has read the environment already.

            torch.set_num_threads(_own_cores())
        return
    cores = _own_cores()
    if available and cores < devices:
        say(f"A node's {devices} ranks share {cores} of its cores. Use srun --cpus-per-task, or mpirun --bind-to none.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // devices)))
    if nodes == 1:
        os.environ["MASTER_PORT"] = str(serve_store(0).port)
    os.environ.update({USE_AGENT_STORE: "True", RESTARTS: "0"})
    ranks = [launchers.rank_variables(node, nodes, local_rank, devices) for local_rank in range(devices)]
    sys.exit(run_ranks([sys.executable, *sys.orig_argv[1:]], ranks))


def _own_cores() -> int:
    """Returns how many cores this process may use. Slurm may grant it fewer than it binds it to."""
    return min(usable_cores(), int(os.environ.get("SLURM_CPUS_PER_TASK", usable_cores())))


def _join_nodes(devices: int, nodes: int) -> int:
    """Waits for the other nodes, checks that each has as many ``devices``, and returns this node's number."""
    if nodes > 1 and (started_nodes() or 1) == 1 and "NODE_RANK" in os.environ:  # as Lightning's are started by hand
        os.environ.update(launchers.node_variables(whole_number(os.environ, "NODE_RANK"), nodes))
    started = started_nodes()
    if not started:
        launchers.refuse_copies(os.environ)
    if nodes != (started or 1):
        cause = f"the launcher started {started}" if started else "no launcher started this process"
        raise UserError(f"The settings ask for {nodes} nodes, but {cause}. Make them agree.")
    if nodes == 1:
        return 0
    counts = meet("nodes", str(devices)).notes
    if others := [node for node, count in enumerate(counts) if count != counts[0]]:
        raise UserError(
            f"Node 0 has {counts[0]} devices, but node {others[0]} has {counts[others[0]]}. Every node needs the same "
            f"number. Look for a device that has failed or is hidden. Those that differ: {ranges(others)}."
        )
    return int(os.environ["RANK"])


def report_once(message: str) -> None:
    """Prints an error that every rank has found, once for each node, since each pod has a log of its own."""
    if launchers.is_one_of_tasks(os.environ):
        _report_for_node(message)
    elif is_first_rank() or os.environ.get("LOCAL_RANK", "0") == "0":
        complain(message)
    elif RESTARTS in os.environ:
        # torchrun stops all ranks when one exits, so exiting now could stop the first before it has printed. If this
        # rank already has a signal, torchrun is waiting for it.
        time.sleep(2 if signals.received() else _REPORT_SECONDS)
        complain(message)


def _report_for_node(message: str) -> None:
    """Prints from the first task on each node to get here, since srun may stop all tasks when one exits, or none."""
    job = ".".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "MASTER_PORT"))
    with socket.socket(socket.AF_UNIX) as lock:
        # Only one task can bind an abstract socket's name, and unlike a lock file it disappears with that task.
        with suppress(OSError):
            lock.bind(f"\0nemo-mwpo-{job}")
            complain(message)
        time.sleep(2)
