"""Loads the policy and its optimizer, and unloads them while another model scores, so that only one is in memory."""

from functools import cached_property

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.engine.checkpoint.format import Checkpoint
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.engine.lora.starting_adapter import check_frozen_head
from nemo_mwpo.engine.optimizer.base import Optimizer
from nemo_mwpo.engine.optimizer.choice import make_optimizer
from nemo_mwpo.engine.parallel.groups import shard_of
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.engine.training.reference import Reference
from nemo_mwpo.engine.weight_files import unchanged_weights
from nemo_mwpo.models.source import ModelSource


class Learner:
    """Holds the policy and its optimizer before a job's first step.

    Use it no later than that: once unloaded, they come back as they are in ``checkpoint``, or in the starting model.
    """

    def __init__(
        self, settings: Settings, inputs: Inputs, world: World, reference: Reference, checkpoint: Checkpoint | None
    ) -> None:
        self.settings = settings
        self.inputs = inputs
        self.world = world
        self.reference = reference
        self.checkpoint = checkpoint
        if inputs.adapter and checkpoint is None:  # A run that has begun is always allowed to resume.
            world.on_rank_zero(lambda: check_frozen_head(inputs.model, inputs.data["train"]))

    @cached_property
    def optimizer(self) -> Optimizer:
        """The optimizer, with its policy. Both are loaded on first use."""
        settings, inputs, world = self.settings, self.inputs, self.world
        with unchanged_weights(inputs.model, world):
            policy = Policy(inputs.model, settings, world, inputs.adapter, trains=True, resumes=bool(self.checkpoint))
        optimizer = make_optimizer(policy, settings.optim)
        self.reference.attach(optimizer)
        if self.checkpoint:
            with world.fail_together():
                for part in optimizer.slices:
                    for field, tensor in part.state.items():
                        tensor.copy_(self.checkpoint.read(part.weight, field, *shard_of(part.weight), part.span))
        # Also without a checkpoint, or Megatron would all-gather in the first forward pass, where ranks may lag.
        optimizer.gather_weights()
        current_backend().release_memory()  # Megatron has moved the weights into buffers of its own.
        return optimizer

    def reuse_or_unload(self, source: ModelSource) -> Policy | None:
        """Returns the policy if it has the weights of ``source``. Otherwise unloads it, and returns None."""
        if source is self.inputs.model and self.checkpoint is None:
            return self.optimizer.policy
        if "optimizer" in vars(self):  # It is loaded.
            del self.optimizer
            self.reference.detach()
            current_backend().release_memory()
        return None
