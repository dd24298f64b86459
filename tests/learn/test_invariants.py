"""What every estimator promises."""

import pickle

import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import kmedist as km
from tests.learn.estimators import AUTOMATIC_KINDS, ESTIMATORS, MACHINE_KINDS, labels_for

rng = np.random.default_rng(0)
SPREADS = rng.uniform(0.5, 2, 40)
ARRAYS = [rng.normal(scale=spread, size=(rng.integers(8, 16), 2)) for spread in SPREADS]
NEW = [rng.normal(scale=spread, size=(9, 2)) for spread in SPREADS[:8]]
LEVELS = np.digitize(SPREADS, [1, 1.5])
FITTED_MAP = km.embed(
    ARRAYS, kernel=km.RBF(1.5), features=km.RandomFeatures(128), dtype="float64"
).features

OPTIONS = {
    "SMMClassifier": {"C": 3},
    "SMMRegressor": {"C": 3},
    "SMMRanker": {"C": 0.3},
    "OneClassSMM": {"nu": 0.23},
}
# Each kind of class weight goes with one of the classifier's losses.
CLASS_WEIGHTS = {"squared_hinge": "balanced", "logistic": {2: 3.0}}


def machine(kind, loss):
    model = kind(**OPTIONS[kind.__name__])
    if kind is km.SMMClassifier:
        model.set_params(class_weight=CLASS_WEIGHTS.get(loss))
    return model if loss == model.loss else model.set_params(loss=loss)


MACHINES = {
    f"{kind.__name__} {loss}": machine(kind, loss)
    for kind in MACHINE_KINDS
    for loss in kind.loss_names()
}


@pytest.fixture(params=[None, FITTED_MAP], ids=["exact", "features"])
def features(request):
    return request.param


@pytest.fixture(params=MACHINES)
def model(request, features):
    fixed = {
        "kernel": km.RBF(1.5),
        "level2": km.RBF(0.4),
        "features": features,
        "dtype": "float64",
        "tol": 1e-9,
    }
    return clone(MACHINES[request.param]).set_params(**fixed)


def scores(model):
    # A threshold is set on folds, where a bag's repeats can part but its weight cannot.
    method = next(
        name for name in ("score_samples", "decision_function", "predict") if hasattr(model, name)
    )
    return getattr(model, method)(NEW)


def test_order_and_repeats_do_not_matter(model):
    counts = np.random.default_rng(1).integers(0, 3, 40)
    point_counts = [np.arange(len(each)) % 3 + 1 for each in ARRAYS]
    weighted = clone(model).fit(km.Bags.from_arrays(ARRAYS, weights=point_counts), LEVELS, counts)
    order = np.random.default_rng(2).permutation(np.repeat(np.arange(40), counts))
    repeated = [np.repeat(ARRAYS[i], point_counts[i], axis=0)[::-1] for i in order]
    np.testing.assert_allclose(
        scores(model.fit(repeated, LEVELS[order])), scores(weighted), atol=2e-3
    )


# To a detector, a repeated point makes a larger sample, which it expects to be less noisy.
@pytest.mark.parametrize(
    "kind", [kind for kind in AUTOMATIC_KINDS if kind is not km.AutoOneClassSMM]
)
def test_order_and_repeated_points_do_not_matter_to_given_views(kind):
    # The views' landmarks are drawn from the points, so they are fitted once for both.
    point_counts = [np.arange(len(points)) % 3 + 1 for points in ARRAYS]
    bags = km.Bags.from_arrays(ARRAYS, weights=point_counts)
    views = km.embed(bags, features="views", dtype="float64")
    order = np.random.default_rng(2).permutation(40)
    repeated = [np.repeat(ARRAYS[i], point_counts[i], axis=0)[::-1] for i in order]
    reordered = kind().fit(km.embed(repeated, like=views), labels_for(kind(), LEVELS[order]))
    np.testing.assert_allclose(
        scores(reordered), scores(kind().fit(views, labels_for(kind(), LEVELS))), atol=2e-3
    )


@pytest.mark.parametrize("kind", AUTOMATIC_KINDS)
def test_chunks_do_not_matter(kind, small_chunks):
    bags = km.Bags.from_arrays(ARRAYS)
    chunked = km.Bags(da.from_array(np.asarray(bags.samples), (37, 1)), bags.offsets)
    expected = scores(kind().fit(bags, labels_for(kind(), LEVELS)))
    np.testing.assert_allclose(
        scores(kind().fit(chunked, labels_for(kind(), LEVELS))), expected, atol=2e-3
    )


