"""`compare(within=)`: each column within each cell type."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import kmedist as km
from benchmarks import within as study
from kmedist.comparison import category_sums, cohort, layout
from kmedist.comparison.multiple_testing import evidence_of
from kmedist.errors import DataError, OptionError


def cells(seed=0, shift=1.5, n_donors=16, n_cells=60):
    """In the ill, `a` is higher in T cells and as much lower in B cells."""
    rng = np.random.default_rng(seed)
    donor = np.repeat(np.arange(n_donors), n_cells)
    frame = pd.DataFrame(rng.normal(size=(len(donor), 2)), columns=["a", "b"])
    frame["type"] = rng.choice(["B", "NK", "T"], len(donor))
    frame["donor"] = [f"d{seed}_{i}" for i in donor]
    frame["status"] = np.where(donor % 2, "ill", "healthy")
    frame["a"] += shift * (donor % 2) * frame["type"].map({"T": 1, "B": -1, "NK": 0})
    return frame


def read(frame, **options):
    return km.read_bags(frame, **{"bag": "donor", "label": "status", "keep": "type"} | options)


def compared(*data, **options):
    return km.compare(*data, within="type", n_permutations=99, **options)


def found(result):
    return set(map(tuple, result.changed_within[["category", "column", "direction"]].to_numpy()))


PLANTED = {("T", "a", "higher"), ("B", "a", "lower")}


def test_values_are_the_means_of_the_donors_means_in_the_files_units():
    frame = cells()
    frame[["a", "b"]] = 5 * np.sinh(frame[["a", "b"]])
    frame.loc[::7, "a"] = np.nan
    result = compared(read(frame, transform="arcsinh:5"))
    assert found(result) == PLANTED
    means = frame.groupby(["type", "status", "donor"]).mean().groupby(["type", "status"]).mean()
    for row in result.within.query("measure == 'mean' and column in ('a', 'b')").itertuples():
        expected = means.loc[row.category, row.column]
        assert (row.value, row.rest) == pytest.approx((expected["ill"], expected["healthy"]))
    assert "a in T" in repr(result)


def test_chunks_stores_and_a_column_of_text_give_the_same_table(small_chunks, tmp_path):
    frame = cells().sample(frac=1, random_state=0)
    read(frame).save(tmp_path / "cells")
    tables = [
        compared(bags).within.set_index(["category", "column"]).sort_index()
        for bags in (read(frame), km.load(tmp_path / "cells"), read(frame, keep=None))
    ]
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table[["value", "rest"]], tables[0][["value", "rest"]])


def test_weighted_evidence_is_weighted_least_squares():
    rng = np.random.default_rng(0)
    meta = pd.DataFrame({"age": rng.normal(size=14)})
    labels = np.arange(14) % 2
    bags = km.Bags.from_arrays(rng.normal(size=(14, 5, 1)), labels=labels, meta=meta)
    design = km.compare(bags, covariates="age", n_permutations=19).search.design
    values = rng.normal(size=14)
    precisions = np.r_[0, 0, rng.uniform(1, 9, 12)]
    roots = np.sqrt(precisions)[:, None]
    known = roots * np.c_[np.ones(14), design.levels[0].columns]
    both = roots * np.c_[labels, values]
    first, second = (both - known @ np.linalg.lstsq(known, both)[0]).T
    expected = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert evidence_of(design, values[:, None], precisions).correlations == pytest.approx(expected)


def test_the_planted_genes_of_a_sparse_matrix_are_found_as_pseudobulk_finds_them():
    frame = study.gene_cohort(0, n_genes=120, n_raised=10, n_cells=120)
    genes = frame.filter(regex=r"g\d")
    adata = anndata.AnnData(
        sparse.csr_matrix(genes.to_numpy()), obs=frame.drop(columns=genes.columns).rename(index=str)
    )
    adata.var_names = genes.columns
    planted = {("t0", f"g{i}") for i in range(10)}
    result = compared(study.read_genes(adata))
    ours = {(kind, gene) for kind, gene, way in found(result) if way == "higher"}
    assert ours == planted <= study.by_pseudobulk(frame)
    km.to_anndata(result, adata)
    assert len(adata.uns["kmedist_within"]) == len(result.within)


def test_pairs_are_compared_with_themselves():
    frames = [study.paired_cohort(seed, 0.8, n_markers=3, n_cells=200) for seed in range(4)]
    ours = [("t0", "m0") in study.by_kmedist(study.read_pairs(each), 0) for each in frames]
    theirs = [("t0", "m0") in study.by_paired_medians(each) for each in frames]
    assert sum(ours) >= max(sum(theirs), 3)
    unpaired = km.read_bags(frames[0], bag="sample", label="visit", group="none", keep="type")
    assert not found(compared(unpaired))


def test_a_type_that_only_shrinks_changes_no_column_within_it():
    pvalues = []
    for seed in range(12):
        frame = study.gene_cohort(seed, 1.0, 6, sides=(12, 5), n_cells=50, depletion=4.0)
        pvalues.append(compared(study.read_genes(frame)).within["pvalue"].min())
    assert stats.binomtest(sum(p <= 0.05 for p in pvalues), 12, 0.05, "greater").pvalue > 0.05


def test_a_covariate_that_explains_the_change_removes_it():
    frame = cells(shift=0, n_donors=40, n_cells=30)
    rng = np.random.default_rng(0)
    age = np.repeat(np.arange(40) % 2 + rng.normal(0, 0.5, 40), 30)
    frame["a"] += 2 * age * (frame["type"] == "T")
    bags = read(frame.assign(age=age), keep=["type", "age"])
    assert found(compared(bags)) == {("T", "a", "higher")}
    assert not found(compared(bags, covariates="age"))


def test_samples_of_one_person_count_once():
    frame = cells(n_donors=6)
    frame["sample"] = frame["donor"] + np.resize(list("wxyz"), len(frame))
    with pytest.warns(km.KmedistWarning, match="too few"):
        result = compared(read(frame, bag="sample", group="donor"))
    assert result.within.empty
    assert "Too few bags on some side have 'B', 'NK', 'T'" in repr(result)


def test_a_type_of_one_side_is_named_and_not_tested():
    frame = cells()
    frame.loc[(frame["status"] == "ill") & (frame["type"] == "NK"), "type"] = "blast"
    frame.loc[::9, "type"] = None
    result = compared(read(frame))
    assert found(result) == PLANTED
    assert set(result.within["category"]) == {"B", "T"}
    assert "'NK', 'blast'" in repr(result)


@pytest.mark.parametrize("form", ["rows", "batches", "pooled bags"])
def test_two_samples(form, monkeypatch):
    sides = [rows for _, rows in cells(n_donors=80, n_cells=8).groupby("status")]
    if form == "pooled bags":
        monkeypatch.setattr(layout, "MAX_UNITS", 40)
        sides = [read(rows, label=None) for rows in sides]
    else:
        monkeypatch.setattr(cohort, "_MAX_LISTED_ROWS", 100 if form == "batches" else 10_000)
        sides = [rows[["a", "b", "type"]] for rows in sides]
    assert found(compared(*sides)) == PLANTED


def test_the_command_keeps_the_column(cli):
    frame = cells()
    frame.assign(type=frame["type"].map({"B": 1, "NK": 2, "T": 3})).to_csv("c.csv", index=False)
    command = "compare c.csv --bag donor --label status --within type --n-permutations 99"
    rows = cli(f"{command} --json").json["within"]
    assert {(row["category"], row["column"]) for row in rows} == {("1", "a"), ("3", "a")}
    assert "a in type 3" in cli(command).out


def test_refusals(monkeypatch):
    frame = cells()
    with pytest.raises(OptionError, match=r"only 'type'.*keep='kind'"):
        km.compare(read(frame), within="kind")
    with pytest.raises(OptionError, match="one column"):
        km.compare(read(frame), within=["type"])
    with pytest.raises(DataError, match="fractions"):
        km.compare(read(frame, keep="b"), within="b")
    monkeypatch.setattr(category_sums, "_MAX_SUMS", 100)
    with pytest.raises(DataError, match="fewer columns"):
        compared(read(frame))
