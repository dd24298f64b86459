"""What kmedist needs of Zarr's and fsspec's internals. A failure means that an upgrade broke it."""

import json

import fsspec
import numpy as np
import pytest
import zarr
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from zarr.storage import LocalStore

from kmedist.store import zarr_internals


def test_metadata_is_that_of_zarr_json(tmp_path):
    array = zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype="f4", fill_value=np.nan)
    assert zarr_internals.metadata_of(array) == json.loads((tmp_path / "zarr.json").read_text())


def test_every_chunk_is_written_and_a_missing_one_is_an_error(tmp_path):
    metadata = zarr_internals.metadata_of(
        zarr.create_array({}, shape=(4,), chunks=(2,), dtype="i8")
    )
    zarr_internals.open_array(LocalStore(tmp_path), metadata)[:2] = 0
    assert not (tmp_path / "zarr.json").exists()
    strict = zarr_internals.open_array(zarr_internals.StrictStore(LocalStore(tmp_path)), metadata)
    assert strict[:2].tolist() == [0, 0]
    with pytest.raises(zarr_internals.MissingChunkError, match="c/1"):
        strict[2:]


def test_urls_are_taken_apart_without_connecting():
    url = "ftp://127.0.0.1/folder/a"
    assert zarr_internals.path_within(FTPFileSystem, url) == "/folder/a"
    assert zarr_internals.host_of(FTPFileSystem, url) == "127.0.0.1"
    assert zarr_internals.host_of(MemoryFileSystem, "memory://a") is None


def test_a_view_spells_paths_as_its_file_system_does():
    class View(zarr_internals.FileSystemView):
        def ls(self, path, **options):
            return [{"name": path, "type": "file"}]

    assert View(fsspec.filesystem("memory")).info("memory://a")["name"] == "/a"
