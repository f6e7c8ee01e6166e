"""Tokenises a data set into the cache, once for all ranks and runs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path

import numpy as np

from nemo_mwpo.cache import cached_folder, digest_of, file_digest
from nemo_mwpo.console import Progress
from nemo_mwpo.data.files.sources import Source, as_list, find_sources, short_names
from nemo_mwpo.data.formats.columns import ColumnNames, Columns
from nemo_mwpo.data.formats.tally import drop_reasons
from nemo_mwpo.data.formats.unpaired import is_unpaired
from nemo_mwpo.data.tokenizer import Tokenizer
from nemo_mwpo.data.tokens.builder import Builder, RowBatch, RowStats, TokenizedBatch
from nemo_mwpo.data.tokens.pairs import INDEX, PairSet
from nemo_mwpo.data.tokens.rules import Encoder, TokenRules
from nemo_mwpo.data.tokens.workers import map_in_order
from nemo_mwpo.errors import UserError

# In characters. A batch is about a tenth of a second's work, and a row has a fixed cost besides that of its text.
_BATCH_SIZE = 200_000
_ROW_SIZE = 600


def prepare(
    names: str | Sequence[str],
    tokenizer: Tokenizer,
    rules: TokenRules,
    columns: ColumnNames | None = None,
    has_all_columns: bool = True,
) -> PairSet:
    """Returns the tokenised pairs of the sources ``names``, from the cache if they are there.

    Without ``has_all_columns``, ``columns`` may also name some that only another set has.
    """
    known = Columns(columns or {}, has_all_columns)
    entries = [find_sources(name) for name in as_list(names)]
    # This package's own code is in the key, so that no release reads tokens made by another's rules.
    code = [file_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    digests = [[source.digest() for source in entry] for entry in entries]
    key = digest_of(digests, tokenizer.digest(), asdict(rules), columns or {}, has_all_columns, code)
    folder = cached_folder("tokens", key, lambda to: _write(to, entries, known, Encoder(tokenizer, rules)))
    sizes = dict(zip(short_names(as_list(names)), map(len, entries), strict=True))
    return PairSet.open(folder, [source.name for source in chain(*entries)], sizes)


def starts_unpaired(names: str | Sequence[str], columns: ColumnNames) -> bool:
    """Returns whether the first row of the sources ``names`` is unpaired feedback, which all must then be."""
    known = Columns(columns, must_occur=False)
    sources = (source for name in as_list(names) for source in find_sources(name))
    first = next((row.values for source in sources for row in source.rows(known.is_column)), None)
    with suppress(UserError):  # Tokenising reports it, with the row's place.
        return isinstance(first, dict) and is_unpaired(known.for_each([first])[0].rename(first))
    return False


def _scan(entries: Sequence[Sequence[Source]], columns: Columns) -> tuple[list[int], list[Columns]]:
    """Returns each batch's number of rows, and each file's columns. This finds a broken line before tokenising."""
    entry_of_file = [number for number, entry in enumerate(entries) for _ in entry]
    sizes = []
    names_in_file = [set[str]() for _ in entry_of_file]
    for batch in _batches([*chain(*entries)], columns):
        sizes.append(len(batch))
        for source, row in batch:
            if isinstance(row.values, dict):
                names_in_file[source].update(row.values)
    files = list(zip(entry_of_file, names_in_file, strict=True))
    names_in_entry = [set[str]() for _ in entries]
    for entry, names in files:
        names_in_entry[entry] |= names
    entry_columns = columns.for_each(names_in_entry)
    return sizes, [entry_columns[entry].for_file(names) for entry, names in files]


def _write(folder: Path, entries: Sequence[Sequence[Source]], columns: Columns, encoder: Encoder) -> None:
    """Writes the files that `PairSet.open` reads."""
    sizes, file_columns = _scan(entries, columns)
    builder = Builder(file_columns, encoder)
    batches = _batches([*chain(*entries)], columns)

    def agrees_on_template(batch: TokenizedBatch) -> bool:
        return encoder.chat.cache.merge(batch.template_cache_entries)

    # The first batch is built here, so that workers begin with the template compiled and probed.
    first = map(builder.build, islice(batches, 1))
    stats = RowStats()
    tokens_written = 0
    with (
        Progress("Tokenising", sum(sizes), "rows", shown=True) as progress,
        closing(map_in_order(builder.build, batches, len(sizes) - 1, agrees_on_template)) as others,
        (folder / "index").open("wb") as index_file,
        (folder / "tokens").open("wb") as token_file,
    ):
        for batch in chain(first, others):
            lengths = batch.index["lengths"].sum(axis=1, dtype="i8")
            batch.index["start"] = tokens_written + np.cumsum(lengths) - lengths
            tokens_written += len(batch.tokens)
            index_file.write(batch.index.tobytes())
            token_file.write(batch.tokens.tobytes())
            stats.add(batch.stats)
            progress.advance(batch.stats.rows)
    if stats.votes:
        _drop_outvoted(folder / "index", stats)
    facts = {
        "dropped": sorted(stats.dropped),
        "formats": stats.formats,
        "token_ids": sorted(stats.token_ids),
        "stop_ids": sorted(stats.stop_ids),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


def _drop_outvoted(index_path: Path, stats: RowStats) -> None:
    """Removes from the index the votes that other rows on the same responses outvote, or only repeat."""
    reasons = dict(zip(stats.votes, drop_reasons([*stats.votes.values()]), strict=True))
    index = np.fromfile(index_path, INDEX)
    keep = np.ones(len(index), bool)
    for number, (source, row) in enumerate(index[["source", "row"]].tolist()):
        if reason := reasons.get((source, row)):
            stats.dropped.append((source, row, reason))
            keep[number] = False
    index_path.write_bytes(index[keep].tobytes())


def _batches(sources: Sequence[Source], columns: Columns) -> Iterator[RowBatch]:
    batch = []
    size = 0
    for number, source in enumerate(sources):
        for row in source.rows(columns.is_column):
            batch.append((number, row))
            size += _ROW_SIZE + row.size
            if size >= _BATCH_SIZE:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch
