"""Sets the environment variables that a device's driver and torch's allocator read once, as they start."""

import os

from nemo_mwpo.backends import Backend, use_backend
from nemo_mwpo.backends.base import Accelerator
from nemo_mwpo.cluster.launch import started_nodes, started_ranks


def use_backend_for_ranks(name: str, splits_layers: bool) -> Backend:
    """Calls `use_backend`, after setting the defaults of its environment. The user's own values stay.

    ``splits_layers`` says whether a job of several ranks may use Megatron's tensor or context parallelism.
    """
    per_node, nodes = started_ranks() or (1, started_nodes() or 1)
    # Looking for a device starts its driver, so this cannot wait for the backend itself.
    for kind in Accelerator.__subclasses__():
        if name == kind.name or (name == "auto" and kind.has_hardware()):
            _set_defaults(kind.device_environment(splits_layers and per_node * nodes > 1))
    backend = use_backend(name)
    _set_defaults(backend.rank_environment)
    return backend


def _set_defaults(variables: dict[str, str]) -> None:
    for variable, value in variables.items():
        os.environ.setdefault(variable, value)
