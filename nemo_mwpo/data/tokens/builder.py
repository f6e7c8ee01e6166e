"""Renders and tokenises one batch of rows, in the main process or in a worker."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from nemo_mwpo.data.files.row import Row
from nemo_mwpo.data.formats import rankings
from nemo_mwpo.data.formats.columns import Columns
from nemo_mwpo.data.formats.conversations import ChatPair
from nemo_mwpo.data.formats.detect import ParsedRow, read_row
from nemo_mwpo.data.formats.messages import is_scored_turn
from nemo_mwpo.data.formats.sft import read_chosen
from nemo_mwpo.data.formats.tally import Vote
from nemo_mwpo.data.formats.unpaired import read_unpaired
from nemo_mwpo.data.templates.chat import REWRITTEN
from nemo_mwpo.data.templates.template_cache import CacheEntry
from nemo_mwpo.data.templates.texts import PairTexts
from nemo_mwpo.data.tokens.pairs import INDEX, NO_LABEL, Example, ids_of
from nemo_mwpo.data.tokens.rules import Encoder
from nemo_mwpo.data.unusable import Unusable
from nemo_mwpo.errors import UserError

_CHARACTERS_AT_ONCE = 1_000_000  # A template may write much more than a row holds.
RowBatch = list[tuple[int, Row]]  # each row with the number of its source


class _Rendered(NamedTuple):
    source: int
    row: int
    reading: ParsedRow
    texts: PairTexts


@dataclass
class RowStats:
    """What is recorded about some rows, besides their pairs."""

    rows: int = 0
    dropped: list[tuple[int, int, str]] = field(default_factory=list)  # source, row and reason
    formats: Counter[str] = field(default_factory=Counter)
    token_ids: set[int] = field(default_factory=set)
    stop_ids: set[int] = field(default_factory=set)
    votes: dict[tuple[int, int], Vote] = field(default_factory=dict)  # by source and row

    def add(self, other: "RowStats") -> None:
        self.rows += other.rows
        self.dropped += other.dropped
        self.formats += other.formats
        self.token_ids |= other.token_ids
        self.stop_ids |= other.stop_ids
        self.votes |= other.votes


@dataclass(frozen=True)
class TokenizedBatch:
    """The result for one batch of rows, which a worker sends to its parent."""

    index: np.ndarray  # [pairs] of INDEX, without each pair's start
    tokens: np.ndarray  # [tokens]: prompt, chosen and rejected, pair after pair
    stats: RowStats
    template_cache_entries: list[CacheEntry]


@dataclass(frozen=True)
class Builder:
    """Turns batches of rows into index records and tokens."""

    columns: Sequence[Columns]  # of each file
    encoder: Encoder

    def build(self, batch: RowBatch) -> TokenizedBatch:
        """Tokenises the rows. Each pair is either in the result's index, or among its dropped rows."""
        stats = RowStats(len(batch))
        records = []
        parts = [np.empty(0, "i4")]
        for chunk in self._render(batch, stats):
            ids = iter(self.encoder.tokenizer.encode([text for rendered in chunk for text in rendered.texts.wholes]))
            for rendered in chunk:
                own_ids = list(islice(ids, len(rendered.texts.wholes)))
                try:
                    example, is_truncated = self.encoder.example(rendered.reading.pair, rendered.texts, own_ids)
                except Unusable as reason:
                    stats.dropped.append((rendered.source, rendered.row, str(reason)))
                    continue
                records.append(_index_record(rendered, example, is_truncated))
                parts += [example.prompt, example.chosen, example.rejected]
        tokens = np.concatenate(parts)
        stats.token_ids = set(np.flatnonzero(np.bincount(ids_of(tokens))).tolist())
        stats.stop_ids = set(self.encoder.stop_ids())
        return TokenizedBatch(np.array(records, INDEX), tokens, stats, self.encoder.chat.cache.take_new())

    def _render(self, batch: RowBatch, stats: RowStats) -> Iterator[list[_Rendered]]:
        """Yields the usable pairs, in chunks that are small enough to tokenise at once."""
        chunk = []
        characters = 0
        for source, row in batch:
            try:
                for found in self._pairs(source, row, stats):
                    if isinstance(found, Unusable):
                        stats.dropped.append((source, row.number, str(found)))
                        continue
                    reading, texts = found
                    chunk.append(_Rendered(source, row.number, reading, texts))
                    characters += sum(map(len, texts.wholes))
                    if characters >= _CHARACTERS_AT_ONCE:
                        yield chunk
                        chunk = []
                        characters = 0
            except UserError as error:
                raise row.error(error) from error
        if chunk:
            yield chunk

    def _pairs(self, source: int, row: Row, stats: RowStats) -> Iterator[tuple[ParsedRow, PairTexts] | Unusable]:
        """Yields each of the row's pairs, or why it is left out."""
        rules = self.encoder.rules
        has_template = self.encoder.tokenizer.template is not None
        whole = self.columns[source].rename(row.values)
        read = read_row if rules.rejected else read_unpaired if rules.unpaired else read_chosen
        try:
            ranked = rankings.split_ranking(whole, row.decimal_comma, best_only=not rules.rejected)
        except Unusable as reason:
            yield reason
            return
        for values in ranked or [whole]:
            try:
                reading = read(values, rules.wrap_in_chat, has_template, row.decimal_comma)
            except Unusable as reason:
                yield reason
                continue
            stats.formats[rankings.FORMAT if ranked else reading.format] += 1
            if reading.vote:
                stats.votes[source, row.number] = reading.vote
            yield from self._rendered_pairs(reading)

    def _rendered_pairs(self, reading: ParsedRow) -> Iterator[tuple[ParsedRow, PairTexts] | Unusable]:
        """Yields the pair with its texts, or why it is left out.

        If the template rewrites earlier turns, a conversation with no rejected side gives an example for each turn.
        """
        pair = reading.pair
        try:
            yield reading, self.encoder.texts(pair)
        except Unusable as reason:
            if self.encoder.rules.rejected or str(reason) != REWRITTEN or not isinstance(pair, ChatPair):
                yield reason
                return
            for place, turn in enumerate(pair.chosen):
                if is_scored_turn(turn):
                    part = replace(pair, prompt=pair.prompt + pair.chosen[:place], chosen=[turn])
                    yield from self._rendered_pairs(replace(reading, pair=part))


def _index_record(rendered: _Rendered, example: Example, is_truncated: bool) -> tuple[object, ...]:
    """Returns the fields of `INDEX`, in its order."""
    # Plain texts have no prompt, and must not all get the same key.
    prompt = rendered.texts.prompt or rendered.texts.sides[0].text
    prompt_key = int.from_bytes(hashlib.blake2b(prompt.encode(), digest_size=8).digest(), "little")
    return (
        rendered.source,
        rendered.row,
        0,  # the start, which is known only when the batch is written
        example.lengths,
        example.scored_lengths,
        rendered.reading.rewards,
        NO_LABEL if rendered.reading.is_desirable is None else rendered.reading.is_desirable,
        is_truncated,
        example.key(),
        example.key(swapped=True),
        prompt_key,
    )
