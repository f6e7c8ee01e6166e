"""Finds the files and data sets that a user names, and reads their rows with the text exactly as it was saved."""

import bz2
import glob
import gzip
import io
import lzma
import re
import shutil
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any

from nemo_mwpo.cache import digest_of, file_digest
from nemo_mwpo.console import is_first_rank, printable
from nemo_mwpo.data.files.arrow_files import Dataset, parquet_rows
from nemo_mwpo.data.files.hub_sets import HOW_TO_NAME, HUB_NAME, from_hub, without_revision
from nemo_mwpo.data.files.json_files import json_rows
from nemo_mwpo.data.files.remote_files import fetch
from nemo_mwpo.data.files.row import Row
from nemo_mwpo.data.files.table_files import table_rows
from nemo_mwpo.errors import UserError
from nemo_mwpo.urls import Url, hiding_secrets, is_url

# The shipped example, by the names that stand for it wherever data is asked for.
EXAMPLES = {
    f"example:{split}": str(files("nemo_mwpo.data") / "example" / f"{split}.jsonl") for split in ("train", "validation")
}

_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".lzma": lzma.open}
_UNREADABLE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
# Members of a zip that are not data: what an operating system or an editor left there, and documentation.
_SYSTEM_FILE = re.compile(
    r"(^|/)((__MACOSX|\.git|\.ipynb_checkpoints)/|\._|(\.DS_Store|Thumbs\.db|desktop\.ini|\.gitattributes)$)"
)
_DOCUMENT = re.compile(r"(^|/)(readme|licen[cs]e|notice|citation|changelog)[^/]*$|\.(md|rst|pdf)$", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    """A data file, or one member of a zip.

    The `datasets` builders for JSON and CSV are not used: they turn "007" into 7, and "NA" into nothing.
    """

    name: str
    path: Path
    kind: str  # the format's suffix, such as ".csv"
    member: zipfile.ZipInfo | None = None  # if ``path`` is a zip

    def digest(self) -> str:
        with _explaining_read_errors(self.name):
            return digest_of(self.kind, file_digest(self.path), self.member and self.member.header_offset)

    def rows(self, is_column: Callable[[str], bool] = bool) -> Iterator[Row]:
        """Yields the rows. ``is_column`` says whether a text is a known column's name, to find a table's header."""
        with _explaining_read_errors(self.name), self._open() as file:
            if self.kind == ".parquet":
                yield from parquet_rows(self.name, file)
                return
            with io.TextIOWrapper(file, encoding="utf-8-sig", newline="") as text:
                if self.kind in (".csv", ".tsv"):
                    yield from table_rows(self.name, text, is_column)
                else:
                    yield from json_rows(self.name, text)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member:
                try:
                    archive = stack.enter_context(zipfile.ZipFile(file))
                    file = stack.enter_context(archive.open(self.member))
                except RuntimeError as error:
                    cause = "it has a password" if self.member.flag_bits & 1 else error
                    raise UserError(f"The data file {self.name} cannot be read: {cause}. Unpack it first.") from error
            unpack = _COMPRESSED.get(Path(self.member.filename if self.member else self.path).suffix.lower())
            if unpack and self.kind != ".parquet":  # In Parquet's name, ".gz" tells how its pages are stored.
                file = stack.enter_context(unpack(file))
            if self.member and self.kind == ".parquet":
                # Parquet is read out of order, and each step back would unpack the member from its start.
                packed, file = file, stack.enter_context(TemporaryFile())
                shutil.copyfileobj(packed, file)
            yield file


Source = File | Dataset


def as_list(names: str | Sequence[str]) -> list[str]:
    """Returns a setting that holds one name or several as a list, in which each URL is a `Url`."""
    listed = [names] if isinstance(names, str) else names
    return [hiding_secrets(name if isinstance(name, str) else str(name)) for name in listed]


def short_names(names: Sequence[str]) -> list[str]:
    """Returns a short, unique name for each source, for metrics and tables.

    A name loses its folder, unless it is a pattern or only the folder tells it from another.
    """
    names = [Url(name).without_query if is_url(name) else name for name in names]
    plain = map(without_revision, names)  # so that a run that is repeated at a pinned commit has the same metrics
    ends = [name if _is_pattern(name) else PurePosixPath(name).name for name in plain]
    short = [end if end and ends.count(end) == 1 else name for name, end in zip(names, ends, strict=True)]
    return [f"{name}#{index + 1}" if name in short[:index] else name for index, name in enumerate(short)]


def _is_pattern(name: str) -> bool:
    # What follows a colon is a split, which may have a slice in brackets.
    return glob.has_magic(name.partition("://")[2].partition("/")[2] if is_url(name) else name.partition(":")[0])


def find_sources(names: str | Sequence[str]) -> list[Source]:
    """Returns the sources for each name: a file, a ``save_to_disk`` folder, a pattern, or a split on the hub.

    All but the last may be URLs.
    """
    return [source for name in as_list(names) for source in _find(name)]


def _find(name: str) -> list[Source]:
    if isinstance(name, Url):
        return [source for shown, copy in fetch(name) for source in _fetched(shown, copy)]
    path = Path(EXAMPLES.get(name, name)).expanduser()
    if path.is_file():
        return [*_files(name, path)]
    if path.is_dir():
        return [_load_from_disk(name, str(path), None)]
    folder, _, split = str(path).rpartition(":")
    if folder and Path(folder).is_dir():
        return [_load_from_disk(name, folder, split)]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return [file for match in matches for file in _files(match, Path(match))]
    if hub := HUB_NAME.fullmatch(name):
        return [from_hub(hub)]
    raise UserError(f"There is no data file {name}. {HOW_TO_NAME}")


def _fetched(name: str, copy: Path) -> Sequence[Source]:
    return [_load_from_disk(name, str(copy), None)] if copy.is_dir() else _files(name, copy)


def fetch_sources(names: str | Sequence[str]) -> None:
    """Downloads the sources that are on the hub or at a URL."""
    for name in as_list(names):
        if isinstance(name, Url):
            fetch(name)
        elif HUB_NAME.fullmatch(name):
            _find(name)


def _files(name: str, path: Path) -> list[File]:
    """Returns the file itself or, for a zip, each data file in it, in the order of their names."""
    if path.suffix.lower() != ".zip":
        return [File(name, path, _kind(path.name))]
    with _explaining_read_errors(name), zipfile.ZipFile(path) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.filename)
    members = [member for member in members if not (member.is_dir() or _SYSTEM_FILE.search(member.filename))]
    documents = [x.filename for x in members if _kind(x.filename) not in _KINDS and _DOCUMENT.search(x.filename)]
    found = []
    for member in members:
        if member.filename in documents:
            continue
        kind = _kind(member.filename)
        if kind not in _KINDS:
            if len(members) > 1 or kind == ".zip":
                raise UserError(
                    f"{name} holds {member.filename}, which is none of {', '.join(_KINDS)}. "
                    "Give it the ending of what it holds, or take it out of the zip."
                )
            kind = _kind(path.stem)  # A zip of one file may carry the suffix itself, as in train.csv.zip.
        found.append(File(f"{name}/{member.filename}", path, kind, member))
    if not found:
        raise UserError(f"{name} holds no data file ({', '.join(_KINDS)}).")
    if documents and is_first_rank():  # not on standard output, which may be JSON for a program
        print(printable(f"Not read as data, in {name}: {', '.join(documents)}"), file=sys.stderr)
    return found


