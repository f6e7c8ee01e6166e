"""Operations that copy a row several times, such as the permute and unpermute of an MoE layer.

They have their own backward passes, since autograd would sum the copies' gradients in half precision, or keep the rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class SelectRows(torch.autograd.Function):
    """Computes ``rows.index_select(0, index)``, and sums the gradients of a repeated row in float32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        grad_fp32 = grad_output.float()
        return grad_fp32.new_zeros(ctx.shape).index_add_(0, ctx.index, grad_fp32).to(grad_output.dtype), None


class Permute(torch.autograd.Function):
    """Permutes ``[tokens, hidden]`` to ``[tokens × top-k, hidden]``: a row for each routed token, sorted by expert.

    ``order``, ``[tokens × top-k]``, sorts the router's flattened choices by expert, and ``inverse_order``,
    ``[tokens, top-k]``, is its inverse. With both, no pass has to scatter, so all are deterministic on a GPU.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse_order: Tensor) -> Tensor:
        ctx.inverse_order = inverse_order
        return tokens.index_select(0, order // inverse_order.size(1))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return embedding_bag(ctx.inverse_order, grad_output, mode="sum"), None, None


class Unpermute(torch.autograd.Function):
    """Undoes `Permute`: sums each token's rows, giving ``[tokens, hidden]``."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse_order: Tensor) -> Tensor:
        ctx.order, ctx.top_k = order, inverse_order.size(1)
        return embedding_bag(inverse_order, rows, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return grad_output.index_select(0, ctx.order // ctx.top_k), None, None


class Reorder(torch.autograd.Function):
    """Computes ``rows.index_select(0, order)``, where one of the two orders is `inverse_of` the other.

    Rows of padding get arbitrary values or gradients, which the caller must drop.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse_order: Tensor) -> Tensor:
        ctx.inverse_order = inverse_order
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return grad_output.index_select(0, ctx.inverse_order), None, None


def inverse_of(order: Tensor, rows: int) -> Tensor:
    """Returns the place in ``order`` of each of ``rows`` rows. A row that it leaves out is padding, and gets 0."""
    return order.new_zeros(rows).index_copy_(0, order, torch.arange(len(order), device=order.device))
