"""Data at a URL, from a real S3-compatible server and a web server, and what is shown of a URL."""

import copy
import os
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest

from nemo_mwpo import UserError, cache
from nemo_mwpo.config.overrides import expand_sweep
from nemo_mwpo.console import complain
from nemo_mwpo.data.files.sources import find_sources, short_names
from nemo_mwpo.hub_answers import keeping_hub_answers
from nemo_mwpo.urls import Url
from tests.support import jobs, servers, tiny

ROWS = tiny.rows(6)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))


@pytest.fixture
def put_rows(bucket, tmp_path):
    return lambda name, rows: bucket.put(name, tiny.write_jsonl(tmp_path / "rows.jsonl", rows))


def read(name):
    return [row.values for source in find_sources(name) for row in source.rows()]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:p/a@ss@host/a.jsonl", "https://***@host/a.jsonl"),
        ("https://token@host:8443/a.jsonl?signature", "https://***@host:8443/a.jsonl?***"),
        ("simplecache::sftp://me:p@ss/word@host/a.csv", "simplecache::sftp://***@host/a.csv"),
        ("az://container/a.jsonl?sig=x", "az://container/a.jsonl?***"),
        ("abfs://container@account.example/a.jsonl", None),
        ("s3://bucket/part-?.jsonl", None),
        ("http://host:8000/a@b.jsonl", None),
    ],
)
def test_a_url_shows_no_secret(given, shown):
    url = copy.deepcopy(Url(given))
    assert (url, url.whole) == (shown or given, given)


def test_neither_an_error_nor_a_sweeps_folder_has_a_secret(capsys):
    complain("data.train=https://me:pass@host/a?sig=1, and 'https://host/b?sig=2'.")
    assert capsys.readouterr().err == "error: data.train=https://***@host/a?***, and 'https://host/b?***'.\n"
    runs = expand_sweep(["data.train=https://host/a?sig=secret,https://host/b?sig=secret"], ())
    assert len(runs) == 2 and "secret" not in "".join(runs)
    with pytest.raises(UserError, match="differ only in"):
        expand_sweep(["data.train=https://host/a?id=1,https://host/a?id=2"], ())


def test_short_names():
    names = ["s3://bucket/a.jsonl", "https://host/x/b.csv?sig=1", "s3://bucket/x/*.jsonl"]
    assert short_names(names) == ["a.jsonl", "b.csv", names[2]]


def test_an_object_is_fetched_once_and_again_when_it_changes(put_rows):
    url = put_rows("a b.jsonl", ROWS)
    (first,) = find_sources(url)
    written = first.path.stat().st_mtime_ns
    assert (first.name, read(url)) == (url, ROWS)
    assert [source.path.stat().st_mtime_ns for source in find_sources(url)] == [written]
    put_rows("a b.jsonl", ROWS[::-1])  # of the same size, and perhaps in the same second
    assert read(url) == ROWS[::-1]


def test_a_job_keeps_the_version_that_it_has_listed(put_rows, monkeypatch, tmp_path):
    url = put_rows("a.jsonl", ROWS)
    with keeping_hub_answers():
        assert read(url) == ROWS
        put_rows("a.jsonl", ROWS[:2])
        assert read(url) == ROWS
        monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "another node"))
        with pytest.raises(UserError, match="has changed since this job began"):
            read(url)


def test_a_pattern_gives_files_in_order(bucket, put_rows):
    for name, rows in {"2.jsonl": ROWS[2:4], "1.jsonl": ROWS[:2], "z/3.jsonl": ROWS[4:], ".4.jsonl": ROWS}.items():
        put_rows(f"set/{name}", rows)
    assert [x.name for x in find_sources(f"{bucket.url}/set/?.jsonl")] == [f"{bucket.url}/set/{n}.jsonl" for n in "12"]
    assert read(f"{bucket.url}/set/*.jsonl") == ROWS[:4]
    assert read(f"{bucket.url}/set/**/*.jsonl") == ROWS


def test_a_folder_is_what_save_to_disk_wrote(bucket, tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS[:4]), "test": datasets.Dataset.from_list(ROWS[4:])}
    datasets.DatasetDict(splits).save_to_disk(str(tmp_path / "set"))
    url = bucket.put("set", tmp_path / "set")
    assert read(f"{url}:train") == read(f"{tmp_path}/set:train")
    assert read(f"{url}/test/") == read(f"{tmp_path}/set:test")
    for name in (url, f"{url}:absent"):
        with pytest.raises(UserError, match="write FOLDER:SPLIT"):
            read(name)


@pytest.mark.parametrize("end", ["/absent.jsonl", "/*.csv", "-absent/a.jsonl", "-absent/*.jsonl"])
def test_a_missing_object(bucket, end):
    with pytest.raises(UserError, match=r"There is no data file s3://|does not exist"):
        read(bucket.url + end)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
@pytest.mark.parametrize("name", ["a.jsonl", "*.jsonl"])
def test_bad_credentials(bucket, put_rows, variable, name):
    put_rows("a.jsonl", ROWS)
    bucket.use(**{variable: "mistaken"})
    with pytest.raises(UserError, match=r"cannot be read: .*Set AWS_PROFILE") as raised:
        read(f"{bucket.url}/{name}")
    assert "mistaken" not in str(raised.value) and servers.SECRET not in str(raised.value)


def test_a_missing_package_or_an_unknown_scheme(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(UserError, match="pip install 's3fs"):
        read(f"{bucket.url}/a.jsonl")
    with pytest.raises(UserError, match=r"s4://bucket/a\.jsonl cannot be read"):
        read("s4://bucket/a.jsonl")


@contextmanager
def web_server(folder):
    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return super().translate_path(path.partition("?file=")[2] or path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_query_may_choose_the_object(tmp_path):
    for name, rows in (("a", ROWS), ("b", ROWS[::-1])):
        os.utime(tiny.write_jsonl(tmp_path / name, rows), (1e9, 1e9))
    with web_server(tmp_path) as address:
        assert read(f"{address}/data.jsonl?file=a") == ROWS
        assert read(f"{address}/data.jsonl?file=b") == ROWS[::-1]


def test_a_signed_url(bucket, put_rows):
    signed = bucket.files.sign(put_rows("a b.jsonl", ROWS))
    assert read(signed) == ROWS
    with pytest.raises(UserError, match=r"\?\*\*\* cannot be read: .*403") as raised:
        read(signed.replace("a%20b", "other"))
    assert servers.KEY not in str(raised.value)
    with pytest.raises(UserError, match="Give the whole URL again"):
        read(str(Url(signed)))


def test_a_server_that_is_down():
    with pytest.raises(UserError, match="cannot be read: Connection refused") as raised:
        read(f"http://me:secret@127.0.0.1:{jobs.free_port()}/a.jsonl")
    assert "secret" not in str(raised.value)
