"""torch's operations on a whole list of tensors in one kernel, which have only private names."""

from collections.abc import Sequence

import torch
from torch import Tensor


def scale_all(tensors: list[Tensor], factor: float) -> None:
    """Multiplies each tensor by ``factor``, in place."""
    torch._foreach_mul_(tensors, factor)


def add_all(totals: list[Tensor], terms: Sequence[Tensor]) -> None:
    """Adds each term to its total, in place."""
    torch._foreach_add_(totals, list(terms))


def largest_magnitudes(tensors: list[Tensor]) -> list[Tensor]:
    """Returns each tensor's largest absolute value, as a scalar tensor."""
    return list(torch._foreach_norm(tensors, torch.inf))


def l2_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Returns each tensor's Euclidean norm, as a scalar tensor."""
    return list(torch._foreach_norm(tensors))
