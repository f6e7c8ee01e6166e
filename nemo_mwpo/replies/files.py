"""Reads and writes the file of replies. It has AlpacaEval's format: rows with an "instruction" and an "output"."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from nemo_mwpo.atomic import atomic_write, remove_abandoned, writing
from nemo_mwpo.cache import digest_of
from nemo_mwpo.data.files.row import Row
from nemo_mwpo.data.files.sources import find_sources
from nemo_mwpo.data.formats.messages import Message, message, read_messages
from nemo_mwpo.data.unusable import Unusable
from nemo_mwpo.destinations import require_local
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json

# The columns that identify a row's prompt. The last three are ours, for a prompt that is more than a question.
PROMPT_COLUMNS = ("instruction", "messages", "tools", "chat_template_kwargs")
PLAIN_TEXT = "plain_text"  # true where "instruction" was continued as it stands, without a chat template
REPLY_COLUMNS = ("output", "reasoning", "generator", "sample", "tokens", "stopped")


def prompt_of(row: Json) -> Json:
    """Returns the columns of ``row`` that describe its prompt."""
    return {name: row[name] for name in PROMPT_COLUMNS if row.get(name)}


def prompt_key(row: Json) -> str:
    """Returns a hash that is equal for rows with the same prompt."""
    return digest_of(prompt_of(row))


def template_arguments(row: Json) -> Json:
    """Returns what the chat template gets besides the turns: any tools, and its own arguments."""
    return {name: row[name] for name in ("tools", "chat_template_kwargs") if row.get(name)}


def turns_of(row: Json) -> list[Message]:
    """Returns the prompt of ``row`` as chat messages."""
    return row.get("messages") or [message("user", row["instruction"])]


def read_replies(name: str) -> Iterator[tuple[Row, Json]]:
    """Yields each row of a file of replies, and its checked values."""
    for row in chain.from_iterable(source.rows() for source in find_sources(name)):
        values = row.values if isinstance(row.values, dict) else {}
        has_texts = all(isinstance(values.get(column), str) for column in ("instruction", "output"))
        if not has_texts or not values["instruction"]:
            raise row.error('it needs the texts "instruction" and "output", as `nemo-mwpo generate` writes them.')
        if values.get("messages"):
            try:
                values = values | {"messages": read_messages(values["messages"], "messages")}
            except (Unusable, UserError) as error:
                raise row.error(error) from error
        yield row, values


def check_target(path: Path, inputs: Iterable[str]) -> None:
    """Checks before the long work that ``path`` can be written and is not an input, and creates its folder."""
    require_local(path, "--output")
    if path.exists() and any(Path(name).exists() and path.samefile(name) for name in inputs):
        raise UserError(f"{path} is also an input, which would be lost. Name another file.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    needed = [path] if path.exists() else []
    if not _is_stream(path):
        needed.append(path.parent)
    if path.is_dir() or not all(os.access(place, os.W_OK) for place in needed):
        raise UserError(f"{path} cannot be written. Name another file.")


def write_rows(path: Path, rows: list[Json]) -> None:
    """Writes a JSON array, or a row on each line if the name ends in .jsonl. A file appears whole or not at all."""
    is_lines = path.suffix == ".jsonl"
    with writing(path):
        remove_abandoned(path)
        with (
            nullcontext(path) if _is_stream(path) else atomic_write(path) as target,
            target.open("w", encoding="utf-8") as file,
        ):
            for value in rows if is_lines else [rows]:
                # A column that was kept from Parquet may hold a date, for example.
                print(json.dumps(value, indent=None if is_lines else 2, default=str), file=file)


def _is_stream(path: Path) -> bool:
    """Whether ``path`` must be written in place: a pipe, a device, or a link such as /dev/stdout."""
    return path.is_symlink() or (path.exists() and not path.is_file())
