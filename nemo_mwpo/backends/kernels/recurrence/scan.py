"""Defines the scan, and runs a kernel for independent sequences over a prefix tree, one level at a time.

Each head has a state S, ``[key size, value size]``. For each token, in turn:

    S = exp(log_decay) · S
    S = S + strength · key ⊗ value               in Mamba-2 (arXiv:2405.21060), whose C, B and Δ these are
    S = S + strength · key ⊗ (value − key · S)   by the gated delta rule (arXiv:2412.06464)
    output = query · S

The delta rule first scales each key to length 1, and each query to (key size) ** -0.5.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.backends.kernels.routing import SelectRows
from nemo_mwpo.backends.kernels.upload import upload


class ScanInputs(NamedTuple):
    """The heads of a group share its queries and keys."""

    query: Tensor  # [tokens, groups, key size]
    key: Tensor  # [tokens, groups, key size]
    value: Tensor  # [tokens, heads, value size]
    log_decay: Tensor  # [tokens, heads], in float32
    strength: Tensor  # [tokens, heads], in float32

    def split(self, sizes: int | list[int], dimension: int = 0) -> Iterator["ScanInputs"]:
        """Splits the tokens, as ``Tensor.split`` does."""
        return map(ScanInputs._make, zip(*(tensor.split(sizes, dimension) for tensor in self), strict=True))


# Takes sequences that lie end to end, their lengths, any initial states, and whether to use the delta rule. Returns the
# outputs, shaped as the values, and the final states. States are float32 [sequences, heads, key size, value size].
ScanKernel = Callable[[ScanInputs, Sequence[int], Tensor | None, bool], tuple[Tensor, Tensor]]


def scan_edges(
    kernel: ScanKernel, inputs: ScanInputs, edges: Edges, states: Tensor | None, is_delta: bool
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the final states of the last level. ``states`` are the roots', or None for zeros."""
    parents = edges.cached(_parents_on, inputs.value.device)
    sizes = [sum(level.lengths) for level in edges.levels]
    outputs = []
    for level, level_inputs, level_parents in zip(edges.levels, inputs.split(sizes), parents, strict=True):
        initial = SelectRows.apply(states, level_parents) if level.parents else states
        output, final_states = kernel(level_inputs, level.lengths, initial, is_delta)
        outputs.append(output)
        states = final_states
    return torch.cat(outputs), final_states


def _parents_on(edges: Edges, device: torch.device) -> list[Tensor]:
    return [upload(torch.tensor(level.parents, dtype=torch.int64), device) for level in edges.levels]
