import pickle
import sys
import zipfile
from pathlib import Path

import anndata
import dask.dataframe as dd
import flowio
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse
from xopen import xopen

import kmedist as km

ARRAYS = {
    f"s{i}": np.random.default_rng(i).normal(size=(size, 2)).round(3)
    for i, size in enumerate((150, 4, 90))
}
X = np.concatenate(list(ARRAYS.values()))
IDS = np.repeat(list(ARRAYS), [150, 4, 90])
FRAME = pd.DataFrame({"id": IDS, "u": X[:, 0], "v": X[:, 1]})

pytestmark = pytest.mark.usefixtures("small_parts")


def assert_is_the_data(bags):
    assert (bags.ids.tolist(), bags.sizes.tolist()) == (list(ARRAYS), [150, 4, 90])
    np.testing.assert_allclose(bags.samples, X, rtol=1e-6)


def write_workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"about": ["a note"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Cells", startrow=2)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values.astype("S") if values.dtype.kind == "U" else values


def write_zarr(path):
    group = zarr.open_group(path)
    group["X"] = X
    group.create_array("id", shape=len(X), dtype=str)[:] = IDS


TABLES = {
    "t.xlsx": write_workbook,
    "t.csv.zip": lambda path: FRAME.to_csv(path),
    "t.parquet": lambda path: FRAME.set_index("id").to_parquet(path, row_group_size=40),
    "parts": lambda path: FRAME.to_parquet(path, partition_cols=["id"]),
    "t.npy": lambda path: np.save(path, FRAME.to_records(index=False, column_dtypes={"id": "U2"})),
    "t.npz": lambda path: np.savez_compressed(path, X=np.asfortranarray(X), id=IDS),
    "t.h5": lambda path: write_hdf5(path, {"X": X.astype(">f8"), "id": IDS}),
    "t.zarr": write_zarr,
}


@pytest.mark.parametrize("name", TABLES)
def test_a_long_table(tmp_path, name):
    TABLES[name](tmp_path / name)
    assert_is_the_data(km.read_bags(tmp_path / name, bag="id"))


def test_frames_and_urls():
    with fsspec.open("memory://formats/t.tsv.gz", "wt", compression="gzip") as file:
        FRAME.to_csv(file, sep="\t", index=False)
    indexed = FRAME.rename_axis("row")
    for source in (
        indexed,
        dd.from_pandas(indexed, 5),
        "memory://formats/t.tsv.gz",
        "memory://formats/*.gz",
    ):
        assert_is_the_data(km.read_bags(source, bag="id"))


def write_fcs(path, values):
    with open(path, "wb") as file:
        events = np.c_[values, np.arange(len(values))]
        flowio.create_fcs(file, events.ravel(), ["FL1", "v", "Time"], ["u", "", ""])


@pytest.mark.parametrize("suffix", ["csv", "CSV.GZ", "npy", "fcs"])
def test_a_file_for_each_bag(tmp_path, suffix):
    for i, (name, values) in enumerate(ARRAYS.items()):
        path = tmp_path / f"{name}.{suffix}"
        frame = pd.DataFrame(values, columns=["u", "v"])
        frame = frame[["v", "u"]].rename(columns=str.upper) if i else frame
        {"npy": np.save, "fcs": write_fcs}.get(
            suffix, lambda path, _, frame=frame: frame.to_csv(path)
        )(path, values)
    (tmp_path / "README.txt").write_text("About")
    (tmp_path / "labels.csv").write_text(f"file,y,site\ns2,1,a\ns0.{suffix},0,b\nraw/s1.fcs,1,c\n")
    for source in (tmp_path, tmp_path / "s*", sorted(tmp_path.glob("s*"))):
        bags = km.read_bags(source, label="y", label_table=tmp_path / "labels.csv")
        assert_is_the_data(bags)
        assert (bags.labels.tolist(), bags.meta.to_dict("list")) == (
            [0, 1, 1],
            {"site": ["b", "c", "a"]},
        )


def test_an_array_or_a_member_for_each_bag(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    write_hdf5(tmp_path / "a.h5", ARRAYS)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, values in ARRAYS.items():
            archive.writestr(f"all/{name}.csv", pd.DataFrame(values).to_csv(index=False))
    for name in ("a.npz", "a.h5", "a.zip"):
        assert_is_the_data(km.read_bags(tmp_path / name))


def test_three_dimensions_are_bags(tmp_path):
    cube = np.random.default_rng(0).normal(size=(50, 9, 2))
    np.savez(tmp_path / "a.npz", X=cube, y=np.arange(50) % 2)
    bags = km.read_bags(tmp_path / "a.npz", label="y")
    assert (bags[7].tolist(), bags.labels.tolist()) == (cube[7].tolist(), [0, 1] * 25)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.filterwarnings("ignore:::anndata")
def test_anndata(tmp_path, form):
    obs = pd.DataFrame(
        {"donor": pd.Categorical(IDS), "depth": 1.0}, index=[f"c{i}" for i in range(len(X))]
    )
    obs.index = obs.index.astype(object)
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(form(X), obs, obsm={"X_pca": -X}).write_h5ad(tmp_path / "a.h5ad")
    bags = km.read_bags(tmp_path / "a.h5ad", bag="donor", keep="obs_names")
    assert_is_the_data(bags)
    assert bags.kept["obs_names"][200] == "c200"
    np.testing.assert_array_equal(
        km.read_bags(tmp_path / "a.h5ad", bag="donor", entry="X_pca").samples, -X
    )
    with pytest.raises(km.KmedistError, match="obsm/X_pca"):
        km.read_bags(tmp_path / "a.h5ad", bag="donor", entry="X_umap")


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_the_fields_of_a_record_array_keep_their_names(tmp_path, name):
    fields = ["IFNγ", "µm", *(f"marker number {j}" for j in range(900))]
    values = np.random.default_rng(0).normal(size=(3, len(fields) + 2))
    records = values.view([*((field, "f8") for field in fields), ("at", "f8", 2)])[:, 0]
    (np.save if name == "a.npy" else np.savez)(tmp_path / name, records)
    table = km.read_table(tmp_path / name)
    assert table.columns == (*fields, "at_1", "at_2")
    np.testing.assert_array_equal(table.values, values)


def test_an_old_excel_file():
    """It was written by xlwt, with each id in one merged range."""
    bags = km.read_bags(Path(__file__).with_name("merged.xls"), bag="id")
    assert (bags.ids.tolist(), bags.sizes.tolist()) == (["a", "b"], [2, 2])
    assert bags.samples.tolist() == [[1.5, -2], [0.25, 7], [3, 0.5], [-1, 4]]


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}]))
    (tmp_path / "b.csv").write_bytes(pickle.dumps(FRAME))
    for name in ("a.npy", "b.csv"):
        with pytest.raises(km.KmedistError, match="can run code"):
            km.read_bags(tmp_path / name)


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "a.h5", ARRAYS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(km.KmedistError, match="pip install h5py"):
        km.read_bags(tmp_path / "a.h5")


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
def test_compression_is_told_from_the_content(compression, tmp_path):
    with xopen(tmp_path / "data", "w", format=compression, threads=0) as file:
        file.write("u,v\n0.5,3\n2,1.5\n")
    assert km.read_table(tmp_path / "data").values.tolist() == [[0.5, 3], [2, 1.5]]
