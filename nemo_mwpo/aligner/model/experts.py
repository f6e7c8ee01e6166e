"""Fixes expert parallelism in NeMo's GPT.

NeMo 2.2 allows it only with float32 master weights (``megatron_amp_O2``), and then clips its gradients wrongly.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import LightningModule
from megatron.core import parallel_state
from nemo.collections.nlp.modules.common.megatron.clip_grads import clip_grad_norm_fp32
from omegaconf import DictConfig, open_dict
from torch import Tensor

from nemo_mwpo.cluster.collectives import all_reduce
from nemo_mwpo.patches.torch_foreach import scale_all

EXPERT_SIZE = "expert_model_parallel_size"


def expert_size(model: DictConfig) -> int:
    return model.get(EXPERT_SIZE, 1)


def choose_dispatcher(model: DictConfig) -> None:
    """Selects the all-to-all token dispatcher. Megatron's default needs equally many tokens on every rank."""
    if model.get("num_moe_experts") and expert_size(model) > 1:
        with open_dict(model):
            model.moe_token_dispatcher_type = "alltoall"


def hide_expert_size(model: DictConfig) -> None:
    """Sets the expert-parallel size to 1, to pass NeMo's constructor's checks. The ranks are assigned by then."""
    if expert_size(model) > 1:
        model[EXPERT_SIZE] = 1


def exclude_experts_from_broadcast(model: LightningModule) -> None:
    """Keeps torch's DDP, which NeMo uses without master weights, from broadcasting rank 0's experts to every rank."""
    names = [name for name, weight in model.named_parameters() if _is_expert_parallel(weight)]
    model._ddp_params_and_buffers_to_ignore = names


@contextmanager
def average_experts_separately(model: LightningModule) -> Iterator[None]:
    """Hides the experts' gradients from NeMo's all-reduce, and then averages them over the expert data-parallel group.

    Without master weights, NeMo would average the gradients of different experts.
    """
    expert_gradients = [
        (weight, weight.grad)
        for weight in model.parameters()
        if _is_expert_parallel(weight) and weight.grad is not None
    ]
    for weight, _ in expert_gradients:
        weight.grad = None
    yield
    for weight, gradient in expert_gradients:
        # An expert sees the tokens of its whole expert-parallel group, so the divisor is that of any other weight.
        gradient /= parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        torch.distributed.all_reduce(gradient, group=parallel_state.get_expert_data_parallel_group())
        weight.grad = gradient


@torch.no_grad()
def clip_with_experts(model: LightningModule, limit: float) -> float:
    """Clips the gradients to a global norm of ``limit``, and returns the norm before clipping.

    NeMo's norm would count only this rank's experts, so the replicas would clip differently and drift apart.
    """
    weights = (model._optimizer if model.megatron_amp_O2 else model).get_parameters_with_grad()
    dense = clip_grad_norm_fp32([weight for weight in weights if not _is_expert_parallel(weight)], math.inf)
    squares = sum(
        (weight.grad.norm() ** 2 for weight in weights if _is_expert_parallel(weight)), torch.zeros_like(dense)
    )
    squares = all_reduce(squares, parallel_state.get_expert_tensor_model_pipeline_parallel_group())
    norm = math.sqrt(float(dense**2 + squares))
    if weights and norm > limit:
        scale_all([weight.grad for weight in weights], limit / (norm + 1e-6))
    return norm


def _is_expert_parallel(weight: Tensor) -> bool:
    return not getattr(weight, "allreduce", True)
