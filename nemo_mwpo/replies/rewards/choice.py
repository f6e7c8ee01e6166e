"""Lets a command choose its reward: a function, a reward model or a chat endpoint."""

import argparse

from nemo_mwpo.backends import use_backend
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.errors import UserError
from nemo_mwpo.replies.options import add_endpoint, at_least
from nemo_mwpo.replies.rewards.function import RewardFunction
from nemo_mwpo.replies.rewards.model import RewardModel
from nemo_mwpo.replies.rewards.reward import Reward

KEYS = ("model.trust_remote_code", "backend", "cache_dir")  # the settings of `train` that a reward reads
DEFAULT_BATCH_SIZE = 8


def add_rewards(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("with a function").add_argument
    add("--reward", metavar="MODULE.FUNCTION", help="a function of (row, reply) that returns a number")
    add = parser.add_argument_group("with a reward model").add_argument
    add("--reward-model", metavar="NAME", help="a Hugging Face name or folder")
    add("--batch-size", type=at_least(1), default=DEFAULT_BATCH_SIZE, metavar="N", help="default: %(default)s")
    add_endpoint(parser, "with a chat model", parallel=4)


def check_choice(options: argparse.Namespace, noun: str) -> None:
    """Raises unless the options name exactly one reward, which the command calls its ``noun``."""
    named = [name for name in (options.reward, options.reward_model, options.endpoint) if name]
    if len(named) != 1 or bool(options.endpoint) != bool(options.model):
        raise UserError(
            f"Name one {noun}: --reward MODULE.FUNCTION, --reward-model NAME, or --endpoint URL with --model NAME."
        )


def local_reward(
    function: str | None, model: str | None, settings: Settings, batch_size: int = DEFAULT_BATCH_SIZE
) -> Reward:
    """Returns the reward function or, without one, the reward model on this machine's first device."""
    if function:
        return RewardFunction(function)
    assert model
    backend = use_backend(settings.backend)
    backend.attach(0)
    return RewardModel(model, settings.model.trust_remote_code, backend, batch_size)
