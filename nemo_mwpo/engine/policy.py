"""Runs batches of pairs through a model that is split over the ranks, with Megatron's pipeline schedule."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.stopwatch import Stopwatch
from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.data.batches.micro_batches import MicroBatcher
from nemo_mwpo.data.batches.packing import Pack, build_pack
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import Example
from nemo_mwpo.engine.implementations import implementation_of
from nemo_mwpo.engine.loaded_model import Chunk
from nemo_mwpo.engine.lora.layers import add_lora, skipping_zero_adapter
from nemo_mwpo.engine.parallel.groups import score_groups
from nemo_mwpo.models.lora.weights import AdapterWeights
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.patches.megatron.pipeline_shapes import KnownShapes
from nemo_mwpo.scoring.store import PAIR_SCORES_SHAPE
from nemo_mwpo.scoring.sums import response_sums

Result = TypeVar("Result")
# Takes a micro-batch's indices in the batch, its scores [pairs, 2, 2] and its token counts [pairs, 2].
# Returns its loss, and any result for the caller.
UseScores = Callable[[np.ndarray, Tensor, Tensor], tuple[Tensor, Result]]


class Policy:
    """This rank's part of a model in memory: the one in training, or one that only scores, such as the reference.

    Every rank calls `run` and `score` together, with the same examples.
    """

    def __init__(
        self,
        source: ModelSource,
        settings: Settings,
        world: World,
        adapter: AdapterWeights | None = None,
        trains: bool = False,
        resumes: bool = False,
    ) -> None:
        """With ``adapter``, `weights` are the adapter's. If it ``resumes``, they are left for a checkpoint to fill."""
        if adapter is None and source.kept_adapter:
            adapter = source.adapter_weights(source.kept_adapter)
        self.adapter = adapter
        self.parallel = settings.parallel.split
        self.recomputes = settings.train.recomputes
        self.source = source
        self.world = world
        self.model = implementation_of(source).build(source, settings, world)
        self.config = self.model.config
        self.chunks = self.model.chunks
        self.batcher = MicroBatcher(
            ranks=parallel_state.get_data_parallel_world_size(),
            tokens=settings.train.micro_batch_tokens or current_backend().micro_batches.usual,
            cost=self.model.cost,
            multiple=self.parallel.pipeline if self.parallel.chunks > 1 else 1,
        )
        self._lora_weights: list[tuple[Weight, torch.nn.Parameter]] = []
        if adapter:
            for chunk, module in zip(self.chunks, self.model.modules, strict=True):
                self._lora_weights += add_lora(self.model, module, list(chunk.weights()), adapter)
        self.model.load_weights(trains, read_trained=not resumes or adapter is not None)
        self.modules = list(self.chunks)  # The schedule calls these. Megatron's optimizer wraps them in DDP.

    def weights(self) -> Iterator[tuple[Weight, torch.nn.Parameter]]:
        """Yields the weights that are trained, each with this rank's parameter."""
        if self.adapter:
            return iter(self._lora_weights)
        return itertools.chain.from_iterable(chunk.weights() for chunk in self.chunks)

    def tree(self, examples: Sequence[Example]) -> Tree:
        """Returns the prefix tree of ``examples``, in which they share tokens if the model allows it."""
        return Tree(examples, self.source.rope_switch, self.source.shares_prefixes)

    def micro_batches(self, tree: Tree) -> list[np.ndarray]:
        """Returns this data-parallel rank's micro-batches, as indices into the tree's examples."""
        return self.batcher.micro_batches(tree, parallel_state.get_data_parallel_rank())

    @torch.no_grad()
    def score(self, examples: Sequence[Example], wait_for_all: bool = False) -> np.ndarray:
        """Returns ``[pairs, 2 (chosen, rejected), 2 (summed log-probability, summed entropy)]`` on every rank.

        ``wait_for_all`` waits for the slowest rank before the all-reduce, which would otherwise time out.
        """
        scores = torch.zeros(len(examples), *PAIR_SCORES_SHAPE, device=current_backend().device)

        def keep(indices: np.ndarray, sums: Tensor, tokens: Tensor) -> tuple[Tensor, None]:
            scores.index_copy_(0, current_backend().put(indices), sums)
            return sums.sum(), None

        with skipping_zero_adapter(self.model.modules):
            self.run(examples, self.micro_batches(self.tree(examples)), keep, forward_only=True)
        if wait_for_all:
            self.world.wait()
        for group in score_groups():
            all_reduce(scores, group)
        table = scores.cpu().numpy()
        if len(examples) > 1:
            self._isolate_non_finite(examples, table)
        return table

    def _isolate_non_finite(self, examples: Sequence[Example], table: np.ndarray) -> None:
        """Scores each non-finite pair again alone, until one stays so. In attention, a NaN can reach other pairs."""
        is_finite = np.isfinite(table).all(axis=(1, 2))
        for index in np.flatnonzero(~is_finite).tolist():
            table[index] = self.score([examples[index]])[0]
            if not np.isfinite(table[index]).all():
                return

    def run(
        self,
        examples: Sequence[Example],
        micro_batches: Sequence[np.ndarray],
        use_scores: UseScores[Result],
        forward_only: bool,
        stopwatch: Stopwatch | None = None,
    ) -> list[Result]:
        """Runs ``micro_batches``, which index ``examples``, through the pipeline schedule.

        Returns the result of ``use_scores`` for each micro-batch on the last stage, and an empty list on the others.
        ``stopwatch`` runs during the forward passes.
        """
        context = parallel_state.get_context_parallel_group()
        trees = [self.tree([examples[index] for index in indices]) for indices in micro_batches]
        lengths = [self._padded(tree.tokens) for tree in trees]
        packs = [
            build_pack(tree, length, context.rank(), context.size())
            for tree, length in zip(trees, lengths, strict=True)
        ]

        def forward(numbers: Iterator[int], module: Chunk) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Result]]]:
            number = next(numbers)

            def loss(values: Tensor) -> tuple[Tensor, Result]:
                sums, tokens = response_sums(values, packs[number].counts, context)
                return use_scores(micro_batches[number], sums, tokens)

            with stopwatch.running() if stopwatch else nullcontext():
                return module(packs[number]), loss

        for chunk in self.chunks:
            chunk.train(not forward_only)
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(range(len(packs))) for _ in self.modules],
            model=self.modules,
            num_microbatches=len(packs),
            seq_length=max(lengths),
            micro_batch_size=1,
            forward_only=forward_only,
            **self._pipeline_options(packs),
        )

    def _pipeline_options(self, packs: Sequence[Pack]) -> dict[str, object]:
        """Returns the schedule's arguments that tell it the shapes of the messages between the stages."""
        if self.parallel.pipeline == 1:
            return {}
        groups = ProcessGroupCollection.use_mpu_process_groups()
        shards = self.parallel.sequence_shards
        shapes = [(len(pack.tokens) // shards, 1, self.config.hidden_size) for pack in packs]
        return {"p2p_communicator": KnownShapes(groups.pp, self.config, shapes), "pg_collection": groups}

    def _padded(self, tokens: int) -> int:
        """Rounds a micro-batch's length up to what the layout and the backend's kernels need."""
        multiple = math.lcm(self.parallel.context * self.parallel.sequence_shards, current_backend().row_multiple)
        return math.ceil(max(1, tokens) / multiple) * multiple
