"""The key-value store (torch's ``TCPStore``) through which ranks find each other and talk without a process group.

torch is imported inside the functions, because every command imports this module and not all of them need torch.
"""

import functools
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from nemo_mwpo.cluster.launchers import RESTARTS, whole_number
from nemo_mwpo.console import warn
from nemo_mwpo.errors import RankError, UserError

if TYPE_CHECKING:
    from torch.distributed import Store, TCPStore

JOB_NUMBER = "NEMO_MWPO_JOB"  # The environment variable that tells apart the jobs that one script runs.
USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"  # With it, rank 0 connects to a store instead of opening one.
_JOIN_SECONDS = "NEMO_MWPO_JOIN_SECONDS"  # The environment variable for how long to wait for the others to start.
_DEFAULT_JOIN_SECONDS = 1800
_FIRST_NOTICE_SECONDS, _SECONDS_BETWEEN_NOTICES = 10, 60


class Meeting(NamedTuple):
    store: "Store"  # Its keys are this meeting's alone.
    notes: list[str]  # by rank


def key_prefix() -> str:
    """Returns a prefix for this job's keys, since torchrun's store outlives a restart and each job of a script."""
    return f"nemo_mwpo/{os.environ.get(RESTARTS, '0')}/{os.environ.get(JOB_NUMBER, '0')}"


@functools.cache
def serve_store(port: int) -> "TCPStore":
    """Opens a store that, like torchrun's, outlives each job. It can share its port with the script's process group."""
    from torch.distributed import DistError, TCPStore

    try:
        # It listens on every interface. This address is for its own client: a new pod's name may not resolve yet.
        return TCPStore(
            "127.0.0.1", port, is_master=True, timeout=_join_timeout(), wait_for_workers=False, multi_tenant=True
        )
    except DistError as error:
        raise UserError(f"Port {port} cannot be opened, and may be another job's. Set MASTER_PORT.") from error


def broadcast_from(source: int, compute: Callable[[], str]) -> str:
    """Calls ``compute`` on rank ``source`` and returns its result on every rank. It needs no process group."""
    return meet("ranks", compute() if int(os.environ["RANK"]) == source else "").notes[source]


def meet(who: str, note: str = "") -> Meeting:
    """Waits until all ``WORLD_SIZE`` processes have called this, and exchanges their notes.

    ``who`` is "ranks" or "nodes". A long wait is announced, with who is missing, and ends in a `UserError`.
    """
    from torch.distributed import DistError

    if "MASTER_ADDR" not in os.environ:
        raise UserError(
            "This job has several nodes, but MASTER_ADDR is unset. Set it to the first node's name on all of them, as "
            "with `mpirun -x MASTER_ADDR=node0`."
        )
    address = os.environ["MASTER_ADDR"], whole_number(os.environ, "MASTER_PORT")
    rank, size = whole_number(os.environ, "RANK"), whole_number(os.environ, "WORLD_SIZE")
    serves = rank == 0 and os.environ.get(USE_AGENT_STORE) != "True"
    wait = _Wait(f"{address[0]}:{address[1]}")
    while True:
        try:
            return _meet_in(serve_store(address[1]) if serves else _connect(*address), who, rank, size, note, wait)
        except (OSError, DistError) as error:
            # The store is not open yet, or was that of an earlier command, or of the job before a pod's restart.
            _connect.cache_clear()
            if isinstance(error, DistError) and RESTARTS in os.environ:
                raise RankError("The launcher or the first node has gone. Its output says why.") from error
            wait.pause(lambda: f"the first of {size} {who} to answer")


def _meet_in(store: "Store", who: str, rank: int, size: int, note: str, wait: "_Wait") -> Meeting:
    from torch.distributed import PrefixStore

    # The store counts each process's visits, so that no key of an earlier meeting is mistaken for one of this.
    store = PrefixStore(f"{key_prefix()}/{who}", store)
    store = PrefixStore(str(store.add(f"visits/{rank}", 1)), store)
    keys = [f"notes/{other}" for other in range(size)]

    def missing() -> str:
        absent = [other for other, key in enumerate(keys) if not store.check([key])]
        return f"{len(absent)} of {size} {who} ({ranges(absent)}) to join"

    store.set(keys[rank], note)
    arrived = store.add("arrived", 1)
    while arrived < size:
        wait.pause(missing)
        arrived = store.add("arrived", 0)
    notes = [value.decode() for value in store.multi_get(keys)]
    if store.add("readers", 1) == size:
        store.set("everyone", "")
    if rank == 0:  # It may be serving the store, so it must not exit before all have read.
        store.wait(["everyone"])
    return Meeting(store, notes)


def ranges(numbers: Sequence[int]) -> str:
    """Returns ascending ``numbers`` in short, as in "1, 8-15"."""
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


@functools.cache
def _connect(address: str, port: int) -> "TCPStore":
    """Returns a client of the store, or raises `OSError`. torch's client would retry by itself, with pages of logs."""
    from torch.distributed import TCPStore

    socket.create_connection((address, port), timeout=_FIRST_NOTICE_SECONDS).close()
    return TCPStore(address, port, timeout=_join_timeout(), wait_for_workers=False)


def _join_timeout() -> timedelta:
    is_given = _JOIN_SECONDS in os.environ
    return timedelta(seconds=whole_number(os.environ, _JOIN_SECONDS) if is_given else _DEFAULT_JOIN_SECONDS)


class _Wait:
    """The clock of one wait for other processes, which each node's first process announces."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.began = time.monotonic()
        self.limit = _join_timeout().total_seconds()
        self.next_notice = min(_FIRST_NOTICE_SECONDS, self.limit / 2)

    def pause(self, awaited: Callable[[], str]) -> None:
        """Sleeps before the next look, for longer as the wait goes on. Raises `UserError` once it is too long."""
        waited = time.monotonic() - self.began
        if waited >= self.limit:
            raise UserError(
                f"Waited {self.limit:g} seconds for {awaited()} at {self.place}. Check that every node has started "
                f"the same command and can reach that address. {_JOIN_SECONDS} sets this limit."
            )
        if waited >= self.next_notice:
            self.next_notice = waited + _SECONDS_BETWEEN_NOTICES
            if os.environ.get("LOCAL_RANK", "0") == "0":
                warn(f"Waiting for {awaited()} at {self.place}, for up to {self.limit - waited:.0f} more seconds.")
        time.sleep(min(0.5, 0.005 + waited / 10))
