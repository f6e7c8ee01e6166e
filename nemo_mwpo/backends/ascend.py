"""The backend for Huawei's Ascend NPUs."""

import functools
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from nemo_mwpo.backends.ascend_kernels import ELEMENTWISE, fusion_attention, grouped_matmul, torch_npu
from nemo_mwpo.backends.base import Accelerator, is_standard_attention
from nemo_mwpo.backends.kernels.attention_check import TEST_SEGMENTS, AttentionSpec, matches_blocked
from nemo_mwpo.backends.kernels.fusion import use_device_kernels
from nemo_mwpo.backends.kernels.gathered_attention import Kernel
from nemo_mwpo.backends.kernels.grouped_matmul import GroupedKernel, matches_loop, suits_grouping, zeroing_empty_groups
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.backends.kernels.self_check import passes_check
from nemo_mwpo.patches.torch_npu_redirect import NPURedirect

_grouped_matmul = zeroing_empty_groups(grouped_matmul)  # What the operator writes for one is not documented.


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
        return can_load and torch_npu().npu.is_available()

    def __init__(self) -> None:
        self.api = torch_npu().npu
        self._redirect = NPURedirect()
        use_device_kernels(ELEMENTWISE)

    def redirect(self, packages: Sequence[str]) -> None:
        self._redirect.extend_to(packages, lambda state: self.api.set_rng_state(state, self.device))

    def grouped_kernel(self, weight: Tensor, experts: int) -> GroupedKernel | None:
        is_supported = experts > 1 and suits_grouping(weight, experts)  # The operator refuses a single group.
        return _grouped_matmul if is_supported and _grouped_matmul_is_right(weight.device) else None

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


@functools.cache
def _grouped_matmul_is_right(device: torch.device) -> bool:
    return passes_check("experts", lambda: matches_loop(_grouped_matmul, device))
