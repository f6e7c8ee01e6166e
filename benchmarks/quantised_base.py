"""What lora.quantize=nf4 saves and costs on one CPU rank, with a random model.

python benchmarks/quantised_base.py memory   the peak from start to export, at Llama-3.1-8B's shape; fails above 10 GiB
python benchmarks/quantised_base.py time     a step beside bf16 LoRA's, at Llama-3.2-1B's; fails above 1.15 times

A step is one micro-batch. The first needs 32 GB of disk. KEY=VALUE arguments go to `train`.
"""

import argparse
import statistics
import sys

from cpu_jobs import SHAPES, random_job, train

MOST_GIB, MOST_RATIO = 10, 1.15
PAIRS = 2  # in a step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("--size", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=1024, help="in a step")
    parser.add_argument("--steps", type=int, default=3, help="in each timed run")
    parser.add_argument("--rounds", type=int, default=2, help="of timed runs, in which the two take turns")
    options, overrides = parser.parse_known_args()
    is_timed = options.what == "time"
    size = options.size or ("1B" if is_timed else "8B")
    with random_job(size, PAIRS * (options.steps if is_timed else 1), options.tokens // PAIRS) as (folder, inputs):
        job = [
            *inputs,
            *(f"cache_dir={folder / 'cache'}", "device_memory=1TB", "lora.rank=16", "train.sample_prompts=0"),
            *(f"train.global_batch_size={PAIRS}", f"train.micro_batch_tokens={options.tokens}"),
            *(f"train.recompute={not is_timed}", *overrides),
        ]
        print("| lora.quantize | Peak, GiB | A step, s |\n|---|---|---|")
        times: dict[str, list[float]] = {"nf4": [], "null": []}
        for base in [*times] * options.rounds if is_timed else ["nf4"]:
            peak, seconds = train([*job, f"lora.quantize={base}"], folder / "run")
            times[base].append(seconds)
            print(f"| {base} | {peak:.2f} | {PAIRS * seconds:.1f} |", flush=True)
    if not is_timed:
        sys.exit(peak > MOST_GIB)
    ratio = statistics.median(times["nf4"]) / statistics.median(times["null"])
    print(f"| Ratio | | {ratio:.2f} |")
    sys.exit(ratio > MOST_RATIO)


if __name__ == "__main__":
    main()
