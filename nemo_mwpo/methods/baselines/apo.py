"""APO-zero: D'Oosterlinck et al., "Anchored Preference Optimization and Contrastive Revisions", TACL 2025."""

from dataclasses import dataclass

from torch import Tensor

from nemo_mwpo.methods.base import Method, Needs
from nemo_mwpo.methods.scores import PairScores


@dataclass(kw_only=True)
class APOZero(Method):
    """loss = σ(−β·q(chosen)) + σ(β·q(rejected)), with q = log π − log ρ. An unpaired row has only its own term."""

    needs = Needs(accepts_unpaired=True)

    def preference_loss(self, scores: PairScores) -> Tensor:
        chosen, rejected = scores.log_ratios(self.average_log_probs)
        if scores.desirable is not None:
            return (-self.beta * scores.label_sign() * chosen).sigmoid()
        return (-self.beta * chosen).sigmoid() + (self.beta * rejected).sigmoid()