def test_a_saved_model_is_the_same(model, tmp_path):
    model.fit(ARRAYS, LEVELS).save(tmp_path / "model")
    assert_same_model(km.load(tmp_path / "model"), model)


@pytest.mark.parametrize("kind", AUTOMATIC_KINDS)
def test_a_saved_or_pickled_automatic_model_is_the_same(kind, tmp_path):
    model = kind().fit(ARRAYS, labels_for(kind(), LEVELS))
    model.save(tmp_path / "model")
    for copy in (km.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_same_model(copy, model)
        assert copy.views_.equals(model.views_)


def assert_same_model(loaded, model):
    assert loaded.get_params() == model.get_params()
    for method in ("predict", "decision_function", "predict_proba", "predict_interval"):
        if hasattr(model, method):
            np.testing.assert_array_equal(getattr(loaded, method)(NEW), getattr(model, method)(NEW))
    assert loaded.explain(NEW).points.equals(model.explain(NEW).points)


def test_transformers_are_saved_and_ignore_order(tmp_path):
    table = np.c_[np.repeat(np.arange(40), [len(each) for each in ARRAYS]), np.concatenate(ARRAYS)]
    for name, model, data in (
        ("a", km.MeanEmbedding(), ARRAYS),
        ("b", km.DomainContext(group=0), table),
    ):
        model.fit(data).save(tmp_path / name)
        np.testing.assert_allclose(
            km.load(tmp_path / name).transform(data[::-1])[::-1], model.transform(data), atol=1e-3
        )


@pytest.mark.parametrize("kind", MACHINE_KINDS)
def test_bags_go_through_scikit_learn(kind):
    bags, model = km.Bags.from_arrays(ARRAYS), machine(kind, kind().loss)
    y, scoring = (
        (np.where(LEVELS < 2, 1, -1), "roc_auc") if kind is km.OneClassSMM else (LEVELS, None)
    )
    search = GridSearchCV(model, {"kernel__lengthscale": [1.0, 2.0]}, cv=2, scoring=scoring).fit(
        bags, y
    )
    piped = make_pipeline(clone(model).set_params(**search.best_params_))
    assert cross_val_score(piped, bags, y, cv=2, scoring=scoring).mean() == pytest.approx(
        search.best_score_
    )


def test_the_embedding_feeds_any_estimator():
    pipeline = make_pipeline(km.MeanEmbedding(), Ridge(0.1))
    assert cross_val_score(pipeline, km.Bags.from_arrays(ARRAYS), SPREADS, cv=3).mean() > 0.5


CHECKED_WITH = {
    "SMMClassifier": {"C": 10},
    "SMMRegressor": {"C": 10},
    "SMMRanker": {"C": 1},
    "ConditionalEmbedding": {"kernel": "rbf"},
    "DomainContext": {"group": 0},
    "SMMSearchCV": {"estimator": km.SMMClassifier(), "param_grid": {"C": [1, 10]}, "cv": 2},
}


def exemptions(estimator):
    if hasattr(estimator, "predict_proba"):
        reason = (
            "Probabilities come from folds, where a bag's repeats can part but its weight cannot."
        )
        return {"check_sample_weight_equivalence_on_dense_data": reason}
    if isinstance(estimator, km.OneClassSMM | km.AutoOneClassSMM):
        reason = "The threshold is set on held-out bags, so it flags a share of new bags only."
        checks = (
            "check_sample_weight_equivalence_on_dense_data",
            "check_outliers_fit_predict",
            "check_outliers_train",
        )
        return dict.fromkeys(checks, reason)
    if isinstance(estimator, km.ConditionalEmbedding | km.AutoSMMRegressor):
        reason = (
            "Settings are chosen on folds, where a row's repeats can part but its weight cannot."
        )
        return {"check_sample_weight_equivalence_on_dense_data": reason}
    if isinstance(estimator, km.DomainContext):
        return {
            "check_dtype_object": "It puts a dict in the group column, which need not hold numbers."
        }
    return {}


@pytest.mark.filterwarnings("ignore::kmedist.KmedistWarning")
@parametrize_with_checks(
    [
        kind(**CHECKED_WITH.get(name, {}))
        for name, kind in ESTIMATORS.items()
        # The checks have no censored labels. The ranker's stack is the regressor's, which is slow.
        if name not in ("AutoSMMSurvival", "AutoSMMRanker")
    ],
    expected_failed_checks=exemptions,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
