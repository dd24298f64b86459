import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.svm import SVC

import kmedist as km
from kmedist.learn.splits.folds import assign_folds
from tests.reference import real_data, spread_bags


def test_metrics_are_those_of_the_predictions():
    found = km.evaluate(
        km.SMMClassifier(), spread_bags(0, 61, size=4), folds=3, baselines=[], positive="narrow"
    )
    table = found.predictions
    areas = [
        roc_auc_score(fold.label == "narrow", fold.score_narrow)
        for _, fold in table.groupby("fold")
    ]
    assert found.metrics == pytest.approx(
        {
            "accuracy": accuracy_score(table.label, table.prediction),
            "balanced_accuracy": balanced_accuracy_score(table.label, table.prediction),
            "roc_auc": np.mean(areas),
        }
    )
    assert ((table.score_narrow > 0) == (table.prediction == "narrow")).all()


def test_spread_is_seen_by_the_smm_and_not_by_the_baselines():
    bags = spread_bags(0, 60, classes=(0, 1, 2))
    centred = km.Bags.from_arrays(
        [bag - bag.mean(axis=0) + 0.1 * np.sin(i) for i, bag in enumerate(bags)]
    )
    found = km.evaluate(km.SMMClassifier(), centred, bags.labels, folds=2)
    assert found.metrics["accuracy"] > 0.95
    assert found.baselines["svm_on_means"]["accuracy"] < 0.6
    assert found.baselines["majority_class"]["roc_auc"] == 0.5


def test_groups_stop_replicates_from_leaking():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 3)
    arrays = rng.normal(size=(40, 1, 8))[groups] + 0.1 * rng.normal(size=(120, 5, 8))
    leaky, honest = (
        km.evaluate(
            km.SMMClassifier(),
            km.Bags.from_arrays(arrays, labels=groups % 2, groups=grouping),
            baselines=[],
        )
        for grouping in (None, groups)
    )
    assert leaky.metrics["roc_auc"] > 0.9 > 0.72 > honest.metrics["roc_auc"]
    assert (honest.predictions.groupby(groups).fold.nunique() == 1).all()


@pytest.mark.parametrize("grouped", [False, True])
def test_folds_spread_each_class(grouped):
    codes = np.repeat([0, 1, 2], [80, 10, 10])
    folds = assign_folds(codes, np.arange(100) // 2 if grouped else None, 5, seed=0)
    assert [np.bincount(codes[folds == fold]).tolist() for fold in range(5)] == [[16, 2, 2]] * 5


def test_small_classes():
    bags = spread_bags(0, 12)
    with pytest.warns(km.KmedistWarning, match="3 folds"):
        assert km.evaluate(km.SMMClassifier(), bags, np.arange(12) < 3).n_folds == 3
    with pytest.raises(km.KmedistError, match="Only one bag has the class 'True'"):
        km.evaluate(km.SMMClassifier(), bags, np.arange(12) < 1)


def test_crohn_cells(cli):
    cells, people = real_data("crohn/cells.parquet"), real_data("crohn/people.csv")
    found = cli(
        "evaluate --bag person --label status --baselines svm_on_means --json --label-table",
        people,
        cells,
    ).json
    assert (found["n_bags"], found["n_samples"]) == (95, 963_172)
    assert found["metrics"]["roc_auc"] >= 0.98 > found["baselines"]["svm_on_means"]["roc_auc"]


def test_other_classifiers_and_searches():
    x = np.random.default_rng(0).normal(size=(60, 2))
    assert km.evaluate(SVC(), x, x[:, 0] > 0, folds=2).metrics["accuracy"] > 0.85
    search = GridSearchCV(km.SMMClassifier(), {"C": [1]}, cv=GroupKFold(2))
    assert (
        km.evaluate(search, spread_bags(0, groups=np.arange(40) // 4), folds=2).metrics["accuracy"]
        > 0.9
    )
