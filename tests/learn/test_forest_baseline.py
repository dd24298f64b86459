"""The baseline forest_on_summaries, and the summaries that it learns from."""

import logging

import dask.array as da
import numpy as np
import pytest
from scipy import stats
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import kmedist as km
from kmedist.data.bag_statistics import LEVELS, bag_summaries
from kmedist.learn.evaluation import tree_baselines
from tests.reference import spread_bags

FOREST = "forest_on_summaries"


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(tree_baselines, "_CLASSIFICATION_TREES", 10)
    monkeypatch.setattr(tree_baselines, "_REGRESSION_TREES", 10)


def plain_summaries(points):
    quantiles = np.quantile(points, LEVELS, axis=0, method="inverted_cdf")
    return np.r_[points.mean(axis=0), points.std(axis=0), quantiles.ravel()]


def test_a_weight_counts_as_repeated_points():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(size, 3)) for size in (1, 20, 7, 20, 33)]
    counts = [np.r_[1, rng.integers(0, 4, len(points) - 1)] for points in arrays]
    repeated = [np.repeat(*pair, axis=0) for pair in zip(arrays, counts, strict=True)]
    expected = [plain_summaries(points) for points in repeated]
    for bags in (km.Bags.from_arrays(arrays, weights=counts), km.Bags.from_arrays(repeated)):
        np.testing.assert_allclose(bag_summaries(bags).compute(), expected, atol=1e-6)
        np.testing.assert_allclose(bag_summaries(bags[::-1]).compute(), expected[::-1], atol=1e-6)


def test_bags_in_several_chunks_are_within_half_a_percentile():
    points = np.random.default_rng(0).permutation(3000)[:, None].astype(float)
    points[:2000].sort(axis=0)
    bags = km.Bags(da.from_array(points, chunks=(700, 1)), [0, 2000, 3000])
    for row, bag in zip(bag_summaries(bags).compute(), np.split(points, [2000]), strict=True):
        np.testing.assert_allclose(row[[0, 1, 2, -1]], plain_summaries(bag)[[0, 1, 2, -1]])
        np.testing.assert_allclose((bag <= row[2:]).mean(axis=0), LEVELS, atol=0.006)


def test_words_and_gaussians():
    words = km.Bags.from_counts([[2, 0, 1]], vocabulary=[[0.0], [1.0], [5.0]])
    expected = plain_summaries(np.array([[0.0], [0.0], [5.0]]))
    np.testing.assert_allclose(bag_summaries(words).compute(), [expected])
    expected = [1, 2, *stats.norm(1, 2).ppf(LEVELS[1:-1])]
    np.testing.assert_allclose(bag_summaries(km.Gaussians([[1.0]], [4.0])).compute(), [expected])


def test_it_is_a_plain_forest_on_the_same_folds_and_weights():
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(30, 9, 2))
    labels = np.arange(30) % 2
    bags = km.Bags.from_arrays(arrays, labels=labels, bag_weights=rng.uniform(0.2, 5, 30))
    model = km.SMMClassifier(C=1, class_weight={1: 3})
    result = km.evaluate(model, bags, folds=2, baselines=[FOREST])
    table = np.array([plain_summaries(points) for points in arrays])
    test = result.predictions["fold"].to_numpy() == 0
    weights = (bags.bag_weights * np.where(labels, 3, 1))[~test]
    forest = RandomForestClassifier(10, random_state=0)
    forest.fit(table[~test], labels[~test], weights / weights.mean())
    probabilities = result.details.baseline_predictions[FOREST]["probability_1"][test]
    np.testing.assert_allclose(probabilities, forest.predict_proba(table[test])[:, 1])


def test_many_bags_are_fetched_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(tree_baselines, "_MAX_BAGS_PER_TREE", 20)
    monkeypatch.setattr(tree_baselines, "_MAX_VALUES_FETCHED", 30 * 9)
    fetch = tree_baselines.BagSummaries.fetch
    fetched = []

    def counting(self, rows):
        fetched.append(len(rows))
        return fetch(self, rows)

    monkeypatch.setattr(tree_baselines.BagSummaries, "fetch", counting)
    rng = np.random.default_rng(0)
    spread = rng.uniform(1, 5, 120)
    arrays = rng.normal(size=(120, 100, 1)) * spread[:, None, None]
    responses = np.c_[1000 * spread, -spread]
    result = km.evaluate(km.SMMRegressor(C=1), arrays, responses, folds=2, baselines=[FOREST])
    assert result.baselines[FOREST]["r2"] > 0.8
    assert max(fetched) < 40


def test_it_is_the_default_of_the_automatic_smm_where_there_are_points(caplog):
    bags = spread_bags(0, 16)
    result = km.evaluate(km.AutoSMMClassifier(), bags, folds=2)
    assert list(result.baselines) == [FOREST, "majority_class"]
    assert result.details.views["sees"][0] in repr(result)
    views = km.embed(bags, features="views")
    with caplog.at_level(logging.INFO, "kmedist"):
        result = km.evaluate(km.AutoSMMClassifier(), views, folds=2)
    assert list(result.baselines) == ["majority_class"]
    assert f"{FOREST} is left out" in caplog.text
    with pytest.raises(km.KmedistError, match="do not hold the points"):
        km.evaluate(km.AutoSMMClassifier(), views, baselines=[FOREST])


def test_other_tasks_refuse_it():
    with pytest.raises(km.KmedistError, match="not for anomaly"):
        km.evaluate(km.OneClassSMM(), spread_bags(0), baselines=[FOREST])


def baseline_areas(arrays, labels, names):
    rivals = [*names, {"logistic": LogisticRegression()}]
    result = km.evaluate(DummyClassifier(), arrays, labels, folds=2, baselines=rivals)
    return [result.baselines[name]["roc_auc"] for name in (*names, "logistic")]


@pytest.mark.parametrize("fault", ["tiny", "huge", "offset", "sentinel"])
def test_no_baseline_is_crippled_by_a_columns_units_or_codes(fault):
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    arrays = rng.normal(size=(40, 30, 2))
    signal = arrays[:, :, 0] + 2 * labels[:, None]
    arrays[:, :, 0] = {
        "tiny": 1e-12 * signal,
        "huge": 1e60 * signal,
        "offset": 1e11 + signal,
        "sentinel": np.where(rng.random(signal.shape) < 0.04, -9999, signal),
    }[fault]
    assert min(baseline_areas(arrays, labels, [FOREST, "svm_on_means", "augmented_svm"])) > 0.9


def test_no_baseline_learns_rounding_error_from_the_order_of_rows():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    values = stats.norm.ppf((np.arange(100) + 0.5) / 100)[:, None]
    arrays = [rng.permutation(values) if label else values for label in labels]
    assert baseline_areas(arrays, labels, [FOREST, "svm_on_means"]) == [0.5] * 3
