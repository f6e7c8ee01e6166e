"""Finds how much host memory the processes of a job may use on this node."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# The mount point and the limit's file in cgroups v2 and v1, by the controller's name in /proc/self/cgroup.
_LIMIT_FILES = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}


def host_memory(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the lowest cgroup limit if that is less.

    It is the total and not what is free, so that the same command always makes the same choices.
    """
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def free_host_memory() -> int:
    """Returns the bytes that a job can count on now. Under ``ulimit -v``, which is hard to foresee, that is none."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return 0
    return min(host_memory(), psutil.virtual_memory().available)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yields the limits of this process's cgroups and of their ancestors, where a container or Slurm may set one."""
    listing = root / "proc/self/cgroup"
    if not listing.is_file():
        return
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        cgroup = Path(name.lstrip("/"))
        for controller in controllers.split(","):
            if controller not in _LIMIT_FILES:
                continue
            mount, file = _LIMIT_FILES[controller]
            for folder in (cgroup, *cgroup.parents):
                with suppress(OSError, ValueError):  # "max" means that there is no limit.
                    yield int((root / mount / folder / file).read_text())
