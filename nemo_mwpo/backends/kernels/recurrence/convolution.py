"""The short causal convolution of a recurrent layer, with its SiLU, along the edges of a prefix tree.

The edges are read as one long sequence, in which each comes after its history: the inputs just before it in the tree.
That sequence is gathered and convolved a block at a time, so it is never whole in memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from nemo_mwpo.backends.kernels.fusion import fusable
from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.backends.kernels.upload import upload


class _Block(NamedTuple):
    rows: Tensor  # of the inputs, for this part of the sequence
    zeros: Tensor | None  # the places in that part that lie before a root, and are zero instead
    kept: Tensor  # the rows of its convolution that belong to a token
    tokens: slice  # those tokens, among all edges'

    def gather(self, inputs: Tensor) -> Tensor:
        sequence = inputs.index_select(0, self.rows).flatten(1)
        return sequence if self.zeros is None else sequence.index_fill_(0, self.zeros, 0)


def convolve_edges(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    edges: Edges,
    histories: Tensor | None,
    sizes: Sequence[int],
    block: int,
) -> tuple[Sequence[Tensor], Tensor]:
    """Convolves a pack's ``inputs``, ``[tokens, groups, channels]``, with ``weight``, ``[groups × channels, taps]``.

    Returns the outputs in the order of the edges, split into channels of ``sizes``, and the histories after the last
    level's edges. The roots' ``histories``, ``[roots, taps - 1, groups, channels]``, are zero by default.
    """
    if histories is not None:
        inputs = torch.cat([inputs, histories.flatten(0, 1)])
    blocks, final_rows = edges.cached(_blocks, weight.size(1) - 1, histories is not None, block, inputs.device)
    taps = weight.T.float().contiguous()
    outputs = _Convolution.apply(inputs, taps, None if bias is None else bias.float(), blocks, sizes)
    return outputs, inputs.detach()[final_rows] * (final_rows >= 0)[..., None, None]


def _blocks(
    edges: Edges, history: int, has_histories: bool, size: int, device: torch.device
) -> tuple[list[_Block], Tensor]:
    """Returns the blocks, and the rows that end each edge of the last level."""
    rows, is_token, final_rows = _sequence(edges, history, has_histories)
    blocks, done = [], 0
    for start in range(0, len(rows) - history, size):
        part = rows[start : start + size + history]
        zeros, kept = np.flatnonzero(part < 0), np.flatnonzero(is_token[start + history : start + size + history])
        on_device = upload(part.clip(0), device), upload(zeros, device) if len(zeros) else None, upload(kept, device)
        blocks.append(_Block(*on_device, slice(done, done + len(kept))))
        done += len(kept)
    return blocks, upload(final_rows, device)


def _sequence(edges: Edges, history: int, has_histories: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the inputs' row for each place in the sequence, or -1 for zeros; which are tokens; and the final rows."""
    roots = len(edges.levels[0].lengths)
    given = len(edges.places) + np.arange(roots * history).reshape(roots, history)
    histories = list(given if has_histories else np.full_like(given, -1))
    rows, is_token, start = [], [], 0
    for level in edges.levels:
        before = [histories[parent] for parent in level.parents] or histories
        histories = []
        for earlier, length in zip(before, level.lengths, strict=True):
            rows.append(np.concatenate([earlier, edges.places[start : start + length]]))
            is_token.append(np.arange(history + length) >= history)
            histories.append(rows[-1][length:])  # An edge that is shorter than a history passes on some of its own.
            start += length
    return np.concatenate(rows), np.concatenate(is_token), np.stack(histories)


class _Convolution(torch.autograd.Function):
    """Computes `convolve` on each block. It saves only its inputs."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, taps: Tensor, bias: Tensor | None, blocks: list[_Block], sizes: list[int]
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(inputs, taps, bias)
        ctx.blocks = blocks
        outputs = tuple(inputs.new_empty(blocks[-1].tokens.stop, inputs.size(1), size) for size in sizes)
        for block in blocks:
            convolved = convolve(block.gather(inputs), taps, bias).unflatten(1, inputs.shape[1:])
            for output, part in zip(outputs, convolved.split(sizes, 2), strict=True):
                torch.index_select(part, 0, block.kept, out=output[block.tokens])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None, None]:
        inputs, taps, bias = ctx.saved_tensors
        grad_inputs = taps.new_zeros(len(inputs), taps.size(1))  # in float32, since a fork's rows get many terms
        grad_taps, grad_bias = torch.zeros_like(taps), torch.zeros_like(taps[0])
        for block in ctx.blocks:
            of_tokens = torch.cat([grad[block.tokens] for grad in grad_outputs], 2).flatten(1)
            grad = of_tokens.new_zeros(len(block.rows) - len(taps) + 1, taps.size(1))
            of_rows, of_taps, of_bias = convolve_backward(
                block.gather(inputs), taps, bias, grad.index_copy_(0, block.kept, of_tokens)
            )
            if block.zeros is not None:
                of_rows.index_fill_(0, block.zeros, 0)
            grad_inputs.index_add_(0, block.rows, of_rows)
            grad_taps += of_taps
            grad_bias += of_bias
        grad_inputs = grad_inputs.view(inputs.shape).to(inputs.dtype)
        return grad_inputs, grad_taps, None if bias is None else grad_bias, None, None


@fusable
def convolve(sequence: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves ``[history + tokens, channels]`` with float32 ``[history + 1, channels]`` taps, and applies SiLU."""
    return silu(_sum_taps(sequence.float(), taps, bias), inplace=True).to(sequence.dtype)


@fusable
def convolve_backward(
    sequence: Tensor, taps: Tensor, bias: Tensor | None, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the float32 gradients of the three arguments of `convolve`."""
    upcast, history = sequence.float(), len(taps) - 1
    grad = torch.ops.aten.silu_backward(grad_output.float(), _sum_taps(upcast, taps, bias))
    grad_taps = torch.stack([(grad * upcast[tap : tap + grad.size(0)]).sum(0) for tap in range(len(taps))])
    grad_sequence = _sum_taps(pad(grad, (0, 0, history, history)), taps.flip(0), None)
    return grad_sequence, grad_taps, grad.sum(0)


def _sum_taps(sequence: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    tokens = sequence.size(0) - len(taps) + 1
    total = sequence[:tokens] * taps[0] if bias is None else torch.addcmul(bias, sequence[:tokens], taps[0])
    for tap in range(1, len(taps)):
        total.addcmul_(sequence[tap : tap + tokens], taps[tap])
    return total
