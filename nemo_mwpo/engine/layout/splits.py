"""Enumerates the parallel sizes that suit a job's machine and models, and keep those that the user has given."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nemo_mwpo.config.settings import ParallelSettings, ParallelSizes
from nemo_mwpo.engine.layout.checks import check_sharding, check_split, data_parallel_size, divisors_of, torch_can_shard
from nemo_mwpo.engine.layout.estimates.setup import Machine
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.sizes import ModelSize

_MIN_TOKENS_PER_CONTEXT_RANK = 512


@dataclass(frozen=True)
class Splits:
    given: ParallelSettings
    machine: Machine
    models: Sequence[ModelSize]
    length: int  # of the longest sequence

    def __iter__(self) -> Iterator[ParallelSizes]:
        """Yields the valid combinations, beginning with the least split one. Interleaving is left to `chunks`."""
        given, machine = self.given, self.machine
        limits = {model.name: model.split_limits for model in self.models}
        check_sharding(limits, given)
        data_parallel_size(given.split, machine.ranks)
        check_split(limits, given.split)

        divisors = divisors_of(machine.ranks)
        max_context = max(self.length, machine.profile.micro_batches.usual) // _MIN_TOKENS_PER_CONTEXT_RANK
        has_experts = any(model.all_layers.dispatched for model in self.models)
        options = (
            # Tensor parallelism is too slow between nodes.
            [given.tensor] if given.tensor else [n for n in divisors if machine.devices % n == 0],
            [given.pipeline] if given.pipeline else divisors,
            [given.context] if given.context else [n for n in divisors if n <= max(1, max_context)],
            [given.expert or 1] if given.expert or not has_experts else divisors,
            self.shard_groups(),
        )
        for tensor, pipeline, context, expert, shards in itertools.product(*options):
            if machine.ranks % (tensor * pipeline * context):
                continue
            if given.sequence is not None or tensor == 1:
                sequences = [bool(given.sequence)]
            else:  # Sequence parallelism saves memory, for little more traffic.
                sequences = [False, True] if given.tensor else [True]
            is_decided = given.expert_tensor or not has_experts
            expert_tensors = [given.split.expert_tensor] if is_decided else sorted({1, tensor})
            for sequence, expert_tensor in itertools.product(sequences, expert_tensors):
                chunks = given.split.chunks
                split = ParallelSizes(tensor, pipeline, chunks, context, expert, sequence, shards, expert_tensor)
                try:
                    data_parallel_size(split, machine.ranks)
                    check_split(limits, split)
                except UserError:
                    continue
                yield split

    def chunks(self, pipeline: int) -> list[int]:
        """Returns the numbers of virtual stages to try: the fewest for each length of the longest one."""
        if self.given.virtual_pipeline or pipeline == 1:
            return [self.given.split.chunks]
        layers = min(len(model.layers) for model in self.models)
        counts = range(layers // pipeline, 0, -1)
        return sorted({math.ceil(layers / (pipeline * count)): count for count in counts}.values())

    def shard_groups(self) -> list[int]:
        """Returns the numbers of ranks that may share one copy of the weights: one, those of a node, or all."""
        given, machine = self.given, self.machine
        if given.shard_group:
            return [given.shard_group]
        if given.shard_weights is False or not any(x.is_shardable for x in self.models) or not torch_can_shard():
            return [1]
        sharded = sorted({machine.devices, machine.ranks} - {1})
        return sharded if given.shard_weights and sharded else [1, *sharded]
