"""Each native family's time per matrix operation beside a Llama's, and how MoE and recurrent layers' costs grow.

All are forward and backward passes of random models through the engine, each with the micro-batch that `train` would
plan for it. On a CPU the time is one thread's CPU time, which other work on the machine changes least.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.data.batches.packing import build_pack
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import Example
from nemo_mwpo.engine.job import start_world
from nemo_mwpo.engine.layout.choice import layout_search
from nemo_mwpo.engine.layout.estimates.flops import step_flops
from nemo_mwpo.engine.layout.machine import running_machine
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.model import NativeModel

if TYPE_CHECKING:
    from nemo_mwpo.engine.policy import Policy

PART = 171  # tokens in a prompt and in each response, so that a pair has 512 inputs
SHAPE = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 4096}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "pad_token_id": 0}
WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
# A token meets as many weights as in the dense models.
NARROW = {"num_experts_per_tok": 4, "moe_intermediate_size": 768}
WITH_SHARED = NARROW | {"num_experts": 16, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 1536}
DELTA_NET = {"num_hidden_layers": 4, "linear_num_value_heads": 16}  # as in Qwen3.5-0.8B, with attention in the last
OWN: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 128},
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
    "smollm3": {"no_rope_layer_interval": 2},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 1536},
    "qwen2_moe": WITH_SHARED,
    "qwen3_moe": NARROW | {"num_experts": 16},
    "deepseek_v3": NARROW
    | {"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
    | {"q_lora_rank": 384, "kv_lora_rank": 256, "num_key_value_heads": 8, "head_dim": 64},
    "gpt_oss": WINDOWS | {"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 768},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | WITH_SHARED,
    "qwen3_next": DELTA_NET | WITH_SHARED,
    "nemotron_h": {"hybrid_override_pattern": "M-M*-", "num_hidden_layers": 5, "intermediate_size": 4096}
    | {"mamba_num_heads": 32, "n_groups": 4},
    "gemma4_text": WINDOWS | {"hidden_size_per_layer_input": 0, "global_head_dim": 256},
    "gemma4_unified_text": WINDOWS | {"global_head_dim": 256},
    "glm4_moe": NARROW | {"n_routed_experts": 16, "num_experts_per_tok": 3, "first_k_dense_replace": 0},
    "olmo3": WINDOWS,
    "minimax_m2": {"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 768},
}
Work = Callable[[], object]
_random = np.random.default_rng(0)


def build(family: str, settings: Settings, world: World, **changes: object) -> "Policy":
    from nemo_mwpo.engine.optimizer.choice import make_optimizer
    from nemo_mwpo.engine.policy import Policy

    config = AutoConfig.for_model(family, **SHAPE | OWN.get(family, {}) | changes, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        model = NativeModel(folder)
        layout = layout_search(settings, running_machine(settings, world), model, None, {}, True).best()
        policy = Policy(model, layout.applied_to(settings), world, trains=True)
    make_optimizer(policy, settings.optim)  # It has the gradients summed as in training.
    policy.config.finalize_model_grads_func = None  # once in a step, whatever its micro-batches
    return policy


def examples(pairs: int) -> list[Example]:
    """New ones each time, so that the experts' shares change as they do in training."""
    return [Example(*_random.integers(1, SHAPE["vocab_size"], (3, PART))) for _ in range(pairs)]


def micro_batch(policy: "Policy", pairs: int) -> Work:
    return lambda: policy.run(examples(pairs), [np.arange(pairs)], lambda _, sums, __: (sums.sum(), None), False)


def operations(policy: "Policy", pairs: int) -> float:
    """That a micro-batch needs. Keys outside a window and experts that a token does not meet count for nothing."""
    return step_flops(policy.model.source.size(None), Tree(examples(pairs)), trains_weights=True)


def seconds(works: Sequence[Work], rounds: int) -> np.ndarray:
    """As ``[works, rounds]``. They take turns, so that all meet the same load, after a round to warm up."""
    backend = current_backend()
    clock = time.process_time if backend.name == "cpu" else time.perf_counter

    def once(work: Work) -> float:
        started = clock()
        work()
        torch.ones(1, device=backend.device).item()
        return clock() - started

    return np.array([[once(work) for work in works] for _ in range(1 + rounds)])[1:].T


