import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import chats, jobs, tiny

SCRIPT = Path(__file__).parents[2] / "examples/three_stages.sh"


@pytest.mark.wide
def test_hypo_starts_from_the_sft_model_with_simpo_as_its_reference(llama, tmp_path):
    talks = [{"messages": [chats.user(word), chats.reply("red")]} for word in tiny.WORDS]
    files = tiny.write_jsonl(tmp_path / "talks.jsonl", talks), tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.rows(4))
    settings = [f"model.name={llama}", "output_dir=my runs", "optim.lr=0.01", "hypo.optim.lr=0.02"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([SCRIPT, *files, *settings], cwd=tmp_path, env=os.environ | path, check=True, timeout=3 * jobs.LIMIT)

    runs = [tmp_path / "my runs" / name for name in ("sft", "simpo", "hypo")]
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in runs]
    assert [(x["method"]["name"], x["model"]["name"], x["reference"]["name"], x["optim"]["lr"]) for x in configs] == [
        ("sft", str(llama), None, 0.01),
        ("simpo", "my runs/sft/model", None, 0.01),
        ("hypo", "my runs/sft/model", "my runs/simpo/model", 0.02),
    ]
    # SimPO has widened the margins, so the SFT model starts behind its reference.
    assert tiny.read_jsonl(runs[2] / "metrics.jsonl")[0]["reward_margin"] < 0
    assert (runs[2] / "model/model.safetensors").is_file()
