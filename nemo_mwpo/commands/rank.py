"""``nemo-mwpo rank``: scores several replies to each prompt, and writes them as preference pairs."""

import argparse
import json
from pathlib import Path

from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.replies.files import check_target, prompt_key, read_replies, write_rows
from nemo_mwpo.replies.options import add_settings, check_overrides, open_endpoint
from nemo_mwpo.replies.rewards.choice import KEYS, add_rewards, check_choice, local_reward
from nemo_mwpo.replies.rewards.ranking import PAIRINGS, describe, rank
from nemo_mwpo.replies.rewards.rating import ChatRating
from nemo_mwpo.replies.rewards.reward import Reward
from nemo_mwpo.urls import hiding_secrets


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    check_overrides(options.overrides, KEYS)
    settings = read_settings(options.overrides)
    check_choice(options, "reward")
    rows = [values for _, values in read_replies(options.replies)]
    if len(set(map(prompt_key, rows))) == len(rows):
        raise UserError(f"{options.replies} has no prompt with two replies. Generate it with --samples 4, or more.")
    check_target(options.output, [options.replies])
    reward: Reward
    if options.endpoint:
        reward = ChatRating(open_endpoint(options), options.model, options.request)
    else:
        reward = local_reward(options.reward, options.reward_model, settings, options.batch_size)
    ranking = rank(rows, reward.scores(rows), options.pairs)
    summary = ranking.summary()
    if ranking.pairs:
        write_rows(options.output, ranking.rows())
    say(json.dumps(summary, indent=2) if options.json else "\n".join(describe(summary)))
    if not ranking.pairs:
        raise UserError(f"No prompt gave a pair, so {options.output} was not written.")
    if not options.json:
        say(f"Wrote {options.output}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nemo-mwpo rank", description="Score replies, and write pairs that `train` reads.", allow_abbrev=False
    )
    add = parser.add_argument
    add("replies", type=hiding_secrets, metavar="REPLIES", help="a file from `nemo-mwpo generate --samples N`")
    add_settings(parser, KEYS)
    add("--output", "-o", type=Path, default=Path("pairs.jsonl"), metavar="FILE", help="default: %(default)s")
    add("--pairs", choices=PAIRINGS, default=PAIRINGS[0], help="which replies to pair; default: %(default)s")
    add("--json", action="store_true", help="print the summary as one JSON object")
    add_rewards(parser)
    return parser
