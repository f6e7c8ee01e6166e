"""What an estimate is made for: a machine, and one way to run a job on it."""

import math
from dataclasses import dataclass
from functools import cached_property

from nemo_mwpo.backends import DeviceProfile
from nemo_mwpo.backends.rates import DeviceRates
from nemo_mwpo.config.settings import ParallelSizes
from nemo_mwpo.engine.layout.estimates.stages import Stage, stages_of
from nemo_mwpo.engine.layout.estimates.workload import MicroBatchStats
from nemo_mwpo.models.sizes import ModelSize

# The standard deviation of an expert's tokens over their mean. It is an allowance, and was not measured.
_EXPERT_SPREAD = 0.5


@dataclass(frozen=True)
class Machine:
    """The devices that a job runs on."""

    devices: int  # on each node
    nodes: int
    memory: int  # the bytes that each rank may use
    profile: DeviceProfile
    rates: DeviceRates

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


@dataclass(frozen=True)
class Training:
    """The training options that affect memory and time."""

    lora_rank: int | None
    moving_reference: bool

    @property
    def saved_tensors(self) -> int:
        """The float32 tensors that a checkpoint has of each trained parameter."""
        return 4 if self.moving_reference else 3


@dataclass(frozen=True)
class Setup:
    """A job at one layout."""

    machine: Machine
    itemsize: int  # the bytes in a weight or an activation
    split: ParallelSizes
    recomputed: int  # the most layers of a virtual pipeline stage that are recomputed
    batches: MicroBatchStats
    length: int  # of the longest sequence

    @cached_property
    def replicas(self) -> int:
        """The ranks that hold the same dense weights: the data- and the context-parallel ones."""
        return self.machine.ranks // (self.split.tensor * self.split.pipeline)

    @cached_property
    def expert_replicas(self) -> int:
        """The ranks that hold the same part of the same experts."""
        return self.machine.ranks // (self.split.expert_tensor * self.split.expert * self.split.pipeline)

    def rounded(self, micro_batches: float) -> float:
        """Returns how many micro-batches a rank runs, since the interleaved schedule takes them in groups."""
        stages = self.split.pipeline
        return math.ceil(micro_batches / stages) * stages if self.split.chunks > 1 else micro_batches

    def stages(self, model: ModelSize) -> list[Stage]:
        return stages_of(model, self.split.pipeline, self.split.chunks)

    def is_sharded(self, model: ModelSize) -> bool:
        """Returns whether FSDP2 shards the model. A native one is not, even in a job that shards another."""
        return self.split.shards > 1 and model.is_shardable

    def trains_shards(self, model: ModelSize, training: "Training") -> bool:
        """Returns whether the weights that are trained are FSDP2's shards. An adapter is whole on every rank."""
        return self.is_sharded(model) and not training.lora_rank

    def optimizer_share(self, dense: float, experts: float) -> float:
        """Returns how many of a rank's trained parameters it updates itself, under Megatron's optimizer."""
        return dense / self.replicas + experts / self.expert_replicas

    def expert_imbalance(self, model: ModelSize) -> float:
        """Returns the tokens of the busiest expert-parallel rank over the mean. More experts a rank even them out."""
        ranks, limits = self.split.expert, model.split_limits
        if not limits or not limits.experts:
            return 1
        # The largest of n normal values lies about √(2 ln n) standard deviations above their mean.
        return 1 + _EXPERT_SPREAD * math.sqrt(2 * math.log(ranks) * ranks / limits.experts)
