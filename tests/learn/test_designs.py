"""The user's own folds and baselines, and fitted models on a second cohort."""

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import kmedist as km
from tests.reference import spread_bags

X = np.random.default_rng(0).normal(size=(30, 2))
LEVELS = X[:, 0] + np.arange(30) / 10
SITES = pd.DataFrame({"site": np.array(["west", "east", "north"])[np.arange(30) // 10]})
QUICK = km.SMMClassifier(C=1, features=None)


@pytest.mark.parametrize(
    "splitter",
    [
        TimeSeriesSplit(3),
        RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
        ShuffleSplit(1, random_state=0),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_a_splitters_splits_are_followed_by_model_and_baselines(splitter, tmp_path):
    result = km.evaluate(Ridge(), X, LEVELS, folds=splitter, baselines={"same": Ridge()})
    ids, predicted = [], []
    for train, test in splitter.split(X):
        test = np.sort(test)
        ids += list(test)
        predicted += list(Ridge().fit(X[train], LEVELS[train]).predict(X[test]))
    table = result.predictions.sort_values(
        [n for n in ("repeat", "fold", "id") if n in result.predictions]
    )
    assert table["id"].tolist() == ids
    np.testing.assert_allclose(table["prediction"], predicted)
    assert result.metrics["mae"] == pytest.approx(mean_absolute_error(LEVELS[ids], predicted))
    tested = LEVELS[np.unique(ids)]
    best_constant = {
        "r2": 0,
        "rmse": tested.std(),
        "mae": np.abs(tested - np.median(tested)).mean(),
    }
    assert result.baselines["mean_response"] == pytest.approx(best_constant | {"coverage_90": None})
    assert result.baselines["same"] == result.metrics
    assert len(km.plot.residuals(result).collections[0].get_offsets()) == len(set(ids))


@pytest.mark.parametrize("kind", [km.AutoSMMRegressor, km.SMMRegressor])
def test_the_future_does_not_reach_an_earlier_fold(kind):
    changed = np.where(np.arange(30) >= 20, 100, LEVELS)
    first, second = (
        km.evaluate(kind(), X, y, folds=TimeSeriesSplit(2), baselines=[]).predictions
        for y in (LEVELS, changed)
    )
    assert first["id"].tolist() == list(range(10, 30))
    np.testing.assert_allclose(first["prediction"], second["prediction"], atol=1e-5)


def test_a_splitter_counts_the_bags_that_have_no_weight():
    bags = km.Bags(X, np.arange(31), labels=LEVELS, bag_weights=np.arange(30) >= 3)
    result = km.evaluate(
        km.SMMRegressor(), bags, folds=PredefinedSplit(np.arange(30) // 15), baselines=[]
    )
    assert result.predictions["fold"].tolist() == [0] * 12 + [1] * 15


def test_each_value_of_a_column_is_left_out():
    result = km.evaluate(QUICK, spread_bags(0, 30, meta=SITES), folds="site", baselines=[])
    assert result.predictions["fold"].tolist() == SITES["site"].tolist()
    assert "each of 3 values of site" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": "hospital"}, "lack the column of folds 'hospital'.*only 'site'"),
        ({"folds": "site", "repeats": 2}, "needs folds to be a number"),
        ({"folds": "site", "groups": np.arange(30) % 10}, "'site' puts group '0'.* on both sides"),
        ({"folds": KFold(2), "groups": np.arange(30) % 10}, "on both sides"),
        ({"folds": "site", "y": np.arange(30) < 10}, "Fold 'west' leaves no bag of class 'True'"),
        ({"folds": np.arange(30) % 3}, "PredefinedSplit"),
        ({"folds": [(np.arange(20), np.arange(10, 30))]}, "tests on bags that it trains on"),
        ({"folds": 2.5}, "whole number"),
        ({"folds": "prefit"}, "is not fitted"),
        ({"n_permutations": -1}, "n_permutations"),
        ({"baselines": [LogisticRegression()]}, "a name"),
        ({"baselines": {"ridge": Ridge()}}, "is for regression"),
        ({"baselines": {"majority_class": DummyClassifier()}}, "another name"),
    ],
)
def test_a_bad_design_is_refused(options, message):
    with pytest.raises(km.KmedistError, match=message):
        km.evaluate(QUICK, spread_bags(0, 30, meta=SITES), **options)


def test_any_estimator_is_a_baseline_and_gets_what_it_can_read():
    def spreads(bags):
        return np.array([bag.std(axis=0) for bag in bags])

    baselines = {
        "smm": km.SMMClassifier(C=1, level2=None),
        "on bags": make_pipeline(FunctionTransformer(spreads), LogisticRegression()),
        "embedded": make_pipeline(
            km.MeanEmbedding(features=km.Nystrom(8)), LogisticRegression(C=99)
        ),
        "on summaries": make_pipeline(StandardScaler(), LogisticRegression()),
        "searched": GridSearchCV(LogisticRegression(), {"C": [1]}, cv=2),
        "without scores": OutputCodeClassifier(LogisticRegression(), code_size=4, random_state=0),
    }
    result = km.evaluate(QUICK, spread_bags(0, 30), folds=2, baselines=["svm_on_means", baselines])
    assert list(result.differences) == ["svm_on_means", *baselines, "majority_class"]
    assert all(result.baselines[name]["roc_auc"] > 0.9 for name in baselines)


@pytest.fixture(scope="module")
def fitted():
    return km.SMMClassifier().fit(spread_bags(0, 60, size=8, classes=("a", "b", "c")))


def test_a_fitted_model_is_judged_as_it_is(fitted):
    cohort = spread_bags(1, 45, size=8, classes=("a", "b", "c"))
    result = km.evaluate(fitted, cohort, folds="prefit", n_permutations=99)
    assert result.metrics["accuracy"] == fitted.score(cohort)
    np.testing.assert_array_equal(result.predictions["novelty"], fitted.novelty(cohort))
    assert (result.n_folds, result.pvalue) == (1, 0.01)
    with pytest.raises(km.KmedistError, match="would need the training bags"):
        km.evaluate(fitted, cohort, folds="prefit", baselines=["svm_on_means"])
    with pytest.raises(
        km.KmedistError, match="the classes 'a', 'b', 'c', and these bags have 'a', 'z'"
    ):
        km.evaluate(fitted, spread_bags(1, classes=("a", "z")), folds="prefit")


def test_a_cohort_may_lack_classes(fitted, tmp_path):
    cohort = spread_bags(1, 45, size=8, classes=("a", "b", "c"))
    two = km.evaluate(fitted, cohort[cohort.labels != "b"], folds="prefit")
    assert two.metrics["roc_auc"] > 0.9
    controls = cohort[cohort.labels == "a"]
    one = km.evaluate(fitted, controls, folds="prefit")
    expected = {"accuracy": fitted.score(controls), "balanced_accuracy": None, "roc_auc": None}
    assert one.metrics == pytest.approx(expected)
    assert one.intervals["accuracy"][0] < 0.8
    one.save_report(tmp_path / "page.html")
    assert "of one class" in (tmp_path / "page.html").read_text()


def test_an_anomaly_model_is_judged_on_controls_by_the_share_that_it_flags(tmp_path):
    model = km.OneClassSMM().fit(spread_bags(0, classes=("ordinary",)))
    controls = spread_bags(1, classes=("ordinary",))
    result = km.evaluate(model, controls, folds="prefit")
    assert result.metrics["flagged"] == np.mean(model.predict(controls) < 0)
    result.save_report(tmp_path / "page.html")
    assert "share flagged" in (tmp_path / "page.html").read_text()
