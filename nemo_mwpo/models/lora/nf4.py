"""Quantises frozen matrices to QLoRA's 4-bit NormalFloat (arXiv:2305.14314), in bitsandbytes' format.

A block is 64 consecutive inputs of one output, with a float32 scale. It never spans two rows, so a matrix quantises to
the same numbers whether it is fused with others, stacked with other experts, transposed or sharded.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from nemo_mwpo.errors import UserError
from nemo_mwpo.models.lora.adapter import Parameter
from nemo_mwpo.patches.bitsandbytes_import import import_bitsandbytes

NAME = "nf4"
BLOCK = 64
_CODE_BYTES, _SCALE_BYTES = BLOCK // 2, 4  # of a block
_BLOCKS_AT_ONCE = 1 << 13  # The float32 temporaries stay small, however large the matrix is.


@functools.cache
def library() -> ModuleType:
    """Returns ``bitsandbytes.functional``, or raises `UserError` if it is not installed."""
    try:
        return import_bitsandbytes().functional
    except ImportError as error:
        raise UserError(
            f"A 4-bit base (lora.quantize={NAME}) needs bitsandbytes, which cannot be imported ({error}). "
            'Run `pip install ".[nf4]"`.'
        ) from error


def can_quantise(parameter: Parameter) -> bool:
    """Returns whether the parameter is a linear layer of a block, is no part of a router, and has whole blocks."""
    is_in_router = re.search(r"\.(router|gate)\.", parameter.name)
    return parameter.is_linear and not is_in_router and parameter.sizes[2] % BLOCK == 0


def packed_bytes(shape: Sequence[int]) -> int:
    """Returns the length of `Quantised.packed` for a tensor of this shape."""
    return math.prod(shape) // BLOCK * (_CODE_BYTES + _SCALE_BYTES)


@dataclass(frozen=True)
class Quantised:
    """A matrix, ``[outputs, inputs]``, or stacked experts, ``[experts, outputs, inputs]``, in 4 bits."""

    packed: Tensor  # uint8 [bytes]: the codes of all blocks, and then their scales
    shape: tuple[int, ...]

    def dequantise(self, dtype: torch.dtype, expert: int | None = None) -> Tensor:
        """Returns the values, or only those of one ``expert``, on the device of `packed`."""
        codes, scales = self._blocks()
        shape = self.shape
        if expert is not None:
            codes, scales = (tensor.unflatten(0, (shape[0], -1))[expert] for tensor in (codes, scales))
            shape = shape[1:]
        rows = torch.Size([math.prod(shape[:-1]), shape[-1]])
        state = library().QuantState(scales, rows, blocksize=BLOCK, quant_type=NAME, dtype=dtype)
        return library().dequantize_4bit(codes.view(-1, 1), state).view(shape)

    def _blocks(self) -> tuple[Tensor, Tensor]:
        """Returns views of the codes, uint8 ``[blocks, 32]``, and of the scales, float32 ``[blocks]``."""
        end = math.prod(self.shape) // 2
        return self.packed[:end].view(-1, _CODE_BYTES), self.packed[end:].view(torch.float32)


def quantise(stored: Tensor) -> Quantised:
    """Quantises values as they are stored, on the CPU, so that no run's precision or device changes the result.

    The bytes are those of bitsandbytes' ``quantize_4bit`` on a CPU, whose binary search would take five times as long.
    """
    levels = library().get_4bit_type(NAME, device="cpu")
    midpoints = ((levels[:-1] + levels[1:]) / 2).tolist()
    result = Quantised(torch.empty(packed_bytes(stored.shape), dtype=torch.uint8), tuple(stored.shape))
    pieces = (tensor.split(_BLOCKS_AT_ONCE) for tensor in (stored.reshape(-1, BLOCK), *result._blocks()))
    for values, codes, scales in zip(*pieces, strict=True):
        values = values.float()
        scales.copy_(values.abs().amax(1))
        scaled = values * (1 / scales.clamp(min=1e-38))[:, None]
        # A value's code is the number of midpoints below it. Comparing into floats is faster than into bools.
        counts, is_above = torch.zeros_like(scaled), torch.empty_like(scaled)
        for midpoint in midpoints:
            counts += torch.gt(scaled, midpoint, out=is_above)
        codes.copy_(counts[:, 1::2].add(counts[:, ::2], alpha=16))
    return result
