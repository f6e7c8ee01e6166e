"""Checks a job's config for mistakes that NeMo-Aligner would report late, with a bare assertion, or not at all."""

from typing import Any

import torch
from nemo.core.config.schedulers import AVAILABLE_SCHEDULER_PARAMS
from nemo.core.optim import get_optimizer
from nemo.core.optim.lr_scheduler import AVAILABLE_SCHEDULERS
from omegaconf import DictConfig, OmegaConf

from nemo_mwpo.aligner.config.architectures import check_architecture
from nemo_mwpo.aligner.config.separate_reference import separate_reference
from nemo_mwpo.aligner.config.services import DATA_KEY, refuse_secrets
from nemo_mwpo.aligner.model.experts import EXPERT_SIZE, expert_size
from nemo_mwpo.aligner.model.objective import Objective
from nemo_mwpo.destinations import require_local
from nemo_mwpo.errors import UserError, suggest
from nemo_mwpo.patches.nemo.without_apex import HAS_TRANSFORMER_ENGINE

_TENSOR_SIZE = "tensor_model_parallel_size"
_PIPELINE_SIZE = "pipeline_model_parallel_size"
_LAYOUT = (_TENSOR_SIZE, _PIPELINE_SIZE, "context_parallel_size")
# Each dimension of the model, and the parallel size that must divide it
_SHARDED_BY = {
    "num_attention_heads": _TENSOR_SIZE,
    "num_query_groups": _TENSOR_SIZE,
    "ffn_hidden_size": _TENSOR_SIZE,
    "override_vocab_size": _TENSOR_SIZE,
    "num_layers": _PIPELINE_SIZE,
    "num_moe_experts": EXPERT_SIZE,
}
_FOLDERS = ("exp_manager.explicit_log_dir", "exp_manager.exp_dir", "exp_manager.checkpoint_callback_params.dirpath")


def check_job(cfg: DictConfig, ranks: int) -> None:
    """Raises a `UserError` for the first mistake in ``cfg``, for a job with a world size of ``ranks``."""
    for key in _FOLDERS:
        require_local(OmegaConf.select(cfg, key), key)
    refuse_secrets(OmegaConf.select(cfg, DATA_KEY))
    Objective.from_config(cfg.model.dpo)
    _check_model(cfg.model)
    _check_layout(cfg.model, ranks)
    _check_experts(cfg.model)
    reference = separate_reference(cfg.model)
    if reference:
        try:
            _check_model(reference.settings)
            _check_layout(reference.settings, ranks)
        except UserError as error:
            raise UserError(f"For the reference {reference.name}: {error}") from error
    _check_intervals(cfg)
    _check_optimizer(cfg.model.optim)


def _require_int(section: DictConfig, key: str, name: str, minimum: int = 1, default: int = 1) -> int:
    """Returns ``section[key]``, which must be an integer of at least ``minimum``. ``name`` is the section's path."""
    value = section.get(key, default)
    if type(value) is not int or value < minimum:
        raise UserError(f"{name}.{key}={value} must be a whole number, at least {minimum}.")
    return value


def _check_model(model: DictConfig) -> None:
    if not model.get("mcore_gpt"):
        raise UserError("model.mcore_gpt is off. Convert the model to Megatron-Core's GPT with NeMo first.")
    if model.peft.peft_scheme not in ("none", "lora"):
        raise UserError(f"model.peft.peft_scheme={model.peft.peft_scheme} is not one of none and lora.")
    if model.peft.peft_scheme == "lora" and model.optim.name == "distributed_fused_adam":
        raise UserError("NeMo cannot train LoRA with distributed_fused_adam. Set model.optim.name=fused_adam.")
    if model.peft.peft_scheme == "lora" and model.get("activation") in ("geglu", "swiglu", "reglu"):
        unsupported = {"all", "mlp", "mlp_fc1"}.intersection(model.peft.lora_tuning.get("target_modules") or ())
        if unsupported:
            target = min(unsupported)
            raise UserError(
                f"With activation={model.activation}, NeMo makes the adapter of mlp_fc1 half as wide as its layer. "
                f"In model.peft.lora_tuning.target_modules, replace {target} with attention or mlp_fc2."
            )
    for key in ("reset_position_ids", "reset_attention_mask"):
        if model.data.get(key):
            raise UserError(f"model.data.{key} would apply one response's boundaries to all others. Turn it off.")
    if not isinstance(model.dpo.get("tiled_head"), bool | None):
        raise UserError(f"model.dpo.tiled_head={model.dpo.tiled_head} must be true or false.")
    _require_int(model, "seed", "model")
    _require_int(model.data, "seq_length", "model.data")
    _require_int(model, "context_parallel_size", "model")
    check_architecture(model)


