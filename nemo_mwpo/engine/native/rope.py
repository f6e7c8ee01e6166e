"""RoPE's angles at any positions, with linear, Llama 3, YaRN and LongRoPE scaling, or Gemma 4's proportional form.

Megatron's own RoPE always counts from the start of the sequence, so it cannot take a pack's positions.
"""

import math

import torch
from torch import Tensor

from nemo_mwpo.json_type import Json
from nemo_mwpo.models.native.architecture import LLAMA3_SCALING, ORIGINAL_CONTEXT, Architecture
from nemo_mwpo.models.native.readers import yarn_mscale

Angles = tuple[Tensor, Tensor]  # cosines and sines, each [tokens, 1, rotary size / 2]


class Rope:
    """Holds the scaled frequencies, and computes the angles from them."""

    def __init__(
        self, model: Architecture, head_size: int, base: float, scaling: Json | None, device: torch.device
    ) -> None:
        scaling = scaling or {"rope_type": "linear"}
        factor = scaling.get("factor") or model.positions / scaling.get(ORIGINAL_CONTEXT, model.positions)
        rotary_size = int(head_size * model.rope_share)
        unscaled = 1 / base ** (torch.arange(0, rotary_size, 2).float() / rotary_size)
        if scaling["rope_type"] == "proportional":  # The lowest frequencies do not rotate.
            unscaled[int(scaling["share"] * rotary_size // 2) :] = 0
        if scaling["rope_type"] == "longrope":
            tables = [unscaled / torch.tensor(scaling[name]) for name in ("short_factor", "long_factor")]
        else:
            # Low frequencies are divided by the factor, high ones are kept, and those between are blended.
            kept = _unscaled_share(scaling, unscaled, base)
            tables = [(1 - kept) * unscaled / factor + kept * unscaled]
        self.frequencies = torch.stack(tables).to(device)  # [1, or 2 with LongRoPE, rotary size / 2]
        self.attention_factor = _attention_factor(scaling, factor)
        self.long_threshold = model.rope_switch  # LongRoPE uses its second table for sequences longer than this.

    def __call__(self, positions: Tensor, sequence_lengths: Tensor) -> Angles:
        """Returns the angles for each token's position and the length of its sequence, both ``[tokens]``."""
        frequencies = self.frequencies
        if self.long_threshold:
            frequencies = frequencies[(sequence_lengths > self.long_threshold).long()]
        angles = (positions.float()[:, None] * frequencies)[:, None]
        return angles.cos() * self.attention_factor, angles.sin() * self.attention_factor


def _attention_factor(scaling: Json, factor: float) -> float:
    """Returns the factor by which YaRN and LongRoPE multiply the cosines and sines."""
    if scaling["rope_type"] == "longrope":
        default = math.sqrt(1 + math.log(max(1, factor)) / math.log(scaling[ORIGINAL_CONTEXT]))
    elif scaling["rope_type"] == "yarn":
        mscale, mscale_all_dim = scaling.get("mscale"), scaling.get("mscale_all_dim")
        if not (mscale and mscale_all_dim):
            mscale, mscale_all_dim = 1, 0
        default = yarn_mscale(factor, mscale) / yarn_mscale(factor, mscale_all_dim)
    else:
        return 1.0
    return scaling.get("attention_factor") or default


def _unscaled_share(scaling: Json, frequencies: Tensor, base: float) -> Tensor:
    """Returns a weight for each frequency, from 0 (divided by the scaling factor) to 1 (left as it is)."""
    if scaling["rope_type"] == "llama3":
        _, low, high, context = (scaling[name] for name in LLAMA3_SCALING)
        return ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    if scaling["rope_type"] != "yarn":
        return torch.zeros_like(frequencies)
    count = len(frequencies)

    def index_of(rotations: float) -> float:
        """Returns the index of the frequency that makes this many rotations within the original context."""
        return count * math.log(scaling[ORIGINAL_CONTEXT] / (2 * math.pi * rotations), base)

    low = index_of(scaling.get("beta_fast") or 32)
    high = index_of(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    return 1 - ((torch.arange(count) - low) / (high - low or 0.001)).clamp(0, 1)
