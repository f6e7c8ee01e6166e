"""The interface of a device backend, with defaults that work on any device."""

import gc
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels.blocked_attention import BlockedAttention
from nemo_mwpo.backends.kernels.elementwise import RMSNorm
from nemo_mwpo.backends.kernels.gathered_attention import Kernel, attend_by_segment, attend_to_copies
from nemo_mwpo.backends.kernels.grouped_matmul import GroupedKernel
from nemo_mwpo.backends.kernels.recurrence.chunked_scan import chunked_scan
from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs, ScanKernel
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.backends.kernels.upload import upload
from nemo_mwpo.backends.rates import DeviceRates, accelerator_rates
from nemo_mwpo.backends.stopwatch import Event, HostEvent
from nemo_mwpo.errors import UserError

DEVICE_FILES = Path("/dev")


def is_standard_attention(key: Tensor, value: Tensor, segments: Segments, sinks: Tensor | None) -> bool:
    """Returns whether every fused kernel can compute this: no sinks, soft cap or sliding window, and one head size."""
    return sinks is None and not segments.cap and not segments.window_hides_keys and key.size(2) == value.size(2)


class MicroBatchSizes(NamedTuple):
    """The micro-batch sizes that suit a kind of device, in tokens."""

    usual: int
    largest: int  # The most that the planner takes, where a larger micro-batch is faster.


@dataclass(frozen=True)
class DeviceProfile:
    """What the planner, which estimates memory and chooses the parallel sizes, needs to know of a kind of device."""

    process: int  # The bytes that a rank holds without a model.
    allocator_overhead: float  # The memory that activations take from the allocator, divided by their size.
    micro_batches: MicroBatchSizes
    head_tile: int  # See `Backend`.
    kept_logits: int  # See `Backend`.
    scan_block: int  # See `Backend`.
    is_host: bool = False  # Whether the device's memory is host memory, which loading and exporting use too.
    has_bf16_matmul: bool = True

    def upcasts(self, width: int) -> bool:
        """Returns whether a matmul first copies operands of ``width`` bytes per element to float32."""
        return width < 4 and not self.has_bf16_matmul


class Backend(ABC):
    """Everything that differs between kinds of device: memory, collectives, kernels and tuning constants."""

    name: ClassVar[str]
    lightning_accelerator: ClassVar[str]
    collectives: ClassVar[str]  # The backend of torch.distributed.
    # Defaults for the environment of the ranks that we start, which a process reads only as it begins.
    rank_environment: ClassVar[dict[str, str]] = {}
    micro_batches: ClassVar[MicroBatchSizes] = MicroBatchSizes(usual=4096, largest=16384)
    # What a rank holds without a model. On an accelerator it is an unmeasured allowance for the driver and NCCL.
    process_bytes: ClassVar[int] = 2 << 30
    # The number of logits that the output head works on at a time.
    head_tile: ClassVar[int] = 1 << 24
    # The bytes of logits that the output head keeps for the backward pass, which saves a matmul.
    kept_logits: ClassVar[int] = 2 << 30
    # The number of queries that attention takes at a time when it has no fused kernel.
    attention_block: ClassVar[int] = 256
    # The number of tokens that a recurrent layer's convolution takes at a time, and its scan without a fused kernel.
    scan_block: ClassVar[int] = 8192
    # The tokens of a micro-batch, and of an expert, are padded to a multiple of this. It is for devices that compile
    # each new shape of a matmul.
    row_multiple: ClassVar[int] = 1
    # Whether Megatron's layers can run under autocast.
    has_autocast: ClassVar[bool] = True
    # Whether bitsandbytes has a kernel that dequantises NF4.
    has_nf4: ClassVar[bool] = True

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """This rank's device."""

    def device_count(self) -> int | None:  # noqa: B027
        """Returns the most ranks that this node can hold, or None if there is no limit."""

    @classmethod
    def profile(cls) -> DeviceProfile:
        """Describes this kind of device for the memory estimate. It works on a machine without such a device."""
        return DeviceProfile(
            process=cls.process_bytes,
            allocator_overhead=1.15,  # an allowance for fragmentation, which no accelerator has confirmed
            micro_batches=cls.micro_batches,
            head_tile=cls.head_tile,
            kept_logits=cls.kept_logits,
            scan_block=cls.scan_block,
        )

    @abstractmethod
    def memory(self, ranks: int) -> int:
        """Returns the bytes that each rank may hold, if the node runs ``ranks`` of them."""

    @abstractmethod
    def rates(self, dtype: torch.dtype, sharing: int = 1) -> DeviceRates:
        """Returns this rank's speeds in ``dtype``. On a CPU, ``sharing`` ranks would divide this process's threads."""

    def release_memory(self) -> None:
        """Releases the memory of a deleted model, so that the next one need not fit into the gaps that it left."""
        gc.collect()  # Megatron's modules have reference cycles.
        self.trim_heap()

    def trim_heap(self) -> None:  # noqa: B027
        """Returns the gaps between tensors in host memory to the system, if this backend computes there."""

    @abstractmethod
    def peak_memory(self) -> int:
        """Returns the most bytes that this rank has held."""

    def reset_peak_memory(self) -> None:  # noqa: B027
        """Starts the measurement of `peak_memory` again, if the device can."""

    def record_event(self) -> Event:
        """Marks the end of the work that has been launched so far."""
        return HostEvent()

    @abstractmethod
    def attach(self, local_rank: int) -> None:
        """Selects and sets up this rank's device."""

    def single_device_environment(self) -> dict[str, str]:
        """Returns the environment variables with which a child process sees only this rank's device."""
        return {}

    def sharding_advice(self) -> str:
        """Returns what to tell a user whose job shards its weights, if this process's environment slows that."""
        return ""

    def put(self, values: object) -> Tensor:
        """Returns an array or a list as a tensor on the device."""
        return torch.as_tensor(values, device=self.device)

    def redirect(self, packages: Sequence[str]) -> None:  # noqa: B027
        """Makes the imported modules of ``packages``, which are written for CUDA, run on this device."""

    def matmul_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which this device should multiply matrices of ``dtype``."""
        return dtype

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Adds ``left @ right``, ``[m, k]`` by ``[k, n]``, to the float32 ``[m, n]`` ``total`` in place."""
        dtype = self.matmul_dtype(left.dtype)
        if dtype == total.dtype:
            total.addmm_(left.to(dtype), right.to(dtype))
        else:
            total.add_(left @ right)

    def grouped_kernel(self, weight: Tensor, experts: int) -> GroupedKernel | None:
        """Returns a grouped matmul for ``experts`` weights like ``weight``, if one works and beats a loop."""
        return None

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Applies RMSNorm with a ``[size]`` weight to ``[..., size]`` hidden states."""
        return RMSNorm.apply(hidden, weight, epsilon)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: Tensor | None = None
    ) -> Tensor:
        """Computes causal attention on a packed micro-batch, with a fused kernel if the device has one that fits.

        ``query`` is ``[queries, heads, head size]``, ``key`` ``[keys, key/value heads, head size]`` and ``value``
        ``[keys, key/value heads, value size]``. The result is ``[queries, heads, value size]``. ``sinks``,
        ``[heads]``, gives each head one more logit, which joins the softmax but has no value.
        """
        kernel = self.attention_kernel(query, key, value, segments, sinks)
        if kernel is not None:
            return attend_to_copies(kernel, query, key, value, segments, sinks)
        if segments.dropout:
            raise UserError(
                "This model's attention has a sliding window, a soft cap, sinks or values of another size, and cannot "
                "have dropout as well. Set its attention dropout to 0."
            )
        q, k, v = (tensor.to(self.matmul_dtype(query.dtype)) for tensor in (query, key, value))
        with torch.autocast(query.device.type, enabled=False):  # Autocast would round the scores.
            return BlockedAttention.apply(q, k, v, segments, sinks, self.attention_block).to(query.dtype)

    def attention_kernel(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: Tensor | None
    ) -> Kernel | None:
        """Returns a fused kernel for this call, or None if `BlockedAttention` is to be used."""
        if segments.dropout and is_standard_attention(key, value, segments, sinks):
            return attend_by_segment
        return None

    def scan_kernel(self, inputs: ScanInputs, is_delta: bool) -> ScanKernel:
        """Returns the kernel for a recurrent layer's scan of ``inputs``."""
        return partial(chunked_scan, block=self.scan_block)


