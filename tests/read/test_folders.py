"""No file of a folder or a URL is silently skipped, or read twice."""

import errno
import functools
import http.server
import os
import re
import shutil
import threading

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import kmedist as km

FRAME = pd.DataFrame({"p": np.repeat(list("abcd"), 5), "x": np.arange(20) * 7 % 9 + 0.5})


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, frame=FRAME):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    frame.to_parquet(path, index=False)


def sizes(source, **options):
    return km.read_bags(source, bag="p", **options).sizes.tolist()


@pytest.mark.parametrize("source", ["data", "data/*/*.parquet", "data/**/*.parquet"])
def test_links_are_followed_but_not_in_circles(source):
    write("real/a.parquet", FRAME[:10])
    write("data/two/b.parquet", FRAME[10:])
    os.symlink("../real", "data/one")
    os.symlink("../data", "real/back")
    assert sizes(source) == [5] * 4
    os.symlink("two", "data/latest")
    with pytest.warns(km.KmedistWarning, match="latest/b.parquet' links to another"):
        assert sizes(source) == [5] * 4
    os.unlink("data/latest")
    os.symlink("unmounted", "data/three")
    with pytest.warns(km.KmedistWarning, match="three leads nowhere"):
        sizes(source)


def test_a_folder_that_cannot_be_listed_is_named(monkeypatch):
    write("data/one/a.parquet")
    write("data/two/b.parquet")
    os.mkdir("data/.Trash")
    scandir = os.scandir

    def denied(path="."):
        if str(path).endswith(("one", ".Trash")):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denied)
    for source in ("data", "data/*/*.parquet"):
        with pytest.raises(km.KmedistError, match="Cannot list .*one: "):
            sizes(source)
    assert sizes("data/t*/*.parquet") == [5] * 4


@pytest.mark.parametrize("source", ["data", "data/**/*.parquet"])
def test_side_files_are_no_data(source):
    for path in ("part-0", "_temporary/0/part-0", ".staging/part-0", "_change_data/cdc-0"):
        write(f"data/{path}.parquet")
    assert sizes(source) == [5] * 4
    write("data/_backup/part-0.parquet")
    with pytest.warns(km.KmedistWarning, match="_backup"):
        assert sizes(source) == [5] * 4
    assert sizes("data/_backup") == sizes("data/.staging/*") == [5] * 4


@pytest.mark.parametrize("source", ["delta", "delta/y=1", "delta/*/*.parquet", "."])
def test_a_delta_table_is_refused(source, tmp_path):
    write("delta/y=1/part-0.parquet")
    os.mkdir("delta/_delta_log")
    (tmp_path / "delta/_delta_log/0.json").write_text("{}")
    with pytest.raises(km.KmedistError, match="Delta table"):
        sizes(source)


@pytest.mark.parametrize("source", ["t", "t/data", "t/data/y=1", "t/data/*/*.parquet"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_tables_that_keep_removed_rows_are_refused(source, log, kind, tmp_path):
    write("t/data/y=1/00000-0.parquet")
    os.mkdir("t/metadata")
    (tmp_path / "t/metadata/about.json").write_text("{}")
    assert sizes(source) == [5] * 4
    (tmp_path / "t" / log).parent.mkdir(exist_ok=True)
    (tmp_path / "t" / log).write_text("{}")
    with pytest.raises(km.KmedistError, match=f"{kind} table"):
        sizes(source)


def test_empty_parts_and_a_partition_with_one_value(tmp_path):
    write("empty/part-0.parquet")
    write("empty/other.parquet", FRAME[:0])
    assert sizes("empty") == [5] * 4
    os.mkdir("text")
    FRAME.to_csv("text/part-00000.csv", index=False)
    FRAME[:0].to_csv("text/part-00001.csv", index=False)
    (tmp_path / "text/part-00002.csv").touch()
    assert sizes("text") == sizes(shutil.make_archive("text", "zip", "text")) == [5] * 4
    for name in ("_started_late.csv", "tube.001"):
        FRAME.to_csv(f"text/{name}", index=False)
        with pytest.warns(km.KmedistWarning, match=name):
            assert sizes("text") == [5] * 4
        os.unlink(f"text/{name}")
    FRAME[:5].to_parquet("one", partition_cols=["p"])
    assert km.read_bags("one", bag="p").ids.tolist() == ["a"]


class Hosted(MemoryFileSystem):
    """Takes its URLs apart as the file systems for FTP, SMB and HDFS do."""

    protocol = "hosted"

    def __init__(self, host, **_):
        super().__init__()
        assert host == "server"

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": fsspec.utils.infer_storage_options(path)["host"]}


@pytest.mark.parametrize("path", ["hosted/a.csv", "hosted/", "hosted/*.csv", "hosted/[a].csv"])
def test_a_url_keeps_its_host_and_hides_its_password(path):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    Hosted("server").pipe("/hosted/a.csv", FRAME.to_csv(index=False).encode())
    bags = km.read_bags(f"hosted://me:secret@server:21/{path}", bag="p")
    assert bags.sizes.tolist() == [5] * 4
    assert bags.summary["source"] == "hosted://me@server:21/hosted/a.csv"


class PlainServer(http.server.SimpleHTTPRequestHandler):
    """It sends no ranges; and no size or no date, if the file's name says so."""

    def log_message(self, *_):
        pass

    def send_header(self, keyword, value):
        if keyword not in self.path:
            super().send_header(keyword, value)


def test_files_from_a_plain_web_server(tmp_path):
    handler = functools.partial(PlainServer, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            for values in ([1.5, 2.5], [2.5, 1.5]):
                FRAME[:2].assign(x=values).to_csv("no-Last-Modified.csv", index=False)
                km.read_bags(f"{url}/no-Last-Modified.csv", bag="p").save("s", overwrite=True)
                assert km.load("s")[0].ravel().tolist() == values
            FRAME.to_csv("no-Content-Length.csv", index=False)
            (tmp_path / "large.csv").write_text("p,x\n" + "a,1.23456789\n" * 600_000)
            for name in ("no-Content-Length.csv", "large.csv"):
                with pytest.raises(km.KmedistError, match="Download it first"):
                    sizes(f"{url}/{name}")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("{p}_{rep}", "a_b_1"), ("{p}_{day}-{rep}", "a_b_3-1"), ("{p}-{x1}-{x2}", "a-b-c-d-e")],
)
def test_the_hint_for_an_ambiguous_pattern_mends_it(pattern, name):
    FRAME[["x"]].to_csv(f"{name}.csv", index=False)
    with pytest.raises(km.KmedistError, match="in two ways") as caught:
        sizes("*.csv", name_pattern=pattern)
    hint = re.search("as in '(.*)'", str(caught.value))[1]
    assert sizes("*.csv", name_pattern=hint) == [20]
