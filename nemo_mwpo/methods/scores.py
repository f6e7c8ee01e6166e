"""Defines `PairScores`, the input of every method."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from nemo_mwpo.errors import UserError


@dataclass(kw_only=True)
class PairScores:
    """A batch's scores, each ``[pairs]``. A log-probability is the sum over all of a response's scored tokens."""

    policy_chosen: Tensor
    policy_rejected: Tensor
    reference_chosen: Tensor | None = None
    reference_rejected: Tensor | None = None
    chosen_tokens: Tensor
    rejected_tokens: Tensor
    chosen_reward: Tensor | None = None
    rejected_reward: Tensor | None = None
    # The reference's mean entropy over a response's tokens, divided by log(vocabulary size)
    chosen_entropy: Tensor | None = None
    rejected_entropy: Tensor | None = None
    # log π − log ρ of responses under another pair's prompt. Only its mean is used, so a trainer gives every pair the
    # mean over the step.
    mismatched_log_ratio: Tensor | None = None
    mean_chosen_length: Tensor | None = None  # over the whole step, and so the same for every pair
    # For unpaired feedback: 1 or 0. The row's one response then stands as the chosen one, whichever its label.
    desirable: Tensor | None = None

    def __post_init__(self) -> None:
        policy = torch.as_tensor(self.policy_chosen)
        # Margins reach thousands, where half precision cannot tell two responses apart.
        real = torch.promote_types(policy.dtype, torch.float32)
        for field in fields(self):
            if (given := getattr(self, field.name)) is None:
                continue
            dtype = torch.int64 if field.name.endswith("_tokens") else real
            column = torch.as_tensor(given, dtype=dtype, device=policy.device)
            if column.shape != policy.shape:
                raise UserError(
                    f"{field.name} has shape {tuple(column.shape)}, but policy_chosen has {tuple(policy.shape)}. "
                    "Give one value per pair in every field."
                )
            setattr(self, field.name, column if field.name.startswith("policy_") else column.detach())

    @classmethod
    def from_sides(cls, sides: Mapping[str, Tensor]) -> "PairScores":
        """Builds scores from ``[pairs, 2]`` tensors, chosen first, keyed by field name with ``{}`` for the side."""
        numbered = list(enumerate(("chosen", "rejected")))
        return cls(**{name.format(side): both[:, number] for name, both in sides.items() for number, side in numbered})

    def policy_margin(self, average: bool = False) -> Tensor:
        """Returns Δθ = log π(chosen) − log π(rejected). With ``average``, each term is per token."""
        return torch.sub(*self._per_token(self.policy_chosen, self.policy_rejected, average))

    def reference_margin(self, average: bool = False) -> Tensor:
        """Returns Δref = log ρ(chosen) − log ρ(rejected). With ``average``, each term is per token."""
        return torch.sub(*self._per_token(self.need("reference_chosen"), self.need("reference_rejected"), average))

    def log_ratios(self, average: bool = False) -> tuple[Tensor, Tensor]:
        """Returns log π − log ρ of the chosen and of the rejected response. With ``average``, each is per token."""
        chosen = self.policy_chosen - self.need("reference_chosen")
        rejected = self.policy_rejected - self.need("reference_rejected")
        return self._per_token(chosen, rejected, average)

    def label_sign(self) -> Tensor:
        """Returns 1 for each desirable response of unpaired feedback, and −1 for each other."""
        return 2 * self.need("desirable") - 1

    def need(self, name: str) -> Tensor:
        """Returns the optional field ``name``, or raises if it was not given."""
        if (column := getattr(self, name)) is None:
            raise UserError(f"This method needs {name}, which these PairScores lack. Pass it, one value per pair.")
        return column

    def _per_token(self, chosen: Tensor, rejected: Tensor, average: bool) -> tuple[Tensor, Tensor]:
        return (chosen / self.chosen_tokens, rejected / self.rejected_tokens) if average else (chosen, rejected)