class Accelerator(Backend):
    """A backend whose devices have their own memory and an API like ``torch.cuda``."""

    api: ModuleType  # torch.cuda, or a module like it.
    device_type: ClassVar[str]
    lightning_accelerator = "gpu"  # Lightning 2.4 knows no NPU, and reaches one through the redirect of torch.cuda.
    device_files: ClassVar[str]  # A glob pattern for the devices' files under /dev.
    visibility: ClassVar[str]  # The environment variable that limits which devices a process sees.
    allocator_variable: ClassVar[str]  # The environment variable with the settings of this device's allocator.

    @classmethod
    def device_environment(cls, splits_layers: bool) -> dict[str, str]:
        """Returns defaults for the environment, which must be in place before torch first looks for a device.

        ``splits_layers`` says whether the job may use Megatron's tensor or context parallelism.
        """
        variables = {}
        # The device's own variable would hide the general one on CUDA, and is refused beside it on Ascend.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            # Every pack has a new length, so fixed segments would fragment.
            variables[cls.allocator_variable] = "expandable_segments:True"
        if splits_layers:
            # With one queue, a collective starts before the matmul that is to hide it. FSDP2 needs several queues.
            # An NPU ignores this, but Megatron warns without it on any device.
            variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        return variables

    @staticmethod
    @abstractmethod
    def present() -> bool:
        """Returns whether torch can use such a device on this machine."""

    @classmethod
    def has_hardware(cls) -> bool:
        """Returns whether the machine has such a device that the user has not hidden, even if torch cannot use it."""
        return os.environ.get(cls.visibility) not in ("", "-1") and any(DEVICE_FILES.glob(cls.device_files))

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type, self.api.current_device())

    def device_count(self) -> int:
        return self.api.device_count()

    def memory(self, ranks: int) -> int:
        return self.api.get_device_properties(self.device.index).total_memory

    def rates(self, dtype: torch.dtype, sharing: int = 1) -> DeviceRates:
        return accelerator_rates(self.name, self.api.get_device_name(self.device.index)).for_dtype(dtype)

    def release_memory(self) -> None:
        super().release_memory()
        self.api.empty_cache()

    def peak_memory(self) -> int:
        return self.api.max_memory_allocated()

    def reset_peak_memory(self) -> None:
        self.api.reset_peak_memory_stats()

    def record_event(self) -> Event:
        event = self.api.Event(enable_timing=True)
        event.record()
        return event

    def attach(self, local_rank: int) -> None:
        self.api.set_device(local_rank % self.device_count())

    def put(self, values: object) -> Tensor:
        return upload(values, self.device)

    def single_device_environment(self) -> dict[str, str]:
        visible, index = os.environ.get(self.visibility), self.device.index
        return {self.visibility: visible.split(",")[index] if visible else str(index)}
