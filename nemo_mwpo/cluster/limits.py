"""Makes room for a job's sockets, of which each rank holds several for every other rank."""

import resource
from contextlib import suppress

from nemo_mwpo.errors import UserError

# The least that any job takes: three gloo groups of all ranks, and two connections to the store on the first node.
_FILES_PER_RANK, _FILES_ALONE = 5, 32
MORE_FILES = "Raise `ulimit -Hn`, which Slurm copies from the shell that submits, or the container's nofile limit."


def raise_file_limit() -> int:
    """Raises this process's soft limit on open files to the hard one, and returns the limit that then holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has no hard limit, but refuses an endless soft one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def allow_files_for(ranks: int) -> None:
    """Raises the limit on open files, and a `UserError` if it is still too low for a job of ``ranks``."""
    limit, needed = raise_file_limit(), _FILES_ALONE + _FILES_PER_RANK * ranks
    if 0 <= limit < needed:
        raise UserError(
            f"A job of {ranks} ranks needs at least {needed} open files in a process, but the hard limit is {limit}. "
            f"{MORE_FILES}"
        )
