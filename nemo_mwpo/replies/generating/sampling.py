"""Draws tokens from a model's distribution, with random numbers that belong to each reply.

So a sample depends neither on its batch nor on its device. A token is drawn by a race (the Gumbel-max trick), which a
rounding error in the logits almost never changes; the inverse of a cumulative sum would shift with every error. The
race is first among blocks of the vocabulary and then within one, so it needs few random numbers. Top-p needs no sort:
a token from outside the nucleus is drawn again, among the more probable ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_mwpo.errors import UserError

_BLOCK = 256  # tokens. It divides most vocabularies, which then need no padding.
_MIN_TEMPERATURE = 1e-6  # A lower one could overflow the logits.


@dataclass(frozen=True)
class Sampling:
    """How to reply to each prompt. A temperature of 0 is greedy."""

    max_new_tokens: int
    samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.temperature and not _MIN_TEMPERATURE <= self.temperature < math.inf:
            raise UserError(f"A temperature of {self.temperature} must be 0, or from {_MIN_TEMPERATURE} up.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"A top-p of {self.top_p} must be above 0, and at most 1.")
        if self.samples > 1 and not self.temperature:
            raise UserError(f"At a temperature of 0, all {self.samples} samples of a prompt would be the same.")

    def draw(self, logits: Tensor, seeds: Sequence[Sequence[int]]) -> Tensor:
        """Returns ``[rows]`` tokens for ``[rows, vocabulary]`` logits. Each row's seed is used for that row alone."""
        if not self.temperature:
            return logits.argmax(-1)
        generators = [np.random.default_rng(seed) for seed in seeds]
        logits = logits.float()
        allowed = torch.softmax(logits if self.temperature == 1 else logits / self.temperature, -1)
        tokens = drawn = _race(allowed, generators)
        rows = torch.arange(len(tokens), device=tokens.device)
        while self.top_p < 1:
            more_probable = allowed.where(allowed > allowed.gather(1, drawn[:, None]), 0.0)
            is_outside = more_probable.sum(-1) >= self.top_p
            rows = rows[is_outside]
            if not len(rows):
                break
            allowed = more_probable[is_outside]
            drawn = _race(allowed, [generators[row] for row in rows.tolist()])
            tokens[rows] = drawn
        return tokens


def _race(weights: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Returns an index for each row of ``weights``, with a probability in proportion to its weight."""
    if padding := -weights.size(1) % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))  # [rows, blocks, block]
    count = blocks.size(1)
    noise = np.stack([generator.standard_exponential(count + _BLOCK) for generator in generators])
    times = torch.from_numpy(noise.astype(np.float32).clip(1e-30)).to(weights.device)
    block = (blocks.sum(-1) / times[:, :count]).argmax(-1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return block * _BLOCK + (within / times[:, count:]).argmax(-1)
