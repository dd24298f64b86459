"""Regions in the field's words, their plots on two markers, and the paragraph on methods."""

import re

import numpy as np
import pytest
from matplotlib.figure import Figure

import kmedist as km
from benchmarks.contrasts import two_classes
from kmedist.plot.markers import marker_pairs, sample_sides, two_markers
from kmedist.report.methods import comparison_methods, evaluation_methods
from tests.comparison.test_saving import with_blasts
from tests.comparison.test_within import read


@pytest.fixture(scope="module")
def frame():
    frame = with_blasts(0, shift=0).replace({"ill": "AML"})
    rng = np.random.default_rng(0)
    frame["mito"] = rng.random(len(frame)) + 2 * (frame["type"] == "blast")
    frame["depth"] = rng.random(len(frame))
    return frame.assign(barcode=[f"cell{i}" for i in frame.index], site=frame["donor"].str[-1])


@pytest.fixture(scope="module")
def result(frame):
    bags = read(frame, keep=["type", "mito", "depth", "barcode", "site"], group="none")
    return km.compare(bags, n_permutations=199, random_state=7)


def test_a_region_is_described_by_its_cell_types_and_markers(frame, result):
    is_inside = result.assign(frame)["region"] == 1
    is_blast = frame["type"] == "blast"
    [row] = result.composition.query("region == 1").itertuples()
    assert (row.column, row.category) == ("type", "blast")
    expected = (is_blast[is_inside].mean(), is_blast.mean(), is_inside[is_blast].mean())
    assert (row.share, row.share_of_all, row.recall) == pytest.approx(expected)
    assert result.regions["markers"][0] == "high b, high mito"
    assert f"1. {row.share:.1%} blast: b > " in repr(result)
    assert result.summarize().as_json()["composition"][0]["category"] == "blast"


def test_the_two_marker_plot_shows_the_region_in_the_cases_beside_the_controls(frame, result):
    [columns, *_] = marker_pairs(result)
    ax = Figure().subplots()
    two_markers(result, sample_sides(result), 1, columns, ax=ax)
    is_inside = result.assign(frame)["region"] == 1
    for panel, side in zip(ax.child_axes, ("healthy", "AML"), strict=True):
        assert panel.get_title().startswith(side)
        assert panel.get_xlabel() == "b"
        expected = frame["b"][is_inside & (frame["status"] == side)]
        drawn = panel.collections[1].get_offsets()[:, 0]
        np.testing.assert_allclose(np.sort(drawn), np.sort(expected))


def test_the_page_has_the_methods_and_a_plot_of_each_region(result, tmp_path):
    result.save_report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert len(re.findall(r'<img alt="Region \d', page)) == len(result.regions)
    methods = comparison_methods(result)
    assert methods in page
    facts = ("healthy (n = 8) and AML (n = 8)", "199 permutations", "seed 7", np.__version__)
    for fact in (*facts, f"kmedist {km.__version__}"):
        assert fact in methods


def test_the_methods_of_an_evaluation():
    model = km.SMMClassifier(features="random")
    options = {"folds": 3, "repeats": 2, "baselines": [], "random_state": 5}
    methods = evaluation_methods(km.evaluate(model, two_classes(0, 0.2), **options))
    for fact in ("20 bags", "SMMClassifier", "3-fold cross-validation, repeated 2 times", "seed 5"):
        assert fact in methods
    assert "permutations" not in methods
