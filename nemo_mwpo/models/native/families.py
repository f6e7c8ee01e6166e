"""Lists the native model families, and how each differs from Llama."""

import math
from dataclasses import replace
from functools import partial

from nemo_mwpo.json_type import Json
from nemo_mwpo.models.native import readers
from nemo_mwpo.models.native.family import Family
from nemo_mwpo.models.native.readers import always, by_layer_type

_newer_family = partial(Family, is_for_transformers_4=False)

_ATTENTION_BIASES = {"attention_bias": ("qkv", "output")}
_ALL_BIASES = _ATTENTION_BIASES | {"mlp_bias": ("mlp",)}
_FUSED_MLP = {"gate_up_proj": ("gate_proj", "up_proj")}
_EVEN_LAYERS = by_layer_type(lambda config, layer: layer % 2 == 0)
_MIXTRAL_NAMES = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_OLMO_NORMS = (None, "post_attention", None, "post_feedforward")

_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_WINDOW = by_layer_type(lambda config, layer: layer >= config["max_window_layers"], needs_switch=True)
_QWEN_SHARED_EXPERT = {"shared_experts.": "shared_expert."}
_QWEN3_5 = _newer_family(
    "Qwen3_5ForCausalLM",
    {"head_dim": 256, "num_key_value_heads": 4, "partial_rotary_factor": 0.25},
    readers.gated_delta_net,
    biases=_ATTENTION_BIASES,
    partial_rope=True,
    qk_norm="head",
    zero_centered=True,
    fused={"in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"), "conv1d": ("conv1d_q", "conv1d_k", "conv1d_v")},
    renamed=_QWEN_SHARED_EXPERT,
)
_QWEN3_5_MOE = _QWEN3_5.defaults | {"num_key_value_heads": 2, "moe_intermediate_size": 512, "norm_topk_prob": True}

