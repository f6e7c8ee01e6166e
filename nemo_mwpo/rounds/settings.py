"""Defines the ``rounds`` settings, and separates them from those of `train`.

They come only from the command line, since ``rounds.reward`` runs code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.config.overrides import key_of, parse_override, typed_settings
from nemo_mwpo.config.settings import Settings, require_at_least, require_one_of
from nemo_mwpo.errors import UserError
from nemo_mwpo.replies.generating.sampling import Sampling
from nemo_mwpo.replies.rewards.ranking import PAIRINGS
from nemo_mwpo.urls import hiding_secrets

PREFIX = "rounds."
# The keys of `train` that have no meaning here, with what to do instead
NOT_TAKEN = {
    **dict.fromkeys(("data.train", "data.weights"), "Each round makes its own pairs, from rounds.prompts."),
    **dict.fromkeys(("data.validation", "data.validation_size"), "Set rounds.held_out."),
}
_TEXT_KEYS = ("rounds.prompts", "rounds.reward", "rounds.reward_model")
_FEWEST_HELD_OUT, _USUAL_HELD_OUT = 2, (32, 256)  # prompts


@dataclass
class RoundsSettings:
    prompts: Annotated[str | None, "The prompts, as `generate` reads them"] = None
    count: Annotated[int, "The most rounds"] = 3
    samples: Annotated[int, "Replies to each prompt in a round"] = 4
    reward: Annotated[str | None, "MODULE.FUNCTION, a function of (row, reply) that returns a number"] = None
    reward_model: Annotated[str | None, "A reward model instead: a Hugging Face name or folder"] = None
    held_out: Annotated[int | None, "Prompts that only measure the reward. If null, a tenth: 32 to 256."] = None
    pairs: Annotated[str, "Which of a prompt's replies to pair: best-worst or all"] = PAIRINGS[0]
    temperature: Annotated[float, "The temperature of the samples"] = 0.8
    top_p: Annotated[float, "Their top-p"] = 0.95
    max_new_tokens: Annotated[int, "The most tokens in a reply. One that is cut is never the chosen one."] = 2048
    batch_size: Annotated[int | None, "Replies that a device generates at a time. If null, 64."] = None

    def check(self) -> None:
        if not self.prompts or bool(self.reward) == bool(self.reward_model):
            raise UserError("`rounds` needs rounds.prompts, and one of rounds.reward and rounds.reward_model.")
        require_at_least(1, PREFIX, self, "count", "max_new_tokens", "batch_size")
        require_at_least(2, PREFIX, self, "samples")
        require_at_least(_FEWEST_HELD_OUT, PREFIX, self, "held_out")
        require_one_of("rounds.pairs", self.pairs, *PAIRINGS)
        self.sampling(0)

    def sampling(self, seed: int) -> Sampling:
        return Sampling(self.max_new_tokens, self.samples, self.temperature, self.top_p, seed)

    def held_out_of(self, prompts: int) -> int:
        """Returns how many of ``prompts`` to hold out. The default never takes more than half."""
        fewest, most = _USUAL_HELD_OUT
        count = self.held_out or min(max(prompts // 10, fewest), most, prompts // 2)
        if not _FEWEST_HELD_OUT <= count < prompts:
            raise UserError(
                f"{self.prompts} has {prompts:,} prompts, too few to hold out {max(count, _FEWEST_HELD_OUT):,} and "
                "train on the others. Add prompts, or lower rounds.held_out."
            )
        return count


def read_rounds_settings(arguments: Sequence[str]) -> tuple[RoundsSettings, Settings]:
    """Returns the ``rounds`` settings among the ``KEY=VALUE`` arguments, and those of `train`."""
    values, others = {}, []
    for argument in arguments:
        key = key_of(argument)
        if key in NOT_TAKEN:
            raise UserError(f"`rounds` takes no {key}. {NOT_TAKEN[key]}")
        if key.startswith(PREFIX):
            values[key.removeprefix(PREFIX)] = parse_override(argument, _TEXT_KEYS.__contains__).value
        else:
            others.append(argument)
    rounds = typed_settings(RoundsSettings, values, PREFIX)
    rounds.prompts = rounds.prompts and hiding_secrets(rounds.prompts)
    rounds.check()
    settings = read_settings(others)
    if not settings.model.name:
        raise UserError("`rounds` needs model.name, the model to start from.")
    # A recipe may have any of `NOT_TAKEN`.
    data = replace(settings.data, train=None, weights=None, validation=None, validation_size=None)
    return rounds, replace(settings, data=data, output_dir=settings.output_dir or "outputs/rounds")
