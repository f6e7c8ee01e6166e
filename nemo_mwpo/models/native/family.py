"""Defines `Family`, which says how a model type differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nemo_mwpo.json_type import Json

LayerRule = Callable[[Json, int], bool]  # takes a config and a layer's number


@dataclass(frozen=True)
class Family:
    """How to read the config and the checkpoints of one ``model_type``."""

    class_name: str
    defaults: Json = field(default_factory=dict)  # transformers' own, where config.json is silent
    read: Callable[[Json], Json] = lambda config: {}  # returns the family's own fields of `Architecture`
    has_window: LayerRule = lambda config, layer: False  # whether a layer has the sliding window
    # Maps a config key to the layers that have biases if it is true: "qkv", "output" or "mlp".
    biases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    respell: Callable[[Json], Json] = lambda config: {}  # returns Llama's keys for settings that it spells otherwise
    # Whether transformers 4.46 and NeMo may meet it. An export's config is then spelt for both 4 and 5.
    is_for_transformers_4: bool = True
    partial_rope: bool = False  # whether transformers follows partial_rotary_factor

    qkv_bias: bool = False  # whatever the config says
    qk_norm: str | None = None  # over each "head", or the "whole" projection
    # The names of the norms before and after attention, and before and after the MLP
    norms: tuple[str | None, ...] = ("input", None, "post_attention", None)
    zero_centered: bool = False  # A norm's gain is 1 + its weight.

    # Maps a module of its checkpoints to our modules, whose rows it holds one after another.
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)  # our spelling in a tensor's name, and transformers 5's
    saved_as: Mapping[str, str] = field(default_factory=dict)  # transformers 5's spelling, and that on the hub
