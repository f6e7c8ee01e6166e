"""The layouts on real accelerators. Each test skips where there are too few."""

from importlib.util import find_spec

import pytest

from nemo_mwpo.runs.speed import MEASURED
from tests.accelerator.conftest import require
from tests.engine.conftest import GRADIENT_RUN, Job
from tests.engine.test_layouts import LAYOUTS, SHAPE
from tests.support import plain, tiny


def train(job, ranks, *overrides):
    require(ranks)
    output = job.run(*overrides, ranks=ranks).succeeded().output
    assert "Backend: " in output and "Backend: cpu" not in output
    assert "The fast path" not in output and "without sample replies" not in output, output
    assert (job.output / "samples.jsonl").exists()
    return output


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, tiny.save_model(tmp_path / "qwen", "qwen3", head_dim=64, **SHAPE))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_float32_is_the_plain_computation(job, layout):
    ranks, overrides = LAYOUTS[layout]
    train(job, ranks, "method=hypo_mwpo", *GRADIENT_RUN, *overrides)
    job.assert_matches_plain("hypo_mwpo")


@pytest.mark.parametrize("layout", ["one", "context"])
def test_the_fused_bf16_kernels_are_near_float32(job, layout):
    ranks, overrides = LAYOUTS[layout]
    train(job, ranks, "method=hypo", *overrides)
    exact, job.name = job.metrics()[0], "bf16"
    train(job, ranks, "method=hypo", "train.precision=bf16", "train.recompute=true", *overrides)
    for name in ("loss", "grad_norm", "chosen_logp", "rejected_logp"):
        assert job.metrics()[0][name] == pytest.approx(exact[name], rel=0.03)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_resumes_with_this_stacks_optimizer(job, precision):
    settings = [*GRADIENT_RUN[-1:], "optim.eps=1e-3", "train.epochs=2", f"train.precision={precision}"]
    train(job, 1, *settings)
    resumed = Job(job.folder, job.model, "resumed")
    train(resumed, 1, *settings, "train.max_time=0")
    assert len(resumed.metrics()) == 1
    train(resumed, 1, *settings)
    resumed.assert_same_run(job)


def test_evaluate_finds_the_exports_last_validation(job):
    train(job, 1, "method=hypo")
    scored = Job(job.folder, job.output / "model", "scored")
    scored.run("method=hypo", f"reference.name={job.model}", command="evaluate").succeeded()
    found, expected = scored.metrics("validation")[0], job.metrics("validation")[-1]
    of_replies = (name for name in expected if name.startswith("reply_"))  # `evaluate` writes none.
    plain.assert_metrics(found, expected, skip=("step", "split", *MEASURED, *of_replies))


@pytest.mark.parametrize("method", ["kto", "simpo", "rpo_sq"])
def test_methods_that_need_other_scores(job, method):
    train(job, 1, f"method={method}", *GRADIENT_RUN)
    job.assert_matches_plain(method)


def test_rainbowpo_gets_the_entropy(job):
    train(job, 1, "method=rainbowpo", *GRADIENT_RUN[:-1])
    job.assert_matches_plain("rainbowpo", beta=10)


@pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
@pytest.mark.parametrize("layout", ["one", "sequence"])
def test_transformer_engines_layers(job, layout):
    ranks, overrides = LAYOUTS[layout]
    train(job, ranks, "method=mwpo", "train.transformer_engine=true", *GRADIENT_RUN, *overrides)
    job.assert_matches_plain("mwpo")
