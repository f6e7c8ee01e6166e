"""Decodes one batch of replies, through transformers' ``generate``.

That would compute a prompt again for each of its samples, and keep a finished row in its batch until the longest reply
ends. So it is called in stages, which pass on the KV cache: first for one token after each distinct prompt, and then
until a share of the rows has finished, which are dropped.
"""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nemo_mwpo.models.hf.generate import run_generate
from nemo_mwpo.replies.generating.kv_cache import carried_cache
from nemo_mwpo.replies.generating.sampling import Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A stage ends when this share of its rows has finished. Dropping them copies the cache or, without one, repeats the
# others' prefill.
_FINISHED_WITH_CACHE, _FINISHED_WITHOUT_CACHE = 1 / 8, 1 / 2
# A batch may hand back its last replies once their tokens are at most this share of those that it has decoded.
_REPEATED_PREFILL = 1 / 4


@dataclass
class Generation:
    """A prompt, and as much of one reply as has been generated."""

    prompt: list[int]
    max_new_tokens: int
    seed: int = 0
    key: str = ""  # names it for the caller
    tokens: list[int] = field(default_factory=list)  # of the reply, without its stop token
    stopped: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return 0 if self.stopped else self.max_new_tokens - len(self.tokens)


@dataclass(frozen=True)
class Decoder:
    """Extends batches of replies with one model."""

    model: "PreTrainedModel"
    sampling: Sampling
    stop_ids: Collection[int]
    context_length: int

    @torch.inference_mode()
    def extend(self, batch: list[Generation], may_hand_back: bool) -> None:
        """Finishes the replies or, if it ``may_hand_back`` a few that a fuller batch would finish sooner, most."""
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            self._extend_together(batch, may_hand_back)
            return
        # A model that is not told its tokens' positions may take padding for text.
        for group in [[reply for reply in batch if reply.length == length] for length in {x.length for x in batch}]:
            self._extend_together(group, may_hand_back)

    def _extend_together(self, batch: list[Generation], may_hand_back: bool) -> None:
        length_at_start = sum(reply.length for reply in batch)
        width = max(reply.length for reply in batch)
        cache, rows = self._prefill(batch, width)
        width, replies = width + 1, batch
        while unfinished := [index for index, reply in enumerate(replies) if reply.tokens_left]:
            replies, rows = [replies[index] for index in unfinished], [rows[index] for index in unfinished]
            decoded = sum(reply.length for reply in batch) - length_at_start
            if may_hand_back and sum(reply.length for reply in replies) <= _REPEATED_PREFILL * decoded:
                return
            if width >= self.context_length:  # Some models count the padding against their context.
                cache = {}
            if not cache:
                width = max(reply.length for reply in replies)
            for kept in cache.values():
                kept.reorder_cache(torch.tensor(rows, device=self.model.device))
            cache, width = self._decode(replies, width, cache)
            rows = list(range(len(replies)))

    def _prefill(self, batch: list[Generation], width: int) -> tuple[dict[str, Any], list[int]]:
        """Gives each reply one token. Returns the cache of the distinct sequences, and each reply's row in it."""
        distinct: dict[tuple[int, ...], int] = {}
        rows = [distinct.setdefault((*reply.prompt, *reply.tokens), len(distinct)) for reply in batch]
        output = run_generate(
            self.model, list(distinct), width, 1, (), return_dict_in_generate=True, output_logits=True
        )
        tokens = self.sampling.draw(output.logits[0][rows], [(reply.seed, len(reply.tokens)) for reply in batch])
        self._append(batch, tokens[:, None].tolist())
        return carried_cache(self.model, output), rows

    def _decode(self, batch: list[Generation], width: int, cache: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """Runs one stage on sequences that are padded to ``width``. Returns the cache and the width after it."""
        from transformers import LogitsProcessorList

        device = self.model.device
        tokens_left = torch.tensor([reply.tokens_left for reply in batch], device=device)
        stop_ids = torch.tensor(list(self.stop_ids), dtype=torch.long, device=device)
        stopped = torch.zeros(len(batch), dtype=torch.bool, device=device)
        enough = len(batch) * (_FINISHED_WITH_CACHE if cache else _FINISHED_WITHOUT_CACHE)

        def sample(sequences: Tensor, logits: Tensor) -> Tensor:
            """Makes the token that each row draws the highest of its ``[rows, vocabulary]`` logits."""
            step = sequences.size(1) - width
            tokens = self.sampling.draw(logits, [(reply.seed, len(reply.tokens) + step) for reply in batch])
            return logits.scatter_(1, tokens[:, None], torch.inf)

        def should_stop(sequences: Tensor, scores: object, **unused: object) -> Tensor:
            """Returns ``[rows]`` booleans, given the ``[rows, tokens]`` generated so far with their prompts."""
            stopped.logical_or_(torch.isin(sequences[:, -1], stop_ids))
            finished = stopped | (tokens_left <= sequences.size(1) - width)
            return (finished.sum() >= enough).expand(len(batch))

        output = run_generate(
            self.model,
            [reply.prompt + reply.tokens for reply in batch],
            width,
            min(max(reply.tokens_left for reply in batch), self.context_length - width),
            (),
            [should_stop],
            logits_processor=LogitsProcessorList([sample] if self.sampling.temperature else []),
            return_dict_in_generate=True,
            **cache,
        )
        self._append(batch, output.sequences[:, width:].tolist())
        return carried_cache(self.model, output), output.sequences.size(1)

    def _append(self, batch: list[Generation], new_tokens: Sequence[list[int]]) -> None:
        for reply, tokens in zip(batch, new_tokens, strict=True):
            for token in tokens[: reply.tokens_left]:
                if token in self.stop_ids:
                    reply.stopped = True
                    break
                reply.tokens.append(token)
