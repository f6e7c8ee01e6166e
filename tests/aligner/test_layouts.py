"""The layout never changes the result."""

import pytest

from nemo_mwpo.models.nemo.convert import convert
from tests.aligner.conftest import BETA, SGD, TRAIN, Job
from tests.support import tiny

TP, PP, CP = (f"model.{kind}_parallel_size=2" for kind in ("tensor_model", "pipeline_model", "context"))
LAYOUTS = {
    "one": (1, []),
    "tp": (2, [TP]),
    "pp": (2, [PP]),
    # With up to 96 positions, the second rank holds no token of the shortest responses.
    "cp": (2, [CP]),
    "dp": (2, ["model.micro_batch_size=2"]),
    "tp-pp": (4, [TP, PP]),
}
RECOMPUTE = ["granularity=full", "method=uniform", "num_layers=1"]


@pytest.mark.parametrize("method", ["mwpo", "hypo"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.wide(but=["one-mwpo", "tp-hypo", "pp-mwpo", "cp-mwpo", "dp-hypo", "tp-pp-hypo"])
def test_loss_gradients_and_metrics_are_the_plain_ones(job, llama, layout, method):
    ranks, overrides = LAYOUTS[layout]
    job.run(f"method={method}", f"method.beta={BETA}", *SGD, *overrides, ranks=ranks).succeeded()
    job.assert_matches_plain(llama, method)


@pytest.mark.wide
def test_sequence_and_context_parallelism_with_recomputation_on_an_untied_mistral(tmp_path):
    start = tiny.save_model(tmp_path / "mistral", "mistral", tie_word_embeddings=False, head_dim=16)
    convert(str(start), tmp_path / "mistral.nemo")
    job = Job(tmp_path, tmp_path / "mistral.nemo")
    overrides = [TP, CP, "model.sequence_parallel=true", *(f"model.activations_checkpoint_{x}" for x in RECOMPUTE)]
    job.run(
        "method=hypo_mwpo", f"method.beta={BETA}", "model.micro_batch_size=4", *SGD, *overrides, ranks=4
    ).succeeded()
    job.assert_matches_plain(start, "hypo_mwpo")


@pytest.mark.parametrize("tiled", [True, False])
def test_vocabulary_padding_for_tensor_parallelism_takes_no_probability(tmp_path, tiled):
    """A native NeMo model has 384 rows for this tokenizer in one process, and 512 in two."""
    start = tiny.save_model(tmp_path / "llama", vocab_size=384)
    convert(str(start), tmp_path / "llama.nemo")
    job = Job(tmp_path, tmp_path / "llama.nemo")
    native = "+model.overwrite_base_config.override_vocab_size=true"
    job.run(
        "method=mwpo", f"method.beta={BETA}", native, f"model.dpo.tiled_head={tiled}", TP, *SGD, ranks=2
    ).succeeded()
    job.assert_matches_plain(start, "mwpo")


def test_dropped_rows_are_listed_and_count_nowhere(job, llama):
    too_long = TRAIN[0] | {"rejected_response": " cat" * 200}
    equal = TRAIN[1] | {"rejected_response": TRAIN[1]["chosen_response"]}
    empty = TRAIN[2] | {"chosen_response": ""}
    validation = tiny.rows(10, seed=2)
    outcome = job.run(
        *("method=mwpo", f"method.beta={BETA}", *SGD),
        train=[too_long, *TRAIN[:4], equal, empty, *TRAIN[4:]],
        validation=[*validation, too_long],
        ranks=2,
    ).succeeded()
    job.assert_matches_plain(llama, "mwpo", validation=validation)
    dropped = tiny.read_jsonl(job.log_dir / "dropped.jsonl")
    assert [(row["split"], row["row"]) for row in dropped] == [
        ("train", 1),
        ("train", 6),
        ("train", 7),
        ("validation", 11),
    ]
    assert "8 of 11 pairs kept" in outcome.output


@pytest.mark.parametrize("optimizer", ["distributed_fused_adam", "mcore_distributed_optim"])
@pytest.mark.wide(but=["mcore_distributed_optim"])
def test_bf16_gradients_keep_their_scale_under_context_and_data_parallelism(job, optimizer):
    """NeMo's float32 masters would double them under context parallelism."""
    job.run("method=hypo", "trainer.dpo.max_steps=1").succeeded()
    exact = job.metrics()[0]
    job.name = "bf16"
    overrides = ["trainer.precision=bf16", f"model.optim.name={optimizer}", CP]
    job.run("method=hypo", "trainer.dpo.max_steps=1", *overrides, ranks=4).succeeded()
    for name in ("loss", "grad_norm"):
        assert job.metrics()[0][name] == pytest.approx(exact[name], rel=0.02)
