"""Remembers the answers of the Hugging Face hub and of the servers behind URLs, so that a job asks only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nemo_mwpo.json_type import Json

_answers: ContextVar[Json] = ContextVar("hub_answers")


def hub_answers() -> Json:
    """Returns this job's answers so far, for the caller to add to. Outside a job, nothing is kept."""
    return _answers.get({})


@contextmanager
def keeping_hub_answers() -> Iterator[None]:
    """Keeps the hub's answers until the block ends, starting with none."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)
