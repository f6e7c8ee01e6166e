"""Coordinates all the ranks of a job: the default process group, waiting for slow work, and failing together."""

import errno
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar, cast

import torch.distributed as dist

from nemo_mwpo.backends import Backend
from nemo_mwpo.cluster.activity import Activity
from nemo_mwpo.cluster.limits import MORE_FILES
from nemo_mwpo.cluster.rendezvous import broadcast_from, meet
from nemo_mwpo.cluster.signals import Interrupted
from nemo_mwpo.cluster.watchdog import Watchdog
from nemo_mwpo.errors import RankError, UserError

T = TypeVar("T")

_SLOW_WORK_TIMEOUT = timedelta(days=7)  # In effect none: the watchdog notices a dead or stuck rank instead.
_TIMED_OUT = "Timed out waiting"
_LOST_PEER = re.compile(f"Connection (closed|reset) by peer|{_TIMED_OUT}|Broken pipe|[Rr]emote process exited")


def on_rank_zero_before_init(work: Callable[[], None]) -> None:
    """Runs ``work`` on rank 0, and raises its `UserError`, if any, on all ranks. It needs no process group."""

    def error_message() -> str:
        try:
            work()
        except UserError as error:
            return str(error)
        return ""

    if os.environ.get("WORLD_SIZE", "1") == "1":
        work()
        return
    message = broadcast_from(0, error_message)
    if message:
        raise UserError(message)


def _new_gloo_group() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_SLOW_WORK_TIMEOUT)


class World:
    """The ranks of torch's default process group, with collectives on Python objects that wait as long as it takes.

    As a context manager it runs a `Watchdog`, which ends the job if a rank is silent or stuck.
    """

    @classmethod
    def start(cls, backend: Backend, timeout: float, ends_stuck: bool = True) -> "World":
        """Selects this rank's device and creates the default process group.

        ``timeout`` limits, in seconds, each collective of that group and the silence of any rank. For
        ``ends_stuck``, see `Watchdog`.
        """
        backend.attach(int(os.environ.get("LOCAL_RANK", "0")))
        # Ranks may start minutes apart, so they wait here, where the collectives' timeout does not apply.
        store, rank, size = meet("ranks").store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        limit = timedelta(seconds=timeout)
        dist.init_process_group(backend.collectives, store=store, rank=rank, world_size=size, timeout=limit)
        return cls(timeout, owns_group=True, ends_stuck=ends_stuck)

    def __init__(self, timeout: float, owns_group: bool = False, ends_stuck: bool = True) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._owns_group = owns_group  # Whether to destroy the default process group on exit.
        self._ends_stuck = ends_stuck
        self._timeout = timeout
        self._open_group: dist.ProcessGroup | None = _new_gloo_group()

    @property
    def _gloo_group(self) -> dist.ProcessGroup:
        # A user's script may go on with NeMo-Aligner's trainer after `fit` has closed the group.
        self._open_group = self._open_group or _new_gloo_group()
        return self._open_group

    def _close_gloo_group(self) -> None:
        """Joins the group's threads. One that frees a collective's tensors while Python exits aborts the process."""
        dist.destroy_process_group(self._gloo_group)
        self._open_group = None  # Only the group's destructor joins them.

    @functools.cached_property
    def background(self) -> "World":
        """A second `World` for a background thread, since a process group's collectives must come in one order.

        All ranks must first use this property at the same point. It is cached, as a group holds threads and sockets.
        """
        return World(self._timeout)

    def gather(self, value: T) -> list[T]:
        """All-gathers a picklable ``value``, however long the slowest rank takes to arrive."""
        values = [value] * self.size
        dist.all_gather_object(values, value, self._gloo_group)
        Activity.mark()
        return values

    def wait(self) -> None:
        """Waits at a barrier for all ranks, however long they take."""
        self.gather(None)

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Raises a `UserError` on all ranks if the block raises one on any.

        The block may take any time, but must not contain collectives.
        """
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        messages = [text for text in self.gather(message) if text]
        if messages:
            raise UserError(messages[0])

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs ``work`` on rank 0 only, and returns its result, or raises its `UserError`, on all ranks."""
        result: list[T | None] = [None]
        with self.fail_together():
            if self.rank == 0:
                result[0] = work()
        dist.broadcast_object_list(result, 0, self._gloo_group)
        return cast(T, result[0])

    def __enter__(self) -> "World":
        self._watchdog = Watchdog(self.rank, self.size, self._timeout, self._ends_stuck) if self.size > 1 else None
        if self._watchdog:
            self._watchdog.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        all_ranks_exit = error is None or isinstance(error, Interrupted)
        has_lost_peer = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
        if all_ranks_exit:
            self.wait()
        if self._watchdog:
            if has_lost_peer:
                self._watchdog.end_if_explained(_TIMED_OUT in str(error))
            self._watchdog.stop(wait=all_ranks_exit)
        if all_ranks_exit:
            self.wait()  # Rank 0 may be serving the store, so it stays until every watchdog has stopped.
            self._close_gloo_group()
            if self._owns_group:
                dist.destroy_process_group()
        elif has_lost_peer:
            raise UserError(
                "Another rank has died. If SIGKILL ended it, its host may have run out of memory. "
                "Run the same command again to resume."
            ) from error
        elif isinstance(error, OSError | RuntimeError) and os.strerror(errno.EMFILE) in str(error):
            raise RankError(f"Rank {self.rank} has more open files than the system allows. {MORE_FILES}") from error
