"""A tiny model of each native family, with every feature on, and windows and contexts shorter than the data."""

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

FIRST = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, FIRST: 32}
YARN = {"rope_type": "yarn", "factor": 4.0, FIRST: 32}
LONG = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.0, 5.0]}
UNTIED, BIASES = {"tie_word_embeddings": False}, {"attention_bias": True, "mlp_bias": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 12}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12, **UNTIED}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 12, "final_logit_softcapping": 3.0}
LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10, "num_key_value_heads": 4}
DEEPSEEK = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, **LATENT, **EXPERTS, "num_experts_per_tok": 3}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
DELTA_NET = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 6, "head_dim": 16}
DELTA_NET |= {"linear_value_head_dim": 10, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA_NET |= {"rms_norm_eps": 0.01}  # The norm of a head's small output would magnify rounding errors.
SHARED_EXPERT = {"num_experts": 4, "shared_expert_intermediate_size": 20, **EXPERTS}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 12, "final_logit_softcapping": 3.0}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 4, "ssm_state_size": 10, "chunk_size": 16}
# The padding is a word of the data, so that its embedding's gradient is checked.
SHAPE = {"num_hidden_layers": 3, "vocab_size": 321, "pad_token_id": tiny.tokenizer().encode(" cat")[0]}

FAMILIES = {
    "llama": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, **BIASES},
    "mistral": {"sliding_window": 12, "head_dim": 16, **UNTIED},
    "qwen2": {"rope_scaling": YARN, "max_window_layers": 1, **WINDOW},
    "qwen3": {"head_dim": 16, "attention_bias": True, "use_sliding_window": True, "sliding_window": 500},
    "gemma2": {"attn_logit_softcapping": 2.0, **GEMMA},
    "gemma3_text": {
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 50.0,
        "sliding_window_pattern": 2,
        **GEMMA,
    },
    "phi3": {"rope_scaling": LONG, FIRST: 32, "partial_rotary_factor": 0.75, "sliding_window": 40},
    "olmo2": UNTIED,
    "granite": {"logits_scaling": 2.0, **MULTIPLIERS, **BIASES},
    "smollm3": {"no_rope_layer_interval": 2, **WINDOW},
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16, **UNTIED},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 12},
    "qwen2_moe": {"mlp_only_layers": [1], **SHARED_EXPERT},
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True, "head_dim": 16, **EXPERTS},
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "q_lora_rank": 20,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        **DEEPSEEK,
    },
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 12,
        "swiglu_limit": 0.8,
        "rope_scaling": YARN | {"truncate": False},
        **UNTIED,
    },
    "qwen3_5_text": DELTA_NET | {"linear_num_value_heads": 4, "attention_bias": True},
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT | {"mlp_only_layers": [1], "linear_conv_kernel_dim": 3},
    "nemotron_h": {
        "hybrid_override_pattern": "M-*EM",
        "num_hidden_layers": 5,
        "time_step_limit": [0.05, 1.2],
        "head_dim": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 20,
        "moe_latent_size": 16,
        "routed_scaling_factor": 2.5,
        **MAMBA,
        **EXPERTS,
    },
    "gemma4_text": {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 12,
        **GEMMA4,
    },
    "gemma4_unified_text": GEMMA4,
    "glm4_moe": {"n_routed_experts": 4, "use_qk_norm": True, "attention_bias": True, "head_dim": 16, **EXPERTS},
    "olmo3": {
        "rope_scaling": YARN,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": YARN | {FIRST: 8, "rope_theta": 500.0, "llama_4_scaling_beta": 0.4},
    },
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "rotary_dim": 8},
}


def save(folder, family, **settings):
    tiny.save_model(folder, family, **SHAPE | FAMILIES[family] | settings)
    perturb(folder, query_scale=0.25 if family.startswith("gemma4") else 1)  # Gemma 4's attention has no scale.
    return folder


def perturb(folder, query_scale=1):
    """Moves the tensors that start as zeros or ones, or that would make a recurrence forget within a token."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("e_score_correction_bias", "proj_bias", "layer_scalar")):
            tensor += 0.1 * torch.randn_like(tensor)
        elif name.endswith("q_norm.weight"):
            tensor *= query_scale
        elif name.endswith("A_log"):
            tensor.uniform_(-4, 1)
        elif name.endswith("dt_bias"):
            tensor.normal_()
        elif name.endswith("conv1d.weight"):
            tensor.normal_(0, 0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
