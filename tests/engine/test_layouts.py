"""The layout never changes the result: every family at every kind of parallelism."""

import pytest

from tests.engine.conftest import GRADIENT_RUN, TRAIN, Job
from tests.support import accelerated, jobs, plain, tiny

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# 5 layers divide by no number of stages here, and 321 tokens by no number of tensor ranks.
SHAPE = {"num_hidden_layers": 5, "vocab_size": 321}
FAMILIES = {
    "llama": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"head_dim": 16},
}
LAYOUTS = {
    "one": (1, []),
    "tensor": (2, ["parallel.tensor=2"]),
    "sequence": (2, ["parallel.tensor=2", "parallel.sequence=true"]),
    "pipeline": (2, ["parallel.pipeline=2"]),
    "interleaved": (2, ["parallel.pipeline=2", "parallel.virtual_pipeline=2"]),
    "context": (2, ["parallel.context=2"]),
    "data": (2, []),
    "all": (8, ["parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2", "parallel.context=2"]),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny.save_model(tmp_path_factory.mktemp(name), name, **SHAPE | x) for name, x in FAMILIES.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["llama", "qwen2"])  # scripts/try_layouts.py draws from all.
@pytest.mark.wide(
    but=[
        "llama-one",
        "llama-sequence",
        "llama-interleaved",
        "llama-context",
        "llama-all",
        "qwen2-tensor",
        "qwen2-pipeline",
        "qwen2-data",
    ]
)
def test_loss_gradients_and_metrics_are_the_plain_ones(tmp_path, models, family, layout):
    job, (ranks, overrides) = Job(tmp_path, models[family]), LAYOUTS[layout]
    method = "mwpo" if family == "llama" else "hypo"
    function = accelerated.command_line if family == "qwen2" else jobs.command_line
    job.run(f"method={method}", *GRADIENT_RUN, *overrides, ranks=ranks, function=function).succeeded()
    job.assert_matches_plain(method)


def sharing(rows):
    """Three prompts after one system prompt, with replies that recur, begin alike, and end inside each other."""
    prompts = ["The cat dog is one red" * 2 + row["prompt"] for row in rows[:3]]
    replies = [" blue cat", " blue cat dog is", " blue dog", rows[0]["chosen_response"], " red"]
    return [
        row | {"prompt": prompts[n % 3], "chosen_response": replies[n % 5], "rejected_response": replies[(n + 1) % 5]}
        for n, row in enumerate(rows)
    ]


@pytest.mark.parametrize("layout", ["one", "interleaved", "data", "all"])
@pytest.mark.wide(but=["one", "interleaved", "data"])
def test_pairs_that_share_tokens(tmp_path, models, layout):
    job, (ranks, overrides) = Job(tmp_path, models["qwen3"]), LAYOUTS[layout]
    data = {"train": sharing(tiny.rows(20)), "validation": sharing(tiny.rows(10, seed=1))}
    job.run("method=mwpo", *GRADIENT_RUN, *overrides, ranks=ranks, **data).succeeded()
    job.assert_matches_plain("mwpo", **data)


def test_grouping_by_prompt_is_part_of_a_run(job):
    rows = sharing(TRAIN)
    job.run("data.group_by_prompt=true", "train.global_batch_size=4", "optim.lr=0", train=rows).succeeded()
    model = plain.load(job.model)
    expected = [plain.evaluate(model, model, rows[n::3], "dpo", 0.1)[1]["chosen_logp"] for n in range(3)]
    assert sorted(line["chosen_logp"] for line in job.metrics()) == pytest.approx(sorted(expected))
    job.run("train.global_batch_size=4", train=rows).refused("its group_by_prompt is true")


def test_interleaving_with_data_parallelism_and_recomputation(tmp_path, models):
    job = Job(tmp_path, models["qwen3"])
    job.run("method=hypo_mwpo", *GRADIENT_RUN, *LAYOUTS["interleaved"][1], "train.recompute=true", ranks=4).succeeded()
    job.assert_matches_plain("hypo_mwpo")


def test_context_ranks_that_hold_no_response_token(job):
    rows = [
        row | {"prompt": "The" + " cat dog" * 30, "chosen_response": " red", "rejected_response": " is one"}
        for row in TRAIN
    ]
    rows = [row | {"prompt": row["prompt"] + " blue" * number} for number, row in enumerate(rows)]
    overrides = ["parallel.context=3", "train.micro_batch_tokens=1", "train.recompute=true"]
    job.run("method=mwpo", *GRADIENT_RUN, *overrides, train=rows, ranks=3).succeeded()
    job.assert_matches_plain("mwpo", train=rows)


@pytest.mark.parametrize("tokens", [1, 10_000])
def test_the_packing_never_changes_the_result(job, tokens):
    validation = tiny.rows(10, seed=2)
    job.run(*GRADIENT_RUN, f"train.micro_batch_tokens={tokens}", validation=validation, ranks=3).succeeded()
    job.assert_matches_plain("dpo", validation=validation)


def test_a_reference_of_another_family_and_size(job, models):
    overrides = [f"reference.name={models['qwen2']}", "parallel.pipeline=2", "parallel.tensor=2"]
    job.run("method=hypo", *GRADIENT_RUN, *overrides, ranks=4).succeeded()
    job.assert_matches_plain("hypo", reference=models["qwen2"])


def test_dropped_pairs_count_nowhere(job):
    too_long = TRAIN[0] | {"rejected_response": " cat" * 200}
    job.run("method=mwpo", *GRADIENT_RUN, train=[too_long, *TRAIN[:2], too_long]).succeeded()
    job.assert_matches_plain("mwpo", train=TRAIN[:2])
    assert [row["row"] for row in tiny.read_jsonl(job.output / "dropped.jsonl")] == [1, 4]


def test_clipping_and_weight_decay_are_torchs(job):
    import torch

    overrides = ["optim.weight_decay=0.5", "optim.clip_grad=0.01", "optim.eps=1e-3", "train.epochs=3"]
    job.run(*overrides, "parallel.tensor=2", train=TRAIN[:8], ranks=4).succeeded()

    def adam(model):
        matrices, vectors = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
        optimizer = torch.optim.AdamW(
            [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.01, eps=1e-3, weight_decay=0.5
        )
        optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) and None)
        return optimizer

    expected, _, _ = plain.train(job.model, [TRAIN[:8]] * 3, TRAIN[:1], "dpo", 0.1, adam)
    torch.testing.assert_close(job.trained().state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


def test_bf16_keeps_float32_masters(job):
    job.run("method=hypo").succeeded()
    exact = job.metrics()[0]
    job.name = "bf16"
    # Each step is far below what bf16 can add to a weight of this size.
    job.run("method=hypo", "train.precision=bf16", "optim.lr=1e-6", "parallel.context=2", ranks=4).succeeded()
    for name in ("loss", "grad_norm"):
        assert job.metrics()[0][name] == pytest.approx(exact[name], rel=0.02)

    from nemo_mwpo.engine.checkpoint.format import latest_checkpoint
    from nemo_mwpo.models.native.model import NativeModel
    from nemo_mwpo.models.native.weights import weights_of

    source = NativeModel(str(job.model))
    *_, norm = weights_of(source.architecture)
    (master,) = latest_checkpoint(job.output / "checkpoints").parts(norm, "weight").values()
    assert 0 < (master - source.read(norm).bfloat16()).abs().max() < 1e-5
