"""Splits NeMo-Aligner's collated batch, padded or packed, into micro-batches with as little padding as possible."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_mwpo.data.batches.packing import IGNORED, Pack, build_pack, context_chunks, context_places
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import Example, ids_of

Batch = Mapping[str, Tensor]
LABEL_KEYS = ("labels", "chosen_labels", "rejected_labels")
# The keys that we add to a batch
INDEX_KEY = "sample_index"  # [samples]: each sample's index in its data set
REFERENCE_KEY = "reference_sums"  # [samples, pairs in a sample, 2, 2]: as `PreferenceModel.score` returns them


@dataclass
class MicroBatch:
    """One context-parallel rank's shard of a micro-batch. Responses are ordered chosen, rejected, chosen, rejected…"""

    tokens: Tensor  # [batch, local tokens]; batch is 1 when packed
    positions: Tensor  # [batch, local tokens]
    scored: Tensor  # [scored tokens, 2]: the index in `tokens` of each token that has a label
    labels: Tensor  # [scored tokens]
    counts: list[int]  # the number of each response's scored tokens on this rank
    cu_seqlens: Tensor | None  # [sequences + 1] when packed; the last sequence may be padding
    valid: Tensor  # [pairs]: false for filler, and for a pair whose labels are all masked
    index: Tensor  # [pairs]: the index in the data set of each pair's sample
    rewards: Tensor  # [pairs, 2]
    reference: Tensor | None  # [pairs, 2, 2]
    # Set if the tokens form a prefix tree, which the model sees as one sequence
    tree: Pack | None = None  # this rank's shard of it
    tree_positions: Tensor | None = None  # [all ranks' tokens], of which only this rank's are filled in


@dataclass(frozen=True)
class BatchSplitter:
    """Splits a batch into micro-batches, trims their padding, and shards them for context parallelism."""

    context_rank: int
    context_size: int
    multiple: int | None  # A trimmed length is rounded up to a multiple of this. None turns trimming off.
    unpad: bool  # whether to pack a padded micro-batch's sequences end to end
    share_prefixes: bool = False  # whether to turn a pack into a prefix tree, which computes common prefixes once

    def split(self, batch: Batch, micro_batch_size: int) -> Iterator[MicroBatch]:
        samples = len(batch["position_ids"])
        batch = {INDEX_KEY: torch.zeros(samples, dtype=torch.int64), **batch}
        for start in range(0, samples, micro_batch_size):
            rows = slice(start, start + micro_batch_size)
            part = {key: value[rows] for key, value in batch.items() if isinstance(value, Tensor)}
            yield self._from_packed(part) if is_packed(batch) else self._from_padded(part)

    def _from_padded(self, batch: Batch) -> MicroBatch:
        tokens = _interleave(batch["chosen"], batch["rejected"])
        labels = _interleave(batch["chosen_labels"], batch["rejected_labels"])
        rewards = _interleave(batch["chosen_rewards"], batch["rejected_rewards"])
        # Attention is causal, so nothing after a row's last label matters.
        ends = _lengths_to_last_label(labels)
        if self.unpad and self.multiple:
            # Context parallelism cuts each sequence into two chunks for each rank.
            lengths = _round_up(ends, 2 * self.context_size if self.context_size > 1 else 1)
            keep = torch.arange(labels.size(1)) < lengths[:, None]
            pack = {
                "input_ids": tokens[keep],
                "labels": labels[keep],
                "position_ids": keep.nonzero()[:, 1],
                "cu_seqlens": pad(lengths.cumsum(0), (1, 0)).int(),
                "rewards": rewards,
            }
            return self._from_packed({**batch, **{key: row[None] for key, row in pack.items()}})
        length = int(_round_up(ends.max(), self.multiple)) if self.multiple else labels.size(1)
        positions = torch.arange(length).expand(len(tokens), -1)
        return self._shard(batch, (tokens, positions, labels), [length], rewards.view(-1, 2), None)

    def _from_packed(self, batch: Batch) -> MicroBatch:
        cu_seqlens = batch["cu_seqlens"][batch["cu_seqlens"] >= 0]
        pairs = (len(cu_seqlens) - 1) // 2
        used = cu_seqlens[2 * pairs]
        length = int(_round_up(used, self.multiple) if self.multiple else cu_seqlens[-1])
        cu_seqlens = cu_seqlens[: 2 * pairs + 1]
        if length > used:  # The padding becomes one more sequence.
            cu_seqlens = pad(cu_seqlens, (0, 1), value=length)
        pad_values = {"input_ids": 0, "position_ids": 0, "labels": IGNORED}
        inputs = [pad(batch[key][:, :used], (0, length - int(used)), value=value) for key, value in pad_values.items()]
        rewards = batch["rewards"][0, : 2 * pairs].view(pairs, 2)
        lengths = cu_seqlens.diff().tolist()
        micro_batch = self._shard(batch, inputs, lengths, rewards, cu_seqlens)
        if self.share_prefixes and self.multiple:
            examples = _as_examples([tensor[0].split(lengths) for tensor in inputs], pairs)
            if examples:
                return self._as_tree(micro_batch, Tree(examples), self.multiple)
        return micro_batch

    def _as_tree(self, micro_batch: MicroBatch, tree: Tree, multiple: int) -> MicroBatch:
        length = math.ceil(tree.tokens / multiple) * multiple
        pack = build_pack(tree, length, self.context_rank, self.context_size)
        # Megatron's RoPE takes this rank's angles from the places that its own split would give the rank.
        tree_positions = torch.zeros(length, dtype=torch.int64)
        tree_positions[context_places([length], self.context_rank, self.context_size)] = torch.tensor(pack.positions)
        return replace(
            micro_batch,
            tokens=torch.from_numpy(pack.tokens)[None],
            positions=torch.from_numpy(pack.positions)[None],
            scored=pad(torch.from_numpy(pack.scored)[:, None], (1, 0)),  # All are in row 0.
            labels=torch.from_numpy(pack.labels),
            counts=pack.counts,
            cu_seqlens=torch.tensor([0, length], dtype=torch.int32),
            tree=pack,
            tree_positions=tree_positions,
        )

    def _shard(
        self, batch: Batch, inputs: Sequence[Tensor], lengths: list[int], rewards: Tensor, cu_seqlens: Tensor | None
    ) -> MicroBatch:
        """Returns this context-parallel rank's shard.

        ``inputs`` are the tokens, positions and labels, each ``[batch, tokens]``. Every row holds sequences of
        ``lengths``, end to end.
        """
        rank, size = self.context_rank, self.context_size
        local = torch.from_numpy(context_places(lengths, rank, size))
        local_lengths = [sum(map(len, context_chunks(length, rank, size))) for length in lengths]
        tokens, positions, labels = (tensor[:, local] for tensor in inputs)
        all_labels = inputs[2][:, : sum(lengths)]
        pairs = len(rewards)
        return MicroBatch(
            tokens=tokens,
            positions=positions,
            scored=(labels >= 0).nonzero(),
            labels=labels[labels >= 0],
            counts=_label_counts(labels, local_lengths)[: 2 * pairs].tolist(),
            cu_seqlens=cu_seqlens,
            valid=_label_counts(all_labels, lengths)[: 2 * pairs].view(pairs, 2).all(1),
            index=batch[INDEX_KEY].expand(pairs),
            rewards=rewards,
            reference=batch[REFERENCE_KEY].flatten(0, 1)[:pairs] if REFERENCE_KEY in batch else None,
        )


