"""The CUDA backend on meta tensors, with every kernel that an H100 has."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nemo_mwpo import backends
from nemo_mwpo.backends import cuda
from nemo_mwpo.backends.kernels import fusion
from nemo_mwpo.backends.rates import DEVICE_MODELS, DeviceRates
from nemo_mwpo.backends.stopwatch import Event, HostEvent
from nemo_mwpo.patches import cuda_calls
from nemo_mwpo.patches.overlay import modules_of
from scripts.simulation.recorder import Recorder
from scripts.simulation.values import DEVICE


class SimulatedCUDA(cuda.CUDA):
    """Replaces only the calls that need a driver."""

    device = DEVICE

    def __init__(self, recorder: Recorder, devices: int, memory: int) -> None:
        self.recorder = recorder
        self.devices = devices
        self.bytes = memory

    def device_count(self) -> int:
        return self.devices

    def memory(self, ranks: int) -> int:
        return self.bytes

    def rates(self, dtype: torch.dtype, sharing: int = 1) -> DeviceRates:
        return DEVICE_MODELS["h100"].rates.for_dtype(dtype)

    def record_event(self) -> Event:
        return HostEvent()

    def peak_memory(self) -> int:
        return self.recorder.phase.peak_memory

    def reset_peak_memory(self) -> None:
        pass

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        # On meta tensors torch's own would be taken apart. Ours saves the same tensors, and is fused too.
        return backends.Backend.rms_norm(self, hidden, weight, epsilon)

    def redirect(self, packages: Sequence[str]) -> None:
        cuda_calls._CPU = DEVICE
        cuda_calls.redirect_to_cpu(packages, None)
        for module in modules_of(packages):
            if getattr(vars(module).get("torch"), "__name__", None) == "torch":
                module.torch.cuda.synchronize = self.recorder.wait


def install(recorder: Recorder, devices: int, memory: int) -> None:
    """Makes the simulated device this process's backend."""
    backends._current = SimulatedCUDA(recorder, devices, memory)
    # A kernel's self-check would compare values.
    cuda._adds_in_place = lambda *unused: True
    cuda._grouped_kernel = lambda device: torch._grouped_mm
    cuda._flash_versions = lambda device: SimpleNamespace(choose=lambda spec, has_dropout: True)
    cuda._has_flash = lambda dtype, *unused: dtype == torch.bfloat16
    cuda._flex = lambda spec: None
    fusion.compiles_on = lambda device: device == DEVICE
    fusion.Compiled = functools.partial(_Fused, recorder)
    fusion.mark_dynamic = lambda tensor, axes: tensor
    torch.autocast = lambda *arguments, **options: nullcontext()  # It knows no meta device.
    torch.tensor, torch.as_tensor = _through_the_host(torch.tensor), _through_the_host(torch.as_tensor)


class _Fused:
    """Stands in for a compiled function."""

    is_on = True

    def __init__(self, recorder: Recorder, what: str, function: Callable[..., object], options: object) -> None:
        self.recorder = recorder
        self.function = function

    def attempt(self, arguments: Sequence[object], is_right: object) -> object:
        with self.recorder.fused():
            result = self.function(*arguments)
        self.recorder.count_kernel()
        return result


def _through_the_host(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a GPU, ``torch.tensor`` makes a blocking copy. For the meta device, it would drop the values unseen."""

    @functools.wraps(make)
    def made(values: object, *arguments: Any, device: Any = None, **options: Any) -> Tensor:
        if isinstance(values, Tensor) or str(device) != str(DEVICE):
            return make(values, *arguments, device=device, **options)
        return make(values, *arguments, device="cpu", **options).to(device)

    return made
