"""Stored reference scores, a separate reference, and methods with other needs."""

import json
import math
import shutil

import pytest

from nemo_mwpo.models.nemo.convert import convert
from nemo_mwpo.report.intervals import estimates
from nemo_mwpo.report.reading.groups import read_groups
from tests.aligner import entry
from tests.aligner.conftest import BETA, SGD, TRAIN, VALIDATION
from tests.aligner.test_layouts import CP, PP, TP
from tests.support import jobs, plain, tiny


@pytest.mark.wide
def test_stored_scores_serve_other_methods_but_no_other_weights(job, llama, tmp_path):
    def scored(job_name, *overrides, **data):
        job.name = job_name
        return "Scoring the ref" in job.run(f"cache_dir={tmp_path}/cache", *overrides, **data).succeeded().output

    assert scored("cold", "method=mwpo")
    assert not scored("warm", "method=hypo", f"method.beta={BETA}", *SGD, train=TRAIN[::-1], ranks=2)
    job.assert_matches_plain(llama, "hypo")
    pairs = tiny.read_jsonl(job.log_dir / "held_out.jsonl")
    expected = [plain.log_prob(plain.load(llama), *plain.tokens_of(row)[:2]).item() for row in VALIDATION]
    assert [(x["row"], x["reference_chosen"]) for x in pairs] == [
        (n + 1, pytest.approx(x)) for n, x in enumerate(expected)
    ]
    (group,) = read_groups([job.log_dir])
    assert estimates(group.scores)["agreement"].value == pytest.approx(job.metrics("validation")[0]["agreement"])
    job.model = job.saved
    assert scored("other")


def test_only_the_pairs_that_the_run_visits_are_scored(job, tmp_path):
    overrides = ["model.global_batch_size=2", "trainer.dpo.max_steps=2", f"cache_dir={tmp_path}/cache"]
    assert "7/7 pairs" in job.run(*overrides, ranks=2).succeeded().output
    assert job.metrics()[0]["reward_margin"] == 0


@pytest.mark.parametrize("as_nemo", [False, True])
def test_a_reference_of_another_family_and_size(job, llama, tmp_path, as_nemo):
    name = other = tiny.save_model(tmp_path / "qwen", "qwen2", num_hidden_layers=4, tie_word_embeddings=as_nemo)
    if as_nemo:
        convert(str(other), name := tmp_path / "qwen.nemo")
    arguments = ["method=hypo", f"method.beta={BETA}", *SGD, PP if as_nemo else TP]
    job.run(*arguments, f"reference.name={name}", ranks=2).succeeded()
    job.assert_matches_plain(llama, "hypo", reference=other)
    if as_nemo:
        job.run(*arguments, ranks=2).refused("its reference is")


def test_a_reference_whose_tokenizer_gives_other_ids(job, llama, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other")
    rules = json.loads((other / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["Ġcat"], vocabulary["Ġdog"] = vocabulary["Ġdog"], vocabulary["Ġcat"]
    (other / "tokenizer.json").write_text(json.dumps(rules))
    assert "Loading" not in job.run(f"reference.name={other}").refused("gives other ids").output


@pytest.mark.parametrize(("method", "layout"), [("simpo", PP), ("cpo", CP), ("focalpo", CP), ("rainbowpo", TP)])
def test_methods_with_other_needs(job, llama, method, layout):
    beta = 10 if method == "rainbowpo" else BETA
    job.run(f"method={method}", f"method.beta={beta}", *SGD, layout, ranks=2).succeeded()
    job.assert_matches_plain(llama, method, beta=beta)


def test_slic_ignores_the_beta_of_a_stock_yaml(job, llama):
    job.run("--script", entry.SCRIPT, "method=slic").succeeded()
    plain.assert_metrics(job.metrics()[0], plain.evaluate(*[plain.load(llama)] * 2, TRAIN, "slic", 1)[1])


def test_methods_that_only_train_can_serve(job):
    job.run("method=kto").refused("mismatched pairs", "nemo-mwpo train")


def test_the_shapes_and_the_head_that_transformer_engine_gets(job, llama):
    arguments = job.arguments("method=rainbowpo", *SGD, "model.micro_batch_size=2", PP, CP)
    jobs.fork(job.folder, "aligner", *arguments, ranks=4, function=entry.with_rows_and_logits).succeeded()
    job.assert_matches_plain(llama, "rainbowpo", beta=10)


def test_a_data_set_of_the_users_own_is_scored_batch_by_batch(job, llama):
    arguments = job.arguments("method=hypo", f"method.beta={BETA}", *SGD)
    outcome = jobs.fork(job.folder, "aligner", *arguments, function=entry.with_own_data_set).succeeded()
    job.assert_matches_plain(llama, "hypo")
    assert "Scoring" not in outcome.output


def test_a_script_may_validate_outside_fit_and_on_other_data(job):
    jobs.fork(job.folder, "aligner", *job.arguments(*SGD), function=entry.validating_around_fit).succeeded()
    losses = [float(loss) for loss in (job.folder / "losses").read_text().split()]
    assert losses == pytest.approx([math.log(2), job.metrics("validation")[-2]["loss"]]) and losses[1] != losses[0]
