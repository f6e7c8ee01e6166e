"""Collates samples into batches and attaches the reference's scores, which are computed once and cached on disk."""

import copy
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state

from nemo_mwpo.aligner.data.batches import INDEX_KEY, LABEL_KEYS, REFERENCE_KEY, Batch, is_packed
from nemo_mwpo.aligner.data.datasets import BuiltInDataset
from nemo_mwpo.aligner.model.preference import PreferenceModel
from nemo_mwpo.aligner.model.reference import describe_reference, reference_model
from nemo_mwpo.aligner.model.user_code import find_user_code
from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.cluster.world import World
from nemo_mwpo.console import say
from nemo_mwpo.data.batches.order import in_batches
from nemo_mwpo.data.batches.packing import IGNORED
from nemo_mwpo.errors import UserError
from nemo_mwpo.scoring.fixed_scores import Scorer, ScoringRequest, fixed_scores
from nemo_mwpo.scoring.store import PAIR_SCORES_SHAPE, ScoreStore

Sample = dict[str, object]


class BatchBuilder:
    """Builds this data-parallel rank's batches. A sample is one pair, or with packed data one pack of pairs."""

    def __init__(self, policy: PreferenceModel, collate: Callable[[list[Sample]], dict[str, torch.Tensor]]) -> None:
        self.policy, self._collate = policy, collate
        self.has_reference = policy.objective.method.needs.reference or bool(policy.cfg.dpo.get("reference"))
        self._reference_scores: dict[int, np.ndarray] = {}  # by id(data set): [samples, pairs in a sample, 2, 2]

    def store_reference(self, requests: Sequence[ScoringRequest], world: World, must_stop: Callable[[], bool]) -> None:
        """Precomputes the reference's scores of the samples in ``requests``, or reads them from the cache.

        A user's own data set has no keys to cache scores under, so `batch` scores it on the fly instead.
        """
        if not all(isinstance(request.data, BuiltInDataset) for request in requests):
            if self.policy.cfg.dpo.get("reference"):
                raise UserError("reference.name needs data that this package reads: jsonl or packed_jsonl.")
            return
        if not self.has_reference:
            return
        # No cache key could cover all that a user's code depends on: its closures, its files, the script's arguments.
        user_code = [name for names in world.gather(find_user_code(self.policy)) for name in names]
        if user_code:
            say(f"The model runs {user_code[0]}, so the reference's scores are not shared with other jobs.")
            if not self.policy.cfg.dpo.get("reference"):
                return
        pairs_per_sample = max(request.data.pairs_per_sample for request in requests)

        @contextmanager
        def load() -> Iterator[Scorer]:
            with reference_model(self.policy) as model:
                yield partial(self._score, model, pairs_per_sample)

        job = world.on_rank_zero(uuid.uuid4) if user_code else None
        store = ScoreStore((pairs_per_sample, *PAIR_SCORES_SHAPE), job=job, **describe_reference(self.policy, world))
        tables = fixed_scores(requests, "the reference", store, load, world, must_stop)
        self._reference_scores = {id(request.data): table for request, table in zip(requests, tables, strict=True)}

    def batch(self, data: object, samples: list[Sample]) -> Batch:
        """Collates ``samples`` of ``data``, and adds the reference's scores if there is a reference."""
        batch = self.collate(samples)
        if id(data) in self._reference_scores:
            scores = self._reference_scores[id(data)][batch[INDEX_KEY].numpy()]
            return {**batch, REFERENCE_KEY: torch.from_numpy(scores)}
        if not self.has_reference:
            return batch
        pairs_per_sample = batch["rewards"].size(1) if is_packed(batch) else 1
        with reference_model(self.policy) as model:
            return {**batch, REFERENCE_KEY: model.score(batch, pairs_per_sample)}

    def collate(self, samples: list[Sample]) -> Batch:
        """Collates ``samples``, masks the labels of filler samples, and adds each sample's index in its data set."""
        batch = self._collate(samples)
        filler = torch.tensor(["filler" in sample for sample in samples])
        for key in batch.keys() & LABEL_KEYS:
            batch[key][filler] = IGNORED
        return {**batch, INDEX_KEY: torch.tensor([sample.get(INDEX_KEY, 0) for sample in samples])}

    def local_samples(self, data: BuiltInDataset, indices: np.ndarray) -> list[Sample]:
        """Returns this data-parallel rank's samples among ``indices``.

        Filler samples pad every rank to one count, which the policy's and the reference's micro-batch sizes divide.
        """
        cfg, group = self.policy.cfg, parallel_state.get_data_parallel_group()
        multiple = math.lcm(cfg.micro_batch_size, cfg.dpo.get("log_prob_forward_micro_batch_size", 1))
        samples = [data[index] for index in indices[group.rank() :: group.size()].tolist()]
        count = math.ceil(len(indices) / group.size() / multiple) * multiple
        filler = {**data[int(indices[0])], "filler": True}
        return samples + [filler] * (count - len(samples))

    def _score(
        self, model: PreferenceModel, pairs_per_sample: int, data: BuiltInDataset, indices: np.ndarray
    ) -> np.ndarray:
        """Returns, on every rank, the scores of all ``indices`` as ``[samples, pairs_per_sample, 2, 2]``."""
        group = parallel_state.get_data_parallel_group()
        local_scores = model.score(self.collate(self.local_samples(data, indices)), pairs_per_sample)
        # Each rank fills in its own rows and leaves the rest zero, so an all-reduce gathers them.
        scores = local_scores.new_zeros(len(indices), *local_scores.shape[1:])
        local_rows = scores[group.rank() :: group.size()]
        local_rows.copy_(local_scores[: len(local_rows)])
        all_reduce(scores, group)
        all_reduce(scores, parallel_state.get_pipeline_model_parallel_group())
        return scores.cpu().numpy()


def training_batches_to_score(loader: Any, steps: int, left_in_epoch: int, world: World) -> ScoringRequest:
    """Returns the samples of the next ``steps``, or all samples if the run goes on into another epoch."""
    sampler = copy.copy(loader.batch_sampler)
    reaches_next_epoch = steps > left_in_epoch
    # At least the first step is scored in training's own batches, so that its margins are exactly zero.
    exact_steps = min(1, left_in_epoch) if reaches_next_epoch else steps
    local_batches = list(islice(sampler, exact_steps))
    by_rank = dict(world.gather((parallel_state.get_data_parallel_rank(), local_batches)))
    # Interleave the ranks, so that `BatchBuilder.local_samples` gives each the samples that it will train on.
    batches = [np.array(step).T.flatten() for step in zip(*by_rank.values(), strict=True)]
    if reaches_next_epoch:
        batches += in_batches(np.arange(len(loader.dataset)), sampler.global_batch_size)
    return ScoringRequest(loader.dataset, batches)
