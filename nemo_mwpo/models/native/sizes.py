"""Counts a native model's parameters and activations from its architecture."""

import math
from collections import Counter
from collections.abc import Callable

from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.features import KVHeads, Recurrence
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
    sum_of,
)
from nemo_mwpo.models.weight import Kind


def native_size(
    name: str, model: Architecture, is_linear: Callable[[str], bool], adapts: Callable[[str], bool]
) -> ModelSize:
    """Returns the model's sizes. The two functions say of a weight part whether LoRA can cover it, and does."""
    largest = pruned = 0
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
                if weight.layer == model.layers - 1 and weight.key.startswith(("self_attention.linear_proj", "mlp.")):
                    pruned += math.prod(shape)
            if len(shape) == 2 and is_linear(part):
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
        pruned=pruned if model.prunes_last_layer else 0,
    )


def split_limits(model: Architecture) -> SplitLimits:
    """Returns the sizes that bound the model's parallel sizes."""
    experts, recurrence, layers = model.experts, model.recurrence, range(model.layers)
    kinds = [heads for heads in dict.fromkeys(map(model.attention_in, layers)) if heads]
    tensor = {"attention heads": model.heads}
    if kinds:
        tensor["channels in the keys"] = math.gcd(*(heads.count * heads.size for heads in kinds))
    if any(map(model.has_mlp, layers)):
        tensor["feed-forward units"] = model.ffn_size
    if experts:
        tensor["units in the shared expert"] = experts.shared_size
    if recurrence:
        tensor["groups of recurrent heads"] = recurrence.groups
    count, units = (experts.count, experts.size) if experts else (None, None)
    kv_heads = [heads.count for heads in kinds]
    return SplitLimits(model.layers, tensor, kv_heads, count, units, recurrence.groups if recurrence else None)


def _activations(model: Architecture, layer: int) -> LayerSize:
    """Counts the activations that a layer keeps of each token for the backward pass, and those that it sends."""
    hidden = model.hidden_size
    parts = [LayerSize(outside=hidden * sum(map(bool, model.norms_in(layer))))]  # Each part keeps its input too.
    if heads := model.attention_in(layer):
        parts.append(_attention(model, heads, model.window(layer)))
    if recurrence := model.recurrence_in(layer):
        parts.append(_recurrence(hidden, recurrence))
    per_unit = 3 if model.is_gated else 2
    if model.has_mlp(layer):
        parts.append(LayerSize(outside=hidden, inside=per_unit * model.ffn_size, tensor_blocks=1))
    if experts := model.experts_in(layer):
        latent = model.expert_latent_size
        rows = experts.per_token * (latent or hidden)
        moe = LayerSize(
            outside=2 * hidden + (latent or 0),  # A router keeps its own copy in float32.
            inside=per_unit * experts.shared_size,
            routed=rows,
            inside_experts=per_unit * experts.per_token * experts.size,
            dispatched=rows,
            tensor_blocks=int(experts.shared_size > 0),
        )
        parts += [moe, LayerSize(outside=2 * hidden * model.experts_beside_mlp)]
    return sum_of(parts)


def _attention(model: Architecture, heads: KVHeads, window: int | None) -> LayerSize:
    queries = outputs = model.heads * heads.size
    keys = 2 * heads.count * heads.size
    compressed = 0  # MLA's low-rank activations
    if latent := model.latent:
        queries = model.heads * (model.head_size + latent.plain_size)
        outputs = model.heads * latent.value_size
        keys = queries + outputs
        compressed = 2 * ((latent.query_rank or 0) + latent.key_rank)
    return LayerSize(
        outside=model.hidden_size + compressed,
        inside=outputs + (queries + keys if model.qk_norm else 0) + 3 * outputs * model.attention_gate,
        queries=queries,
        keys=keys,
        kv_head=keys / (model.heads if model.latent else heads.count),
        attention=Counter({window: queries + outputs}),
        tensor_blocks=1,
    )


def _recurrence(hidden: int, spec: Recurrence) -> LayerSize:
    convolved, projected, values = sum(spec.convolved.values()), sum(spec.projected.values()), spec.convolved["v"]
    state = values * spec.key_size
    return LayerSize(
        outside=hidden,
        # Both sides of the convolution; the gate and its SiLU; both sides of the norm; and the input of out_proj
        inside=2 * convolved + (5 if spec.is_delta else 6) * values,
        state=state,
        scanned=(3 if spec.is_delta else 2) * state,
        exchanged=projected + values,
        tensor_blocks=1,
    )
