"""The starting model's folder changes during a run. The export is of what was trained, or is refused."""

import json
import shutil
from pathlib import Path

import pytest

from nemo_mwpo.models.loading import open_model
from tests.engine.conftest import Job
from tests.engine.test_lora import OWN_CODE
from tests.support import jobs, tiny


def _replacing_the_start(*arguments):
    """The command line, with the folder `replacement` copied over the model's at the first checkpoint."""
    from nemo_mwpo.engine.checkpoint.async_save import Saver

    model = Path(next(x for x in arguments if x.startswith("model.name=")).partition("=")[2])

    def save(self, *arguments, real=Saver.save, **options):
        shutil.copytree(model.with_name("replacement"), model, dirs_exist_ok=True)
        return real(self, *arguments, **options)

    Saver.save = save
    jobs.command_line(*arguments)


@pytest.fixture
def job(tmp_path):
    shutil.copytree(tiny.save_model(tmp_path / "model"), tmp_path / "original")
    return Job(tmp_path, tmp_path / "model")


@pytest.mark.parametrize(("setting", "shape"), [("lora.rank=2", {}), (OWN_CODE, {"hidden_size": 16})])
def test_other_weights_are_refused_until_the_original_ones_are_back(job, setting, shape):
    tiny.save_model(job.folder / "replacement", seed=1, **shape)
    job.run(setting, function=_replacing_the_start).refused("have changed since this job began")
    assert not (job.output / "model").exists()
    shutil.copytree(job.folder / "original", job.model, dirs_exist_ok=True)
    job.run(setting).succeeded()
    assert (job.output / "model" / "model.safetensors").is_file()
    if setting != OWN_CODE:  # The adapter was written before the refusal, and names the weights that it was trained on.
        open_model(str(job.output / "adapter"), "auto", False)[0].check_base()


def test_the_same_weights_written_again_are_no_change(job):
    shutil.copytree(job.model, job.folder / "replacement")
    job.run("lora.rank=2", function=_replacing_the_start).succeeded()


def test_full_training_exports_its_own_weights_with_the_files_that_it_began_with(job):
    replacement = tiny.save_model(job.folder / "replacement", seed=1, bos_token_id=2)
    tiny.tokenizer("{{ messages }}").save_pretrained(replacement)
    job.run(function=_replacing_the_start).succeeded()
    settings, generation = (
        json.loads((job.output / "model" / f"{name}_config.json").read_text()) for name in ("tokenizer", "generation")
    )
    assert (settings["chat_template"], generation["bos_token_id"]) == (tiny.CHATML, 0)


def test_a_later_export_refuses_another_chat_template(job):
    job.run("train.max_steps=1").succeeded()
    tiny.tokenizer("{{ messages }}").save_pretrained(job.model)
    export = ["export", str(job.output), str(job.folder / "exported"), "--step", "last"]
    jobs.fork(job.folder, *export).refused("chat template", "has changed", "--model")
    jobs.fork(job.folder, *export, "--model", str(job.folder / "original")).succeeded()
