"""Adds LoRA to a model chunk's frozen matrices: y = Wx + scale · BAx. A is called ``down``, and B ``up``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import Module, Parameter, ParameterList
from torch.nn.functional import pad
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.grouped_matmul import ALIGNMENT, GroupedKernel, StackedMatmul
from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.engine.lazy_weights import LazyWeight, owners_of
from nemo_mwpo.engine.loaded_model import LoadedModel
from nemo_mwpo.engine.native.linear import Linear, from_tensor_parallel_region, linear, to_tensor_parallel_region
from nemo_mwpo.engine.native.moe import EXPERT_LINEARS, moe_layers
from nemo_mwpo.engine.parallel.groups import count_once_in_norm, shard_of, tensor_group_of
from nemo_mwpo.models.lora.adapter import Target, delta
from nemo_mwpo.models.lora.weights import AdapterWeights, FactorWeights
from nemo_mwpo.models.weight import Kind, Weight
from nemo_mwpo.patches.torch_foreach import largest_magnitudes

_PLAIN_LINEARS = ("Linear", "Conv1D", "FalconLinear")  # transformers' layers that do one matmul and nothing after it
RegionMapping = Callable[[Tensor], Tensor]  # to or from the tensor-parallel region, or the identity


class _LoraParameters(ParameterList):
    """Holds all LoRA parameters of one chunk."""

    def __init__(self) -> None:
        super().__init__()
        self.ups: list[Parameter] = []
        self.is_skipped = False


@contextmanager
def skipping_zero_adapter(chunks: Sequence[Module]) -> Iterator[None]:
    """Skips LoRA's matmuls within this context if every B matrix is zero. Every rank must call this.

    That is so for a new adapter, and therefore while the reference is scored. Use it only without gradients.
    """
    adapters = [child for chunk in chunks for child in chunk.children() if isinstance(child, _LoraParameters)]
    if adapters:
        ups = [torch.zeros(1, device=current_backend().device)]  # in case this rank has no B matrix
        ups += [up for adapter in adapters for up in adapter.ups]
        magnitude = torch.stack([largest.float() for largest in largest_magnitudes(ups)]).sum()
        is_zero = not all_reduce(magnitude, torch.distributed.group.WORLD)
        for adapter in adapters:
            adapter.is_skipped = is_zero
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.is_skipped = False


def add_lora(
    model: LoadedModel, chunk: Module, bases: Sequence[tuple[Weight, Parameter]], adapter: AdapterWeights
) -> Iterator[tuple[Weight, Parameter]]:
    """Freezes ``chunk``, adds LoRA to those of ``bases`` that the adapter targets, and yields the new parameters."""
    config = model.config
    device = current_backend().device
    chunk.requires_grad_(False)
    owners = owners_of(chunk)
    added = _LoraParameters()
    chunk.add_module("lora", added)
    for base, frozen in bases:
        # A fused matrix, such as QKV, has one A and one B for each of its targets.
        factors = adapter.by_base.get(base.name)
        if not factors:
            continue
        shard = shard_of(base)
        weights = [factor.down for factor in factors] + [factor.up for factor in factors]
        parameters = [Parameter(adapter.read(weight, *shard).to(device, frozen.dtype, copy=True)) for weight in weights]
        downs, ups = parameters[: len(factors)], parameters[len(factors) :]
        added.ups += ups

        module, name = owners[frozen]
        if model.has_parallel_linears:
            rows = _output_rows(base, factors, shard)
            mappings = _region_mappings(module, base, config)
            module.register_forward_hook(_LoraHook(added, factors, downs, ups, rows, *mappings))
        elif type(module).__name__ in _PLAIN_LINEARS:
            module.register_forward_hook(_LoraHook(added, factors, downs, ups, None, _identity, _identity))
        else:
            register_parametrization(module, name, _MergedWeight(factors[0].target, *parameters), unsafe=True)

        is_in_region = isinstance(module, Linear) and not module.is_replicated
        for weight, parameter in zip(weights, parameters, strict=True):
            count_once_in_norm(weight, parameter)
            # These flags tell Megatron over which ranks to reduce the gradient.
            is_sharded = weight.split_dimension is not None
            vars(parameter)["sequence_parallel"] = config.sequence_parallel and not (is_sharded or is_in_region)
            vars(parameter)["allreduce"] = getattr(frozen, "allreduce", True)
            added.append(parameter)
            yield weight, parameter
    _group_expert_adapters(chunk)


def _group_expert_adapters(chunk: Module) -> None:
    """Lets each MoE layer apply its experts' adapters with grouped matmuls, if they all have the same form."""
    for moe in moe_layers([chunk]):
        for name in EXPERT_LINEARS:
            linears = moe.linears(name)
            hooks = [hook for layer in linears for hook in layer._forward_hooks.values() if isinstance(hook, _LoraHook)]
            if len(hooks) == len(linears) and all(map(hooks[0].has_form_of, hooks)):
                moe.grouped_adapters[name] = partial(_add_grouped_lora, hooks)


