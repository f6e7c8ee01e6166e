"""Attention with a KV cache, for generation. Its memory is linear in the tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels.gathered_attention import Kernel
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.backends.kernels.upload import upload


class Span(NamedTuple):
    """Consecutive new tokens of one of the cache's sequences, from position ``start`` until before ``stop``."""

    row: int
    start: int
    stop: int


class KVCache:
    """Holds every layer's keys and values for some sequences, and attends to them.

    A first pass without spans tells it the layers' shapes. It can then `allocate` between two passes, where a lack of
    memory leaves no other rank waiting in a collective.
    """

    def __init__(self, attend: Kernel) -> None:
        """``attend`` is `Backend.attend`."""
        self._attend = attend
        self._samples: dict[int, list[Tensor]] = {}  # Each layer's keys and values of no token, [0, groups, size].
        self._layers: dict[int, list[Tensor]] = {}  # The keys and the values, each [rows, groups, length, size].
        self.move_to([])

    def token_bytes(self) -> list[int]:
        """Returns the size of one token's keys and values in each layer."""
        return [sum(x.size(1) * x.size(2) * x.itemsize for x in pair) for pair in self._samples.values()]

    def allocate(self, rows: int, length: int) -> None:
        """Makes room for ``rows`` sequences of up to ``length`` tokens."""
        self._layers = {
            layer: [x.new_zeros(rows, x.size(1), length, x.size(2)) for x in pair]
            for layer, pair in self._samples.items()
        }

    def move_to(self, spans: Sequence[Span]) -> None:
        """Sets the tokens of the next forward pass, which holds ``spans`` end to end."""
        self._spans = spans
        self._tokens = sum(span.stop - span.start for span in spans)
        self._is_step = all(span.row == row and span.stop == span.start + 1 for row, span in enumerate(spans))
        # These two are by window, and shared by the layers.
        self._segments: dict[int | None, Segments] = {}
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: Tensor | None
    ) -> Tensor:
        """Stores the new keys and values, and attends to the cache. The shapes are those of `Backend.attend`.

        Tokens after those of the spans are padding, and their output is zero. Only the window, the scale and the cap
        of ``segments`` are used.
        """
        if not self._tokens:
            self._samples[layer] = [x.new_empty(0, *x.shape[1:]) for x in (key, value)]
            return query.new_zeros(*query.shape[:2], value.size(2))
        attend = self._step if self._is_step else self._prefill
        new = [x[: self._tokens] for x in (key, value)]
        output = attend(query[: self._tokens], self._layers[layer], new, segments, sinks)
        return torch.nn.functional.pad(output, (0, 0, 0, 0, 0, len(query) - len(output)))

    def _prefill(
        self, query: Tensor, cache: list[Tensor], new: list[Tensor], segments: Segments, sinks: Tensor | None
    ) -> Tensor:
        """Attends as training does, with a segment for each span and a copy of the keys that it can see."""
        spans, window = self._spans, segments.window
        lengths = [span.stop - span.start for span in spans]
        visible = [Span(row, max(0, start + 1 - window) if window else 0, stop) for row, start, stop in spans]
        if window not in self._segments:
            self._segments[window] = Segments(lengths, [span.stop - span.start for span in visible], window=window)
        for cached, added in zip(cache, new, strict=True):
            for span, part in zip(spans, added.split(lengths), strict=True):
                _tokens_of(cached, span).copy_(part)
        keys, values = (torch.cat([_tokens_of(cached, span) for span in visible]) for cached in cache)
        return self._attend(query, keys, values, self._segments[window].with_scores_of(segments), sinks)

    def _step(
        self, query: Tensor, cache: list[Tensor], new: list[Tensor], segments: Segments, sinks: Tensor | None
    ) -> Tensor:
        """Attends for one token of each of the first sequences, in two matmuls. Kernels would waste their tiles."""
        batch, groups, window = len(query), cache[0].size(1), segments.window
        end = max(span.stop for span in self._spans)
        if window not in self._masks:
            positions = upload([span.start for span in self._spans], query.device).view(-1, 1, 1, 1)
            distances = positions - torch.arange(end, device=query.device)  # how far each key lies before the query
            self._masks[window] = positions, (distances < 0) | (distances >= (window or end))
        positions, is_hidden = self._masks[window]
        for cached, added in zip(cache, new, strict=True):
            cached[:batch].scatter_(2, positions.expand_as(added[:, :, None]), added[:, :, None])
        keys, values = (cached[:batch, :, :end].float() for cached in cache)

        queries = query.unflatten(1, (groups, -1)).float() * segments.scale_for(query)
        scores = queries @ keys.mT  # [batch, groups, heads per group, end]
        if segments.cap:
            scores.div_(segments.cap).tanh_().mul_(segments.cap)
        scores.masked_fill_(is_hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(groups, -1, 1).expand(*scores.shape[:-1], 1)], -1)
        return (scores.softmax(-1)[..., :end] @ values).flatten(1, 2).to(query.dtype)


def _tokens_of(cached: Tensor, span: Span) -> Tensor:
    """Views a span's part of ``[rows, groups, length, size]`` as ``[tokens, groups, size]``."""
    return cached[span.row, :, span.start : span.stop].transpose(0, 1)
