"""Reads what is particular to a family from its config. Most functions return fields of `Architecture`."""

import math
from collections.abc import Callable

from nemo_mwpo.json_type import Json
from nemo_mwpo.models.native.family import LayerRule
from nemo_mwpo.models.native.features import Experts, KVHeads, Latent, NotNative, Recurrence

# The kinds of Nemotron's layers, by each name that a config may have for them
_NEMOTRON_KINDS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "moe": "E",
    "mlp": "-",
}
# Older keys of its config, which transformers prefers to the present ones
_NEMOTRON_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def always(config: Json, layer: int) -> bool:
    return True


def by_layer_type(otherwise: LayerRule, needs_switch: bool = False) -> LayerRule:
    """Returns a `Family.has_window` that follows the config's layer_types or, if it has none, the rule ``otherwise``.

    With ``needs_switch``, no layer has the window unless the config sets use_sliding_window.
    """

    def has_window(config: Json, layer: int) -> bool:
        kinds = config.get("layer_types")
        is_on = config.get("use_sliding_window") or not needs_switch
        return bool(is_on) and (kinds[layer] == "sliding_attention" if kinds else otherwise(config, layer))

    return has_window


def _layers(config: Json, rule: Callable[[int], object]) -> tuple[int, ...]:
    return tuple(layer for layer in range(config["num_hidden_layers"]) if rule(layer))


def refuse(config: Json, *keys: str) -> None:
    """Raises `NotNative` if the config turns on any of ``keys``."""
    for key in keys:
        if config.get(key):
            raise NotNative.having(key)


def without_rope(config: Json) -> tuple[int, ...]:
    """Returns the layers of SmolLM3 that have no RoPE."""
    has_rope, interval = config.get("no_rope_layers"), config.get("no_rope_layer_interval", 4)
    return _layers(config, lambda layer: not (has_rope[layer] if has_rope else (layer + 1) % interval))


def gemma(config: Json) -> Json:
    return {
        "embedding_scale": config["hidden_size"] ** 0.5,
        "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
        "logit_cap": config.get("final_logit_softcapping"),
    }


def gemma4_has_window(config: Json, layer: int) -> bool:
    """transformers gives the last layer full attention, whatever the config says."""
    is_sliding = by_layer_type(lambda config, layer: (layer + 1) % 6 > 0)
    return layer < config["num_hidden_layers"] - 1 and is_sliding(config, layer)


def gemma4_spelling(config: Json) -> Json:
    """Moves what the checks for all families would refuse to keys that `gemma4` reads."""
    refuse(config, "hidden_size_per_layer_input", "num_kv_shared_layers")
    scaling = config["rope_scaling"]
    if "rope_local_base_freq" not in config:  # It has no rope_parameters.
        scaling = {"rope_type": "proportional", "share": 0.25}
    elif scaling and scaling["rope_type"] == "proportional":
        scaling = scaling | {"share": config.get("partial_rotary_factor", 1.0)}
    return {
        "rope_scaling": scaling,
        "partial_rotary_factor": None if scaling and "share" in scaling else config.get("partial_rotary_factor"),
        "use_bidirectional_attention": config.get("use_bidirectional_attention") == "all",  # and not images alone
        "full_heads": _gemma4_full_heads(config),
        "per_layer_config": None,
    }


def _gemma4_full_heads(config: Json) -> KVHeads:
    full = _layers(config, lambda layer: not gemma4_has_window(config, layer))
    shares_keys = bool(config.get("attention_k_eq_v"))
    own = {"head_dim": config.get("global_head_dim", 512)}
    if shares_keys and config.get("num_global_key_value_heads"):
        own["num_key_value_heads"] = config["num_global_key_value_heads"]
    if "per_layer_config" in config:
        by_layer = {int(layer): values for layer, values in (config["per_layer_config"] or {}).items() if values}
        own = by_layer.get(full[-1], {})
        if by_layer != dict.fromkeys(full if own else (), own) or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise NotNative.having("per_layer_config")
    values = config | own
    return KVHeads(values["num_key_value_heads"], values["head_dim"], has_values=not shares_keys)


def gemma4(config: Json) -> Json:
    fields = gemma(config | {"query_pre_attn_scalar": 1})
    fields |= {"window_rope_base": config.get("rope_local_base_freq", 1e4), "full_heads": config["full_heads"]}
    if config.get("enable_moe_block"):
        fields |= experts(config | {"num_experts_per_tok": config["top_k_experts"]}) | {"experts_beside_mlp": True}
    return fields | {"value_norm": True, "layer_scales": True}


def granite(config: Json) -> Json:
    scales = {f"{name}_scale": config.get(f"{name}_multiplier", 1.0) for name in ("embedding", "attention", "residual")}
    return scales | {"logit_scale": 1 / config.get("logits_scaling", 1.0)}


def ministral3(config: Json) -> Json:
    rope = config["rope_scaling"] or {}
    return {"query_growth": (rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])}


def experts(config: Json, layers: Callable[[int], bool] = lambda layer: True, **more: object) -> Json:
    """Returns the ``experts`` field. ``layers`` says which layers are MoE layers, and ``more`` sets other fields."""
    count_key = next((key for key in ("n_routed_experts", "num_local_experts") if key in config), "num_experts")
    count = config[count_key]
    size = config.get("moe_intermediate_size") or config["intermediate_size"]
    sparse = _layers(config, layers)
    values: Json = {"count": count, "per_token": config["num_experts_per_tok"], "size": size, "layers": sparse, **more}
    return {"experts": Experts(**values) if count and sparse else None}


