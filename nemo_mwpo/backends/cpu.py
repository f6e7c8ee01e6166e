"""The backend for CPUs."""

import ctypes
import functools
import platform
import resource
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from nemo_mwpo.backends.base import Backend, DeviceProfile, MicroBatchSizes
from nemo_mwpo.backends.host_memory import host_memory
from nemo_mwpo.backends.rates import DeviceRates, cpu_rates
from nemo_mwpo.patches.cuda_calls import redirect_to_cpu

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Options of glibc's mallopt.


class CPU(Backend):
    """Runs each rank as a process on the CPU. The ranks share the host memory and communicate over gloo."""

    name = "cpu"
    lightning_accelerator = "cpu"
    collectives = "gloo"
    # The small blocks that glibc caches keep freed tensors from merging, so that FSDP2's buffers grow the heap.
    rank_environment: ClassVar[dict[str, str]] = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
    micro_batches = MicroBatchSizes(usual=1024, largest=8192)
    process_bytes = 540 << 20
    head_tile = 1 << 20
    kept_logits = 128 << 20
    attention_block = 128
    scan_block = 128
    row_multiple = 32
    has_autocast = False
    device = torch.device("cpu")

    @classmethod
    def profile(cls) -> DeviceProfile:
        return replace(super().profile(), is_host=True, has_bf16_matmul=_has_bf16_matmul())

    def memory(self, ranks: int) -> int:
        return host_memory() // ranks

    def rates(self, dtype: torch.dtype, sharing: int = 1) -> DeviceRates:
        return cpu_rates(self.matmul_dtype(dtype), share=1 / sharing)

    def trim_heap(self) -> None:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def peak_memory(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def attach(self, local_rank: int) -> None:
        if platform.libc_ver()[0] == "glibc":
            # By default glibc returns each large tensor's pages to the system, and faults them in again for the next.
            set_option = ctypes.CDLL(None).mallopt
            for size in (32 << 20, 256 << 20):  # Older releases refuse more than the first.
                set_option(_M_MMAP_THRESHOLD, size)
            set_option(_M_TRIM_THRESHOLD, -1)

    def matmul_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if _has_bf16_matmul() else torch.promote_types(dtype, torch.float32)

    def redirect(self, packages: Sequence[str]) -> None:
        redirect_to_cpu(packages, None if _has_bf16_matmul() else _matmul_in_float32)


@functools.cache
def _has_bf16_matmul() -> bool:
    """Returns whether the CPU has bf16 instructions, without which a bf16 matmul is ten times slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _matmul_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies in float32 and rounds once, which gives the result of a hardware bf16 matmul."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    return torch.matmul(left.to(dtype), right.to(dtype)).to(left.dtype)
