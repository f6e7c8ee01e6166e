"""Reads and writes checkpoints. One is written atomically, and can be read at any layout.

``checkpoints/step-N/`` holds ``state.json`` and a few safetensors files from each rank, with the float32 weights and
Adam moments of the slices that it updates. No rank gathers another's, and nothing is pickled.
"""

import functools
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_mwpo.atomic import remove, remove_partials, sync
from nemo_mwpo.cluster.world import World
from nemo_mwpo.console import say
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.engine.checkpoint.reshard import resharded
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.export import save_tensors
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.runs.folder import checkpoint_at
from nemo_mwpo.runs.resume.identity import Aspects
from nemo_mwpo.runs.shared_folder import shared_folder, writing_together
from nemo_mwpo.scoring.metrics import Metrics

FORMAT = 1
# One thread cannot fill the page cache as fast as a disk empties it, so a rank writes several files at once.
_MAX_FILES_PER_RANK, _MIN_FILE_BYTES = 4, 1 << 28
_WHOLE_SHARD = slice(0, 2**62)


class Start(TypedDict):
    """What an export needs to know of the model and data with which a run started."""

    model: str  # its name on the hub, or its absolute path
    chat_template: str | None
    stop_ids: list[int]
    trained: list[str]  # the parameters of a transformers model that a forward pass on text uses
    tokenizer: str  # its digest


def start_of(model: ModelSource, chat_template: str | None, pairs: PairSet) -> Start:
    path = Path(model.name).expanduser()
    return Start(
        model=str(path.resolve()) if path.is_dir() else model.name,
        chat_template=chat_template,
        stop_ids=list(pairs.stop_ids),
        trained=model.recorded_parameters(),
        tokenizer=model.tokenizer_digest,
    )


class BestChoice(TypedDict):
    """How a run chooses its best checkpoint. These are the first fields of `History`, which explains them."""

    metric: str
    held_out: str | None
    since: int
    former: list[int]


class Notes(TypedDict, total=False):
    """The trainer's state, apart from tensors. `format1.py` supplies what earlier checkpoints lack."""

    id: str  # the run's
    tuning: Json  # the settings that may change on a resume, such as the optimizer's
    rates: Json  # the state of the learning-rate schedule
    before: Metrics  # the starting model's validation metrics
    after: Metrics  # the latest validation's
    validated: list[int | str]  # that validation's step, and its data's digest
    choosing: BestChoice
    sample_tokens: int | None  # the limit on a sample reply's length
    start: Start


class State(TypedDict):
    """The contents of state.json."""

    format: int
    step: int
    run: Aspects  # the run's identity: what must not change on a resume
    notes: Notes
    tensor_parallel: int  # An expert may have fewer shards. `pieces` shows how many.
    files: dict[str, int]  # each file's size in bytes
    # For each "<weight>/<field>", the slices of its flattened tensor-parallel shards: file, shard, start and stop
    pieces: dict[str, list[tuple[str, int, int, int]]]


class Damaged(UserError):
    """Raised if a checkpoint's files are not as they were written."""


class Pruned(UserError):
    """Raised if a run that is still training has deleted a checkpoint since it was listed."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk. A ``field`` of a weight is "weight", "exp_avg", "exp_avg_sq" or TR-DPO's "reference"."""

    path: Path
    state: State

    @property
    def step(self) -> int:
        return self.state["step"]

    def parts(self, weight: Weight, field: str) -> dict[str, Tensor]:
        """Returns one whole weight as the Hugging Face tensors that it is made of, by name."""
        return weight.merge([self._read(weight, field, shard) for shard in range(self._shards(weight, field))])

    def read(self, weight: Weight, field: str, rank: int, ranks: int, span: slice) -> Tensor:
        """Returns ``span`` of the flattened shard of tensor-parallel ``rank`` of ``ranks``, resharding if need be."""
        saved_ranks = self._shards(weight, field)
        if weight.split_dimension is None:
            return self._read(weight, field, 0, span)
        if ranks == saved_ranks:
            return self._read(weight, field, rank, span)
        return resharded(weight, functools.partial(self._read, weight, field), saved_ranks, rank, ranks, span)

    def _shards(self, weight: Weight, field: str) -> int:
        """Returns the number of tensor-parallel shards in which a weight was saved."""
        return 1 + max(shard for _, shard, _, _ in self.state["pieces"][f"{weight.name}/{field}"])

    def _read(self, weight: Weight, field: str, shard: int, span: slice = _WHOLE_SHARD) -> Tensor:
        """Returns ``span`` of a saved tensor-parallel shard, from the files of all ranks that held a slice of it."""
        key = f"{weight.name}/{field}"
        slices = []
        for file, saved_shard, start, stop in sorted(self.state["pieces"][key], key=lambda piece: piece[2]):
            first, last = max(start, span.start), min(stop, span.stop)
            if saved_shard == shard and first < last:
                with _reading(self.path), safe_open(self.path / Path(file).name, framework="pt") as tensors:
                    slices.append(tensors.get_slice(key)[first - start : last - start])
        return slices[0] if len(slices) == 1 else torch.cat(slices)


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """Returns the newest intact checkpoint, or None if there is no checkpoint. It raises if all are damaged."""
    paths = kept_checkpoints(folder)
    for path in reversed(paths.values()):
        try:
            return open_checkpoint(path)
        except Pruned:
            return latest_checkpoint(folder)  # A newer one has taken its place.
        except Damaged as error:
            say(f"{error} It is passed over.")
    if paths:
        raise UserError(f"No checkpoint in {folder} is whole. Restore one, or start anew with train.restart=true.")
    return None


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads a checkpoint's state and checks its files. This and later reads may raise `Damaged` or `Pruned`."""
    with _reading(path):
        state = json.loads((path / "state.json").read_bytes())
        if state["format"] > FORMAT:
            raise UserError(
                f"{path} has checkpoint format {state['format']}, from a later release. Upgrade to open it."
            )
        _check_files(path, state["files"])
    return Checkpoint(path, state)


