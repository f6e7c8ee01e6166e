"""Enumerates the layouts that respect the user's settings, and ranks those that fit in memory by estimated speed.

A layout is a job's parallel sizes, its micro-batch size, and whether it shards weights and recomputes activations.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nemo_mwpo.backends import DeviceProfile
from nemo_mwpo.config.settings import ParallelSizes, Settings
from nemo_mwpo.engine.layout.checks import (
    check_sharding,
    check_split,
    data_parallel_size,
    stage_layers,
    torch_can_shard,
)
from nemo_mwpo.engine.layout.memory import Estimator, Memory, Training
from nemo_mwpo.engine.layout.sizes import parameters_per_rank
from nemo_mwpo.engine.layout.workload import MicroBatchStats, Workload
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.sizes import ModelSize, SplitLimits

_MAX_HALVINGS = 4  # of the backend's usual micro-batch size
# A micro-batch above the usual size must save this fraction of the time with each doubling.
_MIN_GAIN_PER_DOUBLING = 0.02
# What takes more memory only to gain speed may fill only this fraction of it, in case the estimate is wrong. That is
# such a micro-batch, and sharding within each of several nodes.
_MAX_FILL_FOR_SPEED = 0.8
_MIN_TOKENS_PER_CONTEXT_RANK = 512
# The fraction of a step's time that each doubling of a parallel size adds. These guesses only rank the layouts.
_PARALLEL_COSTS = {"tensor": 0.07, "pipeline": 0.03, "context": 0.10, "expert": 0.05}
_RECOMPUTE_COST = 0.33
# What FSDP2's two all-gathers and its reduce-scatter add to each micro-batch, in passes over the weights and gradients
_SHARDING_COST_IN_A_NODE = 1.0
_SHARDING_COST_BETWEEN_NODES = 3.0
_REFERENCE_SHARE = 0.25  # of that cost, if only the reference is sharded, which takes one all-gather


@dataclass(frozen=True)
class Machine:
    """The devices that a job runs on."""

    devices: int  # on each node
    nodes: int
    memory: int  # the bytes that each rank may use
    profile: DeviceProfile

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


@dataclass(frozen=True)
class Layout:
    """One way to run a job, with its estimated memory and time."""

    devices: int
    split: ParallelSizes
    recompute: bool
    micro_batch_tokens: int
    longest: int  # the tokens in the longest micro-batch
    memory: Memory
    time: float  # of a step, relative to an ideal step without any overhead
    is_shardable: bool  # whether the job has a transformers model

    def keys(self) -> dict[str, int | bool | None]:
        """Returns the layout as settings of `train`."""
        names = ("tensor", "sequence", "pipeline", "context", "expert")
        parallel = {f"parallel.{name}": getattr(self.split, name) for name in names}
        if self.split.chunks > 1:
            parallel["parallel.virtual_pipeline"] = self.split.chunks
        parallel |= {f"parallel.{name}": value for name, value in self._sharding().items()}
        train = {"train.recompute": self.recompute, "train.micro_batch_tokens": self.micro_batch_tokens}
        return {"devices": self.devices} | parallel | train

    def applied_to(self, settings: Settings) -> Settings:
        """Returns a copy of ``settings`` with this layout."""
        sizes = {name: size for name, size in vars(self.split).items() if name not in ("chunks", "shards")}
        train = replace(settings.train, recompute=self.recompute, micro_batch_tokens=self.micro_batch_tokens)
        return replace(settings, parallel=replace(settings.parallel, **sizes, **self._sharding()), train=train)

    def _sharding(self) -> dict[str, Any]:
        """Returns the `ParallelSettings` that shard weights, or none if the job has only native models."""
        is_sharded = self.split.shards > 1
        settings = {"shard_weights": is_sharded, "shard_group": self.split.shards if is_sharded else None}
        return settings if self.is_shardable else {}


@dataclass(frozen=True)
class LayoutSearch:
    """The search for one job's layout. It varies only the settings that the user has left unset."""

    settings: Settings
    machine: Machine
    model: ModelSize
    reference: ModelSize | None  # if it is another model
    training: Training | None
    workload: Workload

    @property
    def is_shardable(self) -> bool:
        """Whether the model or its reference has weights that FSDP2 can shard."""
        return any(model.is_shardable for model in self._models())

    def best(self) -> Layout | None:
        """Returns the fastest simple layout that fits, or else the fastest of any that fits, or else None.

        A simple layout adds no model parallelism, sharding, recomputation or smaller micro-batch to the user's own.
        """
        simple = [layout for layout in self._simple_layouts() if self._fits(layout)]
        if simple:
            return min(simple, key=lambda layout: layout.time)
        fitting = self.fitting()
        return fitting[0] if fitting else None

    def fitting(self) -> list[Layout]:
        """Returns the layouts that fit, each at its best micro-batch size: a simple one first, and then by speed."""
        found: dict[tuple[ParallelSizes, bool], Layout] = {}
        for layouts in (self._simple_layouts(), self.layouts()):
            # All limits below the longest pair may look alike, but the largest puts most short pairs together.
            for layout in sorted(layouts, key=lambda x: (x.time, x.memory.total, -x.micro_batch_tokens)):
                if self._fits(layout):
                    found.setdefault((layout.split, layout.recompute), layout)
        return list(found.values())

    def can_fit(self) -> bool:
        return any(self._fits(layout) for layout in self.layouts())

    def smallest(self) -> Layout:
        """Returns the layout that needs least memory, whether or not it fits."""
        return min(self.layouts(), key=lambda layout: layout.memory.total)

    def layouts(self) -> Iterator[Layout]:
        """Yields every candidate, whether or not it fits."""
        train = self.settings.train
        recompute_options = [False, True] if train.recompute is None and self.training else [bool(train.recompute)]
        sizes = self._micro_batch_sizes(_MAX_HALVINGS)
        for split, recompute, tokens in itertools.product(self._splits(), recompute_options, sizes):
            yield self._estimate(split, recompute, tokens)

    def _simple_layouts(self) -> Iterator[Layout]:
        """Yields the simple layouts, as `best` defines them, whether or not they fit."""
        least = next(self._splits())
        groups = self._shard_groups() if self.settings.parallel.asks_for_sharding else [1]
        recompute = bool(self.settings.train.recompute)
        for shards, tokens in itertools.product(groups, self._micro_batch_sizes(halvings=0)):
            yield self._estimate(replace(least, shards=shards), recompute, tokens)

    def _micro_batch_sizes(self, halvings: int) -> list[int]:
        """Returns the token limits to try: the user's own, or else the usual one times powers of two."""
        if self.settings.train.micro_batch_tokens:
            return [self.settings.train.micro_batch_tokens]
        usual, largest, _ = self.machine.profile.micro_batches
        # The estimate of a transformers model's activations is too rough to fill the memory by it.
        is_exact = all(model.has_exact_activations for model in self._models())
        doublings = (largest // usual).bit_length() - 1 if is_exact else 0
        return [int(usual * 2**n) for n in range(-halvings, doublings + 1)]

    def _doublings(self, tokens: int) -> float:
        """Returns how many times the search has doubled the usual micro-batch size to reach ``tokens``."""
        usual = self.machine.profile.micro_batches.usual
        return 0 if self.settings.train.micro_batch_tokens else max(0, math.log2(tokens / usual))

    def _fits(self, layout: Layout) -> bool:
        shards_in_each_node = not self.settings.parallel.shard_group and 1 < layout.split.shards < self.machine.ranks
        fill = _MAX_FILL_FOR_SPEED if self._doublings(layout.micro_batch_tokens) or shards_in_each_node else 1
        return layout.memory.total <= fill * self.machine.memory

    def _models(self) -> list[ModelSize]:
        return [self.model, self.reference] if self.reference else [self.model]

    def _splits(self) -> Iterator[ParallelSizes]:
        """Yields the valid combinations of parallel sizes, beginning with the least split one."""
        given, machine = self.settings.parallel, self.machine
        check_sharding(self._split_limits(), given)
        self._check(given.split)
        divisors = [n for n in range(1, machine.ranks + 1) if machine.ranks % n == 0]
        # Tensor parallelism is too slow between nodes.
        tensors = [given.tensor] if given.tensor else [n for n in divisors if machine.devices % n == 0]
        tokens = max(self.workload.length, machine.profile.micro_batches.usual)
        max_context = max(1, tokens // _MIN_TOKENS_PER_CONTEXT_RANK)
        contexts = [given.context] if given.context else [n for n in divisors if n <= max_context]
        pipelines = [given.pipeline] if given.pipeline else divisors
        experts = [given.expert] if given.expert else divisors
        for tensor, pipeline, context, expert in itertools.product(tensors, pipelines, contexts, experts):
            if given.sequence is not None or tensor == 1:
                sequence_options = [bool(given.sequence)]
            else:  # Sequence parallelism saves memory and adds no communication.
                sequence_options = [False, True] if given.tensor else [True]
            for sequence, shards in itertools.product(sequence_options, self._shard_groups()):
                try:
                    split = replace(given.split, tensor=tensor, pipeline=pipeline, context=context, expert=expert)
                    split = replace(split, sequence=sequence, shards=shards)
                    self._check(split)
                except UserError:
                    continue
                yield split

    def _shard_groups(self) -> list[int]:
        """Returns the numbers of ranks that may share one copy of the weights: one, those of a node, or all."""
        given, machine = self.settings.parallel, self.machine
        if given.shard_group:
            return [given.shard_group]
        if given.shard_weights is False or not self.is_shardable or not torch_can_shard():
            return [1]
        sharded = sorted({machine.devices, machine.ranks} - {1})
        return sharded if given.shard_weights and sharded else [1, *sharded]

    def _split_limits(self) -> dict[str, SplitLimits | None]:
        return {model.name: model.split_limits for model in self._models()}

    def _check(self, split: ParallelSizes) -> None:
        data_parallel_size(split, self.machine.ranks)
        check_split(self._split_limits(), split)

    def _estimate(self, split: ParallelSizes, recompute: bool, tokens: int) -> Layout:
        machine = self.machine
        replicas = data_parallel_size(split, machine.ranks)
        micro_batches = self.workload.micro_batches(replicas, tokens)
        longest = micro_batches.longest
        itemsize = 2 if self.settings.train.precision == "bf16" else 4
        estimator = Estimator(machine.profile, itemsize, split, replicas, recompute, longest, self.workload.length)
        memory = estimator.peak(self.model, self.reference, self.training)
        time = self._step_time(split, micro_batches)
        if recompute:
            time *= 1 + _RECOMPUTE_COST
        time *= (1 + _MIN_GAIN_PER_DOUBLING) ** self._doublings(tokens)
        return Layout(machine.devices, split, recompute, tokens, longest, memory, time, self.is_shardable)

    def _step_time(self, split: ParallelSizes, micro_batches: MicroBatchStats) -> float:
        """Returns the time of a step without recomputation, relative to an ideal step."""
        communication = math.prod(
            (1 + cost) ** math.log2(getattr(split, name)) for name, cost in _PARALLEL_COSTS.items()
        )
        # A pipeline loses time to its bubble, and runs at the speed of its longest stage.
        stages = stage_layers(len(self.model.layers), split.pipeline)
        bubble = (split.pipeline - 1) / micro_batches.number / split.chunks
        pipeline = (1 + bubble) * max(stages) * len(stages) / sum(stages)
        # Each micro-batch has a fixed cost for all of a rank's weights, though a token uses only a few experts.
        weights = sum(sum(parameters_per_rank(layer.parameters, split)) for layer in self.model.layers)
        active = self.model.active_parameters / split.tensor
        overhead_tokens = self.machine.profile.micro_batches.overhead * max(1, weights / max(1, active))
        overhead = overhead_tokens * (1 + self._sharding_cost(split)) / micro_batches.longest
        if not self.training or self.training.lora_rank:  # Frozen weights have no gradients to accumulate or reduce.
            overhead /= 2
        return communication * pipeline * micro_batches.token_ratio * (1 + overhead)

    def _sharding_cost(self, split: ParallelSizes) -> float:
        """Returns what FSDP2's collectives add to a micro-batch's fixed cost, as a multiple of it."""
        if split.shards == 1:
            return 0
        is_in_a_node = self.machine.devices % split.shards == 0
        cost = _SHARDING_COST_IN_A_NODE if is_in_a_node else _SHARDING_COST_BETWEEN_NODES
        return cost if self.model.is_shardable else _REFERENCE_SHARE * cost
