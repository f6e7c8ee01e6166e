"""Checks that a conversion loses nothing, by translating the model's settings there and back.

A new feature of `Architecture` or `Family` is therefore refused until it is translated.

NeMo 2.2 lacks YaRN, LongRoPE (Phi-3.5, Phi-4-mini), QK norms, MLA, attention sinks, a gate for a shared expert, and
all of Granite's multipliers but attention's. It has one switch for both attention and MLP biases, and RoPE in all
layers or in none. It has post-norms only in its Gemma 2, and there with the wrong epsilon.
"""

from dataclasses import fields, replace

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.family import Family
from nemo_mwpo.models.nemo.model_settings import ROPE_KEYS, from_nemo, to_nemo

# The fields of `Family` that concern only names or reading the config, or whose effect `Architecture` records
_IGNORED_FAMILY_FIELDS = (
    *("class_name", "defaults", "read", "respell", "has_window", "biases", "qkv_bias", "partial_rope"),
    *("fused", "renamed", "saved_as"),
)
# No output depends on padding_id, and none within the window on full_layers. The bundled config.json restores both.
# In training, NeMo does update the padding token's embedding, which transformers does not.
_IGNORED_ARCHITECTURE_FIELDS = ("padding_id", "full_layers")
_ADVICE = "Align it with `nemo-mwpo train`, which needs no conversion."
# How the error message describes a field. Any other field is given by its name.
_PHRASES = {
    "qk_norm": "norms on queries and keys",
    "norms": "norms after attention and the MLP",
    "zero_centered": "zero-centred norms",
    "layers_without_rope": "layers without RoPE",
    "window_rope_base": "a second RoPE base",
    "embedding_scale": "scaled embeddings",
    "residual_scale": "scaled residual branches",
    "logit_scale": "scaled logits",
    "attention_cap": "a soft cap in attention",
    "logit_cap": "a soft cap on the logits",
    "sinks": "attention sinks",
    "latent": "latent attention",
    "experts": "experts unlike Mixtral's",
}


def exact_settings(model: Architecture, name: str) -> Json:
    """Returns NeMo's settings for ``model``, or raises if NeMo would compute something else."""
    if not model.is_for_transformers_4:
        raise UserError(
            f"{name} is a {model.multimodal or model.family} model, which NeMo 2.2 does not know. {_ADVICE}"
        )
    settings = to_nemo(model)
    family = FAMILIES[model.family]
    llama = FAMILIES["llama"]
    traits = [field.name for field in fields(Family) if field.name not in _IGNORED_FAMILY_FIELDS]
    lost = [trait for trait in traits if getattr(family, trait) != getattr(llama, trait)]
    lost += _differences(model, from_nemo(settings, model.family, model.vocabulary))
    phrases = [_phrase(model, field) for field in lost]
    if model.experts and model.experts.per_token == 1:  # Megatron's router refuses to normalise one weight.
        phrases.append("one expert for each token")
    if phrases:
        raise UserError(
            f"{name} is a {model.family} model with {', '.join(phrases)}, which NeMo 2.2 does not compute exactly. "
            f"{_ADVICE}"
        )
    return settings


def exact_config(model: Architecture, original: Json, name: str) -> Json:
    """Returns the config.json for ``model``, or raises if its family's config cannot express it.

    ``original`` is the config.json that the ``.nemo`` has bundled, which may be almost empty.
    """
    config = model.to_config(original)
    config |= {key: set(linears) <= set(model.biases) for key, linears in FAMILIES[model.family].biases.items()}
    if model.activation != "silu":
        config["hidden_act"] = "gelu_pytorch_tanh"
    if model.experts:
        config |= {"num_local_experts": model.experts.count, "num_experts_per_tok": model.experts.per_token}
    if lost := _differences(model, Architecture.from_config(config)):
        values = ", ".join(f"{field}={getattr(model, field)}" for field in lost)
        raise UserError(f"{name} has {values}, which does not go into the config of a {model.family} model.")
    return config


def _differences(model: Architecture, other: Architecture) -> list[str]:
    """Returns the names of the fields in which two architectures differ, where that affects the output."""
    model, other = _without_unread_keys(model), _without_unread_keys(other)
    names = [field.name for field in fields(Architecture) if field.name not in _IGNORED_ARCHITECTURE_FIELDS]
    return [name for name in names if getattr(model, name) != getattr(other, name)]


def _without_unread_keys(model: Architecture) -> Architecture:
    """Returns the architecture without the keys of its RoPE scaling that transformers ignores."""
    scaling = model.rope_scaling
    if not scaling or scaling["rope_type"] not in ROPE_KEYS:
        return model
    return replace(model, rope_scaling={key: scaling[key] for key in ("rope_type", *ROPE_KEYS[scaling["rope_type"]])})


def _phrase(model: Architecture, field: str) -> str:
    if field == "rope_scaling" and model.rope_scaling:
        return f"RoPE scaling of the type {model.rope_scaling['rope_type']!r}"
    if field == "biases":
        return f"biases only in {' and '.join(model.biases)}"
    return _PHRASES.get(field, field)
