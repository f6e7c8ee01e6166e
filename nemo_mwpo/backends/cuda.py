"""The backend for NVIDIA GPUs."""

import functools
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nemo_mwpo.backends.base import Accelerator
from nemo_mwpo.backends.cuda_flash import BLACKWELL, HOPPER, FlashVersions, flash_attention
from nemo_mwpo.backends.cuda_scan import fla_scan
from nemo_mwpo.backends.kernels.attention_check import TEST_SEGMENTS, AttentionSpec, matches_blocked
from nemo_mwpo.backends.kernels.fusion import compiles_on, start_compiling
from nemo_mwpo.backends.kernels.gathered_attention import Kernel
from nemo_mwpo.backends.kernels.grouped_matmul import GroupedKernel, matches_loop, suits_grouping, zeroing_empty_groups
from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs, ScanKernel
from nemo_mwpo.backends.kernels.recurrence.scan_check import ScanSpec, matches_chunked
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.backends.kernels.self_check import agree, passes_check

if TYPE_CHECKING:
    from nemo_mwpo.backends.cuda_flex import FlexAttention

_FUSES_NORMS = torch.__version__ >= "2.9"
_FUSES_SINKS = torch.__version__ >= "2.11"  # Older releases may lay out the softmax's log-sum-exp differently.
# Older releases, as in NeMo's containers, keep to the plain paths. Their addmm cannot accumulate bf16 into float32,
# their grouped matmul aborts the process at odd token counts, and their compiler was never tried.
_IS_RECENT = torch.__version__ >= "2.11"


class CUDA(Accelerator):
    """Uses torch's fast CUDA kernels where they pass a self-check. Megatron and NeMo need no redirect here."""

    name = device_type = "cuda"
    api = torch.cuda
    collectives = "nccl"
    device_files = "nvidia[0-9]*"
    visibility = "CUDA_VISIBLE_DEVICES"
    allocator_variable = "PYTORCH_CUDA_ALLOC_CONF"
    head_tile = 1 << 26
    attention_block = 512

    @staticmethod
    def present() -> bool:
        return torch.backends.cuda.is_built() and torch.cuda.is_available()

    def __init__(self) -> None:
        # NVIDIA's images turn TF32 on, but a user who chooses float32 does so to be exact.
        os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Transformer Engine asks cuBLAS for TF32, whatever torch says.
        torch.set_float32_matmul_precision("highest")
        # cuDNN's attention spends CPU time on each new shape, and hardly any two sequences are equally long.
        # With it, on an H100, TRL took 1.7 times as long, and a plain transformers loop 3 times.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if _IS_RECENT:
            start_compiling()

    def sharding_advice(self) -> str:
        if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1":
            return ""
        return (
            "CUDA_DEVICE_MAX_CONNECTIONS is 1, which keeps FSDP2 from hiding its all-gathers. "
            "Leave it unset and give parallel.shard_weights=true, or set it to 8."
        )

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if left.dtype != total.dtype and _IS_RECENT and _adds_in_place(total.device):
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            super().add_matmul(total, left, right)

    def grouped_kernel(self, weight: Tensor, experts: int) -> GroupedKernel | None:
        return _grouped_kernel(weight.device) if _IS_RECENT and suits_grouping(weight, experts) else None

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if _FUSES_NORMS and hidden.dtype == weight.dtype:
            return torch.nn.functional.rms_norm(hidden, weight.shape, weight, epsilon)
        return super().rms_norm(hidden, weight, epsilon)

    def attention_kernel(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: Tensor | None
    ) -> Kernel | None:
        """Prefers flash attention, and then ``flex_attention``."""
        spec = AttentionSpec.of(query, key, value, segments, sinks)
        suits_flash = not segments.cap and value.size(2) <= key.size(2) and (sinks is None or _FUSES_SINKS)
        has_flash = suits_flash and _has_flash(query.dtype, query.size(2), segments.dropout)
        if has_flash and _flash_versions(spec.device).choose(spec, has_dropout=bool(segments.dropout)):
            return flash_attention
        if not segments.dropout:
            flex = _flex(spec)
            if flex is not None and flex.compiled.is_on:
                return flex
        return super().attention_kernel(query, key, value, segments, sinks)

    def scan_kernel(self, inputs: ScanInputs, is_delta: bool) -> ScanKernel:
        """Prefers flash-linear-attention, except in float32, where Triton's matmuls would round to TF32."""
        if inputs.value.dtype == torch.bfloat16 and _fla_is_right(ScanSpec.of(inputs, is_delta)):
            return fla_scan
        return super().scan_kernel(inputs, is_delta)


@functools.cache
def _fla_is_right(spec: ScanSpec) -> bool:
    def check() -> bool:
        if not find_spec("fla"):
            raise ImportError('Run `pip install ".[recurrent]"` for its kernels.')
        return matches_chunked(fla_scan, spec)

    return passes_check("recurrent layers", check)


@functools.cache
def _adds_in_place(device: torch.device) -> bool:
    """Checks that ``addmm`` can accumulate a bf16 matmul into a float32 tensor in place."""

    def check() -> bool:
        left, right, start = torch.arange(3 * 64 * 64, device=device).cos().view(3, 64, 64).bfloat16()
        total = start.float()
        torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)
        return agree(total, (start + left.T.double() @ right.double()).float())

    return passes_check("summing gradients", check)


@functools.cache
def _grouped_kernel(device: torch.device) -> GroupedKernel | None:
    """Returns torch's grouped matmul if it passes its check. On GPUs other than these two kinds, torch only loops."""
    kernels: dict[int, GroupedKernel] = {
        HOPPER: torch._grouped_mm,
        BLACKWELL: zeroing_empty_groups(torch._grouped_mm),  # pytorch#172439
    }
    kernel = kernels.get(torch.cuda.get_device_capability(device)[0])
    return kernel if kernel and passes_check("experts", lambda: matches_loop(kernel, device)) else None


@functools.cache
def _has_flash(dtype: torch.dtype, head_size: int, dropout: float) -> bool:
    """Asks torch whether its flash attention can train with this GPU, dtype, head size and dropout."""
    heads = torch.empty(1, 1, 2, head_size, dtype=dtype, device="cuda", requires_grad=True)
    with torch.enable_grad():
        # The arguments are query, key, value, attn_mask, dropout, is_causal and enable_gqa.
        call = torch.backends.cuda.SDPAParams(heads, heads, heads, None, dropout, True, False)
        return head_size % 8 == 0 and torch.backends.cuda.can_use_flash_attention(call)


@functools.cache
def _flash_versions(device: torch.device) -> FlashVersions:
    return FlashVersions(torch.cuda.get_device_capability(device)[0], flash_attention)


@functools.cache
def _flex(spec: AttentionSpec) -> "FlexAttention | None":
    """Returns ``flex_attention`` compiled for ``spec``, or None if it cannot be used or fails its check."""
    smallest_head = min(size for _, size in spec.heads)
    if smallest_head < 16 or not compiles_on(spec.device):  # Triton has no smaller matmuls.
        return None
    from nemo_mwpo.backends.cuda_flex import FlexAttention  # The import takes seconds, and needs a recent torch.

    flex = FlexAttention(spec)

    def check() -> bool:
        # A compilation that fails turns the kernel off and says why, so the remaining cases are skipped.
        return all(matches_blocked(flex, spec, segments) for segments in TEST_SEGMENTS if flex.compiled.is_on)

    return flex if passes_check(flex.compiled.what, check) else None
