"""The places that an export can go to. In neither can a half-written one be loaded."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, gettempdir

from nemo_mwpo.atomic import sync
from nemo_mwpo.cluster.world import World
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.export import Shard, number_shards
from nemo_mwpo.models.hub.files import ADAPTER_CONFIG
from nemo_mwpo.runs.shared_folder import shared_folder, writing_together
from nemo_mwpo.urls import Url

STAMP = "nemo_mwpo.json"  # the file in an export that says which checkpoint it was made from
_CONFIGS = ("config.json", ADAPTER_CONFIG)  # Without its config, nothing loads a model or an adapter.


class Target(ABC):
    """Receives the files that the ranks write."""

    @property
    @abstractmethod
    def local(self) -> Path:
        """The path that a message blames if the disk fails."""

    @abstractmethod
    def staging(self, stamp: Json, world: World) -> AbstractContextManager[Path]:
        """Yields a folder to write in. If the block succeeds, the export is whole. This is a collective."""

    @abstractmethod
    def store(self, file: Path) -> None:
        """Takes a finished file of the staging folder. Every rank but the first must pass each of its files here."""

    @abstractmethod
    def name_shards(self, folder: Path, shards: list[Shard]) -> list[Shard]:
        """Returns the stored shards of all ranks, with their final names."""


@dataclass(frozen=True)
class LocalTarget(Target):
    """A folder that all ranks see. It is written under another name, and then renamed."""

    path: Path

    @property
    def local(self) -> Path:
        return self.path

    @contextmanager
    def staging(self, stamp: Json, world: World) -> Iterator[Path]:
        with shared_folder(self.path, world) as partial:
            with writing_together(self.path, world):
                if world.rank == 0:
                    (partial / STAMP).write_text(json.dumps(stamp))
            yield partial

    def store(self, file: Path) -> None:
        sync(file)

    def name_shards(self, folder: Path, shards: list[Shard]) -> list[Shard]:
        return number_shards(folder, shards)


@dataclass(frozen=True)
class RemoteTarget(Target):
    """A folder at a URL. An object store cannot rename, so the stamp goes first and the config last.

    Each rank uploads a shard as soon as it has written it, and so needs local disk for only one.
    """

    url: Url

    @property
    def local(self) -> Path:
        return Path(gettempdir())

    def check_empty(self) -> None:
        """Raises if anything is at the URL, or if it cannot be written to."""
        if self.url.kind == "http":
            raise UserError(
                f"{self.url} is a web address, which cannot hold a folder. Give one such as s3://BUCKET/NAME."
            )
        names = set()
        with self.url.explaining("listed"), suppress(FileNotFoundError):
            filesystem, path = self.url.open()
            # A console makes a new folder as an empty object whose name ends in a slash.
            entries = [entry for entry in filesystem.ls(path, detail=True) if entry["name"] != f"{path}/"]
            names = {PurePosixPath(entry["name"]).name for entry in entries}
        if STAMP in names and names.isdisjoint(_CONFIGS):
            raise UserError(f"{self.url} holds an export that is unfinished. If none is running, delete it.")
        if names:
            raise UserError(f"{self.url} exists. Name a new folder.")

    @contextmanager
    def staging(self, stamp: Json, world: World) -> Iterator[Path]:
        with ExitStack() as afterwards:
            with writing_together(self.local, world):
                folder = Path(afterwards.enter_context(TemporaryDirectory(prefix="nemo-mwpo-export-")))
                if world.rank == 0:
                    self._claim(stamp)
            yield folder
            with writing_together(self.local, world):
                for file in sorted(folder.iterdir(), key=lambda file: file.name in _CONFIGS):
                    self.store(file)

    def _claim(self, stamp: Json) -> None:
        """Writes the stamp, which keeps other exports out and shows before the long work that writing is allowed."""
        self.check_empty()  # again, since hashing the starting model may have taken minutes
        with self.url.explaining("written"):
            filesystem, path = self.url.open()
            if not filesystem.async_impl:  # Those are object stores, for which this would create a mistyped bucket.
                filesystem.makedirs(path, exist_ok=True)
            filesystem.pipe_file(f"{path}/{STAMP}", json.dumps(stamp).encode())

    def store(self, file: Path) -> None:
        with self.url.explaining("written", "What it holds is unfinished: delete it, and export again."):
            filesystem, path = self.url.open()
            filesystem.put_file(str(file), f"{path}/{file.name}")
        file.unlink()

    def name_shards(self, folder: Path, shards: list[Shard]) -> list[Shard]:
        return shards  # A new name would mean a copy of every byte. The index has these.
