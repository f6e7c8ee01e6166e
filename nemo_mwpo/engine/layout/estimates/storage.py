"""Estimates what a run writes to disk, and the host memory that a node with accelerators needs."""

import math
from dataclasses import dataclass

from nemo_mwpo.config.settings import TrainSettings
from nemo_mwpo.engine.layout.estimates.setup import Machine, Training
from nemo_mwpo.models.export import SHARD_BYTES
from nemo_mwpo.models.sizes import ModelSize

_HOST_PROCESS = 4 << 30  # for a rank's libraries, driver and data. It is an allowance.


@dataclass(frozen=True)
class Storage:
    """The bytes of a run's results, which no layout changes."""

    checkpoint: int
    export: int

    @classmethod
    def of(cls, model: ModelSize, training: Training, itemsize: int) -> "Storage":
        trained = training.lora_rank * int(model.all_layers.adapter.sum()) if training.lora_rank else model.parameters
        return cls(4 * training.saved_tensors * trained, itemsize * model.parameters)

    def least_on_disk(self, train: TrainSettings, steps: int, done: int, saved: int) -> int:
        """Returns what a run surely has at one time, if ``done`` steps have left ``saved`` checkpoints."""
        past = done // train.save_interval if train.save_interval else 0
        to_come = 1 if train.patience else _times(train.save_interval, steps) - past  # With patience, it may end early.
        return self._on_disk(train.keep_checkpoints, saved + to_come)

    def most_on_disk(self, train: TrainSettings, steps: int, saved: int = 0) -> int:
        """Returns what it has if its best checkpoint is an old one, which is kept too."""
        saves = saved + _times(train.save_interval, steps) + _times(train.validation_interval, steps) - 1
        if train.validation_interval and train.save_interval:
            saves -= (steps - 1) // math.lcm(train.save_interval, train.validation_interval)
        return self._on_disk(train.keep_checkpoints + 1, saves)

    def _on_disk(self, kept: int, saves: int) -> int:
        """An old checkpoint is removed only once a new one is whole, and the export comes beside those that stay."""
        return max(min(saves, kept + 1) * self.checkpoint, min(saves, kept) * self.checkpoint + self.export)

    def on_a_node(self, machine: Machine) -> int:
        """Returns the host memory of a node. Its ranks copy their part of a checkpoint there, or of the export."""
        exporting = min(self.export / machine.nodes, machine.devices * SHARD_BYTES)
        return round(machine.devices * _HOST_PROCESS + max(self.checkpoint / machine.nodes, exporting))


def decimal_size(size: float) -> str:
    """Formats bytes in the units of disks, as in 847 GB."""
    unit, factor = ("TB", 1e12) if size >= 999.5e9 else ("GB", 1e9) if size >= 999.5e6 else ("MB", 1e6)
    return f"{size / factor:.3g} {unit}"


def _times(interval: int, steps: int) -> int:
    """Returns how often something happens that comes every ``interval`` steps, and after the last."""
    return math.ceil(steps / interval) if interval else 1
