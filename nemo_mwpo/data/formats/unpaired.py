"""Reads a row of unpaired feedback, such as a thumb up or down: a prompt, one completion and a label."""

import math
from dataclasses import replace

from nemo_mwpo.data.files.values import Values, has_rejected
from nemo_mwpo.data.formats import detect, sft
from nemo_mwpo.data.formats.conversations import ChatPair
from nemo_mwpo.data.formats.detect import ParsedRow
from nemo_mwpo.data.unusable import EMPTY_QUESTION, Unusable
from nemo_mwpo.errors import UserError

FORMAT = "unpaired feedback"


def is_unpaired(row: Values) -> bool:
    """Returns whether the row has a label for one response, and no second response."""
    return "label" in row and not _is_pair(row)


def read_unpaired(
    row: Values, wrap_in_chat: bool = False, has_template: bool = True, decimal_comma: bool = False
) -> ParsedRow:
    """Reads the completion as a chosen response, whatever its label says. In a conversation, it is the last reply."""
    if _is_pair(row):
        raise UserError(
            "it is a pair, but the first row of the data is one completion with a label. Use one kind: a pair makes "
            "two such rows."
        )
    label = row.get("label")
    if label is None or label == "":
        raise Unusable("it has no label")
    is_desirable = sft.THUMBS.get(str(label).strip().lower())
    if is_desirable is None:
        raise UserError(f"its label is {label!r:.40}, where true or false belongs (or 1 and 0, or up and down).")
    unlabelled = {name: value for name, value in row.items() if name != "label"}
    pair = sft.read_chosen(unlabelled, wrap_in_chat, has_template, decimal_comma).pair
    if not pair.prompt:
        raise Unusable(EMPTY_QUESTION)
    if isinstance(pair, ChatPair) and "completion" not in row:
        start = max((place + 1 for place, turn in enumerate(pair.chosen[:-1]) if turn["role"] == "user"), default=0)
        pair = replace(pair, prompt=pair.prompt + pair.chosen[:start], chosen=pair.chosen[start:])
    return ParsedRow(FORMAT, pair, (math.nan, math.nan), is_desirable=is_desirable)


def _is_pair(row: Values) -> bool:
    return has_rejected(row) or bool(detect.unordered_responses(row))
