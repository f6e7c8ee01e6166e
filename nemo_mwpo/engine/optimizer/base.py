"""The interface of an optimizer, and the part of a step that does not depend on how the weights are sharded."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_mwpo.config.settings import OptimSettings
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.patches.torch_foreach import scale_all
from nemo_mwpo.scoring.metrics import check_norm


@dataclass(frozen=True)
class Slice:
    """The contiguous part of one flattened parameter that this rank updates.

    Checkpoints and the moving reference see the optimizer's state only in this form, whatever the kind of model.
    """

    weight: Weight
    span: slice  # within this rank's tensor-parallel shard of the weight, flattened
    is_copy: bool  # whether another rank saves the same values, as for a replicated norm or a tied head
    state: dict[str, Tensor]  # all that a checkpoint holds of it, in float32: "weight", "exp_avg", "exp_avg_sq"…


def zero_moments(shard: Tensor) -> dict[str, Tensor]:
    """Returns Adam's state. It is allocated early, so that the dry run needs as much memory as a step will."""
    return {name: torch.zeros_like(shard) for name in ("exp_avg", "exp_avg_sq")}


class Optimizer(ABC):
    """Reduces the policy's gradients and updates its weights with AdamW. Every rank calls each method."""

    slices: list[Slice]
    param_groups: list[dict[str, Any]]

    def __init__(self, policy: Policy, settings: OptimSettings) -> None:
        self.policy = policy
        self.settings = settings
        # Whatever changes the slices calls this first. It waits for a checkpoint that is still reading them.
        self.before_change: Callable[[], object] = lambda: None

    @torch.no_grad()
    def step(self, step: int, rate: float) -> float:
        """Clips the gradient, and takes step number ``step`` at the learning rate ``rate``. Returns the norm."""
        gradients, norm = self.gradients()
        check_norm(norm, step)
        if self.settings.clip_grad and norm > self.settings.clip_grad and gradients:
            scale_all(gradients, self.settings.clip_grad / (norm + 1e-6))
        for group in self.param_groups:
            group["lr"], group["step"] = rate, step - 1
        self.before_change()
        self._update()
        return norm

    @abstractmethod
    def zero_gradients(self) -> None: ...

    @abstractmethod
    def gather_weights(self) -> None:
        """Makes the model compute with the weights that the slices now have."""

    @abstractmethod
    def gradients(self) -> tuple[list[Tensor], float]:
        """Returns the reduced gradients of this rank's slices, and the norm of the whole model's gradient."""

    @abstractmethod
    def _update(self) -> None:
        """Applies the `gradients` to the slices and to the model."""
