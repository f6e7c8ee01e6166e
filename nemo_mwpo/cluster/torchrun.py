"""Runs torchrun, but forwards signals to the ranks and lets them decide when to exit.

torchrun itself dies of SIGUSR1, and kills its ranks 30 seconds after SIGTERM, whether or not they have saved.
``python -m nemo_mwpo.cluster.torchrun`` takes the same arguments as torchrun.
"""

import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.limits import raise_file_limit
from nemo_mwpo.console import complain

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure


def torchrun(arguments: Sequence[str]) -> int:
    """Runs torchrun with these command-line arguments, and returns the job's exit code."""

    def run_agent() -> "tuple[int, ProcessFailure] | None":
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        try:
            run.run(run.parse_args(arguments))
        except ChildFailedError as error:
            return error.get_first_failure()
        return None

    raise_file_limit()
    return _supervise(run_agent)


def run_ranks(command: Sequence[str], environments: Sequence[dict[str, str]]) -> int:
    """Runs ``command`` once with each of ``environments`` added to this one, and returns the exit code.

    This is torchrun without its rendezvous: it starts the processes, and ends them all when one fails.
    """

    def run_processes() -> "tuple[int, ProcessFailure] | None":
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

        arguments = dict.fromkeys(range(len(environments)), tuple(command[1:]))
        logs = DefaultLogsSpecs(log_dir=os.devnull)
        result = start_processes("rank", command[0], arguments, dict(enumerate(environments)), logs).wait(period=0.1)
        assert result
        first = min(result.failures.values(), key=lambda failure: failure.timestamp, default=None)
        return (int(environments[first.local_rank]["RANK"]), first) if first else None

    return _supervise(run_processes)


def _supervise(run: Callable[[], "tuple[int, ProcessFailure] | None"]) -> int:
    """Calls ``run``, which returns the first rank that failed, while signals are forwarded. Returns the exit code."""
    for number in (signals.WARNING, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, _: _forward_signal(number))
    # A rank that fails has already said why; torchrun would add a page of logs. Importing torch resets the level.
    import_module("torch.distributed.elastic")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # torchrun installs its signal handlers only in the main thread, so it runs in another.
    with signals.deferred(_forward_signal), ThreadPoolExecutor(1) as thread:
        failed = thread.submit(run).result()
    if failed is None:
        return 0
    rank, failure = failed
    if failure.exitcode > 0:
        return failure.exitcode
    complain(f"Rank {rank} was killed by {failure.signal_name()}.{signals.cause_of(-failure.exitcode)}")
    return 1


def _forward_signal(number: int) -> None:
    """Sends a signal to the ranks, which run in their own sessions and so get no signals from the terminal."""
    import psutil

    ranks = psutil.Process().children()
    if not ranks and number != signals.WARNING:
        signals.end_now(number)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


if __name__ == "__main__":
    sys.exit(torchrun(sys.argv[1:]))
