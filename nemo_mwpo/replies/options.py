"""Parses the arguments that the `generate`, `rank` and `judge` commands have in common."""

import argparse
import json
from collections.abc import Callable, Sequence

from nemo_mwpo.config.overrides import key_of
from nemo_mwpo.errors import UserError, suggest
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.endpoint import Endpoint


def at_least(minimum: int) -> Callable[[str], int]:
    """Returns an argparse type for whole numbers of ``minimum`` or more."""

    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {minimum} or more")
        return int(text)

    return read


def add_settings(parser: argparse.ArgumentParser, keys: Sequence[str]) -> None:
    """Lets the command take KEY=VALUE overrides, and lists ``keys`` in its help."""
    meaning = f"as for `train`: {', '.join(keys)}"
    # Without a default, argparse lists this among the required arguments whenever another one is missing.
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=meaning)


def check_overrides(overrides: Sequence[str], keys: Sequence[str]) -> None:
    """Refuses an override outside ``keys``. Any other of `train`'s settings would be accepted, and do nothing."""
    for override in overrides:
        key = key_of(override)
        if not any(f"{key}.".startswith(f"{known}.") for known in keys):
            raise UserError(f"This command has no setting {key}.{suggest(key, keys)} It takes {', '.join(keys)}.")


def add_endpoint(parser: argparse.ArgumentParser, title: str, parallel: int, names_model: bool = True) -> None:
    """Adds the options that `open_endpoint` reads, and --request. ``parallel`` is the default of --parallel."""
    add = parser.add_argument_group(title).add_argument
    add("--endpoint", metavar="URL", help="an OpenAI-compatible server, such as http://localhost:8000/v1")
    if names_model:
        add("--model", metavar="NAME", help="the model to ask there")
    add("--key-variable", metavar="NAME", help="the environment variable that holds the key. Without it, none is sent.")
    add("--request", type=_fields, default={}, metavar="JSON", help="more fields for each request; null takes one out")
    add("--parallel", type=at_least(1), default=parallel, metavar="N", help="requests at a time; default: %(default)s")
    add("--timeout", type=at_least(1), default=300, metavar="SECONDS", help="default: %(default)s")
    add("--retries", type=at_least(0), default=5, metavar="N", help="default: %(default)s")


def open_endpoint(options: argparse.Namespace) -> Endpoint:
    return Endpoint(options.endpoint, options.key_variable, options.timeout, options.retries, options.parallel)


def _fields(text: str) -> Json:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"temperature": null}'""") from None
