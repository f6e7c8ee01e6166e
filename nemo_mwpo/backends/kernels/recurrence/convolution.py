"""The short causal convolution of a recurrent layer, with its SiLU, along the edges of a prefix tree.

Each edge gets a copy of its history, the inputs just before it, and the result is convolved as one long sequence.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from nemo_mwpo.backends.kernels.fusion import fusable
from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.backends.kernels.routing import SelectRows
from nemo_mwpo.backends.kernels.upload import upload


class _Rows(NamedTuple):
    """Row indices. The source is the roots' histories and then the tokens."""

    with_histories: Tensor  # the source's rows for each edge's history and tokens
    outputs: Tensor  # the rows of the convolved sequence that belong to a token
    final_histories: Tensor  # [edges of the last level, history]: the source's rows that end each


def convolve_edges(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, edges: Edges, histories: Tensor | None, block: int
) -> tuple[Tensor, Tensor]:
    """Returns the outputs for ``inputs``, ``[tokens, ...channels]``, and the histories after the last level's edges.

    ``weight`` is ``[channels, taps]``. ``histories``, ``[roots, taps - 1, ...channels]``, are zero by default. The work
    is done on ``block`` tokens at a time.
    """
    history = weight.size(1) - 1
    if histories is None:
        histories = inputs.new_zeros(len(edges.levels[0].lengths), history, *inputs.shape[1:])
    rows = edges.cached(_rows, history, inputs.device)
    source = torch.cat([histories.flatten(0, 1), inputs])
    sequence = SelectRows.apply(source.flatten(1), rows.with_histories)
    taps = weight.T.float().contiguous()
    outputs = _Convolution.apply(sequence, taps, None if bias is None else bias.float(), block)
    return outputs.index_select(0, rows.outputs).view(inputs.shape), source.detach()[rows.final_histories]


def _rows(edges: Edges, history: int, device: torch.device) -> _Rows:
    roots = len(edges.levels[0].lengths)
    histories = list(np.arange(roots * history).reshape(roots, history))
    start = roots * history
    rows, is_token = [], []
    for level in edges.levels:
        before = [histories[parent] for parent in level.parents] or histories
        histories = []
        for earlier, length in zip(before, level.lengths, strict=True):
            rows.append(np.r_[earlier, start : start + length])
            is_token.append(np.arange(history + length) >= history)
            histories.append(rows[-1][length:])  # An edge that is shorter than a history passes on some of its own.
            start += length
    outputs = np.flatnonzero(np.concatenate(is_token)) - history
    return _Rows(*(upload(index, device) for index in (np.concatenate(rows), outputs, np.stack(histories))))


class _Convolution(torch.autograd.Function):
    """Computes `convolve` in blocks of rows, so that its float32 temporaries stay small. It saves only the inputs."""

    @staticmethod
    def forward(ctx: Any, sequence: Tensor, taps: Tensor, bias: Tensor | None, block: int) -> Tensor:
        ctx.save_for_backward(sequence, taps, bias)
        ctx.block = block
        history = len(taps) - 1
        starts = range(0, len(sequence) - history, block)
        return torch.cat([convolve(sequence[start : start + block + history], taps, bias) for start in starts])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        sequence, taps, bias = ctx.saved_tensors
        grad_sequence, grad_taps, grad_bias = map(torch.zeros_like, (sequence, taps, taps[0]))
        for start in range(0, len(grad_output), ctx.block):
            rows = slice(start, start + ctx.block + len(taps) - 1)
            grads = convolve_backward(sequence[rows], taps, bias, grad_output[start : start + ctx.block])
            for total, grad in zip((grad_sequence[rows], grad_taps, grad_bias), grads, strict=True):
                total.add_(grad)
        return grad_sequence, grad_taps, None if bias is None else grad_bias, None


@fusable
def convolve(sequence: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves ``[history + tokens, channels]`` with float32 ``[history + 1, channels]`` taps, and applies SiLU."""
    return silu(_sum_taps(sequence.float(), taps, bias), inplace=True).to(sequence.dtype)


@fusable
def convolve_backward(
    sequence: Tensor, taps: Tensor, bias: Tensor | None, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the three arguments of `convolve`."""
    upcast, history = sequence.float(), len(taps) - 1
    grad = torch.ops.aten.silu_backward(grad_output.float(), _sum_taps(upcast, taps, bias))
    grad_taps = torch.stack([(grad * upcast[tap : tap + grad.size(0)]).sum(0) for tap in range(len(taps))])
    grad_sequence = _sum_taps(pad(grad, (0, 0, history, history)), taps.flip(0), None)
    return grad_sequence.to(sequence.dtype), grad_taps, grad.sum(0)


def _sum_taps(sequence: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    tokens = sequence.size(0) - len(taps) + 1
    total = sequence[:tokens] * taps[0] if bias is None else torch.addcmul(bias, sequence[:tokens], taps[0])
    for tap in range(1, len(taps)):
        total.addcmul_(sequence[tap : tap + tokens], taps[tap])
    return total
