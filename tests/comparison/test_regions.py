"""Regions in labelled bags: what is found, how it is described, and where each point goes."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kmedist as km
from benchmarks.regions import planted_points
from tests.reference import long_table, real_data

N_PLANTED = 6
COLUMNS = ["CD34", "CD45", "CD19"]


def planted_cells(labels, seed=0):
    cells = np.random.default_rng(seed).normal(size=(len(labels), 150, 3))
    cells[labels == "ill", :N_PLANTED] += [5, -5, 0]
    return cells


@pytest.fixture(scope="module")
def bags():
    labels = np.array(["healthy", "ill"] * 10)
    return km.Bags.from_arrays(planted_cells(labels), labels=labels, columns=COLUMNS)


@pytest.fixture(scope="module")
def result(bags):
    return km.compare(bags)


def test_the_first_region_is_the_planted_population(bags, result):
    points = result.assign(bags)
    is_planted = (points["point"] < N_PLANTED) & np.repeat(bags.labels == "ill", bags.sizes)
    is_inside = points["region"] == 1
    assert min(is_inside[is_planted].mean(), is_planted[is_inside].mean()) > 0.9
    assert result.regions[["side", "direction", "pvalue"]].values.tolist() == [
        ["ill", "more", 0.001]
    ]
    assert set(result.columns.query("pvalue <= 0.05")["column"]) == {"CD34", "CD45"}


def test_shares_and_faithfulness_can_be_recounted(bags, result):
    region = result.regions.iloc[0]
    is_inside = result.assign(bags)["region"].to_numpy() == 1
    meets = pd.DataFrame(bags.samples, columns=COLUMNS).eval(region["rule"]).to_numpy()
    assert region["rule_precision"] == pytest.approx(is_inside[meets].mean())
    assert region["rule_recall"] == pytest.approx(meets[is_inside].mean())
    for side in ("healthy", "ill"):
        share = is_inside.reshape(20, -1)[bags.labels == side].mean()
        assert region[f"share_{side}"] == pytest.approx(share)
        assert region[f"ci_low_{side}"] <= share < region[f"ci_high_{side}"]


def test_intervals_are_as_wide_as_the_bags_vary():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    shares = rng.uniform(0.1, 0.3, 40) + 0.2 * labels
    cells = (rng.random((40, 300, 1)) < shares[:, None, None]).astype(float)
    region = km.compare(km.Bags.from_arrays(cells, labels=labels)).regions.iloc[0]
    own = cells[labels == 1].mean(axis=(1, 2))
    own = own if region["share_1"] < 0.5 else 1 - own
    expected = stats.t.interval(0.95, 19, own.mean(), stats.sem(own))
    np.testing.assert_allclose(region[["ci_low_1", "ci_high_1"]].tolist(), expected, atol=0.003)


def test_chunks_and_order_change_nothing(bags, result, small_chunks):
    samples = da.from_array(bags.samples, chunks=(333, 3))
    lazy = km.Bags(samples, bags.offsets, labels=bags.labels, columns=COLUMNS)
    again = km.compare(lazy[::-1])
    pd.testing.assert_frame_equal(again.regions, result.regions)
    pd.testing.assert_frame_equal(again.columns, result.columns)
    pd.testing.assert_frame_equal(again.assign(lazy[[7, 1, 7]]), result.assign(bags[[7, 1, 7]]))


def test_rules_are_in_the_units_of_the_file_and_points_are_traced(bags, tmp_path):
    table = long_table(bags).sample(frac=1, random_state=0).reset_index(drop=True)
    table.columns = [*(c if c in ("bag", "label") else f"m{i}" for i, c in enumerate(table))]
    markers = [name for name in table if name.startswith("m")]
    table[markers] = 5 * np.sinh(table[markers])
    table.to_csv(tmp_path / "cells.csv", index=False)
    read = km.read_bags(tmp_path / "cells.csv", bag="bag", label="label", transform="arcsinh:5")
    result = km.compare(read)
    for points in (result.assign(read), result.assign(table.drop(columns="label"))):
        rows = table.iloc[points["row"] - 1]
        assert rows["bag"].astype(str).tolist() == points["id"].tolist()
        meets = rows.eval(result.regions["rule"][0]).to_numpy()
        assert (meets == (points["region"] == 1)).mean() > 0.997


def test_one_of_several_classes_stands_out():
    labels = np.array(["a", "ill", "z"] * 7)
    regions = km.compare(km.Bags.from_arrays(planted_cells(labels), labels=labels)).regions
    assert regions.loc[0, ["side", "direction"]].tolist() == ["ill", "more"]
    assert (
        regions["share_ill"][0] > 0.03 > 0.005 > max(regions["share_a"][0], regions["share_z"][0])
    )


def test_a_population_that_follows_a_number():
    dose = np.linspace(0, 1, 24) ** 2
    cells = np.random.default_rng(0).normal(size=(24, 100, 2))
    cells[..., 0] += 6 * (np.arange(100) < 20 * dose[:, None])
    result = km.compare(km.Bags.from_arrays(cells, labels=dose))
    assert result.regions["side"][0] == "upper"
    assert result.regions["share_upper"][0] > 3 * result.regions["share_lower"][0]


@pytest.mark.parametrize("kind", ["gaussians", "counts", "weights"])
def test_other_kinds_of_bag(kind):
    rng = np.random.default_rng(0)
    labels = np.arange(16) % 2
    if kind == "gaussians":
        variances = rng.uniform(1, 1.2, (16, 2)) * np.c_[np.ones(16), 1 + 3 * labels]
        data = km.Gaussians(rng.normal(0, 0.1, (16, 2)), variances, labels=labels)
    elif kind == "counts":
        counts = [rng.multinomial(200, [0.5 - 0.2 * y, 0.2 + 0.2 * y, 0.3]) for y in labels]
        data = km.Bags.from_counts(np.array(counts), [[0, 0], [0, 1], [1, 0]], labels=labels)
    else:
        points = rng.normal(size=(16, 100, 2))
        weights = np.where((points[..., 1] > 0) == labels[:, None], 3.0, 1.0)
        data = km.Bags(
            points.reshape(-1, 2), np.arange(17) * 100, weights=weights.ravel(), labels=labels
        )
    result = km.compare(data)
    assert (result.pvalue < 0.01, result.columns["column"][0]) == (True, "column 1")
    assert len(result.assign(data)) == data.sizes.sum()


def test_the_plots_show_the_numbers(result):
    assert [text.get_text() for text in km.plot.region_map(result).texts] == ["1"]
    ax = km.plot.region_profiles(result)
    names = [label.get_text() for label in ax.get_yticklabels()]
    medians = dict(zip(names, [float(text.get_text()) for text in ax.texts[1::2]], strict=True))
    assert medians == pytest.approx({"CD34": 5, "CD45": -5, "CD19": 0}, abs=0.5)
    dots = km.plot.region_shares(result).collections[3].get_offsets()[:, 1]
    assert (len(dots), dots.mean()) == (10, pytest.approx(result.regions["share_ill"][0]))


def test_the_automatic_report_shows_the_regions(bags, result, tmp_path):
    evaluation = km.evaluate(km.AutoSMMClassifier(), bags, folds=2, baselines=[])
    evaluation.save_report(tmp_path / "page.html")
    rule = result.regions["rule"][0].replace(">", "&gt;").replace("<", "&lt;")
    assert rule in (tmp_path / "page.html").read_text()


def test_three_cells_in_a_thousand_are_found_in_real_marrow():
    folder = real_data("arena/planted_03pc")
    bags = km.read_bags(
        f"{folder}/points.parquet", bag="bag", label_table=f"{folder}/bags.csv", label="label"
    )
    bags = bags.in_memory()
    result = km.compare(bags)
    is_planted = planted_points(bags)
    is_inside = result.assign(bags)["region"].to_numpy() == 1
    assert len(result.regions) <= 3
    assert min(is_inside[is_planted].mean(), is_planted[is_inside].mean()) > 0.9
