"""Estimates a transformers model's parameters and activations from the shapes of its parameters."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from nemo_mwpo.models.sizes import EXPERT_WHOLE, OF_AN_EXPERT, WHOLE, LayerSize, ModelSize

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IN_A_LAYER = re.compile(r".*?\.\d+\.")
_OF_ANOTHER_MODALITY = re.compile("vision|visual|audio")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# The activations that transformers keeps for each input and output of a matrix, with the norms and gates between them
_KEPT_AROUND_A_MATRIX = 1.25


def role_of(name: str, shape: Sequence[int]) -> object:
    """Returns a value that is equal for the same matrix of two layers, if its shape is. The probe keeps only one."""
    return (re.sub(r"\.\d+\.", ".*.", name, count=1), tuple(shape)) if len(shape) > 1 else name


def estimated_size(
    model_name: str, model: "PreTrainedModel", settings: object, linears: Collection[str], adapts: Callable[[str], bool]
) -> ModelSize:
    """Returns the sizes of ``model``, which needs no weights.

    ``settings`` is the config of its text decoder. ``linears`` names the layers' matrices, without the routers.
    ``adapts`` says whether the adapter covers a named parameter.
    """
    embeddings = model.get_input_embeddings().weight
    head = getattr(model.get_output_embeddings(), "weight", None)
    shapes = {
        name: value.shape for name, value in model.named_parameters() if value is not embeddings and value is not head
    }
    per_token = getattr(settings, "num_experts_per_tok", None)
    experts = next(filter(None, (getattr(settings, key, None) for key in _EXPERT_COUNTS)), None)
    active_share = per_token / experts if isinstance(per_token, int) and isinstance(experts, int) else 1
    layers: dict[str, LayerSize] = {}
    others = largest = 0
    for name, shape in shapes.items():
        prefix = _IN_A_LAYER.match(name)
        if not prefix:
            others += math.prod(shape)
            continue
        layer = layers.setdefault(prefix[0], LayerSize())
        layer.parameters[WHOLE] += math.prod(shape)
        if shape and shape[0]:
            layer.by_rows[shape[0]] += math.prod(shape)
        if name in linears:
            layer.quantisable[EXPERT_WHOLE if len(shape) == 3 else WHOLE] += math.prod(shape)
        largest = max(largest, math.prod(shape))
        if len(shape) == 2 or (len(shape) == 3 and "expert" in name):
            inputs_and_outputs = math.prod(shape[:-2]) * sum(shape[-2:])
            if adapts(name):
                layer.adapter[WHOLE] += inputs_and_outputs
            share = active_share if len(shape) == 3 or OF_AN_EXPERT.search(name) else 1
            layer.inside += _KEPT_AROUND_A_MATRIX * inputs_and_outputs * share
            if not _OF_ANOTHER_MODALITY.search(name):
                layer.multiplied += share * math.prod(shape)
                if name.endswith(".o_proj.weight"):
                    layer.attention[_window(settings, prefix[0])] += 2 * shape[1]
    vocabulary, hidden = embeddings.shape[-2:]
    tied = head is None or head is embeddings
    found = list(layers.values()) or [LayerSize()]
    return ModelSize(
        name=model_name,
        layers=found,
        hidden_size=hidden,
        vocabulary=vocabulary,
        tied=tied,
        largest=largest,
        others=others,
        split_limits=None,
        rope_switch=None,
        shares_prefixes=False,  # Only the probe can tell, and it runs after the layout is chosen.
        has_exact_activations=False,
        probed_parameters=sum({role_of(name, x.shape): x.numel() for name, x in model.named_parameters()}.values()),
    )


def _window(settings: object, layer: str) -> int | None:
    """Returns the sliding window of the layer whose parameters' names begin with ``layer``, if the config names it."""
    number = int(layer.split(".")[-2])
    kinds = getattr(settings, "layer_types", None) or []
    return getattr(settings, "sliding_window", None) if kinds[number : number + 1] == ["sliding_attention"] else None
