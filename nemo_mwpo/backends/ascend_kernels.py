"""torch-npu's fused operators, behind the signatures of the plain functions that they replace."""

import functools
import itertools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels import elementwise
from nemo_mwpo.backends.kernels.elementwise import Clamp
from nemo_mwpo.backends.kernels.segments import Segments
from nemo_mwpo.errors import UserError

_SEGMENTS_PER_CALL = 1000
_MASK_SIZE = 2048  # The operator takes a compressed causal mask of this size, whatever the lengths.
_BOTTOM_RIGHT_CAUSAL = 3  # A value of the operator's sparse_mode.
_ROPE_HEAD_LIMIT, _ROPE_SIZE_LIMIT = 1000, 896  # npu_rotary_mul takes fewer heads, and smaller ones.
# The arguments of npu_grouped_matmul that give one output, when the groups divide the rows or the summed axis.
# MindSpeed trains with the second, which torch-npu's own documentation leaves out. The self-check covers both.
_GROUPS_OF_ROWS, _GROUPS_OF_TERMS = {"group_type": 0, "split_item": 2}, {"group_type": 2, "split_item": 3}


def torch_npu() -> ModuleType:
    """Imports torch-npu, or says why it does not load."""
    try:
        return import_module("torch_npu")
    except Exception as error:  # torch-npu raises several kinds of exception when CANN is missing.
        raise UserError(
            f"torch-npu is installed, but does not load ({str(error).strip().splitlines()[0]}). It needs the CANN "
            "toolkit: install that and source its set_env.sh. Or choose another device, as in backend=cpu."
        ) from error


def fusion_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, sinks: object = None) -> Tensor:
    """Implements `Kernel` with ``npu_fusion_attention``, which takes a limited number of segments in one call."""
    query_lengths, key_lengths = segments.query_lengths, segments.key_lengths
    chunks = [slice(start, start + _SEGMENTS_PER_CALL) for start in range(0, len(query_lengths), _SEGMENTS_PER_CALL)]
    queries = query.split([sum(query_lengths[chunk]) for chunk in chunks])
    keys, values = (tensor.split([sum(key_lengths[chunk]) for chunk in chunks]) for tensor in (key, value))
    outputs = []
    for chunk, *inputs in zip(chunks, queries, keys, values, strict=True):
        output = torch_npu().npu_fusion_attention(
            *(tensor.contiguous() for tensor in inputs),
            query.size(1),
            "TND",  # [tokens, heads, head size]
            atten_mask=_causal_mask(query.device),  # Without it the operator is silently not causal.
            scale=segments.scale_for(query),
            keep_prob=1 - segments.dropout,
            actual_seq_qlen=list(itertools.accumulate(query_lengths[chunk])),
            actual_seq_kvlen=list(itertools.accumulate(key_lengths[chunk])),
            sparse_mode=_BOTTOM_RIGHT_CAUSAL,
        )[0]
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """Returns a square mask that is True where a key comes after the query."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool).triu(1).to(device)


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Implements `GroupedKernel`."""
    groups = _GROUPS_OF_ROWS if right.dim() == 3 else _GROUPS_OF_TERMS
    return torch_npu().npu_grouped_matmul([left], [right], group_list=ends.long(), group_list_type=0, **groups)[0]


# Each function below returns None for arguments that its operator does not take.


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: int) -> Tensor | None:
    """The operator wants the angles in the heads' dtype, to which transformers and Megatron round them too."""
    size = 2 * cos.size(-1)
    if heads.dim() != 3 or heads.size(1) >= _ROPE_HEAD_LIMIT or size >= _ROPE_SIZE_LIMIT:
        return None
    angles = (x.to(heads.dtype) for x in (cos, direction * sin))
    cos, sin = (torch.stack([x, x], -1 if interleaved else -2).flatten(-2)[None] for x in angles)
    mode = "interleave" if interleaved else "half"
    rotated = torch_npu().npu_rotary_mul(heads[None, ..., :size], cos, sin, mode)[0]
    return rotated if size == heads.size(-1) else torch.cat([rotated, heads[..., size:]], -1)


def _gated(gate_up: Tensor, activation: str) -> Tensor | None:
    return torch_npu().npu_swiglu(gate_up, -1) if activation == "silu" else None


def _gated_backward(gate_up: Tensor, grad_output: Tensor, activation: str) -> Tensor | None:
    return torch_npu().npu_swiglu_backward(grad_output, gate_up, -1) if activation == "silu" else None


def _weighted(gate_up: Tensor, weights: Tensor, activation: str, clamp: Clamp) -> Tensor | None:
    output = None if clamp else _gated(gate_up, activation)
    return None if output is None else output.mul_(weights)


def _weighted_backward(
    gate_up: Tensor, weights: Tensor, grad_output: Tensor, activation: str, clamp: Clamp
) -> tuple[Tensor | None, Tensor] | None:
    output = None if clamp else _gated(gate_up, activation)
    if output is None:
        return None
    grad_weights = output.mul_(grad_output).sum(1, keepdim=True, dtype=weights.dtype)
    return _gated_backward(gate_up, grad_output.clone().mul_(weights), activation), grad_weights


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor] | None:
    return torch_npu().npu_rms_norm(hidden, weight, epsilon) if weight.dtype == hidden.dtype else None


def _rms_norm_backward(
    hidden: Tensor, weight: Tensor, inverse_rms: Tensor, grad_output: Tensor, weight_needs_grad: bool
) -> tuple[Tensor, Tensor | None] | None:
    if weight.dtype != hidden.dtype:
        return None
    grad_hidden, grad_weight = torch_npu().npu_rms_norm_backward(grad_output, hidden, weight, inverse_rms)
    return grad_hidden, grad_weight.to(weight.dtype) if weight_needs_grad else None


ELEMENTWISE: dict[Callable[..., Any], Callable[..., Any]] = {
    elementwise.rotate: _rotate,
    elementwise.gated: _gated,
    elementwise.gated_backward: _gated_backward,
    elementwise.weighted: _weighted,
    elementwise.weighted_backward: _weighted_backward,
    elementwise.rms_norm: _rms_norm,
    elementwise.rms_norm_backward: _rms_norm_backward,
}
