"""Estimates the bytes of one rank's weights, whole or sharded, and of FSDP2's buffers. 4 is the size of a float32."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nemo_mwpo.config.settings import ParallelSizes
from nemo_mwpo.engine.layout.estimates.stages import Stage
from nemo_mwpo.engine.layout.sizes import parameters_per_rank
from nemo_mwpo.models.lora import nf4
from nemo_mwpo.models.sizes import LayerSize

_NF4_ITEMSIZE = nf4.packed_bytes([nf4.BLOCK]) / nf4.BLOCK


@dataclass(frozen=True)
class WeightMemory:
    """The weights of one pipeline stage, as its tensor- and expert-parallel ranks hold them."""

    stage: Stage
    split: ParallelSizes
    itemsize: int  # the bytes in a weight that is not quantised

    @property
    def parameters(self) -> tuple[float, float]:
        """The numbers of dense and of expert parameters on a rank, before any sharding."""
        dense, experts = parameters_per_rank(self.stage.total.parameters, self.split)
        return dense + self.outside_layers, experts

    def trained(self, lora_rank: int | None) -> tuple[float, float]:
        """Returns the numbers of dense and of expert parameters that get gradients."""
        return parameters_per_rank(lora_rank * self.stage.total.adapter, self.split) if lora_rank else self.parameters

    @property
    def outside_layers(self) -> float:
        """The number of parameters in the embeddings, the head and all else that is in no layer."""
        model = self.stage.model
        return self.stage.embeddings * model.embedding_parameters / self.split.tensor + model.others

    @property
    def matrix(self) -> float:
        """The number of elements in a rank's part of the largest matrix of any layer."""
        return self.stage.model.largest / self.split.tensor

    def size(self) -> float:
        """Returns the bytes of the weights that the model computes with, before any sharding."""
        return self.size_of(self.stage.total) + self.itemsize * self.outside_layers

    def size_of(self, layer: LayerSize) -> float:
        """Returns the bytes of a layer's weights."""
        parameters = sum(parameters_per_rank(layer.parameters, self.split))
        quantised = sum(parameters_per_rank(layer.quantisable, self.split)) if self.stage.model.is_quantised else 0
        return self.itemsize * (parameters - quantised) + _NF4_ITEMSIZE * quantised

    def dequantised(self) -> float:
        """Returns the bytes of the one matrix, or of the one layer's experts, that is dequantised at a time."""
        if not self.stage.model.is_quantised:
            return 0
        _, experts = parameters_per_rank(np.max([layer.quantisable for layer in self.stage.kinds], 0), self.split)
        return self.itemsize * max(self.matrix, experts)


@dataclass(frozen=True)
class ShardedMemory:
    """Weights under FSDP2, which all-gathers the layers one at a time, and the root for a whole pass.

    The root is all that lies outside the layers.
    """

    weights: WeightMemory
    trains: bool  # whether these weights get gradients, which they do not with LoRA

    @property
    def parameters(self) -> float:
        """The number of parameters in a rank's shards."""
        return (sum(self._layer_parameters) + self._root) / self._shards

    def frozen_size(self) -> float:
        """Returns the bytes of a rank's shards, if they are not trained."""
        return (sum(self._layer_sizes) + self._root_size) / self._shards

    def buffers_in_layers(self) -> float:
        """Returns the peak of FSDP2's buffers while the layers compute."""
        # One layer computes while the next is all-gathered.
        gathered = self._root_size + 2 * max(self._layer_sizes)
        if not self.trains:
            return gathered
        layer, itemsize = max(self._layer_parameters), self.weights.itemsize
        # The head's gradient waits for the embedding's. One layer's is made while the last one's is reduce-scattered.
        head_gradient = itemsize * self.weights.stage.model.embedding_parameters
        return gathered + head_gradient + itemsize * layer + self._reduce_scatter(layer)

    def buffers_at_root(self) -> float:
        """Returns the peak of FSDP2's buffers before the first layer's forward pass, and after its backward pass."""
        # The root is all-gathered into one buffer, and then copied out of it.
        gathering = 2 * self._root_size
        if not self.trains:
            return gathering
        model, gradients = self.weights.stage.model, self._root_size
        # A tied embedding gets two gradients, and then their sum.
        tied_gradients = 2 * self.weights.itemsize * model.embedding_parameters if model.tied else 0
        backward = self._root_size + gradients + tied_gradients + 4 * max(self._layer_parameters)
        # The all-gathered weights are freed before the gradients are copied to float32, and the gradients after that.
        return max(gathering, backward, gradients + 4 * self._root, self._reduce_scatter(self._root))

    def loading(self) -> float:
        """Returns the bytes of the one layer, or of the root, that is whole until it has been sharded."""
        return self.weights.itemsize * max(self._root, *self._layer_parameters)

    def _reduce_scatter(self, parameters: float) -> float:
        """Returns the bytes of a reduce-scatter's float32 input and output."""
        return 4 * parameters * (1 + 1 / self._shards)

    @property
    def _shards(self) -> int:
        return self.weights.split.shards

    @property
    def _root(self) -> float:
        return self.weights.outside_layers

    @property
    def _root_size(self) -> float:
        return self.weights.itemsize * self._root

    @cached_property
    def _layer_parameters(self) -> list[float]:
        """The number of parameters in each all-gathered layer, with FSDP2's padding."""
        return [layer.parameters.sum() * layer.padding(self._shards) for layer in self.weights.stage.layers]

    @cached_property
    def _layer_sizes(self) -> list[float]:
        """The bytes of each all-gathered layer, with FSDP2's padding."""
        return [self.weights.size_of(layer) * layer.padding(self._shards) for layer in self.weights.stage.layers]
