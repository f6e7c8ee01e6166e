"""Parses the verdict with which a chat judge's answer ends."""

import re

from nemo_mwpo.replies.grader import after_reasoning

_PREFERENCE_FOR_FIRST = {"1": 1.0, "2": 0.0, "tie": 0.5}  # in the order in which the judge is shown them
_VERDICT = r"verdict\W+(?:reply\W+)?(1|2|tie)\b"
_FULL_STOPS = ".!?\u3002\uff01\uff1f\uff0e\u0964\u061f\u06d4"  # Latin, CJK, Devanagari and Arabic
# The verdict begins a line or a sentence, or follows a closing tag.
_FINAL_VERDICT = re.compile(rf"(?:\A|[\n{_FULL_STOPS}]|</\w+>)\W*(?:final )?{_VERDICT}[^\w?]*\Z", re.IGNORECASE)
_BETWEEN_OPTIONS = re.compile(r"[\W\d]*(?:(?:or|[a-c])\W+)?", re.IGNORECASE)  # line ends, bullets and numbers
_TAIL = 400  # characters, which bounds the time that the patterns take on an answer that loops


def read_verdict(answer: str) -> float | None:
    """Returns the preference for the reply that came first, or None if the answer has no verdict.

    Only the answer's end counts, since its reasons may quote a reply.
    """
    text = after_reasoning(answer).rstrip()
    found = _FINAL_VERDICT.search(text, max(0, len(text) - _TAIL))
    if found is None or _ends_with_options(text):
        return None
    return _PREFERENCE_FOR_FIRST[found[1].lower()]


def _ends_with_options(text: str) -> bool:
    """Whether the last verdict is one of a list of options. A weak judge repeats the options that it was shown."""
    found = list(re.finditer(_VERDICT, text, re.IGNORECASE))
    choices = [match[1].lower() for match in found]
    if choices[-3:] == list(_PREFERENCE_FOR_FIRST):
        return True
    for index in reversed(range(1, len(found))):
        if not _BETWEEN_OPTIONS.fullmatch(text, found[index - 1].end(), found[index].start()):
            return False
        if choices[index - 1] != choices[index]:
            return True
    return False
