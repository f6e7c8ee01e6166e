"""Finds the text model in a multimodal model's config. On text, its towers are idle, and M-RoPE is plain RoPE."""

from dataclasses import dataclass, field

from nemo_mwpo.json_type import Json
from nemo_mwpo.models.native.features import NotNative

TEXT_PREFIX = "model.language_model."  # of the text model's parameters in transformers 5


@dataclass(frozen=True)
class Multimodal:
    """How one ``model_type`` holds its text model."""

    class_name: str
    text_type: str  # where text_config names none
    is_tied: bool = False  # by default. transformers ignores what text_config says of this.
    text_defaults: Json = field(default_factory=dict)  # where they differ from the family's
    text_settings: Json = field(default_factory=dict)  # whatever text_config says
    text_alias: str | None = None  # text_config's own name for `text_type`
    hub_class_name: str | None = None  # where the hub's checkpoints spell `class_name` differently
    saved_layers: str | None = None  # what transformers may save in place of ".layers."
    may_transpose_experts: bool = False  # whether checkpoints have their stacked experts either way round


_QWEN_VL = {"rope_theta": 5e5}
MULTIMODAL = {
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", "gemma3_text", True, {}, {"final_logit_softcapping": None}),
    "gemma4": Multimodal("Gemma4ForConditionalGeneration", "gemma4_text", is_tied=True),
    "gemma4_unified": Multimodal("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", is_tied=True),
    "kimi_k25": Multimodal(
        "Kimi_K25ForConditionalGeneration",
        "deepseek_v3",
        is_tied=True,
        text_alias="kimi_k2",
        hub_class_name="KimiK25ForConditionalGeneration",
        saved_layers=".blocks.",
    ),
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", "mistral", is_tied=True),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "qwen3_vl": Multimodal(
        "Qwen3VLForConditionalGeneration",
        "qwen3",
        text_defaults=_QWEN_VL,
        text_settings={"use_sliding_window": False},
        text_alias="qwen3_vl_text",
    ),
    "qwen3_vl_moe": Multimodal(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_moe",
        text_defaults=_QWEN_VL | {"num_key_value_heads": 16, "moe_intermediate_size": 1408},
        text_settings={"use_sliding_window": False, "norm_topk_prob": True},
        text_alias="qwen3_vl_moe_text",
        may_transpose_experts=True,
    ),
}


def text_config(config: Json) -> Json:
    """Returns the config of the text model, as it would be on its own. ``config`` is of a type in `MULTIMODAL`."""
    model = MULTIMODAL[config["model_type"]]
    # Without its class's name, transformers may load the text model alone, under other names.
    is_whole = not {model.class_name, model.hub_class_name}.isdisjoint(config.get("architectures") or ())
    if not is_whole or not config.get("text_config"):
        raise NotNative(f"The model's config.json is not that of a whole {model.class_name}.")
    text = model.text_defaults | config["text_config"] | model.text_settings
    kind = text.get("model_type") or model.text_type
    kind = model.text_type if kind == model.text_alias else kind
    tied = config.get("tie_word_embeddings", model.is_tied)
    return text | {"model_type": kind, "architectures": None, "tie_word_embeddings": bool(tied)}
