"""Counts a native model's parameters and activations from its architecture."""

import math
from collections import Counter
from collections.abc import Callable

from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.weights import weights_of
from nemo_mwpo.models.sizes import (
    EXPERT_SPLIT,
    EXPERT_WHOLE,
    OF_AN_EXPERT,
    SPLIT,
    WHOLE,
    LayerSize,
    ModelSize,
    SplitLimits,
)
from nemo_mwpo.models.weight import Kind

_ROUTERS = ("router.weight", "shared_gate.weight")


def native_size(name: str, model: Architecture, adapts: Callable[[str], bool]) -> ModelSize:
    """Returns the model's sizes. ``adapts`` says whether the adapter covers the weight part of a given name."""
    largest = 0
    layers = [_activations(model, layer) for layer in range(model.layers)]
    for weight in weights_of(model):
        if weight.layer is None:
            continue
        layer = layers[weight.layer]
        whole, split = (EXPERT_WHOLE, EXPERT_SPLIT) if OF_AN_EXPERT.search(weight.key) else (WHOLE, SPLIT)
        own = whole if weight.kind is Kind.WHOLE else split
        size = sum(map(math.prod, weight.parts.values()))
        layer.parameters[own] += size
        largest = max(largest, size)
        for part, shape in weight.parts.items():
            if len(shape) == 2 and model.experts and whole == EXPERT_WHOLE:
                layer.multiplied_in_experts += math.prod(shape) * model.experts.per_token / model.experts.count
            elif len(shape) == 2:
                layer.multiplied += math.prod(shape)
            if len(shape) == 2 and not weight.key.endswith(_ROUTERS):
                layer.quantisable[own] += math.prod(shape)
            if len(shape) == 2 and adapts(part):  # One LoRA factor is split as its matrix is, and the other is whole.
                divided = weight.split_dimension or 0
                layer.adapter[own] += shape[divided]
                layer.adapter[whole] += shape[1 - divided]
    return ModelSize(
        name=name,
        layers=layers,
        hidden_size=model.hidden_size,
        vocabulary=model.vocabulary,
        tied=model.tied,
        largest=largest,
        others=model.hidden_size,
        split_limits=split_limits(model),
        rope_switch=model.rope_switch,
        shares_prefixes=True,
        has_exact_activations=True,
        probed_parameters=0,
    )


def split_limits(model: Architecture) -> SplitLimits:
    """Returns the sizes that bound the model's parallel sizes."""
    experts = model.experts
    tensor = {"attention heads": model.heads, "channels in the keys": model.kv_heads * model.head_size}
    if not experts or len(experts.layers) < model.layers:
        tensor["feed-forward units"] = model.ffn_size
    if experts:
        tensor["units in the shared expert"] = experts.shared_size
    count, units = (experts.count, experts.size) if experts else (None, None)
    return SplitLimits(model.layers, tensor, model.kv_heads, count, units)


def _activations(model: Architecture, layer: int) -> LayerSize:
    """Counts the activations that a layer keeps of each token for the backward pass, and those that it sends."""
    family = FAMILIES[model.family]
    hidden = model.hidden_size
    queries = outputs = model.heads * model.head_size
    keys = 2 * model.kv_heads * model.head_size
    compressed = 0  # MLA's low-rank activations
    if latent := model.latent:
        queries = model.heads * (model.head_size + latent.plain_size)
        outputs = model.heads * latent.value_size
        keys = queries + outputs
        compressed = 2 * ((latent.query_rank or 0) + latent.key_rank)
    experts = model.experts_in(layer)
    units = experts.shared_size if experts else model.ffn_size
    return LayerSize(
        # The input of each norm, of attention and of the MLP. A router keeps its own copy in float32.
        outside=hidden * (sum(map(bool, family.norms)) + 2 + bool(experts)) + compressed,
        inside=3 * units + outputs + (queries + keys if family.qk_norm else 0),
        routed=experts.per_token * hidden if experts else 0,
        queries=queries,
        keys=keys,
        kv_head=keys / (model.heads if model.latent else model.kv_heads),
        inside_experts=3 * experts.per_token * experts.size if experts else 0,
        attention=Counter({model.window(layer): queries + outputs}),
        dispatched=experts.per_token * hidden if experts else 0,
        tensor_blocks=1 + bool(units),
    )
