"""``nemo-mwpo generate``: writes a model's greedy replies to a file of prompts."""

import argparse
import sys
from pathlib import Path
from statistics import mean

import torch

from nemo_mwpo.backends import use_backend
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.console import say
from nemo_mwpo.data.formats.columns import Columns
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokenizer import USES_PLAIN_TEMPLATE, HuggingFaceTokenizer
from nemo_mwpo.data.tokens.rules import Encoder, TokenRules
from nemo_mwpo.errors import UserError
from nemo_mwpo.replies.generator import ReplyGenerator
from nemo_mwpo.replies.options import add_settings, at_least, check_overrides
from nemo_mwpo.replies.outputs import check_target, write_rows
from nemo_mwpo.replies.prompts import Prompt, read_prompts
from nemo_mwpo.urls import hiding_secrets

_KEYS = (
    *("recipe", "data.wrap_in_chat", "data.chat_template", "data.chat_template_kwargs", "data.columns"),
    *("model.trust_remote_code", "train.precision", "backend", "cache_dir"),
)
_ROWS_SHOWN = 5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nemo-mwpo generate", description="Write a model's greedy replies, in the file that AlpacaEval reads."
    )
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or a run's folder")
    sources = 'a .txt with one on each line, rows with "instruction", or pairs for `train`'
    parser.add_argument("prompts", type=hiding_secrets, metavar="PROMPTS", help=sources)
    add_settings(parser, _KEYS)
    add = parser.add_argument
    add("--output", "-o", type=Path, default=Path("model_outputs.json"), metavar="FILE", help="default: %(default)s")
    add("--max-new-tokens", type=at_least(1), default=2048, metavar="N", help="default: %(default)s")
    add("--batch-size", type=at_least(1), default=32, metavar="N", help="default: %(default)s")
    return parser


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    check_overrides(options.overrides, _KEYS)
    settings = read_settings(options.overrides)
    check_target(options.output, [options.prompts])
    backend = use_backend(settings.backend)
    backend.attach(0)
    generator = ReplyGenerator(options.model, settings.model.trust_remote_code)
    prompts, stop_ids = _read_prompts(options.prompts, generator, settings.data)
    dtype = backend.matmul_dtype(torch.bfloat16) if settings.train.precision == "bf16" else torch.float32
    rows = generator.generate(prompts, stop_ids, options.max_new_tokens, options.batch_size, backend.device, dtype)
    write_rows(options.output, rows)
    tokens, characters = mean(row["tokens"] for row in rows), mean(len(row["output"]) for row in rows)
    say(
        f"{len(rows):,} replies of {tokens:.1f} tokens and {characters:.0f} characters on average; "
        f"{sum(not row['stopped'] for row in rows):,} did not stop. Wrote {options.output}"
    )


def _read_prompts(name: str, generator: ReplyGenerator, data: DataSettings) -> tuple[list[Prompt], list[int]]:
    """Returns the distinct prompts and the chat template's stop tokens, and says which rows were left out."""
    tokenizer = HuggingFaceTokenizer(generator.tokenizer, data.chat_template)
    has_template = tokenizer.template is not None
    if not has_template:
        tokenizer = tokenizer.with_plain_template()
    rules = TokenRules(sys.maxsize, wrap_in_chat=data.wrap_in_chat, chat_template_kwargs=data.chat_template_kwargs)
    found = read_prompts(name, Columns(data.columns), Encoder(tokenizer, rules), generator.context_length)
    for reason, rows in found.left_out.items():
        shown = ", ".join(map(str, rows[:_ROWS_SHOWN]))
        if len(rows) > _ROWS_SHOWN:
            shown += ", …"
        say(f"{len(rows):,} left out: {reason} (row {shown})")
    prompts = list(found.distinct.values())
    if not prompts:
        raise UserError(f"{name} has no prompt to reply to.")
    if not has_template and any(prompt.is_chat for prompt in prompts):
        say(f"{generator.name} {USES_PLAIN_TEMPLATE}")
    if has_template and not all(prompt.is_chat for prompt in prompts):
        say("Plain strings are continued as they stand, as in training. data.wrap_in_chat=true makes them questions.")
    return prompts, found.stop_ids
