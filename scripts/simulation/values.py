"""Keeps the values of the simulated device's integer tensors, since shapes depend on them, as in an MoE layer.

Floating-point tensors have none, and whatever depends on them reads as 1. Routers spread their tokens evenly, and every
other rank is taken to hold what this one does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

DEVICE = torch.device("meta")
_aten = torch.ops.aten


def on_device(tree: object) -> list[Tensor]:
    """Returns the device's tensors among nested arguments or results."""
    if isinstance(tree, Tensor):
        return [tree] if tree.is_meta else []
    return [tensor for branch in tree for tensor in on_device(branch)] if isinstance(tree, list | tuple) else []


class Values:
    """Holds a copy in host memory of each storage of integers."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> Tensor:
        """Returns a tensor's values. For integers, it is a view that can be written to."""
        if tensor.is_floating_point():
            return torch.ones(tensor.shape, dtype=tensor.dtype)
        storage = tensor.untyped_storage()
        if storage not in self._copies:
            self._copies[storage] = torch.ones(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype)
        return (
            self._copies[storage].view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        )

    def follow(self, operator: OpOverload, arguments: Sequence[Any], options: Mapping[str, Any], result: Any) -> None:
        """Repeats an operation on the host, if it has made ``result`` out of integers."""
        outputs = on_device(result)
        if operator.is_view or all(output.is_floating_point() for output in outputs):
            return
        if operator is _aten.topk.default:
            indices = self.of(result[1])
            indices.copy_(torch.arange(indices.numel()).view(indices.shape) % arguments[0].size(-1))
        elif not any(tensor.is_floating_point() for tensor in on_device([*arguments, *options.values()])):
            arguments, options = tree_map(self._on_host, (arguments, options))
            for output, values in zip(outputs, tree_leaves(operator(*arguments, **options)), strict=True):
                self.of(output).copy_(values)

    def receive(self, output: Tensor, from_each_rank: Tensor) -> None:
        """Fills the output of an all-gather or an all-to-all."""
        if not output.is_floating_point() and output.numel():
            values = self.of(from_each_rank).flatten()
            self.of(output).copy_(values.repeat(output.numel() // len(values)).view(output.shape))

    def _on_host(self, argument: object) -> object:
        if isinstance(argument, Tensor) and argument.is_meta:
            return self.of(argument)
        return torch.device("cpu") if isinstance(argument, torch.device) else argument
