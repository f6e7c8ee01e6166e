"""Starts the process for a Python call's job, and relays its output, metrics and signals until it ends.

The job gets the caller's interpreter, ``sys.path``, environment and working folder, but not torch's settings. On Ctrl-C
or SIGTERM, or if the caller dies, it saves after the current step and ends; a second Ctrl-C ends it at once. Under
a launcher, if a callback raises on the first rank, the others get a `UserError`. ``train.max_time`` counts from
the call.
"""

import codecs
import copy
import itertools
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from nemo_mwpo.api.arguments import dotted_settings
from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.launch import environment_for_job
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json

Callback = Callable[[Json], object]
CALL, METHOD, SOCKET = "call.json", "method", "socket"  # in a folder that only this user can open
CALLER = "NEMO_MWPO_CALLER"  # the variable with our process id, which the child cannot find out once we have died
# The job imports from where its caller does. `-m` would put the working folder first.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from nemo_mwpo.api.child import main; main(sys.argv[1])"
_calls = itertools.count()


def run_job(
    command: str, settings: Mapping[str, object] | None, sections: Mapping[str, object], callbacks: Iterable[Callback]
) -> Json:
    """Runs ``command`` in a child process, and returns the fields of its `Result`."""
    number = next(_calls)
    began = time.time()
    functions = list(callbacks) if isinstance(callbacks, Iterable) else None
    if functions is None or not all(map(callable, functions)):
        raise UserError("callbacks must be a list of functions, each of which takes a line of metrics.")
    given = dotted_settings(settings, sections)
    with ExitStack() as afterwards, TemporaryDirectory(prefix="nemo-mwpo-") as name:
        folder = Path(name)
        if not isinstance(given.get("method"), str | None):
            from nemo_mwpo.api.pickling import pack

            (folder / METHOD).write_bytes(pack(given.pop("method")))
        (folder / CALL).write_text(json.dumps({"command": command, "settings": given, "began": began}))
        with socket.socket(socket.AF_UNIX) as server, selectors.DefaultSelector() as selector:
            with short_address(folder / SOCKET) as address:
                server.bind(address)
            server.listen()
            with _start(folder, environment_for_job(number)) as process:
                afterwards.enter_context(_passing_on_signals(process))
                return _JobMonitor(process, server, selector).outcome(functions)


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Yields a short alias of a socket's path. An address has at most 107 bytes, and TMPDIR may be longer."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _start(folder: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Starts the child in a session of its own, so that Ctrl-C reaches it only once, through this process."""
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, folder, *map(str, sys.path)],
        env={**environment, "PYTHONUNBUFFERED": "1", CALLER: str(os.getpid())},
        stdin=subprocess.DEVNULL,
        # A notebook shows only what is written to Python's own streams.
        stdout=None if sys.stdout is sys.__stdout__ else subprocess.PIPE,
        stderr=None if sys.stderr is sys.__stderr__ else subprocess.PIPE,
        start_new_session=True,
    )


@contextmanager
def _passing_on_signals(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Forwards a scheduler's signals to the job, unless the caller handles them itself.

    They would otherwise kill the caller before the job has saved. SIGTERM is raised again after the block.
    """
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    wanted = (signal.SIGTERM, signals.WARNING) if is_main else ()
    numbers = [number for number in wanted if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, pass_on)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if signal.SIGTERM in received:
            signal.raise_signal(signal.SIGTERM)


class _JobMonitor:
    """Relays the child's output and receives its messages.

    Each connection to ``server`` brings one message from a rank, which then waits until the connection is closed.
    """

    def __init__(
        self, process: subprocess.Popen[bytes], server: socket.socket, selector: selectors.BaseSelector
    ) -> None:
        self.process = process
        self.server = server
        self.selector = selector
        self.messages: Json = {}  # the first of each kind
        self.connection: socket.socket | None = None  # to the rank that is waiting
        selector.register(server, selectors.EVENT_READ)
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if pipe:
                decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
                selector.register(pipe, selectors.EVENT_READ, partial(self._relay, pipe.fileno(), decoder, stream))

    def outcome(self, callbacks: Sequence[Callback]) -> Json:
        """Waits for the job to end, and returns its result or raises its failure."""
        try:
            self._follow(callbacks)
        finally:
            if self.process.poll() is None:  # at a second interrupt
                signals.kill_descendants(self.process.pid)
                self.process.kill()
                self.process.wait()
        if failure := self.messages.get("failure"):
            raise (UserError if failure["is_users"] else RuntimeError)(failure["text"])
        code = self.process.returncode
        if code == 0:
            return self.messages["result"]
        number = -code if code < 0 else code - 128
        if number in set(signal.Signals):
            raise UserError(f"The job was ended by {signal.Signals(number).name}.{signals.cause_of(number)}")
        raise RuntimeError(f"The job's process ended with code {code}. Its output says why.")

    def _follow(self, callbacks: Sequence[Callback]) -> None:
        """Follows the job until it exits. If anything interrupts the caller, the job gets to save first."""
        try:
            self._until_exit(callbacks)
        except BaseException as error:
            self.process.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
            self._release()
            self._until_exit(())
            raise

    def _until_exit(self, callbacks: Sequence[Callback]) -> None:
        while True:
            has_ended = self.process.poll() is not None
            ready = [key for key, _ in self.selector.select(0 if has_ended else 0.1)]
            for key in ready:
                if key.data:
                    key.data()
            if any(key.fileobj is self.server for key in ready):  # after the output that came before it
                self._receive(callbacks)
            if has_ended and not ready:
                return

    def _relay(self, pipe: int, decoder: codecs.IncrementalDecoder, stream: TextIO) -> None:
        if output := os.read(pipe, 1 << 16):
            print(decoder.decode(output), end="", file=stream, flush=True)
        else:
            self.selector.unregister(pipe)

    def _receive(self, callbacks: Sequence[Callback]) -> None:
        self.connection, _ = self.server.accept()
        with self.connection.makefile("rb") as file:
            message = file.readline()
        if message.endswith(b"\n"):  # Otherwise the rank was killed while sending.
            kind, content = json.loads(message)
            self.messages.setdefault(kind, content)  # The first failure is the cause of the others.
            if kind == "line":
                for callback in callbacks:
                    callback(copy.deepcopy(content))
        self._release()

    def _release(self) -> None:
        if self.connection:
            with self.connection, suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)  # A process that a callback has forked holds it too.
