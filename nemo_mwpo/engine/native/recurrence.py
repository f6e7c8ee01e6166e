"""A recurrent layer over a pack's prefix tree: Qwen's gated delta net, or Mamba-2.

Groups of heads are independent of each other. So tensor parallelism splits them, and so does context parallelism, for
which an all-to-all gives each rank all tokens of some groups.
"""

from typing import cast

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import silu, softplus

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.recurrence.convolution import convolve_edges
from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs, scan_edges
from nemo_mwpo.backends.kernels.recurrence.state_cache import Memory
from nemo_mwpo.backends.kernels.routing import Reorder, inverse_of
from nemo_mwpo.engine.native.linear import parallel_linear
from nemo_mwpo.engine.native.pack_params import PackParams
from nemo_mwpo.models.native.features import Recurrence


class RecurrentMixer(torch.nn.Module):
    """Projects, convolves, scans, gates and projects back. Each fused weight holds one group after another."""

    def __init__(self, config: TransformerConfig, spec: Recurrence, layer: int) -> None:
        super().__init__()
        self.spec = spec
        self.layer = layer
        self.epsilon = config.layernorm_epsilon
        ranks = config.tensor_model_parallel_size
        self.groups = spec.groups // ranks  # on this rank
        self.sizes = {name: count // spec.groups for name, count in spec.projected.items()}  # in each group
        channels, values = sum(spec.convolved.values()) // ranks, spec.convolved["v"]

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

        self.in_proj = parallel_linear(config, config.hidden_size, sum(spec.projected.values()), False, column=True)
        self.conv_weight = parameter(channels, 1, spec.taps)
        self.conv_bias = parameter(channels) if spec.conv_bias else None
        self.dt_bias = parameter(spec.heads // ranks)
        self.A_log = parameter(spec.heads // ranks)
        self.D = None if spec.is_delta else parameter(spec.heads // ranks)
        self.norm_weight = parameter(spec.value_size if spec.is_delta else values // ranks)
        self.out_proj = parallel_linear(config, values, config.hidden_size, False, column=False)

    def forward(self, hidden: Tensor, pack: PackParams) -> Tensor:
        """Takes and returns ``[tokens, 1, hidden]``."""
        projected = self.in_proj(hidden)[0][:, 0].unflatten(1, (self.groups, -1))
        if pack.states:
            mixed = pack.states.mix(self.layer, self._mix, projected)
        else:
            mixed = self._mix_tree(projected, cast(Edges, pack.edges))
        return self.out_proj(mixed.flatten(1)[:, None])[0]

    def _mix_tree(self, projected: Tensor, edges: Edges) -> Tensor:
        """Takes and returns this context-parallel rank's part of a pack, ``[tokens, groups, channels]``."""
        group = parallel_state.get_context_parallel_group()
        ranks = group.size()
        if ranks > 1:
            projected = projected.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1)
            projected = tensor_parallel.all_to_all(group, projected)
        mixed, _ = self._mix(projected, edges, None, group.rank())
        if ranks > 1:
            mixed = tensor_parallel.all_to_all(group, mixed).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)
        return mixed

    def _mix(self, projected: Tensor, edges: Edges, memory: Memory | None, share: int = 0) -> tuple[Tensor, Memory]:
        """Is a `Mixer` of ``[tokens, groups, channels]``. ``share`` says which groups, if it has only some."""
        spec, sizes, backend = self.spec, self.sizes, current_backend()
        shares = self.groups // projected.size(1)

        def own(parameter: Tensor) -> Tensor:
            return parameter.chunk(shares)[share]

        query_key_value = [sizes[name] for name in spec.convolved]
        scalars = sizes.get("b", 0) + sizes["a"]
        inputs, gate, scalar_inputs = projected.split([sum(query_key_value), sizes["z"], scalars], 2)
        bias = None if self.conv_bias is None else own(self.conv_bias)
        histories, states = memory or (None, None)
        (query, key, value), histories = convolve_edges(
            inputs, own(self.conv_weight)[:, 0], bias, edges, histories, query_key_value, backend.scan_block
        )
        value = value.view(len(value), -1, spec.value_size)  # [tokens, heads, value size]

        order, inverse = edges.cached(_orders)
        scalar_inputs = Reorder.apply(scalar_inputs, order, inverse)
        step = softplus(scalar_inputs[..., -sizes["a"] :].flatten(1).float() + own(self.dt_bias))  # [tokens, heads]
        if spec.step_limits:
            step = step.clamp(*spec.step_limits)
        strength = scalar_inputs[..., : sizes["b"]].flatten(1).float().sigmoid() if spec.is_delta else step
        scan_inputs = ScanInputs(query, key, value, -own(self.A_log).float().exp() * step, strength)
        kernel = backend.scan_kernel(scan_inputs, spec.is_delta)
        output, states = scan_edges(kernel, scan_inputs, edges, states, spec.is_delta)

        if self.D is None:
            # All heads share this weight, so each tensor-parallel rank computes only a part of its gradient.
            weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight)
            output = backend.rms_norm(output, weight, self.epsilon)
            output = Reorder.apply(output, inverse, order).view(gate.shape) * silu(gate)
        else:  # Mamba-2 adds the values, gates first, and normalises each group.
            output = torch.addcmul(output, value, own(self.D)[:, None])
            output = Reorder.apply(output, inverse, order).view(gate.shape) * silu(gate)
            output = backend.rms_norm(output, output.new_ones(sizes["v"]), self.epsilon)
            output = output * own(self.norm_weight).view(-1, sizes["v"])
        return output, Memory(histories, states)


def _orders(edges: Edges) -> tuple[Tensor, Tensor]:
    """Returns the indices that take a pack's tokens to the order of its edges, and back."""
    order = current_backend().put(edges.places)
    return order, inverse_of(order, len(order))
