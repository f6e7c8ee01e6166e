"""Reads the settings that decide what a native model computes from its Hugging Face config, and writes them back."""

from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Annotated, get_args, get_origin

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.features import Experts, KVHeads, Latent, NotNative, Recurrence
from nemo_mwpo.models.native.multimodal import MULTIMODAL, text_config
from nemo_mwpo.models.native.readers import refuse

LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# The context length before RoPE scaling
ORIGINAL_CONTEXT = "original_max_position_embeddings"
_DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "sliding_window": None}
_ROPE_TYPES = ("linear", "llama3", "longrope", "yarn")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
# Checkpoint format 1 hashes these even at their defaults. The fields without a default must not get one.
_ALWAYS_HASHED = ("rope_scaling", "sliding_window")
# Existing checkpoints hold digests that leave these out, even for models that have them.
_NEVER_HASHED = ("full_layers", "padding_id")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything but the weights that decides what a native model computes.

    A field that every family has is annotated with its name in config.json. The fields' names are hashed into
    checkpoints, and so must not change.
    """

    family: Annotated[str, "model_type"]
    layers: Annotated[int, "num_hidden_layers"]
    hidden_size: Annotated[int, "hidden_size"]
    ffn_size: Annotated[int, "intermediate_size"]
    heads: Annotated[int, "num_attention_heads"]
    kv_heads: Annotated[int, "num_key_value_heads"]
    head_size: Annotated[int, "head_dim"]  # with MLA, only the part that RoPE rotates
    vocabulary: Annotated[int, "vocab_size"]
    positions: Annotated[int, "max_position_embeddings"]
    norm_epsilon: Annotated[float, "rms_norm_eps"]
    tied: Annotated[bool, "tie_word_embeddings"]
    rope_base: Annotated[float, "rope_theta"]
    rope_scaling: Annotated[Json | None, "rope_scaling"] = None
    sliding_window: Annotated[int | None, "sliding_window"] = None
    full_layers: tuple[int, ...] = ()  # the layers without the sliding window
    layers_without_rope: tuple[int, ...] = ()
    window_rope_base: float | None = None  # for the sliding-window layers, which then have no RoPE scaling
    rope_share: float = 1.0  # the fraction of each head that RoPE rotates
    rope_in_pairs: bool = False  # RoPE rotates adjacent elements (interleaved), not the two halves.
    # Llama 4's (β, length): a query at the position p is multiplied by 1 + β · log(1 + p // length).
    query_growth: tuple[float, int] | None = None
    full_heads: KVHeads | None = None  # of the layers without the sliding window, if theirs are others
    skips_qk_norm: bool = False  # although its family has one
    value_norm: bool = False  # an RMSNorm without a weight, on each head's values
    attention_gate: bool = False  # Each query head has a second half, whose sigmoid multiplies the head's output.
    activation: str = "silu"  # "silu" and "gelu_tanh" are gated, and "relu2" is not.
    biases: tuple[str, ...] = ()  # any of "qkv", "output" and "mlp"
    padding_id: int | None = None  # Its embedding gets no gradient as an input.
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # by default, 1 / sqrt(head size)
    residual_scale: float = 1.0
    layer_scales: bool = False  # A stored constant multiplies each layer's output.
    logit_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    sinks: bool = False  # gpt-oss's attention sinks
    latent: Latent | None = None
    experts: Experts | None = None
    experts_beside_mlp: bool = False  # Gemma 4's MoE layers keep their MLP, and have norms around both.
    expert_latent_size: int | None = None  # Nemotron 3 projects a token down to it for the experts, and back up.
    recurrence: Recurrence | None = None
    # A layer has a mixer, which is attention or a recurrence, and then an MLP or experts. Nemotron's have only one.
    layers_without_mixer: tuple[int, ...] = ()
    layers_without_mlp: tuple[int, ...] = ()
    multimodal: str | None = None  # the ``model_type`` of the model that this is the text model of

    def identity(self) -> Json:
        """Returns the fields that a model's digest hashes.

        A field at its default is left out, so that adding a field keeps the digests in existing checkpoints valid.
        """
        defaults = {field.name: field.default for field in fields(self) if field.name not in _ALWAYS_HASHED}
        values = {name: value for name, value in asdict(self).items() if name not in _NEVER_HASHED}
        return {name: value for name, value in values.items() if value != defaults.get(name, MISSING)}

    @property
    def context(self) -> int:
        """The longest sequence that attention without a window computes exactly."""
        return min(self.positions, self.sliding_window or self.positions)

    @property
    def rope_switch(self) -> int | None:
        """The length beyond which LongRoPE gives a whole sequence other frequencies, or None without LongRoPE."""
        scaling = self.rope_scaling or {}
        return scaling[ORIGINAL_CONTEXT] if scaling.get("rope_type") == "longrope" else None

    def window(self, layer: int) -> int | None:
        """Returns the size of the layer's sliding window, or None if it has full attention."""
        return None if layer in self.full_layers else self.sliding_window

    @property
    def qk_norm(self) -> str | None:
        """Whether queries and keys have a norm over each "head", over the "whole" projection, or none."""
        return None if self.skips_qk_norm else FAMILIES[self.family].qk_norm

    @property
    def is_gated(self) -> bool:
        """Whether the MLPs and experts have a gate projection."""
        return self.activation != "relu2"

    def attention_in(self, layer: int) -> KVHeads | None:
        """Returns the layer's key-value heads, or None if it has no attention."""
        if layer in self.layers_without_mixer or self.recurrence_in(layer):
            return None
        return self.full_heads if self.full_heads and not self.window(layer) else KVHeads(self.kv_heads, self.head_size)

    def recurrence_in(self, layer: int) -> Recurrence | None:
        return self.recurrence if self.recurrence and layer in self.recurrence.layers else None

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def has_mlp(self, layer: int) -> bool:
        """Returns whether the layer has a dense MLP, other than a shared expert."""
        return layer not in self.layers_without_mlp and (self.experts_beside_mlp or not self.experts_in(layer))

    @property
    def prunes_last_layer(self) -> bool:
        """Whether the last layer can leave out unscored tokens. A recurrence needs them, and experts count them."""
        last = self.layers - 1
        return self.attention_in(last) is not None and self.experts_in(last) is None

    def norms_in(self, layer: int) -> tuple[str | None, ...]:
        """Returns `Family.norms`, without those around a part that the layer lacks."""
        norms = FAMILIES[self.family].norms
        around_mixer = (None, None) if layer in self.layers_without_mixer else norms[:2]
        return around_mixer + ((None, None) if layer in self.layers_without_mlp else norms[2:])

    def has_bias(self, linear: str) -> bool:
        """Returns whether ``linear`` ("qkv", "output" or "mlp") has a bias."""
        return linear in self.biases or (linear == "qkv" and FAMILIES[self.family].qkv_bias)

    @classmethod
    def from_config(cls, config: Json) -> "Architecture":
        """Reads a config.json as any release of transformers saves it."""
        if config.get("model_type") in MULTIMODAL:
            return replace(cls.from_config(text_config(config)), multimodal=config["model_type"])
        family = FAMILIES.get(config.get("model_type", ""))
        if family is None:
            raise NotNative(
                f"The model type is {config.get('model_type')!r}. The native ones are {', '.join(FAMILIES)}."
            )
        classes = config.get("architectures")
        if classes and family.class_name not in classes:
            if classes[0].endswith("ForCausalLM") and not family.is_for_transformers_4:  # as in its maker's own code
                raise NotNative(f"The model is a {classes[0]}, not a {family.class_name}.")
            raise UserError(f"The model is a {classes[0]}, not a language model ({family.class_name}).")
        config = {**_DEFAULTS, **family.defaults, **flat_rope(config)}
        try:
            config |= family.respell(config)
            return cls(**_common_fields(config) | family.read(config))
        except KeyError as error:
            raise NotNative(f"The model's config.json has no {error.args[0]}.") from error

    @property
    def is_for_transformers_4(self) -> bool:
        return FAMILIES[self.family].is_for_transformers_4 and not self.multimodal

    def to_config(self, original: Json) -> Json:
        """Returns the config ``original`` with these settings, spelt so that transformers 4 and 5 both read it."""
        config = flat_rope(original)
        settings = {name: getattr(self, field) for field, name in _SETTINGS.items()}
        if not self.sliding_window and "sliding_window" in config and self.family != "mistral":
            del settings["sliding_window"]  # No layer has it, but transformers may still make a mask for it.
        config.pop("quantization_config", None)  # Weights are read without it.
        config.pop("auto_map", None)  # Its code did not run, and is not exported.
        scaling = self.rope_scaling
        if scaling and scaling["rope_type"] != "llama3":  # Older releases of transformers read "type".
            settings["rope_scaling"] = scaling = scaling | {"type": scaling["rope_type"]}
            if self.family == "phi3" and self.rope_switch:  # transformers 4 allows only type and the two factors.
                config[ORIGINAL_CONTEXT] = scaling.pop(ORIGINAL_CONTEXT)
                del scaling["rope_type"]
        return config | settings | {"architectures": [FAMILIES[self.family].class_name]}


