"""Prints messages and progress for the user, by default on the first rank only."""

import os
import re
import sys
import time
from collections.abc import Sequence

from tqdm import tqdm

from nemo_mwpo.urls import without_secrets

# Everything that a terminal could take as a command, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 5


def printable(text: str) -> str:
    """Returns ``text`` with its control characters escaped, since it may quote a user's data."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Prints once for the whole job."""
    if is_first_rank():
        tqdm.write(printable(text))
        sys.stdout.flush()


def warn(text: str) -> None:
    """Prints on standard error, from any rank."""
    print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)  # One write, so that no other rank splits it.


def complain(text: str) -> None:
    """Prints an error on standard error, from any rank. It may quote an argument, and so a URL with its secrets."""
    warn(f"error: {without_secrets(text)}")


class Progress:
    """Shows progress and the time left: as a bar on a terminal, and as a line every few seconds in a log."""

    advances = 0  # Counts all instances' calls of `advance`, which shows the watchdog that this process is at work.

    def __init__(self, title: str, total: int, unit: str, done: int = 0, shown: bool | None = None) -> None:
        self.title = title
        self.total = total
        self.unit = unit
        self.done = self.done_at_start = done
        self.shown = is_first_rank() if shown is None else shown
        self.started = self.printed = time.monotonic()
        on_terminal = self.shown and sys.stderr.isatty()
        self.bar = tqdm(desc=title, total=total, unit=f" {unit}", initial=done, smoothing=0.1) if on_terminal else None

    def advance(self, count: int = 1, note: str = "") -> None:
        Progress.advances += 1
        self.done += count
        now = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(count)
        elif self.shown and (self.done == self.total or now - self.printed >= _SECONDS_BETWEEN_LINES):
            self.printed = now
            seconds_each = (now - self.started) / max(1, self.done - self.done_at_start)
            left = seconds_each * (self.total - self.done)
            line = f"{self.title}: {self.done:,}/{self.total:,} {self.unit}, {tqdm.format_interval(left)} left"
            print(f"{line}, {note}" if note else line, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self.bar is not None:
            self.bar.close()


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a table's lines, with its columns aligned at the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]
