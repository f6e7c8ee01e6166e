"""Runs a transformers model under FSDP2, where every rank must make as many forward passes as the others."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_mwpo.cluster.world import World
from nemo_mwpo.data.batches.packing import Pack, build_pack
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import Example
from nemo_mwpo.engine.hf.forward import PackForward, unpack
from nemo_mwpo.engine.parallel.fsdp import ShardedModel
from nemo_mwpo.models.hf.generate import generate_greedily


@dataclass(frozen=True)
class ShardedForward:
    """Works as `PackForward`. A rank with less to do than another runs ``filler``, and drops the result."""

    forward: PackForward
    model: ShardedModel
    world: World
    filler: np.ndarray  # a short sequence that the model is known to take

    def __call__(self, pack: Pack) -> Tensor:
        if self.forward.batching == "packed":
            if len(pack.scored):
                return self.model.differentiable_call(partial(self.forward, pack))
            return self._filler_pass()

        sequences = unpack(pack)
        batches = self.forward.batches(sequences)
        passes = max(1, *self.world.gather(len(batches)))
        by_sequence: dict[int, Tensor] = {}
        for batch in batches:
            chosen = [sequences[index] for index in batch]
            values = self.model.differentiable_call(partial(self.forward.of_sequences, chosen))
            by_sequence |= zip(batch, values.split([len(sequence.scored) for sequence in chosen], 1), strict=True)
        fillers = [self._filler_pass() for _ in range(passes - len(batches))]
        return torch.cat([by_sequence[index] for index in range(len(sequences))] + fillers, 1)

    def _filler_pass(self) -> Tensor:
        """Returns values for no token, whose backward pass still goes through the whole model."""
        prompt, response = self.filler[:1], self.filler[1:]
        pack = build_pack(Tree([Example(prompt, response, response[:0])]))
        return self.model.differentiable_call(partial(self.forward, pack))[:, :0]

    def generate(self, prompts: Sequence[np.ndarray], limit: int, stops: Collection[int]) -> list[list[int]]:
        """Generates for this rank's ``prompts``, which may be none, until every rank's replies have stopped."""
        count = len(prompts)
        device = self.forward.model.device
        stop_ids = torch.tensor(sorted(stops), dtype=torch.int64, device=device)
        has_stopped = torch.zeros(count, dtype=torch.bool, device=device)

        def all_have_stopped(tokens: Tensor, scores: object, **unused: object) -> Tensor:
            has_stopped.logical_or_(torch.isin(tokens[:count, -1], stop_ids))
            running = (~has_stopped).sum().int()
            dist.all_reduce(running)
            return (running == 0).expand(len(tokens))

        rows = prompts or [self.filler[:1]]
        replies = self.model.call(partial(generate_greedily, self.forward.model, rows, limit, (), [all_have_stopped]))
        return replies[:count]
