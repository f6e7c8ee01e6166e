"""Handles the signals that stop a job.

SIGINT (Ctrl-C) and SIGTERM end a job at once. During training, the first one is deferred until a checkpoint is saved,
and only a second one ends the job at once. SIGUSR1 warns of a time limit, and asks the job to save and stop.
"""

import multiprocessing
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from nemo_mwpo.console import say

# What `sbatch --signal=USR1@SECONDS` sends. Unlike after SIGTERM, the job exits with 0, and may requeue itself.
WARNING = signal.SIGUSR1
_warnings: list[int] = []
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A repeat within this time is ignored, since one signal may arrive both directly and through the launcher.
_DUPLICATE_SECONDS = 0.5
_CLEAN_UP_SECONDS = 3  # How long the main thread gets to exit by itself.


def handle_warning_signal() -> None:
    """Installs a handler with which SIGUSR1 only sets `was_warned`, instead of killing this process."""
    signal.signal(WARNING, lambda number, _: _warnings.append(number))


def was_warned() -> bool:
    return bool(_warnings)


class Interrupted(SystemExit):
    """Ends a job after a deferred signal. All ranks raise it together, once the checkpoint is saved."""


class _Listener:
    """Receives SIGINT and SIGTERM, both in a handler and in a thread.

    Python runs no handler while the main thread is blocked in a collective. It does write each signal's number to the
    wakeup pipe, which the thread reads.
    """

    def __init__(self) -> None:
        self.received = 0  # The number of the first signal.
        self.on_signal: Callable[[int], None] | None = None  # If set, the first signal calls it and ends nothing.
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)
        self._is_ending = False
        threading.Thread(target=self._listen, daemon=True).start()

    def handle(self, number: int, _: object) -> None:
        self.received = self.received or number
        if self.on_signal is None and not self._is_ending:
            self._is_ending = True
            raise SystemExit(128 + number)

    def _listen(self) -> None:
        with os.fdopen(self.reader, "rb", buffering=0) as pipe:
            numbers = _stop_signals_from(pipe)
            first = next(numbers, None)
            if first is None:
                return
            self.received = self.received or first
            arrived = time.monotonic()
            on_signal = self.on_signal  # Read once, since the main thread may clear it.
            if on_signal is not None:
                on_signal(first)
            else:
                timer = threading.Timer(_CLEAN_UP_SECONDS, end_now, [first])
                timer.daemon = True
                with suppress(RuntimeError):  # Python 3.12 starts no thread once it is exiting anyway.
                    timer.start()
            for number in numbers:
                if time.monotonic() - arrived > _DUPLICATE_SECONDS:
                    end_now(number)


def _stop_signals_from(pipe: BinaryIO) -> Iterator[int]:
    """Yields each SIGINT and SIGTERM that arrives on the wakeup pipe, until the pipe is closed."""
    while byte := pipe.read(1):
        if byte[0] in _STOP_SIGNALS:
            yield byte[0]


_listener: _Listener | None = None


@contextmanager
def listening() -> Iterator[_Listener]:
    """Makes SIGINT and SIGTERM end the process with exit code 128 + their number, even as PID 1 of a container."""
    global _listener
    if _listener:
        yield _listener
        return
    _listener = listener = _Listener()
    # A forked child must not write its own signals to this process's pipe.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    previous_fd = signal.set_wakeup_fd(listener.writer)
    previous_handlers = {number: signal.signal(number, listener.handle) for number in _STOP_SIGNALS}
    try:
        yield listener
    finally:
        if not listener.received:  # Otherwise the process is exiting, and a duplicate signal must not disturb that.
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
            signal.set_wakeup_fd(previous_fd)
            os.close(listener.writer)
            _listener = None


def _announce_save(number: int) -> None:
    threading.Thread(target=_survive_closed_pipes, daemon=True).start()
    with suppress(OSError):
        say(f"{signal.Signals(number).name}: saving after this step. A second signal ends the job at once.")


@contextmanager
def deferred(on_signal: Callable[[int], None] = _announce_save) -> Iterator[None]:
    """Defers the first SIGINT or SIGTERM until the block ends, and only then exits.

    When the signal arrives, ``on_signal`` is called with its number, from another thread.
    """
    with listening() as listener:
        listener.on_signal = on_signal
        try:
            yield
        finally:
            listener.on_signal = None
        if listener.received:
            raise SystemExit(128 + listener.received)


def received() -> int:
    """Returns the signal that this rank has deferred, or 0. Ranks may differ, so they must agree before acting."""
    return _listener.received if _listener else 0


def exit_if_received(numbers: list[int], step: int, steps: int) -> None:
    """Raises `Interrupted` if any rank has a signal. ``numbers`` has each rank's `received`; ``step`` must be saved."""
    number = max(numbers)
    if number:
        name = signal.Signals(number).name
        say(f"Stopped by {name}, after step {step} of {steps}. Run the same command to go on.")
        raise Interrupted(128 + number)


def end_now(number: int) -> None:
    """Kills this process and its descendants without cleaning up, with the exit code for signal ``number``."""
    kill_descendants(os.getpid())
    os._exit(128 + number)


def kill_descendants(process: int) -> None:
    import psutil

    for child in psutil.Process(process).children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def cause_of(number: int) -> str:
    """Returns a sentence, with a leading space, on the likely cause of this signal, or an empty string."""
    return " The system sends that when the host runs out of memory." if number == signal.SIGKILL else ""


def accept_sigterm_only_from_parent() -> None:
    """Makes a forked worker ignore a SIGTERM that is sent to the whole job, and exit only on one from its parent."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()


def serve_parent() -> None:
    """Sets up a worker of ``multiprocessing``, which leaves Ctrl-C and warnings to its parent, and ends with it.

    A worker that outlived a killed job would hold the job's locks, sockets or device.
    """

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    for number in (signal.SIGINT, WARNING):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _survive_closed_pipes() -> None:
    """Redirects stdout and stderr to /dev/null when their reader exits.

    Ctrl-C also ends the ``tee`` of a shell pipeline, and a broken pipe must not stop the job before it has saved.
    """
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLERR)
    while True:
        for descriptor, _ in outputs.poll():
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
