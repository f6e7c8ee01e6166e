"""Writes TensorBoard's event file synchronously. On a full disk, `SummaryWriter`'s thread dies with a traceback."""

import os
import socket
import time
from collections.abc import Iterable, Mapping, Sequence

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from nemo_mwpo.atomic import writing
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.dashboards.base import LoggedRun


class TensorBoardLog:
    def __init__(self, run: LoggedRun) -> None:
        folder = run.folder.path / "tensorboard"
        first_step = run.step + 1 if run.step else 0  # TensorBoard hides what earlier jobs have logged from here on.
        # It reads a folder's files in the order of their names.
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        with writing(folder):
            folder.mkdir(exist_ok=True)
        start = SessionLog(status=SessionLog.START)
        self._append(first_step, [Event(file_version="brain.Event:2"), Event(session_log=start)])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._append(step, (Event(summary=summary.scalar(name, value)) for name, value in values.items()))

    def show_samples(self, step: int, lines: Sequence[Json]) -> None:
        for number, line in enumerate(lines, 1):
            # It takes Markdown, in which indented lines stay text.
            texts = (f"{name}:\n\n    " + "\n    ".join(line[name].splitlines()) for name in ("prompt", "reply"))
            self._append(step, [Event(summary=summary.text(f"samples/{number}", "\n\n".join(texts)))])

    def close(self, error: BaseException | None) -> None:
        """Does nothing, since no file is open between writes."""

    def _append(self, step: int, events: Iterable[Event]) -> None:
        with writing(self.path), self.path.open("ab") as file:
            for event in events:
                event.step, event.wall_time = step, time.time()
                RecordWriter(file).write(event.SerializeToString())
