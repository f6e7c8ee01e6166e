"""Reads a tokenised data set from the cache, with a record of the rows that were dropped."""

import hashlib
import json
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nemo_mwpo.data.unusable import NO_REWARD
from nemo_mwpo.errors import UserError

# One record for each usable pair. Its prompt, chosen and rejected tokens stand together in the token file.
INDEX = np.dtype(
    [
        ("source", "i4"),  # a place in PairSet.sources
        ("row", "i8"),
        ("start", "i8"),  # in the token file
        ("lengths", "i4", 3),  # prompt, chosen, rejected
        ("scored", "i4", 2),  # how many of each response's tokens are scored
        ("rewards", "f4", 2),  # NaN where the row gives none
        ("label", "i1"),  # in unpaired feedback, 1 for a desirable response and 0 for another
        ("truncated", "?"),
        ("key", "V16"),  # a hash of the three token lists
        ("swapped_key", "V16"),  # the key that it would have with its labels reversed
        ("prompt_key", "u8"),  # a hash of the prompt's text
    ]
)
NO_LABEL = -1
_REASONS_SHOWN = 5


@dataclass(frozen=True)
class Example:
    """The tokens of one pair, as three int32 vectors.

    A token of a response that is not scored, such as a tool's result, is stored as ``~id``, which is negative.
    """

    prompt: np.ndarray
    chosen: np.ndarray
    rejected: np.ndarray = field(default_factory=lambda: np.empty(0, "i4"))  # empty where the method needs none

    @property
    def lengths(self) -> tuple[int, int, int]:
        return len(self.prompt), len(self.chosen), len(self.rejected)

    @property
    def scored_lengths(self) -> tuple[int, int]:
        return int(np.count_nonzero(self.chosen >= 0)), int(np.count_nonzero(self.rejected >= 0))

    @property
    def sequence_length(self) -> int:
        """The length of the prompt and the longer response."""
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))

    def key(self, swapped: bool = False) -> bytes:
        """Returns a hash of the tokens. With ``swapped``, chosen and rejected change places."""
        parts = (self.prompt, self.rejected, self.chosen) if swapped else (self.prompt, self.chosen, self.rejected)
        everything = [struct.pack("3i", *map(len, parts)), *(np.asarray(part, "i4").tobytes() for part in parts)]
        return hashlib.blake2b(b"".join(everything), digest_size=16).digest()


def ids_of(response: np.ndarray) -> np.ndarray:
    """Returns a response's token ids, whether they are scored or not."""
    return np.maximum(response, ~response)


@dataclass(frozen=True)
class Dropped:
    """A row that is not trained on, and why."""

    file: str
    row: int
    reason: str


