"""Sets the environment variables that a device's driver and torch's allocator read once, as they start."""

import os

from nemo_mwpo.backends import Backend, device_environment, use_backend
from nemo_mwpo.cluster.launch import started_nodes, started_ranks


def use_backend_for_ranks(name: str, splits_layers: bool) -> Backend:
    """Calls `use_backend`, after setting the defaults of its environment. The user's own values stay.

    ``splits_layers`` says whether a job of several ranks may use Megatron's tensor or context parallelism.
    """
    per_node, nodes = started_ranks() or (1, started_nodes() or 1)
    _set_defaults(device_environment(name, splits_layers and per_node * nodes > 1))
    backend = use_backend(name)
    _set_defaults(backend.rank_environment)
    return backend


def _set_defaults(variables: dict[str, str]) -> None:
    for variable, value in variables.items():
        os.environ.setdefault(variable, value)
