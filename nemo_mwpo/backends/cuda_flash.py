"""Variable-length flash attention through torch's private operators, for cases that its public functions leave out."""

import functools
import itertools
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels.attention_check import TEST_SEGMENTS, AttentionSpec, matches_blocked
from nemo_mwpo.backends.kernels.gathered_attention import Kernel
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.backends.kernels.self_check import passes_check
from nemo_mwpo.backends.kernels.upload import upload

HOPPER, BLACKWELL = 9, 10  # major compute capabilities
_BUILT_IN = "FA2"
# The later versions that torch can put behind its operator, the fastest first, and the module that each one needs
_LATER_VERSIONS = {HOPPER: ("FA3", "FA4"), BLACKWELL: ("FA4",)}
_MODULES = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}
_aten = torch.ops.aten


class FlashVersions:
    """Chooses the newest installed version of FlashAttention that passes its checks.

    One version serves the whole process, so one that fails for any kind of attention is left for good.
    """

    def __init__(self, capability: int, kernel: Kernel) -> None:
        later = _LATER_VERSIONS.get(capability, ()) if torch.__version__ >= "2.13" else ()
        self._versions = [*(version for version in later if _is_installed(_MODULES[version])), _BUILT_IN]
        self._kernel = kernel
        self._active = _BUILT_IN
        self._is_right: dict[tuple[str, AttentionSpec], bool] = {}

    def choose(self, spec: AttentionSpec, has_dropout: bool) -> bool:
        """Activates a version that computes ``spec`` rightly, and returns whether there is one."""
        if has_dropout:  # The later versions have none.
            self._versions = [_BUILT_IN]
        while not self._passes(self._versions[0], spec):
            if len(self._versions) == 1:
                return False
            del self._versions[0]
        self._activate(self._versions[0])
        return True

    def _passes(self, version: str, spec: AttentionSpec) -> bool:
        def check() -> bool:
            self._activate(version)
            return all(matches_blocked(self._kernel, spec, segments) for segments in TEST_SEGMENTS)

        if (version, spec) not in self._is_right:
            what = "flash attention" if version == _BUILT_IN else f"flash attention ({version})"
            self._is_right[version, spec] = passes_check(what, check)
        return self._is_right[version, spec]

    def _activate(self, version: str) -> None:
        if version == self._active:
            return
        if self._active != _BUILT_IN:
            torch.nn.attention.restore_flash_attention_impl()
            self._active = _BUILT_IN
        if version != _BUILT_IN:
            torch.nn.attention.activate_flash_attention_impl(version)
            self._active = version


def _is_installed(module: str) -> bool:
    """Looks for a module without importing its package, which may have been built for another torch."""
    package, _, submodule = module.partition(".")
    found = find_spec(package)
    return bool(found and (not submodule or PathFinder.find_spec(submodule, found.submodule_search_locations or [])))


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: Tensor | None = None
) -> Tensor:
    """Implements `Kernel` with the operator behind ``varlen_attn``, which itself has GQA only from torch 2.12.

    torch does not document that the causal mask is aligned at the bottom right, so the backend checks it before use.
    """
    head_size, value_size = key.size(2), value.size(2)
    if value_size < head_size:  # The operator has one head size for all three tensors.
        value = torch.nn.functional.pad(value, (0, head_size - value_size))
    inputs = [tensor.contiguous() for tensor in (query, key, value)]
    options = _options(segments, query.device)
    if sinks is None:
        output = _aten._flash_attention_forward(*inputs, return_debug_mask=False, **options)[0]
    else:
        output = _FlashWithSinks.apply(*inputs, sinks, options)
    return output if value_size == head_size else output[..., :value_size]


def _options(segments: Segments, device: torch.device) -> dict[str, object]:
    """Returns the keyword arguments that the forward and the backward operator share."""
    return {
        "cum_seq_q": _cumulative_lengths(tuple(segments.query_lengths), device),
        "cum_seq_k": _cumulative_lengths(tuple(segments.key_lengths), device),
        "max_q": max(segments.query_lengths),
        "max_k": max(segments.key_lengths),
        "dropout_p": segments.dropout,
        "is_causal": True,
        "scale": segments.scale,
        "window_size_left": segments.window - 1 if segments.window and segments.window_hides_keys else -1,
        "window_size_right": 0,
    }


@functools.lru_cache(maxsize=8)  # Every layer asks for the same lengths.
def _cumulative_lengths(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)


class _FlashWithSinks(torch.autograd.Function):
    """Flash attention with ``[heads]`` attention sinks.

    A sink only adds to the softmax's log-sum-exp, which the forward operator returns and the backward one takes.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, options: dict[str, Any]) -> Tensor:
        output, lse_of_keys, rng_state, unused, _ = _aten._flash_attention_forward(
            query, key, value, return_debug_mask=False, **options
        )
        lse = torch.logaddexp(lse_of_keys, sinks.float()[:, None])  # [heads, queries]
        output.mul_((lse_of_keys - lse).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        ctx.options = options | {"rng_state": rng_state, "unused": unused}
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        grad_query, grad_key, grad_value = _aten._flash_attention_backward(
            grad_output.contiguous(), query, key, value, output, lse, **ctx.options
        )
        sink_probs = (sinks.float()[:, None] - lse).exp()  # [heads, queries]
        grad_sinks = -(sink_probs * (grad_output.float() * output).sum(2).T).sum(1)
        return grad_query, grad_key, grad_value, grad_sinks.to(sinks.dtype), None
