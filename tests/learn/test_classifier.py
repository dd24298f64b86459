from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.svm import SVC

import kmedist as km
from kmedist.compute.planning import Resources
from kmedist.store import scratch
from tests.reference import random_bags, rbf, slow_gram, spread_bags


@pytest.mark.parametrize("solver", ["libsvm", "distributed"])
@pytest.mark.parametrize("level2", [None, km.RBF(0.4)])
def test_scores_are_those_of_svc_on_the_exact_kernel(level2, solver):
    bags, y = random_bags(0, 70, d=2, most=15, weighted=True), np.arange(50) % 3 == 0
    # Smaller bags would show their rows, and so are no landmarks of level 2.
    bags = bags[bags.sizes >= 3][:50]
    gram = slow_gram(rbf(1.5), bags)
    if level2:
        gram = np.exp(-(np.add.outer(np.diag(gram), np.diag(gram)) - 2 * gram) / (2 * 0.4**2))
    expected = (
        SVC(kernel="precomputed", C=30, tol=1e-8)
        .fit(gram[:40, :40], y[:40])
        .decision_function(gram[40:, :40])
    )
    model = km.SMMClassifier(
        km.RBF(1.5), level2=level2, C=30, features="nystrom", solver=solver, tol=1e-5
    )
    np.testing.assert_allclose(
        model.fit(bags[:40], y[:40]).decision_function(bags[40:]), expected, atol=1e-2
    )
    assert model.solver_ == solver


@pytest.mark.parametrize(
    "classes", [("b", "a"), (False, True), (-1, 7, 3), ("x", "007", "7"), (1.0, 2.0)]
)
def test_any_labels_survive_fitting_and_saving(classes, tmp_path):
    train, test = spread_bags(0, classes=classes), spread_bags(1, classes=classes)
    model = km.SMMClassifier(km.RBF(), features=km.Nystrom(64)).fit(train)
    assert model.score(test) >= 0.95
    assert model.classes_.tolist() == sorted(classes)
    model.save(tmp_path / "model")
    loaded = km.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert (loaded.C_, loaded.duality_gap_, loaded.level2_) == (
        model.C_,
        model.duality_gap_,
        model.level2_,
    )
    np.testing.assert_array_equal(loaded.predict(test), model.predict(test), strict=True)
    np.testing.assert_array_equal(loaded.decision_function(test), model.decision_function(test))


def test_bag_weights_equal_repeats_and_zero_equals_leaving_out():
    bags, counts = spread_bags(0, size=5), np.arange(40) % 3
    model = km.SMMClassifier(km.RBF(2.0), level2=km.RBF(0.5), C=3, tol=1e-7)
    expected = clone(model).fit(bags[np.repeat(np.arange(40), counts)]).decision_function(bags)
    halves = spread_bags(0, size=5, bag_weights=counts / 2)
    for fitted in (
        clone(model).fit(bags, sample_weight=counts),
        clone(model).fit(halves, sample_weight=np.full(40, 2)),
    ):
        np.testing.assert_allclose(fitted.decision_function(bags), expected, atol=2e-3)


def test_cross_val_score_hands_fit_lazy_bags(tmp_path):
    class Watching(km.SMMClassifier):
        def fit(self, X, y):
            seen.append((type(X), dask.is_dask_collection(X.samples), len(X)))
            return super().fit(X, y)

    seen = []
    spread_bags(0).save(tmp_path / "bags")
    bags = km.load(tmp_path / "bags")
    assert cross_val_score(Watching(C=10), bags, bags.labels, cv=2).min() > 0.9
    assert seen == [(km.Bags, True, 20)] * 2


def test_grid_search_reaches_inside_the_kernel():
    bags = spread_bags(0)
    search = GridSearchCV(
        km.SMMClassifier(level2=None, C=10), {"kernel__lengthscale": [100.0, 2.0]}, cv=2
    )
    assert search.fit(bags, bags.labels).best_estimator_.kernel_ == km.RBF(2.0)


@pytest.mark.filterwarnings("ignore:The new bags are unlike")
def test_every_kind_of_input_gives_the_same_scores():
    bags = spread_bags(0)
    model = km.SMMClassifier().fit(list(bags), bags.labels)
    for other in (bags, km.embed(bags, like=model), np.stack(list(bags))):
        np.testing.assert_allclose(
            model.decision_function(other), model.decision_function(list(bags)), atol=1e-6
        )
    table = pd.DataFrame(bags[0], columns=["u", "v"])
    np.testing.assert_array_equal(model.predict(table), model.predict(list(bags[0][:, None])))


