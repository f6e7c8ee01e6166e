"""RoPE, gated activations and RMSNorm, with hand-written backward passes.

They make fewer passes over memory than autograd would, and save less for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from nemo_mwpo.backends.kernels.fusion import fusable

Clamp = tuple[float, float] | None  # (alpha, limit) of gpt-oss's clamped SwiGLU


class RoPE(torch.autograd.Function):
    """Applies RoPE to ``[..., head size]`` heads, in float32.

    ``cos`` and ``sin`` are ``[..., rotary size / 2]``. The first ``rotary size`` channels of a head are rotated, and
    the rest pass through. Each angle rotates one channel from either half of those or, if ``interleaved``, two
    neighbouring channels.
    """

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return rotate(heads, cos, sin, interleaved, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(grad_output, cos, sin, ctx.interleaved, -1), None, None, None


@fusable
def rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: int) -> Tensor:
    """Computes `RoPE`, by the angles if ``direction`` is 1 and by their negatives if it is -1."""
    rotary_size = 2 * cos.size(-1)
    # `axis` has size 2, and holds the two channels that one angle rotates.
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    parts = heads[..., :rotary_size].float().unflatten(-1, shape)
    if torch.compiler.is_compiling():  # Writing to the halves in turn would be two kernels, with a copy between.
        signs = direction * (2 * torch.arange(2, device=heads.device) - 1).view((2,) if interleaved else (2, 1))
        rotated = parts * cos.unsqueeze(axis) + parts.flip(axis) * sin.unsqueeze(axis) * signs
    else:  # In eager mode, broadcasting over a last axis of size 2 is slow.
        rotated = parts * (torch.stack([cos, cos], axis) if interleaved else cos.unsqueeze(axis))
        rotated.select(axis, 0).addcmul_(parts.select(axis, 1), sin, value=-direction)
        rotated.select(axis, 1).addcmul_(parts.select(axis, 0), sin, value=direction)
    rotated = rotated.flatten(-2).to(heads.dtype)
    return rotated if rotary_size == heads.size(-1) else torch.cat([rotated, heads[..., rotary_size:]], -1)


class GatedActivation(torch.autograd.Function):
    """Computes activation(gate) · up, ``[..., size]``, from the concatenated ``[..., 2 × size]`` gate and up.

    The activation is "silu" or "gelu_tanh". "relu2" has no gate, and gives ReLU(up)².
    """

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return gated(gate_up, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        return gated_backward(gate_up, grad_output, ctx.activation), None


class WeightedActivation(torch.autograd.Function):
    """Computes `GatedActivation` on ``[rows, 2 × size]``, times each row's float32 routing weight, ``[rows, 1]``.

    The expert's next layer is linear, so this weights its output, which the backward pass then does not need.
    With ``clamp`` the activation is gate · sigmoid(alpha · gate) · (up + 1), where the gate is first clamped from above
    and up from both sides.
    """

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor, activation: str, clamp: Clamp) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        ctx.activation, ctx.clamp = activation, clamp
        return weighted(gate_up, weights, activation, clamp)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_gate_up, grad_weights = weighted_backward(*ctx.saved_tensors, grad_output, ctx.activation, ctx.clamp)
        return grad_gate_up, grad_weights, None, None


@fusable
def gated(gate_up: Tensor, activation: str) -> Tensor:
    """Computes the forward pass of `GatedActivation`."""
    return _gated(gate_up, activation, None)


@fusable
def gated_backward(gate_up: Tensor, grad_output: Tensor, activation: str) -> Tensor:
    """Returns the ``[..., 2 × size]`` gradient of ``gate_up``."""
    return _gated_backward(gate_up, grad_output, activation, None)


@fusable
def weighted(gate_up: Tensor, weights: Tensor, activation: str, clamp: Clamp) -> Tensor:
    """Computes the forward pass of `WeightedActivation`."""
    return _gated(gate_up, activation, clamp).mul_(weights)


@fusable
def weighted_backward(
    gate_up: Tensor, weights: Tensor, grad_output: Tensor, activation: str, clamp: Clamp
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of ``gate_up`` and ``weights``."""
    grad_weights = _gated(gate_up, activation, clamp).mul_(grad_output).sum(1, keepdim=True, dtype=weights.dtype)
    return _gated_backward(gate_up, grad_output.clone().mul_(weights), activation, clamp), grad_weights


