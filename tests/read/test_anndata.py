"""AnnData in every layout, and in memory."""

import shutil
import tracemalloc

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import kmedist as km
from kmedist.read import limits
from kmedist.read.listing import list_files
from kmedist.read.raw_table import FormatOptions
from kmedist.read.sniff import open_file

# In the order that pandas gives categories, so that no code is its donor's number.
DONORS = sorted(str(i) for i in range(12))
VALUES = np.repeat(np.array(DONORS, float), 2)[:, None] + [0, 0.5]
CODES = np.repeat(np.arange(12, dtype=np.int8), 2)


def cells(matrix=np.asarray):
    obs = pd.DataFrame({"donor": pd.Categorical.from_codes(CODES, pd.Index(DONORS, dtype=object))})
    obs.index = pd.Index([f"c{i}" for i in range(24)], dtype=object)
    return anndata.AnnData(matrix(VALUES), obs, pd.DataFrame(index=pd.Index(["a", "b"], object)))


def write_07(root):
    text = h5py.string_dtype()
    root["X"] = VALUES
    for name, index, columns in (("obs", range(24), ["donor"]), ("var", "ab", [])):
        frame = root.create_group(name)
        frame.attrs.update({"encoding-type": "dataframe", "_index": "_index"})
        frame.attrs["column-order"] = np.array(columns, text)
        frame["_index"] = np.array(list(map(str, index)), text)
    root["obs/__categories/donor"] = np.array(DONORS, text)
    root["obs/donor"] = CODES
    root["obs/donor"].attrs["categories"] = root["obs/__categories/donor"].ref


def write_06(root):
    matrix = sparse.csr_array(VALUES)
    for name in ("data", "indices", "indptr"):
        root[f"X/{name}"] = getattr(matrix, name)
    root["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": VALUES.shape})
    root["obs"] = np.array(list(enumerate(CODES)), [("index", "S4"), ("donor", "i1")])
    root["var"] = np.array([("a",), ("b",)], [("index", "S4")])
    root["uns/donor_categories"] = np.array(DONORS, "S")
    root["obsm"] = np.zeros(24, [("X_pca", "f4", (2,))])


def assert_is_right(bags):
    assert (bags.ids.tolist(), bags.columns) == (DONORS, ("a", "b"))
    np.testing.assert_array_equal(bags.samples, VALUES)


@pytest.mark.parametrize("write", [write_07, write_06])
def test_older_layouts_give_each_donor_its_own_cells(write, tmp_path):
    with h5py.File(tmp_path / "a.h5ad", "w") as root:
        write(root)
    assert_is_right(km.read_bags(tmp_path / "a.h5ad", bag="donor"))
    if write is write_06:
        with pytest.raises(km.KmedistError, match="before 0.7"):
            km.read_bags(tmp_path / "a.h5ad", bag="donor", entry="X_pca")


@pytest.mark.filterwarnings("ignore::UserWarning:(anndata|zarr)", "ignore:Writing zarr")
@pytest.mark.parametrize("base", [".", "cells.zarr"])
def test_zipped_zarr(base, tmp_path):
    cells(sparse.csc_matrix).write_zarr(tmp_path / "cells.zarr")
    root = tmp_path / "cells.zarr" if base == "." else tmp_path
    (tmp_path / "out").mkdir()
    archive = shutil.make_archive(str(tmp_path / "out" / "cells.zarr"), "zip", root, base)
    assert_is_right(km.read_bags(archive, bag="donor"))


def test_a_part_of_a_csc_matrix_does_not_load_it_all(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PART_BYTES", 2**16)
    matrix = sparse.random(8000, 50, 0.7, "csc", np.float32, 0)
    anndata.AnnData(matrix).write_h5ad(tmp_path / "a.h5ad")
    [file], _ = list_files(tmp_path / "a.h5ad")
    part = open_file(file, FormatOptions())[0].parts[1]
    tracemalloc.start()
    values = part.read_matrix(range(3, 50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.data.nbytes / 2
    expected = matrix.toarray()[part.start : part.stop, 3:]
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_in_memory_the_samples_own_columns_become_meta(matrix):
    adata = cells(matrix)
    adata.obs = adata.obs.assign(age=30 + CODES, ill=CODES > 5, batch="01", depth=np.arange(24))
    adata.obs = adata.obs.assign(band=pd.cut(CODES, [-1, 5, 20]), genes=[[1], [2, 3]] * 12)
    adata.obsm["X_pca"] = -VALUES
    bags = km.read_bags(adata, bag="donor", label="ill")
    assert_is_right(bags)
    assert bags.meta.iloc[1].to_dict() == {"age": 31, "batch": "01", "band": "(-1, 5]"}
    assert bags.labels.dtype == bool
    assert km.read_bags(adata[2:], bag="donor", entry="X_pca")[0][0].tolist() == [-1, -1.5]


@pytest.fixture(params=["memory", "h5ad"])
def source(request, tmp_path):
    def source(adata):
        if request.param == "memory":
            return adata
        adata.write_h5ad(tmp_path / "a.h5ad")
        return tmp_path / "a.h5ad"

    return source


@pytest.mark.parametrize("entry", ["raw", "raw/X"])
def test_raw_is_read_with_its_own_genes(source, entry):
    adata = cells(sparse.csr_matrix)
    adata.raw = adata
    assert_is_right(km.read_bags(source(adata[:, 1:].copy()), bag="donor", entry=entry))


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_genes_are_named_as_anndata_names_them(source):
    values = np.random.default_rng(0).normal(size=(24, 4))
    genes = pd.DataFrame(index=pd.Index(["a", "a-1", "a", "a"], object))
    adata = anndata.AnnData(values, cells().obs, genes)
    bags = km.read_bags(source(adata), bag="donor")
    assert bags.columns == ("a", "a-1", "a-2", "a-3")
    np.testing.assert_array_equal(bags.samples, values)


@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_a_dask_array_is_read_block_by_block(matrix, monkeypatch):
    monkeypatch.setattr(limits, "PART_BYTES", 80)
    adata = cells(lambda values: da.from_array(values, chunks=(7, 1)).map_blocks(matrix))
    assert_is_right(km.read_bags(adata, bag="donor"))


def test_results_go_back_to_the_cells_in_memory():
    adata = cells()
    bags = km.read_bags(adata, bag="donor")
    explanation = km.SMMClassifier(C=1, calibrate=False).fit(bags, np.arange(12) % 2).explain(bags)
    backwards = adata[::-1].copy()
    km.to_anndata(explanation, backwards)
    scores = explanation.points.sort_values("row")["score"]
    np.testing.assert_array_equal(backwards.obs["kmedist_score"][::-1], scores)


def test_arrays_with_a_leading_axis_of_one_are_a_bag_each(tmp_path):
    for i in range(3):
        with h5py.File(tmp_path / f"slide{i}.h5", "w") as root:
            root["features"] = np.full((1, 5 + i, 8), i)
            root["coords"] = np.ones((1, 5 + i, 2))
    bags = km.read_bags(tmp_path, entry="features", keep="coords_*")
    assert (bags.ids[2], bags.sizes.tolist(), bags[2][0, 0]) == ("slide2", [5, 6, 7], 2)
    assert km.read_bags(tmp_path / "slide1.h5", like=bags).ids.tolist() == ["slide1"]
