"""Arranges pairs as a prefix tree, in which a prefix that several sequences share is stored and computed once.

With prompt p and responses c and r, a pair's sequences are ``p + c[:-1]`` and ``p + r[:-1]``. Once all are sorted, each
adds to the tree what follows the tokens that it shares with the one before. A pair with an empty rejected side has
only the first sequence.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from nemo_mwpo.data.tokens.pairs import Example, ids_of


class Tree:
    """The sorted sequences of some pairs, and the prefix that each shares with the one before it."""

    def __init__(self, examples: Sequence[Example], switch: int | None = None, shares: bool = True) -> None:
        """Without ``shares``, no sequence shares a token.

        ``switch`` is the length beyond which a model uses another RoPE, as with LongRoPE. Sequences that are longer,
        counting their last token, share only with each other.
        """
        self.examples = examples
        # Sequences are numbered chosen, rejected, chosen…, and one that is missing keeps its number.
        inputs = {}
        for pair, example in enumerate(examples):
            for side, response in enumerate(responses(example)):
                if len(response):
                    inputs[2 * pair + side] = np.concatenate([example.prompt, ids_of(response[:-1])], dtype="i4")
        is_long = {number: switch is not None and len(tokens) >= switch for number, tokens in inputs.items()}

        # These three lists are in the sequences' sorted order.
        self.order = sorted(inputs, key=lambda number: (is_long[number], inputs[number].tobytes()))
        self.inputs = [inputs[number] for number in self.order]
        self.shared = [0] if inputs else []  # the length of the prefix in common with the sequence before
        for before, number in pairwise(self.order):
            can_share = shares and is_long[before] == is_long[number]
            self.shared.append(_common_prefix_length(inputs[before], inputs[number]) if can_share else 0)

        self.sorted_places: list[list[int]] = [[] for _ in examples]  # where each pair's sequences are in that order
        for place, number in enumerate(self.order):
            self.sorted_places[number // 2].append(place)

    @property
    def tokens(self) -> int:
        """The number of tokens in the tree."""
        return sum(map(len, self.inputs)) - sum(self.shared)

    @property
    def sequence_tokens(self) -> int:
        """The number of tokens in the whole sequences, as a trainer that shares none would count them."""
        return sum(map(len, self.inputs)) + len(self.inputs)

    def positions(self, length: int) -> np.ndarray:
        """Returns each token's position in its own sequence, branch after branch, padded with 0 to ``[length]``."""
        added = (np.arange(shared, len(inputs)) for inputs, shared in zip(self.inputs, self.shared, strict=True))
        return np.concatenate([*added, np.zeros(length - self.tokens, "i8")])

    def shared_between(self, first: int, second: int) -> int:
        """Returns the length of the common prefix of two sequences, given their sorted places in ascending order."""
        if second == first + 1:
            return self.shared[second]
        # It is the least of shared[first + 1 : second + 1], which two overlapping spans of a power of two cover.
        level = (second - first).bit_length() - 1
        least = self._least_shared[level]
        return min(least[first + 1], least[second + 1 - (1 << level)])

    @cached_property
    def _least_shared(self) -> list[list[int]]:
        """A sparse table: entry ``[level][place]`` is the least of 2^level values of ``shared`` from that place on."""
        levels, span = [np.array(self.shared)], 1
        while span < len(levels[-1]):
            levels.append(np.minimum(levels[-1][:-span], levels[-1][span:]))
            span *= 2
        return [level.tolist() for level in levels]

    def by_prompt(self) -> list[list[int]]:
        """Returns the pairs grouped by prompt, in an order in which neighbours share most."""
        groups: dict[bytes, list[int]] = {}
        for pair in dict.fromkeys(number // 2 for number in self.order):
            groups.setdefault(self.examples[pair].prompt.tobytes(), []).append(pair)
        return list(groups.values())


def responses(example: Example) -> tuple[np.ndarray, np.ndarray]:
    return example.chosen, example.rejected


def _common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    most = min(len(first), len(second))
    differs = first[:most] != second[:most]
    return int(differs.argmax()) if differs.any() else most
