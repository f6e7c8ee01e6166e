"""Supervised fine-tuning, which gives the preference methods their starting model."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from nemo_mwpo.methods.base import Method, Needs
from nemo_mwpo.methods.scores import PairScores


@dataclass(kw_only=True)
class SFT(Method):
    """loss = −log π(chosen) / |chosen|, so that every row counts alike.

    With ``average_over_tokens``, the divisor is the step's mean |chosen| instead, so that every token does.
    """

    average_over_tokens: bool = False

    # The loss has none of these, so they are not settings.
    beta: ClassVar[float] = 1.0  # type: ignore[misc]
    average_log_probs: ClassVar[bool] = False  # type: ignore[misc]
    sft_weight: ClassVar[float] = 0.0  # type: ignore[misc]

    @property
    def needs(self) -> Needs:
        return Needs(reference=False, rejected=False, mean_tokens=self.average_over_tokens)

    def preference_loss(self, scores: PairScores) -> Tensor:
        tokens = scores.need("mean_chosen_length") if self.average_over_tokens else scores.chosen_tokens
        return -scores.policy_chosen / tokens

    def identity(self) -> dict[str, object]:
        return super().identity() | {"average_over_tokens": self.average_over_tokens or None}
