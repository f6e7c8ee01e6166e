"""Decides which tokens of a pair are context, which are scored, and which pairs cannot be used."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from nemo_mwpo.data import unusable
from nemo_mwpo.data.files.row import MAX_ROW_CHARACTERS, TOO_LARGE
from nemo_mwpo.data.formats.conversations import ChatPair
from nemo_mwpo.data.formats.detect import Pair
from nemo_mwpo.data.formats.messages import is_transcript, with_system_prompt
from nemo_mwpo.data.formats.strings import TextPair
from nemo_mwpo.data.prefixes import shared_length
from nemo_mwpo.data.templates.chat import ChatRenderer
from nemo_mwpo.data.templates.texts import PairTexts, SideText
from nemo_mwpo.data.tokenizer import Tokenizer
from nemo_mwpo.data.tokens.pairs import Example
from nemo_mwpo.data.tokens.truncation import TRUNCATIONS, Truncator
from nemo_mwpo.data.unusable import Unusable
from nemo_mwpo.errors import UserError

_HUMAN = re.compile(r"\n\nHuman:.*?(?:\n\nAssistant:|\Z)", re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class TokenRules:
    """The settings that decide a pair's tokens."""

    max_length: int  # of the prompt and one response
    overlong: str = "drop"
    max_prompt_length: int | None = None  # when truncating; by default, half of max_length
    truncation: str = "fit"
    wrap_in_chat: bool = False
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    eos_after_verbatim: bool = False  # NeMo-Aligner's append_eod, for strings that were formatted beforehand
    eos_after_chat: bool = False  # NeMo-Aligner's append_eod, for conversations
    rejected: bool = True  # Without it, each example's rejected side is empty.
    unpaired: bool = False  # Each row has one response and its label. It needs `rejected` to be false.
    system_prompt: str | None = None  # for a conversation that has none
    add_bos: bool = False  # before a prompt that does not start with it
    add_eos: bool = False  # after a response whose last token is another, even if its turn has ended

    def __post_init__(self) -> None:
        if self.overlong not in ("drop", "truncate"):
            raise UserError(f"data.overlong={self.overlong} is not one of drop and truncate.")
        if self.truncation not in TRUNCATIONS:
            raise UserError(f"data.truncation={self.truncation} is not one of {', '.join(TRUNCATIONS)}.")
        if self.max_length < 2:
            raise UserError(f"data.max_length={self.max_length} leaves no room for a prompt and a response.")
        if self.max_prompt_length is not None:
            if self.overlong != "truncate":
                raise UserError("data.max_prompt_length only says how to truncate. Add data.overlong=truncate.")
            if not 0 < self.max_prompt_length < self.max_length:
                raise UserError(
                    f"data.max_prompt_length={self.max_prompt_length} must be at least 1, "
                    f"and below the length limit of {self.max_length}."
                )

    @property
    def prompt_limit(self) -> int:
        """How many tokens a truncated prompt keeps."""
        return self.max_prompt_length or self.max_length // 2

    def is_too_long(self, example: Example) -> bool:
        """Returns whether the example must be truncated or dropped."""
        caps_prompt = self.overlong == "truncate" and TRUNCATIONS[self.truncation].caps_every_prompt
        return example.sequence_length > self.max_length or (caps_prompt and len(example.prompt) > self.prompt_limit)


