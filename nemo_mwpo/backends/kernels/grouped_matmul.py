"""One matmul for all the experts of an MoE layer. Their token counts stay on the device, so the CPU never waits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_mwpo.backends.kernels.main_grads import claim_main_grad
from nemo_mwpo.backends.kernels.self_check import agree, isolated_autograd
from nemo_mwpo.patches.torch_foreach import add_all

# Takes ``left``, ``right`` and ``ends``, as ``torch._grouped_mm`` does. ``ends``, int32 ``[experts]``, says where each
# expert's rows end. It computes ``[rows, k] @ [experts, k, n]`` as ``[rows, n]``, and ``[m, rows] @ [rows, n]`` as
# ``[experts, m, n]``.
GroupedKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
ALIGNMENT = 8  # The kernels need sizes and addresses that are multiples of 16 bytes.


def suits_grouping(weight: Tensor, experts: int) -> bool:
    """Returns whether the devices' kernels take ``experts`` weights like ``weight``."""
    return weight.dtype == torch.bfloat16 and all(size % ALIGNMENT == 0 for size in weight.shape) and experts < 1024


def zeroing_empty_groups(kernel: GroupedKernel) -> GroupedKernel:
    """Mends a kernel that leaves the weight gradient of an expert without rows unwritten."""

    def mended(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        output = kernel(left, right, ends)
        if output.dim() == 3:
            output.masked_fill_((ends == pad(ends[:-1], (1, 0)))[:, None, None], 0)
        return output

    return mended


class GroupedMatmul(torch.autograd.Function):
    """Multiplies ``[rows, in]`` rows, sorted by expert, by each expert's ``[out, in]`` weight, giving ``[rows, out]``.

    The weights' gradients are added straight to their ``main_grad``.
    """

    @staticmethod
    def forward(ctx: Any, kernel: GroupedKernel, rows: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        trains_weights = ctx.needs_input_grad[3]
        ctx.save_for_backward(rows if trains_weights else None, ends)
        ctx.kernel, ctx.weights = kernel, weights
        return kernel(rows, _stacked(weights).mT, ends)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, ends = ctx.saved_tensors
        weights = ctx.weights
        grad_output = grad_output.contiguous()
        if rows is not None:
            main_grads = [claim_main_grad(weight) for weight in weights]
            # With the operands in these memory layouts, the kernel takes any number of rows for an expert.
            grad_weights = ctx.kernel(grad_output.T, rows, ends)  # [experts, out, in]
            stacked_main_grads = _stacked_view(main_grads)
            if stacked_main_grads is None:
                add_all(main_grads, grad_weights.unbind())
            else:
                stacked_main_grads.add_(grad_weights)
        grad_rows = ctx.kernel(grad_output, _stacked(weights), ends)
        return None, grad_rows, None, *[None] * len(weights)


class StackedMatmul(torch.autograd.Function):
    """Computes `GroupedMatmul` with one ``[experts, out, in]`` tensor, whose gradient goes to autograd."""

    @staticmethod
    def forward(ctx: Any, kernel: GroupedKernel, rows: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, ends, weights)
        ctx.kernel = kernel
        return kernel(rows, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor, None, Tensor]:
        rows, ends, weights = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        return None, ctx.kernel(grad_output, weights, ends), None, ctx.kernel(grad_output.T, rows, ends)


def matches_loop(kernel: GroupedKernel, device: torch.device) -> bool:
    """Returns whether `GroupedMatmul` agrees with a loop over the experts, in the output and in every gradient.

    The check has odd token counts, and weights with gaps between them in memory. An expert without tokens must get a
    zero gradient, whatever the memory or the multiprocessor held before, so there are more experts than a GPU has
    multiprocessors.
    """
    counts = [130, *[5, 0, 9] * 100]
    generator = torch.Generator().manual_seed(0)
    rows, grad_output, buffer = (
        torch.randn(shape, generator=generator).to(device, torch.bfloat16)
        for shape in ((sum(counts), 32), (sum(counts), 64), (len(counts), 2, 64, 32))
    )
    weights = [weight.requires_grad_() for weight in buffer[:, 0]]
    main_grads = torch.zeros(len(counts), 64, 32, device=device)
    for weight, main_grad in zip(weights, main_grads, strict=True):
        vars(weight)["main_grad"] = main_grad
    with isolated_autograd():
        rows_by_expert = rows.requires_grad_().split(counts)
        expected = torch.cat([part @ weight.T for part, weight in zip(rows_by_expert, weights, strict=True)])
        grad_rows, *grad_weights = torch.autograd.grad(expected, [rows, *weights], grad_output)
        ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
        found = GroupedMatmul.apply(kernel, rows, ends, *weights)
        torch.full_like(main_grads, torch.nan, dtype=rows.dtype)  # The allocator hands this memory out next.
        found.backward(grad_output)
    return agree([found, rows.grad, main_grads], [expected, grad_rows, torch.stack(grad_weights).float()])


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    """Returns the weights as ``[experts, out, in]``, without a copy if possible."""
    view = _stacked_view(weights)
    return torch.stack(tuple(weights)) if view is None else view


def _stacked_view(matrices: Sequence[Tensor]) -> Tensor | None:
    """Returns one view of all the matrices if they are evenly spaced in one buffer, as is usual in Megatron."""
    first, last = matrices[0], matrices[-1]
    start, storage = first.storage_offset(), first.untyped_storage()
    step = (last.storage_offset() - start) // max(1, len(matrices) - 1)
    if step <= 0 or step % ALIGNMENT or start % ALIGNMENT:
        return None
    for number, matrix in enumerate(matrices):
        if matrix.storage_offset() != start + number * step or matrix.untyped_storage() is not storage:
            return None
    return first.as_strided((len(matrices), *first.shape), (step, *first.stride()))
