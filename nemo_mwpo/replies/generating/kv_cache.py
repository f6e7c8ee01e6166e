"""Carries transformers' KV cache from one call of ``generate`` to the next, with rows repeated or dropped between."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nemo_mwpo.replies.pretrained import HAS_TRANSFORMERS_5

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SPARE_TOKENS = 128  # by which a layer's buffers grow
_STATE_OUTSIDE_CACHE = ("cpmant", "recurrent_gemma")  # the only such types in transformers 5.27


def carried_cache(model: "PreTrainedModel", output: Any) -> dict[str, Any]:
    """Returns the cache in ``generate``'s output as an argument for the next call, or nothing if that would be wrong.

    Only transformers' own dynamic cache is known to hold all of a model's state, and to reorder it by row.
    """
    if not HAS_TRANSFORMERS_5:
        return {}
    from transformers import DynamicCache, DynamicLayer

    name = "cache" if "cache" in output else "past_key_values"
    cache = output.get(name)
    if type(cache) is not DynamicCache or not _is_all_in_cache(model, name):
        return {}
    for layer in cache.layers:
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = _appending_layer()
    if hasattr(model.base_model, "rope_deltas"):  # Qwen-VL's offset of each row's positions, which is 0 for text
        model.base_model.rope_deltas = None
    return {name: cache}


def _is_all_in_cache(model: "PreTrainedModel", argument: str) -> bool:
    is_built_in = type(model).__module__.startswith("transformers.models.")
    takes_cache = argument in inspect.signature(model.forward).parameters
    return is_built_in and takes_cache and model.config.model_type not in _STATE_OUTSIDE_CACHE


@functools.cache
def _appending_layer() -> type:
    from transformers import DynamicLayer

    class AppendingLayer(DynamicLayer):
        """Writes new keys and values into spare room. Its parent would copy the whole cache for every token."""

        keys: Tensor  # [rows, heads, tokens, head size], a view of the start of its buffer if there is one
        values: Tensor
        buffers: tuple[Tensor, ...] = ()

        def update(self, keys: Tensor, values: Tensor, *unused: object, **options: object) -> tuple[Tensor, Tensor]:
            start = self.keys.size(-2)
            end = start + keys.size(-2)
            if not self.buffers or end > self.buffers[0].size(-2):
                self.buffers = tuple(_with_room(states, end + _SPARE_TOKENS) for states in (self.keys, self.values))
            for buffer, states in zip(self.buffers, (keys, values), strict=True):
                buffer[..., start:end, :] = states
            self.keys, self.values = (buffer[..., :end, :] for buffer in self.buffers)
            return self.keys, self.values

        def reorder_cache(self, rows: Tensor) -> None:
            length = self.keys.size(-2)
            self.buffers = tuple(buffer[rows] for buffer in self.buffers or (self.keys, self.values))
            self.keys, self.values = (buffer[..., :length, :] for buffer in self.buffers)

    return AppendingLayer


def _with_room(states: Tensor, tokens: int) -> Tensor:
    buffer = states.new_empty(*states.shape[:-2], tokens, states.size(-1))
    buffer[..., : states.size(-2), :] = states
    return buffer
