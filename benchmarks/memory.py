"""The planner's estimate against the peak resident memory of `train` on a CPU, from its start to its export.

python benchmarks/memory.py                                        three sizes, with and without LoRA and recomputation
python benchmarks/memory.py --sizes 3B --lora on --recompute off   Llama-3.2-3B's shape

The weights are random. KEY=VALUE arguments before the options go to both commands.
It fails if an estimate is off by more than 15%.
"""

import argparse
import itertools
import sys

from cpu_jobs import SHAPES, planned, random_job, train

TOLERANCE = 0.15
SWITCH = {"off": False, "on": True}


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
        with random_job(size, options.pairs, options.tokens or SHAPES[size][2]) as (folder, inputs):
            for lora, recompute in itertools.product(options.lora, options.recompute):
                arguments = [
                    *inputs,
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
