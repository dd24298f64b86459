"""Each task agrees with its estimator and its scorer, and only tasks/ knows their names."""

import ast

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR, OneClassSVM

import kmedist as km
from kmedist.errors import withholding_warnings
from kmedist.models.parameters import estimator_for
from kmedist.tasks import TASKS, infer_task, task_of
from tests.reference import ROOT, spread_bags


@pytest.mark.parametrize("task", TASKS.values(), ids=list(TASKS))
def test_evaluation_and_prediction_give_the_same_columns(task):
    bags = spread_bags(0, 24, size=5, classes=(0, 1))
    model = estimator_for(task)(features=None)
    assert task_of(model) is task
    result = km.evaluate(model, bags, folds=2, baselines=[])
    assert result.task == task.name
    assert next(iter(result.metrics)) == task.main_metric
    with withholding_warnings():
        columns = task.prediction_columns(model.fit(bags), bags)
    # A fold's model does not describe its training bags.
    del columns["novelty"]
    assert list(result.predictions) == ["id", "label", "fold", *columns]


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
def test_the_task_of_any_predictor(estimator, name):
    assert task_of(estimator) is TASKS[name]


@pytest.mark.parametrize("estimator", [km.MeanEmbedding(), km.SMMClassifier, "svm"], ids=repr)
def test_what_is_no_predictor_has_no_task(estimator):
    with pytest.raises(km.KmedistError, match="another predictor"):
        task_of(estimator)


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
    task, why = infer_task(labels)
    assert task is TASKS[name]
    assert reason in why


def test_no_other_module_compares_the_name_of_a_task():
    package = ROOT / "kmedist"
    places = [
        f"{path}:{comparison.lineno}"
        for path in package.rglob("*.py")
        if path.parent != package / "tasks"
        for comparison in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(comparison, ast.Compare)
        for node in ast.walk(comparison)
        if isinstance(node, ast.Constant) and node.value in TASKS
    ]
    assert not places
