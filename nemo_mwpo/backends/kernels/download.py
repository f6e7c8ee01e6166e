"""Copies a tensor to host memory, so that waiting for it does not wait for the kernels that are queued after it."""

from collections.abc import Callable

import torch
from torch import Tensor


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts the copy, and returns a function that waits for it and returns it.

    Only CUDA copies in the background. On another device, that function makes the copy.
    """
    if not tensor.is_cuda:
        return tensor.cpu
    copy = tensor.to("cpu", non_blocking=True)  # torch pins its memory.
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait
