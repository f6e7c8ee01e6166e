"""Runs our trainers and their peers in turn on the same pairs, and prints a table. See docs/performance.md."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from contenders import PHASES, SCORING, STEPS, Task

from nemo_mwpo.backends import use_backend
from nemo_mwpo.config.settings import DTYPES
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer
from nemo_mwpo.data.tokens.prepare import prepare
from nemo_mwpo.data.tokens.rules import TokenRules
from nemo_mwpo.engine.layout.estimates.flops import Flops, Work, step_flops
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.nemo.convert import convert

# name: (our trainer that it is compared with, what it is)
CONTENDERS = {
    "train": ("train", "`nemo-mwpo train`"),
    "train_grouped": ("train", "`nemo-mwpo train data.group_by_prompt=true`"),
    "train_ranks": ("train", "`nemo-mwpo train devices=2`, on a CPU"),
    "train_other": ("train", "`nemo-mwpo train` of the other checkout"),
    "trl": ("train", "TRL, float32 weights"),
    "trl_bf16": ("train", "TRL, bf16 weights"),
    "trl_liger": ("train", "TRL, bf16 weights and Liger's kernels"),
    "plain": ("train", "A plain `transformers` loop"),
    "train_lora": ("train_lora", "`nemo-mwpo train lora.rank=16`"),
    "trl_peft": ("train_lora", "TRL with PEFT, rank 16"),
    "aligner": ("aligner", "`nemo-mwpo aligner`"),
    "stock_fused": ("aligner", "Stock NeMo-Aligner, with our attention"),
    "stock": ("aligner", "Stock NeMo-Aligner"),
}
PACKED = ("train", "train_grouped", "train_ranks", "train_other", "train_lora")


@dataclass
class Result:
    micro_batch: int
    phases: dict[str, float]
    process_seconds: float
    peak_memory: int
    losses: list[float]
    chosen_logp: float | None

    @property
    def seconds(self) -> float:
        """The timed part: the reference's scoring and the steps."""
        return self.phases.get(SCORING, 0) + self.phases[STEPS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="preference data, in any format that `train` reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--skip", type=int, default=0, help="leave out this many pairs at the start")
    parser.add_argument("--batch", type=int, default=8, help="pairs a step")
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="by default, the faster on this device")
    parser.add_argument("--micro-batches", type=int, nargs="+", help="the sizes to try for each contender")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only",
        nargs="+",
        type=contender,
        default=[(name, None) for name in CONTENDERS],
        metavar="NAME[:MICRO_BATCH]",
        help=f"of {', '.join(CONTENDERS)}",
    )
    parser.add_argument("--aligner-python", default=sys.executable, help="of the environment with NeMo-Aligner")
    parser.add_argument("--other", type=Path, help="another checkout of this project, to compare with")
    parser.add_argument("--system-tokens", type=int, default=0, help="put a text of this length before every prompt")
    options = parser.parse_args()
    if options.pairs % options.batch:
        parser.error("--pairs must be a multiple of --batch")

    device = use_backend().device
    rates = {name: matmul_rate(device, dtype) for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32))}
    precision = options.precision or max(rates, key=lambda name: rates[name])
    sizes = options.micro_batches or ([1, 2] if device.type == "cpu" else [1, 2, 4, 8])
    fixed = dict(options.only)
    pointless = {"trl_bf16": precision != "bf16", "trl_liger": device.type != "cuda"}
    pointless |= {"train_ranks": device.type != "cpu", "train_other": not options.other}
    names = [name for name in fixed if not pointless.get(name)]
    title = torch.cuda.get_device_name() if device.type == "cuda" else device
    print(f"{title}: {', '.join(f'{x} matmuls at {rates[x] / 1e9:,.0f} GFLOP/s' for x in rates)}. Using {precision}.")

    with TemporaryDirectory() as folder:
        task = Task(
            options.model, f"{folder}/pairs.jsonl", f"{folder}/model.nemo", options.batch, precision, device.type
        )
        work = write_pairs(options.data, options.skip + np.arange(options.pairs), options.system_tokens, task)
        if any(CONTENDERS[name][0] == "aligner" for name in names):
            convert(options.model, Path(task.nemo))
        commands = {name: command_of(name, options) for name in names}
        results = {}
        for name in names:
            to_try = [fixed[name] or 1] if fixed[name] or name in PACKED else sizes
            tried = [result for size in to_try if (result := run(commands[name], name, task, size))]
            if tried:
                results[name] = [min(tried, key=lambda result: result.seconds)]
        for name in list(results) * (options.repeats - 1):  # in turn, so that a noisy minute is not all one contender's
            results[name] += filter(None, [run(commands[name], name, task, results[name][0].micro_batch)])
    # MFU is counted against the maker's peak. For a CPU or an unknown device, the measured rate stands in.
    stated = use_backend().rates(DTYPES[precision])
    peak = stated.flops if device.type != "cpu" and stated.is_known else rates[precision]
    print_table(results, options.pairs, {is_lora: flops / peak for is_lora, flops in work.items()})
    print_phases(results)
    check_agreement(results, 1e-4 if precision == "fp32" else 1e-2)
    if failed := [name for name in names if name not in results]:
        sys.exit(f"These do not run here: {', '.join(failed)}. Leave them out with --only.")


def contender(text: str) -> tuple[str, int | None]:
    name, _, size = text.partition(":")
    if name not in CONTENDERS:
        raise ValueError(name)
    return name, int(size) if size else None


