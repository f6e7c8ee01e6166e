"""``nemo-mwpo judge``: says how often the replies in one file are preferred to those in another."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.console import say
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.files import check_target, write_rows
from nemo_mwpo.replies.judging.chat_judge import ChatJudge
from nemo_mwpo.replies.judging.matches import read_matches
from nemo_mwpo.replies.judging.outcome import Judge, judge_matches, summarise_verdicts
from nemo_mwpo.replies.judging.reward_judge import RewardJudge
from nemo_mwpo.replies.judging.win_rates import MIN_LONGER_REPLIES
from nemo_mwpo.replies.options import add_settings, check_overrides, open_endpoint
from nemo_mwpo.replies.rewards.choice import KEYS, add_rewards, check_choice, local_reward
from nemo_mwpo.urls import hiding_secrets

_REASONS_SHOWN = 5


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    check_overrides(options.overrides, KEYS)
    settings = read_settings(options.overrides)
    check_choice(options, "judge")
    matches, only_a, only_b = read_matches(options.a, options.b)
    if options.output:
        check_target(options.output, [options.a, options.b])
    judge: Judge
    if options.endpoint:
        judge = ChatJudge(open_endpoint(options), options.model, options.request)
    else:
        judge = RewardJudge(local_reward(options.reward, options.reward_model, settings, options.batch_size))
    rows = judge_matches(matches, judge)
    if options.output:
        write_rows(options.output, rows)
    name = options.reward or options.reward_model or options.model
    result = {"a": options.a, "b": options.b, "judge": name} | summarise_verdicts(rows)
    result |= {"only_in_a": only_a, "only_in_b": only_b}
    say(json.dumps(result, indent=2) if options.json else "\n".join(_format_result(result)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nemo-mwpo judge", description="Say how often A's replies are preferred to B's.", allow_abbrev=False
    )
    add = parser.add_argument
    add("a", type=hiding_secrets, metavar="A", help="a file from `nemo-mwpo generate`")
    add("b", type=hiding_secrets, metavar="B", help="another, for the same prompts: the baseline")
    add_settings(parser, KEYS)
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--output", "-o", type=Path, metavar="FILE", help="write each prompt's verdict, as .json or .jsonl")
    add_rewards(parser)
    return parser


def _format_result(result: Json) -> Iterator[str]:
    """Yields the lines that are printed without --json."""
    yield f"{result['a']} against {result['b']}, on {result['pairs']:,} prompts, judged by {result['judge']}"
    yield f"  Win rate           {_format_rate(result['win_rate'])}"
    if controlled := result["length_controlled_win_rate"]:
        yield f"  Length-controlled  {_format_rate(controlled)}"
    else:
        yield (
            f"  Length-controlled  unknown: it needs {MIN_LONGER_REPLIES} longer replies from each, "
            f"and they have {result['a_longer']:,} and {result['b_longer']:,}"
        )
    identical = f" ({result['identical']:,} identical)" if result["identical"] else ""
    yield f"  Verdicts           {result['wins']:,} won, {result['losses']:,} lost, {result['ties']:,} tied{identical}"
    if result["reward_a"] is not None:
        yield f"  Mean reward        {result['reward_a']:.4g} against {result['reward_b']:.4g}"
    yield f"  Mean length        {result['characters_a']:,.0f} characters against {result['characters_b']:,.0f}"
    if result["orders_disagree"]:
        yield f"On {result['orders_disagree']:,}, the verdict changed with the order. The two are averaged."
    reasons = list(result["no_verdict"].items())
    yield from (f"{count:,} left out: {reason}" for reason, count in reasons[:_REASONS_SHOWN])
    others = sum(count for _, count in reasons[_REASONS_SHOWN:])
    if others:
        yield f"{others:,} left out for other reasons, which --json lists"
    for side in "ab":
        if unmatched := result[f"only_in_{side}"]:
            first = unmatched[0][:60]
            yield f"{len(unmatched):,} left out: only {result[side]} has the prompt (the first is {first!r})"


def _format_rate(rate: Json) -> str:
    noise = ", so within noise of an even match" if rate["low"] <= 0.5 <= rate["high"] else ""
    return f"{rate['value']:.1%} (95% interval {rate['low']:.1%} to {rate['high']:.1%}{noise})"