def _check_files(path: Path, sizes: Mapping[str, int]) -> None:
    """Raises `OSError` unless each file has its recorded size and a valid header."""
    for name, size in sizes.items():
        with (path / name).open("rb") as file:  # NFS may answer `stat` from its cache, but not for a file just opened.
            found = os.fstat(file.fileno()).st_size
        if found != size:
            raise OSError(f"{name} has {found:,} of its {size:,} bytes")
        try:
            safe_open(path / name, framework="pt")
        except SafetensorError as error:
            raise OSError(f"{name}: {error}") from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns an error in reading the checkpoint at ``path`` into `Pruned`, `MemoryError` or `Damaged`."""
    try:
        yield
    except UserError:
        raise
    # safetensors has torch map the file, which raises RuntimeError if it has gone by then.
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        # Pruning begins with a rename, so a folder that is still listed has not been touched by it.
        if path not in path.parent.glob("step-*"):
            raise Pruned(
                f"{path} was removed while it was read: a run that is still training keeps only its best and its "
                "newest checkpoints. Try again, or raise that run's train.keep_checkpoints."
            ) from error
        if "allocate memory" in str(error):  # Out of host memory: the checkpoint itself may be intact.
            raise MemoryError(str(error)) from error
        raise Damaged(f"The checkpoint {path} is damaged ({error}).") from error


def kept_checkpoints(folder: Path) -> dict[int, Path]:
    """Returns the path of each checkpoint in ``folder`` by its step, oldest first."""
    steps = {path: path.name.removeprefix("step-") for path in folder.glob("step-*")}
    return dict(sorted((int(step), path) for path, step in steps.items() if step.isdecimal()))


def write_checkpoint(
    folder: Path,
    state: State,
    tensors: dict[str, Tensor],
    spans: Mapping[str, tuple[int, int, int]],
    keep: int,
    spared: Collection[int],
    world: World,
    has_read: Callable[[], None],
    has_free_cores: bool,
) -> Checkpoint:
    """Writes a checkpoint from all ranks, then deletes all but the newest ``keep`` and those of the ``spared`` steps.

    Each rank gives its own ``tensors``, and in ``spans`` each one's tensor-parallel shard, start and stop.
    ``has_read`` is called once the tensors may change again. If the rank ``has_free_cores``, it writes its files
    at the same time. A failure on any rank is raised on all.
    """
    target = folder / checkpoint_at(state["step"])
    files = _split_into_files(tensors, world.rank)
    threads = len(files) if has_free_cores else 1
    with writing_together(target, world):
        if world.rank == 0:
            remove_partials(folder)  # They are from killed jobs, since this one holds the run's lock.
    with shared_folder(target, world) as partial:
        paths = [partial / name for name in files]
        with writing_together(target, world), ThreadPoolExecutor(threads, "checkpoint") as pool:
            list(pool.map(save_tensors, files.values(), paths))
            has_read()
            list(pool.map(sync, paths))
            written = [
                (path.name, path.stat().st_size, {key: spans[key] for key in files[path.name]}) for path in paths
            ]
        # Each rank says what it wrote, since the first rank's listing of the folder may be out of date.
        for file, file_size, file_spans in chain.from_iterable(world.gather(written)):
            state["files"][file] = file_size
            for key, span in file_spans.items():
                state["pieces"].setdefault(key, []).append((file, *span))
        with writing_together(target, world):
            if world.rank == 0:
                _check_files(partial, state["files"])
                (partial / "state.json").write_text(json.dumps(state))
                if target.exists():  # a damaged one, which this run passed over
                    remove(target)
    with writing_together(target, world):
        if world.rank == 0:
            _prune(folder, state["step"], keep, spared)
    return world.on_rank_zero(lambda: Checkpoint(target, state))


def _split_into_files(tensors: Mapping[str, Tensor], rank: int) -> dict[str, dict[str, Tensor]]:
    """Returns the tensors of each of a rank's files, which are about equally large. There is at least one."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    count = min(_MAX_FILES_PER_RANK, max(1, total // _MIN_FILE_BYTES))
    names = [f"rank-{rank:05}{f'-{number}' if number else ''}.safetensors" for number in range(count)]
    files: dict[str, dict[str, Tensor]] = {names[0]: {}}
    offset = 0
    for key, tensor in tensors.items():
        files.setdefault(names[offset * count // (total + 1)], {})[key] = tensor
        offset += tensor.nbytes
    return files


def _prune(folder: Path, newest: int, keep: int, spared: Collection[int]) -> None:
    paths = kept_checkpoints(folder)
    for step in [step for step in paths if step <= newest][:-keep]:
        if step not in spared:
            remove(paths[step])
