"""Runs forward passes with a KV cache through the pipeline, with each stage at work on a different pass.

Megatron's schedule is not used, since with interleaving it needs a pass for each stage, and a decoding step has one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.cached_attention import KVCache, Span
from nemo_mwpo.backends.kernels.recurrence.state_cache import StateCache
from nemo_mwpo.engine.native.gpt import PackGPT

Pass = Sequence[Span]  # One without spans computes only padding.


class _Work(NamedTuple):
    """One pass through one model chunk."""

    chunk: PackGPT
    spans: Pass


class CachedPipeline:
    """This rank's part of one replica of the model, with the KV cache of the replica's ``prompts``."""

    def __init__(self, chunks: Sequence[PackGPT], prompts: Sequence[np.ndarray]) -> None:
        self.chunks = chunks
        self.config = chunks[0].config
        self.cache = KVCache(current_backend().attend)
        self.states = StateCache()
        self.prompt_lengths = [len(prompt) for prompt in prompts]
        self.sequences: list[list[int]] = [prompt.tolist() for prompt in prompts]  # The caller appends the replies.
        self._group = parallel_state.get_pipeline_model_parallel_group()
        self._shards = self.config.tensor_model_parallel_size if self.config.sequence_parallel else 1

    def run(self, passes: Sequence[Pass]) -> Tensor | None:
        """Adds ``passes`` to the cache. The last stage returns the last one's hidden states, ``[tokens, 1, hidden]``.

        In each turn a stage takes over the work that the stage before it did in the turn before.
        """
        stage, stages = self._group.rank(), self._group.size()
        # After as many passes as there are stages, the first of them has come round for the next chunk.
        turns = [
            _Work(chunk, passes[number]) if number < len(passes) else None
            for first in range(0, len(passes), stages)
            for chunk in self.chunks
            for number in range(first, first + stages)
        ]
        result, outgoing = None, None
        for work in [*[None] * stage, *turns, None]:
            hidden = self._empty_hidden(work.spans) if work else None
            self._exchange(outgoing, hidden if work and not work.chunk.pre_process else None)
            outgoing = None
            if work and hidden is not None:
                output = self._forward(work, hidden)
                result, outgoing = (output, None) if work.chunk.post_process else (None, output)
        return result

    def _forward(self, work: _Work, hidden: Tensor) -> Tensor:
        inputs = np.zeros((3, len(hidden) * self._shards), "i8")  # tokens, positions and their prompts' lengths
        end = 0
        for row, start, stop in work.spans:
            tokens, positions, lengths = inputs[:, end : end + stop - start]
            tokens[:], positions[:] = self.sequences[row][start:stop], np.arange(start, stop)
            lengths[:] = self.prompt_lengths[row]
            end += stop - start
        self.cache.move_to(work.spans)
        self.states.move_to(work.spans)
        return work.chunk.forward_cached(self.cache, self.states, hidden, *inputs).contiguous()

    def _empty_hidden(self, spans: Pass) -> Tensor:
        """Returns room for a pass's hidden states, padded so that the ranks of sequence parallelism have as many."""
        tokens = max(1, sum(span.stop - span.start for span in spans))
        shape = -(-tokens // self._shards), 1, self.config.hidden_size
        return torch.empty(shape, dtype=self.config.params_dtype, device=current_backend().device)

    def _exchange(self, outgoing: Tensor | None, incoming: Tensor | None) -> None:
        """Sends to the next stage while it receives from the previous one. In turn, a ring of stages would deadlock."""
        group = self._group
        messages = [
            dist.P2POp(operation, tensor, dist.get_global_rank(group, (group.rank() + offset) % group.size()), group)
            for operation, tensor, offset in ((dist.isend, outgoing, 1), (dist.irecv, incoming, -1))
            if tensor is not None
        ]
        for request in dist.batch_isend_irecv(messages) if messages else []:
            request.wait()
