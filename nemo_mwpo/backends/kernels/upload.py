"""Copies values from host memory to a device without waiting for the device."""

import torch
from torch import Tensor


def upload(values: object, device: torch.device) -> Tensor:
    """Returns ``values``, an array or a tensor, as a tensor on ``device``.

    A blocking copy waits for all queued kernels. So may a non-blocking one, unless its source is in pinned memory.
    """
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type in ("cuda", "npu"):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)
