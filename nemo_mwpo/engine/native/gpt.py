"""Megatron's `GPTModel`, built from our layers, which computes the log-probabilities of a pack's scored tokens."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor

from nemo_mwpo.backends import Segments, current_backend
from nemo_mwpo.backends.kernels.cached_attention import KVCache
from nemo_mwpo.backends.kernels.recurrence.state_cache import StateCache
from nemo_mwpo.backends.norm import Norm
from nemo_mwpo.config.settings import DTYPES, Settings
from nemo_mwpo.data.batches.needed_rows import needed_rows
from nemo_mwpo.data.batches.packing import Pack
from nemo_mwpo.engine.layout.sizes import stage_layers
from nemo_mwpo.engine.native.embedding import embed
from nemo_mwpo.engine.native.layer import Layer
from nemo_mwpo.engine.native.linear import linear, to_tensor_parallel_region
from nemo_mwpo.engine.native.pack_params import KeptRows, PackParams
from nemo_mwpo.engine.native.rope import Rope
from nemo_mwpo.engine.parallel.groups import count_once_in_norm
from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.native.weights import NORM_KEYS, constants_of
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.scoring.head import Head

_NORM_KEYS = {f"norms.{number}.weight": key for number, key in enumerate(NORM_KEYS)}


def transformer_config(model: Architecture, settings: Settings) -> TransformerConfig:
    """Returns Megatron's config for this architecture and parallel layout."""
    parallel = settings.parallel.split
    family = FAMILIES[model.family]
    dtype = DTYPES[settings.train.precision]
    interleaved = parallel.chunks > 1
    stages = [["decoder"] * count for count in stage_layers(model.layers, parallel.pipeline * parallel.chunks)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    recomputed = settings.train.recompute_layers or model.layers
    recompute = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": recomputed}
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=family.zero_centered,
        qk_layernorm=model.qk_norm == "head",  # Megatron then all-reduces these norms' gradients.
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        gradient_accumulation_fusion=True,
        transformer_impl="transformer_engine" if settings.train.transformer_engine else "local",
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.sequence,
        context_parallel_size=parallel.context,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.chunks if interleaved else None,
        pipeline_model_parallel_layout=stages if parallel.pipeline > 1 else None,
        # With two interleaved stages, a rank's previous and next are the same peer, and batched messages get swapped.
        batch_p2p_comm=not interleaved,
        batch_p2p_sync=False,  # It guards against a race in releases of torch that are older than any we take.
        overlap_p2p_comm=interleaved,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # unused, but its default forbids variable lengths
        **(recompute if settings.train.recomputes else {}),
    )