_GEMMA: Json = {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": True}
_GEMMA |= {"num_key_value_heads": 4, "pad_token_id": 0, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
_GEMMA4 = _newer_family(
    "Gemma4ForCausalLM",
    _GEMMA | {"sliding_window": 512, "rope_theta": 1e6, "hidden_size_per_layer_input": 256},
    readers.gemma4,
    readers.gemma4_has_window,
    _ATTENTION_BIASES,
    readers.gemma4_spelling,
    qk_norm="head",
    norms=_GEMMA_NORMS,
    renamed={".mlp.gate.": ".router.proj.", ".mlp.experts.": ".experts."},
)

_GLM = Family(
    "GlmForCausalLM",
    {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1.5625e-07, "partial_rotary_factor": 0.5}
    | {"attention_bias": True, "pad_token_id": 151329},
    lambda config: {"rope_in_pairs": True},
    biases={"attention_bias": ("qkv",)},
    partial_rope=True,
    fused=_FUSED_MLP,
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", biases=_ALL_BIASES),
    "mistral": Family(
        "MistralForCausalLM", {"num_key_value_heads": 8, "sliding_window": 4096}, has_window=by_layer_type(always)
    ),
    "ministral3": _newer_family(
        "Ministral3ForCausalLM",
        {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "pad_token_id": 11},
        readers.ministral3,
        always,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, has_window=_QWEN_WINDOW, qkv_bias=True),
    "qwen3": Family(
        "Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, has_window=_QWEN_WINDOW, biases=_ATTENTION_BIASES, qk_norm="head"
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        lambda config: readers.gemma(config) | {"attention_cap": config["attn_logit_softcapping"]},
        _EVEN_LAYERS,
        _ATTENTION_BIASES,
        norms=_GEMMA_NORMS,
        zero_centered=True,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
        | {"num_attention_heads": 8, "vocab_size": 262_208, "max_position_embeddings": 131_072},
        lambda config: readers.gemma(config) | {"window_rope_base": config["rope_local_base_freq"]},
        by_layer_type(lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0),
        _ATTENTION_BIASES,
        qk_norm="head",
        norms=_GEMMA_NORMS,
        zero_centered=True,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(
        _GEMMA4,
        class_name="Gemma4UnifiedForCausalLM",
        defaults=_GEMMA | {"sliding_window": 1024, "rope_theta": 1e6},
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"rms_norm_eps": 1e-5, "pad_token_id": 32000, "original_max_position_embeddings": 4096},
        has_window=always,
        partial_rope=True,
        fused=_FUSED_MLP | {"qkv_proj": ("q_proj", "k_proj", "v_proj")},
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        {"rms_norm_eps": 1e-5, "pad_token_id": 1},
        biases=_ATTENTION_BIASES,
        qk_norm="whole",
        norms=_OLMO_NORMS,
    ),
    "olmo3": _newer_family(
        "Olmo3ForCausalLM",
        {"rms_norm_eps": 1e-5, "pad_token_id": 1, "sliding_window": 4096, "rope_theta": 5e5},
        lambda config: {"window_rope_base": config.get("rope_local_base_freq", 5e5)},
        by_layer_type(lambda config, layer: (layer + 1) % 4 > 0),
        _ATTENTION_BIASES,
        qk_norm="whole",
        norms=_OLMO_NORMS,
    ),
    "granite": Family("GraniteForCausalLM", read=readers.granite, biases=_ALL_BIASES),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "pad_token_id": 128004},
        lambda config: {"layers_without_rope": readers.without_rope(config)},
        by_layer_type(lambda config, layer: layer in readers.without_rope(config), needs_switch=True),
        _ALL_BIASES,
    ),
    "glm": _GLM,
    "glm4": replace(
        _GLM, class_name="Glm4ForCausalLM", norms=("input", "post_self_attn", "post_attention", "post_mlp")
    ),
    "glm4_moe": _newer_family(
        "Glm4MoeForCausalLM",
        {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
        lambda config: readers.deepseek_experts(config) | {"skips_qk_norm": not config.get("use_qk_norm")},
        biases={"attention_bias": ("qkv",)},
        partial_rope=True,
        qk_norm="head",
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        readers.experts,
        always,
        saved_as=_MIXTRAL_NAMES,
    ),
    "minimax_m2": _newer_family(
        "MiniMaxM2ForCausalLM",
        {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6},
        lambda config: readers.experts(config, size=config["intermediate_size"], groups=(1, 1)),
        respell=readers.minimax_spelling,
        partial_rope=True,
        qk_norm="whole",
        renamed={".gate.e_score": ".e_score"},
        saved_as=_MIXTRAL_NAMES,
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _QWEN | {"num_key_value_heads": 16, "qkv_bias": True, "moe_intermediate_size": 1408},
        lambda config: readers.qwen_experts(config, **readers.qwen_shared_expert(config)),
        by_layer_type(lambda config, layer: layer % 2 == 0 and layer < config["max_window_layers"], needs_switch=True),
        {"qkv_bias": ("qkv",)},
        renamed=_QWEN_SHARED_EXPERT,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN | {"num_key_value_heads": 4, "moe_intermediate_size": 768},
        readers.qwen_experts,
        lambda config, layer: bool(config.get("use_sliding_window")),
        _ATTENTION_BIASES,
        qk_norm="head",
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        class_name="Qwen3_5MoeForCausalLM",
        defaults=_QWEN3_5_MOE,
        read=lambda config: (
            readers.gated_delta_net(config) | readers.experts(config, **readers.qwen_shared_expert(config))
        ),
        respell=lambda config: {"intermediate_size": config["moe_intermediate_size"]},  # It has no dense layer.
    ),
    "qwen3_next": replace(
        _QWEN3_5,
        class_name="Qwen3NextForCausalLM",
        defaults=_QWEN3_5_MOE,
        read=lambda config: (
            readers.gated_delta_net(config, is_stored_by_group=True)
            | readers.qwen_experts(config, **readers.qwen_shared_expert(config))
        ),
    ),
    "nemotron_h": _newer_family(
        "NemotronHForCausalLM",
        {"num_key_value_heads": 8, "head_dim": 128, "layer_norm_epsilon": 1e-5, "moe_intermediate_size": 7688}
        | {"use_conv_bias": True, "time_step_limit": (0, math.inf)},
        readers.nemotron,
        respell=readers.nemotron_spelling,
        fused={
            "in_proj": ("in_proj_z", "in_proj_v", "in_proj_k", "in_proj_q", "in_proj_a"),
            "conv1d": ("conv1d_v", "conv1d_k", "conv1d_q"),
        },
        renamed={"embed_tokens": "embeddings", "model.norm.": "model.norm_f."}
        | dict.fromkeys((".linear_attn.", ".self_attn.", ".mlp."), ".mixer.")
        | dict.fromkeys((".input_layernorm.", ".post_attention_layernorm."), ".norm."),
        saved_as={"model.": "backbone."},
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        {"rope_interleave": True, "norm_topk_prob": True},
        readers.deepseek,
        biases=_ATTENTION_BIASES,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 15e4}
        | {"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        readers.gpt_oss,
        _EVEN_LAYERS,
        _ATTENTION_BIASES,
        renamed={".mlp.gate.": ".mlp.router."},
    ),
}
