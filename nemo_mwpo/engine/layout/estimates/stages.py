"""Divides a model's sizes among the ranks of a pipeline."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from nemo_mwpo.engine.layout.sizes import stage_layers
from nemo_mwpo.models.sizes import LayerSize, ModelSize, sum_of


@dataclass(frozen=True)
class Stage:
    """What one pipeline rank holds, over all of its virtual stages."""

    model: ModelSize
    rank: int
    chunks: Sequence[int]  # the number of layers in each virtual stage
    layers: Sequence[LayerSize]
    kinds: Sequence[LayerSize]  # those of them that differ
    total: LayerSize  # their sum
    has_input: bool
    has_head: bool
    in_flight: float  # micro-batches that wait for their backward pass, if the step has enough

    @property
    def embeddings(self) -> int:
        """The number of vocabulary × hidden matrices: the input embedding and the head."""
        return int(self.has_input or self.has_head) + (self.has_input and self.has_head and not self.model.tied)

    def recomputed_share(self, layers: int) -> float:
        """Returns the share of the layers that are recomputed, if the first ``layers`` of each virtual stage are."""
        return sum(min(layers, count) for count in self.chunks) / len(self.layers)


@functools.lru_cache(maxsize=1024)
def stages_of(model: ModelSize, ranks: int, chunks: int) -> list[Stage]:
    """Returns what the pipeline's ranks hold, without those that hold the same as one that has more in flight."""
    counts = stage_layers(len(model.layers), ranks * chunks)
    bounds = [0, *accumulate(counts)]
    stages: dict[object, Stage] = {}
    for rank in range(ranks):
        places = [n for stage in range(rank, ranks * chunks, ranks) for n in range(bounds[stage], bounds[stage + 1])]
        kinds = [model.layer_kinds[place] for place in places]
        has_input, has_head = rank == 0, rank == ranks - 1
        key = (*sorted(kinds), has_input, has_head)
        if key in stages:
            continue
        # This is the warm-up of Megatron's 1F1B schedules. The interleaved one counts it in model chunks.
        in_flight = ranks - rank if chunks == 1 else (2 * (ranks - rank) - 1 + (chunks - 1) * ranks) / chunks
        layers = [model.layers[place] for place in places]
        distinct = [model.layers[kind] for kind in set(kinds)]
        own_counts = counts[rank::ranks]
        stages[key] = Stage(model, rank, own_counts, layers, distinct, sum_of(layers), has_input, has_head, in_flight)
    return list(stages.values())
