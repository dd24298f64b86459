"""A few small bags in memory are scored at once, as a graph would score them."""

import numpy as np
import pytest

import kmedist as km
from kmedist.compute import execution
from kmedist.learn import machine

MODELS = [
    km.SMMClassifier(features="random"),
    km.SMMClassifier(features="nystrom", level2=None),
    km.AutoSMMClassifier(),
]


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_they_need_no_task_and_get_the_same_scores(model, monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    points = rng.normal(size=(40, 15, 3)) * (1 + labels)[:, None, None]
    bags = km.Bags(points.reshape(-1, 3), 15 * np.arange(41), weights=rng.random(600))
    model.fit(bags, labels)
    few = bags[[7, 2, 30]]
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_run_here", None)
        at_once = model.decision_function(few), model.novelty(few)
    monkeypatch.setattr(machine, "_FEW_BAGS", 0)
    np.testing.assert_allclose(at_once[0], model.decision_function(few), atol=1e-4)
    np.testing.assert_array_equal(at_once[1], model.novelty(few))
