"""Runs operators on meta tensors, and remembers their results' shapes, since most meta kernels are slow Python."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from scripts.simulation.values import DEVICE, on_device

_Remake = Callable[[Sequence[Any]], object]  # takes an operator's arguments, and returns its result
_remakes: dict[Hashable, _Remake | None] = {}


def run(operator: OpOverload, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if operator is torch.ops.aten.addmm.dtype_out:  # It has no meta kernel.
        return options["out"]
    key = operator, _signature(arguments), _signature(list(options.items()))
    if remake := _remakes.get(key):
        return remake(arguments)
    result = operator(*arguments, **options)
    if key not in _remakes:
        _remakes[key] = _remake_of(operator, [arguments, list(options.values())], result)
    return result


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _remake_of(operator: OpOverload, inputs: list[Sequence[Any]], result: object) -> _Remake | None:
    """Handles a result that is one new tensor, or the first argument changed in place."""
    if not isinstance(result, Tensor) or not result.is_meta or torch.Tag.inplace_view in operator.tags:
        return None
    if inputs[0] and result is inputs[0][0]:
        return lambda arguments: arguments[0]
    if any(result.untyped_storage() is tensor.untyped_storage() for tensor in on_device(inputs)):
        return None
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    return lambda arguments: torch.empty_strided(shape, stride, dtype=dtype, device=DEVICE)
