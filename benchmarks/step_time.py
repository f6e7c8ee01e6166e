"""The planner's estimate against the measured time of a training step on a CPU. Run it on an idle machine.

python benchmarks/step_time.py                                   three sizes, at three layouts
python benchmarks/step_time.py --sizes 0.5B --layouts tensor     Qwen2.5-0.5B's shape, split over two ranks

The weights are random. KEY=VALUE arguments before the options go to both commands.
It fails if an estimate is off by more than 25%.
"""

import argparse
import sys

from cpu_jobs import SHAPES, planned, random_job, train

TOLERANCE = 0.25
STEPS = 3
UNSPLIT = {"devices": 2, "parallel.tensor": 1, "parallel.pipeline": 1, "parallel.virtual_pipeline": 1}
LAYOUTS = {
    "one rank": UNSPLIT | {"devices": 1},
    "data": UNSPLIT,
    "pipeline": UNSPLIT | {"parallel.pipeline": 2},
    "tensor": UNSPLIT | {"parallel.tensor": 2},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS)[:3])
    parser.add_argument("--pairs", type=int, default=4, help="in a step")
    parser.add_argument("--tokens", type=int, default=510, help="in a pair")
    options, overrides = parser.parse_known_args()
    errors = []
    print("| Model | Layout | Estimate, s | Measured, s | Error |\n|---|---|---|---|---|")
    for size in options.sizes:
        with random_job(size, STEPS * options.pairs, options.tokens) as (folder, inputs):
            for layout in options.layouts:
                arguments = [
                    *inputs,
                    *(f"cache_dir={folder / 'cache'}", f"train.global_batch_size={options.pairs}"),
                    *("parallel.context=1", *(f"{key}={value}" for key, value in LAYOUTS[layout].items()), *overrides),
                ]
                estimate = planned(arguments)["step_seconds"]
                measured = options.pairs * train([*arguments, "train.sample_prompts=0"], folder / "run")[1]
                errors.append(estimate / measured - 1)
                print(f"| {size} | {layout} | {estimate:.2f} | {measured:.2f} | {errors[-1]:+.0%} |", flush=True)
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
