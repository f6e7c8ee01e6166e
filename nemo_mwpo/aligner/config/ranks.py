"""Starts the ranks that ``trainer.devices`` and ``trainer.num_nodes`` ask for."""

import os

from omegaconf import DictConfig, ListConfig

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.launch import become_a_rank, default_ranks, started_nodes, started_ranks
from nemo_mwpo.errors import UserError


def start_ranks(trainer: DictConfig) -> int:
    """Starts the ranks unless a launcher already has, and returns the world size on each.

    Left to itself, Lightning would start the other ranks from the bare training script, without the plugin.
    """
    available = current_backend().device_count()
    is_open = trainer.devices in (None, -1, "auto")
    per_node, nodes = default_ranks(available, not is_open)
    if is_open:
        is_alone = not (started_ranks() or started_nodes())
        trainer.devices = 1 if is_alone and trainer.devices is None else per_node
    if trainer.num_nodes is None:
        trainer.num_nodes = nodes
    devices = len(trainer.devices) if isinstance(trainer.devices, ListConfig) else trainer.devices
    for key, count in (("devices", devices), ("num_nodes", trainer.num_nodes)):
        if type(count) is not int or count < 1:
            raise UserError(f"trainer.{key}={count} must be a whole number, at least 1.")
    if available is not None and devices > available:
        raise UserError(f"trainer.devices={devices}, but this node has {available}.")
    become_a_rank(devices, trainer.num_nodes, available)
    # This makes Lightning take the ranks from torchrun's variables, which are set by now under any launcher.
    os.environ.setdefault("TORCHELASTIC_RUN_ID", "nemo-mwpo")
    return devices * trainer.num_nodes
