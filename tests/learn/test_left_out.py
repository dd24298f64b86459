"""Leaving out one bag, person or batch at a time: noise scores as noise, and signal is found."""

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut

import kmedist as km

BATCH = np.arange(60) // 15
# Two batches are mostly ill, and two mostly well.
ILL = np.arange(60) % 15 < np.where(BATCH < 2, 12, 3)


def rows(n, seed=0):
    return np.random.default_rng(seed).normal(size=(n, 2))


def by_batch(estimator, x, y):
    return km.evaluate(estimator, x, y, groups=BATCH, folds=LeaveOneGroupOut(), baselines=[])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_shares_in_training_do_not_tell_the_person_who_is_left_out(n_classes):
    person = np.repeat(np.arange(15), np.arange(15) % 4 + 1)
    y = np.minimum(person % 4, n_classes - 1)
    folds = LeaveOneGroupOut()
    x = rows(len(y))
    result = km.evaluate(DummyClassifier(), x, y, groups=person, folds=folds, baselines=[])
    assert result.metrics["roc_auc"] == result.group_metrics["roc_auc"] == 0.5
    assert result.metrics["balanced_accuracy"] == pytest.approx(1 / n_classes)
    assert result.baselines["majority_class"]["accuracy"] == np.bincount(y).max() / len(y)


def test_leaving_one_out_gives_an_auroc_with_its_interval_and_curve():
    y = np.arange(24) % 2
    x = rows(24) + 2 * y[:, None]
    result = km.evaluate(LogisticRegression(), x, y, folds=LeaveOneOut(), baselines=[])
    area = result.metrics["roc_auc"]
    assert area == pytest.approx(roc_auc_score(y, result.predictions["score_1"]), abs=0.1)
    assert (result.n_folds, result.predictions["fold"].tolist()) == (24, list(range(24)))
    [sets] = [repeat.folds for repeat in result.details.repeats]
    assert np.bincount(sets).tolist() == (2 * np.bincount(sets, y)).tolist() == [2] * 12
    assert 0.5 < result.intervals["roc_auc"][0] < area
    curve = km.plot.roc(result).lines[0]
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(area, abs=0.01)


def test_uneven_batches_push_neither_a_model_nor_the_trivial_guess_below_chance():
    result = by_batch(DummyClassifier(), rows(60), ILL)
    for scores in (result.metrics, result.baselines["majority_class"]):
        assert scores == {"accuracy": 0.5, "balanced_accuracy": 0.5, "roc_auc": 0.5}
    result = by_batch(DummyRegressor(), rows(60), rows(60, 1)[:, 0] + BATCH)
    assert result.metrics["r2"] == pytest.approx(0, abs=0.02)
    assert result.baselines["mean_response"]["r2"] == pytest.approx(0)


def test_a_real_relation_survives_the_thinning():
    x = rows(60) + BATCH[:, None]
    _, low, high = by_batch(LinearRegression(), x, x[:, 0]).differences["mean_response"]["r2"]
    assert (low, high) == pytest.approx((1, 1))
    result = by_batch(LogisticRegression(), rows(60) + 3 * ILL[:, None], ILL)
    assert result.metrics["roc_auc"] > 0.95


def test_a_batch_effect_earns_no_auroc_and_no_gain_in_accuracy():
    x = rows(60) + 10 * (BATCH[:, None] < 2)
    bags = km.Bags(x, np.arange(61), labels=ILL, meta=pd.DataFrame({"batch": BATCH}))
    result = km.evaluate(km.SMMClassifier(C=1, features=None), bags, folds="batch", baselines=[])
    assert result.metrics["accuracy"] == pytest.approx(0.8)
    for name in ("roc_auc", "accuracy"):
        assert result.differences["majority_class"][name][1] < 0


def test_batches_of_one_label_are_the_units_of_the_intervals():
    ill = BATCH < 2
    x = rows(60) + 10 * ill[:, None]
    folds = list(LeaveOneGroupOut().split(x, groups=BATCH))
    result = km.evaluate(LogisticRegression(), x, ill, folds=folds, baselines=[])
    assert result.metrics["roc_auc"] == 1
    assert result.intervals["roc_auc"][0] < 0.5


def test_scores_that_differ_by_rounding_are_tied():
    y = np.arange(20) % 2
    model = LogisticRegression().fit(y[:, None], y)
    for gap, area in ((1e-9, 0.5), (1e-3, 1)):
        result = km.evaluate(model, gap * y[:, None], y, folds="prefit")
        assert result.metrics["roc_auc"] == area
