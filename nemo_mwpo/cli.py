"""Parses the command line, and imports and runs only the chosen command."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module, metadata

from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.launch import report_once, started_ranks
from nemo_mwpo.console import complain
from nemo_mwpo.errors import RankError, UserError
from nemo_mwpo.startup import gc_frozen, prepare_process

# Each is a module in commands/, with a main(arguments).
_COMMANDS = {
    "train": "align a Hugging Face model on Megatron-Core",
    "plan": "list the layouts in which a model fits a machine",
    "evaluate": "score held-out pairs under a model and its reference",
    "export": "write a run's best checkpoint, or any other, as a Hugging Face model",
    "generate": "write a model's replies to a file of prompts",
    "rank": "score several replies to each prompt, and write them as pairs",
    "rounds": "go from prompts and a reward to a better model: generate, rank and train, repeatedly",
    "judge": "compare two models' replies, with a reward or a chat endpoint",
    "inspect": "show what training would make of a data set",
    "aligner": "train in NeMo-Aligner",
    "rl": "train in NeMo-RL",
    "bridge": "train in Megatron-Bridge",
    "convert": "convert a Hugging Face model to .nemo, or back",
    "report": "say which run and step is best, in one HTML page",
    "doctor": "test this machine's numerics and collectives",
}
_DISTRIBUTED_COMMANDS = ("train", "evaluate", "aligner", "doctor")
# These have one process, also where they are typed in a pod or a task of a job that is training.
_LONE_COMMANDS = ("plan", "generate", "rank", "judge", "inspect", "convert", "report")


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="nemo-mwpo",
        description="Align language models with MWPO and HyPO.",
        epilog="Each command has its own --help.",
    )
    release = next((found.version for found in metadata.distributions(name="nemo-mwpo")), "(not installed)")
    parser.add_argument("--version", action="version", version=f"%(prog)s {release}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    prepare_process()
    signals.handle_warning_signal()
    with signals.listening() if command in _DISTRIBUTED_COMMANDS else nullcontext():
        try:
            if command in _DISTRIBUTED_COMMANDS:
                started_ranks()  # This sets RANK and WORLD_SIZE from the launcher's own variables.
            elif command in _LONE_COMMANDS:
                os.environ.pop("RANK", None)  # Only rank 0 prints.
            with gc_frozen():
                module = import_module(f"nemo_mwpo.commands.{command}")
            module.main(list(argv[1:]))
        except RankError as error:
            complain(str(error))
            sys.exit(2)
        except UserError as error:
            report_once(str(error))
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:  # As after `| head`. Python would raise it again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
