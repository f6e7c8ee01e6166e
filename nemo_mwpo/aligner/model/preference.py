"""NeMo-Aligner's DPO model, with its loss replaced by any of the package's preference methods."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple, TypeVar

import megatron.core
import torch
from lightning.pytorch import Trainer
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from nemo.utils import AppState
from nemo_aligner.models.nlp.gpt.megatron_gpt_dpo_model import MegatronGPTDPOModel
from nemo_aligner.utils.train_utils import set_eval, set_sync_funcs, set_train
from omegaconf import DictConfig, open_dict
from packaging.version import Version
from torch import Tensor

from nemo_mwpo.aligner.attention import TreeParams
from nemo_mwpo.aligner.config.architectures import check_architecture
from nemo_mwpo.aligner.data.batches import REFERENCE_KEY, Batch, BatchSplitter, MicroBatch, longest_sequence
from nemo_mwpo.aligner.data.tokenizer import bundled_tokenizer
from nemo_mwpo.aligner.model import experts, fast_paths
from nemo_mwpo.aligner.model.head import log_probs_from_logits, tiled_log_probs
from nemo_mwpo.aligner.model.objective import Objective, aligner_metrics
from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.collectives import all_reduce, global_max
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.nemo.lora_base import BASE_KEY, base_record
from nemo_mwpo.models.nemo.model_settings import PLAIN_GPT
from nemo_mwpo.patches.megatron.bucket_order import reduce_buckets_in_order
from nemo_mwpo.patches.nemo.gemma_2 import fix_gemma_2_norms
from nemo_mwpo.patches.nemo.without_apex import HAS_TRANSFORMER_ENGINE
from nemo_mwpo.scoring.head import Head
from nemo_mwpo.scoring.metrics import Columns, global_totals, no_scores, pair_scores
from nemo_mwpo.scoring.store import PAIR_SCORES_SHAPE
from nemo_mwpo.scoring.sums import response_sums

RECORD_KEY = "nemo_mwpo"  # A checkpoint holds `run_record` under this key, as JSON.
Result = TypeVar("Result")
# Maps a micro-batch and its `response_sums` to its loss, and to what the pipeline schedule collects
LossFunction = Callable[[MicroBatch, Tensor, Tensor], tuple[Tensor, Result]]
_SCHEDULE_SCALES_BY_CONTEXT = Version(megatron.core.__version__).release >= (0, 12)
# Methods of the stock class that are never called here, so overriding them would have no effect
_UNUSED_METHODS = (
    *("loss_func", "sft_loss_func", "get_forward_output_and_loss_func", "get_reduced_masked_logps"),
    *("get_ref_policy_logprobs", "get_logprob_batch"),
)


class _Packing(NamedTuple):
    unpad: bool
    share_prefixes: bool


class PreferenceModel(MegatronGPTDPOModel):
    """Replaces ``MegatronGPTDPOModel``. NeMo still builds the GPT; the forward step and the loss are ours."""

    def __init__(self, cfg: DictConfig, trainer: Trainer) -> None:
        for name in _UNUSED_METHODS:
            if getattr(type(self), name) is not getattr(MegatronGPTDPOModel, name):
                raise UserError(
                    f"{type(self).__name__} overrides {name}, which is not called when a method supplies the loss. "
                    "Write your loss as a nemo_mwpo.Method."
                )
        check_architecture(cfg)  # A script that makes its own trainer has had no check yet.
        with open_dict(cfg):
            cfg.target = PLAIN_GPT  # so that the saved model loads without this package
        self.restored_from = AppState().model_restore_path
        experts.choose_dispatcher(cfg)
        expert_size = experts.expert_size(cfg)
        super().__init__(cfg, trainer=trainer)
        if expert_size > 1:
            self.cfg[experts.EXPERT_SIZE] = cfg[experts.EXPERT_SIZE] = expert_size
            experts.exclude_experts_from_broadcast(self)
        fast_paths.check_window(self.get_model_module_list()[0], self.cfg)
        fix_gemma_2_norms(self.get_model_module_list()[0])
        self.objective = Objective.from_config(self.cfg.dpo)
        tiled = self.cfg.dpo.get("tiled_head")
        self.tiled_head = not HAS_TRANSFORMER_ENGINE if tiled is None else tiled
        self.length_multiple: int | None = None  # The trainer sets it.
        self.run_record: Mapping[str, object] = {}  # The trainer sets it before each checkpoint.

        # Results of the latest batch, for the trainer
        self.sums: dict[str, float] = {}  # each metric's global sum
        self.failed_sample: int | None = None  # the index of a sample whose score is not finite
        # In validation, on the last stage: for each micro-batch, its sample indices and then `pair_scores`' arguments
        self.scored: list[list[Tensor | None]] = []

    def build_transformer_config(self) -> TransformerConfig:
        if not self.cfg.get("num_moe_experts"):  # a dense reference, on the ranks of a policy with experts
            experts.hide_expert_size(self.cfg)
        config = super().build_transformer_config()
        if not self.cfg.get("megatron_amp_O2"):
            experts.hide_expert_size(self.cfg)
        return config

    def setup_mcore_distributed_parallel(self) -> None:
        super().setup_mcore_distributed_parallel()
        if self.with_distributed_adam and self.use_mcore_dist_optim:
            for chunk in self.model:
                reduce_buckets_in_order(chunk)

    def allreduce_gradients(self) -> None:
        with experts.average_experts_separately(self):
            super().allreduce_gradients()

    def _build_tokenizer(self) -> None:
        with bundled_tokenizer(self._cfg.tokenizer, self.restored_from):
            super()._build_tokenizer()

    def record_lora_base(self, digest: object) -> None:
        """Notes the base model in the config, for `convert`: a LoRA ``.nemo`` holds only the adapters."""
        if self.use_peft and digest:
            with open_dict(self.cfg):
                self.cfg.peft[BASE_KEY] = base_record(self.restored_from, digest)

    def record_export_settings(self, data: object) -> None:
        """Copies the data set's export settings into the model's own config, which a script makes before the data."""
        with open_dict(self.cfg):
            self.cfg.data.update(getattr(data, "export_settings", {}))

    def on_save_checkpoint(self, checkpoint: dict[str, object]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[RECORD_KEY] = json.dumps(self.run_record)

    @torch.no_grad()
    def score(self, batch: Batch, pairs_per_sample: int) -> Tensor:
        """Returns each response's summed log-probability and entropy, as ``[samples, pairs_per_sample, 2, 2]``.

        The last two dimensions are (chosen, rejected) and (log-probability, entropy). Before the last pipeline
        stage the result is all zeros.
        """
        size = self.cfg.dpo.get("log_prob_forward_micro_batch_size", self.cfg.micro_batch_size)
        if self._packing.share_prefixes:
            # Build the same prefix trees as training does, so that equal weights give a margin of exactly zero.
            # log_prob_forward_micro_batch_size then has no effect.
            size = self.cfg.micro_batch_size
        set_eval(self)  # NeMo-Aligner itself would score the reference with dropout on.
        results = self._run_pipeline(
            self._split(batch, size), lambda micro_batch, sums, tokens: (sums.sum(), sums), forward_only=True
        )
        set_train(self)
        scores = torch.zeros(
            len(batch["position_ids"]), pairs_per_sample, *PAIR_SCORES_SHAPE, device=current_backend().device
        )
        for rows, sums in zip(scores.split(size), results, strict=False):
            rows.view(-1, *PAIR_SCORES_SHAPE)[: len(sums)] = sums
        return scores

    def get_loss_and_metrics(self, batch: Batch, forward_only: bool) -> tuple[float, dict[str, float]]:
        """Runs the batch forward, and backward unless ``forward_only``. Returns the global loss and metrics."""
        device = current_backend().device
        data_group = parallel_state.get_data_parallel_group()
        micro_batches = self._split(batch, self.cfg.micro_batch_size)
        local_pairs = torch.cat([micro_batch.valid for micro_batch in micro_batches]).sum()
        pairs = all_reduce(local_pairs.to(device), data_group).clamp(min=1)
        # The schedule divides by the number of micro-batches, and gradients are averaged over the data- and
        # context-parallel ranks. Undoing both leaves one division, by the step's valid pairs.
        context = 1 if _SCHEDULE_SCALES_BY_CONTEXT else parallel_state.get_context_parallel_world_size()
        scale = len(micro_batches) * data_group.size() * context / pairs

        def loss(micro_batch: MicroBatch, sums: Tensor, tokens: Tensor) -> tuple[Tensor, Columns]:
            valid = micro_batch.valid.nonzero()[:, 0].to(device)
            per_pair = (sums, tokens, micro_batch.reference, micro_batch.rewards)
            inputs = [x if x is None else x.to(device)[valid] for x in per_pair]
            if forward_only:
                self.scored.append([micro_batch.index[micro_batch.valid], *inputs])
            columns = self.objective.columns(pair_scores(*inputs))  # type: ignore[arg-type]
            return scale * columns["loss"].sum(), {name: column.detach() for name, column in columns.items()}

        self.scored = []
        columns = self._run_pipeline(micro_batches, loss, forward_only)
        # Empty columns tell the earlier stages, which have no scores, which metrics to all-reduce.
        columns.insert(0, self.objective.columns(no_scores(device, REFERENCE_KEY in batch)))
        indices = [micro_batch.index[micro_batch.valid].tolist() for micro_batch in micro_batches]
        groups = (data_group, parallel_state.get_pipeline_model_parallel_group())
        self.sums, self.failed_sample = global_totals(columns, indices, groups)
        metrics = aligner_metrics(self.sums)
        return metrics["loss"], metrics

    def _split(self, batch: Batch, size: int) -> list[MicroBatch]:
        context = parallel_state.get_context_parallel_group()
        # Transformer Engine's buffers for overlapping communication are made for one length.
        multiple = None if self.cfg.get("ub_tp_comm_overlap") else self.length_multiple
        # A script's own data set may ignore seq_length.
        fast_paths.check_window(self.get_model_module_list()[0], self.cfg, longest_sequence(batch))
        unpad, share_prefixes = self._packing
        return list(BatchSplitter(context.rank(), context.size(), multiple, unpad, share_prefixes).split(batch, size))

    @cached_property
    def _packing(self) -> _Packing:
        """The packing that every pipeline stage supports. Stages hold different layers, but must agree on shapes.

        Packing keeps the trainer's micro-batches, so a larger ``model.micro_batch_size`` can share more tokens.
        """
        gpt = self.get_model_module_list()[0]
        cannot_unpad = HAS_TRANSFORMER_ENGINE or not fast_paths.can_unpad(gpt)
        cannot_share = cannot_unpad or not fast_paths.can_share_prefixes(gpt)
        device, stages = current_backend().device, [parallel_state.get_pipeline_model_parallel_group()]
        return _Packing(
            unpad=not global_max(cannot_unpad, device, stages),
            share_prefixes=not global_max(cannot_share, device, stages),
        )

    def _run_pipeline(
        self, micro_batches: list[MicroBatch], loss_function: LossFunction[Result], forward_only: bool
    ) -> list[Result]:
        """Runs Megatron's pipeline schedule. The last stage returns ``loss_function``'s result for each micro-batch."""
        device = current_backend().device
        head = Head(self._vocab_size_without_tp_padding(), parallel_state.get_tensor_model_parallel_group())
        (module,) = self.get_model_module_list()
        module.config.variable_seq_lengths = True
        masked = fast_paths.needs_mask(module)
        if self.tiled_head and parallel_state.is_pipeline_last_stage() and not fast_paths.can_tile_head(module):
            say("This model's logits are more than a matrix product, so NeMo computes all of them.")
            self.tiled_head = False

        def forward(iterator: Iterator[MicroBatch], gpt: torch.nn.Module, recompute: object = None) -> tuple:
            micro_batch = next(iterator)
            tokens, positions = micro_batch.tokens.to(device), micro_batch.positions.to(device)
            mask = _causal_mask(micro_batch, device) if masked else None

            def run() -> Tensor:
                with _rope_at_tree_positions(module, micro_batch):
                    return gpt(tokens, positions, mask, packed_seq_params=_packed_seq_params(micro_batch, device))

            if not parallel_state.is_pipeline_last_stage():
                return run().to(self.autocast_dtype), None
            if self.tiled_head:
                values = tiled_log_probs(module.output_layer, run, head, micro_batch, self.autocast_dtype)
            else:
                values = log_probs_from_logits(run(), head, micro_batch)
            if micro_batch.tree:  # Give each response its own copy of the tokens that it shares.
                values = values.index_select(1, current_backend().put(micro_batch.tree.picks))
            context = parallel_state.get_context_parallel_group()
            return values, lambda values: loss_function(
                micro_batch, *response_sums(values, micro_batch.counts, context)
            )

        set_sync_funcs(self, forward_only)
        with torch.set_grad_enabled(not forward_only):
            return get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(micro_batches),
                model=self.model,
                num_microbatches=len(micro_batches),
                forward_only=forward_only,
                # With variable_seq_lengths the stages exchange the real shapes, so these two are only placeholders.
                seq_length=micro_batches[0].tokens.size(1) * parallel_state.get_context_parallel_world_size(),
                micro_batch_size=len(micro_batches[0].tokens),
            )

    def _vocab_size_without_tp_padding(self) -> int:
        """Returns the vocabulary size that NeMo builds without tensor parallelism, so every layout has one softmax."""
        multiple = self.cfg.get("make_vocab_size_divisible_by", 128)
        return self.cfg.get("override_vocab_size") or math.ceil(self.tokenizer.vocab_size / multiple) * multiple


def _causal_mask(micro_batch: MicroBatch, device: torch.device) -> Tensor | None:
    """Returns NeMo-Aligner's mask, ``[1, 1, local tokens, tokens]`` and true where masked, or None for a pack."""
    if micro_batch.cu_seqlens is not None:
        return None
    length = micro_batch.tokens.size(1) * parallel_state.get_context_parallel_world_size()
    return (micro_batch.positions[0, :, None].to(device) < torch.arange(length, device=device))[None, None]


