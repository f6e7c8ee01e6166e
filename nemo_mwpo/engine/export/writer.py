"""Converts a checkpoint to a Hugging Face model, of which each rank writes some layers, or to a PEFT adapter."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import DTYPES
from nemo_mwpo.engine.checkpoint.format import Checkpoint
from nemo_mwpo.engine.export.targets import Target
from nemo_mwpo.engine.weight_files import unchanged_weights
from nemo_mwpo.models.export import Shard, write_adapter, write_metadata, write_shards, writer_count
from nemo_mwpo.models.lora.adapter import Adapter
from nemo_mwpo.models.lora.weights import AdapterWeights
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.runs.shared_folder import writing_together


@dataclass
class Exporter:
    """Exports one checkpoint. Every rank calls each method."""

    checkpoint: Checkpoint
    starting_model: ModelSource
    starting_adapter: AdapterWeights | None  # None without LoRA
    metadata_files: dict[str, bytes]  # the config and the tokenizer
    world: World

    def write_adapter(self, target: Target) -> None:
        """Writes the trained adapter alone, in PEFT's format."""
        world = self.world
        with target.staging(stamp_of(self.checkpoint), world) as folder, writing_together(target.local, world):
            if world.rank == 0 and self._trained_adapter:
                write_adapter(folder, self._trained_adapter, self.starting_model, self.metadata_files)

    def write_model(self, target: Target) -> None:
        """Writes the whole model in the run's precision, with any adapter merged into it."""
        world, model = self.world, self.starting_model
        dtype = DTYPES[self.checkpoint.state["notes"]["tuning"]["train.precision"]]
        # After full training, most native models need nothing from the starting model's weight files.
        reads_starting_weights = self.starting_adapter or model.export_reads_weights
        guard = unchanged_weights(model, world) if reads_starting_weights else nullcontext()
        with target.staging(stamp_of(self.checkpoint), world) as folder:
            local_shards: list[Shard] = []
            with guard, writing_together(target.local, world):
                weights = _weights_by_rank(model, dtype, world.size).get(world.rank)
                for shard in write_shards(folder, self._tensors(weights, dtype) if weights else (), world.rank):
                    target.store(folder / shard.file)
                    local_shards.append(shard)
            shards = [shard for rank_shards in world.gather(local_shards) for shard in rank_shards]
            with writing_together(target.local, world):
                if world.rank == 0:
                    write_metadata(folder, self.metadata_files, target.name_shards(folder, shards), dtype)

    @cached_property
    def _trained_adapter(self) -> Adapter | None:
        adapter = self.starting_adapter
        if not adapter:
            return None
        return adapter.trained((weight, self._read(weight)) for weight in adapter.weights())

    def _read(self, weight: Weight) -> dict[str, Tensor]:
        return self.checkpoint.parts(weight, "weight")

    def _tensors(self, weights: list[Weight], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the Hugging Face tensors of ``weights``, each with its name."""
        is_first = self.world.rank == 0
        if self._trained_adapter:
            return self.starting_model.with_adapter(self._trained_adapter).exported(weights, None, dtype, is_first)
        return self.starting_model.exported(weights, self._read, dtype, is_first)


def _weights_by_rank(model: ModelSource, dtype: torch.dtype, ranks: int) -> dict[int, list[Weight]]:
    """Returns the weights that each rank writes: consecutive layers, of about equal size in all."""
    layers = model.export_groups()
    sizes = [sum(math.prod(shape) for weight in layer for shape in weight.parts.values()) for layer in layers]
    total = sum(sizes)
    writers = writer_count(total * dtype.itemsize, ranks)
    weights: dict[int, list[Weight]] = {}
    for layer, offset in zip(layers, accumulate(sizes, initial=0), strict=False):
        writer = offset * writers // total
        rank = writer * ranks // writers  # The writers are spaced evenly, so that they use as many nodes as they can.
        weights.setdefault(rank, []).extend(layer)
    return weights


def stamp_of(checkpoint: Checkpoint) -> dict[str, object]:
    """Returns what an export records of the run and the step that it was made from."""
    return {"step": checkpoint.step, "run": checkpoint.state["run"], "id": checkpoint.state["notes"]["id"]}
