"""Reads Arena-Hard's questions, and writes its answers, in the format of the release that the questions are from.

Its first release has ``question_id`` and ``turns``. Later ones have ``uid`` and ``prompt``, also for version 0.1.
"""

import time

from nemo_mwpo.cache import digest_of
from nemo_mwpo.data.unusable import Unusable
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.files import turns_of


def question_id(row: Json) -> object:
    """Returns the id of one of Arena-Hard's questions, or None for any other row."""
    if isinstance(row.get("turns"), list):
        return row.get("question_id")
    return row.get("uid") if "category" in row and isinstance(row.get("prompt"), str) else None


def question(row: Json) -> object:
    """Returns the text of a row that has a `question_id`."""
    if "turns" not in row:
        return row["prompt"]
    if len(row["turns"]) != 1:
        raise Unusable("the question does not have exactly one turn")
    (turn,) = row["turns"]
    return turn.get("content") if isinstance(turn, dict) else turn


def answer(row: Json, model: str) -> Json:
    """Returns a row of the file of replies as an answer by ``model``. Its length is in the model's own tokens."""
    reply, tokens = row["output"], row["tokens"]
    answer_id = digest_of(model, question_id(row), reply)
    if "turns" in row:
        choices = [{"index": 0, "turns": [{"content": reply, "token_len": tokens}]}]
        fields = {"question_id": row["question_id"], "answer_id": answer_id, "model_id": model, "choices": choices}
    else:
        messages = [*turns_of(row), {"role": "assistant", "content": {"answer": reply}}]
        fields = {"uid": row["uid"], "ans_id": answer_id, "model": model, "messages": messages}
        fields["metadata"] = {"token_len": tokens}
    return fields | {"tstamp": time.time()}
