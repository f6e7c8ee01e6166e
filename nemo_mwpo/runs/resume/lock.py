"""A file lock that keeps two jobs from writing to the same run's folder."""

import errno
import fcntl
import os
from pathlib import Path

from nemo_mwpo.atomic import writing
from nemo_mwpo.console import is_first_rank, say
from nemo_mwpo.errors import UserError

_FILE = Path(".lock", "lock")  # In a folder of its own, because NeMo moves a run's files away when it starts.
_TAKEN = (errno.EACCES, errno.EAGAIN)
_held: list[int] = []  # the descriptor of this process's lock, if it has one


def lock(folder: Path) -> None:
    """Keeps other jobs out until this process ends, however it ends, or goes on to another folder, as a sweep does."""
    if not is_first_rank():
        return
    path = folder / _FILE
    with writing(folder):
        if _held:
            if path.exists() and os.path.samestat(path.stat(), os.fstat(_held[0])):
                return
            os.close(_held.pop())
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, a forked child does not keep it.
    except OSError as error:
        if error.errno in _TAKEN:
            os.close(descriptor)
            raise UserError(f"Another job is writing to {folder}. Stop it, or choose another folder.") from error
        say(f"The file system of {folder} has no locks. Take care that only one job writes to it.")
    _held.append(descriptor)


def is_locked(folder: Path) -> bool:
    """Whether a job holds the folder's lock. This does not take it, so it cannot keep a job out.

    Where locks are local to a node, a run that is training on another node reads as stopped.
    """
    try:
        file = (folder / _FILE).open("rb")
    except OSError:
        return False
    with file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in _TAKEN
    return False
