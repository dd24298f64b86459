"""On one-point bags, each machine is its scikit-learn twin."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR, LinearSVC, OneClassSVM

import kmedist as km
from kmedist.kernels.features.nystrom import whitening
from kmedist.solvers import matrix, terms

rng = np.random.default_rng(0)
X, NEW, WEIGHTS = rng.normal(size=(120, 3)), rng.normal(size=(30, 3)), rng.uniform(0.5, 2, 120)
Y = 50 + 7 * (np.sin(X[:, 0]) + X[:, 1] ** 2 + 0.3 * rng.normal(size=120))
CLASSES = (np.median(Y) + 2 < Y).astype(int)
# Explicit features of the RBF kernel, for the linear twins.
_values, _vectors = np.linalg.eigh(rbf_kernel(X, gamma=0.4))
F, F_NEW = (rbf_kernel(each, X, gamma=0.4) @ _vectors / np.sqrt(_values) for each in (X, NEW))


def spanning(rows):
    """Make Nyström features that are exact on these rows, which no fit takes as landmarks."""
    kernel = km.RBF.from_gamma(0.4)
    arrays = {"landmarks": rows, "whitening": whitening(kernel(rows, rows), 1e-14)}
    return km.Nystrom(len(rows)).with_fitted_state(kernel, "float64", **arrays)


ROUTES = {
    "exact": {"features": None},
    "exact, distributed": {"features": None, "solver": "distributed"},
    "features": {"features": spanning(X)},
    "features, distributed": {"features": spanning(X), "solver": "distributed"},
}


@pytest.fixture(params=ROUTES)
def options(request, monkeypatch):
    monkeypatch.setattr(matrix, "_ONE_TASK_BYTES", 0)
    return ROUTES[request.param] | {
        "kernel": km.RBF.from_gamma(0.4),
        "level2": None,
        "dtype": "float64",
        "tol": 1e-9,
    }


def test_svc_with_class_weights(options):
    ours = km.SMMClassifier(C=3, class_weight={0: 0.5, 1: 2}, **options).fit(X, CLASSES, WEIGHTS)
    twin = SVC(C=3, gamma=0.4, class_weight={0: 0.5, 1: 2}, tol=1e-8).fit(X, CLASSES, WEIGHTS)
    np.testing.assert_allclose(ours.decision_function(NEW), twin.decision_function(NEW), atol=2e-3)


def test_logistic_regression(options):
    ours = km.SMMClassifier(C=3, loss="logistic", class_weight="balanced", **options).fit(
        X, CLASSES
    )
    twin = LogisticRegression(
        C=3, class_weight="balanced", solver="newton-cholesky", tol=1e-10
    ).fit(F, CLASSES)
    np.testing.assert_allclose(ours.predict_proba(NEW), twin.predict_proba(F_NEW), atol=1e-5)


def test_squared_hinge(options):
    ours = km.SMMClassifier(C=3, loss="squared_hinge", **options).fit(X, CLASSES, WEIGHTS)
    # A large scaling all but frees liblinear's intercept of its penalty.
    twin = LinearSVC(C=3, dual=False, intercept_scaling=100, tol=1e-12).fit(F, CLASSES, WEIGHTS)
    np.testing.assert_allclose(
        ours.decision_function(NEW), twin.decision_function(F_NEW), atol=2e-3
    )


def test_ridge_with_two_outputs(options):
    both = np.c_[Y, -1e3 * X[:, 2]]
    ours = km.SMMRegressor(C=[5, 0.5], **options).fit(X, both, WEIGHTS)
    twin = Ridge(alpha=np.array([0.1, 1])).fit(F, both, WEIGHTS)
    np.testing.assert_allclose(ours.predict(NEW), twin.predict(F_NEW), rtol=1e-5)


def test_svr(options):
    ours = km.SMMRegressor(C=20, loss="epsilon_insensitive", epsilon=1.5, **options).fit(
        X, Y, WEIGHTS
    )
    twin = SVR(C=20, epsilon=1.5, gamma=0.4, tol=1e-8).fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(ours.predict(NEW), twin.predict(NEW), atol=0.01)


def test_one_class(options):
    ours = km.OneClassSMM(nu=0.2, **options).fit(X, sample_weight=WEIGHTS)
    twin = OneClassSVM(nu=0.2, gamma=0.4, tol=1e-8).fit(X, sample_weight=WEIGHTS)
    np.testing.assert_allclose(ours.decision_function(NEW), twin.decision_function(NEW), atol=2e-3)
    np.testing.assert_allclose(ours.score_samples(NEW), twin.score_samples(NEW), atol=2e-3)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("features", [None, spanning(X[:40])])
def test_the_ranker_is_an_svm_on_differences(features, sampled, monkeypatch):
    monkeypatch.setattr(matrix, "_ONE_TASK_BYTES", 0)
    if sampled:
        monkeypatch.setattr(terms, "_CURVED_ROWS_PER_FEATURE", 1)
        monkeypatch.setattr(terms, "_MIN_FEATURES", 78)
    x, y = X[:40], Y[:40].round()
    options = {
        "kernel": km.RBF.from_gamma(0.4),
        "level2": None,
        "dtype": "float64",
        "tol": 1e-6,
        "max_iter": 3000,
    }
    ours = km.SMMRanker(C=0.05, features=features, **options).fit(x, y)
    high, low = np.nonzero(y[:, None] > y)
    differences = F[high] - F[low]
    twin = SVC(kernel="linear", C=0.025, tol=1e-7).fit(
        np.r_[differences, -differences], np.repeat([1, 0], len(high))
    )
    expected = (F_NEW - F[:40].mean(axis=0)) @ twin.coef_[0]
    np.testing.assert_allclose(ours.predict(NEW), expected, atol=0.01)
    from_pairs = km.SMMRanker(C=0.05, features=features, **options).fit(x, pairs=np.c_[high, low])
    np.testing.assert_allclose(from_pairs.predict(NEW), expected, atol=0.01)
