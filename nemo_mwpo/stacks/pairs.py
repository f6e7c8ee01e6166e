"""Turns a stack's summed log-probabilities into our loss and metrics for each pair. It needs only torch."""

import copy
from typing import Any

from torch import Tensor

from nemo_mwpo.methods import Method, PairScores
from nemo_mwpo.scoring.metrics import OVER_PESSIMISTIC_PAIRS, Columns, pair_metrics


def pair_columns(
    method: Method,
    valid: Tensor,
    policy: Tensor,
    reference: Tensor | None,
    tokens: Tensor,
    rewards: Tensor | None = None,
) -> Columns:
    """Returns `pair_metrics`, with 0 for each pair that is not valid.

    ``valid`` is ``[pairs]``. The other tensors are ``[pairs, 2]``, chosen first.
    """
    # An invalid pair's values must not reach the gradient, where 0 · nan is nan.
    given = {"policy_{}": policy, "reference_{}": reference, "{}_reward": rewards}
    sides = {name: both.where(valid[:, None], 0) for name, both in given.items() if both is not None}
    columns = pair_metrics(method, PairScores.from_sides(sides | {"{}_tokens": tokens.clamp(min=1)}))
    return {name: column * valid for name, column in columns.items()}


class Objective:
    """Replaces the preference term of NeMo-RL's or Megatron-Bridge's DPO loss with a method's.

    The stack's own loss still runs, as ``without_preference``, to give its SFT term and its metrics.
    """

    def __init__(self, method: Method, stack_loss: Any) -> None:
        """``stack_loss`` is NeMo-RL's loss function, or Megatron-Bridge's ``dpo`` config."""
        self.method = method
        self.weight = stack_loss.preference_loss_weight
        self.without_preference = copy.copy(stack_loss)
        self.without_preference.preference_loss_weight = 0.0
        self.without_preference.preference_average_log_probs = method.average_log_probs

    def sums(self, policy: Tensor, reference: Tensor, tokens: Tensor, multiplier: Tensor, sft: Tensor) -> Columns:
        """Returns each metric's sum over a micro-batch. ``sft`` is the sum of the stack's SFT term.

        The other arguments are ``[2 * pairs]``. Their rows alternate, chosen first.
        """
        multiplier = multiplier[::2]
        policy, reference, tokens = (rows.reshape(-1, 2) for rows in (policy, reference, tokens))
        columns = pair_columns(self.method, multiplier > 0, policy, reference, tokens)
        sums = {name: column.float().sum() for name, column in columns.items() if name not in ("pairs", "non_finite")}
        sums["preference_loss"] = sums["loss"]
        for name in sums.keys() & {"loss", "unweighted_loss"}:
            sums[name] = self.weight * (multiplier * columns[name]).sum() + sft
        # Both stacks divide by the count of all pairs, but these are means over the pessimistic pairs only.
        for name in OVER_PESSIMISTIC_PAIRS:
            sums[f"{name}_x_share"] = sums.pop(name)
        return sums
