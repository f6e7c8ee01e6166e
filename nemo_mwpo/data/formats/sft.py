"""Reads a row for SFT, which needs no rejected response: a pair's chosen side, or a single conversation or text."""

import math
from contextlib import suppress
from dataclasses import replace

from nemo_mwpo.data.files.values import REJECTED, Values, has_rejected, read_number, read_text, require_columns
from nemo_mwpo.data.formats import conversations, detect, strings, votes
from nemo_mwpo.data.formats.conversations import ChatPair, Turns
from nemo_mwpo.data.formats.detect import Pair, ParsedRow
from nemo_mwpo.data.formats.messages import is_scored_turn, is_transcript, read_messages, read_transcript
from nemo_mwpo.data.formats.strings import TextPair
from nemo_mwpo.data.formats.tally import PROMPT_COLUMNS, vote_of
from nemo_mwpo.data.unusable import EMPTY_QUESTION, Unusable
from nemo_mwpo.errors import UserError

_REJECTED_COLUMN_OF = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "preferred_output": "non_preferred_output",
}
_RESPONSE_COLUMNS = ("completion", "output", "response", "answer")
COLUMNS = (*_RESPONSE_COLUMNS, "text")
# The labels of unpaired feedback, in lower case, and whether each is for a desirable response
THUMBS = dict.fromkeys(("true", "1", "1.0", "+1", "yes", "up", "good", "desirable"), True)
THUMBS |= dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "no", "down", "bad", "undesirable"), False)


def read_chosen(
    row: Values, wrap_in_chat: bool = False, has_template: bool = True, decimal_comma: bool = False
) -> ParsedRow:
    """Reads a row as a pair whose rejected side is empty. A fault in the row's rejected response does not drop it."""
    row = {name: value for name, value in row.items() if name not in ("rejected_tools", "rejected_reward")}
    if responses := detect.unordered_responses(row):
        row = votes.order_responses(
            conversations.parse_json_conversations(row), responses, decimal_comma, needs_loser=False
        )
        row = {name: value for name, value in row.items() if name not in responses}
    elif _is_marked_bad(row):
        raise Unusable("its label says that the reply is a bad one; data.columns.label=null ignores it")
    detect.check_is_text(row)
    name, pair = _read_as_pair(row, wrap_in_chat, has_template) or _read_one_side(row, wrap_in_chat, has_template)
    if isinstance(pair, ChatPair):
        pair = replace(pair, rejected=[])
    elif "prompt" in row and not pair.prompt.strip():
        raise Unusable(EMPTY_QUESTION)
    elif "prompt" in row or (pair.prompt.strip() and pair.chosen):
        pair = replace(pair, rejected="")
    else:  # No prompt can be told apart, so the whole text is trained on.
        pair = replace(pair, prompt="", chosen=pair.prompt + pair.chosen, rejected="")
    rewards = read_number(row, "chosen_reward", decimal_comma), math.nan
    if responses:
        return ParsedRow(detect.LABELLED, pair, rewards, vote_of(row))
    return ParsedRow(name, pair, rewards)


def _is_marked_bad(row: Values) -> bool:
    """Returns whether the row is one of KTO's unpaired ones, with a negative label."""
    label = str(row.get("label")).strip().lower()
    # Without KTO's "completion" column, a 0 is more likely to name a class.
    is_negative = label == "false" or (THUMBS.get(label) is False and "completion" in row)
    return is_negative and row.keys().isdisjoint(REJECTED)


def _read_as_pair(row: Values, wrap_in_chat: bool, has_template: bool) -> tuple[str, Pair] | None:
    """Reads the row as a pair if possible, since only the rejected side shows where two whole conversations diverge."""
    if has_rejected(row):
        with suppress(Unusable, UserError):
            reading = detect.read_row(row | {"chosen_reward": None}, wrap_in_chat, has_template)
            return reading.format, reading.pair
    return None


def _read_one_side(row: Values, wrap_in_chat: bool, has_template: bool) -> tuple[str, Pair]:
    """Returns the format's name and the pair, reading the row without its rejected columns."""
    row = {name: value for name, value in row.items() if name not in REJECTED}
    column = next(
        (column for column in (*_REJECTED_COLUMN_OF, *_RESPONSE_COLUMNS) if row.get(column) is not None), None
    )
    row = conversations.parse_json_conversations(row)
    if column not in _REJECTED_COLUMN_OF and (whole := _read_whole(row, has_response=column is not None)):
        name, found = whole
        pair = detect.build_pair(row, found, wrap_in_chat=False, has_template=has_template)
    elif column:
        name, pair = _read_prompt_and_response(row, column, wrap_in_chat, has_template)
        has_prompt = isinstance(row.get("prompt"), list) or column in _REJECTED_COLUMN_OF
        if has_prompt and name not in ("implicit prompt", "HH-RLHF"):
            return name, pair
    else:
        raise UserError(
            f"it has no reply to train on; its columns are {', '.join(row):.300}. If one of them holds a conversation, "
            "set data.columns.messages=COLUMN; for a question and its reply, data.columns.prompt and completion."
        )
    return name, _split_at_first_scored_turn(pair) if isinstance(pair, ChatPair) else pair


def _read_whole(row: Values, has_response: bool) -> tuple[str, TextPair | Turns] | None:
    """Returns the format's name and the row's whole conversation or text, if it has one.

    If the response is both in the conversation and in a column of its own, the conversation is used.
    """
    if column := conversations.list_column(row):
        turns = read_messages(row[column], column)
        if has_response and turns[-1]["role"] != "assistant":
            return None
        return conversations.LIST_FORMATS[column], (turns, [], [])
    if has_response or row.get("text") is None:
        return None
    text = read_text(row["text"], "text")
    if is_transcript(text):
        return "HH-RLHF", (read_transcript(text), [], [])
    return "text", TextPair("", text, "", add_special_tokens=True)


def _read_prompt_and_response(row: Values, column: str, wrap_in_chat: bool, has_template: bool) -> tuple[str, Pair]:
    """Reads the row as a pair with the response in ``column`` on both sides, so that any format of prompt works."""
    response = row[column]
    chosen = column if column in _REJECTED_COLUMN_OF else "chosen"
    # Checked here, because later errors would name the pair's columns and not the file's.
    if not isinstance(response, list | dict):
        read_text(response, column)
        if column in _RESPONSE_COLUMNS and row.keys().isdisjoint(PROMPT_COLUMNS):
            require_columns(row, "prompt")
    others = {name: value for name, value in row.items() if name != column}
    row = conversations.parse_json_conversations(others | {chosen: response, _REJECTED_COLUMN_OF[chosen]: response})
    name, found = detect.read_sides(row)
    if name == "TRL implicit":  # This refuses a row whose question is in a column of another name.
        name, found = "text", strings.read_whole_strings(row | {"rejected": ""})
    elif name.startswith("TRL") and column not in _REJECTED_COLUMN_OF:
        name = "prompt and completion"
    return name, detect.build_pair(row, found, wrap_in_chat, has_template)


def _split_at_first_scored_turn(pair: ChatPair) -> ChatPair:
    """Starts the response at the first scored turn. An opening greeting has no context, so it stays in the prompt."""
    turns = pair.prompt + pair.chosen
    start = next((index for index, turn in enumerate(turns) if index and is_scored_turn(turn)), len(turns))
    return replace(pair, prompt=turns[:start], chosen=turns[start:])