def _check_layout(model: DictConfig, ranks: int) -> None:
    """Checks that the parallel sizes divide the world size, the model's dimensions and the batch."""
    tensor, pipeline, context = (_require_int(model, key, "model") for key in _LAYOUT)
    if model.get("virtual_pipeline_model_parallel_size") not in (None, 1):
        raise UserError("NeMo-Aligner cannot interleave stages. Set model.virtual_pipeline_model_parallel_size=null.")
    if ranks % (tensor * pipeline * context):
        sizes = " × ".join(f"{key}={model.get(key, 1)}" for key in _LAYOUT)
        raise UserError(
            f"{sizes} needs a multiple of {tensor * pipeline * context} ranks, but "
            f"trainer.devices × trainer.num_nodes is {ranks}."
        )
    experts = _require_int(model, EXPERT_SIZE, "model")
    if ranks // (tensor * pipeline) % experts:
        raise UserError(
            f"model.{EXPERT_SIZE}={experts} needs a multiple of {tensor * pipeline * experts} ranks, but "
            f"trainer.devices × trainer.num_nodes is {ranks}."
        )
    for key, size_key in _SHARDED_BY.items():
        if (model.get(key) or 0) % model.get(size_key, 1):
            raise UserError(
                f"model.{size_key}={model[size_key]} does not divide the model's {key}, {model[key]}. "
                "Choose a size that does."
            )

    data = ranks // (tensor * pipeline * context)
    batch = _require_int(model, "global_batch_size", "model")
    micro = _require_int(model, "micro_batch_size", "model")
    reference = _require_int(model.dpo, "log_prob_forward_micro_batch_size", "model.dpo", default=micro)
    for key, size in (("micro_batch_size", micro), ("dpo.log_prob_forward_micro_batch_size", reference)):
        if batch % (size * data):
            raise UserError(
                f"model.global_batch_size={batch} is not a multiple of model.{key}={size} × {data} replicas."
            )
    packed = model.data.data_impl == "packed_jsonl"
    if packed and max(micro, reference) > 1:
        raise UserError("With packed data a micro-batch is one pack. Set model.micro_batch_size=1.")
    if (packed or context > 1) and HAS_TRANSFORMER_ENGINE and not model.get("transformer_engine"):
        raise UserError("Packed data and context parallelism need ++model.transformer_engine=true.")


def _check_experts(model: DictConfig) -> None:
    """Checks the policy's MoE settings. They matter only for training, so a reference is not checked."""
    size, has_experts = expert_size(model), model.get("num_moe_experts")
    if has_experts and model.get(_TENSOR_SIZE, 1) > 1 and not model.get("sequence_parallel"):
        raise UserError("With tensor parallelism, Megatron's experts need model.sequence_parallel=true.")
    if size == 1:
        return
    if not has_experts:
        raise UserError(f"model.{EXPERT_SIZE}={size}, but the model has no experts. Set it to 1.")
    if model.optim.name in ("distributed_fused_adam", "megatron_fused_adam"):
        raise UserError(
            f"{model.optim.name} knows nothing of expert parallelism. Set model.optim.name=mcore_distributed_optim."
        )
    if model.peft.peft_scheme == "lora":
        targets = model.peft.lora_tuning.get("target_modules") or ()
        if not all(name.startswith("attention") for name in targets):
            raise UserError(f"With model.{EXPERT_SIZE}={size}, NeMo's LoRA can only have attention's target_modules.")


def _check_intervals(cfg: DictConfig) -> None:
    loop = cfg.trainer.dpo
    _require_int(loop, "max_epochs", "trainer.dpo")
    _require_int(loop, "max_steps", "trainer.dpo", minimum=-1)
    save = _require_int(loop, "save_interval", "trainer.dpo", minimum=0)
    for key in ("val_check_interval", "limit_val_batches", "limit_train_batches", "gradient_clip_val"):
        if loop.get(key) is not None and type(loop[key]) not in (int, float):
            raise UserError(f"trainer.dpo.{key}={loop[key]} must be a number.")
    validate = loop.val_check_interval
    if type(validate) is int and validate > 0 and loop.limit_val_batches != 0 and save % validate:
        raise UserError(
            f"trainer.dpo.save_interval={save} is not a multiple of trainer.dpo.val_check_interval={validate}, "
            "and checkpoints are ranked by their validation loss."
        )


def _check_optimizer(optim: DictConfig) -> None:
    settings: Any = OmegaConf.to_container(optim)
    name, schedule = settings.pop("name"), settings.pop("sched", None)
    if type(optim.lr) not in (int, float) or optim.lr < 0:
        raise UserError(f"model.optim.lr={optim.lr} must be a number, at least 0.")
    if schedule:
        if schedule.get("name") not in (*AVAILABLE_SCHEDULERS, *AVAILABLE_SCHEDULER_PARAMS):
            hint = suggest(str(schedule.get("name")), AVAILABLE_SCHEDULERS)
            raise UserError(f"NeMo has no model.optim.sched.name={schedule.get('name')}.{hint}")
        floor = schedule.get("min_lr") or 0
        if floor > optim.lr or (floor == optim.lr and schedule.get("constant_steps")):
            raise UserError(f"model.optim.sched.min_lr={floor} is not below model.optim.lr={optim.lr}. Lower it.")
    # Build the optimizer on a dummy parameter, so that it checks its own arguments. Distributed ones need a model.
    if "distributed" not in name and "fused" not in name and not {"args", "_target_"} & settings.keys():
        try:
            get_optimizer(name)([torch.nn.Parameter(torch.zeros(1))], **settings)
        except (TypeError, ValueError) as error:
            raise UserError(f"model.optim does not suit the optimizer {name}: {error}") from error