def _kind(name: str) -> str:
    """Returns the suffix that gives a file's format: ".csv" for train.csv.gz."""
    path = PurePosixPath(name.lower())
    return (PurePosixPath(path.stem) if path.suffix in _COMPRESSED else path).suffix


@contextmanager
def _explaining_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except _UNREADABLE as error:
        raise UserError(f"The data file {name} cannot be read: {error}") from error


def _load_from_disk(name: str, folder: str, split: str | None) -> Dataset:
    from datasets import DatasetDict, __version__, load_from_disk

    try:
        saved = load_from_disk(folder, keep_in_memory=False)
    except (OSError, TypeError, ValueError) as error:
        # NeMo-Aligner's older `datasets` lacks the features Json and List. It mistakes the latter for typing.List.
        if str(error).startswith(("Feature type", "must be called with a dataclass")):
            raise UserError(
                f"{folder} was saved with a feature, such as Json or List, that datasets {__version__} cannot load. "
                "Save it as Parquet instead, with to_parquet in the release that wrote it."
            ) from error
        if isinstance(error, TypeError):
            raise
        raise UserError(
            f"{folder} is a folder that save_to_disk did not write. For the files in it, write '{folder}/*.jsonl'."
        ) from error
    splits = saved if isinstance(saved, DatasetDict) else {None: saved}
    if split not in splits:
        choices = " or ".join(f"{folder}:{other}" if other else folder for other in splits)
        raise UserError(f"{name} does not name one split. Write {choices}.")
    return Dataset(name, splits[split])
