"""One layer of a native family, which Megatron's `TransformerBlock` builds, runs and recomputes."""

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor
from torch.nn import Module

from nemo_mwpo.backends.norm import Norm
from nemo_mwpo.engine.native.attention import GroupedQueryAttention, MultiLatentAttention
from nemo_mwpo.engine.native.mlp import FeedForward
from nemo_mwpo.engine.native.moe import MoELayer
from nemo_mwpo.engine.native.pack_params import PackParams
from nemo_mwpo.engine.native.recurrence import RecurrentMixer
from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.features import Experts


class Layer(Module):
    """Attention or a recurrence, and then an MLP or experts, each with a residual connection. Either may be absent."""

    output_scale: Tensor | None  # [1]

    def __init__(
        self,
        config: TransformerConfig,
        model: Architecture,
        layer_number: int,
        vp_stage: int | None,
        is_quantised: bool,
        **unused: object,
    ) -> None:
        """``layer_number`` counts from 1 within the stage. If it ``is_quantised``, its matrices are left empty."""
        super().__init__()
        self.config = config  # Megatron's schedule reads it from every layer.
        self.layer_number = layer_number + get_transformer_layer_offset(config, vp_stage)
        index = self.index = self.layer_number - 1  # counts from 0 within the whole model
        self.is_last = index == model.layers - 1
        self.residual_scale = model.residual_scale
        # The four norms stand before and after the mixer, and before and after the MLP. Most families have only two.
        self.norms = torch.nn.ModuleList(
            Norm(config, model.hidden_size, model.norm_epsilon) if name else torch.nn.Identity()
            for name in model.norms_in(index)
        )
        recurrence, experts = model.recurrence_in(index), model.experts_in(index)
        self.self_attention = _attention(config, model, index)
        self.recurrence = RecurrentMixer(config, recurrence, index) if recurrence else None
        self.mlp = _mlp(config, model, index)
        self.beside_mlp = _ExpertsBesideMLP(config, model, experts) if experts and model.experts_beside_mlp else None
        self.register_buffer("output_scale", torch.ones(1, dtype=config.params_dtype) if model.layer_scales else None)
        if is_quantised:  # Megatron has allocated them in 16 bits, in which the whole model may not fit.
            for matrix in (parameter for parameter in self.parameters() if parameter.dim() == 2):
                matrix.data = matrix.new_empty(0)

    def forward(self, hidden_states: Tensor, packed_seq_params: PackParams, **unused: object) -> tuple[Tensor, None]:
        """Takes and returns ``[tokens, 1, hidden]``. The None is the cross-attention context that Megatron expects."""
        pre_mixer_norm, post_mixer_norm, pre_mlp_norm, post_mlp_norm = self.norms
        hidden, pack = hidden_states, packed_seq_params
        if mixer := self.self_attention or self.recurrence:
            mixed = post_mixer_norm(mixer(pre_mixer_norm(hidden), pack))
            if self.is_last and pack.last_layer:
                hidden = hidden.index_select(0, pack.last_layer.rows)
            hidden = hidden.add(mixed, alpha=self.residual_scale)
        if self.mlp:
            output = self.mlp(pre_mlp_norm(hidden), pack)
            if self.beside_mlp:
                output = self.beside_mlp(hidden, output, pack)
            hidden = hidden.add(post_mlp_norm(output), alpha=self.residual_scale)
        return hidden if self.output_scale is None else hidden * self.output_scale, None


def _attention(config: TransformerConfig, model: Architecture, layer: int) -> Module | None:
    if model.latent:
        return MultiLatentAttention(config, model, layer, model.latent)
    heads = model.attention_in(layer)
    return GroupedQueryAttention(config, model, layer, heads) if heads else None


def _mlp(config: TransformerConfig, model: Architecture, layer: int) -> Module | None:
    if model.has_mlp(layer):
        return FeedForward(config, model, model.ffn_size, model.has_bias("mlp"))
    experts = model.experts_in(layer)
    return MoELayer(config, model, experts) if experts else None


class _ExpertsBesideMLP(Module):
    """Gemma 4's experts. They and their router each have their own norm of the residual stream."""

    def __init__(self, config: TransformerConfig, model: Architecture, experts: Experts) -> None:
        super().__init__()
        self.router_norm, self.input_norm, self.output_norm, self.dense_norm = (
            Norm(config, model.hidden_size, model.norm_epsilon) for _ in range(4)
        )
        self.mlp = MoELayer(config, model, experts)

    def forward(self, hidden: Tensor, dense_output: Tensor, pack: PackParams) -> Tensor:
        """Returns the sum of the experts' and the dense MLP's outputs. All are ``[tokens, 1, hidden]``."""
        router_input = self.router_norm(hidden) * hidden.size(2) ** -0.5
        return self.dense_norm(dense_output) + self.output_norm(self.mlp(self.input_norm(hidden), pack, router_input))
