"""Checks that another stack can run a method, and merges the method's settings with the stack's."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.methods import Method, Needs, make_method

# For error messages: what a method asks for if this field of its `Needs` differs from DPO's
_NEED_DESCRIPTIONS = {
    "rejected": "training without a rejected response",
    "mean_tokens": "the mean length of a step's responses",
    "moving_reference": "a reference that moves",
    "rewards": "each response's reward",
    "mismatched_pairs": "scores of responses under other pairs' prompts",
    "reference_entropy": "the reference's entropy (unless contextual_scaling is false)",
}


@dataclass(frozen=True)
class Stack:
    """Describes another library's DPO: how it sets β, and what it can supply to a method."""

    name: str
    beta_key: str
    default_beta: float
    supplies: tuple[str, ...] = ()  # fields of `Needs`, beyond a fixed reference

    def lacks(self, method: Method) -> list[str]:
        """Returns a description of each thing that ``method`` needs and this stack does not supply."""
        return [
            description
            for need, description in _NEED_DESCRIPTIONS.items()
            if getattr(method.needs, need) != getattr(Needs(), need) and need not in self.supplies
        ]

    def check(self, name: str, settings: Mapping[str, object]) -> Method:
        """Returns the method with ``settings`` alone, or raises if this stack cannot run it."""
        method = make_method(name, **settings)
        if lacking := self.lacks(method):
            raise UserError(
                f"The method {name} needs {' and '.join(lacking)}, which {self.name}'s DPO does not supply. "
                "Choose another method, or run this one with `nemo-mwpo train`."
            )
        return method

    def method(self, name: str, settings: Mapping[str, object], **configured: Any) -> Method:
        """Returns the method to train with, and prints its settings.

        ``settings`` override those that are ``configured`` in the stack, which override the method's defaults.
        """
        self.check(name, settings)
        default_method = make_method(name)
        defaults = asdict(default_method)
        # SimPO, ORPO and RainbowPO score per token, where a β that was meant for sums would hardly train.
        if default_method.average_log_probs:
            configured["average_log_probs"] = True
            if configured["beta"] == self.default_beta:
                del configured["beta"]
        from_stack = {key: value for key, value in configured.items() if key in defaults and key not in settings}
        method = make_method(name, **from_stack, **settings)
        say(f"Method: {name} ({method.describe()})")
        if "beta" in from_stack and method.beta != defaults["beta"]:
            say(
                f"beta={method.beta} comes from {self.name}'s {self.beta_key}; "
                f"the default of {name} is {defaults['beta']}."
            )
        return method


NEMO_RL = Stack("NeMo-RL", "dpo.reference_policy_kl_penalty", 0.05)
BRIDGE = Stack("Megatron-Bridge", "dpo.reference_policy_kl_penalty", 0.05)
TRL = Stack("TRL", "DPOConfig.beta", 0.1, supplies=("moving_reference", "rewards"))
