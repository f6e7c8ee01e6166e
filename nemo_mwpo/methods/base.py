"""Defines `Method`, the base class of every loss, and `Needs`, by which a method declares its inputs."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass

from torch import Tensor

from nemo_mwpo.errors import UserError
from nemo_mwpo.methods.scores import PairScores


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a trainer must supply to a method. A trainer goes by this, and never by the method's name."""

    reference: bool = True
    rejected: bool = True  # If false, a row may hold a single conversation.
    accepts_unpaired: bool = False  # If true, the data may instead be single responses with labels.
    mean_tokens: bool = False  # of the chosen responses in a step
    reference_entropy: bool = False
    rewards: bool = False  # If true, a row that lacks rewards is dropped where other rows have them.
    mismatched_pairs: bool = False  # KTO's: responses that are scored under other pairs' prompts
    # (steps, mix): after every so many steps, the reference's weights move this share of the way to the policy's.
    moving_reference: tuple[int, float] | None = None


@dataclass(kw_only=True)
class Method(ABC):
    """A preference loss. Its dataclass fields are its settings, and hold their only defaults."""

    beta: float = 0.1
    average_log_probs: bool = False
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.beta <= 0:
            raise UserError(f"method.beta={self.beta} would ignore or reverse the preferences. Make it positive.")
        self.require_range("sft_weight", 0)

    @property
    def needs(self) -> Needs:
        return Needs()

    @abstractmethod
    def preference_loss(self, scores: PairScores) -> Tensor:
        """Returns the method's own term, ``[pairs]``."""

    def loss(self, scores: PairScores) -> Tensor:
        """Returns the loss, ``[pairs]``: the preference term, plus sft_weight · −log π(chosen) / |chosen|."""
        loss = self.preference_loss(scores)
        self.require_per_pair("preference_loss", loss, scores)  # before the SFT term broadcasts it
        return self.with_sft(loss, scores)

    def with_sft(self, loss: Tensor, scores: PairScores) -> Tensor:
        if not self.sft_weight:
            return loss
        weight = self.sft_weight if scores.desirable is None else self.sft_weight * scores.desirable
        return loss - weight * scores.policy_chosen / scores.chosen_tokens

    def reward_margin(self, scores: PairScores) -> Tensor:
        """Returns z = β(Δθ − Δref), ``[pairs]``."""
        average = self.average_log_probs
        return self.beta * (scores.policy_margin(average) - scores.reference_margin(average))

    def metrics(self, scores: PairScores) -> dict[str, Tensor]:
        """Returns the method's own metrics, each ``[pairs]``. A run reports their means."""
        return {}

    def identity(self) -> dict[str, object]:
        """Returns the settings that must match a checkpoint's on resuming. None matches a setting that it lacks."""
        return asdict(self)

    def describe(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in asdict(self).items())

    def require_per_pair(self, what: str, value: object, scores: PairScores) -> None:
        """Raises unless ``value``, which the function ``what`` returned for ``scores``, is a tensor of ``[pairs]``."""
        if isinstance(value, Tensor) and value.shape == scores.policy_chosen.shape:
            return
        if not isinstance(value, Tensor):
            found = f"a {type(value).__name__}"
        elif value.numel() == 1:
            found = "a single number"
        else:
            found = f"a tensor of shape {list(value.shape)}"
        raise UserError(
            f"{type(self).__name__}.{what} returned {found}, but must return a tensor with one value for each pair, "
            "shaped like scores.policy_chosen. Leave out any .mean() or .sum(): the trainer takes the mean, over all "
            "of a step's pairs."
        )

    def require_range(self, setting: str, low: float, high: float = math.inf) -> None:
        value = getattr(self, setting)
        if not low <= value <= high:
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"method.{setting}={value} is out of range. It must be {allowed}.")