def _rope_at_tree_positions(gpt: torch.nn.Module, micro_batch: MicroBatch) -> AbstractContextManager[object]:
    """Makes RoPE use each token's position in its own sequence. Megatron would count through the whole prefix tree."""
    rope = getattr(gpt, "rotary_pos_emb", None)
    if micro_batch.tree_positions is None or not isinstance(rope, torch.nn.Module):
        return nullcontext()
    positions = current_backend().put(micro_batch.tree_positions)
    return rope.register_forward_hook(lambda module, inputs, angles: angles[positions])


def _packed_seq_params(micro_batch: MicroBatch, device: torch.device) -> PackedSeqParams | None:
    if micro_batch.cu_seqlens is None:
        return None
    # NeMo-Aligner ends a sequence at its first EOS, which in a chat ends only the first turn. Attending to the whole
    # sequence is always right, since padding comes last and is not scored.
    cu_seqlens = micro_batch.cu_seqlens.to(device)
    longest = int(micro_batch.cu_seqlens.diff().max())
    params = {
        "qkv_format": "thd",
        "max_seqlen_q": longest,
        "max_seqlen_kv": longest,
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_kv": cu_seqlens,
        "cu_seqlens_q_padded": cu_seqlens,
        "cu_seqlens_kv_padded": cu_seqlens,
    }
    if micro_batch.tree is None:
        return PackedSeqParams(**params)
    return TreeParams(**params, segments=micro_batch.tree.segments())