def test_automatic_c_follows_the_scale_of_the_features():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    y = x[:, 0] + rng.normal(size=200) > 0
    small, large = (
        km.SMMClassifier("linear", level2=None).fit(x * scale, y) for scale in (1, 1000)
    )
    assert pytest.approx(large.C_ * 1e6) == small.C_


@pytest.mark.parametrize("level2", [None, "rbf"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_matrix_that_does_not_fit_streams_from_zarr(
    stored, level2, tmp_path, monkeypatch, small_chunks
):
    bags, model = (
        spread_bags(0),
        km.SMMClassifier(level2=level2, C=5, solver="distributed", tol=1e-7),
    )
    expected = clone(model).fit(bags).decision_function(bags)
    roomy, spills, spilled = Resources.current(), [], scratch.StoreWriter
    monkeypatch.setattr(Resources, "current", lambda: replace(roomy, spare_bytes=1))
    monkeypatch.setattr("kmedist.solvers.matrix._ONE_TASK_BYTES", 0)
    monkeypatch.setattr(
        scratch,
        "StoreWriter",
        lambda *args, **options: spills.append(args) or spilled(*args, **options),
    )
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        model.fit(km.embed(bags, store=tmp_path / "embeddings") if stored else bags)
    np.testing.assert_allclose(model.decision_function(bags), expected, atol=1e-3)
    assert len(spills) == (not stored) + (level2 is not None)
    assert [path.name for path in tmp_path.iterdir()] == ["embeddings"] * stored


def test_stopping_short_warns():
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        model = km.SMMClassifier(C=100, solver="distributed", max_iter=1).fit(
            spread_bags(0, size=3)
        )
    assert model.duality_gap_ > model.tol


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({}, {"y": ["a"] * 40}, "only one class, 'a'"),
        ({}, {"sample_weight": np.arange(40) % 2}, "only one class, 'wide'"),
        ({}, {"y": np.arange(40) / 7}, "continuous"),
        ({}, {"y": [0, 1]}, "40 bags"),
        ({}, {"sample_weight": -np.ones(40)}, "negative"),
        ({"C": 0}, {}, "positive"),
        ({"solver": "sgd"}, {}, "solver"),
        ({"loss": "huber"}, {}, "loss"),
        ({"kernel": "cosine"}, {}, "no kernel named"),
        ({"level2": None, "level2_features": "random"}, {}, "needs no feature map"),
    ],
)
def test_bad_fits_are_refused(params, arguments, message):
    with pytest.raises(km.KmedistError, match=message):
        km.SMMClassifier(**params).fit(spread_bags(0), **arguments)


def test_bad_predictions_are_refused():
    bags = spread_bags(0)
    with pytest.raises(NotFittedError):
        km.SMMClassifier().predict(bags)
    model = km.SMMClassifier(C=1, features="random").fit(bags)
    for data, message in [
        (km.Bags(bags.samples, bags.offsets, columns=["u", "w"]), "lacks 'v' and also has 'w'"),
        ([np.ones((3, 5))], "X has 5 features"),
        (km.gram(bags), "Gram matrix"),
        (km.embed(bags, features="random", random_state=1), "another fitted kernel or feature map"),
        ("cells.csv", "read_bags"),
    ]:
        with pytest.raises(km.KmedistError, match=message):
            model.predict(data)


def test_automatic_c_does_not_overlook_a_rare_class():
    rng, y = np.random.default_rng(0), np.arange(6000) < 4
    bags = list(rng.normal(size=(6000, 10, 2)) + 3 * y[:, None, None])
    assert (
        km.SMMClassifier(level2=None, features=km.Nystrom(32)).fit(bags, y).predict(bags[:4]).all()
    )


def test_one_wild_value_does_not_hide_its_column():
    bags = spread_bags(0)
    samples = bags.samples.copy()
    samples[0, 0] = -9999
    clean, wild = (
        km.embed(km.Bags(each, bags.offsets)).kernel.lengthscale for each in (bags.samples, samples)
    )
    np.testing.assert_allclose(wild, clean, rtol=0.2)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"level2": km.RBF(1e-6)}, "diagonal"),
        ({"level2": km.RBF(0.1), "level2_features": km.Nystrom(1)}, "off the exact"),
    ],
)
def test_a_poor_level_2_warns(params, message):
    with pytest.warns(km.KmedistWarning, match=message):
        km.SMMClassifier(C=1, **params).fit(spread_bags(0, size=8))


def test_labels_of_another_type_are_not_scored_as_wrong():
    bags = spread_bags(0, classes=(0, 1))
    with pytest.raises(km.KmedistError, match="text"):
        km.SMMClassifier(C=1).fit(bags).score(bags, bags.labels.astype(str))
