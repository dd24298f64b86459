import logging
from dataclasses import dataclass, replace

import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as theirs

import kmedist as km
from kmedist.compute.planning import Resources
from kmedist.embedding import costs, gram_job
from tests.kernels.built_in import BUILT_IN, plain_kernel, with_lengthscale
from tests.reference import assert_close, chunk_files, random_bags, rbf, slow_gram, snapshot, unpack

SCALES = [0.7, 2.0, 1.3]


@dataclass(frozen=True)
class Cauchy(km.Kernel, name="test-cauchy"):
    width: float = 1.0

    def __call__(self, x, z):
        return 1 / (1 + cdist(x, z, "sqeuclidean") / self.width**2)


def centred(plain):
    return lambda x, z: plain(x - z[0], z - z[0])


KERNELS = [
    (km.RBF(SCALES), rbf(SCALES)),
    (km.Laplacian(SCALES), centred(theirs.Matern(SCALES, nu=0.5))),
    (km.Matern(SCALES), centred(theirs.Matern(SCALES, nu=1.5))),
    (km.Matern(1.1, nu=2.5), centred(theirs.Matern(1.1, nu=2.5))),
    (km.LaplacianL1(4.0), lambda x, z: np.exp(-cdist(x, z, "cityblock") / 4)),
    (km.Linear(), lambda x, z: x @ z.T),
    (km.Polynomial(3, 0.5), lambda x, z: (x @ z.T + 0.5) ** 3),
    (Cauchy(2.0), Cauchy(2.0)),
]
# A built-in kernel that has no outside version above is compared with its plain formula.
_UNLISTED = [kernel for kernel in BUILT_IN if kernel.name not in {k.name for k, _ in KERNELS}]
_UNLISTED = [with_lengthscale(kernel, SCALES) for kernel in _UNLISTED]
KERNELS += [(kernel, plain_kernel(kernel)) for kernel in _UNLISTED]


def values(*args, **options):
    return km.gram(*args, **options).values.compute()


