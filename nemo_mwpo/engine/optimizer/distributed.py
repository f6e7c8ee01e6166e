"""Wraps a `Policy` in Megatron's DDP and its distributed optimizer, which shards AdamW's state as ZeRO-1 does."""

from collections.abc import Iterator

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_mwpo.config.settings import OptimSettings
from nemo_mwpo.engine.optimizer.base import Optimizer, Slice, zero_moments
from nemo_mwpo.engine.parallel.groups import is_tensor_copy
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.patches.megatron.bucket_order import reduce_buckets_in_order
from nemo_mwpo.patches.megatron.optimizer_shards import copy_shards_to_model, main_shards
from nemo_mwpo.patches.megatron.param_gather import wait_for_parameters
from nemo_mwpo.patches.megatron.single_replica import skip_collectives


class MegatronOptimizer(Optimizer):
    """The model is whole on each data-parallel rank, and only the main weights and Adam's moments are sharded."""

    def __init__(self, policy: Policy, settings: OptimSettings) -> None:
        super().__init__(policy, settings)
        self.modules = _wrap_in_ddp(policy)
        policy.modules = list(self.modules)
        adam = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            bf16=policy.config.bf16,
            params_dtype=policy.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self.chain = get_megatron_optimizer(adam, self.modules)
        # Expert-parallel weights have an optimizer of their own, which is a stub on a stage that has none.
        self.optimizers = [inner for inner in self.chain.chained_optimizers if not inner.is_stub_optimizer]
        self.param_groups = [group for inner in self.optimizers for group in inner.optimizer.param_groups]
        for group in self.param_groups:
            # Megatron leaves this to its scheduler, without which norms and biases would decay too.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
        for inner in self.optimizers:
            for shard in inner.get_parameters():
                inner.optimizer.state[shard] = zero_moments(shard)
        self.slices = [part for inner in self.optimizers for part in self._slices(inner)]

    def zero_gradients(self) -> None:
        for module in self.modules:
            module.zero_grad_buffer()
        self.chain.zero_grad()

    def gradients(self) -> tuple[list[Tensor], float]:
        self.chain.prepare_grads()
        gradients = [shard.grad for inner in self.optimizers for shard in inner.get_parameters()]
        return gradients, float(self.chain.get_grad_norm())

    def _update(self) -> None:
        self.chain.step_with_ready_grads()

    def _slices(self, inner: DistributedOptimizer) -> Iterator[Slice]:
        shards = main_shards(inner)
        for weight, parameter in self.policy.weights():
            if parameter in shards:
                start, shard = shards[parameter]
                is_tied_copy = getattr(parameter, "shared", False)
                is_copy = is_tied_copy or is_tensor_copy(weight)
                state = {"weight": shard.detach(), **inner.optimizer.state[shard]}
                yield Slice(weight, slice(start, start + len(shard)), is_copy, state)

    @torch.no_grad()
    def gather_weights(self) -> None:
        """Copies the slices' weights into the model, and all-gathers them over the data-parallel ranks."""
        for inner in self.optimizers:
            copy_shards_to_model(inner)
        for module in self.modules:
            module.start_param_sync(force_sync=True)


def _is_only_replica(policy: Policy) -> bool:
    """Returns whether no gradient needs reducing. Experts may have replicas among the tensor-parallel ranks."""
    has_expert_buffers = any(not getattr(parameter, "allreduce", True) for _, parameter in policy.weights())
    if has_expert_buffers and parallel_state.get_expert_data_parallel_world_size() > 1:
        return False
    return parallel_state.get_data_parallel_world_size(with_context_parallel=True) == 1


def _wrap_in_ddp(policy: Policy) -> list[DistributedDataParallel]:
    """Wraps each of the policy's chunks, and has the pipeline schedule reduce their gradients."""
    config = policy.config
    is_only_replica = _is_only_replica(policy)
    # The reduce-scatter can overlap with the last backward pass. But its hooks wait for every parameter, and a
    # transformers model may skip an expert that gets no token.
    overlap_grad_reduce = not is_only_replica and policy.model.reaches_every_parameter
    # The all-gather can overlap with the next forward pass. An adapter has too few weights for that to gain anything.
    overlap_param_gather = overlap_grad_reduce and policy.adapter is None
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=overlap_grad_reduce,
        overlap_param_gather=overlap_param_gather,
    )
    modules = [
        DistributedDataParallel(config, ddp_config, chunk, disable_bucketing=number > 0)
        for number, chunk in enumerate(policy.chunks)
    ]
    for module in modules:
        reduce_buckets_in_order(module)
        if is_only_replica:
            skip_collectives(module)
        if overlap_param_gather:
            wait_for_parameters(module, module.module.first_uses())
    config.finalize_model_grads_func = finalize_model_grads
    if overlap_grad_reduce:
        no_sync = [module.no_sync for module in modules]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
    return modules
