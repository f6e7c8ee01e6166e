"""`nemo_mwpo.train` and `nemo_mwpo.evaluate`. Each call starts Python anew, so each checks much."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import datasets
import psutil
import pytest
import torch
import yaml

import nemo_mwpo
from tests.engine.conftest import BETA, LIKE_SGD, TRAIN, VALIDATION
from tests.support import jobs, tiny


def settings_of(job):
    return {
        "model": {"name": job.model},
        "data": {"train": datasets.Dataset.from_list(TRAIN), "validation": VALIDATION},
        "output_dir": job.output,
        "cache_dir": job.folder / "cache",
        "train": {"precision": "fp32", "global_batch_size": 8, "sample_tokens": 6},
        "optim": LIKE_SGD | {"clip_grad": 0, "schedule": "constant", "warmup_ratio": 0},
    }


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return dict(os.environ), handlers, torch.distributed.is_initialized(), psutil.Process().children()


def test_an_interrupted_call_saves_and_the_next_goes_on(job, capsys):
    def interrupt(line):
        lines.append(line)
        if line["split"] == "train":
            raise KeyboardInterrupt

    lines, before, template = [], process_state(), "{# ${price} #}" + tiny.CHATML
    settings = settings_of(job) | {"method": {"name": "hypo", "beta": BETA}, "data.chat_template": template}
    with pytest.raises(KeyboardInterrupt):
        nemo_mwpo.train(settings, callbacks=[interrupt])
    assert "Stopped by SIGINT, after step 1 of 2" in capsys.readouterr().out
    assert process_state() == before

    with ThreadPoolExecutor(1) as thread:
        method = nemo_mwpo.make_method("hypo", beta=BETA)
        result = thread.submit(nemo_mwpo.train, settings, method=method, callbacks=[lines.append]).result()
    assert lines == result.history == tiny.read_jsonl(job.output / "metrics.jsonl")
    assert (result.folder, result.finished, result.metrics) == (job.output, True, job.metrics("validation")[-1])
    assert yaml.safe_load((job.output / "config.yaml").read_text())["data"]["chat_template"] == template
    job.assert_matches_plain("hypo")


def test_a_mistake_in_the_job_is_raised_in_the_caller():
    with pytest.raises(nemo_mwpo.UserError, match=r"no setting optim\.lrr"):
        nemo_mwpo.train(optim={"lrr": 1})


SCRIPT = """
import json, sys, torch, nemo_mwpo
print("The script began")

class Mine(nemo_mwpo.Method):
    def preference_loss(self, scores):
        return -torch.nn.functional.logsigmoid(self.reward_margin(scores))

lines = []
result = nemo_mwpo.evaluate(json.loads(sys.argv[1]), method=Mine(), devices=2, callbacks=[lines.append])
assert lines == [result.metrics]
print(f"Loss: {result.metrics['loss']:.4f}")
"""


@pytest.mark.wide
def test_several_devices_do_not_run_the_script_again(job):
    (job.folder / "script.py").write_text(SCRIPT)
    settings = json.dumps({"model": {"name": str(job.model)}, "data": {"validation": VALIDATION}})
    output = jobs.spawn(job.folder, "script.py", settings).succeeded().output
    assert output.count("The script began") == 1 and "Ranks: 2" in output and "Loss: 0.6931" in output
