"""``nemo-mwpo inspect``: shows what training would make of a data set, without loading any weights."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from nemo_mwpo.aligner.data.reading import read_as_aligner
from nemo_mwpo.backends import Backend
from nemo_mwpo.config.compose import parser_for, read_settings
from nemo_mwpo.config.settings import ModelSettings, Settings
from nemo_mwpo.console import say
from nemo_mwpo.data.files.sources import short_names
from nemo_mwpo.data.inspection import (
    PERCENTILES,
    Facts,
    epoch_shares,
    inspect_set,
    render_pair,
    shared_prompts,
    sharing,
)
from nemo_mwpo.data.tokenizer import Tokenizer
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.engine.input_loading import read_data
from nemo_mwpo.errors import UserError
from nemo_mwpo.methods.mwpo import MWPO
from nemo_mwpo.models.hub.files import ModelFiles
from nemo_mwpo.models.loading import open_model
from nemo_mwpo.models.nemo.archive import is_nemo

_BAR_WIDTH = 40
_PREFIX_SHARING_TITLES = {
    "prompt_once": "by sharing only each pair's prompt",
    "tree": "by `train`'s prefix tree",
    "grouped_by_prompt": "with data.group_by_prompt=true",
}
_ROWS_SHOWN = 5
_CHARACTERS_SHOWN = 2000


def main(arguments: list[str]) -> None:
    parser = parser_for("inspect", "Show what training would make of data.train. It needs only the tokenizer.")
    parser.add_argument("--json", action="store_true", help="print everything as one JSON object")
    parser.add_argument("--row", metavar="[FILE:]N", help="render this row of data.train, by default of its first file")
    options = parser.parse_intermixed_args(arguments)
    settings = read_settings(options.overrides)
    if not settings.model.name or not settings.data.train:
        raise UserError("Inspection needs data.train, and model.name for the tokenizer.")
    tokenizer, sets = _read_tokenizer_and_data(settings.model.name, settings)
    method, train = settings.make_method(), sets["train"]
    mwpo = method if isinstance(method, MWPO) else MWPO()
    facts: Facts = {split: inspect_set(pairs, mwpo) for split, pairs in sets.items()}
    if "validation" in sets:
        facts["shared_prompts"] = shared_prompts(train, sets["validation"])
    if len(train):
        limit = settings.train.micro_batch_tokens or Backend.micro_batches.usual
        mix = settings.data.mix(train)
        facts["epoch"] = epoch_shares(train, mix)
        facts["sharing"] = sharing(train, mix, settings.train.global_batch_size, limit)
        facts["pair"] = render_pair(train, _pair_index(train, options.row), tokenizer)
    say(json.dumps(facts, indent=2) if options.json else "\n".join(_format_facts(facts)))
    train.require_pairs()


def _read_tokenizer_and_data(name: str, settings: Settings) -> tuple[Tokenizer, dict[str, PairSet]]:
    """Returns the tokenizer and the pairs by split, read as `train` would or, for a .nemo, as `aligner` would."""
    needs = settings.make_method().needs
    if is_nemo(name):
        return read_as_aligner(name, settings.data, needs)
    model = ModelFiles(name, settings.model.trust_remote_code)
    if model.is_adapter:
        model, _ = open_model(name, settings.model.implementation, settings.model.trust_remote_code)
    return read_data(model, settings.data, _context_length(model, settings.model), needs)


def _context_length(model: ModelFiles, settings: ModelSettings) -> int:
    """Returns training's context length. A model that cannot be trained, or a tokenizer alone, gets a guess."""
    with suppress(UserError):
        return open_model(model.name, settings.implementation, settings.trust_remote_code)[0].positions
    config = model.config if (model.folder / "config.json").is_file() else {}
    return config.get("max_position_embeddings") or min(model.tokenizer().model_max_length, sys.maxsize)


def _pair_index(pairs: PairSet, location: str | None) -> int:
    """Returns the index of the first pair from the row that ``--row`` names, or 0 without that option."""
    if location is None:
        return 0
    file, _, row_text = location.rpartition(":")
    short = short_names(pairs.sources)
    named = [index for index, source in enumerate(pairs.sources) if file in ("", source, short[index])]
    if not (named and row_text.isdecimal()):
        raise UserError(f"--row {location} must be N or FILE:N, where FILE is one of {', '.join(short):.300}.")
    source, row = pairs.sources[named[0]], int(row_text)
    found = np.flatnonzero((pairs.index["source"] == named[0]) & (pairs.index["row"] == row))
    if len(found):
        return int(found[0])
    reasons = (dropped.reason for dropped in pairs.dropped if (dropped.file, dropped.row) == (source, row))
    reason = next(reasons, "it is held out, or past the end")
    raise UserError(f"Row {row_text} of {source} is not trained on: {reason}.")