@dataclass(frozen=True)
class PairSet:
    """A tokenised data set, memory-mapped. A pair's number is its place in `index`."""

    sources: Sequence[str]  # each file, or split
    index: np.ndarray  # [pairs] of INDEX
    tokens: np.ndarray  # [tokens]
    dropped: Sequence[Dropped]
    formats: dict[str, int]  # the number of pairs in each data format
    token_ids: Sequence[int]  # every id that occurs
    stop_ids: Sequence[int]  # those that end a response
    # For each entry of data.train, which may be a pattern: its short name, and how many of `sources` it has
    entries: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path, sources: Sequence[str], entries: Mapping[str, int]) -> "PairSet":
        """Opens a folder that `prepare` has written."""
        facts = json.loads((folder / "facts.json").read_text())
        index = _memory_map(folder / "index", INDEX)
        tokens = _memory_map(folder / "tokens", np.dtype("i4"))
        dropped = [Dropped(sources[source], row, reason) for source, row, reason in facts["dropped"]]
        return cls(sources, index, tokens, dropped, facts["formats"], facts["token_ids"], facts["stop_ids"], entries)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Example:
        record = self.index[number]
        start = int(record["start"])
        prompt_end, chosen_end, end = start + np.cumsum(record["lengths"], dtype="i8")
        return Example(self.tokens[start:prompt_end], self.tokens[prompt_end:chosen_end], self.tokens[chosen_end:end])

    @property
    def keys(self) -> np.ndarray:
        """The hash of each pair's tokens."""
        return self.index["key"]

    @cached_property
    def entry_numbers(self) -> np.ndarray:
        """Each pair's place in `entries`."""
        return np.repeat(np.arange(len(self.entries)), [*self.entries.values()])[self.index["source"]]

    def examples(self, numbers: np.ndarray) -> list[Example]:
        return [self[number] for number in numbers]

    def chosen_sequence(self, number: int) -> list[int]:
        """Returns the token ids of a pair's prompt and chosen response."""
        return [*self[number].prompt.tolist(), *ids_of(self[number].chosen).tolist()]

    def rewards(self, numbers: np.ndarray, defaults: tuple[float, float] = (1, 0)) -> np.ndarray:
        """Returns the chosen and rejected rewards, ``[len(numbers), 2]``.

        The defaults, which are NeMo-Aligner's, are for a set that gives none. One missing among real ones is NaN.
        """
        return np.where(self._has_rewards, self.index["rewards"][numbers], np.array(defaults, "f4"))

    @cached_property
    def _has_rewards(self) -> np.ndarray:
        return ~np.isnan(self.index["rewards"]).all(axis=0)

    @property
    def is_unpaired(self) -> bool:
        """Whether its rows are single responses with labels, each stored as a chosen response."""
        return bool(len(self)) and self.index[0]["label"] != NO_LABEL

    def without_missing_rewards(self) -> "PairSet":
        """Drops the pairs that lack a reward which other pairs have."""
        missing = (np.isnan(self.index["rewards"]) & self._has_rewards).any(axis=1)
        dropped = [Dropped(*self.origin(number), NO_REWARD) for number in np.flatnonzero(missing).tolist()]
        return replace(self, index=self.index[~missing], dropped=[*self.dropped, *dropped]) if dropped else self

    @property
    def sequence_lengths(self) -> np.ndarray:
        """The length of each pair's prompt and longer response."""
        lengths = self.index["lengths"]
        return lengths[:, 0] + lengths[:, 1:].max(axis=1)

    def origin(self, number: int) -> tuple[str, int]:
        """Returns the source and the row that a pair came from."""
        return self.sources[self.index[number]["source"]], int(self.index[number]["row"])

    def place(self, number: int) -> str:
        """Returns a pair's source and row as text, for a message."""
        source, row = self.origin(number)
        return f"{source}, row {row}"

    def digest(self) -> str:
        """Returns a hash that changes with any token, reward, label or the order of the pairs, and nothing else."""
        columns = ("key", "rewards", "label") if self.is_unpaired else ("key", "rewards")
        return hashlib.sha256(b"".join(self.index[name].tobytes() for name in columns)).hexdigest()[:16]

    def account(self) -> str:
        """Returns a phrase that says how many pairs were kept, dropped and truncated."""
        truncated = int(self.index["truncated"].sum())
        text = account(len(self), self.dropped) + (f", {truncated:,} of them truncated" if truncated else "")
        if self.is_unpaired:
            text += f"; they are single responses, and {int(self.index['label'].sum()):,} are desirable"
        return text

    def require_pairs(self) -> "PairSet":
        """Returns this set, or raises a `UserError` if it is empty."""
        if not len(self):
            raise UserError(f"{', '.join(self.sources)} has no usable pair: {self.account()}.")
        return self

    def split(self, size: float) -> tuple["PairSet", "PairSet"]:
        """Returns a training set and a validation set, which have no prompt in common.

        ``size`` is the fraction (if below 1) or the number of pairs to hold out. Their prompts' other pairs follow.
        """
        wanted = max(1, round(size * len(self)) if size < 1 else int(size))
        # The keys are hashes, so their order is a shuffle that is the same on every machine, whatever the seed.
        keys = self.index["prompt_key"]
        held = keys <= np.sort(keys)[min(wanted, len(self)) - 1]
        if held.all():
            raise UserError(f"Holding out {wanted:,} of {len(self):,} pairs, by prompt, leaves none to train on.")
        return replace(self, index=self.index[~held]), replace(self, index=self.index[held], dropped=[])


def account(kept: int, dropped: Sequence[Dropped]) -> str:
    """Returns a phrase that says how many pairs were kept, and why the others were dropped."""
    reasons = Counter(row.reason for row in dropped)
    details = "; ".join(f"{count:,}: {reason}" for reason, count in reasons.most_common(_REASONS_SHOWN))
    if len(reasons) > _REASONS_SHOWN:
        details += "; and others"
    summary = f"{kept:,} of {kept + len(dropped):,} pairs kept"
    return f"{summary} (dropped {details})" if dropped else summary


def _memory_map(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r")
