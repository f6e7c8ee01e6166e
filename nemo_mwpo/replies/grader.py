"""Asks a chat model about replies (LLM as a judge), and reads a number from the end of each answer."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from nemo_mwpo.cache import cached_folder, digest_of
from nemo_mwpo.console import warn
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.asking import ask_all
from nemo_mwpo.replies.endpoint import Endpoint, NoAnswer, without_nulls
from nemo_mwpo.replies.files import template_arguments
from nemo_mwpo.replies.journal import Journal

_END_OF_REASONING = re.compile(r"</think\w*>|\[/think\]|◁/think▷|<\|message\|>", re.IGNORECASE)


@dataclass(frozen=True)
class Grade:
    """What came of one question."""

    value: float | None
    answer: str | None
    reason: str | None = None  # why there is no value


class Grader:
    """Asks questions at a temperature of 0. Answers are cached by the endpoint's URL and the request's fields."""

    def __init__(
        self, endpoint: Endpoint, model: str, fields: Json, grade: str, read: Callable[[str], float | None]
    ) -> None:
        """``fields`` go into each request, and a null takes one out. ``read`` finds the ``grade`` in an answer."""
        self.endpoint, self.grade, self.read = endpoint, grade, read
        self.fields = without_nulls({"model": model, "temperature": 0} | fields)
        folder = cached_folder(f"{grade}s", digest_of(endpoint.url.url, self.fields), lambda folder: None)
        self.journal = Journal(folder / "answers.jsonl")
        # Another release may have stored an answer that this one cannot read. That is asked again.
        self.journal.entries = {key: text for key, text in self.journal.entries.items() if read(text) is not None}

    def grades(self, questions: Iterable[str]) -> dict[str, Grade]:
        """Returns a grade for each distinct question."""
        keys = {question: digest_of(question) for question in questions}
        answers = self.journal.entries
        new = [question for question, key in keys.items() if key not in answers]
        if known := len(keys) - len(new):
            warn(f"{known:,} of {len(keys):,} answers are from before. Delete {self.journal.path} to ask anew.")
        failures = ask_all(self.endpoint, new, self._ask, lambda: bool(answers), self.grade)
        grades = {question: Grade(None, reason.text, str(reason)) for question, reason in failures.items()}
        for question in keys.keys() - failures.keys():
            answer = answers[keys[question]]
            grades[question] = Grade(self.read(answer), answer)
        return grades

    def _ask(self, question: str) -> None:
        answer = self.endpoint.ask(self.fields | {"messages": [{"role": "user", "content": question}]})
        if answer.is_cut:
            raise NoAnswer("the answer was cut off at the endpoint's limit of tokens")
        if self.read(answer.text) is None:
            raise NoAnswer(f"the answer does not end with a {self.grade}", answer.text)
        self.journal.add({digest_of(question): answer.text})


def question_about(row: Json, replies: Mapping[str, str], task: str) -> str:
    """Returns a question that shows the row's prompt and the named ``replies``, each within tags, and then ``task``."""
    prompt = row["instruction"]
    if extras := template_arguments(row):
        prompt = f"{json.dumps(extras, ensure_ascii=False)}\n\n{prompt}"
    nonce = digest_of(prompt, *replies.values())[:6]  # so that no text can close its own tag
    tagged = [f"<{name} {nonce}>\n{text}\n</{name} {nonce}>" for name, text in {"prompt": prompt, **replies}.items()]
    return "\n\n".join([*tagged, task])


def after_reasoning(answer: str) -> str:
    """Returns what a model that reasons aloud has said after that."""
    return _END_OF_REASONING.split(answer)[-1]
