"""The planner's estimate against the peak resident memory of `train` on a CPU, from its start to its export.

python benchmarks/memory.py                                        three sizes, with and without LoRA and recomputation
python benchmarks/memory.py --sizes 3B --lora on --recompute off   Llama-3.2-3B's shape

The weights are random. KEY=VALUE arguments before the options go to both commands.
It fails if an estimate is off by more than 15%.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TOLERANCE = 0.15
KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # with the vocabulary, and a pair's tokens: fewer where they take long
    "40M": ((8, 512, 1536, 8, 4), 32000, 510),
    "135M": ((30, 576, 1536, 9, 3), 49152, 510),  # SmolLM2's
    "360M": ((32, 960, 2560, 15, 5), 49152, 150),
    "0.5B": ((24, 896, 4864, 14, 2), 151936, 150),  # Qwen2.5's
    "1B": ((16, 2048, 8192, 32, 8), 128256, 150),  # Llama 3.2's
    "3B": ((28, 3072, 8192, 24, 8), 128256, 63),  # Llama 3.2's
    "8B": ((32, 4096, 14336, 32, 8), 128256, 63),  # Llama 3.1's, whose head is not tied
}
COMMAND = (sys.executable, "-m", "nemo_mwpo")
SWITCH = {"off": False, "on": True}


def write_random_model(folder: Path, size: str) -> None:
    """Writes it in another process, since a child's peak memory starts from its parent's."""
    writer = multiprocessing.Process(target=_write_random_model, args=(folder, size))
    writer.start()
    writer.join()


def _write_random_model(folder: Path, size: str) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from nemo_mwpo.models.export import write_model
    from nemo_mwpo.models.native.architecture import Architecture
    from nemo_mwpo.models.native.weights import weights_of

    sizes, vocabulary, _ = SHAPES[size]
    config = dict(zip(KEYS, sizes, strict=True)) | {"model_type": "llama", "vocab_size": vocabulary}
    config |= {"tie_word_embeddings": size != "8B", "max_position_embeddings": 8192}
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    shapes = (part for weight in weights_of(Architecture.from_config(config)) for part in weight.parts.items())
    tensors = ((x, (0.02 * torch.randn(shape) + (len(shape) == 1)).bfloat16()) for x, shape in shapes)
    write_model(folder, {"config.json": json.dumps(config).encode()}, tensors, shard_bytes=10**9)


def write_pairs(path: Path, pairs: int, tokens: int) -> None:
    generator = random.Random(0)

    def text() -> str:
        return "".join(f" w{generator.randrange(32000)}" for _ in range(tokens // 3))

    rows = ({key: text() for key in ("prompt", "chosen_response", "rejected_response")} for _ in range(pairs))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def planned(arguments: list[str]) -> dict[str, float]:
    """Returns the estimates of `plan` for its first layout."""
    printed = subprocess.run([*COMMAND, "plan", "--json", *arguments], capture_output=True, text=True)
    if printed.returncode or not (layouts := json.loads(printed.stdout)["layouts"]):
        sys.exit(printed.stderr)
    return layouts[0]


def train(arguments: list[str], output: Path) -> tuple[float, float]:
    """Runs `train`, and returns the peak resident GiB of any process, and the median seconds for a pair."""
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen([*COMMAND, "train", *arguments, f"output_dir={output}"], stdout=log, stderr=log)
        _, status, usage = os.wait4(job.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    rate = statistics.median(line["pairs_per_second"] for line in lines if line["split"] == "train")
    shutil.rmtree(output)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30, 1 / rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    parser.add_argument("--lora", nargs="+", choices=SWITCH, default=list(SWITCH))
    parser.add_argument("--recompute", nargs="+", choices=SWITCH, default=list(SWITCH))
    parser.add_argument("--pairs", type=int, default=2, help="two make a step")
    parser.add_argument("--tokens", type=int, help="in a pair")
    options, overrides = parser.parse_known_args()
    errors = []
    print("| Model | LoRA | Recomputation | Estimate, GiB | Measured, GiB | Error |\n|---|---|---|---|---|---|")
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_random_model(folder / "model", size)
            write_pairs(folder / "pairs.jsonl", options.pairs, options.tokens or SHAPES[size][2])
            for lora, recompute in itertools.product(options.lora, options.recompute):
                arguments = [
                    *(f"model.name={folder / 'model'}", f"data.train={folder / 'pairs.jsonl'}", "backend=cpu"),
                    *(f"cache_dir={folder / lora / recompute}", "train.global_batch_size=2"),
                    *(f"train.recompute={SWITCH[recompute]}", *(["lora.rank=16"] if SWITCH[lora] else []), *overrides),
                ]
                estimate = planned(arguments)["memory"] / 2**30
                peak, _ = train([*arguments, "train.sample_prompts=0"], folder / "run")
                errors.append(estimate / peak - 1)
                figures = f"{estimate:.2f} | {peak:.2f} | {errors[-1]:+.0%}"
                print(f"| {size} | {lora} | {recompute} | {figures} |", flush=True)
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
