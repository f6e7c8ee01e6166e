"""Ranks the layouts that respect the user's settings and fit in memory, by their estimated time."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product

from nemo_mwpo.config.settings import ParallelSizes, Settings
from nemo_mwpo.engine.layout.checks import data_parallel_size
from nemo_mwpo.engine.layout.estimates.setup import Machine, Setup, Training
from nemo_mwpo.engine.layout.estimates.workload import Workload
from nemo_mwpo.engine.layout.layout import Layout
from nemo_mwpo.engine.layout.splits import Splits
from nemo_mwpo.models.sizes import ModelSize

_MAX_HALVINGS = 4  # of the backend's usual micro-batch size
# A micro-batch above the usual size must save this fraction of the time with each doubling.
_MIN_GAIN_PER_DOUBLING = 0.03
# Where a simple layout fits, another must save this fraction of the time, since the estimates are no closer.
_MIN_GAIN_OVER_SIMPLE = 0.1
# What takes more memory only to gain speed may fill only this fraction of it, in case the estimate is wrong. That is
# such a micro-batch, recomputing only some layers, and sharding within each of several nodes.
_MAX_FILL_FOR_SPEED = 0.8
_MIN_GAIN_FROM_FILLING = 0.02  # Any other layout that fills more must save this fraction of the time.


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
        return any(model.is_shardable for model in self._models)

    def best(self) -> Layout | None:
        """Returns the fastest layout that fits, or a simple one that is nearly as fast, or None if none fits.

        A simple layout adds no model parallelism, sharding, recomputation or smaller micro-batch to the user's own.
        """
        best = self._fastest(filter(self._fits, self._simple_layouts()))
        to_beat = self._cost(best) * (1 - _MIN_GAIN_OVER_SIMPLE) if best else math.inf
        candidates = chain.from_iterable(self._candidates.values())
        for candidate in sorted(candidates, key=self._order):
            if self._cost(candidate) >= to_beat:  # More recomputation would only slow it down.
                break
            layout = candidate if self._fits(candidate) else self._with_more_recomputation(candidate)
            if layout and self._cost_with_risk(layout) < to_beat:
                best, to_beat = layout, self._cost_with_risk(layout)
        return best

    def fitting(self) -> list[Layout]:
        """Returns `best`, and then by speed the best layout of each split, without and with recomputation."""
        best = self.best()
        if best is None:
            return []
        layouts = []
        for split in filter(lambda split: self._fits(self._smallest(split)), self._splits):
            candidates = sorted(self._candidates[split], key=self._order)
            layouts.append(next(filter(self._fits, candidates), None))
            layouts.append(next(filter(None, map(self._with_more_recomputation, candidates)), None))
        found: dict[object, Layout] = {}
        for layout in [best, *sorted(filter(None, layouts), key=self._order)]:
            found.setdefault((replace(layout.split, chunks=1), layout.setup.recomputed > 0), layout)
        return list(found.values())

    def can_fit(self) -> bool:
        return any(self._fits(self._smallest(split)) for split in self._splits)

    def smallest(self) -> Layout:
        """Returns the layout that needs least memory, whether or not it fits."""
        return min(map(self._smallest, self._splits), key=lambda layout: layout.memory.total)

    def job_seconds(self, layout: Layout) -> float:
        """Returns the time of the reference's scoring and of all steps, without validations and checkpoints."""
        needs = self.settings.make_method().needs
        scored = 1 if needs.moving_reference else self.workload.distinct_share
        has_reference = needs.reference or self.reference is not None
        return self.workload.steps * (layout.step.total + has_reference * scored * layout.reference_seconds)

    @property
    def _models(self) -> list[ModelSize]:
        return [self.model, self.reference] if self.reference else [self.model]

    @cached_property
    def _splits(self) -> Splits:
        return Splits(self.settings.parallel, self.machine, self._models, self.workload.length)

    @cached_property
    def _candidates(self) -> dict[ParallelSizes, list[Layout]]:
        """Each split's layouts. They keep their estimates, of which a large job has tens of thousands."""
        return {split: list(self._with_least_recomputation(split)) for split in self._splits}

    @cached_property
    def _recomputed(self) -> tuple[int, int]:
        """The fewest and the most layers that may be recomputed in a virtual stage."""
        train, every = self.settings.train, len(self.model.layers)
        if train.recomputes:
            return (min(every, train.recompute_layers or every),) * 2
        return 0, every if train.recompute is None and self.training else 0

    @property
    def _is_exact(self) -> bool:
        """Whether the estimate is close enough to fill the memory by it, which a transformers model's is not."""
        return all(model.has_exact_activations for model in self._models)

    def _simple_layouts(self) -> Iterator[Layout]:
        """Yields the simple layouts, as `best` defines them, whether or not they fit."""
        least = next(iter(self._splits))
        groups = self._splits.shard_groups() if self.settings.parallel.asks_for_sharding else [1]
        for shards, tokens in product(groups, self._micro_batch_sizes(halvings=0)):
            yield self._layout(replace(least, shards=shards), self._recomputed[0], tokens)

    def _with_least_recomputation(self, split: ParallelSizes) -> Iterator[Layout]:
        """Yields a split's layouts at each interleaving and micro-batch size, whether or not they fit."""
        for chunks in self._splits.chunks(split.pipeline):
            interleaved = replace(split, chunks=chunks)
            seen = []
            for tokens in sorted(self._micro_batch_sizes(_MAX_HALVINGS), key=self._preference):
                layout = self._layout(interleaved, self._recomputed[0], tokens)
                if layout.setup.batches not in seen:
                    seen.append(layout.setup.batches)
                    yield layout

    def _with_more_recomputation(self, layout: Layout) -> Layout | None:
        """Returns ``layout`` with as few layers recomputed as make it fit, or None if there is no such layout."""

        def recomputing(layers: int) -> Layout:
            return replace(layout, setup=replace(layout.setup, recomputed=layers))

        least, most = self._recomputed
        whole = recomputing(most)
        if least == most or not self._fits(whole):
            return None
        longest_stage = math.ceil(most / (layout.split.pipeline * layout.split.chunks))
        partial = range(1, longest_stage if self._is_exact else 1)
        place = bisect_left(partial, True, key=lambda layers: self._fits(recomputing(layers)))
        return recomputing(partial[place]) if place < len(partial) else whole

    def _smallest(self, split: ParallelSizes) -> Layout:
        return self._layout(split, self._recomputed[1], self._micro_batch_sizes(_MAX_HALVINGS)[0])

    def _micro_batch_sizes(self, halvings: int) -> list[int]:
        """Returns the token limits to try, in ascending order: the user's, or the usual one times powers of two."""
        if self.settings.train.micro_batch_tokens:
            return [self.settings.train.micro_batch_tokens]
        usual, largest = self.machine.profile.micro_batches
        doublings = (largest // usual).bit_length() - 1 if self._is_exact else 0
        return [int(usual * 2**n) for n in range(-halvings, doublings + 1)]

    def _doublings(self, tokens: int) -> float:
        """Returns how many times the search has doubled the usual micro-batch size to reach ``tokens``."""
        usual = self.machine.profile.micro_batches.usual
        return 0 if self.settings.train.micro_batch_tokens else max(0, math.log2(tokens / usual))

    def _preference(self, tokens: int) -> tuple[float, int]:
        """Orders limits that look alike. The largest up to the usual one puts most short pairs together."""
        return self._doublings(tokens), -tokens

    def _layout(self, split: ParallelSizes, recomputed: int, tokens: int) -> Layout:
        batches = self.workload.micro_batches(data_parallel_size(split, self.machine.ranks), tokens)
        setup = Setup(self.machine, self.settings.train.itemsize, split, recomputed, batches, self.workload.length)
        return Layout(setup, tokens, self.model, self.reference, self.training)

    def _fits(self, layout: Layout) -> bool:
        shards_in_each_node = not self.settings.parallel.shard_group and 1 < layout.split.shards < self.machine.ranks
        recomputes_some = layout.setup.recomputed not in self._recomputed
        is_for_speed = self._doublings(layout.micro_batch_tokens) or shards_in_each_node or recomputes_some
        return layout.memory.total <= (_MAX_FILL_FOR_SPEED if is_for_speed else 1) * self.machine.memory

    def _cost(self, layout: Layout) -> float:
        """Returns the seconds by which a layout is ranked. A reference that is the same model would change little."""
        seconds = layout.step.total + (layout.reference_seconds if self.reference else 0)
        return seconds * (1 + _MIN_GAIN_PER_DOUBLING) ** self._doublings(layout.micro_batch_tokens)

    def _cost_with_risk(self, layout: Layout) -> float:
        is_tight = layout.memory.total > _MAX_FILL_FOR_SPEED * self.machine.memory
        return self._cost(layout) * (1 + is_tight * _MIN_GAIN_FROM_FILLING)

    def _order(self, layout: Layout) -> tuple[float, int]:
        return self._cost(layout), -layout.micro_batch_tokens

    def _fastest(self, layouts: Iterable[Layout]) -> Layout | None:
        return min(layouts, key=self._order, default=None)
