"""Computes log-probabilities from hidden states without holding all logits, much as Cut Cross-Entropy does.

The logits are computed one tile at a time. A tile is a range of this rank's vocabulary shard, for all tokens.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.blocked_attention import LOG2_E
from nemo_mwpo.backends.kernels.fusion import fusable_in_tiles
from nemo_mwpo.backends.kernels.main_grads import claim_main_grad
from nemo_mwpo.cluster.collectives import Group, all_reduce

_MAX_UNMERGED_TILES = 16  # Beyond this many, the tiles' statistics are merged to save memory.
_MIN_TOKENS_AT_ONCE = 256  # Fewer tokens would not repay reading the weight again.


@dataclass(frozen=True)
class Head:
    """The vocabulary-parallel output head. Rows of the weight beyond ``vocabulary`` are padding.

    The forward pass all-reduces twice over ``group``. The backward pass does not communicate, so the caller must sum
    the hidden states' gradient over the group.
    """

    vocabulary: int
    group: Group = None  # the ranks that shard the vocabulary
    tile: int | None = None  # the number of logits in a tile; by default, the backend's
    cap: float | None = None  # The logits become cap · tanh(logits / cap).
    into_main_grad: bool = False  # whether the weight's gradient is added straight to its ``main_grad``

    def __call__(self, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns each token's log p(label) in float32, as ``[1, tokens]``.

        ``hidden`` is ``[tokens, hidden]`` and ``labels`` is ``[tokens]``. ``weight``, ``[vocabulary shard, hidden]``,
        and ``bias`` are this rank's shards.

        Under no_grad, a second row has each token's entropy divided by log(vocabulary size). It costs little there,
        and lets one stored pass of a reference serve every method.
        """
        hidden = hidden.to(current_backend().matmul_dtype(hidden.dtype))
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            return self._log_probs(hidden, weight, labels, bias)
        # A frozen head takes the tokens in parts whose logits can all be saved, so that none is computed twice.
        max_tokens = max(_MIN_TOKENS_AT_ONCE, current_backend().kept_logits // len(weight) // hidden.itemsize)
        count = max(1, math.ceil(len(hidden) / max_tokens))
        compute = _FrozenHeadLogProbs.apply if torch.is_grad_enabled() else Head._log_probs
        parts = zip(hidden.tensor_split(count), labels.tensor_split(count), strict=True)
        return torch.cat([compute(self, part, weight, part_labels, bias) for part, part_labels in parts], 1)

    def _log_probs(self, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_grad_enabled():
            return _TiledLogProbs.apply(hidden, weight, bias, labels, self)[None]
        tiles = ((tile, _tile_logits(hidden, weight, tile)) for tile in self.tiles(hidden, len(weight)))
        return self.summarise(tiles, labels, len(weight), entropy=True, bias=bias)[1:]

    def local_vocabulary(self, shard_size: int) -> range:
        """Returns the token ids in this rank's shard of the vocabulary, without the padding."""
        first = shard_size * (self.group.rank() if self.group is not None else 0)
        return range(first, min(first + shard_size, self.vocabulary))

    def tiles(self, hidden: Tensor, shard_size: int) -> list[slice]:
        """Returns each tile's rows of the weight. A tile has all tokens, so each row's gradient is written once."""
        rows = len(self.local_vocabulary(shard_size)) if len(hidden) else 0
        # Each tile adds to the whole gradient of the hidden states. In a narrow tile, that would outweigh the matmul.
        logits_per_tile = self.tile or max(current_backend().head_tile, hidden.numel() // 2)
        width = max(64, logits_per_tile // max(1, len(hidden)) // 64 * 64)
        return [slice(start, min(start + width, rows)) for start in range(0, rows, width)]

    def summarise(
        self,
        tiles: Iterable[tuple[slice, Tensor]],
        labels: Tensor,
        shard_size: int,
        entropy: bool,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Reduces the logits of all tiles and ranks with an online softmax. Each tile's are ``[tokens, width]``.

        Returns ``[2 or 3, tokens]``: log2 Σ exp(logit), log p(label) and, with ``entropy``, the normalised entropy.
        """
        labels = labels - self.local_vocabulary(shard_size).start
        # Start with the statistics of no logits, since this rank may have no tile.
        empty = torch.zeros(4, len(labels), device=labels.device)
        empty[0].fill_(-1e30)
        statistics = [empty]
        for tile, logits in tiles:
            statistics.append(tile_sums(logits, _tile_bias(bias, tile), labels - tile.start, self.cap, entropy))
            if len(statistics) > _MAX_UNMERGED_TILES:
                statistics = [_merge(statistics, None)]
        # The group's ranks hold the same tokens, so they agree on whether there are any.
        maximum, label_logits, total, weighted = _merge(statistics, self.group if len(labels) else None)
        log_probs = (torch.add(-maximum, label_logits, alpha=LOG2_E) - total.log2()) / LOG2_E
        rows = [maximum + total.log2(), log_probs]
        if entropy:
            rows.append((total.log2() - weighted / total) / math.log2(self.vocabulary))
        return torch.stack(rows)


def _merge(statistics: Sequence[Tensor], group: Group) -> Tensor:
    """Merges results of `tile_sums`, from this rank and the group's others, into one ``[4, tokens]``."""
    maxima, label_logits, totals, weighted = torch.stack(tuple(statistics), 1)  # each [tiles, tokens]
    maximum = all_reduce(maxima.amax(0), group, dist.ReduceOp.MAX)
    shifts = maxima - maximum
    scales = shifts.exp2()
    sums = torch.stack([label_logits, totals * scales, (weighted + shifts * totals) * scales]).sum(1)
    return torch.cat([maximum[None], all_reduce(sums, group)])


def _tile_logits(hidden: Tensor, weight: Tensor, tile: slice, out: Tensor | None = None) -> Tensor:
    return torch.mm(hidden, weight[tile].to(hidden.dtype).T, out=out)


def _tile_bias(bias: Tensor | None, tile: slice) -> Tensor | None:
    return None if bias is None else bias[tile]


def _apply_bias_and_cap(logits: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    """Returns the final logits, as a float32 copy that the caller may overwrite."""
    logits = logits.to(torch.float32, copy=True)
    if bias is not None:
        logits += bias
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


@fusable_in_tiles
def tile_sums(logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, entropy: bool) -> Tensor:
    """Returns the softmax statistics, ``[4, tokens]``, of one tile of logits, ``[tokens, width]``.

    With b = logit · log2(e) and m = max b, the rows are m, the label's logit (0 if it is in another tile), Σ 2^(b−m)
    and Σ (b−m)·2^(b−m). Without ``entropy``, the last row is only a placeholder.
    """
    logits = _apply_bias_and_cap(logits, bias, cap)
    columns = labels.clamp(0, logits.size(1) - 1)
    label_logits = logits.gather(1, columns[:, None])[:, 0] * (columns == labels)
    maximum = logits.amax(1) * LOG2_E
    shifted = torch.add(-maximum[:, None], logits, alpha=LOG2_E, out=logits)
    exponentials = shifted.exp2() if entropy else shifted.exp2_()
    total = exponentials.sum(1)
    weighted = shifted.mul_(exponentials).sum(1) if entropy else total
    return torch.stack([maximum, label_logits, total, weighted])


@fusable_in_tiles
def tile_gradients(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, normaliser: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of one tile's logits, ``[tokens, width]``, and of its bias, ``[width]``.

    ``normaliser`` is log2 Σ exp(logit), and ``gradient`` is that of log p(label). Both are ``[tokens]``. The
    derivative of log p(label) by the logits is one-hot − softmax.
    """
    final = _apply_bias_and_cap(logits, bias, cap)
    columns = labels.clamp(0, logits.size(1) - 1)[:, None]
    cap_derivative = final.square().div_(-cap * cap).add_(1) if cap else None
    logits_grad = torch.add(-normaliser[:, None], final, alpha=LOG2_E, out=final).exp2_()  # the softmax, so far
    if torch.compiler.is_compiling():  # A scatter would not fuse, and a comparison would be another pass if unfused.
        logits_grad -= (torch.arange(logits_grad.size(1), device=logits_grad.device) == labels[:, None]).float()
    else:
        logits_grad.scatter_add_(1, columns, -(columns == labels[:, None]).float())
    logits_grad.mul_(-gradient[:, None])
    if cap_derivative is not None:
        logits_grad.mul_(cap_derivative)
    return logits_grad.to(logits.dtype), None if bias is None else logits_grad.sum(0)


class _FrozenHeadLogProbs(torch.autograd.Function):
    """Computes the hidden states' gradient during the forward pass, so that the logits can be freed at once.

    With a frozen weight, the backward pass only has to scale each token's gradient.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            log_probs = head._log_probs(hidden, weight, labels, bias)
            ctx.save_for_backward(*torch.autograd.grad(log_probs.sum(), hidden))
        return log_probs.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad,) = ctx.saved_tensors
        return None, (hidden_grad * gradient.T).to(hidden_grad.dtype), None, None, None


class _TiledLogProbs(torch.autograd.Function):
    """Computes log p(label), ``[tokens]``. It saves as many tiles as the backend allows, and recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head) -> Tensor:
        tiles = head.tiles(hidden, len(weight))
        saved_width = current_backend().kept_logits // max(1, len(hidden)) // hidden.itemsize
        # Allocated one by one, these would fragment the memory that each tile's float32 copy should reuse.
        ctx.saved_logits = {
            tile.start: hidden.new_empty(len(hidden), tile.stop - tile.start)
            for tile in tiles
            if tile.stop <= saved_width
        }
        logits = ((tile, _tile_logits(hidden, weight, tile, ctx.saved_logits.get(tile.start))) for tile in tiles)
        normaliser, log_probs = head.summarise(logits, labels, len(weight), entropy=False, bias=bias)
        ctx.save_for_backward(hidden, weight, bias, labels - head.local_vocabulary(len(weight)).start, normaliser)
        ctx.head = head
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, normaliser = ctx.saved_tensors
        head = ctx.head
        backend = current_backend()
        trains_weight = ctx.needs_input_grad[1]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        main_grad = claim_main_grad(weight) if trains_weight and head.into_main_grad else None
        weight_grad = torch.zeros_like(weight) if trains_weight and main_grad is None else None
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for tile in head.tiles(hidden, len(weight)):
            logits = ctx.saved_logits.pop(tile.start, None)
            if logits is None:
                logits = _tile_logits(hidden, weight, tile)
            logits_grad, tile_bias_grad = tile_gradients(
                logits, _tile_bias(bias, tile), labels - tile.start, head.cap, normaliser, gradient
            )
            backend.add_matmul(hidden_grad, logits_grad, weight[tile].to(hidden.dtype))
            if bias_grad is not None and tile_bias_grad is not None:
                bias_grad[tile] = tile_bias_grad
            if main_grad is not None:
                backend.add_matmul(main_grad[tile], logits_grad.T, hidden)
            elif weight_grad is not None:
                weight_grad[tile] = logits_grad.T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None
