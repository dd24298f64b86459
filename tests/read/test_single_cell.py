"""Counts as they come: lognorm, sparse matrices, and cohorts whose genes differ."""

import pickle

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import kmedist as km
from kmedist.data import sparse_rows
from kmedist.data.space import conform
from kmedist.errors import DataError, OptionError
from kmedist.read import limits, scan, source

GENES = [f"G{i}" for i in range(120)]
COUNTS = np.random.default_rng(0).poisson(0.7, (60, 120)).astype(float)
DONORS = np.repeat(list("abcdef"), 10)


def lognorm(counts, total=1e4):
    return np.log1p(total * counts / np.nansum(counts, axis=1, keepdims=True).clip(1e-9))


def frame(counts=COUNTS):
    return pd.DataFrame(counts, columns=GENES).assign(donor=DONORS)


def as_anndata(table):
    genes = table.drop(columns="donor")
    obs = pd.DataFrame({"donor": table["donor"].to_numpy(object)}, dtype=object)
    obs.index = pd.Index([f"c{i}" for i in range(len(table))], dtype=object)
    var = pd.DataFrame(index=pd.Index(genes.columns, dtype=object))
    return anndata.AnnData(sparse.csr_matrix(genes.to_numpy("f4")), obs, var)


def read(table, **options):
    return km.read_bags(table, **{"bag": "donor", "transform": "lognorm", **options})


@pytest.fixture(scope="module")
def earlier():
    return read(frame())


def test_lognorm_scales_each_cell_but_for_gaps_and_empty_cells():
    counts = COUNTS.copy()
    counts[3] = 0
    counts[5, 7] = np.nan
    expected = lognorm(counts, 100)
    expected[5, 7] = np.nanmean(expected[:, 7])
    bags = read(frame(counts), transform="lognorm:1e2", missing="impute")
    np.testing.assert_allclose(bags.samples, expected)
    assert bags.recipe["transform"]["G0"] == "lognorm:100"


def test_totals_leave_out_what_is_no_gene():
    table = frame().assign(age=np.repeat([31.0, 58, 44, 27, 66, 50], 10))
    np.testing.assert_allclose(read(table).samples, lognorm(COUNTS))
    table = frame().assign(depth=COUNTS[:, 0] + 500)
    np.testing.assert_allclose(read(table, transform="G*=lognorm").samples[:, :-1], lognorm(COUNTS))


def test_what_is_no_counts_is_refused():
    counts = COUNTS.copy()
    counts[4, 2] = -0.5
    with pytest.raises(DataError, match="row 5: column 'G2' has a negative value"):
        read(frame(counts))
    with pytest.raises(DataError, match="normalised counts already"):
        read(frame(lognorm(COUNTS)))
    with pytest.raises(OptionError, match="lognorm"):
        read(frame(), transform="cpm")


def other_cohort():
    """Make a table that lacks three genes, has a further one, and is in reverse order."""
    table = frame(COUNTS[::-1]).drop(columns=GENES[:3]).assign(NEW=COUNTS[:, 0] * 40)
    return table[table.columns[::-1]]


def from_file(table, earlier, folder):
    table.to_csv(folder / "new.csv", index=False)
    return km.read_bags(folder / "new.csv", like=earlier, missing="refuse")


