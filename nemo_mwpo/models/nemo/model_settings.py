"""Translates an `Architecture` to NeMo's ``model_config.yaml``, and back. `exactness` checks that nothing is lost."""

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.native.architecture import LLAMA3_SCALING, Architecture
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.features import Experts

PLAIN_GPT = "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel"

# Maps a field of `Architecture` to NeMo's key.
_SETTINGS = {
    "layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "ffn_hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_query_groups",
    "head_size": "kv_channels",
    "vocabulary": "override_vocab_size",
    "positions": "max_position_embeddings",
    "norm_epsilon": "layernorm_epsilon",
    "tied": "share_embeddings_and_output_weights",
    "rope_base": "rotary_base",
    "sliding_window": "sliding_window",  # NeMo does not read it, so encoder_seq_length stays within it.
    "rope_share": "rotary_percentage",
    "rope_in_pairs": "rotary_interleaved",
    "attention_scale": "softmax_scale",
}
# The keys that transformers reads for each type of RoPE scaling that NeMo has
ROPE_KEYS = {"llama3": LLAMA3_SCALING, "linear": ("factor",)}
# NeMo's names and defaults for LLAMA3_SCALING
_NEMO_LLAMA3_SCALING = {"scale_factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
_LINEAR_SCALING = "seq_len_interpolation_factor"
# For each key, the value that a model must have to be converted, and NeMo's default
_FIXED = {
    "mcore_gpt": (True, False),
    "normalization": ("rmsnorm", "layernorm"),
    "position_embedding_type": ("rope", "learned_absolute"),
    "apply_embedding_scaling": (False, False),
    "layernorm_zero_centered_gamma": (False, False),
}
# For each key, the values besides None with which the model is still a Llama, or its router still Mixtral's
_UNCHANGED: dict[str, tuple[object, ...]] = {
    "name": ("", "te_gpt", "megatron_gpt_full_te_layer_autocast", "modelopt"),
    "mcore_customization_config": ({},),
    "moe_router_load_balancing_type": ("none", "aux_loss", "seq_aux_loss"),
    "moe_router_score_function": ("softmax",),
    "moe_router_pre_softmax": (False,),
    "moe_router_topk_scaling_factor": (1,),
    "moe_router_group_topk": (),
    "moe_router_topk_limited_devices": (),
}
# The settings that NeMo needs to load a model, and that are no part of its architecture
_RUNTIME = {
    "target": PLAIN_GPT,
    "transformer_engine": True,
    "micro_batch_size": 1,
    "global_batch_size": 1,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "bias_activation_fusion": False,
    "bias_dropout_add_fusion": False,
    "masked_softmax_fusion": False,
    "persist_layer_norm": False,
    "gradient_accumulation_fusion": False,
    "gradient_as_bucket_view": True,
    # Transformer Engine's layers ask for more FP8 state than others save. A missing weight is still an error.
    "dist_ckpt_load_strictness": "log_all",
    "seed": 1234,
    "optim": {"name": "adamw", "lr": 1e-6},
    "data": {},
}


def to_nemo(model: Architecture) -> Json:
    """Returns NeMo's settings for ``model``, leaving out whatever they cannot express."""
    settings = {key: getattr(model, field) for field, key in _SETTINGS.items()}
    settings |= {key: value for key, (value, _) in _FIXED.items()} | {"encoder_seq_length": model.context}
    settings |= {"bias": model.has_bias("mlp"), "qkv_bias": model.has_bias("qkv"), "activation": "fast-swiglu"}
    if model.activation == "gelu_tanh":
        settings |= {"activation": "geglu", "openai_gelu": True}
    scaling = model.rope_scaling or {}
    if missing := [key for key in ROPE_KEYS.get(scaling.get("rope_type", ""), ()) if key not in scaling]:
        raise UserError(f"The model's rope_scaling has no {missing[0]}.")
    if scaling.get("rope_type") == "llama3":
        settings["scale_positional_embedding"] = True
        settings |= {key: scaling[name] for key, name in zip(_NEMO_LLAMA3_SCALING, LLAMA3_SCALING, strict=True)}
    settings[_LINEAR_SCALING] = scaling["factor"] if scaling.get("rope_type") == "linear" else None
    if experts := model.experts:
        settings |= {"num_moe_experts": experts.count, "moe_router_topk": experts.per_token}
        settings["moe_token_dispatcher_type"] = "alltoall"
    return settings | _RUNTIME


def from_nemo(settings: Json, family: str | None, tokenizer_size: int) -> Architecture:
    """Returns the architecture that NeMo's settings describe. If ``family`` is None, it is inferred from them.

    The vocabulary has ``tokenizer_size`` entries, unless the settings override that.
    """
    _check_supported(settings)
    heads = settings["num_attention_heads"]
    window = settings.get("window_size")
    defaults = {
        "kv_heads": heads,
        "head_size": settings["hidden_size"] // heads,
        "vocabulary": tokenizer_size,
        "norm_epsilon": 1e-5,
        "tied": True,
        "rope_base": 10000,
        "sliding_window": window[0] if window else None,
        "rope_share": 1.0,
        "rope_in_pairs": False,
    }
    values: Json = {
        field: defaults.get(field) if settings.get(key) is None else settings[key] for field, key in _SETTINGS.items()
    }
    values |= {"rope_scaling": _rope_scaling(settings), "activation": _activation(settings)}
    if count := settings.get("num_moe_experts"):
        every_layer = tuple(range(values["layers"]))
        values["experts"] = Experts(count, settings.get("moe_router_topk", 2), values["ffn_size"], every_layer)
    biases = _biases(settings)
    family = family or _infer_family(bool(count), biases, bool(values["sliding_window"]))
    if family not in FAMILIES:
        raise UserError(f"The model carries the config of a {family} model, which does not convert.")
    implied = ("qkv",) if FAMILIES[family].qkv_bias else ()
    return Architecture(family=family, biases=tuple(linear for linear in biases if linear not in implied), **values)


def _biases(settings: Json) -> tuple[str, ...]:
    """Returns the linear layers that have biases."""
    if settings.get("bias", True):
        return ("qkv", "output", "mlp")
    return ("qkv",) if settings.get("qkv_bias") else ()


def _infer_family(has_experts: bool, biases: tuple[str, ...], has_window: bool) -> str:
    if has_experts:
        return "mixtral"
    if biases == ("qkv",):
        return "qwen2"
    return "mistral" if has_window else "llama"


def _check_supported(settings: Json) -> None:
    """Raises if the settings change the model in a way that an `Architecture` would not record."""
    for key, (value, default) in _FIXED.items():
        given = settings.get(key, default)
        if str(given).lower() != str(value).lower() and given != value:
            raise _unlike_llama(f"{key}={given}")
    for key, values in _UNCHANGED.items():
        if settings.get(key) not in (None, *values):
            raise _unlike_llama(f"{key}={settings[key]}")


def _activation(settings: Json) -> str:
    name = settings.get("activation", "gelu")
    if name.endswith("glu") and settings.get("openai_gelu"):  # That setting overrides the named activation.
        return "gelu_tanh"
    if name not in ("swiglu", "fast-swiglu"):
        raise _unlike_llama(f"activation={name}")
    return "silu"


def _rope_scaling(settings: Json) -> Json | None:
    factor = settings.get(_LINEAR_SCALING)
    if not settings.get("scale_positional_embedding"):
        return None if factor is None else {"rope_type": "linear", "factor": factor}
    if factor is not None:
        raise _unlike_llama(f"both scale_positional_embedding and {_LINEAR_SCALING}")
    scaling = [settings.get(key, default) for key, default in _NEMO_LLAMA3_SCALING.items()]
    return {"rope_type": "llama3", **dict(zip(LLAMA3_SCALING, scaling, strict=True))}


def _unlike_llama(what: str) -> UserError:
    return UserError(f"The model has {what}. Only models like Llama and Mixtral convert.")
