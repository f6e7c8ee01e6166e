"""Detects a row's format from its columns, and reads it as a preference pair."""

from dataclasses import dataclass

from nemo_mwpo.data.files.values import Values, describe, read_number, require_columns
from nemo_mwpo.data.formats import conversations, strings, votes
from nemo_mwpo.data.formats.conversations import ChatPair, Turns, read_responses, split_conversations
from nemo_mwpo.data.formats.messages import is_transcript, message, read_messages, read_transcript
from nemo_mwpo.data.formats.strings import TextPair
from nemo_mwpo.data.formats.tally import PROMPT_COLUMNS, Vote
from nemo_mwpo.data.unusable import NOT_TEXT, TIE, Unusable
from nemo_mwpo.errors import UserError

Pair = TextPair | ChatPair
MEDIA = ("image", "images", "videos", "audios")
LABELLED = "labelled responses"


@dataclass(frozen=True)
class ParsedRow:
    """A row's pair, with the name of the format that it was in."""

    format: str
    pair: Pair
    rewards: tuple[float, float]  # chosen and rejected; NaN where the row gives none
    vote: Vote | None = None  # only for SFT, on a row whose label or scores chose the response
    is_desirable: bool | None = None  # only for unpaired feedback


def read_row(
    row: Values, wrap_in_chat: bool = False, has_template: bool = True, decimal_comma: bool = False
) -> ParsedRow:
    """Reads a row, whose columns have our names, as a pair. Raises `Unusable` if it is to be dropped."""
    row = conversations.parse_json_conversations(row)
    if responses := unordered_responses(row):
        row = votes.order_responses(row, responses, decimal_comma)
    check_is_text(row)
    name, found = read_sides(row)
    pair = build_pair(row, found, wrap_in_chat, has_template)
    rewards = read_number(row, "chosen_reward", decimal_comma), read_number(row, "rejected_reward", decimal_comma)
    return ParsedRow(LABELLED if responses else name, pair, rewards)


def unordered_responses(row: Values) -> votes.TwoColumns | None:
    """Returns the columns of the two responses, if a label or scores must still say which is the chosen one."""
    is_ordered = row.get("rejected") is not None or row.get("rejected_response") is not None
    return None if is_ordered else votes.response_columns(row)


def check_is_text(row: Values) -> None:
    if any(map(row.get, MEDIA)):
        raise Unusable(NOT_TEXT)


def build_pair(row: Values, found: TextPair | Turns, wrap_in_chat: bool, has_template: bool) -> Pair:
    """Returns the pair of what `read_sides` has ``found`` and the row's other columns, such as ``system``."""
    if isinstance(found, TextPair):
        found = _as_turns_if_needed(row, found, wrap_in_chat, has_template)
    pair = found if isinstance(found, TextPair) else conversations.build_chat_pair(row, *found)
    _check_prompt_columns(row, pair)
    return pair


def read_sides(row: Values) -> tuple[str, TextPair | Turns]:
    """Returns the name of the row's format, and its prompt and two responses, as strings or as turns."""
    has = {column for column, value in row.items() if value is not None}
    has_chosen = has & {"chosen", "chosen_response"}
    if "messages" in has and has & {"rejected_response", "rejected_messages"} and not has_chosen:
        return "ms-swift", _read_swift(row)
    sides = ("chosen_response", "rejected_response")
    if has & set(sides):
        if strings.are_strings(row, *sides):
            return "NeMo-Aligner", strings.read_strings(row, *sides, add_special_tokens=False)
        return "NeMo-Aligner chat", read_responses(row, conversations.read_prompt(row)[1], *sides)
    if has & {"preferred_output", "non_preferred_output"}:
        return "OpenAI", _read_openai(row)
    if "completions" in has and not has & {"chosen", "rejected"}:
        return "NeMo-RL", _read_nemo_rl(row)
    require_columns(row, "chosen", "rejected")
    chosen, rejected = row["chosen"], row["rejected"]
    if is_transcript(chosen) and is_transcript(rejected) and "conversations" not in has:
        return "HH-RLHF", split_conversations(read_transcript(chosen), read_transcript(rejected))
    if isinstance(chosen, list) and isinstance(rejected, list) and (whole := _whole_conversations(row)):
        return "implicit prompt", whole
    if strings.are_strings(row, "chosen", "rejected"):
        if "prompt" in row:
            return "TRL standard", strings.read_strings(row, "chosen", "rejected", add_special_tokens=True)
        return "TRL implicit", strings.read_whole_strings(row)
    name, prompt = conversations.read_prompt(row)
    return name, read_responses(row, prompt)


