"""The automatic SMMs. test_invariants.py has what they share with every estimator."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import kmedist as km
from kmedist.learn.stack import ridge_members
from kmedist.learn.stack.members import MEMBERS
from tests.reference import spread_bags


def noise(seed, n_bags, size=6):
    """Bags on a small grid, whose few distinct points make the views quick to fit."""
    return np.random.default_rng(seed).integers(0, 5, (n_bags, size, 2)).astype(float)


def shifted(seed, shifts):
    return noise(seed, len(shifts)) + np.asarray(shifts)[:, None, None]


def replicated(seed, n_subjects, n_replicates):
    """Bags that tell only which subject they are from, and those subjects."""
    subjects = np.repeat(np.arange(n_subjects), n_replicates)
    bags = noise(seed, n_subjects, size=12)[subjects]
    bags[:, 0] = noise(seed + 1, len(subjects), size=1)[:, 0]
    return bags, subjects


def test_several_classes_are_told_apart():
    bags = spread_bags(0, 60, classes=("c", "a", "b"))
    model = km.AutoSMMClassifier().fit(bags[:39])
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert model.score(bags[39:]) > 0.95
    likeliest = model.classes_[model.predict_proba(bags[39:]).argmax(axis=1)]
    np.testing.assert_array_equal(likeliest, model.predict(bags[39:]))
    assert model.views_["weight"].sum() == pytest.approx(1)
    assert model.views_["weight"].is_monotonic_decreasing


def test_each_output_is_fitted_as_if_alone_and_in_its_own_units():
    bags = noise(0, 70)
    y = pd.DataFrame({"mean": bags[:, :, 0].mean(axis=1), "spread": bags[:, :, 1].std(axis=1)})
    alone = km.AutoSMMRegressor().fit(bags[:50], y["spread"][:50].to_numpy())
    y["spread"] = 1e6 + 100 * y["spread"]
    both = km.AutoSMMRegressor().fit(bags[:50], y[:50])
    assert both.outputs_.tolist() == ["mean", "spread"]
    assert both.score(bags[50:], y[50:].to_numpy()) > 0.8
    predicted = (both.predict(bags[50:])[:, 1] - 1e6) / 100
    np.testing.assert_allclose(predicted, alone.predict(bags[50:]), atol=1e-6)


def test_point_weights_can_carry_the_whole_signal():
    rng = np.random.default_rng(0)
    shares = rng.uniform(0.1, 0.9, 40)
    weights = np.c_[shares, 1 - shares]
    bags = km.Bags.from_arrays([np.array([[0.0], [1.0]])] * 40, weights=list(weights))
    assert km.AutoSMMRegressor().fit(bags[:30], shares[:30]).score(bags[30:], shares[30:]) > 0.99


def test_bag_weights_set_the_mean_and_a_weight_of_zero_leaves_a_bag_out():
    bags = np.tile(noise(0, 10), (3, 1, 1))
    y = np.repeat([0.0, 1.0, 1e6], 10)
    weights = np.repeat([1.0, 3.0, 0.0], 10)
    model = km.AutoSMMRegressor().fit(bags, y, weights)
    np.testing.assert_allclose(model.predict(bags), 0.75, atol=1e-6)


def test_class_weights_act_as_bag_weights():
    y = (np.arange(60) % 5 == 0).astype(int)
    views = km.embed(noise(0, 60), features="views")
    new = noise(1, 40)
    by_bag = km.AutoSMMClassifier().fit(views, y, np.where(y, 4.0, 1.0)).predict_proba(new)
    for class_weight in ({1: 4.0}, "balanced"):
        by_class = km.AutoSMMClassifier(class_weight=class_weight).fit(views, y)
        np.testing.assert_allclose(by_class.predict_proba(new), by_bag, atol=1e-3)
    plain = km.AutoSMMClassifier().fit(views, y).predict_proba(new)
    assert by_bag[:, 1].mean() > plain[:, 1].mean() + 0.2


@pytest.mark.parametrize("largest_small_group", [64, 2], ids=["by formula", "by refitting"])
def test_groups_stay_whole_in_the_inner_splits(monkeypatch, largest_small_group):
    monkeypatch.setattr(ridge_members, "MAX_SMALL_GROUP", largest_small_group)
    bags, subjects = replicated(0, 24, 4)
    y = np.random.default_rng(0).normal(size=24)[subjects]
    views = km.embed(bags, features="views")
    parted = km.AutoSMMRegressor().fit(views, y, groups=np.arange(len(y)))
    whole = km.AutoSMMRegressor().fit(views, y, groups=subjects)
    assert parted.views_["loss"].min() < 0.2
    assert whole.views_["loss"].min() > 0.7
    assert np.ptp(whole.predict_interval(views[:1])) > 2.5 * y.std()


@pytest.mark.parametrize("n_replicates", [1, 3])
def test_shuffled_labels_score_at_chance(n_replicates):
    bags, subjects = replicated(0, 60, n_replicates)
    views = km.embed(bags, features="views")
    scores = []
    for seed in range(3):
        y = np.random.default_rng(seed).permutation(np.arange(60) % 2)[subjects]
        result = km.evaluate(km.AutoSMMClassifier(), views, y, groups=subjects, baselines=[])
        scores.append([result.metrics["roc_auc"], log_loss(y, result.predictions["probability_1"])])
    auroc, loss = np.mean(scores, axis=0)
    assert auroc == pytest.approx(0.5, abs=0.12)
    assert loss == pytest.approx(np.log(2), abs=0.06)


@pytest.mark.parametrize("n_columns", [2, 32])
def test_a_fold_does_not_see_its_own_labels(n_columns):
    bags = km.Bags.from_arrays(np.random.default_rng(1).normal(size=(30, 20, n_columns)))
    y = np.random.default_rng(0).normal(size=30)
    trains = [np.arange(20), np.arange(10, 30)]

    def predictions(labels):
        model = km.AutoSMMRegressor()
        labelled, outcome = model.label(bags, labels)
        learner = model.learner()
        trained = next(learner.fit_many(learner.represent(labelled), outcome, trains))
        return model.fitted_copy(trained).predict_interval(bags[20:], 0.5)

    np.testing.assert_allclose(
        predictions(np.r_[y[:20], 9 + 5 * y[20:]]), predictions(y), atol=1e-4
    )


@pytest.mark.parametrize("shares", [[0.8, 0.2], [0.4, 0.3, 0.3]])
def test_probabilities_are_calibrated(shares):
    y = np.random.default_rng(0).choice(len(shares), 1700, p=shares)
    bags = noise(1, 1700) + y[:, None, None] * (noise(2, 1700) > 0)
    probabilities = km.AutoSMMClassifier().fit(bags[:200], y[:200]).predict_proba(bags[200:])
    confidence = probabilities.max(axis=1)
    is_right = probabilities.argmax(axis=1) == y[200:]
    assert max(shares) + 0.05 < is_right.mean() < 0.98
    for rows in np.array_split(np.argsort(confidence), 3):
        assert confidence[rows].mean() == pytest.approx(is_right[rows].mean(), abs=0.06)


def test_intervals_cover_what_they_promise():
    rng = np.random.default_rng(1)
    bags = noise(0, 1700)
    y = bags.mean(axis=1) + [0.3, 2] * rng.standard_t(4, (1700, 2))
    intervals = km.AutoSMMRegressor().fit(bags[:200], y[:200]).predict_interval(bags[200:], 0.8)
    is_covered = (intervals[..., 0] <= y[200:]) & (y[200:] <= intervals[..., 1])
    # Three standard errors of a coverage that 200 bags calibrate.
    np.testing.assert_allclose(is_covered.mean(axis=0), 0.8, atol=0.085)


def test_gaussians_are_told_apart_by_their_correlation():
    rng = np.random.default_rng(0)
    y = np.arange(40) % 2
    covariances = np.tile(np.eye(2), (40, 1, 1))
    covariances[:, 0, 1] = covariances[:, 1, 0] = np.where(y, 0.6, -0.6)
    gaussians = km.Gaussians(rng.normal(scale=0.3, size=(40, 2)), covariances, labels=y)
    model = km.AutoSMMClassifier().fit(gaussians[:24])
    assert model.score(gaussians[24:]) == 1
    drawn = [rng.multivariate_normal([0, 0], covariance, 200) for covariance in covariances[:4]]
    assert model.score(drawn, y[:4]) == 1


def test_a_store_of_views_gives_the_model_that_the_bags_give(tmp_path):
    y = np.arange(20) % 2
    bags = km.Bags.from_arrays(list(shifted(0, y)), labels=y, groups=np.arange(20) // 4)
    km.embed(bags, features="views", store=tmp_path / "views")
    stored = km.load(tmp_path / "views")
    expected = km.AutoSMMClassifier().fit(bags).predict_proba(bags)
    model = km.AutoSMMClassifier().fit(stored)
    np.testing.assert_allclose(model.predict_proba(stored), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(bags), expected, atol=1e-5)
    with pytest.raises(km.KmedistError, match="another fitted"):
        model.predict(km.embed(bags[:5], features="views"))


def test_explain_ranks_planted_points_first_and_adds_up():
    y = np.arange(40) % 2
    bags = np.random.default_rng(0).normal(size=(40, 100, 3))
    bags[y == 1, :2, 0] += 5
    model = km.AutoSMMClassifier().fit(bags[:30], y[:30])
    explanation = model.explain(bags[31::2])
    points = explanation.points
    assert roc_auc_score(points["point"] < 2, points["score"]) > 0.95
    totals = points.groupby("id")["contribution"].sum()
    np.testing.assert_allclose(totals, model.decision_function(bags[31::2]), atol=1e-6)
    assert explanation.linearised
    assert "risk_bound" not in explanation.bags


def test_a_points_score_is_the_rate_at_which_its_weight_moves_the_bags(monkeypatch):
    # Those members give an average of their gradient.
    monkeypatch.delitem(MEMBERS, "relevance")
    rng = np.random.default_rng(0)
    bags = rng.normal(size=(30, 8, 2))
    views = km.embed(bags, features="views", dtype="float64")
    model = km.AutoSMMRegressor().fit(views, bags.std(axis=(1, 2)))
    # With an even count, the median would sit on a kink.
    bag = rng.normal(size=(7, 2))
    step = 1e-6
    moved = km.Bags.from_arrays([bag] * 7, weights=list((1 - step) / 7 + step * np.eye(7)))
    score = model.predict([bag])
    rates = (model.predict(moved) - score) / step
    np.testing.assert_allclose(model.explain([bag]).points["score"], score + rates, atol=1e-3)


@pytest.mark.parametrize(
    ("X", "y", "groups", "message"),
    [
        (noise(0, 2), [0, 1], None, "at least 3 bags"),
        (noise(0, 6), [1] * 6, None, "one class"),
        (noise(0, 6), [0, 1] * 3, ["a"] * 6, "in one group"),
    ],
)
def test_too_little_to_learn_from_is_named(X, y, groups, message):
    with pytest.raises(km.KmedistError, match=message):
        km.AutoSMMClassifier().fit(X, y, groups=groups)


def test_results_without_views_are_refused():
    bags = spread_bags(0, 6, 5)
    for result in (km.embed(bags, features=km.Nystrom(16)), km.gram(bags)):
        with pytest.raises(km.KmedistError, match="features='views'"):
            km.AutoSMMClassifier().fit(result)


def test_three_bags_give_no_certainty():
    bags = shifted(0, [0, 0, 9])
    model = km.AutoSMMClassifier().fit(bags, [0, 0, 1])
    assert model.predict_proba(bags).max() < 0.9
    with pytest.warns(km.KmedistWarning, match="Too few bags"):
        assert np.isinf(km.AutoSMMRegressor().fit(bags, [0, 0, 9]).predict_interval(bags)).all()


def test_a_constant_column_does_no_harm():
    y = np.arange(30) % 2
    bags = np.dstack([shifted(0, 3 * y), np.full((30, 6), 0.1)])
    assert km.AutoSMMClassifier().fit(bags[:20], y[:20]).score(bags[20:], y[20:]) == 1


@pytest.mark.filterwarnings("ignore:The new bags are unlike")
def test_constant_bags_or_labels_give_the_mean():
    y = np.arange(10.0)
    np.testing.assert_allclose(
        km.AutoSMMRegressor().fit(np.ones((10, 3, 2)), y).predict(noise(0, 4)), 4.5, atol=1e-6
    )
    np.testing.assert_allclose(
        km.AutoSMMRegressor().fit(noise(0, 10), np.full(10, 0.1)).predict(noise(1, 4)), 0.1
    )


def test_one_point_bags_are_rows():
    x = np.random.default_rng(0).uniform(-2, 2, (120, 2))
    y = np.sin(2 * x[:, 0]) + x[:, 1]
    assert km.AutoSMMRegressor().fit(x[:80], y[:80]).score(x[80:], y[80:]) > 0.95


def test_five_thousand_sparse_columns_take_little_memory():
    rng = np.random.default_rng(0)
    y = np.arange(30) % 2
    bags = (rng.random((30, 4, 5000)) < 0.01).astype(np.float32)
    bags[y == 1, :, :100] = rng.random((15, 4, 100)) < 0.5
    tracemalloc.start()
    try:
        model = km.AutoSMMClassifier().fit(bags[:20], y[:20])
        scores = model.decision_function(bags[20:])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert roc_auc_score(y[20:], scores) == 1
    assert peak < 200e6


@pytest.mark.parametrize("kind", [km.AutoSMMRegressor, km.SMMRegressor])
@pytest.mark.filterwarnings("ignore:The new bags are unlike")
def test_rounding_that_follows_the_order_of_rows_is_not_learned(kind):
    rng = np.random.default_rng(0)
    y = np.arange(20) % 2
    points = rng.normal(size=(300, 2))
    bags = [rng.permutation(points) if label else points for label in y]
    np.testing.assert_allclose(kind().fit(bags, y).predict(bags), 0.5, atol=1e-3)
