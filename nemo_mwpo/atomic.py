"""Writes files and folders atomically: under a partial name first, which is then renamed.

No partial name is used twice. An NFS client caches which folder a name leads to, so with a reused name it could write
into the folder that was published before. Unique names also keep apart writers that share no lock.
"""

import glob
import os
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_mwpo.errors import UserError

_SUFFIX = ".partial"
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder. It becomes ``target`` unless the block raises."""
    with partial_for(target) as partial:
        yield partial
        publish(partial, target)


@contextmanager
def partial_for(target: Path) -> Iterator[Path]:
    """Yields a new hidden name beside ``target``, and afterwards deletes whatever still has that name."""
    partial = target.with_name(f".{target.name}.{_machine_id()}-{os.getpid()}-{uuid.uuid4().hex[:12]}{_SUFFIX}")
    try:
        yield partial
    finally:
        _delete(partial)


def publish(partial: Path, target: Path) -> None:
    """Flushes a finished file or folder to disk, so that it would survive a power cut, and renames it to ``target``."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    partial.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Deletes a file or folder atomically. It is renamed first, so that no reader or later job finds half of it."""
    with partial_for(path) as partial:
        path.rename(partial)


def remove_partials(folder: Path) -> None:
    """Deletes what killed jobs have left in a folder to which no other job can be writing."""
    for partial in [folder / _SUFFIX, *folder.glob(f".*{_SUFFIX}")]:  # Earlier releases used the first.
        _delete(partial)


def remove_partials_of(target: Path) -> None:
    """Deletes what killed jobs have left of ``target``, which no other job can be writing."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*{_SUFFIX.lstrip('.')}"):
        _delete(partial)


def remove_abandoned(target: Path) -> None:
    """Deletes what killed jobs have left of ``target``, and spares what another job may still be writing."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*-*-*{_SUFFIX}"):
        with suppress(OSError, ValueError):  # Its writer has just finished, or the name is not one of ours.
            if _is_abandoned(partial):
                _delete(partial)


def _is_abandoned(partial: Path) -> bool:
    """Returns whether the writer of ``partial`` is gone. If it ran on another machine, only the age can tell."""
    import psutil

    machine, process, _ = partial.stem.rpartition(".")[2].split("-")
    if machine == _machine_id() and not psutil.pid_exists(int(process)):
        return True
    last_write = max(path.stat().st_mtime for path in [partial, *partial.rglob("*")])
    return time.time() - last_write > _ABANDONED_SECONDS


def _machine_id() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _delete(path: Path) -> None:
    """Deletes ``path`` if possible. A file that an NFS client has open, for example, is left for a later job."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write ``path``, such as a full disk, into a `UserError`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error}. What was saved earlier is untouched.") from error
