"""The commands in examples/kubernetes. scripts/check_manifests.py checks the rest against the operators' schemas."""

from pathlib import Path

import pytest
import yaml

from nemo_mwpo.config.compose import read_settings

MANIFESTS = sorted(Path(__file__).parents[2].glob("examples/kubernetes/*.yaml"))


def containers(node):
    if isinstance(node, dict) and "command" in node:
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from containers(child)


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_all_pods_run_one_command_that_train_accepts(path):
    first, *others = containers(list(yaml.safe_load_all(path.read_text())))
    assert first["command"][-2:] == ["nemo-mwpo", "train"] and all(other == first for other in others)
    assert read_settings(first["args"]).output_dir.startswith("/shared/")