@pytest.mark.parametrize(("kernel", "plain"), KERNELS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("either_way")
def test_exact_matrices_agree_with_a_double_loop(kernel, plain, seed, small_panels, one_thread):
    options = {"weighted": seed % 2, "chunked": seed > 1, "shift": 1e6 if seed == 3 else 0.0}
    dtype = "float64" if seed == 2 else "float32"
    a = random_bags(seed, 7, most=250, **options)[[6, 1, 1, 3, 0]]
    b = random_bags(seed + 9, 14, most=25, **options)
    plain_a = a.in_memory()
    plain_b = b.in_memory()
    within_a = slow_gram(plain, plain_a)
    within_b = slow_gram(plain, plain_b)
    between = slow_gram(plain, plain_a, plain_b)
    for left, right, expected, within_left in [
        (a, None, within_a, within_a),
        (b, None, within_b, within_b),
        (a, b, between, within_a),
        (b, a, between.T, within_b),
    ]:
        matrix = km.gram(left, right, kernel=kernel, dtype=dtype)
        assert_close(matrix.values.compute(), expected, dtype)
        assert_close(matrix.self_kernels, np.diag(within_left), dtype)
    assert_close(kernel(a[0], b[0]), plain(plain_a[0], plain_b[0]), "float64")


def test_bags_of_one_to_a_hundred_thousand_points():
    rng = np.random.default_rng(0)
    distinct, counts = rng.normal(size=(50, 2)) + 1e6, np.full(50, 2000)
    small = [rng.normal(size=(n, 2)) + 1e6 for n in (1, 3, 500)]
    giant = rng.permutation(np.repeat(distinct, counts, axis=0))
    expected = slow_gram(rbf(0.8), km.Bags.from_arrays([small[0], distinct, *small[1:]]))
    assert_close(values([small[0], giant, *small[1:]], kernel=km.RBF(0.8)), expected)


@pytest.mark.usefixtures("either_way")
def test_clusters_that_lie_thousands_of_lengthscales_apart():
    bags = km.Bags.from_arrays([bag + 1e4 * (i % 3) for i, bag in enumerate(random_bags(0, d=8))])
    assert_close(values(bags, kernel=km.RBF(2.0)), slow_gram(rbf(2.0), bags))


@pytest.fixture
def counted(monkeypatch):
    """The number of pairs of points in each call of the inner loop."""
    calls, original = [], km.RBF._point_sums
    monkeypatch.setattr(
        km.RBF,
        "_point_sums",
        lambda self, x, z, *rest: calls.append(len(x) * len(z)) or original(self, x, z, *rest),
    )
    return calls


def test_one_collection_takes_one_triangle_in_bounded_tasks(counted):
    rng = np.random.default_rng(0)
    bags = [rng.normal(size=(n, 2)) for n in [6000, *rng.integers(1, 200, 150)]]
    found = values(bags, kernel=km.RBF(1.0))
    total = sum(map(len, bags)) ** 2
    assert 0.5 * total < sum(counted) < 0.58 * total
    assert max(counted) < total / 10
    np.testing.assert_array_equal(found, found.T)


def test_scales_share_one_pass(counted, tmp_path):
    bags = random_bags(0)
    several = km.gram(
        bags, kernel=km.Matern(SCALES), scales=[0.5, 1, 3], store=tmp_path / "g-{scale}"
    )
    shared = sum(counted)
    for found, scale in zip(several, (0.5, 1, 3), strict=True):
        counted.clear()
        assert_close(
            found.values.compute(), values(bags, kernel=km.Matern(np.multiply(SCALES, scale)))
        )
        assert (
            km.load(tmp_path / f"g-{scale}").kernel
            == found.kernel
            == km.Matern(np.multiply(SCALES, scale))
        )
        assert sum(counted) == shared


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_a_shared_vocabulary_takes_the_cheap_route(form, counted, tmp_path):
    rng = np.random.default_rng(0)
    vocabulary, counts = rng.normal(size=(40, 3)), rng.poisson(0.7, (300, 40))
    bags, shares = (
        km.Bags.from_counts(form(counts), vocabulary),
        counts / counts.sum(axis=1, keepdims=True),
    )
    expected = shares @ rbf(1.5)(vocabulary, vocabulary) @ shares.T
    assert_close(values(bags, kernel=km.RBF(1.5)), expected)
    assert sum(counted) < bags.sizes.sum() ** 2 / 1000
    bags[::-1].save(tmp_path / "bags")
    spelled = km.Bags(bags.samples, bags.offsets, weights=bags.weights)
    assert_close(
        values(km.load(tmp_path / "bags"), spelled[:9], kernel=km.RBF(1.5)), expected[::-1, :9]
    )
    for features in (km.RandomFeatures(64), km.Nystrom(16)):
        embeddings = km.embed(bags, features=features)
        assert_close(
            embeddings.values.compute(), km.embed(spelled, like=embeddings).values.compute()
        )


@pytest.mark.parametrize("features", [None, km.RandomFeatures(2**14)])
def test_options(features, small_panels):
    bags = random_bags(1, most=200, weighted=True)[[8, 2, 5, 0]]
    plain, bound = slow_gram(rbf(2.0), bags), 1e-5 if features is None else 1e-3
    selves, own = np.diag(plain), np.array([w @ w for _, w in unpack(bags)])
    cosine, unbiased = plain / np.sqrt(np.outer(selves, selves)), plain.copy()
    np.fill_diagonal(unbiased, (selves - own) / (1 - own))
    for options, expected in [
        ({"normalize": True}, cosine),
        ({"unbiased": True}, unbiased),
        (
            {"level2": km.RBF(0.7)},
            np.exp(-(np.add.outer(selves, selves) - 2 * plain) / (2 * 0.7**2)),
        ),
        ({"level2": km.Polynomial(3, 0.1)}, (plain + 0.1) ** 3),
        ({"level2": km.RBF(0.7), "normalize": True}, np.exp(-(2 - 2 * cosine) / (2 * 0.7**2))),
    ]:
        found = km.gram(bags, kernel=km.RBF(2.0), features=features, **options)
        np.testing.assert_allclose(found.values, expected, atol=bound)
        np.testing.assert_allclose(found.self_kernels, np.diag(expected), atol=bound)


@pytest.mark.parametrize("features", [None, "random"])
def test_automatic_choices_are_fitted_on_the_second_collection(features):
    a, b = random_bags(0, shift=0.5), random_bags(1, 14)
    own, between = (km.gram(*pair, level2="rbf", features=features) for pair in ((b,), (a, b)))
    assert (between.kernel, between.features, between.level2) == (
        own.kernel,
        own.features,
        own.level2,
    )
    distances = km.mmd(b, features=features)[np.triu_indices(14, 1)]
    assert own.level2.lengthscale == pytest.approx(np.median(distances), rel=1e-4)
    assert_close(values(b[:3], b, like=own), own[:3].values.compute())


@pytest.mark.parametrize(("kernel", "plain"), KERNELS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("make", [km.RandomFeatures, km.Nystrom])
@pytest.mark.filterwarnings("ignore:.*off the exact kernel")
def test_every_approximation_improves_as_it_grows(kernel, plain, make, one_thread):
    bags = random_bags(0, 30)
    if make is km.RandomFeatures and not kernel.has_spectrum:
        with pytest.raises(km.KmedistError, match="stationary"):
            km.gram(bags, kernel=kernel, features=make(8))
        return
    exact = slow_gram(plain, bags)
    sizes = (2, 32, 512 if make is km.Nystrom else 8192)
    errors = [np.linalg.norm(values(bags, kernel=kernel, features=make(n)) - exact) for n in sizes]
    floor = 1e-6 * np.linalg.norm(exact)
    assert errors[2] <= errors[1] / 2 + floor <= errors[0] / 4 + 2 * floor
    # A kernel with a cusp at each point is spanned only by landmarks on the points, and none is.
    cusp_errors = {km.Laplacian: 0.1, km.Matern: 0.02} if make is km.Nystrom else {}
    assert errors[2] < cusp_errors.get(type(kernel), 0.01) * np.linalg.norm(exact)


def test_a_stored_matrix_resumes(tmp_path, small_panels, counted, caplog):
    bags, store = random_bags(0, 20, labels=np.arange(20)), tmp_path / "gram"
    first = km.gram(bags, level2="rbf", store=store)
    whole, expected = snapshot(store), first.values.compute()
    counted.clear()
    with caplog.at_level(logging.INFO, "kmedist"):
        km.gram(bags, level2="rbf", store=store)
        assert counted == []
        chunk_files(store, "values")[1].unlink()
        km.gram(bags, level2="rbf", store=store)
    assert "1 were computed" in caplog.text
    assert snapshot(store) == whole
    first[[4, 2]].save(tmp_path / "subset")
    subset = km.load(tmp_path / "subset")
    assert (subset.labels.tolist(), subset.level2, subset.shape) == ([4, 2], first.level2, (2, 20))
    np.testing.assert_array_equal(subset.values, expected[[4, 2]])
    with pytest.raises(km.KmedistError, match="different job"):
        km.gram(bags, level2="rbf", normalize=True, store=store)


def test_long_jobs_are_announced_and_impossible_ones_refused(monkeypatch, caplog, tmp_path):
    bags = random_bags(0)
    monkeypatch.setattr(
        gram_job, "estimated_seconds", lambda *args: 7200.0 * Resources.current().threads
    )
    km.gram(bags)
    assert "12 × 12 values (576 B) should take about 2 hours" in caplog.text
    roomy = Resources.current()
    monkeypatch.setattr(Resources, "current", lambda: replace(roomy, spare_bytes=100))
    with pytest.raises(km.KmedistError, match="do not fit in memory.*store.*embed"):
        km.gram(bags)
    monkeypatch.setattr("kmedist.store.location.Location.free_bytes", lambda self: 10)
    with pytest.raises(km.KmedistError, match="do not fit on the disk"):
        km.gram(bags, store=tmp_path / "gram")
    assert not (tmp_path / "gram").exists()


def test_the_estimate_grows_with_the_pairs():
    small, large = (
        km.Bags(np.zeros((n, 1)) + np.arange(n)[:, None] / n, [0, n]) for n in (10, 1_000_000)
    )
    seconds = [
        costs.estimated_seconds(km.RBF(1.0), each, each, (1.0,), "float32")
        for each in (small, large)
    ]
    assert seconds[0] < 1e-3 < 10 < seconds[1]


def test_a_users_kernel_is_stored_by_name_or_not_at_all(tmp_path):
    class Nameless(km.Kernel):
        def __call__(self, x, z):
            return Cauchy()(x, z)

    bags = random_bags(0)
    km.embed(bags, kernel=Cauchy(3.0), store=tmp_path / "named")
    assert km.load(tmp_path / "named").kernel == Cauchy(3.0)
    assert_close(values(bags, kernel=Nameless()), values(bags, kernel="test-cauchy"))
    with pytest.raises(km.KmedistError, match="no name"):
        km.gram(bags, kernel=Nameless(), store=tmp_path / "nameless")
    with pytest.raises(km.KmedistError, match="taken"):
        type("RBF", (km.Kernel,), {}, name="rbf")


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x, z: np.ones(len(x)), "returned shape"), (lambda x, z: x @ z.T * np.nan, "NaN")],
)
def test_a_faulty_kernel_is_caught(function, message):
    with pytest.raises(km.KmedistError, match=message):
        km.gram(
            random_bags(0),
            kernel=type("Faulty", (km.Kernel,), {"__call__": staticmethod(function)})(),
        )


