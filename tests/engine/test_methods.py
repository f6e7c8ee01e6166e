"""Each method through the real command, and sweeps."""

import resource
import shutil
from pathlib import Path

import pytest

from nemo_mwpo.report.intervals import estimates
from nemo_mwpo.report.reading.groups import read_groups, read_sweep_folders
from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import jobs, plain, tiny

TENSOR, PIPELINE, CONTEXT = (f"parallel.{kind}=2" for kind in ("tensor", "pipeline", "context"))
MOVING = ["method=tr_dpo", f"method.sync_steps={plain.SYNC_STEPS}", "train.epochs=3", *GRADIENT_RUN]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.parametrize(
    ("method", "ranks", "layout"),
    [
        ("simpo", 4, [PIPELINE]),
        ("orpo", 2, [CONTEXT]),
        ("cpo", 2, [CONTEXT]),
        ("focalpo", 2, [TENSOR]),
        ("kto", 4, [PIPELINE]),
        ("rpo_sq", 2, []),
        ("rpo_bwd_kl", 2, [CONTEXT]),
        ("rpo_fwd_kl", 2, [PIPELINE]),
    ],
)
@pytest.mark.wide(but=["simpo-4-layout0", "kto-4-layout4", "rpo_sq-2-layout5"])
def test_each_method_is_the_plain_one(job, method, ranks, layout):
    outcome = job.run(f"method={method}", *GRADIENT_RUN, *layout, ranks=ranks).succeeded()
    job.assert_matches_plain(method)
    assert ("Scoring the reference" in outcome.output) == (method not in plain.WITHOUT_REFERENCE)


@pytest.mark.parametrize(("method", "settings", "beta"), [("slic", [], 1), ("ipo", ["method.beta=5"], 5)])
def test_the_methods_with_steep_losses(job, method, settings, beta):
    job.run(f"method={method}", *GRADIENT_RUN[:-1], *settings, "optim.lr=10", CONTEXT, ranks=2).succeeded()
    # After such a step, the loss magnifies the weights' rounding. The gradients keep the usual tolerance.
    job.assert_matches_plain(method, beta=beta, lr=10, final_tolerance=1e-4)


def test_rainbowpo_gets_the_entropy_of_a_split_vocabulary_and_sequence(job):
    job.run("method=rainbowpo", *GRADIENT_RUN[:-1], TENSOR, CONTEXT, ranks=4).succeeded()
    job.assert_matches_plain("rainbowpo", beta=10)


def test_ktos_baseline_is_the_global_batchs(job, other):
    validation = tiny.rows(10, seed=2)
    models = plain.load(job.model), plain.load(other)
    if not plain.divergence(*models, validation, 100):
        job.model, other, models = other, job.model, models[::-1]
    assert plain.divergence(*models, validation, 100) > 0.1
    job.run("method=kto", *GRADIENT_RUN, f"reference.name={other}", validation=validation, ranks=3).succeeded()
    job.assert_matches_plain("kto", validation=validation, reference=other)


def test_a_run_resumes_only_with_its_own_label_smoothing(job):
    job.run("method.label_smoothing=0.1", "train.max_steps=1").succeeded()
    job.run().refused("its label_smoothing is 0.1")


@pytest.mark.wide
def test_a_class_in_the_working_folder_reaches_the_ranks_that_we_start(job):
    """Without its penalty, the example is DPO. Like the installed command, this leaves the folder off the path."""
    shutil.copy(Path(__file__).parents[2] / "examples/own_method.py", job.folder)
    arguments = job.arguments("method=own_method.DPOPositive", "method.penalty=0", "devices=2", *GRADIENT_RUN)
    program = "import sys; sys.path.remove(''); from nemo_mwpo.cli import main; main()"
    jobs.spawn(job.folder, "-c", program, "train", *arguments).succeeded()
    job.assert_matches_plain("dpo")
    assert job.metrics()[-1]["chosen_fall"] >= 0


def stopped_after_the_first_move(*arguments):
    from nemo_mwpo.engine import job

    job.is_older = lambda limit: any(Path("run/metrics.jsonl").read_text().splitlines()[plain.SYNC_STEPS - 1 :])
    jobs.command_line(*arguments)


def test_tr_dpo_resumes_with_its_moved_reference_at_any_layout(job, other):
    arguments = [*MOVING, f"reference.name={other}"]
    job.run(*arguments, "train.max_steps=2").refused("would be plain DPO", "method.sync_steps below 2")
    job.run(*arguments, TENSOR, ranks=4, function=stopped_after_the_first_move).succeeded()
    job.run(*arguments, "train.max_steps=3", PIPELINE, ranks=2).succeeded()
    job.run(*arguments, CONTEXT, ranks=2).succeeded()
    job.assert_matches_plain("tr_dpo", reference=other, epochs=3)


def test_a_moving_reference_must_have_the_models_shape(job, tmp_path):
    deeper = tiny.save_model(tmp_path / "deeper", num_hidden_layers=3)
    job.run(*MOVING, f"reference.name={deeper}").refused("is built differently")


def test_a_sweep_gives_each_run_a_folder_and_scores_the_reference_once(job, tmp_path):
    (tmp_path / "mine.yaml").write_text("method: {name: hypo, threshold: 0}")
    sweep = ["--multirun", "method=dpo,hypo,mwpo", "recipe=mine.yaml", *GRADIENT_RUN]
    assert job.run(*sweep, ranks=2).succeeded().output.count("Scoring the reference: 12/12") == 1
    for method in ("dpo", "hypo", "mwpo"):
        Job(job.folder, job.model, f"run/method={method}").assert_matches_plain(method)
    assert read_sweep_folders([job.output]) == sorted(job.output.glob("method=*"))
    for group in read_groups([job.output]):
        assert estimates(group.scores)["absolute margin"].value == pytest.approx(
            group.runs[0].validations[-1]["absolute_margin"], abs=1e-4
        )
    assert job.run(*sweep).succeeded().output.count("already finished") == 3


def test_a_sweep_is_checked_whole_before_its_first_run(job):
    job.run("--multirun", "method=mwpo,dpo", "method.alpha=0.5").refused("dpo has no setting 'alpha'")
    job.run("--multirun", "devices=1,2").refused("cannot vary")
    assert not job.output.exists()


def with_few_files(*arguments):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    jobs.command_line(*arguments)


@pytest.mark.wide
def test_a_sweep_over_layouts_closes_its_process_groups(job):
    sweep = ["--multirun", "train.seed=0,1,2", "parallel.tensor=1,2", *GRADIENT_RUN]
    job.run(*sweep, ranks=2, function=with_few_files).succeeded()
    Job(job.folder, job.model, "run/train.seed=0,parallel.tensor=2").assert_matches_plain("dpo")
