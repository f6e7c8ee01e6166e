"""Converts chat messages, however a data set writes them, to the form that chat templates expect."""

import json
import re
from itertools import dropwhile

from nemo_mwpo.data.files.values import describe, read_text
from nemo_mwpo.data.formats.tools import read_calls, read_wrapped_calls
from nemo_mwpo.data.unusable import NOT_TEXT, Unusable
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json

Message = Json  # "role", "content", and whatever else a template may read

# The keys for a message's reasoning. Templates and releases of transformers differ in which they read, so all are set.
REASONING = ("reasoning_content", "thinking", "reasoning")
# The key for a message's parts in order. It is set only if reasoning is anywhere but at the start of an assistant turn.
PARTS = "ordered_parts"
_CALL = "tool_call"
_ROLES = {role: role for role in ("system", "user", "assistant", "tool", _CALL)}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "tool_response": "tool", "function_call": _CALL}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_scored_turn(turn: Message) -> bool:
    """Returns whether a response's turn is scored: it is the assistant's, and "weight" or "loss" does not mask it."""
    return turn["role"] == "assistant" and turn.get("weight") != 0 and turn.get("loss") is not False


def read_messages(value: object, column: str, role: str = "assistant") -> list[Message]:
    """Returns the turns in a list of messages, in one message, or in a string, which becomes a turn of ``role``."""
    if isinstance(value, str):
        return [message(role, value)]
    turns: list[Message] = []
    for item in value if isinstance(value, list) else [value]:
        turn = _read_message(item, column)
        if turn["role"] != _CALL:
            turns.append(turn)
            continue
        # ShareGPT and ms-swift give each call a turn, but templates want one assistant turn with all its calls.
        if not turns or turns[-1]["role"] != "assistant":
            turns.append(message("assistant", ""))
        turns[-1] = _merge_call(turns[-1], turn)
    return turns


def _merge_call(assistant: Message, call_turn: Message) -> Message:
    """Returns the assistant's turn with the calls in ``call_turn``, and any reasoning before them, added."""
    merged = call_turn | assistant
    reasoning, end_mark, call = call_turn["content"].rpartition("</think>")
    merged["content"] += reasoning + end_mark
    try:
        merged["tool_calls"] = merged.get("tool_calls", []) + read_wrapped_calls(call)
    except UserError as error:
        raise Unusable("a turn that calls a function is not a JSON object") from error
    return merged


def _read_message(item: object, column: str) -> Message:
    """Returns one message with a standard role, its content as a string, and its reasoning under `REASONING`."""
    if isinstance(item, dict) and "role" not in item and "from" in item:
        item = {_SHAREGPT_KEYS.get(key, key): value for key, value in item.items()}
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise UserError(f'{column} holds {describe(item)}, where a message with "role" and "content" belongs.')
    # Templates test whether a key is present, so nulls and an empty list of calls must go.
    turn = {key: value for key, value in item.items() if value is not None}
    turn.pop(PARTS, None)
    # A template would write "User" or "human" out verbatim. An unknown role may be the template's own, and stays.
    turn["role"] = _ROLES.get(turn["role"].strip().lower(), turn["role"])
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = read_calls(calls)
    elif calls := turn.pop("function_call", None):
        turn["tool_calls"] = read_wrapped_calls(calls)
    reasoning = next((read_text(turn[key], f"{key} in {column}") for key in REASONING if turn.get(key)), "")
    content = turn.get("content", turn.get("refusal", "" if calls or reasoning else None))
    if content is None:
        raise Unusable('a message has no "content"')
    if turn["role"] in ("tool", _CALL) and not (isinstance(content, str) or _is_text_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        parts = [_read_part(part, column) for part in content]
        content = "".join(text for kind, text in parts if kind in _TEXT_PARTS)
        reasoning += "".join(text for kind, text in parts if kind in _REASONING_PARTS)
        if _has_late_reasoning(parts, turn["role"]):
            turn[PARTS] = [_as_part("text" if kind in _TEXT_PARTS else "thinking", text) for kind, text in parts]
    turn["content"] = read_text(content, f"the content of a message in {column}")
    if reasoning:
        turn["content"] = _without_reasoning(turn["content"], reasoning)
        turn |= dict.fromkeys(REASONING, reasoning)
    return turn


def _without_reasoning(content: str, reasoning: str) -> str:
    """Removes a leading <think> block that only repeats the message's ``reasoning``."""
    block, end_mark, answer = content.partition("</think>")
    inline = block.strip().removeprefix("<think>").strip()
    return answer.lstrip() if end_mark and inline and inline == reasoning.strip() else content


def _has_late_reasoning(parts: list[tuple[str, str]], role: str) -> bool:
    """Returns whether a part with reasoning follows text, or is in a turn that is not the assistant's."""
    kinds = [kind for kind, text in parts if text.strip()]
    if role == "assistant":
        kinds = list(dropwhile(lambda kind: kind in _REASONING_PARTS, kinds))
    return any(kind in _REASONING_PARTS for kind in kinds)


def _as_part(kind: str, text: str) -> Json:
    return {"type": kind, kind: text}


def _is_text_parts(content: object) -> bool:
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in parts)


def _read_part(part: object, column: str) -> tuple[str, str]:
    """Returns the type and the text of one item of a message's list of content parts."""
    kind = "text"
    if isinstance(part, dict):
        kind = str(part.get("type", kind))
        if re.search("image|video|audio", kind):
            raise Unusable(NOT_TEXT)
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise UserError(f"{column} has a part of the type {kind!r:.40}. Only text can be trained on.")
        part = part.get("text", part.get(kind))
        if kind in _REASONING_PARTS and isinstance(part, list):  # Mistral's API gives it as parts of its own.
            part = "".join(_read_part(inner, column)[1] for inner in part)
    return kind, read_text(part, f"a part of a message in {column}")


def is_transcript(value: object) -> bool:
    """Returns whether ``value`` is a conversation in HH-RLHF's form: "Human: ... Assistant: ..."."""
    first_speaker = _SPEAKER.match(value) if isinstance(value, str) else None
    return first_speaker is not None and first_speaker[1] == "Human"


def read_transcript(text: str) -> list[Message]:
    _, *pieces = _SPEAKER.split(text)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [message("user" if speaker == "Human" else "assistant", text) for speaker, text in turns]


def with_system_prompt(turns: list[Message], text: str | None) -> list[Message]:
    """Returns ``turns`` after a system turn of ``text``, unless that is None or they have one."""
    if text is None or any(turn["role"] in ("system", "developer") for turn in turns):
        return turns
    return [message("system", text), *turns]
