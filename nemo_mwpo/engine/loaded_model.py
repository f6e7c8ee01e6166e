"""The interface to this rank's part of a model in memory, which native and transformers models both implement."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from nemo_mwpo.data.batches.micro_batches import Cost
from nemo_mwpo.data.batches.packing import Pack
from nemo_mwpo.engine.parallel.fsdp import ShardedModel
from nemo_mwpo.models.weight import Weight

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


class CannotReply(Exception):
    """Raised on every rank if a model fails to generate. It can still be trained."""


class Chunk(Protocol):
    """This rank's part of a model, or of one virtual pipeline stage. It is a torch module."""

    def weights(self) -> Iterator[tuple[Weight, torch.nn.Parameter]]: ...

    def train(self, mode: bool) -> object: ...

    def __call__(self, pack: Pack) -> Tensor:
        """Returns the hidden states for the next stage or, on the last, the head's values for each scored token."""


class LoadedModel(ABC):
    """This rank's part of a model, on its device. Every rank calls each method."""

    chunks: Sequence[Chunk]
    config: "TransformerConfig"  # for Megatron's schedule and optimizer
    cost: Cost  # by which a step's work is balanced over the data-parallel ranks
    reaches_every_parameter: bool  # whether each backward pass gives all of them a gradient, even an idle expert
    has_parallel_linears: bool  # whether its matrices are fused and sharded as in Megatron's linear layers
    sharded: ShardedModel | None = None  # if FSDP2 shards its weights

    @property
    def modules(self) -> list[torch.nn.Module]:
        """The `chunks`, typed as torch modules."""
        return cast(list[torch.nn.Module], self.chunks)

    @abstractmethod
    def load_weights(self, trains: bool, read_trained: bool) -> None:
        """Reads the weights, and agrees with the other ranks on the kernels. Any adapter must have been added.

        A model that ``trains`` gets an optimizer next. Without ``read_trained``, a checkpoint fills its `weights`.
        """

    @abstractmethod
    def generate(self, prompts: Sequence[np.ndarray], limit: int, stops: Collection[int]) -> list[list[int]]:
        """Returns up to ``limit`` greedy tokens after each prompt. The longest prompt must come first.

        A reply may go on after its stop token, until every reply has one.
        """

    @abstractmethod
    def take_expert_load(self) -> float | None:
        """Returns the busiest expert's tokens over the mean since the last call, or None if they are not counted."""