class Encoder:
    """Turns a pair into texts, and their tokens into an example. In between, the caller tokenises many at once."""

    def __init__(self, tokenizer: Tokenizer, rules: TokenRules) -> None:
        self.tokenizer = tokenizer
        self.rules = rules
        self.sides = 2 if rules.rejected else 1
        self.chat = ChatRenderer(tokenizer, rules.chat_template_kwargs, self.sides)
        added_bos = self.chat.bos if rules.add_bos else None
        mode = TRUNCATIONS[rules.truncation]
        self._truncator = Truncator(tokenizer, mode, rules.max_length, rules.prompt_limit, added_bos)
        self._has_added_eos = False
        # Strings that were formatted beforehand end with the template's token, which need not be the EOS.
        ends = [self.chat.eos]
        if tokenizer.template:
            with suppress(Unusable, UserError):
                ends.append(self.chat.probe(ChatPair([], [], [])).stop)
        self._turn_ends = tuple(end for end in ends if end)

    def texts(self, pair: Pair) -> PairTexts:
        """Returns the pair's texts, or raises `Unusable`."""
        if self.rules.rejected and pair.chosen == pair.rejected:
            raise Unusable(unusable.EQUAL_SIDES)
        if isinstance(pair, ChatPair):
            prompt = with_system_prompt(pair.prompt, self.rules.system_prompt)
            texts = self.chat.render_pair(replace(pair, prompt=prompt))
        elif pair.prompt.strip():
            responses = (pair.chosen, pair.rejected)[: self.sides]
            texts = PairTexts(pair.prompt, [self._string_side(pair.prompt, response) for response in responses])
        elif self.rules.rejected:
            raise Unusable(unusable.EMPTY_QUESTION)
        elif not pair.chosen.strip():
            raise Unusable(unusable.NOTHING_TO_SCORE)
        else:  # plain text
            texts = PairTexts("", [SideText(pair.chosen, [(0, len(pair.chosen))])])
        for side in texts.sides:
            _check_text(side.text)
        return texts

    def example(self, pair: Pair, texts: PairTexts, ids: Sequence[list[int]]) -> tuple[Example, bool]:
        """Returns the example and whether it was truncated, or raises `Unusable`.

        ``ids`` has the tokens of the prompt, and then those of each whole side.
        """
        prompt_ids, *side_ids = ids
        chosen_ids = side_ids[0]
        bos = self.tokenizer.bos_id
        if isinstance(pair, TextPair) and not pair.prompt:
            # Plain text is scored after a BOS, or else after its own first token.
            context_length = 0 if self.tokenizer.adds_bos and chosen_ids[:1] != [bos] else 1
        else:
            context_length = self._context_length(prompt_ids, chosen_ids, side_ids[-1])
        prompt = chosen_ids[:context_length]
        is_bare_text = isinstance(pair, TextPair) and pair.add_special_tokens
        wants_bos = self.rules.add_bos or (is_bare_text and self.tokenizer.adds_bos)
        if wants_bos and bos is not None and prompt[:1] != [bos]:
            prompt = [bos, *prompt]
        responses = [
            self._response(pair, texts, side, tokens, context_length)
            for side, tokens in zip(texts.sides, side_ids, strict=True)
        ]
        example = Example(np.array(prompt, "i4"), *responses)
        if self.rules.rejected and np.array_equal(example.chosen, example.rejected):
            raise Unusable(unusable.EQUAL_TOKENS)
        if 0 in example.scored_lengths[: self.sides]:
            raise Unusable(unusable.NOTHING_TO_SCORE)
        if not prompt:
            raise Unusable(unusable.NO_CONTEXT)
        if not self.rules.is_too_long(example):
            return example, False
        return self._truncate(example, texts), True

    def stop_ids(self) -> list[int]:
        """Returns the tokens that have ended a response so far, at which the trained model's generation must stop."""
        found = set()
        if self.chat.stops:
            found = {ids[-1] for ids in self.tokenizer.encode(sorted(self.chat.stops))}
        if self._has_added_eos and self.tokenizer.eos_id is not None:
            found.add(self.tokenizer.eos_id)
        return sorted(found)

    def _string_side(self, prompt: str, response: str) -> SideText:
        """Joins two strings. In a transcript of "Human:" and "Assistant:", the human's later turns are not scored."""
        if any(response.partition(end)[2].replace(end, "").strip() for end in self._turn_ends):
            raise Unusable("a response goes on after the end of a turn; give such a row as messages")
        text = prompt + response
        gaps = [gap.span() for gap in _HUMAN.finditer(text, len(prompt))] if is_transcript(prompt) else []
        edges = [len(prompt), *chain(*gaps), len(text)]
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        if gaps and gaps[-1][1] == len(text):  # Nothing answers the human's last turn, so it is cut off.
            return SideText(text[: gaps[-1][0]], spans[:-1])
        return SideText(text, spans)

    def _context_length(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> int:
        """Returns how many tokens of each whole side are context.

        A token can straddle the prompt's end on one side only. It is then scored, so that both share one context.
        """
        start = shared_length(prompt, chosen, rejected)
        rest = self.tokenizer.decode(prompt[start:]) if start < len(prompt) else ""
        if not rest:
            return start
        # What follows can also split the prompt's last token, as with two newlines, into tokens that are all its own.
        length = start
        for end in range(start + 1, shared_length(chosen, rejected) + 1):
            text = self.tokenizer.decode(chosen[start:end])
            if not text or not rest.startswith(text):
                break
            length = end
        return length

    def _response(
        self, pair: Pair, texts: PairTexts, side: SideText, ids: list[int], context_length: int
    ) -> np.ndarray:
        """Returns a side's tokens after the context, with any EOS added, and with ``~id`` for those not scored."""
        if isinstance(pair, ChatPair):
            wants_eos = self.rules.eos_after_chat
        else:
            wants_eos = pair.add_special_tokens or self.rules.eos_after_verbatim
        has_ended = side.text[len(texts.prompt) :].rstrip().endswith(self._turn_ends)
        eos = self.tokenizer.eos_id
        if eos is not None and ((wants_eos and not has_ended) or (self.rules.add_eos and ids[-1:] != [eos])):
            ids = [*ids, eos]
            self._has_added_eos = True
        tokens = np.array(ids, "i4")
        if side.scored != [(len(texts.prompt), len(side.text))]:
            # Mask the gap before each scored span. A token with any of a span's text is scored.
            edges = [len(texts.prompt), *chain(*side.scored)][:-1]
            places = self.tokenizer.locate(side.text, edges)
            places[0] = (context_length, context_length)
            for n in range(0, len(edges), 2):
                if edges[n] < edges[n + 1]:
                    gap = slice(places[n][1], places[n + 1][0])
                    tokens[gap] = ~tokens[gap]
        return tokens[context_length:]

    def _truncate(self, example: Example, texts: PairTexts) -> Example:
        if self.rules.overlong != "truncate":
            raise Unusable(unusable.TOO_LONG)
        cut = self._truncator.truncate(example, texts)
        if 0 in cut.scored_lengths[: self.sides]:
            raise Unusable(unusable.NOTHING_TO_SCORE)
        if np.array_equal(cut.chosen, cut.rejected):
            raise Unusable(unusable.EQUAL_WHEN_CUT)
        return cut


def _check_text(text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise UserError(TOO_LARGE)
    half = None if text.isascii() else _SURROGATE.search(text)
    if half:
        raise UserError(f"its text holds {half[0]!a}, half of a character that was cut in two. Remove it.")
