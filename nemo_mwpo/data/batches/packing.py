"""Packs a micro-batch's prefix tree into one sequence, branch after branch, and splits it for context parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_mwpo.backends import Segments
from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.data.batches.context_split import ContextSplit
from nemo_mwpo.data.batches.tree import Tree, responses
from nemo_mwpo.data.tokens.pairs import Example

IGNORED = -100  # the label of a token that is not scored


@dataclass(frozen=True)
class Pack:
    """One context-parallel rank's part of a micro-batch."""

    examples: Sequence[Example]
    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens], each in its own sequence
    sequence_lengths: np.ndarray  # [tokens]: the length of a prompt and response that it is in; 0 for padding
    uses: np.ndarray  # [tokens]: how often it would be computed, if only a pair's own responses shared their prompt
    # The output head's rows: the place of an input, and a token that follows it. A fork has one for each branch.
    scored: np.ndarray  # [rows]
    labels: np.ndarray  # [rows]
    picks: np.ndarray  # [sum(counts)]: the row of each response's scored tokens, one response after another
    counts: list[int]  # scored tokens of each response: chosen, rejected, chosen…
    # Attention is causal within each segment, aligned at the bottom right. A segment's queries are the next tokens
    # of this rank; its keys are the next entries of key_index, which points into all ranks' tokens, rank by rank.
    query_lengths: list[int]
    key_lengths: list[int]
    key_index: np.ndarray
    # Both are [all ranks' tokens], branch after branch.
    previous: np.ndarray  # the number of the token before it in its sequence, or -1
    gathered_places: np.ndarray  # its place among all ranks' tokens, rank by rank

    def segments(self) -> Segments:
        """Returns the pack's attention pattern, as the attention kernels take it."""
        return Segments(self.query_lengths, self.key_lengths, key_index=self.key_index)

    def edges(self) -> Edges:
        """Returns the whole tree, as recurrent layers take it."""
        return Edges.of_tree(self.previous, self.gathered_places)


def labels_of(response: np.ndarray) -> np.ndarray:
    """Returns a response's token ids, with `IGNORED` for those that are not scored."""
    return np.where(response < 0, IGNORED, response)


def context_chunks(length: int, rank: int, ranks: int) -> list[range]:
    """Returns the places that ``rank`` holds of a sequence, as Megatron and Transformer Engine split it.

    Of 2·ranks chunks, it takes one from the front and its mirror from the back. That evens out the causal attention of
    one sequence, but not of a tree, which `ContextSplit` splits.
    """
    if ranks == 1:
        return [range(length)]
    size = length // (2 * ranks)
    return [range(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


def context_places(lengths: Sequence[int], rank: int, ranks: int) -> np.ndarray:
    """Returns the places that ``rank`` holds of sequences laid end to end, when each is split on its own."""
    places = []
    start = 0
    for length in lengths:
        places += [start + np.arange(chunk.start, chunk.stop) for chunk in context_chunks(length, rank, ranks)]
        start += length
    return np.concatenate(places)


def build_pack(tree: Tree, length: int | None = None, rank: int = 0, ranks: int = 1) -> Pack:
    """Packs ``tree``, and returns the part that one of ``ranks`` context-parallel ranks holds.

    ``length`` may be more than the tree takes; the rest is padding. It must divide by ``ranks``.
    """
    length = tree.tokens if length is None else length
    tokens, sequence_lengths, uses, branches = np.zeros((4, length), "i8")
    paths: list[np.ndarray] = []  # for each branch, the places in the pack of its whole sequence
    previous = np.arange(length) - 1
    path = np.arange(0)
    end = 0
    for inputs, shared in zip(tree.inputs, tree.shared, strict=True):
        start = end
        end = start + len(inputs) - shared
        tokens[start:end] = inputs[shared:]
        sequence_lengths[start:end] = len(inputs) + 1
        branches[start:end] = len(paths)
        previous[start:end][:1] = path[shared - 1] if shared else -1
        path = np.r_[path[:shared], start:end]
        paths.append(path)
    branches[end:] = len(paths)
    previous[end:][:1] = -1
    paths.append(np.arange(end, length))  # The padding attends only to itself.
    positions = tree.positions(length)
    key_counts = 1 + np.r_[positions[:end], : length - end]

    path_of = dict(zip(tree.order, paths, strict=False))
    targets = []  # for each response: the places of its scored tokens' inputs, and their labels
    is_scored = np.zeros(length, bool)
    for number, response in enumerate(response for example in tree.examples for response in responses(example)):
        path = path_of.get(number, np.arange(0))  # An empty response has none.
        response_inputs = path[len(path) - len(response) :]
        is_rejected = number % 2 == 1
        uses[response_inputs if is_rejected else path] += 1  # The chosen side counts the prompt.
        scored = response_inputs[response >= 0]
        is_scored[scored] = True
        targets.append((scored, response[response >= 0].astype("i8")))

    split = ContextSplit(key_counts, branches, is_scored)
    places = split.places(ranks)
    mine = places[rank]
    gathered_place = np.empty(length, "i8")  # where each token is after an all-gather
    gathered_place[np.concatenate(places)] = np.arange(length)
    last_queries = np.flatnonzero(split.segment_ends(mine))
    keys = [paths[branches[place]][: key_counts[place]] for place in mine[last_queries]]

    rows = []  # for each response's scored tokens on this rank: the input's place and the label, in one int64
    for scored, labels in targets:
        owners, local_places = np.divmod(gathered_place[scored], len(mine))
        rows.append((local_places << 32 | labels)[owners == rank])
    distinct, picks = np.unique(np.concatenate([np.arange(0), *rows]), return_inverse=True)
    return Pack(
        examples=tree.examples,
        tokens=tokens[mine],
        positions=positions[mine],
        sequence_lengths=sequence_lengths[mine],
        uses=uses[mine],
        scored=distinct >> 32,
        labels=distinct & 0xFFFFFFFF,
        picks=picks,
        counts=[len(own) for own in rows],
        query_lengths=np.diff(last_queries, prepend=-1).tolist(),
        key_lengths=[len(segment) for segment in keys],
        key_index=gathered_place[np.concatenate(keys)],
        previous=previous,
        gathered_places=gathered_place,
    )
