"""Writes a model of a real shape with random weights, for timing where the real one cannot be downloaded."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerFast

from nemo_mwpo.backends import use_backend

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)


def _shape(*values: object, **others: object) -> dict[str, Any]:
    return dict(zip(_KEYS, values, strict=True)) | others


SHAPES = {
    "llama-3.2-1b": _shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256, True),
    "llama-3.2-3b": _shape("llama", 28, 3072, 8192, 24, 8, 128, 128_256, True),
    "llama-3.1-8b": _shape("llama", 32, 4096, 14336, 32, 8, 128, 128_256, False),
    "llama-3.1-70b": _shape("llama", 80, 8192, 28672, 64, 8, 128, 128_256, False),
    "gemma-3-1b": _shape("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262_144, True, sliding_window=512),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151_936, False, moe_intermediate_size=768, num_experts=128
    ),
    "qwen3-235b-a22b": _shape(
        "qwen3_moe", 94, 4096, 12288, 64, 4, 128, 151_936, False, moe_intermediate_size=1536, num_experts=128
    ),
    "gpt-oss-120b": _shape("gpt_oss", 36, 2880, 2880, 64, 8, 64, 201_088, False, num_local_experts=128),
    "qwen3.5-0.8b": _shape("qwen3_5_text", 24, 1024, 3584, 8, 2, 256, 248_320, True, linear_num_value_heads=16),
    "qwen3.5-35b-a3b": _shape("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 256, 248_320, False),
    "nemotron-3-30b-a3b": _shape("nemotron_h", 52, 2688, 1856, 32, 2, 128, 131_072, False)
    | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "mamba_num_heads": 64}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712},
    # Nemotron-H-8B's first ten layers, at a quarter of their width
    "nemotron-small": _shape("nemotron_h", 10, 1024, 5376, 8, 2, 128, 131_072, False)
    | {"hybrid_override_pattern": "M-M-M-M*-M", "mamba_num_heads": 32, "n_groups": 2},
    "tiny": _shape("llama", 2, 64, 128, 4, 2, 16, 512, True),
}
# In tokens, about as in UltraFeedback
MEAN_LENGTHS, LONGEST = {"prompt": 187, "chosen_response": 263, "rejected_response": 263}, 1024


def tokenizer_of_numbers(size: int) -> PreTrainedTokenizerFast:
    """Each token's text is a space and its id."""
    words = Tokenizer(
        models.WordLevel({"<end>": 0, "<unknown>": 1} | {f" {n}": n for n in range(2, size)}, "<unknown>")
    )
    words.pre_tokenizer, words.decoder = pre_tokenizers.Split(" ", "merged_with_next"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def write_random_pairs(path: Path, count: int, vocabulary: int) -> None:
    """They share no beginnings but their own prompts. Their lengths are log-normal."""
    generator = np.random.default_rng(0)

    def text(mean: int) -> str:
        length = np.clip(mean * generator.lognormal(-(0.8**2) / 2, 0.8), 2, LONGEST)
        return "".join(f" {token}" for token in generator.integers(2, vocabulary, int(length)))

    rows = ({column: text(mean) for column, mean in MEAN_LENGTHS.items()} for _ in range(count))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def config_of(shape: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> PretrainedConfig:
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    return AutoConfig.for_model(**{"max_position_embeddings": 8192} | shape | special)


def write_without_weights(shape: dict[str, Any], folder: Path, pairs: int) -> None:
    """Writes what the planner and the simulation need: a config, a small tokenizer, and pairs.jsonl."""
    size = min(shape["vocab_size"], 1000)
    tokenizer = tokenizer_of_numbers(size)
    tokenizer.save_pretrained(folder)
    config_of(shape, tokenizer).save_pretrained(folder)
    write_random_pairs(folder / "pairs.jsonl", pairs, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    parser.add_argument("--vocabulary", type=int, help="fewer tokens than the real model has")
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    text.add_argument("--pairs", type=int, help="download nothing: make a tokenizer, and FOLDER/pairs.jsonl for it")
    options = parser.parse_args()

    shape = SHAPES[options.shape] | ({"num_hidden_layers": options.layers} if options.layers else {})
    size = shape["vocab_size"] = options.vocabulary or shape["vocab_size"]
    if "hybrid_override_pattern" in shape:
        shape["hybrid_override_pattern"] = shape["hybrid_override_pattern"][: shape["num_hidden_layers"]]
    tokenizer = tokenizer_of_numbers(size) if options.pairs else AutoTokenizer.from_pretrained(options.tokenizer)
    config = config_of(shape, tokenizer)
    torch.manual_seed(0)
    with use_backend().device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)
    if options.pairs:
        write_random_pairs(Path(options.folder, "pairs.jsonl"), options.pairs, size)


if __name__ == "__main__":
    main()
