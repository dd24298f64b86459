"""What kmedist needs of Zarr's and fsspec's internals. A failure means that an upgrade broke it."""

import json

import fsspec
import numpy as np
import pytest
import zarr
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from zarr.storage import LocalStore

from kmedist.store import _compat


def test_metadata_is_that_of_zarr_json(tmp_path):
    array = zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype="f4", fill_value=np.nan)
    assert _compat.metadata_of(array) == json.loads((tmp_path / "zarr.json").read_text())


def test_every_chunk_is_written_and_a_missing_one_is_an_error(tmp_path):
    metadata = _compat.metadata_of(zarr.create_array({}, shape=(4,), chunks=(2,), dtype="i8"))
    _compat.open_array(LocalStore(tmp_path), metadata)[:2] = 0
    assert not (tmp_path / "zarr.json").exists()
    strict = _compat.open_array(_compat.StrictStore(LocalStore(tmp_path)), metadata)
    assert strict[:2].tolist() == [0, 0]
    with pytest.raises(_compat.MissingChunkError, match="c/1"):
        strict[2:]


def test_urls_are_taken_apart_without_connecting():
    url = "ftp://127.0.0.1/folder/a"
    assert _compat.path_within(FTPFileSystem, url) == "/folder/a"
    assert _compat.host_of(FTPFileSystem, url) == "127.0.0.1"
    assert _compat.host_of(MemoryFileSystem, "memory://a") is None


def test_a_view_spells_paths_as_its_file_system_does():
    class View(_compat.FileSystemView):
        def ls(self, path, **options):
            return [{"name": path, "type": "file"}]

    assert View(fsspec.filesystem("memory")).info("memory://a")["name"] == "/a"