class PackGPT(GPTModel):
    """One model chunk: this rank's shard of one pipeline stage, or of one virtual stage."""

    def __init__(
        self, source: NativeModel, by_name: Mapping[str, Weight], config: TransformerConfig, chunk: int | None
    ) -> None:
        """``by_name`` has all the model's weights. ``chunk`` is the virtual pipeline stage, if there are any."""
        model = source.architecture
        device = current_backend().device
        tensor_ranks = config.tensor_model_parallel_size
        layer_spec = ModuleSpec(Layer, {"model": model, "is_quantised": source.stays_quantised})
        specs = [layer_spec] * get_num_layers_to_build(config, vp_stage=chunk)
        super().__init__(
            config,
            TransformerBlockSubmodules(specs, layer_norm=Norm),
            vocab_size=math.ceil(model.vocabulary / tensor_ranks) * tensor_ranks,
            max_sequence_length=model.positions,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=chunk,
        )
        self.architecture = model
        self._by_name = by_name
        full_head_size = model.full_heads.size if model.full_heads else model.head_size
        self.rope = Rope(model, full_head_size, model.rope_base, model.rope_scaling, device)
        window_base = model.window_rope_base
        self.window_rope = Rope(model, model.head_size, window_base, None, device) if window_base else None
        for layer in self.decoder.layers:
            for buffer, (name, _) in constants_of(model, layer.index).items():
                layer.get_buffer(buffer).copy_(source.constant(name))
        if self.pre_process:
            self.embedding.forward = self._embed
        self.to(device)
        for weight, parameter in self.weights():
            count_once_in_norm(weight, parameter)

    def weights(self) -> Iterator[tuple[Weight, torch.nn.Parameter]]:
        """Yields each parameter with its `Weight`, whose name is the same in every layout."""
        for name, parameter in self.named_parameters():
            if match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name):
                local_index, key = match.groups()
                index = self.decoder.layers[int(local_index)].index
                name = f"decoder.layers.{index}.{_NORM_KEYS.get(key, key)}"
            elif name == "output_layer.weight" and self.architecture.tied:
                name = "embedding.word_embeddings.weight"
            yield self._by_name[name], parameter

    def first_uses(self) -> Iterator[tuple[torch.nn.Module, Iterable[torch.nn.Parameter]]]:
        """Yields the modules in forward order, each with the parameters that must be all-gathered before it runs."""
        if self.pre_process:
            yield self.embedding, self.embedding.parameters()
        for layer in self.decoder.layers:
            yield layer, layer.parameters()
        if self.post_process:
            norm = self.decoder.final_layernorm
            yield norm, [*norm.parameters(), *self.output_layer.parameters()]  # The output layer is never called.

    def forward(self, pack: Pack) -> Tensor:
        """Returns hidden states, ``[tokens, 1, hidden]``, or on the last stage `Head`'s rows for the scored tokens."""
        put = current_backend().put
        model = self.architecture
        params = self._pack_params(pack.segments(), put(pack.uses), pack.positions, pack.sequence_lengths)
        params.edges = pack.edges() if model.recurrence else None
        scored = pack.scored
        # Sequence parallelism gives each rank a fixed share of the rows.
        if self.post_process and model.prunes_last_layer and not self.config.sequence_parallel:
            needed = needed_rows(pack, current_backend().row_multiple)
            params.last_layer, scored = KeptRows(put(needed.rows), needed.segments), needed.scored
        hidden = self.embedding(pack.tokens) if self.pre_process else None
        hidden = self.decoder(hidden, None, packed_seq_params=params)
        if not self.post_process:
            return hidden
        hidden = to_tensor_parallel_region(self.config, hidden)[:, 0].index_select(0, put(scored))
        group = parallel_state.get_tensor_model_parallel_group()
        head = Head(model.vocabulary, group, cap=model.logit_cap, into_main_grad=True)
        values = head(_scaled(hidden, model.logit_scale), self._head_weight(), put(pack.labels))
        return values.index_select(1, put(pack.picks))

    def forward_cached(
        self,
        cache: KVCache,
        states: StateCache,
        hidden: Tensor,
        tokens: np.ndarray,
        positions: np.ndarray,
        lengths: np.ndarray,
    ) -> Tensor:
        """Adds new tokens to both caches, and returns their hidden states, ``[tokens, 1, hidden]``.

        ``hidden`` comes from the previous stage. The three arrays are ``[tokens]``.
        """
        params = self._pack_params(Segments([], []), hidden[:0], positions, lengths)
        params.cache, params.states = cache, states
        self.set_input_tensor(hidden)
        return self.decoder(self.embedding(tokens) if self.pre_process else None, None, packed_seq_params=params)

    def argmax(self, hidden: Tensor) -> Tensor:
        """Returns the most likely next token, ``[tokens]``, for each of the last stage's hidden states."""
        logits = linear(to_tensor_parallel_region(self.config, hidden)[:, 0], self._head_weight())
        return gather_from_tensor_model_parallel_region(logits)[:, : self.architecture.vocabulary].argmax(1)

    def _head_weight(self) -> Tensor:
        return self.shared_embedding_or_output_weight() if self.architecture.tied else self.output_layer.weight

    def _embed(self, tokens: np.ndarray) -> Tensor:
        model = self.architecture
        padding = None if model.padding_id is None else model.padding_id % model.vocabulary
        hidden = embed(self.config, self.embedding.word_embeddings.weight, tokens, padding)
        # Gemma was trained with its scale rounded to the weights' dtype.
        return _scaled(hidden, torch.tensor(model.embedding_scale, dtype=hidden.dtype).item())

    def _pack_params(self, segments: Segments, uses: Tensor, positions: np.ndarray, lengths: np.ndarray) -> PackParams:
        put = current_backend().put
        on_device = put(positions), put(lengths)
        angles = self.rope(*on_device)
        window_angles = self.window_rope(*on_device) if self.window_rope else angles
        query_scales = None
        if self.architecture.query_growth:
            beta, length = self.architecture.query_growth
            query_scales = 1 + beta * (on_device[0] // length).log1p()[:, None, None]
        return PackParams(segments=segments, uses=uses, angles=(angles, window_angles), query_scales=query_scales)


def _scaled(hidden: Tensor, scale: float) -> Tensor:
    return hidden if scale == 1 else hidden * scale
