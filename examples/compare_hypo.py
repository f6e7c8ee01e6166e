"""Compares HyPO's and DPO's held-out agreement at an equal fall of the chosen log-probability.

python examples/compare_hypo.py politeness.json outputs/hypo-or-dpo
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path
from statistics import fmean

from comparing import print_at_equal, print_means, train

METHODS, RATES, SEEDS = ("dpo", "hypo"), (3.5e-5, 4.5e-5, 6e-5), (1, 2, 3)
SETTINGS = {"train.global_batch_size": 16, "train.sample_prompts": 0}
FALLS = (2, 3.5, 5)  # in nats, for a response of about 18 tokens


def outcome(folder: Path) -> dict[str, float]:
    start = [json.loads(line) for line in (folder / "validations/step-000000.jsonl").read_text().splitlines()]
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    fall = fmean(pair["policy_chosen"] for pair in start) - last["chosen_logp"]
    return {"fall": fall, "agreement": last["agreement"], "pessimistic agreement": last["pessimistic_agreement"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", type=Path, help="a JSON list of at least 600 rows")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    rows = json.loads(options.pairs.read_bytes())
    random.Random(0).shuffle(rows)
    data = {"data.validation": rows[:200], "data.train": rows[200:600]}
    outcomes = {}
    for seed, rate, method in product(SEEDS, RATES, METHODS):
        folder = options.output / f"method={method},optim.lr={rate},train.seed={seed}"
        train(folder, SETTINGS | data | {"method": method, "optim.lr": rate, "train.seed": seed})
        outcomes[method, rate, seed] = outcome(folder)
    print_means(outcomes)
    print_at_equal(outcomes, "fall", FALLS, "agreement")


if __name__ == "__main__":
    main()
