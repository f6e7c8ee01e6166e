"""A run stays on its reference's commit, and on the way to truncate that it began with."""

import pytest
import yaml

from tests.support import jobs, tiny
from tests.support.versioned_hub import FIRST, SECOND, serving


@pytest.mark.wide
def test_a_resume_keeps_the_commit_and_the_default_truncation_of_an_earlier_release(job, llama, tmp_path):
    def run(*overrides):
        arguments = job.arguments("reference.name=team/model", "model.data.overlong=truncate", *overrides)
        output = jobs.fork(tmp_path, "aligner", *arguments, function=hub.command_line(tmp_path)).succeeded().output
        return output, yaml.safe_load((job.log_dir / "config.yaml").read_text())

    with serving() as hub:
        hub.publish("team/model", FIRST, llama, "main")
        _, config = run()
        assert (config["commits"], config["model"]["data"].pop("truncation")) == ({"team/model": FIRST}, "fit")
        (job.log_dir / "config.yaml").write_text(yaml.safe_dump(config))

        hub.publish("team/model", SECOND, tiny.save_model(tmp_path / "newer", seed=1), "main")
        output, config = run("trainer.dpo.max_epochs=3")
        assert "Resuming after step 2" in output
        assert (config["commits"], config["model"]["data"]["truncation"]) == ({"team/model": FIRST}, "keep_system")
