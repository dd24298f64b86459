"""A small file that declares too much is refused before anything is made of that size."""

import gzip
import io

import anndata
import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import zarr
from pyarrow import parquet
from scipy import sparse

import kmedist as km
from kmedist.read import limits


def hdf5(path):
    with h5py.File(path, "w") as root:
        root.create_dataset("x", (10**13, 10), "f4", chunks=(10, 10))


def zarr_array(path):
    zarr.create_array(path, shape=(10**13, 10), chunks=(10, 10), dtype="f4")


def zarr_chunk(path):
    zarr.create_array(path, shape=(10, 10), chunks=(10**9, 10), dtype="f4")


def compressed_npy(path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (10**13, 10)}
    np.lib.format.write_array_header_1_0(header, fields)
    path.write_bytes(gzip.compress(header.getvalue()))


def sparse_cells(shape):
    def write(path):
        anndata.AnnData(sparse.csr_matrix(np.eye(3))).write_h5ad(path)
        with h5py.File(path, "r+") as root:
            root["X"].attrs["shape"] = shape

    return write


def constant_parquet(path):
    parquet.write_table(pa.table({"x": pa.repeat(1.0, 3_000_000)}), path)


def workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["x", "y"])
    book.active["XFD1048576"] = 1
    book.save(path)


def spaces(path):
    path.write_text((" ".join(["1"] * 200_000) + "\n") * 6)


WRITERS = [hdf5, zarr_array, zarr_chunk, compressed_npy, constant_parquet, workbook, spaces]


@pytest.mark.parametrize("write", [*WRITERS, sparse_cells((10**13, 3)), sparse_cells((3, 10**9))])
def test_it_is_refused_at_a_limit(write, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_SWELLING_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_SWELLING_RATIO", 100)
    write(tmp_path / "data")
    with pytest.raises(km.KmedistError, match="limit"):
        km.read_table(tmp_path / "data")


def test_a_distant_value_is_refused_before_its_worksheet_is_loaded(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in (["x", "y"], [1.5, 4], [0.5, 7]):
        book.active.append(row)
    # An empty field counts for nothing, whatever its style.
    book.active["XFD900000"].number_format = "0.00"
    book.create_sheet("notes")["CZ760000"] = "stray"
    book.save(tmp_path / "far.xlsx")
    assert len(km.read_bags(tmp_path / "far.xlsx", entry="Sheet").samples) == 2
    monkeypatch.delattr("kmedist.read.formats.excel._choose_worksheets")
    with pytest.raises(km.KmedistError, match="'notes'.*row 760,000 and column 104"):
        km.read_bags(tmp_path / "far.xlsx")