def qwen_experts(config: Json, **more: object) -> Json:
    dense = config.get("mlp_only_layers") or ()
    step = config.get("decoder_sparse_step", 1)
    normalise = bool(config.get("norm_topk_prob"))
    return experts(config, lambda layer: layer not in dense and (layer + 1) % step == 0, normalise=normalise, **more)


def qwen_shared_expert(config: Json) -> Json:
    """Returns fields of `Experts`."""
    return {"shared_size": config["shared_expert_intermediate_size"], "shared_gate": True}


def _deepseek_router(config: Json) -> Json:
    """Returns fields of `Experts`."""
    groups = config["n_group"], config["topk_group"]
    return {"normalise": config["norm_topk_prob"], "groups": groups, "scale": config["routed_scaling_factor"]}


def deepseek_experts(config: Json) -> Json:
    shared_size = config["moe_intermediate_size"] * config["n_shared_experts"]
    first = config["first_k_dense_replace"]
    return experts(config, lambda layer: layer >= first, shared_size=shared_size, **_deepseek_router(config))


def deepseek(config: Json) -> Json:
    latent = Latent(*(config[key] for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")))
    rope = config["rope_scaling"] or {}
    scale = (latent.plain_size + config["qk_rope_head_dim"]) ** -0.5
    scale *= yarn_mscale(rope.get("factor") or 1, rope.get("mscale_all_dim") or 0) ** 2
    heads = {"head_size": config["qk_rope_head_dim"], "kv_heads": config["num_attention_heads"]}
    attention = {"latent": latent, "attention_scale": scale, "rope_in_pairs": config["rope_interleave"]}
    return deepseek_experts(config) | heads | attention


def gpt_oss(config: Json) -> Json:
    if not config["rope_scaling"]:  # For this type, transformers fills in a scaling of its own.
        raise KeyError("rope_scaling")
    return experts(config, clamp=(config["swiglu_alpha"], config["swiglu_limit"])) | {"sinks": True}


def minimax_spelling(config: Json) -> Json:
    if config.get("rotary_dim") is None or "partial_rotary_factor" in config:
        return {}
    return {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]}


def gated_delta_net(config: Json, is_stored_by_group: bool = False) -> Json:
    """Reads the recurrent layers of Qwen3.5 and Qwen3-Next, whose attention has an output gate."""
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise NotNative.having(f"the activation {config['hidden_act']!r} in its convolutions")
    kinds, interval = config.get("layer_types"), config.get("full_attention_interval", 4)
    layers = _layers(config, lambda layer: kinds[layer] == "linear_attention" if kinds else (layer + 1) % interval)
    recurrence = Recurrence(
        layers=layers,
        is_delta=True,
        groups=config["linear_num_key_heads"],
        heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        is_stored_by_group=is_stored_by_group,
    )
    return {"recurrence": recurrence if layers else None, "attention_gate": True}


def nemotron_spelling(config: Json) -> Json:
    names = config.get("layers_block_type") or config.get("layer_types")
    pattern = "".join(_NEMOTRON_KINDS.get(name, "?") for name in names) if names else config["hybrid_override_pattern"]
    if set(pattern) - set(_NEMOTRON_KINDS.values()):
        raise NotNative.having("an unknown kind of layer")
    return {key: config[older] for older, key in _NEMOTRON_KEYS.items() if older in config} | {
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "rms_norm_eps": config["layer_norm_epsilon"],
        "pad_token_id": None,  # Its embedding gets a gradient like any other.
    }


def nemotron(config: Json) -> Json:
    """Each of Nemotron's layers has only one of Mamba-2, attention, an MLP and experts."""
    refuse(config, "use_bias", "mlp_bias")
    for key, usual in (("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")):
        if config.get(key, usual) != usual:
            raise NotNative.having(f"{key}={config[key]!r}")
    pattern = config["hybrid_override_pattern"]

    def layers_of(kinds: str) -> tuple[int, ...]:
        return _layers(config, lambda layer: pattern[layer] in kinds)

    fields: Json = {"activation": "relu2", "layers_without_rope": layers_of("*")}
    fields |= {"layers_without_mixer": layers_of("E-"), "layers_without_mlp": layers_of("M*")}
    if "M" in pattern:
        fields["recurrence"] = _mamba(config, layers_of("M"))
    if "E" in pattern:
        more = _deepseek_router(config) | {"shared_size": config["moe_shared_expert_intermediate_size"]}
        fields |= experts(config, lambda layer: pattern[layer] == "E", **more)
        fields["expert_latent_size"] = config.get("moe_latent_size")
    return fields


def _mamba(config: Json, layers: tuple[int, ...]) -> Recurrence:
    # transformers 5 writes an infinite limit as {"__float__": "Infinity"}.
    low, high = (float(x["__float__"] if isinstance(x, dict) else x) for x in config["time_step_limit"])
    return Recurrence(
        layers=layers,
        is_delta=False,
        groups=config["n_groups"],
        heads=config["mamba_num_heads"],
        key_size=config["ssm_state_size"],
        value_size=config["mamba_head_dim"],
        taps=config["conv_kernel"],
        conv_bias=config["use_conv_bias"],
        step_limits=None if (low, high) == (0, math.inf) else (low, high),
    )


def yarn_mscale(factor: float, weight: float = 1) -> float:
    """Returns YaRN's attention factor (mscale) for a context that is ``factor`` times as long."""
    return 1 + 0.1 * weight * math.log(max(1, factor))