@pytest.mark.parametrize("squared", [False, True])
def test_mmd(squared):
    a, b = random_bags(0, weighted=True), random_bags(1, 5)
    expected = np.add.outer(np.diag(slow_gram(rbf(2.0), a)), np.diag(slow_gram(rbf(2.0), b)))
    expected -= 2 * slow_gram(rbf(2.0), a, b)
    assert_close(
        km.mmd(a, b, kernel=km.RBF(2.0), squared=squared),
        expected if squared else np.sqrt(expected),
    )
    assert (np.diag(km.mmd(a)) == 0).all()


def test_linear_mmd_far_from_the_origin():
    means = np.array([bag.mean(axis=0) for bag in random_bags(0)])
    np.testing.assert_allclose(
        km.mmd(random_bags(0, shift=1e8), kernel="linear"), cdist(means, means), atol=1e-6
    )


def test_unbiased_mmd_averages_zero_between_samples_of_one_distribution():
    bags = list(np.random.default_rng(0).normal(size=(400, 5, 2)))
    biased, unbiased = (
        km.mmd(bags[:200], bags[200:], squared=True, unbiased=each).mean() for each in (False, True)
    )
    assert abs(unbiased) < 0.02 < 0.1 < biased


def test_counts_are_draws_in_an_unbiased_estimate():
    counts, words = np.array([[3, 0, 2], [1, 4, 1]]), np.array([[0.0], [1.0], [3.0]])
    options = {"kernel": km.RBF(1.0), "unbiased": True, "dtype": "float64"}
    expected = km.gram([np.repeat(words, row, axis=0) for row in counts], **options).self_kernels
    np.testing.assert_allclose(
        km.gram(km.Bags.from_counts(counts, words), **options).self_kernels, expected
    )
    with pytest.raises(km.KmedistError, match="whole counts"):
        km.gram(km.Bags.from_counts(counts / 7, words), **options)


def test_a_level2_lost_in_rounding_is_refused():
    rng = np.random.default_rng(0)
    bags = rng.normal(size=(50, 2)) + 3e-3 * rng.normal(size=(20, 50, 2))
    with pytest.raises(km.KmedistError, match="float64"):
        km.gram(bags, level2="rbf")
    km.gram(bags, level2="rbf", dtype="float64")


def test_like_does_not_override_a_linear_level2():
    bags = np.random.default_rng(0).normal(size=(5, 4, 2))
    with pytest.raises(km.KmedistError, match="conflicts"):
        km.gram(bags, like=km.gram(bags, level2="rbf"), level2="linear")


def test_a_dask_table_of_unknown_length():
    table = da.from_array(np.arange(12.0).reshape(6, 2), 2)
    assert km.gram(table[table[:, 0] > 3]).shape == (4, 4)


def test_a_kernel_that_is_not_positive_definite_gives_no_distance():
    class Distance(km.Kernel):
        def __call__(self, x, z):
            return np.abs(x - z.T)

    with pytest.raises(km.KmedistError, match="not positive definite"):
        km.mmd([[0.0], [1.0]], kernel=Distance())
