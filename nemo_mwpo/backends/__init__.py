"""The device backends (CUDA, Ascend and CPU) and the choice of one. No other part of the package names a device."""

import torch

from nemo_mwpo.backends.ascend import Ascend
from nemo_mwpo.backends.base import Accelerator, Backend, DeviceProfile
from nemo_mwpo.backends.cpu import CPU
from nemo_mwpo.backends.cuda import CUDA
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.errors import UserError, suggest

__all__ = [
    "Backend",
    "DeviceProfile",
    "Segments",
    "current_backend",
    "device_environment",
    "planned_backend",
    "use_backend",
]

_ACCELERATORS: dict[str, type[Accelerator]] = {kind.name: kind for kind in (Ascend, CUDA)}
_current: Backend | None = None


def use_backend(name: str = "auto") -> Backend:
    """Chooses and returns this process's backend. A backend patches other libraries, so the choice is final."""
    global _current
    if _current is None:
        _current = _create_backend(name)
    elif name not in ("auto", _current.name):
        raise UserError(f"backend={name} came too late: this process already runs on {_current.name}.")
    return _current


def current_backend() -> Backend:
    """Returns this process's backend, and chooses one automatically if there is none yet."""
    return use_backend()


def device_environment(name: str, splits_layers: bool) -> dict[str, str]:
    """Returns `Accelerator.device_environment` for the backend ``name``, without starting any device's driver."""
    for kind in _ACCELERATORS.values():
        if name == kind.name or (name == "auto" and kind.has_hardware()):
            return kind.device_environment(splits_layers)
    return {}


def planned_backend(name: str, knows_memory: bool) -> tuple[DeviceProfile, Backend | None]:
    """Returns the profile of the device that `plan` is asked about, and its backend if this machine has one.

    A user who gives the device's memory (``knows_memory``) but no backend is taken to mean an accelerator.
    """
    means_any_accelerator = name == "auto" and knows_memory
    kinds = [kind for kind in _ACCELERATORS.values() if means_any_accelerator or kind.name == name]
    if kinds and not any(kind.present() for kind in kinds):
        return kinds[0].profile(), None
    backend = use_backend(name)
    return backend.profile(), backend


def _create_backend(name: str) -> Backend:
    if name == "auto":
        # An accelerator that torch cannot use must stop the job, which would otherwise run very slowly on the CPU.
        kinds = _ACCELERATORS.values()
        found = [kind for kind in kinds if kind.present()] or [kind for kind in kinds if kind.has_hardware()]
        name = found[0].name if found else CPU.name
    if name == CPU.name:
        return CPU()
    kind = _ACCELERATORS.get(name)
    if kind is None:
        choices = ["auto", *_ACCELERATORS, CPU.name]
        raise UserError(f"There is no backend {name!r}.{suggest(name, choices)} Choose from {', '.join(choices)}.")
    if kind.present():
        return kind()
    if kind.has_hardware():
        raise UserError(
            f"This machine has a device for backend={name}, but torch {torch.__version__} cannot use it. Check the "
            "driver and the build of torch: Ascend needs the CPU build, and torch-npu. Or set backend=cpu."
        )
    raise UserError(f"backend={name} was asked for, but torch {torch.__version__} finds no such device here.")