class _LoraHook:
    """A forward hook that adds LoRA to a linear layer's output, with two matmuls for all of the layer's targets."""

    def __init__(
        self,
        owner: _LoraParameters,
        factors: Sequence[FactorWeights],
        downs: list[Parameter],
        ups: list[Parameter],
        rows: Tensor | None,
        map_low_rank: RegionMapping,
        map_replicated: RegionMapping,
    ) -> None:
        """Takes ``rows`` from `_output_rows`, and the two mappings from `_region_mappings`."""
        self.owner = owner
        self.downs = downs
        self.ups = ups
        self.host_rows = rows
        self.rows = None if rows is None else rows.to(current_backend().device)
        self.map_low_rank = map_low_rank
        self.map_replicated = map_replicated
        self.is_up_sharded = factors[0].up.split_dimension is not None
        self.ranks = [factor.target.rank for factor in factors]
        self.host_scales = [factor.target.scale for factor in factors for _ in range(factor.target.rank)]
        self.scales = current_backend().put(torch.tensor(self.host_scales))  # [total rank]

    def __call__(self, module: Module, inputs: tuple[Tensor], result: Tensor | tuple[Tensor, None]) -> object:
        if self.owner.is_skipped:
            return None
        output = result[0] if isinstance(result, tuple) else result
        downs, ups = ([matrix.flatten(0, -2) for matrix in matrices] for matrices in (self.downs, self.ups))
        down, up = self.fused_factors(downs, ups, output.size(-1))
        low_rank = (self.map_low_rank(linear(inputs[0], down)) * self.scales).to(output.dtype)
        output = _AddMatmul.apply(output, low_rank, up)
        return (output, None) if isinstance(result, tuple) else output

    def has_form_of(self, other: "_LoraHook") -> bool:
        """Returns whether two hooks of a native model adapt the same outputs, with the same ranks and scales."""
        assert self.host_rows is not None and other.host_rows is not None
        has_same_targets = self.ranks == other.ranks and self.host_scales == other.host_scales
        return has_same_targets and self.host_rows.equal(other.host_rows)

    def fused_factors(
        self, downs: list[Tensor], ups: list[Tensor], outputs: int, rank_multiple: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Returns one A, ``[..., total rank, inputs]``, and one B, ``[..., outputs, total rank]``, for all targets.

        Zeros pad the total rank to a multiple of ``rank_multiple``.
        """
        if len(ups) == 1:
            down, up = downs[0], ups[0]
        else:  # B is block-diagonal.
            bounds = [0, *accumulate(self.ranks)]
            blocks = [
                pad(up, (start, bounds[-1] - end)) for up, (start, end) in zip(ups, pairwise(bounds), strict=True)
            ]
            down, up = torch.cat(downs, -2), torch.cat(blocks, -2)
        if self.rows is not None and (len(ups) > 1 or up.size(-2) < outputs):
            up = up.new_zeros(*up.shape[:-2], outputs, up.size(-1)).index_copy(-2, self.rows, up)
        if padding := -up.size(-1) % rank_multiple:
            down, up = pad(down, (0, 0, 0, padding)), pad(up, (0, padding))
        if self.is_up_sharded:
            return self.map_replicated(down), up
        return down, self.map_replicated(up)


def _add_grouped_lora(
    hooks: Sequence[_LoraHook], kernel: GroupedKernel, rows: Tensor, ends: Tensor, output: Tensor
) -> Tensor:
    """Implements `GroupedAdapter`: it does the work of all the experts' ``hooks`` with two grouped matmuls."""
    first, outputs = hooks[0], output.size(1)
    if first.owner.is_skipped:
        return output

    def lora(rows: Tensor) -> Tensor:
        downs = [torch.stack(matrices) for matrices in zip(*(hook.downs for hook in hooks), strict=True)]
        ups = [torch.stack(matrices) for matrices in zip(*(hook.ups for hook in hooks), strict=True)]
        down, up = first.fused_factors(downs, ups, outputs, rank_multiple=ALIGNMENT)
        scales = pad(first.scales, (0, up.size(-1) - len(first.scales)))
        low_rank = (StackedMatmul.apply(kernel, rows, ends, down) * scales).to(rows.dtype)
        return StackedMatmul.apply(kernel, low_rank, ends, up)

    # Otherwise each micro-batch in flight would keep its own stacked copy of the adapters.
    return output + checkpoint(lora, rows, use_reentrant=False, preserve_rng_state=False)


class _AddMatmul(torch.autograd.Function):
    """Adds ``low_rank @ up.T`` to ``output`` in place, which is safe since no backward pass has saved ``output``.

    Autograd would refuse a plain ``addmm_``, because the output of Megatron's linear layers may be a view.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, low_rank: Tensor, up: Tensor) -> Tensor:
        low_rank = low_rank.flatten(0, -2)  # [tokens, total rank]
        ctx.save_for_backward(low_rank, up)
        if current_backend().matmul_dtype(output.dtype) != output.dtype:
            return linear(low_rank, up, output.flatten(0, -2)).view(output.shape)
        output = output.detach().contiguous()
        output.flatten(0, -2).addmm_(low_rank, up.T)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low_rank, up = ctx.saved_tensors
        low_rank_grad = linear(gradient, up.T)
        # Megatron's all-reduce would leave a non-contiguous gradient unreduced.
        up_grad = linear(low_rank.T, gradient.flatten(0, -2).T).T.contiguous()
        return gradient, low_rank_grad, up_grad


class _MergedWeight(Module):
    """Parametrizes a weight as W + scale · BA, where no plain linear layer owns it, as with stacked experts."""

    def __init__(self, target: Target, down: Parameter, up: Parameter) -> None:
        super().__init__()
        self.target = target
        self.factors = down, up

    def forward(self, frozen: Tensor) -> Tensor:
        if isinstance(frozen, LazyWeight):
            return _MergeLazily.apply(frozen, self.target, *self.factors)
        return frozen + delta(self.target, *self.factors)


class _MergeLazily(torch.autograd.Function):
    """Returns W + scale · BA as a `LazyWeight`. Autograd would keep a plain sum, which is as large as W in 16 bits."""

    @staticmethod
    def forward(ctx: Any, frozen: LazyWeight, target: Target, down: Tensor, up: Tensor) -> Tensor:
        ctx.target = target
        ctx.save_for_backward(down, up)
        down, up = down.detach(), up.detach()

        def merge(*expert: int) -> Tensor:
            return frozen.compute(*expert).add_(delta(target, down[expert], up[expert]))

        return LazyWeight(frozen.like, frozen.device, merge, frozen.is_stack)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor]:
        down, up = ctx.saved_tensors
        gradient = ctx.target.parameter.oriented(gradient)  # [experts, outputs, inputs]
        return None, None, ctx.target.scale * up.mT @ gradient, ctx.target.scale * (gradient @ down.mT)


def _region_mappings(module: Module, base: Weight, config: TransformerConfig) -> tuple[RegionMapping, RegionMapping]:
    """Returns the mappings for the low-rank activations Ax, and for whichever of A and B is replicated."""
    if not isinstance(module, Linear):  # Megatron's parallel layers cross the region's boundary, and so must LoRA.
        mapping = from_tensor_parallel_region if base.kind is Kind.ROW_PARALLEL else to_tensor_parallel_region
        return partial(mapping, config), _identity
    if module.is_replicated:
        return _identity, _identity
    # An expert is inside the region, where each rank computes only a part of the replicated factor's gradient.
    return _identity, partial(tensor_parallel.copy_to_tensor_model_parallel_region, group=tensor_group_of(base))


def _output_rows(base: Weight, factors: Sequence[FactorWeights], shard: tuple[int, int]) -> Tensor:
    """Returns, for each row of the B matrices in turn, its index among this rank's outputs of ``base``."""
    if base.kind is Kind.ROW_PARALLEL:
        return torch.arange(factors[0].target.parameter.sizes[1])
    # Label each output with the index of its factors, and shard the labels as the weight is sharded.
    factor_of = {part: index for index, factor in enumerate(factors) for part in factor.rows}
    part_labels = {part: torch.full(shape[:1], factor_of.get(part, -1)) for part, shape in base.parts.items()}
    labels = base.shard(part_labels, *shard)
    return torch.cat([(labels == index).nonzero()[:, 0] for index in range(len(factors))])


def _identity(tensor: Tensor) -> Tensor:
    return tensor
