"""The three ways in, the ways of launching, and agreement with the stock trainer."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from nemo_mwpo.aligner.config.compose import compose_config
from nemo_mwpo.aligner.config.method_keys import describe, read_method
from nemo_mwpo.config.overrides import parse_override
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.nemo.archive import Archive
from nemo_mwpo.scoring.metrics import METRICS
from tests.aligner import entry
from tests.aligner.conftest import BETA, SGD, TRAIN
from tests.aligner.test_no_code import with_settings
from tests.aligner.test_stored_runs import command
from tests.support import jobs, stored, tiny

PLAIN_ADAM = ["model.optim.name=adamw", "~model.optim.bucket_cap_mb"]


@pytest.mark.parametrize(
    "loss",
    [
        ["preference_loss=dpo"],
        ["preference_loss=ipo", "preference_average_log_probs=true", "sft_loss_weight=0.3"],
        ["preference_loss=rpo_bwd_kl", "gt_reward_scale=2", "preference_loss_weight=0.5", "sft_loss_weight=0.01"],
    ],
    ids=lambda loss: loss[0],
)
@pytest.mark.wide(but=["preference_loss=dpo"])
def test_the_hosts_own_losses_are_the_stock_trainers(job, loss, monkeypatch):
    # Scores that another test has stored come from other trees, and so differ by rounding.
    monkeypatch.setenv("NEMO_MWPO_CACHE", str(job.folder / "cache"))
    logs = []
    for job.name, function in (("stock", entry.stock_script), ("plugin", entry.registered_script)):
        overrides = [*PLAIN_ADAM, "model.global_batch_size=4", *(f"model.dpo.{setting}" for setting in loss)]
        jobs.fork(job.folder, *job.arguments(*overrides, validation=tiny.rows(4, 1)), function=function).succeeded()
        logs.append(tiny.read_jsonl((job.folder / "host_metrics.jsonl").rename(job.folder / "read")))
    assert len(logs[0]) == 6
    for stock, ours in zip(*logs, strict=True):
        for name in stock.keys() - {"prefix", "step_time", "validation_step_time"}:
            assert ours[name] == pytest.approx(stock[name], rel=1e-4, abs=1e-5), name


@pytest.mark.wide
def test_a_users_script_keeps_the_plugin_on_the_ranks_that_we_start(job, llama):
    arguments = job.arguments("method=mwpo", f"method.beta={BETA}", "trainer.devices=2", *SGD)
    outcome = jobs.spawn(job.folder, "-m", "nemo_mwpo", "aligner", "--script", entry.SCRIPT, *arguments).succeeded()
    job.assert_matches_plain(llama, "mwpo")
    assert outcome.output.count(f"beta={BETA} comes from the command line") == 1


def test_register_in_a_users_python(job, llama):
    overrides = ["model.dpo.preference_loss=hypo", f"model.dpo.ref_policy_kl_penalty={BETA}", *SGD]
    jobs.fork(job.folder, *job.arguments(*overrides), function=entry.registered_script).succeeded()
    job.assert_matches_plain(llama, "hypo")


def test_register_reaches_names_that_were_imported_before_it(tmp_path):
    jobs.fork(tmp_path, function=entry.register_after_imports).succeeded()


def test_register_refuses_to_leave_an_earlier_subclass_behind(tmp_path):
    assert "Call register() first" in jobs.fork(tmp_path, function=entry.register_after_subclassing).output


@pytest.mark.wide
def test_srun_with_one_task_per_device(job, llama):
    arguments = job.arguments("method=hypo", f"method.beta={BETA}", "trainer.num_nodes=1", "trainer.devices=2", *SGD)
    jobs.spawn(job.folder, "-m", "nemo_mwpo", "aligner", *arguments, environments=jobs.srun(2)).succeeded()
    job.assert_matches_plain(llama, "hypo")


@pytest.mark.wide
def test_a_mistake_that_every_rank_finds_is_reported_once(job):
    arguments = job.arguments("trainer.devices=2", train=[*TRAIN, {"prompt": "The"}])
    outcome = jobs.spawn(job.folder, "-m", "nemo_mwpo", "aligner", *arguments).refused("train.jsonl, row 9", "chosen")
    assert "Loading" not in outcome.output


@pytest.mark.wide
def test_beta_in_the_users_yaml_beats_the_methods_default_and_says_so(job):
    outcome = job.run("--script", entry.SCRIPT, "method=mwpo", "method.alpha=0.5").succeeded()
    assert "beta=0.2 comes from model.dpo.ref_policy_kl_penalty in your config; the default of mwpo is 0.01" in (
        outcome.output
    )
    config = OmegaConf.load(job.log_dir / "config.yaml")
    assert (config.method.name, config.method.beta, config.method.alpha) == ("mwpo", 0.2, 0.5)
    assert config.versions["nemo-aligner"] == "0.7.0"

    # The saved model's config holds these settings too, and must not pass them on.
    job.model, job.name = job.saved, "second"
    assert "beta=0.1 comes from the method's default" in job.run("method=hypo").succeeded().output


def test_a_third_partys_metrics_are_recorded(job):
    arguments = job.arguments("method=measured")
    jobs.fork(job.folder, "aligner", *arguments, function=entry.with_a_method_of_its_own).succeeded()
    for line in (job.metrics()[-1], job.metrics("validation")[-1]):
        assert line["length_gap"] == pytest.approx(line["chosen_tokens"] - line["rejected_tokens"])
        assert line.keys() - METRICS == {"step", "split", "length_gap"}


@pytest.mark.parametrize("way", [[], ["--script", entry.SCRIPT]], ids=["ours", "script"])
def test_a_class_in_the_working_folder(job, llama, way):
    """Without its penalty, the example is DPO."""
    shutil.copy(Path(__file__).parents[2] / "examples/own_method.py", job.folder)
    job.run(*way, "method=own_method.DPOPositive", "method.penalty=0", f"method.beta={BETA}", *SGD).succeeded()
    job.assert_matches_plain(llama, "dpo")


def test_a_class_that_a_model_names_is_not_imported(job, monkeypatch):
    (job.folder / "planted.py").write_text("open('marker', 'w').close()")
    job.model = with_settings(job.model, job.folder / "downloaded.nemo", dpo={"preference_loss": "planted.Loss"})
    assert "Method: dpo" in job.run(f"reference.name={job.model}").succeeded().output
    # A script may also build the model from the file's own settings.
    monkeypatch.chdir(job.folder)
    with pytest.raises(UserError, match="comes from a file"):
        read_method(OmegaConf.create(Archive(str(job.model)).settings()).dpo)
    assert not (job.folder / "marker").exists()


@pytest.mark.wide
def test_a_run_resumes_only_with_its_own_label_smoothing(tmp_path):
    folder, smoothing = stored.copy_to(tmp_path), "method.label_smoothing=0.1"
    arguments = command("aligner", "plain.jsonl, chat.jsonl")
    jobs.fork(folder, *arguments, smoothing).refused("its label_smoothing is null")
    jobs.fork(folder, *arguments, smoothing, "train.restart=true").succeeded()
    jobs.fork(folder, *arguments).refused("its label_smoothing is 0.1")


def test_sft_is_left_to_train(job):
    job.run("method=sft").refused("without pairs", "nemo-mwpo train")


@pytest.mark.parametrize("way", [[], ["--script", entry.SCRIPT]], ids=["ours", "script"])
@pytest.mark.wide
def test_the_spellings_in_nvidias_launch_lines(job, way):
    overrides = [
        "++model.dpo.average_log_probs=false",
        "++model.dpo.ref_policy_kl_penalty=0.1",
        "++model.mcore_gpt=true",
    ]
    overrides += ["++model.activations_checkpoint_method=uniform", "~model.activations_checkpoint_method"]
    overrides += ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=stdout", "++hydra.job.name=dpo"]
    output = job.run(*way, "method=mwpo", *overrides).succeeded().output
    assert "beta=0.1 comes from the command line" in output and "has no effect" not in output
    assert "not been tested" not in output and len(job.metrics()) == 2


def test_a_key_that_nemo_aligner_no_longer_reads_is_pointed_out():
    dpo = OmegaConf.create({"preference_loss": "mwpo", "average_log_probs": True})
    assert not read_method(dpo).average_log_probs
    assert "model.dpo.average_log_probs has no effect" in describe(dpo, ())


def test_a_users_yaml_keeps_its_config_groups(tmp_path, nemo):
    for group in ("overlap", "site"):
        (tmp_path / group).mkdir()
        (tmp_path / group / "big.yaml").write_text("size: 8")
    (tmp_path / "job.yaml").write_text("defaults: [{optional overlap@model.overlap: null}, {site: null}, _self_]")
    arguments = ["overlap@model.overlap=big", "site=big", f"+pretrained_checkpoint.restore_from_path={nemo}"]
    overrides = [parse_override(text, lambda key: False) for text in [*arguments, "site.size=2"]]
    config = compose_config(str(tmp_path), "job", overrides)
    assert (config.model.overlap.size, config.site.size) == (8, 2)


def test_a_nemo_aligner_without_the_releases_trainer_is_refused_before_it_is_imported(job):
    """As its main branch is, whose version is higher."""
    package = shutil.copytree(Path(find_spec("nemo_aligner").origin).parent, job.folder / "nemo_aligner")
    (package / "__init__.py").write_text("raise ImportError")
    trainer = package / "algorithms" / "dpo.py"
    trainer.write_text(trainer.read_text().replace("pad_seq_length_to_mult", "other"))
    jobs.spawn(job.folder, "-m", "nemo_mwpo", "aligner", *job.arguments()).refused(str(package), "main branch")