def _whole_conversations(row: Values) -> Turns | None:
    """Splits the two responses if each is a whole conversation, and no other column has turns to go before them."""
    sides = read_messages(row["chosen"], "chosen"), read_messages(row["rejected"], "rejected")
    if not all(side and side[0]["role"] != "assistant" for side in sides):
        return None
    if isinstance(row.get("prompt"), list) and row["prompt"]:
        return None
    if column := conversations.list_column(row):  # UltraFeedback's `messages` is its chosen side again.
        turns = read_messages(row[column], column)
        if turns[-1]["role"] != "assistant" or turns[0]["content"] != sides[0][0]["content"]:
            return None
    return split_conversations(*sides)


def _as_turns_if_needed(row: Values, pair: TextPair, wrap_in_chat: bool, has_template: bool) -> TextPair | Turns:
    """Turns plain strings into chat turns, if the settings or the row's other columns call for that."""
    if not (wrap_in_chat or strings.needs_chat(row, pair)):
        return strings.without_repeated_prompt(pair)
    if not (wrap_in_chat or has_template):
        raise Unusable("its system, history or tools column needs a chat template, and there is none")
    if "prompt" not in row:
        raise Unusable("it is whole text, which has no question to make a user's turn of")
    return [message("user", pair.prompt)], [message("assistant", pair.chosen)], [message("assistant", pair.rejected)]


def _check_prompt_columns(row: Values, pair: Pair) -> None:
    """Drops a row in which a column that could be the prompt has text that the pair lacks.

    Also drops a conversation whose two responses both repeat the prompt.
    """
    if isinstance(pair, TextPair):
        texts = [pair.prompt]
    else:
        texts = [turn["content"].strip() for turn in pair.prompt + pair.chosen + pair.rejected]
        sides = (row.get(side, row.get(f"{side}_response")) for side in ("chosen", "rejected"))
        if pair.prompt and all(strings.repeats_prompt(side, pair.prompt[-1]["content"]) for side in sides):
            raise Unusable("both responses begin with the whole prompt")
    whole, known = "\n\n".join(texts), set(texts)
    for column in PROMPT_COLUMNS:
        if not isinstance(row.get(column), str | list):
            continue
        turns = read_messages(row[column], column, "user")
        questions = {turn["content"].strip() for turn in turns if turn["role"] != "assistant"}
        missing = [question for question in questions - known if question not in whole]
        if column == "prompt":  # Beside whole conversations, it may be their turns written out as one text.
            missing = [question for question in missing if not any(text and text in question for text in texts)]
        if missing:
            raise Unusable(f"its {column} is not in its prompt's turns; data.columns.{column}=null ignores it")


def _read_swift(row: Values) -> Turns:
    """Reads ms-swift's format: the chosen conversation, and either a rejected one or only its response."""
    chosen = read_messages(row["messages"], "messages")
    column = "rejected_messages" if row.get("rejected_messages") is not None else "rejected_response"
    rejected = read_messages(row[column], column)
    if rejected and rejected[0]["role"] in ("system", "user"):
        if chosen and chosen[0]["role"] == "system" and rejected[0]["role"] != "system":
            rejected = [chosen[0], *rejected]
        return split_conversations(chosen, rejected)
    # A plain response replaces the last assistant turn. One with tool calls replaces all since the user's last turn.
    prompt_roles = ("user",) if any("tool_calls" in turn for turn in rejected) else ("user", "tool")
    start = max((index + 1 for index, turn in enumerate(chosen) if turn["role"] in prompt_roles), default=0)
    return chosen[:start], chosen[start:], rejected


def _read_openai(row: Values) -> Turns:
    require_columns(row, "input")
    request = row["input"]
    if not isinstance(request, dict) or "messages" not in request:
        raise UserError(f'input is {describe(request)}, where an object with "messages" belongs.')
    prompt = read_messages(request["messages"], "input.messages", "user")
    return read_responses(row, prompt, "preferred_output", "non_preferred_output")


def _read_nemo_rl(row: Values) -> Turns:
    require_columns(row, "context", "completions")
    try:
        best, worst = sorted(row["completions"], key=lambda completion: float(completion["rank"]))
        sides = {"chosen": best["completion"], "rejected": worst["completion"]}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError('completions must be objects, each with a "rank" and a "completion".') from error
    if not float(best["rank"]) < float(worst["rank"]):
        raise Unusable(TIE)
    return read_responses(row | sides, read_messages(row["context"], "context", "user"))
