"""Spreads tokenising over worker processes, with the results and the errors that one process would give.

On Linux it uses all the cores that the process may run on, up to 32, unless the data is small. `taskset` limits them.
"""

import gc
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, TypeVar

from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.launch import usable_cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MAX_WORKERS = 32  # The parent cannot feed more.
_MIN_ITEMS_PER_WORKER = 2  # Fewer do not pay for starting it.
_THREADS_VARIABLE = "TOKENIZERS_PARALLELISM"
_work: Callable[[Any], Any]  # set only in a worker


def map_in_order(
    work: Callable[[_Item], _Result], items: Iterator[_Item], count: int, accept: Callable[[_Result], bool]
) -> Generator[_Result, None, None]:
    """Yields ``map(work, items)``, for about ``count`` items. A worker's result counts only if ``accept`` agrees.

    From the first item that a worker fails at, for whatever reason, this process does the rest itself. So an error is
    raised here, in order and with its cause, and a worker that is killed costs only time.
    """
    workers = min(usable_cores(), _MAX_WORKERS, count // _MIN_ITEMS_PER_WORKER)
    waiting: deque[_Item] = deque()
    # Only Linux forks safely, and a daemon may have no children.
    if workers > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        futures: deque[Future[_Result]] = deque()
        with suppress(BrokenExecutor), _pool(work, workers) as pool:
            while pool:
                for item in islice(items, 2 * workers - len(waiting)):
                    waiting.append(item)
                    futures.append(pool.submit(_run_item, item))
                if not futures:
                    break
                if futures[0].exception() or not accept(futures[0].result()):
                    break
                waiting.popleft()
                yield futures.popleft().result()
    yield from map(work, chain(waiting, items))


@contextmanager
def _pool(work: Callable[[Any], Any], workers: int) -> Iterator[ProcessPoolExecutor | None]:
    """Yields a pool of forked workers, or None if the system allows none.

    They are forked since a new interpreter takes seconds to import transformers, and NeMo's tokenizers do not pickle.
    As in torch's data loaders, a worker uses nothing of the rank's other threads: no collective, device or output.
    """
    pool = None
    threads = os.environ.get(_THREADS_VARIABLE)
    os.environ[_THREADS_VARIABLE] = "false"  # The tokenizer's threads do not survive a fork, and it would warn.
    try:
        with suppress(OSError, NotImplementedError):  # The system allows no more processes, or has no semaphores.
            starting = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _initialize_worker, (work,))
            pool = _fork_workers(starting)
        yield pool
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
        if threads is None:
            del os.environ[_THREADS_VARIABLE]
        else:
            os.environ[_THREADS_VARIABLE] = threads


def _fork_workers(pool: ProcessPoolExecutor) -> ProcessPoolExecutor:
    others = set(multiprocessing.active_children())
    try:
        pool.submit(int)  # This forks them all.
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:  # They would keep this process from exiting.
            worker.kill()
        raise
    return pool


def _initialize_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # A collection would copy the parent's pages, and could free what belongs to its device.
    signals.serve_parent()


def _run_item(item: object) -> Any:
    return _work(item)
