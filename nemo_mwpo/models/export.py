"""Writes the folder of a Hugging Face model or a PEFT adapter, with only one weight file in memory at a time."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_mwpo.cache import digest_of
from nemo_mwpo.models.hub.files import ADAPTER_CONFIG, INDEX
from nemo_mwpo.models.lora import nf4, peft_files
from nemo_mwpo.models.lora.adapter import Adapter
from nemo_mwpo.models.source import ModelSource

SHARD_BYTES = 4 * 10**9
MIN_BYTES_PER_WRITER = 5 * 10**8  # of the ranks that share an export, so that a small model stays one file
_ONLY_SHARD = "model.safetensors"


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Writes a safetensors file that is as readable as its folder. A full disk raises an OSError."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)


def writer_count(size: int, ranks: int) -> int:
    """Returns how many of ``ranks`` share the export of a model of ``size`` bytes."""
    return min(ranks, max(1, size // MIN_BYTES_PER_WRITER))


def write_adapter(folder: Path, adapter: Adapter, model: ModelSource, metadata_files: Mapping[str, bytes]) -> None:
    """Writes an adapter of ``model`` with its tokenizer. The base is named by absolute path, or by id and commit.

    config.json is left out, since it would make the folder look like a whole model.
    """
    base, commit = model.origin
    config = adapter.config | {"base_model_name_or_path": base, "revision": commit}
    for name, content in {**metadata_files, ADAPTER_CONFIG: json.dumps(config, indent=2).encode()}.items():
        if name != "config.json":
            (folder / name).write_bytes(content)
    (folder / peft_files.BASE_DIGEST).write_text(digest_of(model.initial_digests))
    if model.quantised:
        (folder / peft_files.BASE_QUANTISATION).write_text(nf4.NAME)
    save_tensors(dict(peft_files.stored_tensors(adapter)), folder / peft_files.TENSORS)


@dataclass(frozen=True)
class Shard:
    """One safetensors file that has been written."""

    file: str  # unique among the writers; `number_shards` gives the usual name
    names: list[str]
    size: int  # in bytes
    dtype: torch.dtype  # of its last tensor


def write_model(
    folder: Path,
    metadata_files: Mapping[str, bytes],
    tensors: Iterable[tuple[str, Tensor]],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a whole model from one process. Its config gets the dtype of the last tensor."""
    shards = list(write_shards(folder, tensors, 0, shard_bytes))
    write_metadata(folder, metadata_files, number_shards(folder, shards), shards[-1].dtype)


def write_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], writer: int, shard_bytes: int = SHARD_BYTES
) -> Iterator[Shard]:
    """Writes ``tensors`` to files of about ``shard_bytes``. Writers that share a folder need distinct numbers."""
    held: dict[str, Tensor] = {}
    size = 0
    files = (f"model-{writer:05}-{number:05}.safetensors" for number in itertools.count())

    def flush() -> Shard:
        last = next(reversed(held.values()))
        shard = Shard(next(files), list(held), size, last.dtype)
        save_tensors(held, folder / shard.file)
        held.clear()
        return shard

    for name, tensor in tensors:
        if held and size + tensor.nbytes > shard_bytes:
            yield flush()
            size = 0
        held[name] = tensor
        size += tensor.nbytes
    if held:
        yield flush()


def number_shards(folder: Path, shards: Sequence[Shard]) -> list[Shard]:
    """Renames all of a model's shards as transformers would name them, which takes their number."""
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    named = list(zip(shards, files if len(shards) > 1 else [_ONLY_SHARD], strict=True))
    for shard, file in named:
        (folder / shard.file).rename(folder / file)
    return [replace(shard, file=file) for shard, file in named]


def write_metadata(
    folder: Path, metadata_files: Mapping[str, bytes], shards: Sequence[Shard], dtype: torch.dtype
) -> None:
    """Writes the index of ``shards``, if they need one, and the model's other files."""
    if shards[0].file != _ONLY_SHARD:
        weight_map = {name: shard.file for shard in shards for name in shard.names}
        index = {"metadata": {"total_size": sum(shard.size for shard in shards)}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))

    config = json.loads(metadata_files["config.json"])
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    for name, content in {**metadata_files, "config.json": json.dumps(config, indent=2).encode()}.items():
        (folder / name).write_bytes(content)
