"""Greedy decoding with a KV cache, on a native model that is sharded as it is for training.

Each data-parallel and context-parallel rank is a replica here, with its own share of the prompts. All replicas make as
many passes, if only of padding, since expert parallelism and the all-gather of new weights need every one of them.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from megatron.core import parallel_state

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.cached_attention import Span
from nemo_mwpo.backends.out_of_memory import is_out_of_memory
from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.engine.loaded_model import CannotReply
from nemo_mwpo.engine.native.cached_pipeline import CachedPipeline, Pass
from nemo_mwpo.engine.native.gpt import PackGPT
from nemo_mwpo.runs.stopping import largest


def decode(
    chunks: Sequence[PackGPT],
    prompts: Sequence[np.ndarray],
    limit: int,
    stops: Collection[int],
    micro_batch_tokens: int | None,
) -> list[list[int]]:
    """Returns ``limit`` tokens after each prompt, or fewer once every reply has a stop token.

    The prompts must be sorted by length, longest first. Raises `CannotReply` if the KV cache does not fit in memory.
    """
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    mine = slice(group.rank(), None, group.size())
    pipeline = CachedPipeline(chunks, prompts[mine])
    lengths = [len(prompt) for prompt in prompts]
    size = _pass_size(lengths[0], micro_batch_tokens, chunks[0].config.context_parallel_size)
    _allocate_cache(pipeline, lengths[0], limit, size)

    passes = prefill_passes(lengths[mine], size)
    most = len(prefill_passes(lengths[:: group.size()], size))  # The first replica has the longest of each round.
    pipeline.run([*passes, *[[]] * (most - len(passes))])

    steps: list[np.ndarray] = []
    has_stopped = np.zeros(len(prompts), bool)
    while len(steps) < limit and not has_stopped.all():
        tokens = _next_tokens(pipeline, mine, len(prompts))
        for sequence, token in zip(pipeline.sequences, tokens[mine].tolist(), strict=True):
            sequence.append(token)
        has_stopped |= np.isin(tokens, list(stops))
        steps.append(tokens)
    return np.stack(steps, 1).tolist()


def prefill_passes(lengths: Sequence[int], size: int) -> list[Pass]:
    """Lays prompts of ``lengths`` end to end, and cuts them into passes of ``size`` tokens.

    A prompt's last token is left out, since it is the input of the first decoding step.
    """
    passes: list[list[Span]] = []
    room = 0
    for row, length in enumerate(lengths):
        start = 0
        while start < length - 1:
            if not room:
                passes.append([])
                room = size
            stop = min(start + room, length - 1)
            passes[-1].append(Span(row, start, stop))
            room -= stop - start
            start = stop
    return list(passes)


def _pass_size(longest: int, micro_batch_tokens: int | None, context: int) -> int:
    """Returns the tokens in a prefill pass: as many as a rank has of a micro-batch.

    A micro-batch grows to hold a long prompt. A pass grows with it only to the device's usual size, since a larger one
    is no faster, and leaves the pipeline fewer passes to overlap.
    """
    usual = current_backend().micro_batches.usual
    return max(1, (micro_batch_tokens or usual) // context, min(longest // context, usual))


def _allocate_cache(pipeline: CachedPipeline, longest: int, limit: int, size: int) -> None:
    """Allocates the KV cache, or raises `CannotReply` on all ranks if any has no room for it and a pass of ``size``.

    That training fits proves nothing: with recomputation it keeps no keys, and context parallelism splits the rest.
    """
    pipeline.run([[]])  # This shows the cache the layers' shapes.
    config, experts = pipeline.config, pipeline.chunks[0].architecture.experts
    rows, length = len(pipeline.sequences), max(pipeline.prompt_lengths, default=0) + limit
    layer_bytes = [rows * length * token_bytes for token_bytes in pipeline.cache.token_bytes()]
    # A pass holds the activations of one layer, and up to three copies' worth of that layer's cache.
    hidden_states = 4 + (3 * experts.per_token if experts else 0)
    width = hidden_states * config.hidden_size + 3 * config.ffn_hidden_size // config.tensor_model_parallel_size
    tokens = min(size, sum(pipeline.prompt_lengths))
    working = tokens * width * config.params_dtype.itemsize + 3 * max(layer_bytes, default=0)
    needed = 0
    try:
        pipeline.cache.allocate(rows, length)
        pipeline.states.allocate(rows)
        torch.empty(working, dtype=torch.uint8, device=current_backend().device)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        pipeline.cache.allocate(0, 0)  # The collective below needs a little memory too.
        pipeline.states.allocate(0)
        needed = sum(layer_bytes) + rows * pipeline.states.row_bytes() + working
    if needed := largest(needed):
        raise CannotReply(
            f"Replies of {limit:,} tokens to prompts of up to {longest:,} need {needed / 2**30:,.1f} GiB on one device "
            "for their KV cache, and less is free. To get them, lower train.sample_tokens, or split the cache: raise "
            "parallel.pipeline, or parallel.tensor up to the number of key-value heads."
        )


def _next_tokens(pipeline: CachedPipeline, mine: slice, count: int) -> np.ndarray:
    """Takes one decoding step, and returns the next token of all ``count`` prompts. This replica's are ``mine``."""
    spans = [Span(row, len(sequence) - 1, len(sequence)) for row, sequence in enumerate(pipeline.sequences)]
    hidden = pipeline.run([spans])
    tokens = torch.zeros(count, dtype=torch.int64, device=current_backend().device)
    if hidden is not None:
        best = pipeline.chunks[-1].argmax(hidden)
        # One rank of each replica decides, so that rounding cannot make the ranks stop at different steps.
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            tokens[mine] = best[: len(spans)]
    return all_reduce(tokens, torch.distributed.group.WORLD).cpu().numpy()
