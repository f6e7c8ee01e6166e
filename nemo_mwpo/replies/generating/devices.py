"""Shares batches of replies out among a machine's devices, each of which holds a whole copy of the model.

The batches are the same on any number of devices, and so are the replies.
"""

import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue

import torch

from nemo_mwpo.cluster import signals
from nemo_mwpo.errors import UserError
from nemo_mwpo.replies.generating.decoding import Generation
from nemo_mwpo.startup import prepare_process

Batch = list[Generation]
# Does what `Decoder.extend` does. It is made on the device whose number a `Loader` is given.
Extend = Callable[[Batch, bool], None]
Loader = Callable[[int], Extend]
_ExtendAll = Callable[[list[Batch]], Iterator[Batch]]
_worker_extend: Callable[[], Extend]  # set only in a worker


def finished_replies(load: Loader, replies: Sequence[Generation], batch_size: int, devices: int) -> Iterator[Batch]:
    """Yields the replies that each batch has finished. Those that it hands back are batched again in the next pass.

    With several devices, ``load`` must pickle.
    """
    devices = min(devices, -(-len(replies) // batch_size))
    with _workers(load, devices) if devices > 1 else _this_process(load) as extend_all:
        while replies:
            batches, replies = list(_batches(replies, batch_size)), []
            for batch in extend_all(batches):
                replies += [reply for reply in batch if reply.tokens_left]
                yield [reply for reply in batch if not reply.tokens_left]


def _batches(replies: Sequence[Generation], size: int) -> Iterator[Batch]:
    """Yields the longest sequences first, so that a lack of memory shows early. Equal ones share a batch that fits."""
    groups: dict[tuple[int, ...], Batch] = {}
    for reply in sorted(replies, key=lambda reply: (-reply.length, reply.prompt, reply.seed)):
        groups.setdefault((*reply.prompt, *reply.tokens), []).append(reply)
    batch: Batch = []
    for group in groups.values():
        for start in range(0, len(group), size):
            part = group[start : start + size]
            if len(batch) + len(part) > size:
                yield batch
                batch = []
            batch += part
    yield batch


@contextmanager
def _this_process(load: Loader) -> Iterator[_ExtendAll]:
    extend = load(0)

    def extend_all(batches: list[Batch]) -> Iterator[Batch]:
        for batch in batches:
            extend(batch, len(batches) > 1)
            yield batch

    yield extend_all


@contextmanager
def _workers(load: Loader, devices: int) -> Iterator[_ExtendAll]:
    """Starts a process for each device. They are spawned, since a device's driver does not survive a fork."""
    context = multiprocessing.get_context("spawn")
    numbers = context.SimpleQueue()
    for number in range(devices):
        numbers.put(number)
    others = set(multiprocessing.active_children())
    threads = max(1, torch.get_num_threads() // devices)
    pool = ProcessPoolExecutor(devices, context, _start_worker, (load, numbers, threads))

    def extend_all(batches: list[Batch]) -> Iterator[Batch]:
        for future in as_completed([pool.submit(_extend_in_worker, batch, len(batches) > 1) for batch in batches]):
            yield future.result()

    try:
        yield extend_all
    except BrokenExecutor as error:
        raise UserError(
            "A device's process was killed, perhaps for lack of memory. The replies so far are kept, and the same "
            "command goes on from there, also with fewer devices or a smaller batch."
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # After an error or an interrupt, it may be minutes from the end of its batch.
        pool.shutdown(cancel_futures=True)


def _start_worker(load: Loader, numbers: "SimpleQueue[int]", threads: int) -> None:
    global _worker_extend
    signals.serve_parent()
    prepare_process()
    torch.set_num_threads(threads)
    # The first batch loads the model, since an error here would reach the parent without its message.
    _worker_extend = functools.cache(functools.partial(load, numbers.get()))


def _extend_in_worker(batch: Batch, may_hand_back: bool) -> Batch:
    _worker_extend()(batch, may_hand_back)
    return batch
