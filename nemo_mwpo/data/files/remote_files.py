"""Fetches the objects that a URL names into the cache, where each version of an object has a folder of its own."""

import glob
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from nemo_mwpo.cache import cached_folder, digest_of
from nemo_mwpo.console import Progress
from nemo_mwpo.errors import UserError
from nemo_mwpo.hub_answers import hub_answers
from nemo_mwpo.json_type import Json
from nemo_mwpo.urls import Url, is_url

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# What the file systems call an object's version, best first. Only one is used, since S3 gives a time more exactly in a
# listing than for one object.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "sha", "Last-Modified", "last_modified", "mtime", "modify")
_DATASET_STATE = "state.json"  # in a split that save_to_disk wrote
_DATASET_SPLITS = "dataset_dict.json"


class _Object(NamedTuple):
    name: str  # for messages and records
    path: str  # in its file system
    file: str  # its name in the cache, whose ending gives the format
    version: str


class _Listing(NamedTuple):
    objects: list[_Object]
    is_dataset: bool = False  # whether together they are one split that save_to_disk wrote


def fetch(url: Url) -> list[tuple[str, Path]]:
    """Returns the name and the local copy of each file that ``url`` names, or of its ``save_to_disk`` folder.

    A job lists a URL once, so that all its ranks read the same versions and need not ask the server.
    """
    store, answers, key = _Store(url), hub_answers(), f"listing of {digest_of(url.whole)}"
    with url.explaining("read"):
        if key not in answers:
            answers[key] = store.listing()
        objects, is_dataset = answers[key]
        if is_dataset:
            return [(str(url), store.cached(objects))]
        return [(one.name, store.cached([one]) / one.file) for one in objects]


def local_file(name: str) -> Path:
    """Returns the path of one file, which is fetched if ``name`` is a URL."""
    if not is_url(name):
        return Path(name).expanduser()
    (_, path), *others = fetch(Url(name))
    if others:
        raise UserError(f"{Url(name)} matches several files, where one belongs.")
    return path


@dataclass
class _Store:
    url: Url

    @cached_property
    def _opened(self) -> tuple["AbstractFileSystem", str]:
        return self.url.open()

    @property
    def _filesystem(self) -> "AbstractFileSystem":
        return self._opened[0]

    def listing(self) -> _Listing:
        filesystem, path = self._opened
        if self.url.kind == "http":  # A web server lists nothing, and "?" begins a query.
            return _Listing([self._object(str(self.url), path, filesystem.info(path))])
        try:
            details = filesystem.info(path)
        except FileNotFoundError:
            folder, _, split = path.rpartition(":")
            if folder and filesystem.isfile(f"{folder}/{_DATASET_SPLITS}"):
                return self._dataset(f"{folder}/{split}")
            if glob.has_magic(path) and (matches := self._matches(path)):
                return _Listing(matches)
            raise UserError(f"There is no data file {self.url}.") from None
        if details["type"] == "directory":
            return self._dataset(path)
        return _Listing([self._object(str(self.url), path, details)])

    def _matches(self, pattern: str) -> list[_Object]:
        """Returns the files that match, in the order of their names. As on disk, a pattern skips hidden files."""
        fixed = pattern[: min(pattern.index(mark) for mark in "*?[" if mark in pattern)].rpartition("/")[0]
        start = self.url.without_query.removesuffix(pattern[len(fixed) :])
        found = self._filesystem.glob(pattern, detail=True)
        ends = {path: path[len(fixed) :] for path in sorted(found) if found[path]["type"] == "file"}
        takes_hidden = "/." in pattern[len(fixed) :]
        return [self._object(start + end, x, found[x]) for x, end in ends.items() if takes_hidden or "/." not in end]

    def _dataset(self, folder: str) -> _Listing:
        """Lists one split, so that neither the others nor a folder of anything else is fetched."""
        files = self._filesystem.ls(folder, detail=True) if self._filesystem.isdir(folder) else []
        files = {x["name"]: x for x in files if x["type"] == "file" and not x["name"].endswith("/")}
        if not any(PurePosixPath(path).name == _DATASET_STATE for path in files):
            raise UserError(
                f"{self.url} is not one split that save_to_disk wrote. For such a split, write FOLDER:SPLIT. "
                "For the files in a folder, write 'FOLDER/*.jsonl'."
            )
        return _Listing([self._object(str(self.url), path, files[path]) for path in sorted(files)], is_dataset=True)

    def _object(self, name: str, path: str, details: Json) -> _Object:
        file = PurePosixPath(unquote(urlsplit(path).path) if self.url.kind == "http" else path).name
        return _Object(name, path, file or "data", self._version(path, details))

    def _version(self, path: str, details: Json) -> str:
        """Returns a text that changes when the object does. If the server gives none, the object is read for it."""
        if mark := next(filter(None, map(details.get, _VERSION_KEYS)), None):
            return digest_of(mark, details.get("size"))
        digest = hashlib.sha256()
        progress = Progress("Reading", 0, "bytes", shown=False)  # The watchdog cannot see reads from a socket.
        with self._filesystem.open(path, "rb", block_size=0 if self.url.kind == "http" else None) as file:
            while block := file.read(1 << 22):
                digest.update(block)
                progress.advance(len(block))
        return digest.hexdigest()

    def cached(self, objects: Sequence[_Object]) -> Path:
        # The path is part of the key, since a query that the name hides may be what chooses the object.
        return cached_folder("downloads", digest_of(objects), partial(self._download, objects))

    def _download(self, objects: Sequence[_Object], folder: Path) -> None:
        with self.url.explaining("fetched"):  # Otherwise any OSError would be blamed on the cache.
            for one in objects:
                self._filesystem.get_file(one.path, str(folder / one.file))
                self._filesystem.invalidate_cache()
                if self._version(one.path, self._filesystem.info(one.path)) != one.version:
                    raise UserError(f"{one.name} has changed since this job began. Run the same command again.")
