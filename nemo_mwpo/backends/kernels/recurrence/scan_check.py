"""Checks a fused scan against `chunked_scan`, on random inputs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels.recurrence.chunked_scan import chunked_scan
from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs, ScanKernel
from nemo_mwpo.backends.kernels.self_check import agree, isolated_autograd

_LENGTHS = [150, 64, 37, 1]


class ScanSpec(NamedTuple):
    """The properties of a scan that are the same in every micro-batch. A kernel is checked once for each."""

    device: torch.device
    dtype: torch.dtype
    keys: tuple[int, ...]  # (groups, key size)
    values: tuple[int, ...]  # (heads, value size)
    is_delta: bool

    @classmethod
    def of(cls, inputs: ScanInputs, is_delta: bool) -> "ScanSpec":
        return cls(inputs.value.device, inputs.value.dtype, inputs.key.shape[1:], inputs.value.shape[1:], is_delta)


def matches_chunked(kernel: ScanKernel, spec: ScanSpec) -> bool:
    """Returns whether ``kernel`` agrees with `chunked_scan` in all results and gradients, with states and without."""
    generator = torch.Generator().manual_seed(0)
    tokens, (heads, value_size) = sum(_LENGTHS), spec.values

    def results(scan: ScanKernel, inputs: ScanInputs, states: Tensor | None) -> list[Tensor]:
        outputs = scan(inputs, _LENGTHS, states, spec.is_delta)
        leaves = [*inputs] if states is None else [*inputs, states]
        gradients = torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])
        return [*(x.detach() for x in outputs), *gradients]

    with isolated_autograd():
        vectors = [torch.randn(tokens, *shape, generator=generator) for shape in (spec.keys, spec.keys, spec.values)]
        decay, strength = torch.rand(2, tokens, heads, generator=generator)
        initial = torch.randn(len(_LENGTHS), heads, spec.keys[1], value_size, generator=generator)
        tensors = [*(x.to(spec.dtype) for x in vectors), -decay / 10, strength, initial]
        *leaves, initial = (x.to(spec.device, copy=True).requires_grad_() for x in tensors)
        inputs, plain = ScanInputs(*leaves), partial(chunked_scan, block=tokens)
        return all(agree(results(kernel, inputs, x), results(plain, inputs, x)) for x in (None, initial))
