"""AdamW for a model under FSDP2. Each rank updates its own shards, which are the float32 main weights."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from nemo_mwpo.backends import current_backend
from nemo_mwpo.config.settings import OptimSettings
from nemo_mwpo.engine.optimizer.base import Optimizer, Slice, zero_moments
from nemo_mwpo.engine.parallel.fsdp import ShardedModel
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.patches.megatron.optimizer import AdamW
from nemo_mwpo.patches.torch_foreach import l2_norms


class ShardedOptimizer(Optimizer):
    """Also averages gradients over the copies of the model, and over all ranks where FSDP2 leaves a parameter whole.

    FSDP2's own hybrid sharding would hold a second copy of the gradients until a step's last micro-batch.
    """

    def __init__(self, policy: Policy, settings: OptimSettings, model: ShardedModel) -> None:
        super().__init__(policy, settings)
        self.model = model
        self.slices = []
        self._main_grads: list[Tensor] = []  # of each slice
        self._replicated: list[tuple[Parameter, Tensor]] = []  # each with its flat main weight
        self._to_average: list[tuple[Tensor, dist.ProcessGroup]] = []
        decayed: list[Tensor] = []
        undecayed: list[Tensor] = []
        for weight, parameter in policy.weights():
            for part in self._slices(weight, parameter):
                self.slices.append(part)
                # Megatron's optimizer has the same rule.
                decays = parameter.dim() != 1 and not weight.name.endswith(".bias")
                (decayed if decays else undecayed).append(part.state["weight"])

        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
        self.adam = AdamW(groups, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay)
        self.param_groups = self.adam.param_groups
        for part in self.slices:
            main = part.state["weight"]
            self.adam.state[main] = zero_moments(main)
            part.state.update(self.adam.state[main])

    def _slices(self, weight: Weight, parameter: Parameter) -> Iterator[Slice]:
        """Yields this rank's slice of a parameter. One with fewer rows than there are ranks leaves some without."""
        rank = dist.get_rank()
        if isinstance(parameter, DTensor):
            # FSDP2 adds to this. If it were allocated during the backward pass, it would fragment the memory.
            parameter.grad = gradient = torch.zeros_like(parameter)
            main, main_grad = (_local(tensor) for tensor in (parameter, gradient))
            shards = self.model.groups.mesh.size()
            start = rank % shards * math.ceil(len(parameter) / shards) * math.prod(parameter.shape[1:])
            is_copy, copies = rank >= shards, self.model.groups.replicas
        else:
            main = parameter.detach().to(torch.float32, copy=True).flatten()
            main_grad = torch.zeros_like(main)
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, main_grad))
            self._replicated.append((parameter, main))
            start, is_copy, copies = 0, rank > 0, dist.group.WORLD
        main.grad = main_grad
        if len(main):
            self._main_grads.append(main_grad)
            if copies:
                self._to_average.append((main_grad, copies))
            yield Slice(weight, slice(start, start + len(main)), is_copy, {"weight": main})

    def zero_gradients(self) -> None:
        self.adam.zero_grad(set_to_none=False)

    def gradients(self) -> tuple[list[Tensor], float]:
        for gradient, copies in self._to_average:
            dist.all_reduce(gradient.div_(copies.size()), group=copies)
        counted = [grad for part, grad in zip(self.slices, self._main_grads, strict=True) if not part.is_copy]
        zero = torch.zeros(1, device=current_backend().device)  # in case this rank has only copies
        squares = torch.stack(l2_norms([zero, *counted])).square().sum()
        dist.all_reduce(squares)
        return self._main_grads, float(squares.sqrt())

    def _update(self) -> None:
        self.adam.step()
        self.gather_weights()

    @torch.no_grad()
    def gather_weights(self) -> None:
        self.model.reshard()
        for parameter, main in self._replicated:
            parameter.copy_(main.view_as(parameter))


def _local(tensor: Any) -> Tensor:
    """Returns this rank's shard of a `DTensor`, as a flat view."""
    return tensor.to_local().detach().view(-1)


def _move_gradient(main_grad: Tensor, parameter: Parameter) -> None:
    """Adds a parameter's gradient to its float32 sum."""
    if parameter.grad is not None:
        main_grad += parameter.grad.flatten()
        parameter.grad = None
