"""Keeps results on disk as they arrive, so that a command that was killed goes on where it was."""

import json
from contextlib import suppress
from pathlib import Path
from threading import Lock

from nemo_mwpo.atomic import writing
from nemo_mwpo.json_type import Json


class Journal:
    """A file of JSON objects, one on each line, which together are ``entries``. Any thread may add to it."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, Lock()
        self.entries: Json = {}
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                for line in file:
                    with suppress(ValueError):  # half a line, from a command that was killed
                        self.entries |= json.loads(line)

    def add(self, entries: Json) -> None:
        with self._lock, writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(entries)}")
            self.entries |= entries
