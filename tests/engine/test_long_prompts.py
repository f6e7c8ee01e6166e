"""Sample replies to prompts that take several passes, shared among the replicas."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.conftest import TRAIN, Job
from tests.support import accelerated, families, plain, tiny

PASS = 9  # tokens, which is less than the families' windows
PROMPTS = [
    row | {"prompt": "The" + "".join(f" {tiny.WORDS[(n * n + length) % 14]}" for n in range(length))}
    for row, length in zip([TRAIN[3]] * 5, [70, 0, 41, 28, 13], strict=True)
]
DATA = {"train": TRAIN[3:4], "validation": PROMPTS}
SMALL_RUN = ["method=simpo", "optim.lr=0", f"train.micro_batch_tokens={PASS}"]
LAYOUTS = {
    "gpt_oss": (4, ["parallel.expert=2", "parallel.context=2", "parallel.pipeline=2"]),  # sinks and windows
    "gemma2": (3, ["parallel.pipeline=3", "parallel.virtual_pipeline=2"]),  # a cap and windows
    "deepseek_v3": (4, ["parallel.tensor=2", "parallel.sequence=true", "parallel.expert=2"]),  # narrow values
    "phi3": (3, []),  # LongRoPE, with prompts on both sides of its switch, so that some replicas have none
}


def in_small_passes(*arguments):
    """Runs the command, and writes down the tokens in each of the passes of this rank."""
    from nemo_mwpo.backends import CPU
    from nemo_mwpo.backends.kernels.cached_attention import KVCache

    CPU.micro_batches = CPU.micro_batches._replace(usual=PASS)
    move_to = KVCache.move_to

    def record(cache, spans):
        with Path(f"passes-{os.environ['RANK']}.txt").open("a") as file:
            print(sum(span.stop - span.start for span in spans), file=file)
        move_to(cache, spans)

    KVCache.move_to = record
    accelerated.command_line(*arguments)


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.wide(but=["phi3", "gemma2"])
def test_replies_are_those_of_transformers(tmp_path, family):
    layers = 6 if family == "gemma2" else 3
    job = Job(tmp_path, families.save(tmp_path / "model", family, num_hidden_layers=layers))
    ranks, layout = LAYOUTS[family]
    job.run(*SMALL_RUN, *layout, ranks=ranks, function=in_small_passes, **DATA).succeeded()
    model, tokenizer = plain.load(job.model), tiny.tokenizer()
    lines = tiny.read_jsonl(job.output / "samples.jsonl")
    assert len(lines) == 2 * len(PROMPTS)
    for line in lines:
        prompt = torch.tensor([tokenizer.encode(line["prompt"], add_special_tokens=False)])
        options = {"max_new_tokens": line["tokens"] + line["stopped"], "do_sample": False}
        reply = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.size(1) :]
        assert tokenizer.decode(reply[: line["tokens"]]) == line["reply"]


def test_each_prompt_is_read_by_one_replica_and_all_make_as_many_passes(job):
    settings = [*SMALL_RUN, "parallel.context=2", "train.micro_batch_tokens=24", "train.sample_tokens=1"]
    job.run(*settings, ranks=4, function=in_small_passes, **DATA).succeeded()
    passes = [list(map(int, (job.folder / f"passes-{rank}.txt").read_text().split())) for rank in range(4)]
    prompts = [line["prompt"] for line in tiny.read_jsonl(job.output / "samples.jsonl")]
    assert sum(map(sum, passes)) == sum(len(tiny.tokenizer().encode(x, add_special_tokens=False)) for x in prompts)
    assert len(set(map(len, passes))) == 1 and all(map(sum, passes))
    assert max(map(max, passes)) == 12  # a context-parallel rank's share of a micro-batch


def test_a_run_goes_on_when_one_replica_has_no_room_for_its_cache(tmp_path):
    job = Job(tmp_path, tiny.save_model(tmp_path / "model", max_position_embeddings=2**46))
    settings = ["method=simpo", f"train.sample_tokens={2**45}", "train.sample_prompts=1"]  # beyond any address space
    output = job.run(*settings, ranks=2).succeeded().output
    assert output.count("for their KV cache") == 1 and "The run goes on without sample replies." in output
    assert len(job.metrics()) == 2 and not (job.output / "samples.jsonl").exists()


@given(st.lists(st.integers(1, 40), max_size=6), st.integers(1, 30))
def test_passes_are_full_and_hold_each_prompt_in_order_but_for_its_last_token(lengths, size):
    from nemo_mwpo.engine.native.generate import prefill_passes

    passes = [[(x.row, n) for x in spans for n in range(x.start, x.stop)] for spans in prefill_passes(lengths, size)]
    tokens = [(row, n) for row, length in enumerate(lengths) for n in range(length - 1)]
    assert passes == [tokens[start : start + size] for start in range(0, len(tokens), size)]
