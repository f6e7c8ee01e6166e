"""Describes the larger features that a native model may have. Their fields' names are hashed into checkpoints."""

from dataclasses import dataclass

from nemo_mwpo.errors import UserError


class NotNative(UserError):
    """Raised for a model that the native layers would not compute exactly."""

    @classmethod
    def having(cls, feature: str) -> "NotNative":
        return cls(f"The model has {feature}, which the native layers do not compute.")


@dataclass(frozen=True)
class Experts:
    """The settings of a model's MoE layers."""

    count: int
    per_token: int
    size: int  # the intermediate size of each expert's MLP
    layers: tuple[int, ...]  # the MoE layers
    normalise: bool = True  # The chosen experts' routing weights are scaled to sum to 1.
    shared_size: int = 0  # the intermediate size of the shared expert, which takes every token
    shared_gate: bool = False
    # DeepSeek's router has sigmoid scores and a bias that affects only the choice, and picks from the best groups.
    groups: tuple[int, int] | None = None  # the number of groups, and how many of them are chosen
    scale: float = 1.0  # of the routing weights
    clamp: tuple[float, float] | None = None  # gpt-oss's activation: the slope of its sigmoid, and its limit


@dataclass(frozen=True)
class Latent:
    """The sizes of DeepSeek's multi-head latent attention (MLA)."""

    query_rank: int | None  # q_lora_rank
    key_rank: int  # kv_lora_rank
    plain_size: int  # qk_nope_head_dim: the part of a head that RoPE does not rotate
    value_size: int  # v_head_dim


@dataclass(frozen=True)
class KVHeads:
    """The key-value heads of an attention layer."""

    count: int
    size: int  # which is also that of its query heads
    has_values: bool = True  # Without a projection of their own, the values are the keys before their norm and RoPE.


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The settings of a model's recurrent layers, in the terms of `nemo_mwpo.backends.kernels.recurrence.scan`."""

    layers: tuple[int, ...]
    is_delta: bool  # a gated delta net, or else Mamba-2
    groups: int  # The heads of a group share their queries and keys.
    heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    conv_bias: bool = False
    step_limits: tuple[float, float] | None = None  # Mamba-2's Δ is clamped to them.
    is_stored_by_group: bool = False  # Qwen3-Next's matrices hold one group's rows of each projection, then the next's.

    @property
    def convolved(self) -> dict[str, int]:
        """The channels of the queries, keys and values."""
        keys = self.groups * self.key_size
        return {"q": keys, "k": keys, "v": self.heads * self.value_size}

    @property
    def projected(self) -> dict[str, int]:
        """Those, and the channels of the output gate z, the delta rule's strength b, and the decay a."""
        scalars = dict.fromkeys("ba" if self.is_delta else "a", self.heads)
        return self.convolved | {"z": self.heads * self.value_size} | scalars
