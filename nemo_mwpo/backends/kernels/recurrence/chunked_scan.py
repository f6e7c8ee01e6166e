"""The scan in plain torch and float32, for any device. Its time and memory are linear in the tokens.

Within a chunk of tokens it works like attention, in matmuls, and only the state passes from one chunk to the next. The
chunks of a block are prepared together. A block saves only its inputs, and is recomputed in the backward pass.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs
from nemo_mwpo.backends.kernels.upload import upload

CHUNK = 64  # tokens
_NORM_EPSILON = 1e-6
# exp(-40) is far below float32's rounding. Without a limit, decays would become denormal, which CPUs multiply slowly,
# and the masked ones would overflow.
_LOG_LIMIT = 40


def chunked_scan(
    inputs: ScanInputs, lengths: Sequence[int], states: Tensor | None, is_delta: bool, block: int
) -> tuple[Tensor, Tensor]:
    """Is a `ScanKernel` that takes about ``block`` tokens at a time. It pads least if the longest come first."""
    _, heads, value_size = inputs.value.shape
    if states is None:
        states = inputs.log_decay.new_zeros(len(lengths), heads, inputs.key.size(2), value_size)
    batches = list(_batches(lengths, block))
    parts = zip(inputs.split(list(map(sum, batches))), batches, states.split(list(map(len, batches))), strict=True)
    outputs, final_states = zip(*(_scan_batch(*part, is_delta, block) for part in parts), strict=True)
    return torch.cat([output for batch in outputs for output in batch]), torch.cat(final_states)


def _batches(lengths: Sequence[int], block: int) -> Iterator[list[int]]:
    """Yields the lengths of consecutive sequences that fit a block when padded, or of a longer one alone."""
    batch: list[int] = []
    for length in lengths:
        if batch and (len(batch) + 1) * max(*batch, length) > block:
            yield batch
            batch = []
        batch.append(length)
    yield batch


def _scan_batch(
    inputs: ScanInputs, lengths: list[int], states: Tensor, is_delta: bool, block: int
) -> tuple[list[Tensor], Tensor]:
    """Returns the outputs of some sequences, in pieces, and their final states."""
    count, longest = len(lengths), max(lengths)
    places = None
    if min(lengths) < longest:  # A token of zeros leaves the state as it is.
        places = upload(np.flatnonzero(np.arange(longest) < np.array(lengths)[:, None]), states.device)
        inputs = ScanInputs(*(x.new_zeros(count * longest, *x.shape[1:]).index_copy(0, places, x) for x in inputs))
    inputs = ScanInputs(*(x.unflatten(0, (count, longest)) for x in inputs))

    # With a group's heads side by side, one matmul reads or writes all their states.
    states = states.unflatten(1, (inputs.key.size(2), -1)).transpose(2, 3)
    outputs = []
    for part in inputs.split(block, 1):
        output, states = checkpoint(_scan_block, *part, states, is_delta, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output.flatten(0, 1))
    if places is not None:  # Several sequences are always in one block.
        outputs = [outputs[0].index_select(0, places)]
    return outputs, states.transpose(2, 3).flatten(1, 2)


def _scan_block(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor, is_delta: bool
) -> tuple[Tensor, Tensor]:
    """Scans inputs of ``[sequences, tokens, ...]``.

    ``state`` is ``[sequences, groups, key size, heads in a group, value size]``. The inputs are converted to
    ``[chunks, sequences, groups, heads in a group, tokens in a chunk, size]``, with one head for queries and keys.
    """
    _, tokens, groups, key_size = key.shape
    dtype = value.dtype
    query, key, value, log_decay, strength = (
        _in_chunks(x, groups) for x in (query, key, value, log_decay[..., None], strength[..., None])
    )
    if is_delta:
        query, key = _with_length(query, key_size**-0.5), _with_length(key, 1)
    log_decay = log_decay.cumsum(-2)
    since_start, until_end = _decay(log_decay), _decay(log_decay[..., -1:, :] - log_decay)
    between = _decay(log_decay - log_decay.mT)
    scores = (query @ key.mT).tril() * between
    if is_delta:  # What a token writes depends on what the earlier ones of its chunk wrote: a triangular system.
        system = (key @ key.mT).tril(-1) * strength * between
        strength = torch.linalg.solve_triangular(
            system, strength.squeeze(-1).diag_embed(), upper=False, unitriangular=True
        )

    outputs = []
    for q, k, v, weights, from_start, to_end, within in zip(
        query, key, value, strength, since_start, until_end, scores, strict=True
    ):
        written = weights @ torch.addcmul(v, _read(k, state), from_start, value=-1) if is_delta else weights * v
        outputs.append(torch.addcmul(within @ written, _read(q, state), from_start).to(dtype))
        added = k.squeeze(2).mT @ (written * to_end).transpose(2, 3).flatten(3)
        state = torch.addcmul(added.view(state.shape), state, from_start[:, :, None, :, -1])
    return torch.cat([output.flatten(1, 2).transpose(1, 2) for output in outputs], 1)[:, :tokens], state


def _in_chunks(tensor: Tensor, groups: int) -> Tensor:
    """Converts ``[sequences, tokens, heads, size]`` to the form of `_scan_block`, with as little padding as can be."""
    chunks = math.ceil(tensor.size(1) / CHUNK)
    if padding := -tensor.size(1) % chunks:
        tensor = pad(tensor, (0, 0, 0, 0, 0, padding))
    tensor = tensor.unflatten(2, (groups, -1)).unflatten(1, (chunks, -1)).permute(1, 0, 3, 4, 2, 5)
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)


def _with_length(vectors: Tensor, length: float) -> Tensor:
    return vectors * (length * (vectors.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt())


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(-_LOG_LIMIT, _LOG_LIMIT).exp()


def _read(vectors: Tensor, state: Tensor) -> Tensor:
    """Multiplies one chunk's queries or keys with the states of their group's heads."""
    return (vectors.squeeze(2) @ state.flatten(3)).unflatten(3, state.shape[3:]).transpose(2, 3)
