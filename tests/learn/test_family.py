"""What is particular to each machine."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, OneClassSVM

import kmedist as km
from kmedist.learn.outcomes import ranks


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "logistic"])
@pytest.mark.parametrize("shares", [[0.8, 0.2], [0.4, 0.3, 0.3]])
def test_probabilities_are_calibrated_and_agree_with_predictions(loss, shares):
    rng = np.random.default_rng(0)
    y = rng.choice(len(shares), 6000, p=shares)
    x = rng.normal(size=(6000, 3)) + 1.3 * np.eye(3)[y]
    model = km.SMMClassifier(level2=None, loss=loss, features=km.Nystrom(32)).fit(
        x[:1500], y[:1500]
    )
    found, predicted = model.predict_proba(x[1500:]), model.predict(x[1500:])
    np.testing.assert_array_equal(found.argmax(axis=1), predicted)
    for rows in np.array_split(np.argsort(found.max(axis=1)), 3):
        assert found.max(axis=1)[rows].mean() == pytest.approx(
            (predicted == y[1500:])[rows].mean(), abs=0.08
        )


@pytest.mark.parametrize("options", [{}, {"C": 1000.0}, {"loss": "epsilon_insensitive"}])
def test_intervals_cover_even_when_the_fit_is_too_close(options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3300, 4))
    y = np.c_[np.sin(x[:, 0]) + 0.3 * rng.normal(size=3300), 1e6 + 100 * rng.standard_t(3, 3300)]
    low, high = (
        km.SMMRegressor(level2=None, **options)
        .fit(x[:300], y[:300])
        .predict_interval(x[300:], 0.8)
        .T
    )
    np.testing.assert_allclose(
        ((y[300:] >= low.T) & (y[300:] <= high.T)).mean(axis=0), 0.8, atol=0.06
    )


def test_too_few_bags_give_infinite_intervals():
    model = km.SMMRegressor().fit(np.arange(6.0)[:, None], np.arange(6.0))
    with pytest.warns(km.KmedistWarning, match="Too few bags"):
        assert np.isinf(model.predict_interval([[1.0]])).all()


@pytest.mark.parametrize("loss", ["ridge", "epsilon_insensitive"])
@pytest.mark.parametrize("solver", ["auto", "distributed"])
def test_a_constant_response_is_predicted(loss, solver):
    model = km.SMMRegressor(loss=loss, solver=solver).fit(
        np.arange(20.0)[:, None], np.full(20, 0.1)
    )
    np.testing.assert_allclose(model.predict([[3.5]]), 0.1, atol=1e-9)


def test_an_unusual_mix_of_ordinary_points_is_found():
    rng, centers = np.random.default_rng(0), np.array([[0, 0], [3, 0], [0, 3], [3, 3]])
    odd = np.arange(150) % 15 == 0
    mixes = np.where(odd[:, None], [0.38, 0.12, 0.12, 0.38], 0.25)
    bags = np.array(
        [centers[rng.choice(4, 300, p=mix)] + 0.5 * rng.normal(size=(300, 2)) for mix in mixes]
    )
    assert roc_auc_score(odd, -km.OneClassSMM().fit(bags).decision_function(bags)) >= 0.95
    points = bags.reshape(-1, 2)
    by_point = (
        OneClassSVM(nu=0.1)
        .fit(points[::20])
        .decision_function(points)
        .reshape(150, -1)
        .mean(axis=1)
    )
    assert abs(roc_auc_score(odd, -by_point) - 0.5) < 0.25


def test_the_ranker_takes_ordered_text_and_ids_and_samples_many_pairs(monkeypatch):
    x = np.random.default_rng(0).uniform(0, 3, (90, 1))
    grades = pd.Categorical.from_codes(x[:, 0].astype(int), ["mild", "bad", "awful"], ordered=True)
    whole = km.SMMRanker(C=0.01, loss="logistic").fit(x, grades)
    assert whole.score(x, grades) > 0.99
    monkeypatch.setattr(ranks, "_MAX_PAIRS", 1000)
    np.testing.assert_allclose(
        km.SMMRanker(C=0.01, loss="logistic").fit(x, grades).predict(x), whole.predict(x), atol=0.1
    )
    bags = km.Bags(x[:3], np.arange(4), ids=["a", "b", "c"])
    model = km.SMMRanker().fit(bags, sample_weight=[0, 1, 1], pairs=[("c", "b"), ("b", "a")])
    assert model.score(bags, pairs=[(2, 1)]) == 1


def test_context_lets_a_row_model_adapt_to_new_groups():
    rng = np.random.default_rng(0)
    site = rng.permutation(np.repeat(np.arange(60), 40))
    within = rng.normal(size=len(site))
    rows, y = (
        pd.DataFrame({"x": within + rng.normal(scale=2, size=60)[site], "site": site.astype(str)}),
        within > 0,
    )
    old, new = site < 45, site >= 45
    plain = SVC().fit(rows[["x"]][old], y[old]).score(rows[["x"]][new], y[new])
    joined = make_pipeline(km.DomainContext(group="site"), SVC()).fit(rows[old], y[old])
    assert joined.score(rows[new], y[new]) > max(0.85, plain + 0.15)
    table = km.read_table(rows, group="site")
    np.testing.assert_array_equal(km.DomainContext().fit_transform(table)[:, 0], rows.x)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (km.SMMClassifier(loss="logistic", solver="libsvm"), [0, 1] * 3, "libsvm has no"),
        (km.SMMClassifier(class_weight={"b": 2}), [0, 1] * 3, "not one of the classes"),
        (km.SMMRegressor(epsilon=1), range(6), "no epsilon"),
        (km.SMMRegressor(), list("abcdef"), "needs numbers"),
        (km.SMMRegressor(C=[1, 2]), range(6), "2 values for 1"),
        (km.SMMRanker(), [1] * 6, "one label"),
        (km.OneClassSMM(nu=1), None, "between 0 and 1"),
        (km.SMMSearchCV(km.OneClassSMM()), None, "by its labels"),
        (km.DomainContext(), None, "column of groups"),
    ],
)
def test_mistakes_are_named(model, y, message):
    with pytest.raises(km.KmedistError, match=message):
        model.fit(np.arange(12.0).reshape(6, 2), y)


def test_labels_and_pairs_are_not_matched_to_the_wrong_bags():
    frame = pd.DataFrame({"bag": np.random.default_rng(0).permutation(20), "x": 0.0}).eval(
        "x = bag * 1.0"
    )
    bags, people = (
        km.read_bags(frame, bag="bag"),
        frame.sort_values("bag").set_index("bag").eval("p = x").eval("q = -x"),
    )
    model = km.SMMRegressor().fit(bags, people[["p", "q"]])
    np.testing.assert_allclose(model.predict(bags)[:, 0], frame.x, atol=0.5)
    assert (model.outputs_.tolist(), model.score(bags, people[["q", "p"]]) > 0.99) == (
        ["p", "q"],
        True,
    )
    with pytest.raises(km.KmedistError, match="positions or ids"):
        km.SMMRanker().fit(bags, pairs=[(1, 0), (2, 1)])


def test_probabilities_know_the_base_rates():
    y = np.repeat([0, 1, 2], [200, 140, 20])
    x = np.random.default_rng(0).normal(size=(720, 2))
    found = km.SMMClassifier().fit(x[:360], y).predict_proba(x[360:]).mean(axis=0)
    np.testing.assert_allclose(found, np.bincount(y) / 360, atol=0.06)
