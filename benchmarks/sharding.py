"""What parallel.shard_weights saves and costs on CPU ranks, with a random model that runs through transformers.

python benchmarks/sharding.py memory               any rank's peak, from start to export, beside that of one rank alone
python benchmarks/sharding.py time --size 135M     a step's time, beside that with whole weights on as many ranks

Each rank takes one micro-batch in a step, with recomputation. KEY=VALUE arguments go to `train`.
"""

import argparse

from cpu_jobs import SHAPES, random_job, train

PAIRS_IN_A_MICRO_BATCH = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("--size", choices=SHAPES, default="0.5B")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096, help="in a micro-batch")
    parser.add_argument("--steps", type=int, default=1)
    options, overrides = parser.parse_known_args()
    pairs = PAIRS_IN_A_MICRO_BATCH * options.ranks
    with random_job(options.size, pairs * options.steps, options.tokens // PAIRS_IN_A_MICRO_BATCH) as (folder, inputs):
        job = [
            *inputs,
            *("model.implementation=transformers", f"cache_dir={folder / 'cache'}", "device_memory=1TB"),
            *(f"train.global_batch_size={pairs}", f"train.micro_batch_tokens={options.tokens}"),
            *("train.recompute=true", "train.sample_prompts=0", *overrides),
        ]
        sharded = train([*job, f"devices={options.ranks}", "parallel.shard_weights=true"], folder / "run")
        ranks = 1 if options.what == "memory" else options.ranks
        whole = train([*job, f"devices={ranks}", "parallel.shard_weights=false"], folder / "run")
    print("| Weights | Ranks | A rank's peak, GiB | A step, s |\n|---|---|---|---|")
    print(f"| Sharded | {options.ranks} | {sharded[0]:.2f} | {pairs * sharded[1]:.1f} |")
    print(f"| Whole | {ranks} | {whole[0]:.2f} | {pairs * whole[1]:.1f} |")
    print(f"| Ratio | | {sharded[0] / whole[0]:.2f} | {sharded[1] / whole[1]:.2f} |")


if __name__ == "__main__":
    main()