def command_of(name: str, options: argparse.Namespace) -> list[str]:
    root = (options.other if name == "train_other" else Path(__file__).parents[1]).resolve()
    python = options.aligner_python if CONTENDERS[name][0] == "aligner" else sys.executable
    program = [str(root / "benchmarks/contenders.py"), name.removesuffix("_other").removesuffix("_ranks")]
    variables = [f"PYTHONPATH={os.pathsep.join(filter(None, [str(root), os.environ.get('PYTHONPATH')]))}"]
    launcher = []
    if name == "train_ranks":
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        variables.append(f"OMP_NUM_THREADS={max(1, torch.get_num_threads() // 2)}")
    return ["env", *variables, os.path.abspath(python), *launcher, *program]  # noqa: PTH100


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best of five tries, in operations a second."""
    size, count = (1024, 40) if device.type == "cpu" else (8192, 20)
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(count):
            output = left @ right.T
        output[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 * count / min(seconds)


def write_pairs(data: str, numbers: np.ndarray, system_tokens: int, task: Task) -> dict[bool, float]:
    """Writes those pairs as text with the template applied. Returns their FLOPs, without and with LoRA."""
    model = NativeModel(task.model)
    tokenizer = HuggingFaceTokenizer(model.tokenizer())
    pairs = prepare(data, tokenizer, TokenRules(model.architecture.positions))
    if len(pairs) <= numbers[-1]:
        sys.exit(f"{data} has only {len(pairs)} usable pairs.")
    words = np.concatenate([pairs[number].chosen[:-1] for number in range(min(len(pairs), system_tokens + 1))])
    system = np.resize(words, system_tokens)
    examples = [replace(x, prompt=np.r_[system, x.prompt]) for x in pairs.examples(numbers)]
    with Path(task.data).open("w") as file:
        for pair in examples:
            sides = {"prompt": pair.prompt, "chosen_response": pair.chosen, "rejected_response": pair.rejected}
            print(json.dumps({column: tokenizer.decode(ids.tolist()) for column, ids in sides.items()}), file=file)
    tree, size = Tree(examples), model.size(None)
    reference = sum(Flops.of(size.all_layers, size.embedding_parameters, Work.of([tree])))
    return {is_lora: reference + step_flops(size, tree, trains_weights=not is_lora) for is_lora in (False, True)}


def run(command: list[str], name: str, task: Task, micro_batch: int) -> Result | None:
    """In a process and a folder of its own, and so with no stored scores. None if it fails, as for lack of memory."""
    command = [*command, json.dumps(asdict(task) | {"micro_batch": micro_batch})]
    with TemporaryDirectory() as folder:
        started, env = time.perf_counter(), os.environ | {"NEMO_MWPO_CACHE": folder}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            print(f"{name} failed with {micro_batch} pairs a micro-batch:\n{done.stderr[-1500:]}", file=sys.stderr)
            return None
        found = json.loads(Path(folder, "result.json").read_text())
    result = Result(micro_batch, process_seconds=time.perf_counter() - started, **found)
    print(f"{name}: {result}", file=sys.stderr, flush=True)
    return result


def print_table(results: dict[str, list[Result]], pairs: int, least_seconds: dict[bool, float]) -> None:
    def median(name: str, field: str) -> float:
        return statistics.median(getattr(result, field) for result in results[name])

    print("| | Pairs/s | Ours is | Peak GiB | Ours takes | MFU | Micro-batch | Whole process |")
    print("|---" * 8 + "|")
    for name in results:
        ours, title = CONTENDERS[name]
        seconds, memory = median(name, "seconds"), median(name, "peak_memory")
        ours = "train_grouped" if ours == "train" and ours not in results else ours
        is_peer = name != ours and ours in results
        cells = [
            title,
            f"{pairs / seconds:.3f}",
            f"{seconds / median(ours, 'seconds'):.2f}× as fast" if is_peer else "",
            f"{memory / 2**30:.1f}",
            f"{median(ours, 'peak_memory') / memory:.2f} of it" if is_peer else "",
            f"{least_seconds[ours == 'train_lora'] / seconds:.0%}",
            "packed" if name in PACKED else str(results[name][0].micro_batch),
            f"{median(name, 'process_seconds'):.0f} s",
        ]
        print(f"| {' | '.join(cells)} |")


def print_phases(results: dict[str, list[Result]]) -> None:
    """Prints the median seconds of each phase. "Other" is the rest of the process, with its exit."""
    print(f"\n| Seconds | {' | '.join(PHASES)} | Other |")
    print("|---" * (len(PHASES) + 2) + "|")
    for name, runs in results.items():
        columns = [[run.phases.get(phase, 0) for run in runs] for phase in PHASES]
        columns.append([run.process_seconds - sum(run.phases.values()) for run in runs])
        cells = [f"{statistics.median(column):.1f}" if any(column) else "" for column in columns]
        print(f"| {CONTENDERS[name][1]} | {' | '.join(cells)} |")


def check_agreement(results: dict[str, list[Result]], tolerance: float) -> None:
    """DPO's first loss is ln 2 on any tokens, so the pairs' mean log-probability is compared too."""
    firsts = {name: found[0] for name, found in results.items()}
    series = {
        "first loss": [result.losses[0] for result in firsts.values()],
        "mean chosen log-probability": [result.chosen_logp for result in firsts.values() if result.chosen_logp],
        "last loss in NeMo-Aligner": [firsts[x].losses[-1] for x in firsts if CONTENDERS[x][0] == "aligner"],
    }
    for what, values in series.items():
        # The trainers take the pairs in different orders, so each meets them after different updates.
        allowed = 1e-2 if what.startswith("mean") else tolerance
        if not all(math.isclose(value, values[0], rel_tol=allowed) for value in values):
            sys.exit(f"The contenders disagree on the {what}: {values}")
        if values:
            print(f"The {what} is between {min(values):.5f} and {max(values):.5f}.")


if __name__ == "__main__":
    main()
