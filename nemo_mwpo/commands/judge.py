"""``nemo-mwpo judge``: says how often the replies in one file are preferred to those in another."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from nemo_mwpo.backends import use_backend
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.chat_judge import ChatJudge
from nemo_mwpo.replies.endpoint import Endpoint
from nemo_mwpo.replies.matches import read_matches
from nemo_mwpo.replies.options import add_settings, at_least, check_overrides
from nemo_mwpo.replies.outcome import Judge, judge_matches, summarise_verdicts
from nemo_mwpo.replies.outputs import check_target, write_rows
from nemo_mwpo.replies.reward_model import RewardModel
from nemo_mwpo.replies.win_rates import MIN_LONGER_REPLIES
from nemo_mwpo.urls import hiding_secrets

_KEYS = ("model.trust_remote_code", "backend", "cache_dir")
_REASONS_SHOWN = 5


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    check_overrides(options.overrides, _KEYS)
    settings = read_settings(options.overrides)
    if bool(options.reward_model) == bool(options.endpoint) or bool(options.endpoint) != bool(options.model):
        raise UserError("Name one judge: --reward-model NAME, or --endpoint URL with --model NAME.")
    matches, only_a, only_b = read_matches(options.a, options.b)
    if options.output:
        check_target(options.output, [options.a, options.b])
    judge: Judge
    if options.endpoint:
        endpoint = Endpoint(options.endpoint, options.key_variable, options.timeout, options.retries, options.parallel)
        judge = ChatJudge(endpoint, options.model, options.request, options.parallel)
    else:
        backend = use_backend(settings.backend)
        backend.attach(0)
        judge = RewardModel(options.reward_model, settings.model.trust_remote_code, backend, options.batch_size)
    rows = judge_matches(matches, judge)
    if options.output:
        write_rows(options.output, rows)
    result = {"a": options.a, "b": options.b, "judge": options.reward_model or options.model} | summarise_verdicts(rows)
    result |= {"only_in_a": only_a, "only_in_b": only_b}
    say(json.dumps(result, indent=2) if options.json else "\n".join(_format_result(result)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nemo-mwpo judge", description="Say how often A's replies are preferred to B's.", allow_abbrev=False
    )
    add = parser.add_argument
    add("a", type=hiding_secrets, metavar="A", help="a file from `nemo-mwpo generate`")
    add("b", type=hiding_secrets, metavar="B", help="another, for the same prompts: the baseline")
    add_settings(parser, _KEYS)
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--output", "-o", type=Path, metavar="FILE", help="write each prompt's verdict, as .json or .jsonl")
    add = parser.add_argument_group("a reward model as the judge").add_argument
    add("--reward-model", metavar="NAME", help="a Hugging Face name or folder")
    add("--batch-size", type=at_least(1), default=8, metavar="N", help="default: %(default)s")
    add = parser.add_argument_group("a chat model as the judge").add_argument
    add("--endpoint", metavar="URL", help="an OpenAI-compatible server, such as http://localhost:8000/v1")
    add("--model", metavar="NAME", help="the model to ask there")
    add("--key-variable", metavar="NAME", help="the environment variable that holds the key. Without it, none is sent.")
    add(
        "--request",
        type=_parse_request_fields,
        default={},
        metavar="JSON",
        help="more fields for each request; null takes one out",
    )
    add("--parallel", type=at_least(1), default=4, metavar="N", help="requests at a time; default: %(default)s")
    add("--timeout", type=at_least(1), default=300, metavar="SECONDS", help="default: %(default)s")
    add("--retries", type=at_least(0), default=5, metavar="N", help="default: %(default)s")
    return parser


def _parse_request_fields(text: str) -> Json:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"temperature": null}'""") from None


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
