"""Sums each response's token log-probabilities, over the context-parallel ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nemo_mwpo.cluster.collectives import Group, all_reduce


class _AllReduceForward(torch.autograd.Function):
    """An all-reduce whose backward is the identity.

    Every rank goes on to compute the same loss from the sum, so each already holds the whole gradient.
    Reducing again on the way back would multiply it by the group's size.
    """

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return all_reduce(part.clone(), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def response_sums(values: Tensor, counts: Sequence[int], group: Group) -> tuple[Tensor, Tensor]:
    """Returns each response's sums (float32, ``[pairs, 2, rows]``) and number of tokens (int64, ``[pairs, 2]``).

    ``values`` is ``[rows, this rank's scored tokens]``, one response after another, and ``counts[i]`` of the tokens
    belong to response i. ``group`` is the context-parallel group. Tensor-parallel ranks hold the same tokens, and must
    not be in it.
    """
    # Unlike index_add, a plain sum is deterministic on a GPU, so equal weights give a margin of exactly zero.
    sums = [part.sum(1) for part in values.float().split(list(counts) or [0], 1)]
    # An empty micro-batch must still take part in the backward pass, so it sums an empty part and then drops it.
    parts = torch.stack(sums)[: len(counts)]
    tokens = torch.tensor(counts, dtype=torch.int64).to(values.device, non_blocking=True)
    return _AllReduceForward.apply(parts, group).view(-1, 2, len(values)), all_reduce(tokens, group).view(-1, 2)
