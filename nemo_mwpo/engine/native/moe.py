"""A dropless MoE layer with expert parallelism.

Megatron's own layer permutes tokens through a mask of tokens × experts, and supports tensor parallelism only together
with sequence parallelism.
"""

from collections.abc import Callable, Iterable
from typing import cast

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import Identity, Module, ModuleDict, Parameter
from torch.nn.functional import pad

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.elementwise import WeightedActivation
from nemo_mwpo.backends.kernels.grouped_matmul import GroupedKernel, GroupedMatmul
from nemo_mwpo.backends.kernels.routing import SelectRows
from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.cluster.world import World
from nemo_mwpo.engine.lazy_weights import LazyWeight
from nemo_mwpo.engine.native.dispatcher import Dispatcher
from nemo_mwpo.engine.native.linear import Linear, linear
from nemo_mwpo.engine.native.mlp import FeedForward
from nemo_mwpo.engine.native.pack_params import PackParams
from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.features import Experts

EXPERT_LINEARS = ("linear_fc1", "linear_fc2")
# Takes a kernel, the rows, each expert's end among them, and the experts' outputs. Returns those with LoRA's added.
GroupedAdapter = Callable[[GroupedKernel, Tensor, Tensor, Tensor], Tensor]


class _Expert(Module):
    """Holds this expert-tensor rank's shard of one expert's weights."""

    def __init__(self, config: TransformerConfig, model: Architecture, size: int, bias: bool) -> None:
        super().__init__()
        inputs = model.expert_latent_size or model.hidden_size
        self.linear_fc1 = Linear(config, inputs, 2 * size if model.is_gated else size, bias, is_replicated=False)
        self.linear_fc2 = Linear(config, size, inputs, bias, is_replicated=False)