WAYS = {
    "frame": lambda table, earlier, _: km.read_bags(table, like=earlier),
    "file": from_file,
    "AnnData": lambda table, earlier, _: km.read_bags(as_anndata(table), like=earlier),
    "read raw": lambda table, earlier, _: conform(km.read_bags(table, bag="donor"), earlier),
    "read with its own totals": lambda table, earlier, _: conform(read(table), earlier),
    "named arrays": lambda table, earlier, _: conform(
        km.Bags(table.drop(columns="donor"), np.arange(0, 61, 10)), earlier
    ),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_few_lacking_genes_get_their_training_means(way, earlier, tmp_path):
    with pytest.warns(km.KmedistWarning, match="3 of .* lacking .*'G0', 'G1', 'G2'"):
        bags = way(other_cohort(), earlier, tmp_path)
    expected = np.c_[
        np.tile(earlier.samples[:, :3].mean(axis=0), (60, 1)), lognorm(COUNTS[::-1, 3:])
    ]
    assert bags.columns == earlier.columns
    assert bags.recipe["lacking"] == GENES[:3]
    np.testing.assert_allclose(bags.samples, expected, rtol=1e-5)
    with pytest.raises(DataError, match="lacks 13 of the 120 columns"):
        way(frame().drop(columns=GENES[:13]), earlier, tmp_path)


def test_each_file_may_lack_other_genes(tmp_path):
    for i, name in enumerate("ab"):
        frame().drop(columns=["donor", GENES[i]]).to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "old").mkdir()
    frame().drop(columns="donor").to_csv(tmp_path / "old" / "c.csv", index=False)
    earlier = km.read_bags(tmp_path / "old")
    with pytest.warns(km.KmedistWarning, match="'G0', 'G1'"):
        bags = km.read_bags(str(tmp_path / "*.csv"), like=earlier)
    np.testing.assert_allclose(bags[0][:, 0], COUNTS[:, 0].mean())
    np.testing.assert_allclose(bags[1][:, 0], COUNTS[:, 0])


def test_narrow_tables_and_shorter_vectors_are_refused():
    narrow = frame().drop(columns=GENES[40:])
    with pytest.raises(DataError, match="no column 'G0'"):
        km.read_bags(narrow.drop(columns="G0"), like=read(narrow))
    vectors = pd.DataFrame({"donor": DONORS, "embedding": list(COUNTS)})
    with pytest.raises(DataError, match="no column 'embedding_120'"):
        km.read_bags(vectors.assign(embedding=list(COUNTS[:, 1:])), like=read(vectors))


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(limits, "PART_BYTES", 2**16)
    monkeypatch.setattr(source, "MAX_DENSE_BYTES", 0)
    monkeypatch.setattr(sparse_rows, "MAX_DENSE_BYTES", 0)


@pytest.mark.parametrize("is_file", [False, True])
def test_sparse_cells_in_any_order_stay_sparse(all_are_large, is_file, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    counts = (rng.random((1000, 100)) < 0.03).astype("f4")
    donors = rng.choice(list("abc"), len(counts))
    cells = as_anndata(pd.DataFrame(counts).add_prefix("G").assign(donor=donors))
    if is_file:
        cells.write_h5ad(tmp_path / "cells.h5ad")
        cells = tmp_path / "cells.h5ad"
    monkeypatch.setattr(scan, "persist_keys", lambda *_: pytest.fail("Dense batches were held."))
    bags = read(cells)
    assert len(pickle.dumps(bags.samples)) < counts.nbytes / 4
    np.testing.assert_allclose(bags[1], lognorm(counts[donors == bags.ids[1]]), rtol=1e-5)


def test_scipy_arrays_are_bags(all_are_large):
    whole = km.Bags(sparse.csc_array(COUNTS.astype(int)), [0, 25, 60])
    listed = km.Bags.from_arrays([sparse.csr_matrix(COUNTS[:25]), sparse.coo_array(COUNTS[25:])])
    for bags in (whole, listed):
        assert isinstance(bags.samples, da.Array)
        np.testing.assert_array_equal(bags[1], COUNTS[25:])


def test_lacking_genes_are_no_shift_to_a_model():
    rng = np.random.default_rng(0)
    donors = np.repeat(np.arange(24), 30)
    rates = np.where((donors[:, None] % 2 == 1) & (np.arange(120) >= 100), 4, 2)
    table = pd.DataFrame(rng.poisson(rates), columns=GENES).assign(donor=donors)
    model = km.AutoSMMClassifier().fit(read(table[:600]), np.arange(20) % 2)
    whole = model.predict_proba(table[600:])
    with pytest.warns(km.KmedistWarning, match="lacking"):
        partial = model.predict_proba(as_anndata(table[600:].drop(columns=GENES[:2])))
    assert (whole[:, 1].round() == [0, 1, 0, 1]).all()
    np.testing.assert_allclose(partial, whole, atol=0.05)
