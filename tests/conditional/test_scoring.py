import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.conditional import examples
from kmedist.conditional.scoring import score_held_out, score_on_test


def quick_model(**options):
    return km.ConditionalEmbedding(
        km.RBF(0.5), regularization=1e-3, detrend=False, bandwidth=0.1, calibrate=False, **options
    )


def labelled(n, seed, shift=0.0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(n, 1))
    return km.Bags(x, np.arange(n + 1), labels=shift + 3 * x[:, 0] + rng.normal(0, 0.1, n))


def test_a_held_out_fifth_is_scored_beside_the_marginal():
    scores = score_held_out(quick_model(), labelled(100, 0), seed=0)
    assert (scores.n_rows, len(scores.tested), len(scores.distributions)) == (100, 20, 20)
    assert scores.metrics["rmse"] < scores.baselines["marginal"]["rmse"] / 3
    assert scores.summary().as_json()["metrics"] == scores.metrics


def test_the_marginal_baseline_is_that_of_the_training_responses():
    train = labelled(60, 0)
    test = labelled(30, 1, shift=10.0)
    scores = score_on_test(quick_model().fit(train), test, seed=0, training=train)
    expected = np.sqrt(np.mean((test.labels - train.labels.mean()) ** 2))
    assert scores.baselines["marginal"]["rmse"] == pytest.approx(expected)


def test_fitting_and_scoring_each_open_their_input_once(monkeypatch):
    opened = []
    open_data = examples.open_data
    monkeypatch.setattr(examples, "open_data", lambda X, like: opened.append(X) or open_data(X))
    data = labelled(40, 0)
    quick_model().fit(data).score(data)
    assert len(opened) == 2


def test_labels_of_a_list_of_arrays_go_by_position():
    rng = np.random.default_rng(0)
    y = rng.uniform(size=20)
    arrays = [rng.normal(centre, 0.1, (5, 1)) for centre in y]
    model = quick_model(features=km.RandomFeatures(256), level2=km.RBF(1.0))
    expected = model.fit(arrays, y).predict(arrays)
    shuffled_index = pd.Series(y, index=rng.permutation(20))
    np.testing.assert_array_equal(model.fit(arrays, shuffled_index).predict(arrays), expected)
