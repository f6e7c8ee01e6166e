"""Reports running out of memory as a message that says what to change."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from nemo_mwpo.backends.out_of_memory import is_out_of_memory
from nemo_mwpo.errors import RankError


@contextmanager
def within_memory(what: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into a `RankError`, since the other ranks may be waiting in a collective."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RankError(f"{what} does not fit in memory on rank {os.environ.get('RANK', 0)}. {advice}") from error


def dry_run_guard(what: str, advice: str) -> AbstractContextManager[None]:
    """Reports running out of memory in the dry run of the longest batch, which comes before any training."""
    return within_memory(f"The longest {what}", advice)
