"""Trains tiny models at random layouts along the accelerator's paths, and compares each with one plain rank.

    python -m scripts.try_layouts [COUNT [FIRST SEED]]

It runs on the CPU, with small gradient buckets and idle ranks. A case also fails if its ranks' collectives differ.
"""

import math
import random
import sys
import tempfile
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import accelerated, families

WITH_EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss")
# The others' tiny configs list the kinds of their few layers, which the pipelines here would outnumber.
OF_ANY_DEPTH = [
    name
    for name, config in families.FAMILIES.items()
    if config.keys().isdisjoint({"layer_types", "hybrid_override_pattern"})
]
METHODS = (["method=dpo"], ["method=hypo_mwpo"], ["method=tr_dpo", "method.sync_steps=2"], ["method=simpo"])
ADAPTERS = ([], [], ["lora.rank=4"], ["lora.rank=4", "lora.targets=[o_proj]"])
SIZES = {"tensor": (1, 2, 2, 4), "pipeline": (1, 1, 2, 3), "context": (1, 1, 2)}
RECOMPUTATION = (
    ["train.recompute=false"],
    ["train.recompute=true"],
    ["train.recompute=true", "train.recompute_layers=1"],
)
MOST_RANKS = 8


def draw_sizes(draw: random.Random, has_experts: bool) -> tuple[int, dict[str, int]]:
    """The number of ranks, and the parallel sizes. Most layouts have replicas, whose gradients are reduced."""
    while True:
        sizes = {name: draw.choice(choices) for name, choices in SIZES.items()}
        ranks = math.prod(sizes.values()) * draw.choice((1, 2, 2, 3, 4))
        expert, expert_tensor = (draw.choice((1, 2, 2, 4)), draw.choice((1, 2))) if has_experts else (1, 1)
        stage = ranks // sizes["pipeline"]
        if 1 < ranks <= MOST_RANKS and stage % (expert * expert_tensor) == 0 and sizes["tensor"] % expert_tensor == 0:
            return ranks, sizes | {"expert": expert, "expert_tensor": expert_tensor}


def draw_layout(draw: random.Random, has_experts: bool) -> tuple[int, list[str]]:
    """The number of ranks, and the settings."""
    ranks, sizes = draw_sizes(draw, has_experts)
    layout = [f"parallel.{name}={size}" for name, size in sizes.items()]
    layout.append(f"parallel.sequence={sizes['tensor'] > 1 and draw.random() < 0.5}")
    if sizes["pipeline"] > 1 and draw.random() < 0.5:
        layout.append("parallel.virtual_pipeline=2")
    return ranks, [*layout, *draw.choice(RECOMPUTATION), f"train.micro_batch_tokens={draw.choice((1, 100, 1000))}"]


def try_case(seed: int, folder: Path) -> None:
    draw = random.Random(seed)
    family = draw.choice(WITH_EXPERTS if draw.random() < 0.75 else OF_ANY_DEPTH)
    settings = [*draw.choice(METHODS), *draw.choice(ADAPTERS)]
    ranks, layout = draw_layout(draw, family in WITH_EXPERTS)
    function = draw.choice((accelerated.command_line, accelerated.with_one_rank_falling_back))
    kv_heads = 4 if family == "deepseek_v3" else draw.choice((1, 2))  # MLA has a key for each of the 4 heads.
    title = f"{seed}: {family} with {kv_heads} KV heads on {ranks} ranks, {function.__name__}:"
    print(title, *settings, *layout, flush=True)

    # The grouped matmul must take a tensor-parallel rank's half of an expert.
    sizes = {"moe_intermediate_size": 16} if "moe_intermediate_size" in families.FAMILIES[family] else {}
    model = families.save(folder / "model", family, num_hidden_layers=7, num_key_value_heads=kv_heads, **sizes)
    settings += [*GRADIENT_RUN, "optim.lr=10", "train.epochs=2"]
    alone, split = Job(folder, model, "alone"), Job(folder, model, "split")
    alone.run(*settings).succeeded()
    split.run(*settings, *layout, f"cache_dir={folder / 'other'}", ranks=ranks, function=function).succeeded()
    split.assert_same_run(alone)


def main(count: int = 40, first: int = 0) -> None:
    disable_progress_bar()
    failed = 0
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                try_case(seed, Path(folder))
            except AssertionError as error:
                failed += 1
                print(f"FAILED: {error}", flush=True)
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
