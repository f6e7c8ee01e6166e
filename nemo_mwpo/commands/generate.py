"""``nemo-mwpo generate``: writes a model's replies to a file of prompts."""

import argparse
from pathlib import Path

from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.replies.files import check_target, write_rows
from nemo_mwpo.replies.generating import arena_hard
from nemo_mwpo.replies.generating.local import GREEDY_BATCH_SIZE, SAMPLED_BATCH_SIZE, LocalModel
from nemo_mwpo.replies.generating.replying import Generator, describe_replies, replies_to
from nemo_mwpo.replies.generating.sampling import Sampling
from nemo_mwpo.replies.generating.served import ServedModel
from nemo_mwpo.replies.options import add_endpoint, add_settings, at_least, check_overrides, open_endpoint
from nemo_mwpo.urls import hiding_secrets

_KEYS = (
    *("recipe", "data.wrap_in_chat", "data.chat_template", "data.chat_template_kwargs", "data.columns"),
    *("data.system_prompt", "data.add_bos", "model.trust_remote_code", "train.precision"),
    *("backend", "devices", "cache_dir"),
)
_FORMATS = ("alpaca-eval", "arena-hard")


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    check_overrides(options.overrides, _KEYS)
    settings = read_settings(options.overrides)
    sampling = _sampling(options)
    for_arena = options.format == "arena-hard"
    if for_arena and (sampling.samples > 1 or options.output.suffix != ".jsonl"):
        raise UserError("Arena-Hard takes one sample of each question, in a file that -o NAME.jsonl names.")
    check_target(options.output, [options.prompts])
    generator: Generator
    if options.endpoint:
        generator = ServedModel(open_endpoint(options), options.model, options.request, settings.data)
    else:
        generator = LocalModel(options.model, settings, options.batch_size)
    prompts = generator.read_prompts(options.prompts)
    if for_arena and any(arena_hard.question_id(prompt.row) is None for prompt in prompts):
        raise UserError(
            f"--format arena-hard needs the ids in Arena-Hard's question.jsonl, which {options.prompts} lacks."
        )
    with replies_to(prompts, generator, sampling, options.output) as rows:
        # Arena-Hard knows a model by the name of its file.
        write_rows(options.output, [arena_hard.answer(row, options.output.stem) for row in rows] if for_arena else rows)
        say(f"{describe_replies(rows)} Wrote {options.output}")


def _sampling(options: argparse.Namespace) -> Sampling:
    temperature = options.temperature
    if temperature is None:
        temperature = 1.0 if options.samples > 1 or options.top_p != 1 else 0.0
    return Sampling(options.max_new_tokens, options.samples, temperature, options.top_p, options.seed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemo-mwpo generate", description="Write a model's replies to prompts.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, a run's folder, or a name at --endpoint")
    sources = 'a .txt with one on each line, rows with "instruction", Arena-Hard\'s questions, or pairs for `train`'
    add("prompts", type=hiding_secrets, metavar="PROMPTS", help=sources)
    add_settings(parser, _KEYS)
    add("--output", "-o", type=Path, default=Path("model_outputs.json"), metavar="FILE", help="default: %(default)s")
    add("--format", choices=_FORMATS, default=_FORMATS[0], help="`rank` and `judge` read the default, %(default)s")
    add("--max-new-tokens", type=at_least(1), default=2048, metavar="N", help="default: %(default)s")
    batch_sizes = f"replies on a device at a time; default: {GREEDY_BATCH_SIZE}, or {SAMPLED_BATCH_SIZE} with --samples"
    add("--batch-size", type=at_least(1), metavar="N", help=batch_sizes)
    add = parser.add_argument_group("sampling").add_argument
    add("--samples", type=at_least(1), default=1, metavar="N", help="replies to each prompt; default: %(default)s")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy, or 1 with --samples or --top-p")
    add(
        "--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest tokens that sum to P; default: 1"
    )
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: %(default)s")
    add_endpoint(parser, "with a server", parallel=32, names_model=False)
    return parser
