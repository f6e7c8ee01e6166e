"""Self-attention over a pack, with context parallelism: grouped-query attention and DeepSeek's MLA."""

from dataclasses import replace

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import Identity

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.kernels.elementwise import RoPE
from nemo_mwpo.backends.norm import Norm
from nemo_mwpo.engine.native.linear import Linear, parallel_linear, to_tensor_parallel_region
from nemo_mwpo.engine.native.pack_params import PackParams
from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.features import KVHeads, Latent

_MLA_NORM_EPSILON = 1e-6  # DeepSeek fixes it, whatever epsilon the model's other norms have.


class _Attention(torch.nn.Module):
    """What both kinds of attention share: RoPE, the attention kernel and the output projection."""

    def __init__(self, config: TransformerConfig, model: Architecture, layer: int, value_size: int) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.layer = layer
        self.is_last = layer == model.layers - 1
        self.window = model.window(layer)
        self.has_rope = layer not in model.layers_without_rope
        self.heads = model.heads // config.tensor_model_parallel_size
        self.sinks = torch.nn.Parameter(torch.empty(self.heads, dtype=config.params_dtype)) if model.sinks else None
        values = model.heads * value_size
        self.linear_proj = parallel_linear(config, values, model.hidden_size, model.has_bias("output"), column=False)

    def apply_rope(self, heads: Tensor, pack: PackParams) -> Tensor:
        """Rotates ``heads``, ``[tokens, heads, head size]``, unless this layer has no RoPE."""
        if not self.has_rope:
            return heads
        full_angles, window_angles = pack.angles
        cos, sin = window_angles if self.window else full_angles
        return RoPE.apply(heads, cos, sin, self.model.rope_in_pairs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pack: PackParams, gate: Tensor | None = None) -> Tensor:
        """Attends on ``[tokens, heads, head size]``, and returns the projected output, ``[tokens, 1, hidden]``.

        The last layer's output has only the rows of `PackParams.last_layer`, if that is set.
        """
        segments = pack.segments
        if self.is_last and pack.last_layer:
            rows, segments = pack.last_layer
            query, gate = query.index_select(0, rows), None if gate is None else gate.index_select(0, rows)
        group = parallel_state.get_context_parallel_group()
        if group.size() > 1 and not pack.cache:
            # Context parallelism all-gathers the keys and values. The backward pass is a reduce-scatter.
            key_value = torch.cat([key, value], dim=2)
            key_value = tensor_parallel.gather_from_sequence_parallel_region(key_value, group=group)
            key, value = key_value.split([key.size(2), value.size(2)], dim=2)
        value = value.contiguous()  # A view would keep its whole base tensor alive until the backward pass.
        model = self.model
        segments = replace(segments, window=self.window, scale=model.attention_scale, cap=model.attention_cap)
        if pack.cache:
            output = pack.cache.attend(self.layer, query, key, value, segments, self.sinks)
        else:
            output = current_backend().attend(query, key, value, segments, self.sinks)
        if gate is not None:
            output = output * gate.sigmoid()
        return self.linear_proj(output.flatten(1)[:, None])[0]


