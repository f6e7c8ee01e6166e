import json
from pathlib import Path

import pytest
import torch

from nemo_mwpo import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process and in ``tmp_path``, and gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEMO_MWPO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    monkeypatch.setattr(cli.signals, "handle_warning_signal", lambda: None)  # The signals are pytest's.

    def run(*arguments):
        capsys.readouterr()
        try:
            code = cli.main([*map(str, arguments)]) or 0
        except SystemExit as end:
            code = end.code
        return code, *capsys.readouterr()

    return run


def write_replies(a, b):
    """``a.json`` and ``b.json``, from replies by prompt."""
    for name, replies in (("a.json", a), ("b.json", b)):
        Path(name).write_text(json.dumps([{"instruction": x, "output": y} for x, y in replies.items()]))


def alone(model, prompt, stops, limit, draw=lambda logits, position: logits.argmax()):
    """One token at a time, with no cache and no padding."""
    tokens = []
    while len(tokens) < limit:
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1]
        token = int(draw(logits, len(tokens)))
        if token in stops:
            return tokens, True
        tokens.append(token)
    return tokens, False
