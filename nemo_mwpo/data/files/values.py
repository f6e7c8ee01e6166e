"""Reads a row's values as text, numbers or JSON. In a CSV file, all three are stored as text."""

import json
import math
import re
from contextlib import suppress

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json

Values = Json  # a row, by our names for its columns

REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def has_rejected(row: Values) -> bool:
    return any(row.get(column) is not None for column in REJECTED)


def require_columns(row: Values, *columns: str) -> None:
    """Raises, with advice, unless the row has a value in each of ``columns``."""
    missing = [column for column in columns if row.get(column) is None]
    if not missing:
        return
    lacks_rejected = any(column in REJECTED for column in missing)
    if lacks_rejected and {"completion", "label"} <= row.keys():
        raise UserError(
            "it is one completion with a label. method=kto and apo_zero train on such rows in `nemo-mwpo train`, if "
            "all the rows are of that kind. method=sft trains on the good completions alone."
        )
    advice = f"If one of them always holds it, set data.columns.{missing[0]}=COLUMN."
    if missing == ["chosen", "rejected"]:
        advice += (
            " If a label says which response is the better, set data.columns.response_0, response_1 and label "
            "(0 or 1) instead; for two scores, score_0 and score_1."
        )
    if lacks_rejected:
        advice += " Rows that hold one conversation, and no rejected reply, are for method=sft."
    raise UserError(f"it has no value for {' or '.join(missing)}; its columns are {', '.join(row):.300}. {advice}")


def read_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{what} is {describe(value)}, where text belongs. Write it as a string, in quotes.")
    return value


def read_number(row: Values, column: str, decimal_comma: bool) -> float:
    """Returns the finite number in ``column``, or NaN if the row gives none."""
    given = value = row.get(column)
    if isinstance(value, str):
        value = value.strip().replace("−", "-")
        if _THOUSANDS.fullmatch(value) and not decimal_comma:
            raise UserError(f"{column} is {value!r}, where the comma could mark decimals or thousands. Use a point.")
        value = value.replace(",", ".")
    if value is None or value == "":
        return math.nan
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if isinstance(value, bool) or math.isinf(number):
        raise UserError(f"{column} is {given!r:.40}, where a finite number belongs.")
    return number


def from_json_text(value: object, column: str) -> object:
    """Parses ``value`` as JSON if it is a string. CSV files and ShareGPT hold lists and objects as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{column} is text that is not valid JSON ({error}).") from error


def json_or_none(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def describe(value: object) -> str:
    """Returns a few words on what ``value`` is, for an error message."""
    if isinstance(value, dict):
        return f"an object with the keys {', '.join(value):.200}"
    kinds: dict[type, str] = {str: "text", list: "a list", bool: "true or false", type(None): "null"}
    return kinds.get(type(value), f"the value {value!s:.40}")
