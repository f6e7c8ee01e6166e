"""Samples eight replies to each prompt, with `nemo-mwpo generate`'s code and with transformers' ``generate``.

python benchmarks/sampling.py PROMPTS [--prompts 16] [--max-new-tokens 128] [--top-p 0.95] [KEY=VALUE...]

PROMPTS is anything that `generate` reads. Both get the same tokens, dtype, distribution and rows in a batch, with the
longest prompts first. Our time includes loading the model, and transformers' does not. Run it on an idle machine.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from nemo_mwpo.backends import current_backend
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.replies.generating.local import SAMPLED_BATCH_SIZE, LocalModel
from nemo_mwpo.replies.generating.prompts import Prompt
from nemo_mwpo.replies.generating.replying import replies_to
from nemo_mwpo.replies.generating.sampling import Sampling


def ours(model: LocalModel, prompts: list[Prompt], sampling: Sampling) -> tuple[float, int]:
    """Returns the seconds, and the tokens in all replies."""
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, replies_to(prompts, model, sampling, Path(folder)) as rows:
        return time.perf_counter() - began, sum(row["tokens"] for row in rows)


def theirs(model: LocalModel, prompts: list[Prompt], sampling: Sampling) -> tuple[float, int]:
    device, tokenizer = current_backend().device, model.tokenizer
    peer = AutoModelForCausalLM.from_pretrained(model.name, dtype=model.dtype).to(device)
    rows, size = (
        sorted((prompt.tokens for prompt in prompts), key=len, reverse=True),
        SAMPLED_BATCH_SIZE // sampling.samples,
    )
    torch.manual_seed(0)
    began, tokens = time.perf_counter(), 0
    for start in range(0, len(rows), size):
        inputs = tokenizer.pad({"input_ids": rows[start : start + size]}, padding_side="left", return_tensors="pt")
        sequences = peer.generate(
            **inputs.to(device),
            do_sample=True,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=0,  # Its default of 50 is another distribution.
            num_return_sequences=sampling.samples,
            max_new_tokens=sampling.max_new_tokens,
            pad_token_id=tokenizer.eos_token_id,
        )
        tokens += int((sequences[:, inputs["input_ids"].size(1) :] != tokenizer.eos_token_id).sum())
    return time.perf_counter() - began, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", metavar="PROMPTS")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=16, help="the file's last so many")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--top-p", type=float, default=0.95)
    options, overrides = parser.parse_known_args()
    model = LocalModel(options.model, read_settings(["devices=1", *overrides]))
    prompts = model.read_prompts(options.file)[-options.prompts :]
    sampling = Sampling(options.max_new_tokens, samples=8, temperature=0.8, top_p=options.top_p)
    print(f"{len(prompts)} prompts of {sum(len(prompt.tokens) for prompt in prompts) / len(prompts):.0f} tokens")
    rates = []
    # transformers goes second, so it has the allocator's settings and the kernels' caches that ours has made.
    for name, run in (("nemo-mwpo", ours), ("transformers", theirs)):
        seconds, tokens = run(model, prompts, sampling)
        rates.append(tokens / seconds)
        print(f"{name}: {tokens:,} tokens in {seconds:.1f} s, {rates[-1]:.0f} a second")
    print(f"Ratio: {rates[0] / rates[1]:.2f}")


if __name__ == "__main__":
    main()
