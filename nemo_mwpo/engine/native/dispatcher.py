"""Takes an MoE layer's tokens to the ranks that hold their experts, and brings the outputs back.

A row is one token's copy for one of its experts. The experts' process groups are laid over all ranks of a pipeline
stage, whatever their part in attention is (Megatron's parallel folding). Each tensor-parallel rank sends only its share
of the tokens, so a row crosses the all-to-all once in each direction.
"""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import pad

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.download import start_download
from nemo_mwpo.backends.kernels.routing import Permute, Reorder, Unpermute, inverse_of


class Dispatcher:
    """Serves one forward pass of one layer. Every rank of the stage calls `permute`, `dispatch` and `combine`."""

    def __init__(self, config: TransformerConfig, top_experts: Tensor, experts: int) -> None:
        """``top_experts``, ``[tokens, top-k]``, has the router's choices among the layer's ``experts``."""
        self.tokens = len(top_experts)
        # Sequence parallelism has given each tensor-parallel rank its share of the tokens already.
        self.shares = 1 if config.sequence_parallel else config.tensor_model_parallel_size
        self.group = parallel_state.get_expert_tensor_parallel_group()
        is_spread = parallel_state.get_expert_model_parallel_world_size() > 1
        # With no all-to-all, the ranks that split the experts exchange tokens, which are fewer than rows.
        self.gathers_tokens = not is_spread and self.group.size() > 1

        top_experts = self._own_tokens(top_experts)
        row_experts = top_experts.flatten()
        self.counts = row_experts.new_zeros(experts).scatter_add_(0, row_experts, torch.ones_like(row_experts))
        self.exchange = _Exchange(self.counts) if is_spread else None
        self.order = row_experts.argsort(stable=True)
        self.inverse = inverse_of(self.order, len(self.order)).view(top_experts.shape)

    def permute(self, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows to send, ``[rows, hidden]``, sorted by expert, and their routing weights, ``[rows, 1]``."""
        rows = Permute.apply(self._own_tokens(hidden), self.order, self.inverse)
        return rows, Reorder.apply(self._own_tokens(weights).reshape(-1, 1), self.order, self.inverse.flatten())

    def dispatch(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rows and weights for this rank's experts, sorted by expert, and each expert's number of rows.

        If the experts are spread over ranks, the host waits here for the numbers of rows, and nowhere else.
        """
        if self.exchange is None:
            return rows, weights, self.counts
        counts = self.exchange.wait_for_counts()
        return self.exchange.send(rows), self.exchange.send(weights), counts

    def combine(self, outputs: Tensor) -> Tensor:
        """Takes the experts' weighted ``outputs``, and returns each token's sum of them, ``[tokens, hidden]``."""
        if self.exchange:
            outputs = self.exchange.send_back(outputs)
        hidden = Unpermute.apply(outputs, self.order, self.inverse)
        if self.gathers_tokens:
            hidden = tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden, group=self.group)
        if self.shares > 1:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
            hidden = hidden[: self.tokens]
        return hidden

    def _own_tokens(self, tensor: Tensor) -> Tensor:
        """Returns the part of ``tensor``, ``[tokens, n]``, of which this rank makes rows."""
        if self.shares > 1:
            padded = _padded(tensor, self.tokens + -self.tokens % self.shares)
            tensor = tensor_parallel.scatter_to_sequence_parallel_region(padded)
        if self.gathers_tokens:
            tensor = tensor_parallel.gather_from_sequence_parallel_region(tensor, group=self.group)
        return tensor


class _Exchange:
    """An all-to-all in the expert-parallel group, then an all-gather among the ranks that split an expert."""

    def __init__(self, counts: Tensor) -> None:
        """Starts to tell each rank its numbers of rows. ``counts``, ``[experts]``, has those that this one sends."""
        self.group = parallel_state.get_expert_model_parallel_group()
        self.tensor_group = parallel_state.get_expert_tensor_parallel_group()
        incoming = tensor_parallel.all_to_all(self.group, counts)
        incoming = tensor_parallel.gather_from_sequence_parallel_region(incoming, group=self.tensor_group)
        self._counts_on_host = start_download(torch.cat([counts, incoming]))

    def wait_for_counts(self) -> Tensor:
        """Works out where every row goes. Returns each local expert's number of rows, on the host."""
        counts = self._counts_on_host().view(1 + self.tensor_group.size(), self.group.size(), -1)
        sent, received = counts[0], counts[1:]  # `received` is [expert-tensor ranks, senders, local experts].
        self.send_sizes = sent.sum(1).tolist()
        self.receive_sizes = received[self.tensor_group.rank()].sum(1).tolist()
        # An all-gather takes equal parts, so each rank pads its rows to the most that any has received.
        self.longest = int(received.sum((1, 2)).max())
        self.gathers = self.tensor_group.size() > 1 and self.longest > 0
        self.order = _order_by_expert(received, self.longest)
        self.inverse = inverse_of(self.order, len(received) * self.longest)
        return received.sum((0, 1))

    def send(self, rows: Tensor) -> Tensor:
        """Takes this rank's rows, and returns those for its experts. Both are sorted by expert."""
        rows = tensor_parallel.all_to_all(self.group, rows, self.receive_sizes, self.send_sizes)
        if self.gathers:
            rows = _padded(rows, self.longest)
            rows = tensor_parallel.gather_from_sequence_parallel_region(rows, group=self.tensor_group)
        return Reorder.apply(rows, self.order, self.inverse)

    def send_back(self, rows: Tensor) -> Tensor:
        """Reverses `send`, and sums the partial outputs of the ranks that split an expert."""
        rows = Reorder.apply(rows, self.inverse, self.order)
        if self.gathers:
            rows = tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, group=self.tensor_group)
            rows = rows[: sum(self.receive_sizes)]
        return tensor_parallel.all_to_all(self.group, rows, self.send_sizes, self.receive_sizes)


def _order_by_expert(received: Tensor, longest: int) -> Tensor:
    """Returns the indices, on the device, that sort the gathered rows by expert and leave out their padding.

    The rows lie in runs, whose lengths ``received`` has in order. Each expert-tensor rank's take up ``longest`` places.
    """
    lengths = received.flatten(1)
    starts = lengths.cumsum(1) - lengths + longest * torch.arange(len(received))[:, None]
    starts, lengths = (runs.view(-1, received.size(2)).T.flatten() for runs in (starts, lengths))
    total = int(lengths.sum())
    shifts, lengths = current_backend().put(torch.stack([starts - (lengths.cumsum(0) - lengths), lengths]))
    return torch.arange(total, device=shifts.device) + shifts.repeat_interleave(lengths, output_size=total)


def _padded(rows: Tensor, length: int) -> Tensor:
    return pad(rows, (0, 0, 0, length - len(rows))) if len(rows) < length else rows
