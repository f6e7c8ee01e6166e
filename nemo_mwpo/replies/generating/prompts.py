"""Reads the distinct prompts in a file of questions or of preference data, and tokenises them as training does."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from nemo_mwpo.cache import digest_of
from nemo_mwpo.console import say
from nemo_mwpo.data.files.row import Row
from nemo_mwpo.data.files.sources import find_sources
from nemo_mwpo.data.files.values import Values, has_rejected, require_columns
from nemo_mwpo.data.formats import conversations, rankings, tally, votes
from nemo_mwpo.data.formats.columns import Columns
from nemo_mwpo.data.formats.conversations import ChatPair
from nemo_mwpo.data.formats.detect import Pair, read_row
from nemo_mwpo.data.formats.messages import is_scored_turn, message, read_messages
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.unusable import EMPTY_QUESTION, Unusable
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.files import PLAIN_TEXT, PROMPT_COLUMNS, REPLY_COLUMNS, prompt_key, prompt_of
from nemo_mwpo.replies.generating import arena_hard

_TEXT_FILES = ("", ".txt", ".text", ".md")
_CONVERSATIONS = ("messages", "conversations")
_OUR_COLUMNS = (*PROMPT_COLUMNS, PLAIN_TEXT, *REPLY_COLUMNS)
_ROWS_SHOWN = 5


@dataclass(frozen=True)
class Prompt:
    """One prompt to reply to."""

    row: Json  # its columns in the file of replies
    tokens: list[int]  # empty for an endpoint


def read_prompts(name: str, data: DataSettings, encode: Callable[[Pair], list[int]] | None = None) -> list[Prompt]:
    """Returns the distinct prompts in the data ``name``, with the tokens that ``encode`` gives.

    It says which rows were left out. Of rows with the same prompt, the first gives the other columns.
    """
    columns, columns_seen = Columns(data.columns), set[str]()
    prompts: dict[str, Prompt] = {}
    left_out: dict[str, list[int]] = {}  # the rows' numbers, by reason
    for row in _read_rows(name, columns):
        given = row.values if isinstance(row.values, dict) else {}
        columns_seen.update(given)
        try:
            pair = _as_pair(_prompt_values(row.values, columns), row.decimal_comma, data.wrap_in_chat)
            ours = _prompt_columns(pair)
            if not ours.get("instruction", "").strip():
                raise Unusable(EMPTY_QUESTION)
            key = digest_of(prompt_key(ours), arena_hard.question_id(given))  # Each of its ids needs an answer.
            if key not in prompts:
                dataset = {} if isinstance(given.get("dataset"), str) else {"dataset": Path(row.source).stem}
                prompts[key] = Prompt(ours | _other_columns(given, ours) | dataset, encode(pair) if encode else [])
        except Unusable as reason:
            left_out.setdefault(str(reason), []).append(row.number)
        except UserError as error:
            raise row.error(error) from error
    columns.check_all_in(columns_seen)
    for cause, rows in left_out.items():
        shown = ", ".join(map(str, rows[:_ROWS_SHOWN])) + (", …" if len(rows) > _ROWS_SHOWN else "")
        say(f"{len(rows):,} left out: {cause} (row {shown})")
    if not prompts:
        raise UserError(f"{name} has no prompt to reply to.")
    return list(prompts.values())


def _is_reply(row: Json) -> bool:
    """Whether ``row`` is from a file that `generate` wrote."""
    return row.keys() >= {"instruction", "output", "generator", "tokens", "stopped"}


def _prompt_values(row: object, columns: Columns) -> Values:
    """Returns the columns from which the row's prompt is read, under our names."""
    if isinstance(row, dict) and _is_reply(row):
        return {"prompt": row["instruction"]} if row.get(PLAIN_TEXT) else prompt_of(row)
    if isinstance(row, dict) and arena_hard.question_id(row) is not None:
        return {"instruction": arena_hard.question(row)}
    return columns.rename(row)


def _other_columns(given: Json, ours: Json) -> Json:
    """Returns the row's own columns. One that has a name of ours, such as a reference "output", gets a prefix."""
    others = {name: value for name, value in given.items() if name not in _OUR_COLUMNS}
    if _is_reply(given):
        return others
    replaced = [name for name in _OUR_COLUMNS if given.get(name) not in (None, ours.get(name))]
    return others | {f"original_{name}": given[name] for name in replaced}


def _read_rows(name: str, columns: Columns) -> Iterator[Row]:
    """Yields the rows of any source that `train` reads, or a row for each line of a text file."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in _TEXT_FILES or not path.exists() or path.is_dir():
        for source in find_sources(name):
            yield from source.rows(columns.is_column)
        return
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name} cannot be read as UTF-8 text: {error}") from error
    yield from (Row(name, number, {"instruction": line}) for number, line in enumerate(lines, 1) if line.strip())


def _as_pair(row: Values, decimal_comma: bool, wrap_in_chat: bool) -> Pair:
    """Returns the row as a preference pair, since training's rules are written for pairs.

    A prompt that comes alone gets two placeholder responses, which are used for nothing else.
    """
    ranked_pairs = rankings.split_ranking(row, decimal_comma)
    if ranked_pairs:
        row = next((pair for pair in ranked_pairs if _has_preference(pair, decimal_comma)), ranked_pairs[0])
    elif not (has_rejected(row) or votes.response_columns(row)) and row.get("completions") is None:
        if row.keys().isdisjoint((*tally.PROMPT_COLUMNS, "history")):
            require_columns(row, "prompt")
        row = _without_final_responses(row) | {"chosen": " Yes.", "rejected": " No."}
    return read_row(row, wrap_in_chat, decimal_comma=decimal_comma).pair


def _has_preference(row: Values, decimal_comma: bool) -> bool:
    """Whether the row is a usable pair with two different responses."""
    with suppress(Unusable):
        pair = read_row(row, decimal_comma=decimal_comma).pair
        return pair.chosen != pair.rejected
    return False


def _without_final_responses(row: Values) -> Values:
    """Returns the row without the assistant turns with which its conversation ends, if it has one."""
    row = conversations.parse_json_conversations(row)
    column = conversations.list_column(row)
    if column not in _CONVERSATIONS:
        return row
    turns = read_messages(row[column], column)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    # In a file of replies, "instruction" is a transcript of these turns.
    return {name: value for name, value in row.items() if name != "instruction"} | {column: turns}


def _prompt_columns(pair: Pair) -> Json:
    """Returns the pair's prompt as the file of replies has it. Several turns are also written out as a transcript."""
    if not isinstance(pair, ChatPair):
        return {"instruction": pair.prompt, PLAIN_TEXT: True}
    turns = [*pair.prompt, *takewhile(lambda turn: not is_scored_turn(turn), pair.chosen)]
    extras = {"tools": pair.tools, "chat_template_kwargs": pair.arguments}
    if len(turns) == 1 and turns == [message("user", turns[0]["content"])]:
        return prompt_of({"instruction": turns[0]["content"]} | extras)
    transcript = "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)
    return prompt_of({"instruction": transcript, "messages": turns} | extras)