def compare_families(names: Sequence[str], settings: Settings, world: World, rounds: int) -> None:
    llama = build("llama", settings, world)
    print("family              tokens  GFLOP  seconds  time per operation over Llama's (quartiles)")
    for name in names:
        policies = build(name, settings, world), llama
        pairs = [max(1, policy.batcher.tokens // 512) for policy in policies]
        times = seconds(list(map(micro_batch, policies, pairs)), rounds)
        ours, llamas = map(operations, policies, pairs)
        low, ratio, high = statistics.quantiles(times[0] / times[1] * llamas / ours)
        sizes = f"{512 * pairs[0]:6} {ours / 1e9:6.0f}  {np.median(times[0]):7.3f}"
        print(f"{name:19} {sizes}  {ratio:.2f} ({low:.2f} to {high:.2f})", flush=True)


def expert_layer(policy: "Policy", tokens: int) -> Work:
    from nemo_mwpo.engine.native.moe import MoELayer

    (layer,) = (part for part in policy.chunks[0].modules() if isinstance(part, MoELayer))
    device = current_backend().device
    shape = argparse.Namespace(uses=torch.ones(tokens, dtype=torch.int64, device=device))
    pool = torch.randn(2 * tokens, 1, SHAPE["hidden_size"], dtype=policy.config.params_dtype, device=device)

    def work() -> None:
        hidden = pool.narrow(0, _random.integers(tokens), tokens).detach().requires_grad_()
        layer(hidden, shape).backward(hidden.detach())

    return work


def grow_experts(settings: Settings, world: World, rounds: int) -> None:
    """An expert costs a fixed time, for its weights and their gradient. A token should cost the same among many."""
    counts, lengths = (8, 32, 128), (1024, 4096, 16384)
    shape = {"num_hidden_layers": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    policies = [build("qwen3_moe", settings, world, num_experts=count, **shape) for count in counts]
    works = [expert_layer(policy, tokens) for policy in policies for tokens in lengths]
    table = np.median(seconds(works, rounds), 1).reshape(len(counts), -1)
    print("experts  seconds for", *(f"{tokens:6,}" for tokens in lengths), "tokens  microseconds for one more")
    for count, row in zip(counts, table, strict=True):
        slope = 1e6 * (row[-1] - row[0]) / (lengths[-1] - lengths[0])
        print(f"{count:7}{'':13}", *(f"{value:6.3f}" for value in row), f"{slope:13.1f}")


def grow_recurrence(family: str, settings: Settings, world: World, rounds: int) -> None:
    """A recurrent layer on one pair, whose prompt and responses each have a third of the tokens."""
    from nemo_mwpo.engine.native.recurrence import RecurrentMixer

    policy, device = build(family, settings, world), current_backend().device
    layer = next(part for part in policy.chunks[0].modules() if isinstance(part, RecurrentMixer))

    def work_on(tokens: int) -> Work:
        tree = Tree([Example(*_random.integers(1, SHAPE["vocab_size"], (3, tokens // 3)))])
        pack = argparse.Namespace(edges=build_pack(tree, tokens).edges(), states=None)
        hidden = torch.randn(tokens, 1, SHAPE["hidden_size"], dtype=policy.config.params_dtype, device=device)
        return lambda: layer(hidden.detach().requires_grad_(), pack).backward(hidden)

    works = [work_on(3200), work_on(32_000)]
    short, long = np.median(seconds(works, rounds), 1)
    small, large = (peak_bytes(work) / 2**30 for work in works)
    print(f"{family}: {short:.3g} s and {small:.3g} GiB at 3,200 tokens.", end=" ")
    print(f"At 32,000, {long / short:.1f} times the time and {large / small:.1f} times the memory.")


def peak_bytes(work: Work) -> int:
    """The most that ``work`` adds to the tensors in memory."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["families", "experts", "recurrence"])
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="FAMILY")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--pairs", type=int, help="of 512 tokens; by default, the planned micro-batch")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.disable_progress_bar()
    tokens = f"train.micro_batch_tokens={512 * options.pairs if options.pairs else 'null'}"
    settings = read_settings([f"train.precision={options.precision}", f"data.max_length={2 * PART}", tokens])
    with start_world([settings]) as world:
        from nemo_mwpo.engine.parallel.groups import start_groups

        start_groups(settings.parallel)
        if current_backend().name == "cpu":
            torch.set_num_threads(1)  # Threads that wait for each other spin, which counts as CPU time.
        if options.what == "experts":
            grow_experts(settings, world, options.rounds)
        elif options.what == "recurrence":
            for family in ("qwen3_5_text", "nemotron_h"):
                grow_recurrence(family, settings, world, options.rounds)
        else:
            compare_families(options.only, settings, world, options.rounds)


if __name__ == "__main__":
    main()
