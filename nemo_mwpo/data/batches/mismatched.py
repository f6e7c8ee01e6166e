"""Gives prompts another pair's responses, from which KTO estimates the KL divergence from the reference.

Each prompt gets the responses of the next pair in the global batch, or in the whole validation set, cut to the set's
longest sequence. Unpaired feedback gets the previous row's, as in TRL. A batch of one has an estimate of 0.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nemo_mwpo.data.tokens.pairs import Example, PairSet


class Mismatched:
    """The mismatched pairs within each of ``groups``, numbered group after group."""

    def __init__(self, pairs: PairSet, groups: Sequence[np.ndarray]) -> None:
        self.pairs = pairs
        # For each mismatched pair, the numbers of the real pairs that give its prompt and its responses
        self.prompts = np.concatenate(groups)
        self.responses = np.concatenate([np.roll(group, 1 if pairs.is_unpaired else -1) for group in groups])
        # Only sequences up to this length are known to fit the model's context and the memory.
        self.limit = int(pairs.sequence_lengths.max())

    @cached_property
    def keys(self) -> np.ndarray:
        """A hash of each mismatched pair, under which its reference scores are stored."""
        both = np.stack([self.pairs.keys[self.prompts], self.pairs.keys[self.responses]], axis=1)
        digests = (hashlib.blake2b(two.tobytes() + b"%d" % self.limit, digest_size=16).digest() for two in both)
        return np.frombuffer(b"".join(digests), "V16")

    def examples(self, numbers: np.ndarray) -> list[Example]:
        prompts = [pair.prompt for pair in self.pairs.examples(self.prompts[numbers])]
        return [
            Example(prompt, other.chosen[: self.limit - len(prompt)], other.rejected[: self.limit - len(prompt)])
            for prompt, other in zip(prompts, self.pairs.examples(self.responses[numbers]), strict=True)
        ]

    def place(self, number: int) -> str:
        """Returns the source and row of the responses as text, for a message."""
        return f"{self.pairs.place(self.responses[number])}, under another prompt,"

    def mean(self, numbers: np.ndarray, values: np.ndarray, per_token: bool) -> float:
        """Returns the mean of ``values``, ``[len(numbers), 2]``, without the pairs that kept their own responses."""
        if per_token:
            values = values / np.array([example.scored_lengths for example in self.examples(numbers)]).clip(min=1)
        values = values[self.prompts[numbers] != self.responses[numbers], : 1 if self.pairs.is_unpaired else 2]
        return float(values.mean(dtype="f8")) if len(values) else 0.0
