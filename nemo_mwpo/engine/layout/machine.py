"""Describes the hardware for the planner: the one that a job runs on, or the one that `plan` is asked about."""

from dataclasses import replace

from nemo_mwpo.backends import Backend, current_backend, planned_backend
from nemo_mwpo.backends.rates import DEVICE_MODELS, DeviceRates, typical_rates
from nemo_mwpo.cluster.launch import started_ranks
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import DTYPES, Settings
from nemo_mwpo.engine.layout.estimates.setup import Machine
from nemo_mwpo.errors import UserError

_MAX_RANKS = 16384


def running_machine(settings: Settings, world: World) -> Machine:
    """Returns this job's machine, with the memory and the rates of the rank that has least. Every rank calls it."""
    backend = current_backend()
    _check_device(settings, backend.name)
    devices, nodes = started_ranks() or (1, 1)
    own = settings.device_bytes or backend.memory(devices), _rates(settings, backend, backend.name)
    memories, rates = zip(*world.gather(own), strict=True)
    return Machine(devices, nodes, min(memories), backend.profile(), min(rates, key=lambda x: x.flops))


def planned_machine(settings: Settings, nodes: int) -> Machine:
    """Returns the machine that the settings describe. What they leave open is taken from this one."""
    name, memory = settings.backend, settings.device_bytes
    if settings.device:
        model = DEVICE_MODELS[settings.device]
        name, memory = model.backend if name == "auto" else name, memory or model.memory
        _check_device(settings, name)
    profile, backend = planned_backend(name, memory is not None)
    devices = settings.devices or (backend and backend.device_count()) or 1
    if devices * nodes > _MAX_RANKS:
        raise UserError(f"devices × nodes is {devices * nodes:,}, and may be at most {_MAX_RANKS:,}.")
    memory = memory or (backend.memory(devices) if backend else None)
    if not memory:
        raise UserError(
            f"This machine has no device for backend={name}. Give device_memory, as in 80GB, or one of "
            f"device={', '.join(DEVICE_MODELS)}."
        )
    return Machine(devices, nodes, memory, profile, _rates(settings, backend, name, sharing=devices))


def _check_device(settings: Settings, backend: str) -> None:
    if settings.device and (needed := DEVICE_MODELS[settings.device].backend) != backend:
        raise UserError(f"device={settings.device} needs backend={needed}, not {backend}. Set device=null.")


def _rates(settings: Settings, backend: Backend | None, name: str, sharing: int = 1) -> DeviceRates:
    """Returns a rank's rates. On a CPU, ``sharing`` ranks would divide this process's threads."""
    dtype = DTYPES[settings.train.precision]
    if settings.device:
        rates = DEVICE_MODELS[settings.device].rates.for_dtype(dtype)
    else:
        rates = backend.rates(dtype, sharing) if backend else typical_rates(name).for_dtype(dtype)
    given = {key: value * 1e9 for key, value in vars(settings.device_rates).items() if value and key != "tflops"}
    if tflops := settings.device_rates.tflops:
        rates = replace(rates, flops=tflops * 1e12, is_known=True)
    return replace(rates, **given)
