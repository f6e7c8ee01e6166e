"""Counts a model's parameters, in all and on one rank, from its config alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_mwpo.config.settings import ParallelSizes
from nemo_mwpo.models.lora.adapter import new_adapter
from nemo_mwpo.models.sizes import EXPERT_SPLIT, EXPERT_WHOLE, SPLIT, WHOLE, ModelSize
from nemo_mwpo.models.source import ModelSource


def parameters_per_rank(count: np.ndarray, split: ParallelSizes) -> tuple[float, float]:
    """Returns how many dense and how many expert parameters one rank holds, of a count from `LayerSize`."""
    counts = count.tolist()  # Python's floats are faster than NumPy's.
    experts = counts[EXPERT_WHOLE] + counts[EXPERT_SPLIT] / split.expert_tensor
    return counts[WHOLE] + counts[SPLIT] / split.tensor, experts / split.expert


def size_of(model: ModelSource, targets: Sequence[str] | None = None) -> ModelSize:
    """Returns the model's sizes. Without LoRA ``targets``, an adapter is assumed on every matrix of the layers."""
    adapter = model.kept_adapter
    if not adapter and targets:
        adapter = new_adapter(model.parameters().values(), 1, 1, targets, 0)
    return replace(model.size(adapter), is_quantised=model.stays_quantised)


def stage_layers(layers: int, stages: int) -> list[int]:
    """Returns the number of layers in each pipeline stage.

    The remainder goes to the stages just before the last. The last has the head, and the first the most activations.
    """
    each, remainder = divmod(layers, stages)
    counts = [each] * stages
    for stage in range(stages - 1 - remainder, stages - 1):
        counts[stage] += 1
    return counts
