"""The permutation test: what it permutes, what it repeats, and what it computes only once."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import kmedist as km
from kmedist.learn.kernel_machine import routes
from kmedist.learn.learner import cross_predict
from kmedist.learn.permutation import partial_test, pvalue
from kmedist.learn.permutation.pvalue import exchange_within_folds
from kmedist.learn.splits.folds import assign_folds
from kmedist.learn.splits.repeats import Repeat
from kmedist.learn.stack import learner as stack
from kmedist.learn.stack import members
from tests.reference import spread_bags


def orders(labels, groups, folds, count=30):
    groups = np.arange(len(labels)) if groups is None else groups
    exchange = exchange_within_folds(labels, groups, Repeat.from_folds(folds), are_classes=True)
    rng = np.random.default_rng(0)
    return [exchange.draw(rng) for _ in range(count)]


def test_whole_groups_exchange_labels_within_their_fold():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(12), np.arange(12) % 3 + 1))
    labels = np.array(["a", "b"], object)[groups % 2]
    folds = groups // 6
    drawn = orders(labels, groups, folds)
    for order in drawn:
        assert (folds[order] == folds).all()
        donors = pd.Series(groups[order]).groupby(groups).unique()
        assert sorted(np.concatenate(donors.tolist())) == list(range(12))
    assert len({tuple(labels[order]) for order in drawn}) > 20


def test_paired_bags_stay_one_of_each():
    groups = np.arange(16) // 2
    labels = np.arange(16) % 2
    drawn = [labels[order] for order in orders(labels, groups, groups % 2)]
    assert all((np.bincount(groups, each) == 1).all() for each in drawn)
    assert len({tuple(each) for each in drawn}) > 20


def test_folds_of_one_label_exchange_theirs_whole():
    folds = np.arange(18) // 3
    drawn = [(folds % 2)[order] for order in orders(folds % 2, None, folds)]
    assert all(set(np.bincount(folds, each)) == {0, 3} for each in drawn)
    assert len({tuple(each) for each in drawn}) > 10


@pytest.mark.parametrize(
    "model", [km.AutoSMMClassifier(), km.AutoSMMRegressor(covariates=["age"])], ids=repr
)
def test_refitting_together_gives_what_each_order_would_alone(model, monkeypatch):
    monkeypatch.setattr(pvalue, "_MAX_RESIDUALS", 2 * 36 * 3)
    # Orders that are fitted together share their inner folds, which then follow no one's classes.
    monkeypatch.setattr(
        members, "assign_folds", lambda codes, *rest: assign_folds(0 * codes, *rest)
    )
    meta = pd.DataFrame({"age": np.sin(np.arange(36))})
    bags = spread_bags(0, 36, size=4, classes=(0, 1, 2), groups=np.arange(36) % 18, meta=meta)
    repeat = Repeat.from_folds(assign_folds(bags.labels, bags.groups, 2, 0))
    learner = model.learner()
    features = learner.represent(bags)
    outcome = model.outcome_type.from_bags(bags)
    assert learner.can_batch(outcome)
    drawn = orders(bags.labels, bags.groups, repeat.folds, 3)
    for order, outputs in pvalue.Refitting(learner, features).outputs_of_orders(
        outcome, repeat, drawn
    ):
        [alone] = cross_predict(learner, features, outcome.permuted(order), [repeat]).outputs
        if hasattr(model, "predict_interval"):
            np.testing.assert_allclose(outputs["scores"], alone["scores"], atol=1e-6)
            continue
        # Calibration only stretches and shifts each fold's scores.
        for fold in (repeat.folds == 0, repeat.folds == 1):
            for ours, theirs in zip(
                outputs["scores"][fold].T, alone["scores"][fold].T, strict=True
            ):
                assert np.corrcoef(ours, theirs)[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "module", "function", "n_calls"),
    [
        (km.AutoSMMClassifier(), stack, "embed_bags", 1),
        (km.AutoSMMClassifier(class_weight="balanced"), stack, "embed_bags", 1),
        (km.SMMClassifier(C=1, calibrate=False), routes, "embed_bags", 1),
        (km.SMMRanker(C=1), routes, "embed_bags", 1),
        (km.OneClassSMM(), routes, "embed_bags", 1),
        (
            km.SMMSearchCV(km.SMMClassifier(C=1), {"kernel_scale": [1, 2]}, cv=2),
            routes,
            "embed_bags",
            2,
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_signal_gets_the_least_pvalue_from_one_embedding(
    model, module, function, n_calls, monkeypatch
):
    calls = []
    original = getattr(module, function)

    def counting(*arguments, **options):
        calls.append(function)
        return original(*arguments, **options)

    monkeypatch.setattr(module, function, counting)
    y = (np.arange(32) % 4 == 0).astype(int)
    bags = np.random.default_rng(0).integers(0, 3, (32, 6, 2)) + 4.0 * y[:, None, None]
    assert km.evaluate(model, bags, y, folds=2, baselines=[], n_permutations=4).pvalue == 0.2
    assert len(calls) == n_calls


def test_replicates_do_not_make_noise_significant():
    groups = np.repeat(np.arange(16), 8)
    model = LogisticRegression().fit([[0.0], [1.0]], [0, 1])
    pvalues = []
    for seed in range(40):
        x = np.random.default_rng(seed).normal(size=(16, 1))[groups]
        options = {"folds": "prefit", "n_permutations": 19, "random_state": seed}
        pvalues.append(km.evaluate(model, x, groups % 2, groups=groups, **options).pvalue)
    assert np.mean(np.less_equal(pvalues, 0.1)) <= 0.2
    assert np.mean(pvalues) == pytest.approx(0.525, abs=0.12)


@pytest.mark.parametrize(("signal", "least", "most"), [(1, 0.05, 0.05), (0, 0.35, 0.7)])
def test_responses_that_vary_within_groups_of_any_size_are_exchanged(signal, least, most):
    groups = np.repeat(np.arange(12), np.arange(12) + 2)
    model = LinearRegression().fit([[0.0], [1.0]], [0, 1])
    pvalues = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        levels, others = rng.normal(size=(2, 12))[:, groups]
        x = (levels if signal else others)[:, None]
        y = levels + rng.normal(0, 0.01, len(groups))
        result = km.evaluate(model, x, y, groups=groups, folds="prefit", n_permutations=19)
        pvalues.append(result.pvalue)
    assert least <= round(np.mean(pvalues), 6) <= most


def test_another_estimator_is_refitted_to_the_permuted_labels():
    learned = []

    class Recording(LogisticRegression):
        def fit(self, X, y):
            learned.append(tuple(y))
            return super().fit(X, y)

    y = np.arange(40) % 2
    result = km.evaluate(Recording(), y[:, None] * 1.0, y, folds=2, baselines=[], n_permutations=9)
    assert result.pvalue == 0.1
    assert len(set(learned)) == 20
    assert km.evaluate(Recording(), y[:, None] * 1.0, y, baselines=[]).pvalue is None


@pytest.mark.parametrize("model", [km.AutoSMMClassifier, km.AutoSMMRegressor])
def test_with_covariates_the_pvalue_is_for_what_the_points_add(model):
    rng = np.random.default_rng(0)
    meta = pd.DataFrame({"age": rng.normal(size=60), "batch": rng.choice(["a", "b"], 60)})
    risk = np.where(meta["batch"] == "a", meta["age"] + 1, -meta["age"] - 1)
    own = rng.normal(size=60)
    y = risk + own > 0 if model is km.AutoSMMClassifier else risk + own
    null, planted = (
        km.Bags.from_arrays(rng.normal(0, 0.1, (60, 4, 1)) + x[:, None, None], labels=y, meta=meta)
        for x in (risk, risk + 3 * own)
    )
    model = model(covariates=["age", "batch"])
    options = {"baselines": [], "n_permutations": 19}
    result = km.evaluate(model, null, folds=2, **options)
    assert result.pvalue > 0.1
    assert "for what the points add" in repr(result)
    assert km.evaluate(model, planted, folds=2, **options).pvalue == 0.05
    model.fit(planted[:30])
    assert km.evaluate(model, null[30:], folds="prefit", **options).pvalue > 0.1
    assert km.evaluate(model, planted[30:], folds="prefit", **options).pvalue == 0.05


def test_a_sample_of_many_bags_is_tested_in_whole_pairs(monkeypatch):
    monkeypatch.setattr(partial_test, "MAX_UNITS", 40)
    rng = np.random.default_rng(0)
    pair, ill = np.divmod(np.arange(120), 2)
    meta = pd.DataFrame({"pair": pair, "age": rng.normal(size=120)})
    points = rng.normal(size=(120, 4, 1)) + 3 * ill[:, None, None]
    bags = km.Bags.from_arrays(points, labels=ill, meta=meta)
    model = km.AutoSMMClassifier(covariates=["pair", "age"])
    assert km.evaluate(model, bags, folds=2, baselines=[], n_permutations=19).pvalue == 0.05


def windows(x, y):
    days = (np.datetime64("2020-01-01") + np.arange(len(x))).astype(str)
    return km.Bags(x[:, None], np.arange(len(x) + 1), labels=y, ids=days)


def on_means(model):
    return make_pipeline(FunctionTransformer(lambda bags: np.mean(list(bags), axis=1)), model)


def test_windows_of_unrelated_random_walks_hold_the_level():
    model = on_means(LinearRegression()).fit([[[0.0]], [[1.0]]], [0, 1])
    pvalues = []
    for seed in range(20):
        x, y = np.random.default_rng(seed).normal(size=(2, 80)).cumsum(axis=1)
        pvalues.append(km.evaluate(model, windows(x, y), folds="prefit", n_permutations=19).pvalue)
    assert np.sum(np.less_equal(pvalues, 0.05)) <= 2
    assert np.mean(pvalues) == pytest.approx(0.525, abs=0.15)


@pytest.mark.parametrize("model", [LinearRegression(), LogisticRegression()], ids=repr)
def test_windows_that_follow_their_label_are_found(model):
    rng = np.random.default_rng(0)
    y = np.arange(80) // 10 % 2 if hasattr(model, "C") else rng.normal(size=80).cumsum()
    bags = windows(y + rng.normal(0, 0.3, 80), y)
    assert km.evaluate(on_means(model), bags, baselines=[], n_permutations=19).pvalue == 0.05


def test_subjects_that_are_left_out_in_turn_exchange_their_responses_whole():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(8), 3)
    x = rng.normal(size=(8, 1))[subject]
    y = x[:, 0] + rng.normal(0, 0.1, 24)
    options = {"groups": subject, "folds": LeaveOneGroupOut(), "baselines": []}
    assert km.evaluate(LinearRegression(), x, y, n_permutations=19, **options).pvalue == 0.05
