"""Compares the length of MWPO's and DPO's replies at an equal true reward, after training on pairs that favour length.

cd examples && python compare_mwpo.py ../outputs/mwpo-or-dpo
"""

import argparse
import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import fmean

from comparing import MODEL, print_at_equal, print_means, train
from word_game import prompts, words_used

# All have MWPO's β, so that only its weights differ. Its default length_lambda suits replies ten times as long.
METHODS = {
    "dpo": {"name": "dpo", "beta": 0.01},
    "mwpo": {"name": "mwpo"},
    "mwpo-0.1": {"name": "mwpo", "length_lambda": 0.1},
}
RATES, SEEDS = (2e-5, 4e-5), (1, 2, 3)
SETTINGS = {"train.global_batch_size": 16, "train.sample_prompts": 0}
TRUE_REWARDS = (0.92, 0.98)
TRAINING_PROMPTS, HELD_OUT_PROMPTS = 400, 96


def biased_reward(row: dict, reply: str) -> float:
    """The true reward, from a judge to whom 33 more tokens are worth one of the three words."""
    return words_used(row, reply) + row["tokens"] / 100


def write(target: Path, *arguments: object) -> Path:
    """Runs a command that writes ``target``, unless that exists."""
    if not target.exists():
        subprocess.run([sys.executable, "-m", "nemo_mwpo", *map(str, arguments), "-o", target], check=True)
    return target


def sample(model: object, questions: Path, samples: int, target: Path) -> Path:
    sampling = f"--samples={samples}", "--temperature=0.8", "--top-p=0.95", "--max-new-tokens=96"
    return write(target, "generate", model, questions, *sampling)


def outcome(replies: Path) -> dict[str, float]:
    rows = [json.loads(line) for line in replies.read_text().splitlines()]
    return {
        "true reward": fmean(words_used(row, row["output"]) for row in rows),
        "tokens": fmean(row["tokens"] for row in rows),
        "stopped": fmean(row["stopped"] for row in rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    rows = prompts(TRAINING_PROMPTS + HELD_OUT_PROMPTS)
    training, held_out = output / "training.json", output / "held_out.json"
    training.write_text(json.dumps(rows[:TRAINING_PROMPTS]))
    held_out.write_text(json.dumps(rows[TRAINING_PROMPTS:]))
    replies = sample(MODEL, training, 4, output / "replies.jsonl")
    pairs = write(output / "pairs.jsonl", "rank", replies, "--reward=compare_mwpo.biased_reward")
    start = outcome(sample(MODEL, held_out, 2, output / "start.jsonl"))
    outcomes = {(method, 0.0, seed): start for method, seed in product(METHODS, SEEDS)}  # as if at a rate of 0
    for seed, rate, method in product(SEEDS, RATES, METHODS):
        folder = output / f"method={method},optim.lr={rate},train.seed={seed}"
        train(folder, SETTINGS | {"method": METHODS[method], "data.train": pairs, "optim.lr": rate, "train.seed": seed})
        outcomes[method, rate, seed] = outcome(sample(folder, held_out, 2, folder / "held_out_replies.jsonl"))
    print_means(outcomes)
    print_at_equal(outcomes, "true reward", TRUE_REWARDS, "tokens")


if __name__ == "__main__":
    main()
