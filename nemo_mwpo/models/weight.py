"""Describes a trainable tensor: its Hugging Face parts, where they are stored, and how tensor parallelism splits it.

A `Weight` is a parameter as Megatron has it, such as linear_qkv. Its parts are the Hugging Face tensors that it fuses,
such as q_proj, k_proj and v_proj.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from nemo_mwpo.models.hub.lazy_tensors import Stored

Shape = tuple[int, ...]


class Kind(Enum):
    """How tensor parallelism splits a weight."""

    VOCABULARY = auto()  # split by rows, after padding to a multiple of the ranks
    # Each key-value head's queries, key and value, then the next head's; split by those heads. Ranks that share such a
    # head each have their part of its queries, of its key and of its value. A recurrence's groups are split so too.
    QKV = auto()
    COLUMN_PARALLEL = auto()  # a rank's rows of the first part, such as the gate, then its rows of the next
    ROW_PARALLEL = auto()  # split by columns, since torch stores the transpose
    WHOLE = auto()  # on every rank


@dataclass(frozen=True)
class Weight:
    """One parameter as the engine trains and saves it. It may fuse several Hugging Face tensors, its parts."""

    key: str  # as in a Megatron checkpoint, where all layers share one key
    layer: int | None
    kind: Kind
    parts: Mapping[str, Shape]  # the Hugging Face tensors that it fuses, with each projection and expert separate
    groups: int = 1  # key-value heads, or groups of recurrent heads

    @property
    def name(self) -> str:
        """The key with the layer's number. Checkpoints store it."""
        return self.key if self.layer is None else self.key.replace("layers.", f"layers.{self.layer}.")

    @property
    def split_dimension(self) -> int | None:
        """The dimension that tensor parallelism splits, or None if every rank has the whole weight."""
        return {Kind.WHOLE: None, Kind.ROW_PARALLEL: 1}.get(self.kind, 0)

    def shard(self, parts: Mapping[str, Stored], rank: int = 0, ranks: int = 1) -> Tensor:
        """Returns one tensor-parallel rank's shard, reading no more of ``parts`` than that."""
        dimension = self.split_dimension
        if dimension is None:
            return parts[next(iter(self.parts))][:]
        pieces = []
        for name, shape in self.parts.items():
            size = math.ceil(shape[dimension] / ranks)
            span = slice(rank * size, min((rank + 1) * size, shape[dimension]))
            pieces.append(parts[name][:, span] if dimension else parts[name][span])
        if self.kind is Kind.VOCABULARY:
            return torch.nn.functional.pad(pieces[0], (0, 0, 0, size - len(pieces[0])))
        if self.kind is Kind.QKV:
            groups = max(1, self.groups // ranks)
            return torch.cat([piece.unflatten(0, (groups, -1)) for piece in pieces], 1).flatten(0, 1)
        return torch.cat(pieces)

    def merge(self, shards: Sequence[Tensor]) -> dict[str, Tensor]:
        """Returns the parts by name, from the shards of all tensor-parallel ranks. A shard may be flattened."""
        first = next(iter(self.parts.values()))
        if self.kind is Kind.WHOLE:
            parts = [shards[0].view(first)]
        elif self.kind is Kind.ROW_PARALLEL:
            parts = [_concatenate([shard.view(first[0], -1) for shard in shards], 1)]
        else:
            whole = _concatenate([shard.view(-1, *first[1:]) for shard in shards], 0)
            if self.kind is Kind.VOCABULARY:
                parts = [whole[: first[0]]]
            else:
                groups = max(self.groups, len(shards)) if self.kind is Kind.QKV else len(shards)
                sizes = [shape[0] // groups for shape in self.parts.values()]
                parts = [part.flatten(0, 1) for part in whole.unflatten(0, (groups, -1)).split(sizes, 1)]
        return {name: part.clone() for name, part in zip(self.parts, parts, strict=True)}


def _concatenate(tensors: list[Tensor], dimension: int) -> Tensor:
    """Works as ``torch.cat``, but does not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dimension)


@dataclass(frozen=True)
class PartLocation:
    """Where one part of a `Weight` lies in a Hugging Face tensor, which may hold several projections or experts."""

    name: str
    shape: Shape  # of the whole stored tensor
    first: int | slice | None = None  # the expert's number, or a range of rows, in the tensor's first dimension
    rows: slice | None = None  # within that expert's matrix
    transposed: bool = False  # The matrix is transposed before ``rows`` are taken.

    @property
    def output_rows(self) -> slice:
        """The part's rows in the whole ``[outputs, inputs]`` matrix, or in its expert's."""
        if isinstance(self.first, slice):
            return self.first
        return self.rows or slice(None)

    @property
    def expert(self) -> int:
        """The part's expert in a tensor that stacks them, or else 0."""
        return self.first if isinstance(self.first, int) else 0

    def view(self, whole: Stored) -> Tensor:
        """Returns the part, given the whole tensor."""
        part = whole[:] if self.first is None else whole[self.first]
        return (part.T if self.transposed else part)[self.rows or slice(None)]
