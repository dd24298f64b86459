from functools import cache

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import kmedist as km
from kmedist.squashing import (
    fidelity,
    held_out_scores,
    regions,
    selection,
    source_table,
    squash_bags,
    squash_supervised,
)
from kmedist.store.writer import StoreWriter

KERNEL = km.RBF.from_gamma(0.3)
X = np.random.default_rng(0).gamma(2, size=(3000, 3))


def mmd(x, weights, z, others):
    signed = np.r_[weights / np.sum(weights), -others / np.sum(others)]
    both = np.r_[x, z]
    return np.sqrt(signed @ rbf_kernel(both, gamma=0.3) @ signed)


@pytest.fixture(autouse=True)
def tune_on_few_rows(monkeypatch):
    monkeypatch.setattr(squash_supervised, "_LENGTHSCALE_ROWS", 200)
    monkeypatch.setattr(squash_supervised, "_SEARCH_ROWS", 500)
    monkeypatch.setattr(squash_supervised, "_PILOT_ROWS", 400)
    monkeypatch.setattr(squash_supervised, "_MIN_PILOT_FEATURES", 32)
    monkeypatch.setattr(held_out_scores, "_C_MULTIPLES", held_out_scores._C_MULTIPLES[::3])


@pytest.fixture(params=["whole", "sampled"])
def route(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(source_table, "_SAMPLE_ROWS", 1000)
        monkeypatch.setattr(source_table, "_MIN_STRATUM_ROWS", 100)
    return request.param


@pytest.mark.parametrize("equal", [False, True])
def test_a_coreset_is_real_rows_and_its_report_is_true(route, equal):
    weights = np.arange(3000) % 4
    coreset = km.squash_rows(X, 64, weights=weights, kernel=KERNEL, equal_weights=equal)
    np.testing.assert_array_equal(coreset.points, X[coreset.indices])
    assert len(set(coreset.indices)) == 64
    assert coreset.weights.min() > 0
    assert weights[coreset.indices].all()
    assert coreset.weights.sum() == pytest.approx(weights.sum())
    assert (np.ptp(coreset.weights) == 0) == equal
    report = coreset.fidelity
    true = mmd(X, weights, coreset.points, coreset.weights)
    assert report["mmd_kind"] == {"whole": "exact", "sampled": "estimated"}[route]
    assert report["mmd"] == pytest.approx(true, rel=1e-4 if route == "whole" else 0.15)
    assert true < report["random_sample"]["mmd"] / 3
    covariance = np.cov(X.T, aweights=weights, bias=True)
    shift = np.average(coreset.points, 0, coreset.weights) - np.average(X, 0, weights)
    assert report["mean_error"] == pytest.approx(np.abs(shift / np.sqrt(np.diag(covariance))).max())
    chunked = km.squash_rows(
        da.from_array(X, (333, 2)),
        64,
        weights=da.from_array(weights, 700),
        kernel=KERNEL,
        equal_weights=equal,
    )
    assert (
        mmd(chunked.points, chunked.weights, coreset.points, coreset.weights + 1e-9) < 0.3 * true
        or (chunked.indices == coreset.indices).all()
    )


def test_many_points_are_chosen_region_by_region(route, monkeypatch):
    monkeypatch.setattr(regions, "MAX_REGION_POINTS", 30)
    coreset = km.squash_rows(X, 100, kernel=KERNEL)
    assert len(coreset) == 100
    assert coreset.weights.sum() == pytest.approx(3000)
    assert (
        mmd(X, np.ones(3000), coreset.points, coreset.weights)
        < coreset.fidelity["random_sample"]["mmd"] / 3
    )


def test_strata_keep_their_weight_and_a_far_cluster_its_own(route):
    strata = np.r_[np.tile(["a", "b", "b"], 999), ["rare"] * 3]
    x = X + 50 * (np.arange(3000) >= 2970)[:, None]
    coreset = km.squash_rows(x, 50, strata=strata)
    assert pd.Series(coreset.weights).groupby(coreset.strata).sum().round(6).to_dict() == {
        "a": 999,
        "b": 1998,
        "rare": 3,
    }
    coreset = km.squash_rows(x, 50)
    assert coreset.weights[coreset.indices >= 2970].sum() == pytest.approx(30, rel=0.1)


def test_duplicates_constant_columns_and_small_tables(route):
    x = np.c_[np.repeat([0.0, 1, 5], [2000, 900, 100]), np.ones(3000)]
    coreset = km.squash_rows(x, 10)
    np.testing.assert_allclose(coreset.weights, [2000, 900, 100], rtol=1e-3)
    with pytest.warns(km.KmedistWarning, match="kept as they are"):
        whole = km.squash_rows(X[:20], 20)
    assert whole.indices.tolist() == list(range(20))
    assert whole.weights.tolist() == [1] * 20


def test_a_target_error_is_met_with_few_rows():
    coreset = km.squash_rows(X, max_mmd=0.01, kernel=KERNEL)
    assert (
        mmd(X, np.ones(3000), coreset.points, coreset.weights)
        <= 0.01
        < km.squash_rows(X, len(coreset) * 2 // 3, kernel=KERNEL).fidelity["mmd"]
    )


def test_merged_coresets_stay_within_their_bound(tmp_path):
    first = km.squash_rows(X[:1000], 60, kernel=KERNEL, store=tmp_path / "first")
    merged = km.merge_coresets(
        [km.load(tmp_path / "first"), km.squash_rows(X[1000:], 60, like=first)], 60
    )
    np.testing.assert_array_equal(merged.points, X[merged.indices])
    assert mmd(X, np.ones(3000), merged.points, merged.weights) <= merged.fidelity["mmd"] < 0.05
    with pytest.raises(km.KmedistError, match="like="):
        km.merge_coresets([first, km.squash_rows(X[1000:], 60)], 60)


@pytest.mark.parametrize("job", ["rows", "supervised"])
def test_an_interrupted_job_resumes(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(source_table, "_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(source_table, "_MIN_STRATUM_ROWS", 100)

    def run(**options):
        options |= {"kernel": KERNEL, "fidelity": False}
        if job == "rows":
            return km.squash_rows(X, 30, **options).weights
        return km.squash_supervised(X, X[:, 0] > 2, 30, **options).bag_weights

    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "write_header", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(store=tmp_path / "out")
    with caplog.at_level("INFO", "kmedist"):
        np.testing.assert_allclose(run(store=tmp_path / "out"), run())
    assert "Resumed a sum" in caplog.text
    assert len(km.load(tmp_path / "out")) == 30


@pytest.mark.parametrize("giants", [False, True])
def test_squashed_bags_keep_their_embeddings(giants, monkeypatch, tmp_path):
    if giants:
        monkeypatch.setattr(squash_bags, "_SEGMENT_ROWS", 300)
    x = np.r_[X, np.ones((100, 3))]
    weights = np.arange(3100) % 3 + 1.0
    offsets = [0, 5, 1500, 1520, 3000, 3100]
    bags = km.Bags(da.from_array(x, (777, 3)), offsets, weights=weights, labels=list("abcde"))[
        [3, 0, 1, 2, 4]
    ]
    small = km.squash_bags(bags, 40, kernel=KERNEL, store=tmp_path / "out" if giants else None)
    assert small.sizes.tolist() == [40, 5, 40, 20, 40]
    assert small.labels.tolist() == list("dabce")
    np.testing.assert_allclose(small.weight_totals, bags.weight_totals)
    np.testing.assert_array_equal(small.samples, x[np.asarray(small.gather("source_rows"))])
    np.testing.assert_allclose(
        km.gram(small, kernel=KERNEL).values, km.gram(bags, kernel=KERNEL).values, atol=0.015
    )
    assert small.fidelity["mmd"] < small.fidelity["random_sample"]["mmd"] / 3


def test_labelled_rows_become_counted_gaussians(route, tmp_path):
    y = np.where(np.sin(X[:, 0]) + 0.3 * X[:, 1] > 1, "high", "low").astype(object)
    y[:3] = "rare"
    squashed = km.squash_supervised(X, y, 60, kernel=KERNEL, store=tmp_path / "out")
    assert (
        pd.Series(squashed.bag_weights).groupby(squashed.labels).sum().to_dict()
        == pd.Series(y).value_counts().to_dict()
    )
    second = np.average(squashed.means**2 + squashed.covariances, 0, squashed.bag_weights)
    np.testing.assert_allclose(second, (X**2).mean(axis=0))
    loaded = km.load(tmp_path / "out")
    assert km.SMMClassifier(**loaded.model_params).fit(loaded, loaded.labels).score(X, y) > 0.9
    assert loaded.fidelity["accuracy"] > loaded.fidelity["random_sample"]["accuracy"]


def test_real_responses():
    y = np.sin(X[:, 0]) + np.random.default_rng(1).normal(size=3000)
    squashed = km.squash_supervised(X, y, 60)
    assert km.SMMRegressor(**squashed.model_params).fit(squashed).score(X, np.sin(X[:, 0])) > 0.85


def test_the_command(cli, tmp_path):
    frame = pd.DataFrame(X[:, :2], columns=["x", "weight"]).assign(
        name=[f"=n{i}" for i in range(3000)], kind=np.where(X[:, 0] > 2, "p", "q")
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert "random sample" in cli("squash t.csv --size 30 --transform x=log1p -o rows.csv").out
    rows = pd.read_csv(tmp_path / "rows.csv")
    np.testing.assert_allclose(rows[["x", "weight"]], X[rows.row - 1, :2], rtol=1e-6)
    assert rows.name.tolist() == [f"'=n{i}" for i in rows["index"]]
    assert rows._weight.sum() == pytest.approx(3000)
    for name, flags in {"a": "", "b": "--like a"}.items():
        cli(f"squash t.csv --size 30 --strata kind -o {name} {flags}")
    assert cli("squash a --merge b --size 30 -o both --json").json["total_weight"] == pytest.approx(
        6000
    )
    params = cli("squash t.csv --label kind --size 30 --lengthscale 2 -o gaussians --json").json[
        "model_params"
    ]
    assert cli("fit gaussians -o model --json").json["C"] == params["C"]
    cli("predict model t.csv -o out.csv")
    assert (pd.read_csv(tmp_path / "out.csv").prediction == frame.kind).mean() > 0.95
    assert cli("squash t.csv --bag kind --size 10 -o bags --json").json["n_samples"] == 20
    assert (
        "does not apply"
        in cli("squash t.csv --bag kind --size 10 --equal-weights -o other", status=2).err
    )


def test_equal_weights_repeat_a_common_row(route):
    coreset = km.squash_rows(
        np.repeat([[0.0], [1], [2]], [2880, 90, 30], axis=0), 100, equal_weights=True
    )
    assert np.unique(coreset.points, return_counts=True)[1].tolist() == [96, 3, 1]


def test_columns_that_do_not_matter_get_no_groups():
    x = np.random.default_rng(0).normal(size=(2000, 10))
    assert km.squash_supervised(x, np.sin(2 * x[:, 0]), 100).fidelity["r2"] > 0.9


@cache
def equally_weighted_halves(seed):
    """The same on both routes, since a half is too small to be sampled."""
    options = {"kernel": km.RBF(5.0), "equal_weights": True, "fidelity": False}
    return [km.squash_rows(half, 200, random_state=seed, **options) for half in np.split(X, 2)]


@pytest.mark.parametrize("case", ["weights", "strata", "merged"])
def test_equal_weights_estimate_shares_without_bias(route, case, monkeypatch):
    """Of the rows at the edge of the data, which a greedy choice favours."""
    monkeypatch.setattr(selection, "_MAX_POOL", 800)
    weights = np.arange(3000) % 5 + 1.0 if case == "weights" else np.ones(3000)
    distances = np.linalg.norm(X - X.mean(axis=0), axis=1)
    is_outer = distances > np.median(distances)
    errors = []
    for seed in range(12):
        options = {"equal_weights": True, "random_state": seed}
        if case == "merged":
            coreset = km.merge_coresets(equally_weighted_halves(seed), 200, **options)
        else:
            strata = np.arange(3000) % 2 if case == "strata" else None
            coreset = km.squash_rows(
                X,
                200,
                weights=weights,
                strata=strata,
                kernel=km.RBF(5.0),
                fidelity=False,
                **options,
            )
        errors.append(is_outer[coreset.indices].mean() - np.average(is_outer, weights=weights))
    standard_error = 0.5 / 200**0.5
    assert abs(np.mean(errors)) < 0.4 * standard_error
    assert np.std(errors) < standard_error


def test_equal_weights_serve_a_region_of_few_distinct_rows(route, monkeypatch):
    monkeypatch.setattr(regions, "MAX_REGION_POINTS", 30)
    x = np.r_[np.zeros((1800, 1)), X[:1200, :1] + 1]
    coreset = km.squash_rows(x, 100, equal_weights=True)
    assert (coreset.points == 0).mean() == pytest.approx(0.6, abs=0.05)
    assert len(set(coreset.indices)) == 100


def test_equal_weights_hold_when_there_is_room_for_every_row():
    coreset = km.squash_rows(X[:4], 10, weights=[1, 2, 3, 4], equal_weights=True)
    assert np.bincount(coreset.indices).tolist() == [1, 2, 3, 4]
    assert coreset.weights.tolist() == [1] * 10


def test_dropped_rows_are_not_counted_but_keep_their_places(tmp_path):
    frame = pd.DataFrame(X[:600], columns=list("abc"))
    frame.loc[200:399, "a"] = np.nan
    first = km.squash_rows(km.read_table(frame[:300], missing="drop"), 20, store=tmp_path / "first")
    second = km.squash_rows(km.read_table(frame[300:], missing="drop"), 20, like=first)
    km.merge_coresets([km.load(tmp_path / "first"), second], 30, store=tmp_path / "both")
    both = km.load(tmp_path / "both")
    assert [first.n_rows, second.n_rows, both.n_rows, both.fidelity["n_rows"]] == [
        200,
        200,
        400,
        400,
    ]
    again = km.merge_coresets([both, first], 40)
    assert again.n_rows == 600
    np.testing.assert_allclose(again.points, np.r_[X[:600], X[:300]][again.indices], rtol=1e-6)


def test_a_wide_report_compares_every_variance_and_some_covariances(monkeypatch):
    x = np.random.default_rng(0).normal(size=(300, 40))
    for most in (40, 5):
        monkeypatch.setattr(fidelity, "_MAX_PAIRED_COLUMNS", most)
        coreset = km.squash_rows(x, 20)
        difference = np.cov(coreset.points.T, aweights=coreset.weights, bias=True) - np.cov(
            x.T, bias=True
        )
        errors = np.abs(difference) / np.outer(x.std(axis=0), x.std(axis=0))
        paired = fidelity._paired_columns(x, 0)
        assert len(paired) == most
        expected = max(np.diag(errors).max(), errors[np.ix_(paired, paired)].max())
        assert coreset.fidelity["covariance_error"] == pytest.approx(expected)


def awkward_rows():
    """Numbers that nine digits, or a float, cannot hold."""
    rng = np.random.default_rng(0)
    large = rng.integers(2**60, 2**62, (3, 60))
    has_gap = rng.random(60) < 0.5
    return pd.DataFrame(
        {
            "amount": rng.uniform(1e7, 1e8, 60).round(2),
            "large": large[0],
            "gappy": np.where(has_gap, np.nan, rng.normal(size=60)),
            "stamp": (1.7e9 + rng.uniform(0, 1e4, 60)).round(3),
            "account": large[1],
            "flag": has_gap,
            "zip": [f"{code:05}" for code in rng.integers(0, 999, 60)],
            "optional": pd.Series(large[2], dtype="Int64").mask(has_gap),
        }
    )


def assert_real_rows(found, source):
    expected = source.iloc[found["index"].astype(int)]
    for name in source:
        assert found[name].dropna().tolist() == expected[name].dropna().tolist(), name
        assert found[name].isna().tolist() == expected[name].isna().tolist(), name


@pytest.mark.parametrize(
    ("source", "output"), [("a.csv", "b.csv"), ("a.parquet", "b.parquet"), ("a.parquet", "b.zarr")]
)
def test_a_coreset_s_rows_are_exactly_the_source_s(cli, source, output):
    rows = awkward_rows()
    rows.to_csv("a.csv", index=False)
    rows.to_parquet("a.parquet")
    columns = "amount,large,gappy,flag,zip"
    cli(f"squash {source} --columns {columns} --missing impute --size 9 -o {output}")
    if output.endswith(".csv"):
        assert_real_rows(pd.read_csv(output, dtype=str), pd.read_csv(source, dtype=str))
    elif output.endswith(".parquet"):
        assert_real_rows(pd.read_parquet(output), rows)
    else:
        assert_real_rows(km.load(output).to_frame(), rows)


def test_frames_arrays_and_merges_keep_large_integers():
    rows = awkward_rows()[["amount", "large"]]
    rows.loc[30:, "large"] //= 2**20
    first = km.squash_rows(rows[:30], 9, fidelity=False)
    second = km.squash_rows(rows[30:], 9, like=first, fidelity=False)
    assert_real_rows(km.merge_coresets([first, second], 9).to_frame(), rows)
    of_array = km.squash_rows(rows[["large"]].to_numpy(), 5, fidelity=False)
    assert_real_rows(of_array.to_frame().rename(columns={"x0": "large"}), rows[["large"]])
