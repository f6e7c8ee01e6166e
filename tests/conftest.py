import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from nemo_mwpo.backends import CUDA, Ascend
from nemo_mwpo.patches.bitsandbytes_import import import_bitsandbytes
from tests.support import servers, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# No test, and no process that one starts, reports to MLflow's makers or asks a cloud for credentials.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="", AWS_EC2_METADATA_DISABLED="true")
torch.set_num_threads(1)  # The models are tiny, and the ranks need the cores.
if find_spec("bitsandbytes"):  # PEFT would import it, and it would ask the hub for a kernel.
    import_bitsandbytes()


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="also run the slow cases that CI has no time for")


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that are marked `wide`, except the cases that the mark names."""

    def is_wide(item):
        mark = item.get_closest_marker("wide")
        return mark and not any(item.name.endswith(f"[{case}]") for case in mark.kwargs.get("but", ()))

    if not config.getoption("--wide"):
        config.hook.pytest_deselected(items=list(filter(is_wide, items)))
        items[:] = [item for item in items if not is_wide(item)]


def pytest_configure(config):
    """The tests and their commands run on the CPU on any machine, unless tests/accelerator alone is asked for."""
    folder = Path(__file__).resolve().with_name("accelerator")
    asked = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    if not all(path.is_relative_to(folder) for path in asked):
        os.environ.update({backend.visibility: "" for backend in (CUDA, Ascend)})


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NEMO_MWPO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    return servers.Bucket(minio, monkeypatch)


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with servers.mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def experiment(mlflow_server, monkeypatch):
    return servers.Experiment(mlflow_server, monkeypatch)
