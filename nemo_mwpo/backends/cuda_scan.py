"""Both scans in flash-linear-attention's Triton kernels. Mamba-2's is what that library calls simple GLA."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs
from nemo_mwpo.backends.kernels.upload import upload


def fla_scan(
    inputs: ScanInputs, lengths: Sequence[int], states: Tensor | None, is_delta: bool
) -> tuple[Tensor, Tensor]:
    """Is a `ScanKernel`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    query, key, value, log_decay, strength = (tensor[None] for tensor in inputs)
    starts = torch.tensor([0, *lengths]).cumsum(0)
    options = {
        "initial_state": states,
        "output_final_state": True,
        "cu_seqlens": upload(starts, value.device),
        "cu_seqlens_cpu": starts,  # Without it, the host would wait for the device.
    }
    if is_delta:
        output, states = chunk_gated_delta_rule(
            query, key, value, log_decay, strength, use_qk_l2norm_in_kernel=True, **options
        )
    else:  # This kernel has no groups.
        query, key = (x.repeat_interleave(value.size(2) // x.size(2), 2) for x in (query, key))
        value = (value * strength[..., None]).to(value.dtype)
        output, states = chunk_simple_gla(query, key, value, log_decay, scale=1.0, **options)
    return output[0], states
