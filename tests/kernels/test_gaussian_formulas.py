from itertools import product

import dask.array as da
import numpy as np
import pytest

import kmedist as km
from tests.kernels.built_in import built_in_kernels, plain_kernel
from tests.reference import assert_close, random_bags, slow_gram

KERNELS = [
    (kernel, plain_kernel(kernel))
    for kernel in built_in_kernels([1.3, 2.0])
    if kernel.has_gaussian_formula
]
FORMS = ["spherical", "diagonal", "full"]


def gaussians(seed, form, m=3, **options):
    """The first covariance is singular; full ones do not commute."""
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(m, 2, 2)) * 0.6
    roots[0, :, 0] = 0
    variances = rng.random((m, 2))
    variances[0, 0] = 0
    covariances = {
        "spherical": variances[:, 0],
        "diagonal": variances,
        "full": roots @ roots.transpose(0, 2, 1),
    }
    return km.Gaussians(rng.normal(size=(m, 2)), covariances[form], **options)


def quadrature(data, order=30):
    """Each Gaussian as a bag of Gauss–Hermite nodes."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    grid, arrays = np.array(list(product(nodes, nodes))), []
    for mean, covariance in data:
        values, vectors = np.linalg.eigh(
            covariance if np.ndim(covariance) == 2 else np.eye(2) * covariance
        )
        arrays.append(mean + grid * np.sqrt(np.maximum(values, 0)) @ vectors.T)
    return km.Bags.from_arrays(arrays, weights=[np.outer(weights, weights).ravel()] * len(arrays))


@pytest.mark.parametrize(("kernel", "plain"), KERNELS)
@pytest.mark.parametrize("form", FORMS)
def test_closed_forms_agree_with_quadrature(kernel, plain, form):
    ours, bags = gaussians(0, form), random_bags(0, 4, d=2, weighted=True)
    points = km.Bags(bags[0], np.arange(len(bags[0]) + 1))
    # Four nodes are exact for polynomials up to degree 7.
    order = 30 if kernel.has_lengthscale else 4
    nodes = quadrature(ours, order)
    for other in (None, *(gaussians(1, other_form) for other_form in FORMS), bags, points):
        other_nodes = quadrature(other, order) if isinstance(other, km.Gaussians) else other
        expected = slow_gram(plain, nodes, other_nodes)
        found = km.gram(ours, other, kernel=kernel, dtype="float64").values.compute()
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)
    assert_close(
        km.gram(points, ours, kernel=kernel, dtype="float64").values.compute(), found.T, "float64"
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("features", [km.RandomFeatures(32), km.Nystrom(12)])
def test_features_are_the_means_of_the_points_features(form, features):
    data = gaussians(0, form)
    embeddings = km.embed(data, kernel=km.RBF([1.5, 3.0]), features=features, dtype="float64")
    np.testing.assert_allclose(
        embeddings.values, km.embed(quadrature(data, 50), like=embeddings).values, atol=1e-9
    )
    assert embeddings.error < 0.1


def test_kernels_without_a_formula_work_through_random_features():
    data = gaussians(0, "full")[1:]
    expected = km.gram(quadrature(data, 60), kernel=km.Matern(2.0)).values.compute()
    found = km.gram(data, kernel=km.Matern(2.0), features="auto")
    np.testing.assert_allclose(found.values, expected, atol=5e-3)
    assert 0 < found.error < 5e-3


def test_the_trace_term_is_only_on_the_diagonal_and_off_by_default():
    data = gaussians(0, "full")[[2, 0, 1]]
    plain, traced = (
        km.gram(data, kernel="linear", trace=each).values.compute() for each in (False, True)
    )
    assert_close(plain, data.means @ data.means.T, "float64")
    assert_close(traced - plain, np.diag(np.trace(data.covariances, axis1=1, axis2=2)), "float64")


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_gaussians_fitted_to_bags(form, chunked, tmp_path):
    options = {"most": 200, "weighted": True, "shift": 1e6, "labels": np.arange(12)}
    plain, order = random_bags(0, **options), [5, 0, 7]
    km.Gaussians.from_bags(random_bags(0, chunked=chunked, **options)[order], covariance=form).save(
        tmp_path / "store"
    )
    fitted = km.load(tmp_path / "store")
    assert fitted.labels.tolist() == order
    for (mean, covariance), row in zip(fitted, order, strict=True):
        weights = plain[[row]].weights
        full = np.cov(plain[row].T, aweights=weights, ddof=0)
        np.testing.assert_allclose(mean, weights @ plain[row], rtol=1e-13)
        expected = {"full": full, "diagonal": np.diag(full), "spherical": np.diag(full).mean()}[
            form
        ]
        np.testing.assert_allclose(covariance, expected, atol=1e-8)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        ([[1, 2], [2, 1]], "'b' has a negative eigenvalue"),
        ([[1e12, 2e3], [2e3, 1e-6]], "'b' has a negative eigenvalue"),
        ([[1, 0.5], [0.5, 0]], "'b' has a negative eigenvalue"),
        ([[1, 0.5], [0, 1]], "'b' is not symmetric"),
        ([[1, 0], [0, -1]], "'b' has a negative variance"),
        ([[1, 0], [0, np.nan]], "'b' has NaN"),
    ],
)
def test_bad_covariances_are_named(covariance, message, lazy):
    covariances = np.array([np.eye(2), covariance])
    with pytest.raises(km.KmedistError, match=message):
        km.gram(
            km.Gaussians(
                np.eye(2), da.from_array(covariances) if lazy else covariances, ids=["a", "b"]
            )
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: km.Gaussians(data.means, np.ones((3, 5))), "covariances must have shape"),
        (lambda data: km.gram(data, random_bags(0, d=3)), "2 columns, but 3"),
        (lambda data: km.gram(data, kernel="laplacian"), "no formula"),
        (lambda data: km.gram(data, kernel=km.Polynomial(4)), "no formula"),
        (lambda data: km.embed(data, kernel="matern", features="nystrom"), "no formula"),
        (lambda data: km.gram(data, trace=True), "linear kernel only"),
        (lambda data: km.gram(data, unbiased=True), "bags of points"),
    ],
)
def test_impossible_requests(call, message):
    with pytest.raises(km.KmedistError, match=message):
        call(gaussians(0, "full"))
