"""One way to run a job: its parallel sizes, micro-batch size and recomputation, with its estimated memory and time."""

from dataclasses import dataclass, replace
from functools import cached_property

from nemo_mwpo.config.settings import ParallelSizes, Settings
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.engine.layout.estimates.flops import step_flops
from nemo_mwpo.engine.layout.estimates.memory import Memory, MemoryEstimator
from nemo_mwpo.engine.layout.estimates.setup import Setup, Training
from nemo_mwpo.engine.layout.estimates.storage import Storage
from nemo_mwpo.engine.layout.estimates.timing import StepTime, step_time
from nemo_mwpo.models.sizes import ModelSize

Keys = dict[str, int | bool | None]


@dataclass(frozen=True)
class Layout:
    """Each estimate is made when it is first needed, since a search has thousands of layouts."""

    setup: Setup
    micro_batch_tokens: int
    model: ModelSize
    reference: ModelSize | None  # if it is another model
    training: Training | None

    @property
    def split(self) -> ParallelSizes:
        return self.setup.split

    @property
    def longest(self) -> int:
        """The tokens in the longest micro-batch."""
        return self.setup.batches.longest

    @cached_property
    def memory(self) -> Memory:
        return MemoryEstimator(self.setup).peak(self.model, self.reference, self.training)

    @cached_property
    def step(self) -> StepTime:
        return step_time(self.setup, self.model, self.training)

    @cached_property
    def reference_seconds(self) -> float:
        """The time in which the reference scores one step's pairs."""
        return step_time(self.setup, self.reference or self.model, None).total

    @property
    def storage(self) -> Storage:
        assert self.training
        return Storage.of(self.model, self.training, self.setup.itemsize)

    def ideal_seconds(self, step: Tree) -> float | None:
        """Returns the time of a training step's FLOPs at all devices' peak rate, or None if that is only a guess."""
        assert self.training
        machine = self.setup.machine
        if not machine.rates.is_known:
            return None
        return step_flops(self.model, step, not self.training.lora_rank) / (machine.ranks * machine.rates.flops)

    def keys(self) -> Keys:
        """Returns the layout as settings of `train`, without those that have no bearing on it."""
        sections = {"parallel": self._parallel_keys(), "train": self._train_keys()}
        keys = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
        return {"devices": self.setup.machine.devices} | keys

    def applied_to(self, settings: Settings) -> Settings:
        """Returns a copy of ``settings`` with this layout."""
        parallel = replace(settings.parallel, **self._parallel_keys())  # type: ignore[arg-type]
        train = replace(settings.train, **self._train_keys())  # type: ignore[arg-type]
        return replace(settings, parallel=parallel, train=train)

    def _parallel_keys(self) -> Keys:
        split, models = self.split, [self.model, self.reference or self.model]
        keys: Keys = {"tensor": split.tensor, "sequence": split.sequence, "pipeline": split.pipeline}
        if split.pipeline > 1:
            keys["virtual_pipeline"] = split.chunks
        keys |= {"context": split.context, "expert": split.expert}
        if split.tensor > 1 and any(model.all_layers.dispatched for model in models):
            keys["expert_tensor"] = split.expert_tensor
        if any(model.is_shardable for model in models):
            keys |= {"shard_weights": split.shards > 1, "shard_group": split.shards if split.shards > 1 else None}
        return keys

    def _train_keys(self) -> Keys:
        recomputed = self.setup.recomputed
        keys: Keys = {"recompute": recomputed > 0}
        if 0 < recomputed < len(self.model.layers):
            keys["recompute_layers"] = recomputed
        return keys | {"micro_batch_tokens": self.micro_batch_tokens}
