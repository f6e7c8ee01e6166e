"""The defaults for the devices' drivers and allocators, and the limit on open files."""

import os
import resource

import pytest

from nemo_mwpo.backends import base
from nemo_mwpo.cluster import environment
from nemo_mwpo.cluster.limits import allow_files_for
from nemo_mwpo.errors import UserError
from tests.support import jobs

QUEUES, EXPANDABLE = "CUDA_DEVICE_MAX_CONNECTIONS", "expandable_segments:True"
RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("device", "given", "splits_layers", "added"),
    [
        ("nvidia0", RANK, True, {"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE, QUEUES: "1"}),
        ("nvidia0", RANK, False, {"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}),
        ("nvidia0", {}, True, {"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}),
        ("nvidia0", RANK | {"PYTORCH_CUDA_ALLOC_CONF": "", QUEUES: "8"}, True, {}),
        ("davinci0", RANK, False, {"PYTORCH_NPU_ALLOC_CONF": EXPANDABLE}),
        ("davinci0", RANK | {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, False, {}),
        ("null", RANK, True, {}),
    ],
)
def test_defaults_are_set_before_a_driver_starts(monkeypatch, tmp_path, device, given, splits_layers, added):
    def use_backend(name):
        assert os.environ == given | added
        return base.Backend

    (tmp_path / device).touch()
    monkeypatch.setattr(base, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(environment, "use_backend", use_backend)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(given))
        assert environment.use_backend_for_ranks("auto", splits_layers) is base.Backend


def with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 1024))
    allow_files_for(128)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
    with pytest.raises(UserError, match=r"256 ranks needs at least .* the hard limit is 1024"):
        allow_files_for(256)


def test_the_soft_limit_on_files_is_raised_and_a_low_hard_one_is_refused(tmp_path):
    jobs.fork(tmp_path, function=with_few_files).succeeded()