_SETTINGS = {
    field.name: get_args(field.type)[1] for field in fields(Architecture) if get_origin(field.type) is Annotated
}


def _common_fields(config: Json) -> Json:
    """Returns the fields of `Architecture` that are read in the same way for every family."""
    family = FAMILIES[config["model_type"]]
    layers = range(config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    values = {field: config[name] for field, name in _SETTINGS.items()}
    activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
    if "hidden_activation" in family.defaults:  # Gemma's hidden_act is not read.
        activation = config["hidden_activation"] or family.defaults["hidden_activation"]
    _check_native(config, activation)
    scaling = values["rope_scaling"]
    if scaling and scaling["rope_type"] in ("yarn", "longrope"):
        original = config.get(ORIGINAL_CONTEXT) or scaling.get(ORIGINAL_CONTEXT) or values["positions"]
        values["rope_scaling"] = scaling | {ORIGINAL_CONTEXT: original}
    full = tuple(layer for layer in layers if not family.has_window(config, layer))
    has_window = values["sliding_window"] and len(full) < len(layers)
    return values | {
        **({"full_layers": full} if has_window else {"sliding_window": None}),
        "rope_share": config.get("partial_rotary_factor") or 1.0,
        "activation": _ACTIVATIONS[activation],
        "biases": tuple(linear for key, linears in family.biases.items() if config.get(key) for linear in linears),
        "padding_id": config.get("pad_token_id"),
    }


def _check_native(config: Json, activation: str) -> None:
    """Raises `NotNative` if the config asks for anything that the native layers do not compute."""
    if activation not in _ACTIVATIONS:
        raise NotNative.having(f"the activation {activation!r}")
    scaling = config["rope_scaling"]
    # Gemma 4's reader marks its proportional RoPE with the share that it rotates.
    if scaling and scaling["rope_type"] not in _ROPE_TYPES and "share" not in scaling:
        raise NotNative.having(f"RoPE scaling of the type {scaling['rope_type']!r}")
    if (config.get("partial_rotary_factor") or 1) != 1 and not FAMILIES[config["model_type"]].partial_rope:
        raise NotNative.having("partial_rotary_factor")
    if config.get("is_causal") is False:
        raise NotNative.having("is_causal=false")
    refuse(config, "use_bidirectional_attention", "window_rope_scaling", "per_layer_config")


def flat_rope(config: Json) -> Json:
    """Returns the config with RoPE's settings at the top level, as transformers 4 has them.

    transformers 5 nests them in rope_parameters, which 4 ignores, silently taking a base of 10,000.
    """
    flat = dict(config)
    nested = flat.pop("rope_parameters", None) or {}
    if local := nested.get("sliding_attention"):  # by the layer's type
        flat["rope_local_base_freq"] = local["rope_theta"]
        nested = nested["full_attention"]
        if local.get("rope_type", "default") != "default":
            flat["window_rope_scaling"] = local
    rope = dict(flat.get("rope_scaling") or nested)
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            flat[name] = rope.pop(name)
        elif name in nested:
            flat[name] = nested[name]
    kind = rope.pop("type", None) or rope.get("rope_type", "default")
    if config.get("model_type") == "phi3" and kind in ("su", "yarn"):  # Older names of LongRoPE
        kind = "longrope"
    return flat | {"rope_scaling": None if kind == "default" else rope | {"rope_type": kind}}
