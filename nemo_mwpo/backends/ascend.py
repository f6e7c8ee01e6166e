"""The backend for Huawei's Ascend NPUs."""

import functools
import itertools
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from nemo_mwpo.backends.base import Accelerator, is_standard_attention
from nemo_mwpo.backends.kernels.attention_check import TEST_SEGMENTS, AttentionSpec, matches_blocked
from nemo_mwpo.backends.kernels.gathered_attention import Kernel
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.backends.kernels.self_check import passes_check
from nemo_mwpo.errors import UserError
from nemo_mwpo.patches.torch_npu_redirect import NPURedirect

_SEGMENTS_PER_CALL = 1000
_MASK_SIZE = 2048  # The operator takes a compressed causal mask of this size, whatever the lengths.
_BOTTOM_RIGHT_CAUSAL = 3  # A value of the operator's sparse_mode.


class Ascend(Accelerator):
    """Runs on NPUs through torch-npu and its redirect of ``torch.cuda``."""

    name = "ascend"
    device_type = "npu"
    collectives = "hccl"
    device_files = "davinci[0-9]*"
    visibility = "ASCEND_RT_VISIBLE_DEVICES"
    allocator_variable = "PYTORCH_NPU_ALLOC_CONF"
    has_nf4 = False

    @staticmethod
    def present() -> bool:
        # Beside a CUDA build of torch, importing torch-npu aborts the process.
        can_load = find_spec("torch_npu") is not None and not torch.backends.cuda.is_built()
        return can_load and _torch_npu().npu.is_available()

    def __init__(self) -> None:
        self.api = _torch_npu().npu
        self._redirect = NPURedirect()

    def redirect(self, packages: Sequence[str]) -> None:
        self._redirect.extend_to(packages, lambda state: self.api.set_rng_state(state, self.device))

    def attention_kernel(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: Tensor | None
    ) -> Kernel | None:
        """Uses the fused operator for standard attention only, since its other features vary with CANN's release.

        Any other attention (a window, a soft cap, sinks) runs as blocked matmuls, as on a CPU.
        """
        is_standard = is_standard_attention(key, value, segments, sinks)
        if is_standard and _fusion_is_right(AttentionSpec.of(query, key, value, segments, sinks)):
            return fusion_attention
        return super().attention_kernel(query, key, value, segments, sinks)


@functools.cache
def _fusion_is_right(spec: AttentionSpec) -> bool:
    cases = [segments for segments in TEST_SEGMENTS if not segments.window_hides_keys]
    return passes_check("fused attention", lambda: all(matches_blocked(fusion_attention, spec, case) for case in cases))


def fusion_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: object = None) -> Tensor:
    """Implements `Kernel` with ``npu_fusion_attention``, which takes a limited number of segments in one call."""
    query_lengths, key_lengths = segments.query_lengths, segments.key_lengths
    chunks = [slice(start, start + _SEGMENTS_PER_CALL) for start in range(0, len(query_lengths), _SEGMENTS_PER_CALL)]
    queries = query.split([sum(query_lengths[chunk]) for chunk in chunks])
    keys, values = (tensor.split([sum(key_lengths[chunk]) for chunk in chunks]) for tensor in (key, value))
    outputs = []
    for chunk, *inputs in zip(chunks, queries, keys, values, strict=True):
        output = _torch_npu().npu_fusion_attention(
            *(tensor.contiguous() for tensor in inputs),
            query.size(1),
            "TND",  # [tokens, heads, head size]
            atten_mask=_causal_mask(query.device),  # Without it the operator is silently not causal.
            scale=segments.scale_for(query),
            keep_prob=1 - segments.dropout,
            actual_seq_qlen=list(itertools.accumulate(query_lengths[chunk])),
            actual_seq_kvlen=list(itertools.accumulate(key_lengths[chunk])),
            sparse_mode=_BOTTOM_RIGHT_CAUSAL,
        )[0]
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """Returns a square mask that is True where a key comes after the query."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool).triu(1).to(device)


def _torch_npu() -> ModuleType:
    try:
        return import_module("torch_npu")
    except Exception as error:  # torch-npu raises several kinds of exception when CANN is missing.
        raise UserError(
            f"torch-npu is installed, but does not load ({str(error).strip().splitlines()[0]}). It needs the CANN "
            "toolkit: install that and source its set_env.sh. Or choose another device, as in backend=cpu."
        ) from error
