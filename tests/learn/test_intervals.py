"""Intervals and paired differences. ``python -m benchmarks evidence`` measures their coverage."""

import numpy as np
import pytest
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score

import kmedist as km
from kmedist.learn.outcomes.outcome import OUTCOMES
from kmedist.learn.tasks import estimator_for
from kmedist.summary import Metric, Scoreboard
from tests.reference import spread_bags


def rows(seed, n, effect=1.0):
    y = np.arange(n) % 2
    return np.random.default_rng(seed).normal(size=(n, 2)) + effect * np.c_[y, y / 2], y


@pytest.mark.parametrize("task", OUTCOMES.values(), ids=list(OUTCOMES))
def test_every_metric_has_an_interval_and_every_baseline_a_difference(task):
    bags = spread_bags(0, 48, size=3, classes=(0, 1), groups=np.arange(48) % 24)
    if on_one_kernel := estimator_for(task):
        result = km.evaluate(on_one_kernel(features=None), bags, folds=2, repeats=2)
    else:
        times = np.random.default_rng(0).exponential(3.0**-bags.labels)[bags.groups]
        y = np.rec.fromarrays([times < 1, times.clip(max=1)], names="event,time")
        result = km.evaluate(estimator_for(task, is_automatic=True)(), bags, y, folds=2, repeats=2)
    for name, value in result.metrics.items():
        low, high = result.intervals[name]
        assert low <= value <= high > low
        for baseline, theirs in result.baselines.items():
            if theirs[name] is not None:
                gain, low, high = result.differences[baseline][name]
                assert gain == pytest.approx(value - theirs[name])
                assert low < gain < high
    low, high = result.group_intervals[task.tested_metric]
    assert low < result.group_metrics[task.tested_metric] <= high


def test_they_agree_with_a_bootstrap_of_whole_groups():
    x, y = rows(0, 300)
    model = LogisticRegression().fit(x, y)
    rival = LogisticRegression().fit(x * [1, 0], y)
    # Replicates that are copies add nothing.
    groups = np.tile(np.arange(300), 3)
    result = km.evaluate(
        model, x[groups], y[groups], groups=groups, folds="prefit", baselines={"rival": rival}
    )
    draws = np.random.default_rng(0).integers(0, 300, (400, 300))
    areas = np.array(
        [[roc_auc_score(y[i], m.decision_function(x[i])) for m in (model, rival)] for i in draws]
    )
    ends = [0.025, 0.975]
    np.testing.assert_allclose(
        result.intervals["roc_auc"], np.quantile(areas[:, 0], ends), atol=0.01
    )
    gains = np.quantile(areas[:, 0] - areas[:, 1], ends)
    np.testing.assert_allclose(result.differences["rival"]["roc_auc"][1:], gains, atol=0.006)


@pytest.mark.parametrize("effect", [1.0, 50.0])
def test_a_fitted_models_accuracy_has_wilsons_interval_even_if_perfect(effect):
    x, y = rows(0, 200, effect)
    model = LogisticRegression().fit(x, y)
    wilson = stats.binomtest(np.sum(model.predict(x) == y), 200).proportion_ci(method="wilson")
    result = km.evaluate(model, x, y, folds="prefit")
    np.testing.assert_allclose(result.intervals["accuracy"], wilson, atol=0.001)


def test_one_group_has_no_interval():
    x, y = rows(0, 20)
    model = LinearRegression().fit(x, y)
    result = km.evaluate(model, x, y, groups=np.zeros(20), folds="prefit")
    assert result.intervals["r2"] is result.differences["mean_response"]["r2"] is None


def test_a_group_is_scored_by_the_mean_of_its_bags():
    x, y = rows(0, 120)
    groups = np.arange(120) % 40
    result = km.evaluate(LogisticRegression(), x, y, groups=groups, folds=2, baselines=[])
    people = result.predictions.groupby("group")[["label", "fold", "score_1", "probability_1"]]
    people = people.mean()
    areas = [roc_auc_score(fold.label, fold.score_1) for _, fold in people.groupby("fold")]
    assert result.group_metrics["roc_auc"] == pytest.approx(np.mean(areas))
    accuracy = accuracy_score(people.label, people.probability_1 > 0.5)
    assert result.group_metrics["accuracy"] == pytest.approx(accuracy)
    assert result.group_metrics["roc_auc"] > result.metrics["roc_auc"]


def test_groups_of_several_classes_are_not_scored_but_responses_are_averaged():
    x, y = rows(0, 40)
    groups = np.arange(40) // 2
    assert (
        km.evaluate(LogisticRegression(), x, y, groups=groups, baselines=[]).group_metrics is None
    )
    result = km.evaluate(DummyRegressor(), x, y, groups=groups, baselines=[])
    assert (result.metrics["mae"], result.group_metrics["mae"]) == (0.5, 0)


@pytest.mark.parametrize(
    ("near", "far", "words"),
    [
        ((0.1, 0.02, 0.2), (0.3, 0.2, 0.4), "better than the best baseline's 0.700 (near)"),
        ((0.1, -0.02, 0.2), (0.3, 0.2, 0.4), "cannot tell from the best baseline's 0.700 (near)"),
        ((0.1, 0.02, 0.2), (0.3, -0.1, 0.6), "cannot tell from a baseline's 0.500 (far)"),
        (None, None, "cannot tell from"),
    ],
)
def test_a_headline_says_better_only_where_the_intervals_do(near, far, words):
    baselines = {"far": {"roc_auc": 0.5}, "near": {"roc_auc": 0.7}}
    differences = {"far": {"roc_auc": far}, "near": {"roc_auc": near}}
    metrics = {"roc_auc": Metric("AUROC", 1)}
    scores = Scoreboard("model", metrics, {"roc_auc": 0.8}, baselines, {}, differences)
    assert words in scores.verdict()


def test_intervals_of_errors_cover_a_skewed_response():
    rng = np.random.default_rng(0)
    mean = np.exp(0.5)
    model = DummyRegressor(strategy="constant", constant=mean).fit([[0]], [0])
    truth = {"rmse": np.sqrt((np.e - 1) * np.e), "mae": 2 * mean * (2 * stats.norm.cdf(0.5) - 1)}
    n_covered = dict.fromkeys(truth, 0)
    for _ in range(100):
        result = km.evaluate(model, np.zeros((40, 1)), rng.lognormal(size=40), folds="prefit")
        for name, value in truth.items():
            low, high = result.intervals[name]
            n_covered[name] += low <= value <= high
    assert min(n_covered.values()) >= 88
    low, high = km.evaluate(
        model, np.zeros((40, 1)), rng.normal(mean, size=40), folds="prefit"
    ).intervals["rmse"]
    assert high < 2 * low