def _as_examples(inputs: Sequence[Sequence[Tensor]], pairs: int) -> list[Example] | None:
    """Turns the sequences' tokens, positions and labels into `Example`s, with the first token as the prompt.

    Returns None if they cannot form a prefix tree, which may happen with a script's own data. A tree needs
    positions that count from 0, labels that are the next tokens, and one first token for both sides of a pair.
    """
    first_tokens, responses = [], []
    for tokens, positions, labels in list(zip(*inputs, strict=True))[: 2 * pairs]:
        if not len(labels):
            return None
        end = int(_lengths_to_last_label(labels))
        next_tokens = torch.cat([tokens[1:end], labels[end - 1 : end].clamp(min=0)])
        # An `Example` stores a token that is not scored as ~id.
        response = torch.where(labels[:end] < 0, ~next_tokens, labels[:end]).numpy()
        if not positions[:end].equal(torch.arange(end)) or (ids_of(response) != next_tokens.numpy()).any():
            return None
        first_tokens.append(tokens[:1].numpy())
        responses.append(response)
    if first_tokens[::2] != first_tokens[1::2]:
        return None
    return list(map(Example, first_tokens[::2], responses[::2], responses[1::2]))


def is_packed(batch: Batch) -> bool:
    return "input_ids" in batch


def longest_sequence(batch: Batch) -> int:
    """Returns the length of the batch's longest sequence, counted up to its last label."""
    lengths = [0]
    for labels in (batch[key] for key in LABEL_KEYS if key in batch):
        positions = batch["position_ids"] if is_packed(batch) else torch.arange(labels.size(1), device=labels.device)
        lengths.append(int(((labels >= 0) * (positions + 1)).max()))
    return max(lengths)


def _interleave(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Merges two ``[pairs, ...]`` tensors into ``[2 · pairs, ...]``, with each chosen row before its rejected one."""
    return torch.stack([chosen, rejected], dim=1).flatten(0, 1)


def _lengths_to_last_label(labels: Tensor) -> Tensor:
    """Returns each row's length up to its last label, which is at least 1."""
    return ((labels >= 0) * torch.arange(1, labels.size(-1) + 1)).amax(-1).clamp(min=1)


def _label_counts(labels: Tensor, lengths: list[int]) -> Tensor:
    """Counts each sequence's labels, row by row. Every row of ``labels`` holds sequences of ``lengths``."""
    return torch.stack([sequence.sum(1) for sequence in (labels >= 0).split(lengths, 1)], 1).flatten()


def _round_up(lengths: Tensor, multiple: int) -> Tensor:
    return (lengths + multiple - 1) // multiple * multiple