class MoELayer(Module):
    """Routes each token to its top-k experts and sums their weighted outputs, plus any shared expert's."""

    routing_bias: Tensor  # [experts]: DeepSeek's e_score_correction_bias, which affects only the top-k choice
    load: Tensor  # [experts]: the tokens routed to each, counted in passes with gradients

    def __init__(self, config: TransformerConfig, model: Architecture, spec: Experts) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.spec = spec
        self.has_bias = spec.clamp is not None  # Only gpt-oss has biases, and only it has a clamp.
        group = parallel_state.get_expert_model_parallel_group()
        self.shards = parallel_state.get_expert_tensor_parallel_world_size()  # of each expert
        local_count = spec.count // group.size()
        shard_size = spec.size // self.shards
        local_indices = range(group.rank() * local_count, (group.rank() + 1) * local_count)
        # Megatron fills its buffers from the last parameter to the first, so this puts the experts there in order.
        self.experts = ModuleDict(
            {str(index): _Expert(config, model, shard_size, self.has_bias) for index in reversed(local_indices)}
        )
        for parameter in self.experts.parameters():
            # With False, Megatron reduces the gradient only over the ranks that hold this expert.
            vars(parameter)["allreduce"] = group.size() == 1 and self.shards == config.tensor_model_parallel_size
        self.grouped_kernel: GroupedKernel | None = None  # `choose_matmuls` sets it. None means a loop.
        self.grouped_adapters: dict[str, GroupedAdapter] = {}  # by the names in `EXPERT_LINEARS`
        self.router = Linear(config, model.hidden_size, spec.count, self.has_bias)
        self.shared_experts = FeedForward(config, model, spec.shared_size, bias=False) if spec.shared_size else None
        self.shared_gate = Linear(config, model.hidden_size, 1, bias=False) if spec.shared_gate else None
        latent = model.expert_latent_size
        self.to_latent = Linear(config, model.hidden_size, latent, bias=False) if latent else Identity()
        self.from_latent = Linear(config, latent, model.hidden_size, bias=False) if latent else Identity()
        self.expert_scales = None  # Gemma 4 learns a factor for each expert's routing weights.
        if model.experts_beside_mlp:
            self.expert_scales = Parameter(torch.empty(spec.count, dtype=config.params_dtype))
            vars(self.expert_scales)["sequence_parallel"] = config.sequence_parallel  # as for the router
        self.register_buffer("routing_bias", torch.zeros(spec.count))
        self.register_buffer("load", torch.zeros(spec.count, dtype=torch.int64))

    def forward(self, hidden: Tensor, pack: PackParams, router_input: Tensor | None = None) -> Tensor:
        """Takes and returns ``[tokens, 1, hidden]``. By default, the router too reads ``hidden``."""
        weights, top_experts = self._route((hidden if router_input is None else router_input)[:, 0])
        if torch.is_grad_enabled():  # so that a recomputed layer counts once
            self._count_load(top_experts, pack.uses)
        dispatcher = Dispatcher(self.config, top_experts, self.spec.count)
        rows, weights = dispatcher.permute(self.to_latent(hidden)[:, 0], weights)
        shared = self._run_shared_expert(hidden, pack)  # The device computes this while `dispatch` waits.
        rows, weights, counts = dispatcher.dispatch(rows, weights)
        rows = self._run_experts(rows, weights, counts)
        output = self.from_latent(dispatcher.combine(rows)[:, None])
        return output if shared is None else output + shared

    def _route(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's routing weights and its experts' indices, both ``[tokens, top-k]``."""
        spec = self.spec
        logits = self.router(hidden.float())
        if spec.groups:
            scores = logits.sigmoid()
            ranking = _keep_top_groups(scores.detach() + self.routing_bias, *spec.groups)
        else:
            scores = logits.softmax(1)
            ranking = logits.detach()
        top_experts = ranking.topk(spec.per_token).indices
        weights = scores.gather(1, top_experts)
        if spec.normalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales.float()[top_experts]
        return weights * spec.scale, top_experts

    def _count_load(self, top_experts: Tensor, uses: Tensor) -> None:
        """Counts this tensor-parallel rank's share of the pack's tokens, which have ``uses``."""
        rank, ranks = parallel_state.get_tensor_model_parallel_rank(), self.config.tensor_model_parallel_size
        if not self.config.sequence_parallel:
            top_experts = top_experts.tensor_split(ranks)[rank]
        row_uses = uses.tensor_split(ranks)[rank][:, None].expand_as(top_experts)
        self.load.scatter_add_(0, top_experts.flatten(), row_uses.flatten())

    def _run_shared_expert(self, hidden: Tensor, pack: PackParams) -> Tensor | None:
        if self.shared_experts is None:
            return None
        shared = self.shared_experts(hidden, pack)
        return shared if self.shared_gate is None else shared * self.shared_gate(hidden).sigmoid()

    def linears(self, name: str) -> list[Linear]:
        """Returns each local expert's layer of a name in `EXPERT_LINEARS`, in the experts' order."""
        return [getattr(expert, name) for expert in reversed(list(self.experts.values()))]

    def usable_kernel(self) -> GroupedKernel | None:
        """Returns the grouped matmul that this rank could use, if any."""
        for name in EXPERT_LINEARS:
            layers = self.linears(name)
            if name not in self.grouped_adapters and any(layer._forward_hooks for layer in layers):
                return None  # It would skip LoRA's hooks.
            if isinstance(layers[0].weight, LazyWeight):
                return None  # All the experts would be dequantised at once.
        return current_backend().grouped_kernel(self.linears("linear_fc2")[0].weight, len(self.experts))

    def use_kernel(self, kernel: GroupedKernel) -> None:
        """Turns grouped matmuls on. The weights move into one buffer, so that no call has to stack them."""
        self.grouped_kernel = kernel
        for name in EXPERT_LINEARS:
            weights = [layer.weight for layer in self.linears(name)]
            for weight, place in zip(weights, torch.stack([weight.data for weight in weights]), strict=True):
                weight.data = place

    def _run_experts(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Returns the local experts' outputs for ``rows``, ``[rows, hidden]``, times ``weights``, ``[rows, 1]``.

        Each expert takes the next ``counts[i]`` rows. One with none still runs, since the gradient reduction waits for
        every weight.
        """
        kernel = self.grouped_kernel
        if kernel and not len(rows):  # The kernel takes no empty matrix, so each expert gets a row of zeros.
            one_each = (0, 0, 0, len(counts))
            return self._run_experts(pad(rows, one_each), pad(weights, one_each), counts + 1)[:0]
        fc1s, fc2s = map(self.linears, EXPERT_LINEARS)
        if kernel or self.has_bias:
            ends = current_backend().put(counts).cumsum(0, dtype=torch.int32)
        if self.has_bias:
            row_indices = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
            row_experts = torch.searchsorted(ends, row_indices, right=True)
        if kernel:
            fc1_adapter, fc2_adapter = map(self.grouped_adapters.get, EXPERT_LINEARS)
            gate_up = _run_grouped(kernel, fc1s, fc1_adapter, rows, ends)
            if self.has_bias:
                gate_up = gate_up + SelectRows.apply(_biases(fc1s), row_experts)
            outputs = _run_grouped(kernel, fc2s, fc2_adapter, self._activate(gate_up, weights), ends)
        else:
            sizes = counts.tolist()
            outputs = torch.cat(list(map(self._run_one_expert, fc1s, fc2s, rows.split(sizes), weights.split(sizes))))
        return self._add_biases(outputs, _biases(fc2s), weights, row_experts) if self.has_bias else outputs

    def _run_one_expert(self, fc1: Linear, fc2: Linear, rows: Tensor, weights: Tensor) -> Tensor:
        count = len(rows)
        padding = -count % current_backend().row_multiple
        if padding:
            rows, weights = pad(rows, (0, 0, 0, padding)), pad(weights, (0, 0, 0, padding))
        output = fc2(self._activate(fc1(rows), weights), with_bias=False)
        return output[:count] if padding else output

    def _activate(self, gate_up: Tensor, weights: Tensor) -> Tensor:
        return WeightedActivation.apply(gate_up, weights, self.model.activation, self.spec.clamp)

    def _add_biases(self, outputs: Tensor, biases: Tensor, weights: Tensor, row_experts: Tensor) -> Tensor:
        """Adds each row's expert's bias, times its routing weight. A matmul saves no copy of the bias for each row."""
        # The outputs of an expert's shards are summed later, so each adds only its fraction of the bias. Each has the
        # whole gradient of that sum, though, and so of the bias.
        biases = biases.detach() / self.shards + (biases - biases.detach())
        by_expert = weights * (row_experts[:, None] == torch.arange(len(biases), device=biases.device))
        return linear(by_expert.to(outputs.dtype), biases.T, outputs)


def _run_grouped(
    kernel: GroupedKernel, layers: list[Linear], adapter: GroupedAdapter | None, rows: Tensor, ends: Tensor
) -> Tensor:
    output = GroupedMatmul.apply(kernel, rows, ends, *(layer.weight for layer in layers))
    return adapter(kernel, rows, ends, output) if adapter else output


def _keep_top_groups(scores: Tensor, groups: int, top_groups: int) -> Tensor:
    """Sets ``scores``, ``[tokens, experts]``, to −inf outside each token's best groups of experts, as DeepSeek does."""
    grouped = scores.unflatten(1, (groups, -1))  # [tokens, groups, experts in a group]
    group_scores = grouped.topk(2).values.sum(2)
    best = group_scores.topk(top_groups).indices
    mask = torch.full_like(group_scores, -torch.inf).scatter(1, best, 0)
    return (grouped + mask[..., None]).flatten(1)


def _biases(layers: Iterable[Linear]) -> Tensor:
    return torch.stack([cast(Tensor, layer.bias) for layer in layers])


def moe_layers(modules: Iterable[Module]) -> list[MoELayer]:
    return [part for module in modules for part in module.modules() if isinstance(part, MoELayer)]


def choose_matmuls(modules: Iterable[Module], world: World) -> None:
    """Uses grouped matmuls if every rank can, so that all build the same autograd graph. Every rank must call this."""
    layers = moe_layers(modules)
    kernels = [layer.usable_kernel() for layer in layers]
    if all(world.gather(all(kernels))):
        for layer, kernel in zip(layers, filter(None, kernels), strict=True):
            layer.use_kernel(kernel)


def take_load_imbalance(modules: Iterable[Module]) -> float:
    """Returns the busiest expert's tokens over the mean, in the most uneven layer, and resets the counts.

    Every rank must call this.
    """
    layers = moe_layers(modules)
    worst = torch.ones((), device=current_backend().device)
    if layers:
        loads = torch.stack([layer.load for layer in layers])  # [layers, experts]
        all_reduce(loads, parallel_state.get_tensor_model_parallel_group())
        all_reduce(loads, parallel_state.get_data_parallel_group(with_context_parallel=True))
        worst = (loads.amax(1) / loads.float().mean(1)).max()
        for layer in layers:
            layer.load.zero_()
    return all_reduce(worst, parallel_state.get_pipeline_model_parallel_group(), torch.distributed.ReduceOp.MAX).item()