class GroupedQueryAttention(_Attention):
    """Grouped-query attention. As in Megatron, the fused QKV matrix holds each group's queries, key and value.

    With more tensor-parallel ranks than groups, a rank computes some of one group's queries, and a slice of its key and
    value, which are then all-gathered. So no weight has copies whose gradients would have to be summed.
    """

    def __init__(self, config: TransformerConfig, model: Architecture, layer: int, kv_heads: KVHeads) -> None:
        super().__init__(config, model, layer, kv_heads.size)
        self.head_size = size = kv_heads.size
        ranks = config.tensor_model_parallel_size
        self.groups = max(1, kv_heads.count // ranks)  # on this rank
        self.sharers = max(1, ranks // kv_heads.count)  # the ranks that share a group
        queries = self.heads // self.groups * size * (2 if model.attention_gate else 1)
        self.sizes = [queries, *[size // self.sharers] * (2 if kv_heads.has_values else 1)]  # in each group
        outputs = sum(self.sizes) * self.groups * ranks
        self.linear_qkv = parallel_linear(config, model.hidden_size, outputs, model.has_bias("qkv"), column=True)
        self.q_layernorm = _qk_norm(config, model, model.heads, size)
        self.k_layernorm = _qk_norm(config, model, kv_heads.count, size)

    def forward(self, hidden: Tensor, pack: PackParams) -> Tensor:
        """Takes and returns ``[tokens, 1, hidden]``."""
        query, key, *values = self.linear_qkv(hidden)[0][:, 0].unflatten(1, (self.groups, -1)).split(self.sizes, dim=2)
        value = values[0] if values else key
        query, gate = query.unflatten(2, (self.heads // self.groups, -1)).flatten(1, 2), None
        if self.model.attention_gate:
            query, gate = query.chunk(2, dim=2)
        if isinstance(self.k_layernorm, _ShardedNorm):  # Its weight is sliced as the keys are.
            key, value = self._whole_heads(self.k_layernorm(key), value)
        else:
            key, value = self._whole_heads(key, value)
            key = self.k_layernorm(key)
        if self.model.value_norm:
            value = current_backend().rms_norm(value, value.new_ones(self.head_size), self.model.norm_epsilon)
        query = self.apply_rope(self.q_layernorm(query), pack)
        if pack.query_scales is not None:
            query = query * pack.query_scales.to(query.dtype)
        return self.attend(query, self.apply_rope(key, pack), value, pack, gate)

    def _whole_heads(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this rank's keys and values, each ``[tokens, groups, head size]``, from its slices of them."""
        if self.sharers == 1:
            return key, value
        # All tensor-parallel ranks take part. Keys are small, and a group of the sharers would cost a communicator.
        slices = tensor_parallel.gather_from_sequence_parallel_region(torch.stack([key, value])[None])
        group = parallel_state.get_tensor_model_parallel_rank() // self.sharers
        own = slices.unflatten(0, (-1, self.sharers))[group]  # [sharers, 2, tokens, 1, slice]
        key, value = (heads.movedim(0, 2).flatten(2) for heads in own.unbind(1))
        return key, value


def _qk_norm(config: TransformerConfig, model: Architecture, heads: int, size: int) -> torch.nn.Module:
    """Returns the model's norm for queries or keys: over all heads, over each head, or none."""
    if model.qk_norm == "whole":
        return _ShardedNorm(config, heads * size)
    return Norm(config, size, model.norm_epsilon) if model.qk_norm else Identity()


class _ShardedNorm(torch.nn.Module):
    """OLMo's RMSNorm over all heads. A tensor-parallel rank has only some, so the sum of squares is all-reduced."""

    def __init__(self, config: TransformerConfig, size: int) -> None:
        super().__init__()
        self.size = size
        self.epsilon = config.layernorm_epsilon
        self.ranks = config.tensor_model_parallel_size
        self.weight = torch.nn.Parameter(torch.empty(size // self.ranks, dtype=config.params_dtype))

    def forward(self, heads: Tensor) -> Tensor:
        """Takes and returns ``[tokens, this rank's heads, head size]``, or its slice of one head."""
        if self.ranks == 1:
            return current_backend().rms_norm(heads.flatten(1), self.weight, self.epsilon).view(heads.shape)
        upcast = heads.flatten(1).float()
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(upcast.square().sum(1, keepdim=True))
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)  # so that backward all-reduces too
        scale = (squares / self.size + self.epsilon).rsqrt()
        return (upcast * scale * self.weight).to(heads.dtype).view(heads.shape)


class MultiLatentAttention(_Attention):
    """DeepSeek's MLA. Queries, keys and values come from low-rank projections, and all heads share one RoPE key.

    Each query and key has a part without RoPE ("nope") and a part with it.
    """

    def __init__(self, config: TransformerConfig, model: Architecture, layer: int, latent: Latent) -> None:
        super().__init__(config, model, layer, latent.value_size)
        self.latent = latent
        hidden, query_rank, bias = model.hidden_size, latent.query_rank, model.has_bias("qkv")
        query_outputs = model.heads * (latent.plain_size + model.head_size)
        kv_outputs = model.heads * (latent.plain_size + latent.value_size)
        self.linear_q_down_proj = Linear(config, hidden, query_rank, bias) if query_rank else Identity()
        self.q_layernorm = Norm(config, query_rank, _MLA_NORM_EPSILON) if query_rank else Identity()
        self.linear_q_up_proj = parallel_linear(config, query_rank or hidden, query_outputs, bias=False, column=True)
        self.linear_kv_down_proj = Linear(config, hidden, latent.key_rank + model.head_size, bias)
        self.kv_layernorm = Norm(config, latent.key_rank, _MLA_NORM_EPSILON)
        self.linear_kv_up_proj = parallel_linear(config, latent.key_rank, kv_outputs, bias=False, column=True)

    def forward(self, hidden: Tensor, pack: PackParams) -> Tensor:
        """Takes and returns ``[tokens, 1, hidden]``."""
        nope_size, rope_size = self.latent.plain_size, self.model.head_size
        query = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))[0][:, 0]
        query_nope, query_rope = query.unflatten(1, (self.heads, -1)).split([nope_size, rope_size], dim=2)

        compressed_kv, key_rope = self.linear_kv_down_proj(hidden).split([self.latent.key_rank, rope_size], dim=2)
        key_value = self.linear_kv_up_proj(self.kv_layernorm(compressed_kv))[0][:, 0].unflatten(1, (self.heads, -1))
        key_nope, value = key_value.split([nope_size, self.latent.value_size], dim=2)

        key_rope = to_tensor_parallel_region(self.config, key_rope.contiguous())  # [tokens, 1, rope size]
        key_rope = self.apply_rope(key_rope, pack).expand(-1, self.heads, -1)
        query = torch.cat([query_nope, self.apply_rope(query_rope, pack)], dim=2)
        key = torch.cat([key_nope, key_rope], dim=2)
        return self.attend(query, key, value, pack)