def _format_facts(facts: Facts) -> Iterator[str]:
    """Yields the lines that are printed without --json."""
    for split in ("train", "validation"):
        if split in facts:
            yield f"data.{split}: {', '.join(facts[split]['sources'])}"
            yield from (f"  {line}".rstrip() for line in _format_split(facts[split]))
            yield ""
    epoch = facts.get("epoch", ())
    if len(epoch) > 1 or any(row["weight"] != 1 for row in epoch):
        yield from _format_epoch(epoch)
    if "shared_prompts" in facts:
        yield _format_count("Validation pairs whose prompt is trained on", facts["shared_prompts"]) + "\n"
    if shares := facts.get("sharing"):
        yield (
            f"Tokens saved against computing each sequence alone, at {shares['global_batch_size']:,} pairs a step and "
            f"{shares['micro_batch_tokens']:,} tokens a micro-batch"
        )
        yield from (f"  {1 / shares[name]:5.2f}× {title}" for name, title in _PREFIX_SHARING_TITLES.items())
        yield ""
    if pair := facts.get("pair"):
        yield from _format_pair(pair)


def _format_pair(pair: Facts) -> Iterator[str]:
    """Yields the example pair's text, with the tokens that the loss counts in brackets."""
    yield f"{pair['place']}, with the scored tokens between ⟦ and ⟧"
    yield f"── context, {len(pair['context']['tokens']):,} tokens\n{_shorten(pair['context']['text'])}"
    for side in ("chosen", "rejected"):
        if side not in pair:
            continue
        text = ""
        for part in pair[side].get("parts", [{"text": pair[side]["text"], "scored": True}]):
            shortened = _shorten(part["text"])
            text += f"⟦{shortened}⟧" if part["scored"] else shortened
        yield f"── {side}, {len(pair[side]['tokens']):,} tokens\n{text}"


def _format_epoch(rows: list[Facts]) -> Iterator[str]:
    """Yields a table of how much each source contributes to an epoch."""
    yield f"{'Pairs':>11}{'Weight':>8}{'In an epoch':>13}{'Share':>8}{'Of scored tokens':>18}  Source"
    for row in rows:
        counts = f"{row['pairs']:11,}{row['weight']:8g}{row['pairs_in_epoch']:13,}"
        yield f"{counts}{row['share']:8.1%}{row['share_of_scored_tokens']:18.1%}  {row['source']}"
    yield ""


def _format_split(facts: Facts) -> Iterator[str]:
    """Yields one split's counts, dropped rows, token lengths and length bias."""
    yield f"Format: {', '.join(facts['formats']) or 'none'}"
    yield f"Pairs: {facts['rows']:,}, of which {facts['kept']:,} kept ({facts['truncated']:,} truncated)"
    for reason, count in facts["reasons"].items():
        found = [row for row in facts["dropped"] if row["reason"] == reason][:_ROWS_SHOWN]
        rows = [str(row["row"]) for row in found if row["file"] == found[0]["file"]]
        file = f"{found[0]['file']}, " if len(facts["sources"]) > 1 else ""
        ellipsis = ", …" if count > len(rows) else ""
        yield f"  {count:,} dropped: {reason} ({file}row {', '.join(rows)}{ellipsis})"
    if not facts["kept"]:
        return
    if "desirable" in facts:
        yield f"Labels: {facts['desirable']:,} desirable, {facts['kept'] - facts['desirable']:,} undesirable"
    yield _format_count("Duplicates", facts["duplicates"])
    if "both_labels" in facts:
        yield _format_count("Pairs that appear with both labels", facts["both_labels"])
    yield ""
    yield f"{'Tokens':10}" + "".join(f"{name:>9}" for name in PERCENTILES)
    for name, values in facts["lengths"].items():
        yield f"{name:10}" + "".join(f"{value:9,}" for value in values.values())
    yield ""
    yield "Pairs by sequence length (prompt and longer response)"
    tallest = max(bar["pairs"] for bar in facts["histogram"])
    for bar in facts["histogram"]:
        width = math.ceil(_BAR_WIDTH * bar["pairs"] / tallest)
        yield f"{bar['from']:8,} to {bar['to']:<8,}{bar['pairs']:9,} {'█' * width}"
    bias = facts.get("length_bias")
    if bias is None:
        return
    yield ""
    yield (
        f"The chosen response is the longer in {bias['chosen_longer']:.1%} of the pairs; "
        f"the mean difference is {bias['mean_extra_tokens']:+.1f} tokens."
    )
    yield (
        f"MWPO (alpha={bias['alpha']}, length_lambda={bias['length_lambda']}) starts by giving those pairs "
        f"{bias['weight_of_chosen_longer']:.1%} of the weight. The mean length_weight is "
        f"{bias['mean_length_weight']:.3f}."
    )


def _format_count(title: str, found: Facts) -> str:
    """Returns a line with a count of pairs and the location of the first."""
    return f"{title}: {found['pairs']:,}" + (f" (the first is {found['first'][0]})" if found["pairs"] else "")


def _shorten(text: str) -> str:
    """Returns the text, without its middle if it is long."""
    half, cut = _CHARACTERS_SHOWN // 2, len(text) - _CHARACTERS_SHOWN
    return f"{text[:half]} […{cut:,} characters…] {text[-half:]}" if cut > 0 else text
