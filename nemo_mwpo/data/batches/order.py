"""Decides which pairs each training step takes, and which pairs are scored together."""

from collections.abc import Sequence

import numpy as np

from nemo_mwpo.data.batches.mixing import Mix
from nemo_mwpo.data.tokens.pairs import PairSet

_HEAVIEST_OF_EACH_KIND = 4  # batches
# Prompts that begin alike agree at all of these token positions up to where they diverge.
_SAMPLED_POSITIONS = np.unique(np.geomspace(1, 1 << 17, 48).astype(int))


def training_batches(
    pairs: int, size: int, epochs: int, seed: int, prompts: np.ndarray | None = None, mix: Mix | None = None
) -> list[np.ndarray]:
    """Returns each step's pairs, which never depend on the layout. An epoch's last batch may be smaller.

    With ``prompts``, a key for each pair, those of one key are in one step as far as it holds them.
    """
    groups = None if prompts is None else np.unique(prompts, return_inverse=True)[1]
    pairs_of_epoch = mix.epochs(epochs, seed, prompts) if mix else [np.arange(pairs)] * epochs
    batches = []
    for epoch, numbers in enumerate(pairs_of_epoch):
        # NumPy promises the same stream in every release only for this generator, and a resume depends on the order.
        stream = np.random.RandomState([seed, epoch])
        order = stream.permutation(len(numbers))
        if groups is None:
            batches += in_batches(numbers[order], size)
            continue
        # A pair's second copy is in another group than its first, or both would always be in one step.
        copies = np.arange(len(numbers)) - numbers.searchsorted(numbers)
        keys, members = np.unique(copies * pairs + groups[numbers], return_inverse=True)
        group_places = stream.permutation(len(keys))[members]
        order = order[group_places[order].argsort(kind="stable")]
        # Shuffled within a step, since KTO gives each prompt the next pair's responses.
        batches += [numbers[stream.permutation(batch)] for batch in _in_whole_groups(order, group_places, size)]
    return batches


def in_batches(pairs: np.ndarray, size: int) -> list[np.ndarray]:
    return [pairs[start : start + size] for start in range(0, len(pairs), size)]


def sharing_batches(pairs: PairSet, numbers: np.ndarray, size: int) -> list[np.ndarray]:
    """Returns batches for scoring, whose order is free, in which pairs whose prompts begin alike are neighbours."""
    prompts = pairs.index["prompt_key"]
    starts = pairs.index["start"][numbers]
    last_positions = pairs.index["lengths"][numbers, 0] - 1
    positions = _SAMPLED_POSITIONS[last_positions.max(initial=0) >= _SAMPLED_POSITIONS]
    samples = [pairs.tokens[starts + np.minimum(position, last_positions)] for position in positions]
    order = numbers[np.lexsort([prompts[numbers], *samples[::-1]])]
    return _in_whole_groups(order, prompts, size)


def heaviest(pairs: PairSet, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the few batches with the longest pairs or the most tokens, which need the most memory.

    They stand in for a long run, since dividing all of its steps into micro-batches would take minutes.
    """
    tokens = pairs.index["lengths"].sum(1)
    steps: set[int] = set()
    for measure in (np.max, np.sum):
        order = np.argsort([measure(tokens[batch]) for batch in batches])
        steps.update(order[-_HEAVIEST_OF_EACH_KIND:].tolist())
    return [batches[step] for step in sorted(steps)]


def _in_whole_groups(order: np.ndarray, groups: np.ndarray, size: int) -> list[np.ndarray]:
    """Cuts ``order``, where a group's members are neighbours, into batches. Only a group above ``size`` is split."""
    ends = np.r_[0, np.flatnonzero(groups[order[1:]] != groups[order[:-1]]) + 1, len(order)]
    batches = []
    start = 0
    while start < len(order):
        end = ends[ends.searchsorted(start + size, "right") - 1]
        if end <= start:
            end = start + size
        batches.append(order[start:end])
        start += len(batches[-1])
    return batches


def held_out_batches(pairs: PairSet, batch_size: int) -> list[np.ndarray]:
    """Returns the batches in which a validation set is scored."""
    return sharing_batches(pairs, np.arange(len(pairs)), batch_size)
