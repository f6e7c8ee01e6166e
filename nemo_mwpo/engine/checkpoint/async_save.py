"""Writes checkpoints in a background thread while training goes on."""

import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.launch import started_ranks
from nemo_mwpo.cluster.world import World
from nemo_mwpo.engine.checkpoint.format import FORMAT, Checkpoint, Notes, State, write_checkpoint
from nemo_mwpo.engine.optimizer.base import Optimizer
from nemo_mwpo.engine.parallel.groups import shard_of
from nemo_mwpo.runs.resume.identity import Aspects
from nemo_mwpo.runs.stopping import largest

# A rank on the CPU copies its state only if it stays within this share of its memory. The planner left no room.
_MAX_MEMORY_SHARE = 0.5


class Saver:
    """Saves the optimizer's slices, one checkpoint at a time. Every rank calls each method.

    Tensors on an accelerator are copied to host buffers first. Tensors on the CPU are written from where they are,
    during the next step's forward and backward passes, and that step's update waits until they have been read. Once an
    update has had to wait, they are copied too, if memory has ample room.
    """

    def __init__(self, optimizer: Optimizer, world: World, folder: Path, keep: int, device_bytes: int | None) -> None:
        """It keeps the newest ``keep`` checkpoints in ``folder``. ``device_bytes`` replaces the detected memory."""
        self.optimizer = optimizer
        self.world = world
        self.folder = folder
        self.keep = keep
        self.device_bytes = device_bytes
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writers = world.background
        self._buffers: dict[str, Tensor] = {}  # reused, since copying into new pages is several times slower
        self._writing: Future[Checkpoint] | None = None

    def close(self) -> None:
        """Finishes any checkpoint that is being written, even if the next step has failed."""
        self._thread.shutdown()
        self.optimizer.before_change = lambda: None

    def save(self, step: int, run: Aspects, notes: Notes, spared: Collection[int], is_last: bool) -> None:
        """Starts writing a checkpoint, once the one before it is done. Those of the ``spared`` steps are not pruned."""
        if self._writing:
            self.wait()
        shards = self.optimizer.policy.parallel.tensor
        tensors, spans = {}, {}
        for part in self.optimizer.slices:
            if not part.is_copy:
                shard, _ = shard_of(part.weight)
                for field, tensor in part.state.items():
                    key = f"{part.weight.name}/{field}"
                    tensors[key] = tensor
                    spans[key] = (shard, part.span.start, part.span.stop)

        if not self._buffers and not all(tensor.is_cpu for tensor in tensors.values()):
            self._allocate_buffers(tensors)
        is_copied = bool(self._buffers)
        if is_copied:
            tensors = {key: self._buffers[key].copy_(tensor) for key, tensor in tensors.items()}

        state = State(format=FORMAT, step=step, run=run, notes=notes, tensor_parallel=shards, files={}, pieces={})
        has_read = threading.Event()
        has_free_cores = is_last or not current_backend().profile().is_host
        self._writing = self._thread.submit(
            write_checkpoint,
            self.folder,
            state,
            tensors,
            spans,
            self.keep,
            spared,
            self._writers,
            has_read.set,
            has_free_cores,
        )
        self._writing.add_done_callback(lambda _: has_read.set())  # in case the write fails

        def before_change() -> None:
            self.optimizer.before_change = lambda: None
            if not is_copied and not has_read.is_set():
                has_read.wait()
                if self._has_room(sum(tensor.nbytes for tensor in tensors.values())):
                    self._thread.submit(self._allocate_buffers, tensors)
            self.world.wait()  # This has no timeout. In the update's collectives, a slow disk could trip one.

        self.optimizer.before_change = before_change

    def check(self) -> None:
        """Raises on all ranks at once, if a write has failed."""
        if self._writing and largest(self._writing.done()):
            self.wait()

    def wait(self) -> Checkpoint:
        """Waits for the checkpoint that is being written, and returns it."""
        writing, self._writing = self._writing, None
        assert writing
        return writing.result()

    def _has_room(self, size: int) -> bool:
        backend = current_backend()
        devices, _ = started_ranks() or (1, 1)
        return backend.peak_memory() + size <= _MAX_MEMORY_SHARE * (self.device_bytes or backend.memory(devices))

    def _allocate_buffers(self, tensors: dict[str, Tensor]) -> None:
        self._buffers = {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in tensors.items()}
