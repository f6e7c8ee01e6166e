"""A URL is no place to write to: it would become a local folder named ``s3:``."""

import pytest

from nemo_mwpo import UserError, cache
from nemo_mwpo.commands import convert, generate, judge, report, train
from nemo_mwpo.config.compose import read_settings


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text('[{"instruction": "Hello", "output": "Hi"}]')
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv(cache.VARIABLE, str(cache.cache_dir()))
    yield
    assert not any(folder.iterdir())


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (train, "output_dir=s3://bucket/run"),
        (train, "-m method=dpo,hypo output_dir=s3://bucket/run"),
        (train, "cache_dir=s3://bucket/run"),
        (convert, "model s3://bucket/run.nemo"),
        (report, "run -o s3://bucket/run.html"),
        (generate, "model prompts.jsonl -o s3://bucket/run.json"),
        (judge, "../a.json ../a.json --reward-model model -o s3://bucket/run.json"),
    ],
)
def test_every_command_refuses_a_url(command, arguments):
    with pytest.raises(UserError, match=r"is s3://bucket/run\S*, but only local or mounted"):
        command.main(arguments.split())


def test_the_caches_variable_is_checked_too(monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, "gs://bucket/cache")
    with pytest.raises(UserError, match="gs://bucket/cache"):
        cache.cache_dir()


@pytest.mark.parametrize("url", ["hf://me/model", "S3A://b/r", "simplecache::s3://b/r", "file:///data/run"])
def test_other_schemes(url):
    with pytest.raises(UserError, match="output_dir"):
        read_settings([f"output_dir={url}"])


@pytest.mark.parametrize("path", ["runs/12:30/a", "12:30/a", "run:1", "./s3:/bucket", "/data/s3://a"])
def test_a_colon_alone_makes_no_url(path):
    assert read_settings([f"output_dir={path}"]).output_dir == path
