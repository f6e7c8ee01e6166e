"""Reads and checks NeMo-Aligner's packed ``.npy`` files, without running any code that their pickles hold."""

import hashlib
import pickle
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from nemo.collections.common.tokenizers import TokenizerSpec
from nemo_aligner.data.nlp.datasets import DPOPackedDataset
from numpy.lib import format as npy
from omegaconf import DictConfig

from nemo_mwpo.aligner.data.batches import INDEX_KEY
from nemo_mwpo.aligner.data.tokenizer import vocabulary_size
from nemo_mwpo.cache import digest_of
from nemo_mwpo.data.batches.packing import IGNORED
from nemo_mwpo.data.files.remote_files import local_file
from nemo_mwpo.data.tokens.pairs import Dropped, account
from nemo_mwpo.data.unusable import EQUAL_SIDES, NOTHING_TO_SCORE
from nemo_mwpo.errors import UserError
from nemo_mwpo.patches.torch_unpickling import load_pickle

_ALLOWED_GLOBALS = {
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
}
_USE_JSONL = "Train from the JSONL file that it was made from, with model.data.data_impl=jsonl."

# One sequence's tokens, its labels and its reward
_Sequence = tuple[np.ndarray, np.ndarray, float]


class PackedDataset(DPOPackedDataset):
    """Serves one pack of pairs as each sample. Only the collate function is inherited from the stock class."""

    def __init__(self, files: Sequence[str], model: DictConfig, tokenizer: TokenizerSpec, seq_length: int) -> None:
        self.tokenizer, self.seq_length = tokenizer, seq_length
        # Context parallelism cuts each sequence into two chunks for each rank.
        context = model.get("context_parallel_size", 1)
        self.multiple = 2 * context if context > 1 else 1
        self.data: list[list[_Sequence]] = []
        self.origins: list[tuple[str, int]] = []
        self.dropped: list[Dropped] = []
        vocabulary = vocabulary_size(model, tokenizer)
        for file in files:
            for row, pack in enumerate(_read(file), 1):
                sequences = _split_pack(pack, f"{file}, pack {row}", vocabulary)
                kept = self._usable_pairs(sequences, file, row)
                if kept:
                    self.data.append(kept)
                    self.origins.append((file, row))
        self.summary = account(sum(map(len, self.data)) // 2, self.dropped)
        if not self.data:
            raise UserError(f"{', '.join(files)} has no usable pair: {self.summary}.")
        self.pairs_per_sample = max(map(len, self.data)) // 2
        self.keys = np.frombuffer(b"".join(map(_hash_pack, self.data)), "V16")
        rewards = [[reward for _, _, reward in pack] for pack in self.data]
        self.digest = digest_of([key.hex() for key in self.keys.tolist()], rewards)
        self.token_ids = sorted(set().union(*(tokens.tolist() for pack in self.data for tokens, _, _ in pack)))

    def _usable_pairs(self, sequences: list[_Sequence], file: str, row: int) -> list[_Sequence]:
        """Returns the sequences of the pairs that can be trained on, and lists the other pairs in ``self.dropped``."""
        kept = []
        for chosen, rejected in zip(sequences[::2], sequences[1::2], strict=True):
            if np.array_equal(chosen[0], rejected[0]):
                self.dropped.append(Dropped(file, row, EQUAL_SIDES))
            elif not all((labels[1:] >= 0).any() for _, labels, _ in (chosen, rejected)):
                self.dropped.append(Dropped(file, row, NOTHING_TO_SCORE))
            else:
                kept += [chosen, rejected]
        return kept

    def __getitem__(self, index: int) -> dict[str, object]:
        tokens, labels = [], []
        for sequence_tokens, sequence_labels, _ in self.data[index]:
            # The collate function shifts the labels, which takes one token off each sequence.
            padding = (0, -(len(sequence_tokens) - 1) % self.multiple)
            tokens.append(np.pad(sequence_tokens, padding, constant_values=self.tokenizer.eos_id))
            labels.append(np.pad(sequence_labels, padding, constant_values=IGNORED))
        lengths = [len(sequence) for sequence in tokens]
        return {
            "input_ids": np.concatenate(tokens),
            "labels": np.concatenate(labels),
            "reward": [reward for _, _, reward in self.data[index]],
            "lengths": lengths,
            "seq_boundaries": np.cumsum([0, *lengths]).tolist(),
            INDEX_KEY: index,
        }

    def longest(self) -> int:
        return int(np.argmax([sum(len(tokens) for tokens, _, _ in pack) for pack in self.data]))

    def chosen_sequence(self, index: int) -> list[int]:
        return self.data[index][0][0].tolist()

    def origin(self, index: int) -> tuple[str, int]:
        return self.origins[index]

    def place(self, index: int) -> str:
        return "{}, pack {}".format(*self.origins[index])


def _hash_pack(pack: list[_Sequence]) -> bytes:
    parts = (part for tokens, labels, _ in pack for part in (np.int32(len(tokens)), tokens, labels))
    return hashlib.blake2b(b"".join(part.tobytes() for part in parts), digest_size=16).digest()


def _read(path: str) -> Sequence[Mapping[str, list]]:
    try:
        with local_file(path).open("rb") as file:
            major, _ = npy.read_magic(file)
            (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
            return load_pickle(file, _ALLOWED_GLOBALS)
    except UserError:
        raise
    except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} cannot be read as a packed .npy file: {error}") from error


def _split_pack(pack: Mapping[str, list], place: str, vocabulary: int) -> list[_Sequence]:
    """Checks a pack and splits it into its sequences. ``place`` names the pack in error messages."""
    try:
        tokens, labels = (np.asarray(pack[key], dtype=np.int64) for key in ("input_ids", "labels"))
        boundaries, rewards = list(pack["seq_boundaries"]), list(pack["reward"])
    except (KeyError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{place} needs the lists input_ids, labels, reward and seq_boundaries.") from error
    if len(rewards) % 2 or len(boundaries) != len(rewards) + 1 or not len(tokens) == len(labels) == boundaries[-1]:
        raise UserError(f"{place}: seq_boundaries does not cut it into pairs of sequences. {_USE_JSONL}")
    unknown = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if len(unknown):
        raise UserError(
            f"{place} has the token id {unknown[0]}, but the model's ids are 0 to {vocabulary - 1}. "
            f"It was packed with another tokenizer. {_USE_JSONL}"
        )
    scored = labels >= 0
    if (labels != tokens)[scored].any():
        inside = scored.copy()
        inside[np.array(boundaries[1:]) - 1] = False
        # The script for context parallelism pads with EOS, which hides the last label of a sequence.
        shifted = (labels == np.roll(tokens, -1))[inside].mean() > 0.5 if inside.any() else True
        cause = (
            "its labels are already shifted by one token, as NeMo-Aligner 0.7's packing script leaves them. "
            "Training shifts them again, and would learn to predict the token after next"
            if shifted
            else "its labels are not its tokens"
        )
        raise UserError(f"{place}: {cause}. {_USE_JSONL}")
    tokens, labels = tokens.astype(np.int32), labels.astype(np.int32)
    spans = pairwise(boundaries)
    return [(tokens[a:b], labels[a:b], float(reward)) for (a, b), reward in zip(spans, rewards, strict=True)]
