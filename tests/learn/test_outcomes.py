"""Each outcome agrees with its estimator, and only ``outcomes/`` knows the tasks' names."""

import ast

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR, OneClassSVM

import kmedist as km
from kmedist.errors import withholding_warnings
from kmedist.learn.labels import label_columns
from kmedist.learn.outcomes import infer_outcome
from kmedist.learn.outcomes.outcome import OUTCOMES
from kmedist.learn.tasks import estimator_for, outcome_type_of
from tests.learn.estimators import labels_for
from tests.reference import ROOT, spread_bags


@pytest.mark.parametrize("task", OUTCOMES.values(), ids=list(OUTCOMES))
def test_evaluation_and_prediction_give_the_same_columns(task):
    bags = spread_bags(0, 24, size=5, classes=(0, 1))
    on_one_kernel = estimator_for(task)
    model = on_one_kernel(features=None) if on_one_kernel else estimator_for(task, True)()
    y = labels_for(model, bags.labels)
    assert outcome_type_of(model) is task
    result = km.evaluate(model, bags, y, folds=2, baselines=[])
    assert result.task == task.task
    assert task.tested_metric in result.metrics
    assert result.metrics.keys() <= task.metrics.keys()
    with withholding_warnings():
        columns = model.fit(bags, y).prediction_columns(bags)
    # A fold's model does not describe its training bags.
    del columns["novelty"]
    assert list(result.predictions) == ["id", *label_columns(result.details.bags), "fold", *columns]


@pytest.mark.parametrize(
    ("estimator", "name"),
    [
        (SVC(), "classification"),
        (SVR(), "regression"),
        (OneClassSVM(), "anomaly"),
        (km.SMMSearchCV(km.SMMRanker()), "ranking"),
        (make_pipeline(km.MeanEmbedding(), km.SMMRanker()), "ranking"),
    ],
)
def test_the_outcome_type_of_any_predictor(estimator, name):
    assert outcome_type_of(estimator) is OUTCOMES[name]


@pytest.mark.parametrize("estimator", [km.MeanEmbedding(), km.SMMClassifier, "svm"], ids=repr)
def test_what_is_no_predictor_has_no_task(estimator):
    with pytest.raises(km.KmedistError, match="another predictor"):
        outcome_type_of(estimator)


@pytest.mark.parametrize(
    ("labels", "name", "reason"),
    [
        (np.array(["a", "b"], object), "classification", "not numbers"),
        (np.arange(30) % 3, "classification", "3 different whole numbers"),
        (np.arange(30), "regression", "30 different whole numbers"),
        (np.array([0.5, 1.0]), "regression", "fractions"),
        (np.ones((4, 2)), "regression", "several columns"),
    ],
)
def test_labels_suggest_a_task(labels, name, reason):
    task, why = infer_outcome(labels)
    assert task is OUTCOMES[name]
    assert reason in why


def test_no_other_module_compares_the_name_of_a_task():
    package = ROOT / "kmedist"
    places = [
        f"{path}:{comparison.lineno}"
        for path in package.rglob("*.py")
        if path.parent != package / "learn" / "outcomes"
        for comparison in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(comparison, ast.Compare)
        for node in ast.walk(comparison)
        if isinstance(node, ast.Constant) and node.value in OUTCOMES
    ]
    assert not places
