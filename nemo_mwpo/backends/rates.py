"""The speeds of devices and of the links between them, from which the planner estimates time and a run its MFU."""

import functools
import re
import timeit
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

_TERA, _GIGA = 1e12, 1e9
_FLOAT32_SHARE = 1 / 15  # of the bf16 rate, without TF32. That is an H100's, and about an A100's.


@dataclass(frozen=True)
class DeviceRates:
    """One device's peak rates, and how much of them a job gets. Bandwidths are in bytes a second, one way."""

    flops: float  # a second, in dense matmuls
    memory_bandwidth: float
    link_bandwidth: float  # to the other devices of its node
    network_bandwidth: float  # to other nodes
    is_known: bool = True  # If not, `flops` is a guess that serves only to rank layouts.
    # The share of the peak that each kind of work reaches. Of these, only an H100's 0.75 for matmuls was measured.
    matmul_efficiency: float = 0.75
    attention_efficiency: float = 0.35
    bandwidth_efficiency: float = 0.75
    # The times that a layer's saved activations are read or written in a forward and a backward pass
    activation_passes: float = 5
    logit_bytes: float = 8  # read or written for each logit, outside the matmuls
    latency: float = 15e-6  # the seconds of an empty collective between two ranks
    layer_seconds: float = 1.5e-3  # that Python takes to launch a dense layer's forward and backward pass

    def for_dtype(self, dtype: torch.dtype) -> "DeviceRates":
        """Returns an accelerator's rates in ``dtype``, given those in bf16."""
        return self if dtype.itemsize < 4 else replace(self, flops=self.flops * _FLOAT32_SHARE)

    def with_speed_of(self, flops: float) -> "DeviceRates":
        """Returns the rates of a device that is faster or slower in all things alike, and so ranks layouts alike."""
        factor = flops / self.flops
        return replace(
            self,
            flops=flops,
            memory_bandwidth=factor * self.memory_bandwidth,
            link_bandwidth=factor * self.link_bandwidth,
            network_bandwidth=factor * self.network_bandwidth,
            latency=self.latency / factor,
            layer_seconds=self.layer_seconds / factor,
        )


class DeviceModel(NamedTuple):
    backend: str
    memory: int  # the bytes that torch can use
    rates: DeviceRates


def _model(backend: str, gib: int, tflops: float, memory: float, link: float, network: float) -> DeviceModel:
    return DeviceModel(backend, gib << 30, DeviceRates(tflops * _TERA, memory * _GIGA, link * _GIGA, network * _GIGA))


# The makers' figures for servers of eight devices, each with a network card of 400 or 200 Gb/s. Huawei publishes few,
# and the 910B's are those commonly quoted for the 910B3.
DEVICE_MODELS = {
    "a100": _model("cuda", 79, tflops=312, memory=2039, link=300, network=25),
    "h100": _model("cuda", 79, tflops=989, memory=3350, link=450, network=50),
    "h200": _model("cuda", 139, tflops=989, memory=4800, link=450, network=50),
    "b200": _model("cuda", 178, tflops=2250, memory=7700, link=900, network=50),
    "910b": _model("ascend", 60, tflops=313, memory=1600, link=196, network=25),
}
_PCIE_BANDWIDTH = 32 * _GIGA  # 16 lanes of PCIe 4.0


def accelerator_rates(backend: str, name: str) -> DeviceRates:
    """Returns the bf16 rates of the device that a driver calls ``name``, such as "NVIDIA H100 80GB HBM3"."""
    name = name.lower().removeprefix("ascend")
    for key, model in DEVICE_MODELS.items():
        # A 910B's name goes on with its grade, as in 910B3, but an A1000 is no A100.
        if re.search(rf"\b{key}" + (r"(?!\d)" if model.backend == "cuda" else ""), name):
            if "pcie" in name or "nvl" in name:  # These are slower, and NVLink joins at most two of them.
                return replace(model.rates, is_known=False, link_bandwidth=_PCIE_BANDWIDTH)
            return model.rates
    if "rtx" in name:
        return replace(typical_rates(backend), link_bandwidth=_PCIE_BANDWIDTH)
    return typical_rates(backend)


def typical_rates(backend: str) -> DeviceRates:
    """Returns a guess of the bf16 rates of an unknown accelerator."""
    return replace(DEVICE_MODELS["910b" if backend == "ascend" else "h100"].rates, is_known=False)


def cpu_rates(dtype: torch.dtype, share: float) -> DeviceRates:
    """Returns the rates of a rank that has ``share`` of this process's threads, and multiplies in ``dtype``.

    Only the matmul rate is measured. The others keep the proportions that benchmarks/step_time.py finds on an EPYC.
    """
    threads = share * torch.get_num_threads()
    thread_efficiency = max(1, threads) ** -0.5  # Threads share a matmul well, but not the smaller operations.
    one_core = DeviceRates(
        flops=(415 if dtype.itemsize < 4 else 110) * _GIGA,
        memory_bandwidth=20 * _GIGA,
        link_bandwidth=1 * _GIGA,
        network_bandwidth=1 * _GIGA,
        matmul_efficiency=0.85,
        attention_efficiency=0.2 * thread_efficiency,
        bandwidth_efficiency=thread_efficiency,
        activation_passes=12,
        logit_bytes=100,
        latency=200e-6,
        layer_seconds=2e-3,
    )
    return one_core.with_speed_of(threads * _flops_of_one_thread(dtype))


@functools.cache
def _flops_of_one_thread(dtype: torch.dtype) -> float:
    """Measures a matmul. With several threads, so short a trial would time how fast the idle cores wake up."""
    rows, size = 256, 1024
    left, right = torch.ones(rows, size, dtype=dtype), torch.ones(size, size, dtype=dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = min(timeit.repeat(lambda: left @ right.T, repeat=8, number=1))
    torch.set_num_threads(threads)
    return 2 * rows * size * size / seconds