def _gated(gate_up: Tensor, activation: str, clamp: Clamp) -> Tensor:
    if activation == "relu2":
        return gate_up.relu().square_()
    gate, up = gate_up.chunk(2, -1)
    if clamp:
        _, limit = clamp
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit).add_(1)
    return _activate(gate, activation, clamp).mul_(up)


def _gated_backward(gate_up: Tensor, grad_output: Tensor, activation: str, clamp: Clamp) -> Tensor:
    if activation == "relu2":
        return gate_up.relu().mul_(grad_output).mul_(2)
    gate, up = gate_up.chunk(2, -1)
    if clamp:
        alpha, limit = clamp
        clamped_gate, clamped_up = gate.clamp(max=limit), up.clamp(-limit, limit)
        grad_gate = torch.ops.aten.silu_backward((clamped_up + 1).mul_(grad_output), clamped_gate * alpha)
        grad_up = _activate(clamped_gate, activation, clamp).mul_(grad_output)
        # A clamped element has no gradient. The comparisons are in place, since floats multiply faster than bools.
        return torch.cat([grad_gate.mul_(clamped_gate.eq_(gate)), grad_up.mul_(clamped_up.eq_(up))], -1)
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad_output * up, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad_output * up, gate, approximate="tanh")
    grad_up = _activate(gate, activation, clamp).mul_(grad_output)
    return torch.cat([grad_gate, grad_up], -1)


def _activate(gate: Tensor, activation: str, clamp: Clamp) -> Tensor:
    if clamp:
        alpha, _ = clamp
        return (gate * alpha).sigmoid_().mul_(gate)
    return silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")


class RMSNorm(torch.autograd.Function):
    """Normalises ``[..., size]`` hidden states in float32, and multiplies them by a ``[size]`` weight.

    It is for devices on which torch has no fused RMSNorm, and would save two float32 copies of the input.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, inverse_rms = rms_norm(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        grad_hidden, grad_weight = rms_norm_backward(hidden, weight, inverse_rms, grad_output, ctx.needs_input_grad[1])
        return grad_hidden, grad_weight, None


@fusable
def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns the output of `RMSNorm`, and the ``[..., 1]`` inverse root mean square for the backward pass."""
    hidden_fp32 = hidden.to(torch.float32, copy=True)
    mean_square = torch.linalg.vector_norm(hidden_fp32, dim=-1, keepdim=True).square() / hidden_fp32.size(-1)
    inverse_rms = (mean_square + epsilon).rsqrt()
    return hidden_fp32.mul_(inverse_rms).mul_(weight.float()).to(hidden.dtype), inverse_rms


@fusable
def rms_norm_backward(
    hidden: Tensor, weight: Tensor, inverse_rms: Tensor, grad_output: Tensor, weight_needs_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of ``hidden`` and ``weight``."""
    normed = hidden.to(torch.float32, copy=True).mul_(inverse_rms)
    grad = grad_output.to(torch.float32, copy=True)
    grad_times_normed = grad * normed
    weight_fp32 = weight.float()
    grad_weight = grad_times_normed.flatten(0, -2).sum(0).to(weight.dtype) if weight_needs_grad else None
    # The output does not depend on the input's length, so the gradient's component along the input is removed.
    projection = grad_times_normed.mul_(weight_fp32).sum(-1, keepdim=True)
    grad_hidden = grad.mul_(weight_fp32).addcmul_(normed, projection, value=-1 / grad.size(-1)).mul_(inverse_rms)
    return grad_hidden.to(hidden.dtype), grad_weight
