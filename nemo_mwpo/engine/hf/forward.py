"""Computes a pack's log-probabilities with a transformers model: packed, padded, or one sequence at a time."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.data.batches.packing import Pack
from nemo_mwpo.data.batches.tree import responses
from nemo_mwpo.data.tokens.pairs import ids_of
from nemo_mwpo.engine.hf.attention import attending_to
from nemo_mwpo.models.hf.probe_results import BatchFormat, LinearHead
from nemo_mwpo.scoring.head import Head

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MIN_FILL = 0.75  # At least this fraction of a padded row is real tokens.


@dataclass(frozen=True)
class ScoredSequence:
    """A prompt followed by one response."""

    tokens: np.ndarray  # [length]
    scored: np.ndarray  # the positions whose next token is scored


def unpack(pack: Pack) -> list[ScoredSequence]:
    """Returns one sequence for each scored response. The pack must not be split by context parallelism."""
    sequences = []
    for example in pack.examples:
        for response in responses(example):
            scored = np.flatnonzero(response >= 0)
            if len(scored):
                # The last token predicts nothing, but stays, since some models' RoPE depends on the length.
                tokens = np.r_[example.prompt, ids_of(response)].astype("i8")
                sequences.append(ScoredSequence(tokens, len(example.prompt) - 1 + scored))
    return sequences


def logits_of(model: "PreTrainedModel", tokens: Tensor, **inputs: object) -> Tensor:
    """Returns the logits, ``[batch, length, vocabulary]``, of ``tokens``, ``[batch, length]``, without a KV cache."""
    accepted = inspect.signature(model.forward).parameters
    wanted = {"use_cache": False, "return_dict": True}
    options = {name: value for name, value in wanted.items() if name in accepted or "kwargs" in accepted}
    return model(input_ids=tokens, **options, **inputs).logits


@contextmanager
def replacing_head(model: "PreTrainedModel", replacement: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replaces the output head's linear layer. The model still does whatever it does before and after that layer."""
    head = model.get_output_embeddings()
    head.forward = replacement
    try:
        yield
    finally:
        del head.forward


@dataclass(frozen=True)
class PackForward:
    """The forward pass of a transformers model on a pack, with the batching and the head that the probe chose."""

    model: "PreTrainedModel"
    batching: BatchFormat
    head: LinearHead | None  # With None, the model's own logits are used instead of the tiled `Head`.

    def __call__(self, pack: Pack, min_fill: float = _MIN_FILL) -> Tensor:
        """Returns log-probabilities as `Head` does: ``[1, scored tokens]``, with a row of entropies under no_grad."""
        backend = current_backend()
        put = backend.put
        if not len(pack.scored):
            rows = 1 if torch.is_grad_enabled() else 2
            return torch.zeros(rows, 0, device=backend.device, requires_grad=True)
        if self.batching != "packed":
            return self.of_sequences(unpack(pack), min_fill)
        tokens = put(pack.tokens)[None]
        positions = put(pack.positions)[None]
        with attending_to(pack):
            # Without a mask, transformers would take each drop in position for the start of a new sequence.
            states = self._forward(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens))
        values = self._log_probs(states[0].index_select(0, put(pack.scored)), put(pack.labels))
        return values.index_select(1, put(pack.picks))

    def of_sequences(self, sequences: Sequence[ScoredSequence], min_fill: float = _MIN_FILL) -> Tensor:
        """Returns the values of the scored tokens of ``sequences``, from one forward pass for each of `batches`."""
        put = current_backend().put
        scored_states = {}
        for batch in self.batches(sequences, min_fill):
            rows = [sequences[index].tokens for index in batch]
            # With padding on the right, a causal model needs no mask.
            padded = [np.pad(row, (0, len(rows[0]) - len(row)), "edge") for row in rows]
            for index, states in zip(batch, self._forward(put(np.stack(padded))), strict=True):
                scored_states[index] = states.index_select(0, put(sequences[index].scored))
        labels = np.concatenate([sequence.tokens[sequence.scored + 1] for sequence in sequences])
        return self._log_probs(torch.cat([scored_states[index] for index in range(len(sequences))]), put(labels))

    def batches(self, sequences: Sequence[ScoredSequence], min_fill: float = _MIN_FILL) -> list[list[int]]:
        """Returns the indices of the sequences of each forward pass. They are of similar length, the longest first."""
        lengths = [len(sequence.tokens) for sequence in sequences]
        batches: list[list[int]] = []
        for index in sorted(range(len(sequences)), key=lambda index: -lengths[index]):
            if batches and self.batching != "single" and lengths[index] >= min_fill * lengths[batches[-1][0]]:
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    def _forward(self, tokens: Tensor, **inputs: object) -> Tensor:
        """Returns the head's input, ``[batch, length, hidden]``, or the logits if the model's own head is used."""
        if self.head is None:
            return logits_of(self.model, tokens, **inputs)
        captured = []

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden)
            return hidden.new_zeros(*hidden.shape[:-1], 1)

        with replacing_head(self.model, capture):
            logits_of(self.model, tokens, **inputs)
        (hidden,) = captured
        return hidden

    def _log_probs(self, states: Tensor, labels: Tensor) -> Tensor:
        """Turns `_forward`'s states, ``[tokens, hidden or vocabulary]``, into the rows that `Head` returns."""
        if self.head is not None:
            layer = self.model.get_output_embeddings()
            bias = layer.bias
            if self.head.scale != 1:
                states = states * self.head.scale
                bias = None if bias is None else bias * self.head.scale
            return Head(self.head.vocabulary, cap=self.head.cap)(states, layer.weight, labels, bias)
        log_probs = states.float().log_softmax(1)
        label_log_probs = log_probs.gather(1, labels[:, None]).T
        if torch.is_grad_enabled():
            return label_log_probs
        entropies = torch.special.entr(log_probs.exp_()).sum(1)[None] / math.log(states.size(1))
        return torch.cat([label_log_probs, entropies])
