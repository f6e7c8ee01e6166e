"""Holds the sizes of a model that the planner needs. They come from its config alone."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

# A parameter count is an array with these four entries: dense and expert parameters, each either whole on every
# tensor-parallel rank or split across those ranks.
WHOLE, SPLIT, EXPERT_WHOLE, EXPERT_SPLIT = range(4)
OF_AN_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class SplitLimits:
    """The sizes of a model that bound its parallel sizes."""

    layers: int
    tensor: Mapping[str, int]  # what tensor parallelism must divide, by its name in an error message
    # For each kind of attention layer. Tensor parallelism must divide them, or be a multiple of them.
    kv_heads: Sequence[int]
    experts: int | None  # in each MoE layer
    expert_units: int | None  # in each expert, which ``parallel.expert_tensor`` must divide
    recurrent_groups: int | None  # Tensor and context parallelism together must divide them.


@dataclass
class LayerSize:
    """Counts the parameters of one layer, and the activations that it keeps of each token for the backward pass."""

    parameters: np.ndarray = field(default_factory=lambda: np.zeros(4))
    adapter: np.ndarray = field(default_factory=lambda: np.zeros(4))  # parameters per unit of LoRA rank
    quantisable: np.ndarray = field(default_factory=lambda: np.zeros(4))  # those in matrices, routers excepted
    by_rows: Counter[int] = field(default_factory=Counter)  # those that FSDP2 can shard, by their first dimension
    outside: float = 0  # activations outside the tensor-parallel region, which sequence parallelism splits
    inside: float = 0  # activations inside that region
    routed: float = 0  # the experts' inputs, of which a rank has the fraction expert_tensor / tensor
    inside_experts: float = 0  # the activations between an expert's two matmuls
    queries: float = 0  # elements in a token's queries
    keys: float = 0  # elements in its keys and values, which context parallelism all-gathers
    kv_head: float = 0  # those of one key-value head
    state: float = 0  # elements in a recurrence's state, for one sequence
    # For the estimate of time
    multiplied: float = 0  # the parameters that a token is multiplied with, outside the routed experts
    multiplied_in_experts: float = 0
    attention: Counter[int | None] = field(default_factory=Counter)  # elements multiplied for each key, by window
    scanned: float = 0  # multiplications with a recurrence's state, for each token
    exchanged: float = 0  # elements that context parallelism sends to a recurrence's heads, and back
    dispatched: float = 0  # elements that a token sends to its experts
    tensor_blocks: int = 0  # mixers and MLPs, each of which enters and leaves the tensor-parallel region

    def keys_on_a_rank(self, tensor: int) -> float:
        """Returns a tensor-parallel rank's share of `keys`. It has at least one whole head."""
        return max(self.keys / tensor, self.kv_head)

    def padding(self, shards: int) -> float:
        """Returns the factor by which the layer grows when FSDP2 pads its first dimensions to multiples of ``shards``.

        That matters for stacked experts, of which there may be fewer than shards.
        """
        padded = sum(count / rows * math.ceil(rows / shards) * shards for rows, count in self.by_rows.items())
        return padded / self.by_rows.total() if padded else 1


def sum_of(layers: Sequence[LayerSize]) -> LayerSize:
    """Returns the sizes of several layers together."""
    totals = vars(LayerSize())
    return LayerSize(**{name: sum((getattr(x, name) for x in layers), zero) for name, zero in totals.items()})


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSize:
    """Holds all that the planner needs to know of a model."""

    name: str
    layers: list[LayerSize]
    hidden_size: int
    vocabulary: int
    tied: bool  # The head shares its weight with the embeddings.
    largest: int  # elements in the largest matrix of any layer
    others: int  # parameters outside the layers, the embeddings and the head
    split_limits: SplitLimits | None  # None if the model takes no model parallelism
    rope_switch: int | None  # see `ModelSource`
    shares_prefixes: bool  # see `ModelSource`
    has_exact_activations: bool  # If not, the layers' activations are rough estimates.
    probed_parameters: int  # those that the probe holds in float32, or 0 if the model needs no probe
    pruned: float = 0  # the last layer's parameters with which unscored tokens are not multiplied
    is_quantised: bool = False  # whether the layers' matrices stay in 4 bits

    @property
    def is_shardable(self) -> bool:
        """Whether FSDP2 can shard the weights, which takes the place of model parallelism for a transformers model."""
        return self.split_limits is None

    @cached_property
    def all_layers(self) -> LayerSize:
        return sum_of(self.layers)

    @cached_property
    def layer_kinds(self) -> list[int]:
        """For each layer, the number of the first one that has the same sizes."""
        first: dict[str, int] = {}
        return [first.setdefault(repr(layer), number) for number, layer in enumerate(self.layers)]

    @property
    def embedding_parameters(self) -> int:
        """The number of parameters in the embeddings, or in the head."""
        return self.vocabulary * self.hidden_size

    @property
    def parameters(self) -> int:
        """The number of parameters in the whole model."""
        tables = 1 if self.tied else 2
        return int(self.all_layers.parameters.sum()) + tables * self.embedding_parameters + self.others
