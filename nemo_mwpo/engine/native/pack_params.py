"""Carries a pack's layout to the layers."""

from dataclasses import dataclass
from typing import NamedTuple

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nemo_mwpo.backends import Segments
from nemo_mwpo.backends.kernels.cached_attention import KVCache
from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.backends.kernels.recurrence.state_cache import StateCache
from nemo_mwpo.engine.native.rope import Angles


class KeptRows(NamedTuple):
    rows: Tensor  # places in the pack
    segments: Segments  # with only those rows as queries


@dataclass(kw_only=True)
class PackParams(PackedSeqParams):
    """What the layers need to know of a pack. Megatron passes it to each layer, also when it recomputes one."""

    segments: Segments
    uses: Tensor  # [tokens]: how often each token counts in the expert load; see `Pack.uses`
    angles: tuple[Angles, Angles]  # RoPE's, for full-attention layers and for sliding-window layers
    query_scales: Tensor | None  # [tokens, 1, 1]; see `Architecture.query_growth`
    edges: Edges | None = None  # only for recurrent layers, outside generation
    last_layer: KeptRows | None = None  # If set, the model's last layer computes only keys and values for other rows.
    # Only in generation, where tokens are not split over the context-parallel ranks
    cache: KVCache | None = None
    states: StateCache | None = None
