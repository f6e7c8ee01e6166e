"""Shards a model's weights and gradients over the data-parallel ranks with torch's FSDP2, as ZeRO-3 does.

Each layer is all-gathered when it is called, so all ranks must call the same layers in the same order.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from nemo_mwpo.backends import current_backend
from nemo_mwpo.config.settings import ParallelSettings
from nemo_mwpo.patches.torch_fsdp import reduce_unused_parameters
from nemo_mwpo.patches.torch_fsdp_gloo import communicate_in_place

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Result = TypeVar("Result")


@dataclass(frozen=True)
class ShardGroups:
    """This rank's process groups, where consecutive ranks share one copy of the weights."""

    mesh: "DeviceMesh"  # the ranks that share this rank's copy
    replicas: dist.ProcessGroup | None  # the ranks that have the same shards as this one, if there are several copies


def shard_groups(parallel: ParallelSettings) -> ShardGroups:
    """Returns the groups that the settings ask for. All ranks call it."""
    return _shard_groups(dist.group.WORLD, parallel.shard_group or dist.get_world_size(), parallel.timeout_seconds)


@functools.cache  # Process groups hold threads and sockets, so every model of a job uses the same ones.
def _shard_groups(world: dist.ProcessGroup, size: int, timeout: float) -> ShardGroups:
    from torch.distributed.device_mesh import DeviceMesh

    def own_group(ranks: Tensor) -> dist.ProcessGroup:
        return dist.new_subgroups_by_enumeration(ranks.tolist(), timedelta(seconds=timeout))[0]

    device_type = current_backend().device.type
    if size == world.size():
        return ShardGroups(DeviceMesh.from_group(world, device_type), None)
    ranks = torch.arange(world.size()).view(-1, size)
    return ShardGroups(DeviceMesh.from_group(own_group(ranks), device_type), own_group(ranks.T))


class ShardedModel:
    """A model under FSDP2. It may be used only within `call` and `differentiable_call`, which all ranks make together.

    What lies outside the layers, such as the embeddings and the head, is all-gathered for the whole of such a call.
    """

    def __init__(
        self,
        model: Module,
        layers: Sequence[Module],
        replicated: Collection[Parameter],
        fill: Callable[[Sequence[Parameter]], None],
        dtype: torch.dtype,
        trains: bool,
        groups: ShardGroups,
    ) -> None:
        """Shards ``model``, whose parameters are on the meta device, and computes in ``dtype``.

        ``fill`` gives values to one layer's parameters at a time. If it ``trains``, the shards are float32 main
        weights, whose gradients FSDP2 averages within this rank's copy. The ``replicated`` parameters stay whole.
        """
        self.groups = groups
        self._root: Any = _Root(model)
        if not trains:
            model.requires_grad_(False)
        # FSDP2 casts float32 main weights to one dtype as it all-gathers them. It leaves a frozen model's as they are.
        self._cast_to = dtype if any(parameter.requires_grad for parameter in model.parameters()) else None
        self._replicated = set(replicated)
        for parameter in model.parameters():
            if parameter.dim() == 0 or self._cast_to not in (None, parameter.dtype):
                self._replicated.add(parameter)
        fill([parameter for parameter in model.parameters() if parameter in self._replicated])
        for layer in layers:
            self._shard(layer, fill, reshard_after_forward=True)
            _protect_calls(layer)
        # The backward pass begins with the head, so that would be all-gathered again at once.
        self._shard(self._root, fill, reshard_after_forward=False)

    def _shard(self, module: Any, fill: Callable[[Sequence[Parameter]], None], reshard_after_forward: bool) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        parameters = [parameter for parameter in module.parameters() if parameter.is_meta]
        fill(parameters)
        for parameter in parameters:
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        fully_shard(
            module,
            mesh=self.groups.mesh,
            reshard_after_forward=reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(self._cast_to, reduce_dtype=torch.float32, cast_forward_inputs=False),
            ignored_params=self._replicated,
        )
        for parameter in parameters:  # FSDP2 has replaced them, but a caller may still refer to them.
            parameter.data = parameter.new_empty(0)
        module.set_force_sum_reduction_for_comms(True)  # Not every library of collectives can average.
        reduce_unused_parameters(module)
        if dist.get_backend() == "gloo":
            communicate_in_place(module)

    def start(self) -> None:
        """Has FSDP2 finish its set-up, which it does in the first call, and which may move the shards in memory."""
        self.call(lambda: None)
        self.reshard()

    def call(self, work: Callable[[], Result]) -> Result:
        """Returns the result of ``work``, which may run the model any number of times, without gradients."""
        with torch.no_grad():
            return self._root(work)

    def differentiable_call(self, forward: Callable[[], Tensor]) -> Tensor:
        """Returns the result of ``forward``, which runs the model once."""
        if not torch.is_grad_enabled():
            return self.call(forward)
        return _SeparateBackward.apply(functools.partial(self._root, forward), torch.empty(0, requires_grad=True))

    def reshard(self) -> None:
        """Frees what a call without gradients has left all-gathered. That would be stale once the shards change."""
        self._root.reshard()


class _Root(Module):
    """FSDP2's outermost module. Its forward pass is any function, so that it can include our head, or generation."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


class _SeparateBackward(torch.autograd.Function):
    """Gives a forward pass a backward pass of its own.

    A micro-batch may take several forward passes. In one graph, autograd would hold each weight's whole gradient until
    the last of them had added to it, which comes to the gradient of the whole model.
    """

    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Tensor], requires_grad: Tensor) -> Tensor:
        with torch.enable_grad():
            ctx.output = forward()
        return ctx.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        vars(ctx).pop("output").backward(gradient)
        return None, None


@dataclass(frozen=True, eq=False)
class _Opaque:
    """Hides an argument from FSDP2, which cannot look into a closure."""

    get: Callable[[], object]


def _protect_calls(layer: Module) -> None:
    """Keeps FSDP2's hooks on a layer from changing what the model computes.

    FSDP2 copies a dict or list among the arguments, and some layers pass their keys and values on by writing to one.
    It also misses the backward pass if an output is a view that the model then changes in place.
    """

    def hide(value: object) -> object:
        return value if isinstance(value, Tensor | tuple) else _Opaque(lambda: value)

    def reveal(value: object) -> object:
        return value.get() if isinstance(value, _Opaque) else value

    def mapping(change: Callable[[object], object]) -> Callable[..., tuple[tuple, dict]]:
        return lambda _, args, kwargs: (tuple(map(change, args)), {name: change(x) for name, x in kwargs.items()})

    def without_views(output: object) -> object:
        if type(output) is tuple:
            return tuple(map(without_views, output))
        return output.clone() if isinstance(output, Tensor) and output.requires_grad and output._is_view() else output

    layer.register_forward_pre_hook(mapping(hide), with_kwargs=True, prepend=True)
    layer.register_forward_pre_hook(mapping(reveal), with_kwargs=True)
    layer.register_forward_hook(lambda _, __, output: without_views(output), prepend=True)
