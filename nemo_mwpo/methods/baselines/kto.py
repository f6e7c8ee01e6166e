"""KTO: Ethayarajh et al., "KTO: Model Alignment as Prospect Theoretic Optimization", ICML 2024."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_mwpo.methods.base import Method, Needs
from nemo_mwpo.methods.scores import PairScores


@dataclass(kw_only=True)
class KTO(Method):
    """With q = log π − log ρ, a desirable response costs σ(β(k − q)) and another σ(β(q − k)), times its class's weight.

    A pair's loss is the mean of its two. k estimates the policy's divergence from the reference: the mean of q over
    mismatched prompts and responses, at least 0.
    """

    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    needs = Needs(mismatched_pairs=True, accepts_unpaired=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("desirable_weight", 0)
        self.require_range("undesirable_weight", 0)

    def preference_loss(self, scores: PairScores) -> Tensor:
        chosen, rejected = scores.log_ratios(self.average_log_probs)
        k = scores.need("mismatched_log_ratio").mean().clamp(min=0)

        def if_desirable(q: Tensor) -> Tensor:
            return self.desirable_weight * (self.beta * (k - q)).sigmoid()

        def if_undesirable(q: Tensor) -> Tensor:
            return self.undesirable_weight * (self.beta * (q - k)).sigmoid()

        if scores.desirable is not None:
            return torch.where(scores.desirable > 0, if_desirable(chosen), if_undesirable(chosen))
        return (if_desirable(chosen) + if_undesirable(rejected)) / 2

    def identity(self) -> dict[str, object]:
        weights = {"desirable_weight": self.desirable_weight, "undesirable_weight": self.undesirable_weight}
        return super().identity() | {name: None for name, weight in weights.items() if weight == 1}
