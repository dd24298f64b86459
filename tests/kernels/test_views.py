import time
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.kernels import Block
from kmedist.kernels.features import Views
from tests.reference import unpack

SIZES = [1, 2, 131, 40, 257, 9, 300, 77]
LANDMARK_KINDS = ["shape", "detail", "shares", "presence"]
LANDMARK_NAMES = [
    f"{kind}_{scaling}" for kind in LANDMARK_KINDS for scaling in ("standard", "normal")
]
NAMES = tuple(
    sorted([*LANDMARK_NAMES, "quantiles_normal", "moments_standard", "covariance_normal"])
)


def skewed_bags(d, sizes=SIZES, dtype="float64"):
    rng = np.random.default_rng(d)
    units = 10.0 ** (np.arange(d) % 4 - 1)
    points = [rng.gamma(2 + i % 3, size=(size, d)) * units for i, size in enumerate(sizes)]
    weights = [rng.uniform(0.2, 2, size) for size in sizes]
    return km.Bags.from_arrays([bag.astype(dtype) for bag in points], weights=weights)


def fitted_views(bags, dtype="float64"):
    points = np.asarray(bags.samples, float)
    return Views().fit(km.RBF(), points, np.ones(len(points)), 0, dtype)


def embedded(bags, views):
    return np.asarray(km.embed(bags, features=views).values)


def plain_view(name, arrays, points, weights):
    """One view of one bag, from its definition."""
    kind, scaling = name.split("_")
    d = points.shape[1]
    x = np.clip((points - arrays["center"]) / arrays["spreads"], -1e6, 1e6)
    if scaling == "normal":
        x = np.transpose(list(map(np.interp, points.T, arrays["knots"], arrays["scores"])))
    if scaling == "components":
        x = (x.clip(-10, 10) @ arrays["projection_axes"] - arrays["projection_offsets"])[:, :20]
    spacing, median = arrays[f"{scaling}_lengths"]
    squared = cdist(x, arrays[f"{scaling}_landmarks"], "sqeuclidean")
    closeness = np.maximum((1 + squared / spacing**2) ** -8, 2.0**-88)
    centred = x - weights @ x
    if kind in ("shape", "detail"):
        lengthscale = median if kind == "shape" else median / 6**0.5
        gaussians = np.exp(-squared[:, :128] / (2 * lengthscale**2))
        return weights @ gaussians @ arrays[f"{name}_whitening"]
    if kind == "shares":
        return np.sqrt(weights @ (closeness / closeness.sum(axis=1, keepdims=True)) + 1e-6)
    if kind == "presence":
        distances = spacing * np.sqrt((weights @ closeness) ** (-1 / 8) - 0.99)
        return distances / median / len(distances) ** 0.5
    if kind == "moments":
        return np.append(weights @ x, np.sqrt(weights @ centred**2 + 0.01)) / (2 * d) ** 0.5
    if kind == "covariance":
        logarithm = linalg.logm(centred.T * weights @ centred + 0.05 * np.eye(d))
        return (logarithm * np.sqrt(2 - np.eye(d)))[np.triu_indices(d)] / (4 * d) ** 0.5
    return plain_quantiles(x, weights)


def plain_quantiles(x, weights):
    n_nodes, n_bands = (65, 16) if x.shape[1] < 60 else (17, 3)
    nodes = np.linspace(-4, 4, n_nodes)
    levels = (1 - np.cos(np.linspace(0, np.pi, n_bands + 1))) / 2
    means = []
    for column in x.T:
        masses = weights @ np.maximum(1 - np.abs(column[:, None] - nodes) / np.diff(nodes)[0], 0)
        integrals = np.interp(levels, np.cumsum([0, *masses]), np.cumsum([0, *masses * nodes]))
        means.extend(np.diff(integrals) / np.diff(levels))
    return np.array(means) / (4 * len(means)) ** 0.5


def check_against_definitions(bags, views):
    embeddings = embedded(bags, views)
    assert embeddings.dtype == views.dtype
    for name, columns in views.columns.items():
        # Points are projected in float32.
        tolerance = 3e-4 if views.dtype == "float32" or name.endswith("components") else 1e-8
        expected = [plain_view(name, views.arrays, *bag) for bag in unpack(bags)]
        np.testing.assert_allclose(
            embeddings[:, columns], expected, rtol=tolerance, atol=tolerance, err_msg=name
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [1, 2, 7, 33, 61])
def test_each_view_follows_its_definition(d, dtype):
    bags = skewed_bags(d, dtype=dtype)
    views = fitted_views(bags, dtype)
    of_components = {"presence_components", "shares_components"} if d >= 32 else set()
    assert set(views.names) == {*(NAMES if 2 <= d <= 40 else NAMES[1:]), *of_components}
    check_against_definitions(bags, views)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [2, 7])
@pytest.mark.parametrize("seen_in_fitting", [False, True])
def test_far_outliers(d, dtype, seen_in_fitting):
    bags = skewed_bags(d)
    points = np.array(bags.samples)
    points[0, 0] = 1e30
    points[5] = -9999
    points[200, 1] = 1e7
    wild = km.Bags(points, bags.offsets)
    check_against_definitions(wild, fitted_views(wild if seen_in_fitting else bags, dtype))


@pytest.mark.parametrize("n_distinct", [1, 3, 37])
def test_fewer_distinct_points_than_landmarks(n_distinct):
    rng = np.random.default_rng(0)
    distinct = rng.normal(size=(n_distinct, 5))
    bags = km.Bags.from_arrays([rng.choice(distinct, size) for size in SIZES])
    views = km.embed(bags, features="views").features
    assert len(views.arrays["standard_landmarks"]) == (1 if n_distinct == 1 else 64)
    check_against_definitions(bags, views)


def test_normal_scores_are_those_of_mid_ranks():
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.lognormal(size=2000), rng.poisson(1, 2000)])
    arrays = fitted_views(km.Bags.from_arrays([points])).arrays
    scores = np.transpose(list(map(np.interp, points.T, arrays["knots"], arrays["scores"])))
    errors = np.abs(scores - special.ndtri((stats.rankdata(points, axis=0) - 0.5) / 2000))
    assert errors[:, 0].mean() < 0.01
    # A value that few rows share is no knot.
    is_common = np.bincount(points[:, 1].astype(int))[points[:, 1].astype(int)] >= 5
    assert errors[is_common, 1].max() < 1e-12


@pytest.mark.parametrize("name", ["shape_standard", "detail_normal"])
def test_smooth_views_of_landmarks_give_their_kernel(name):
    views = fitted_views(skewed_bags(3)).only([name])
    view = views.views[name]
    lengthscale = view.landmarks.median_distance / (1 if view.kind == "shape" else 6**0.5)
    landmarks = view.landmarks.with_gaussians
    gram = np.exp(-cdist(landmarks, landmarks, "sqeuclidean") / (2 * lengthscale**2))
    features = view.link(gram)
    np.testing.assert_allclose(features @ features.T, gram, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_pull_back_gives_the_rate_of_change_as_weight_moves(name):
    bags = skewed_bags(3)
    views = fitted_views(bags).only([name])
    block = bags.as_block()
    rng = np.random.default_rng(0)
    sums = views.sums(block)
    # Each bag's weight moves towards another weighting of its own points.
    weights = rng.uniform(size=len(block))
    weights /= np.repeat(np.add.reduceat(weights, block.offsets[:-1]), SIZES)
    direction = views.sums(Block(block.points, weights, block.offsets)) - sums
    gradients = rng.normal(size=(len(bags), views.n_components))

    change = views.finish(sums + 1e-6 * direction) - views.finish(sums - 1e-6 * direction)
    rates = (views.pull_back(sums, gradients) * direction).sum(axis=1)
    np.testing.assert_allclose(rates, (gradients * change).sum(axis=1) / 2e-6, 1e-4, 1e-6)
    assert np.abs(rates).max() > 1e-3


def test_some_views_are_the_same_columns_of_all():
    bags = skewed_bags(5)
    views = fitted_views(bags)
    whole = embedded(bags, views)
    for names in [*([name] for name in NAMES), NAMES[::-3]]:
        expected = np.hstack([whole[:, views.columns[name]] for name in names])
        np.testing.assert_allclose(embedded(bags, views.only(names)), expected, atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_chunking_and_a_giant_bag_change_nothing(seed, small_chunks):
    rng = np.random.default_rng(seed)
    sizes = rng.permutation([*SIZES, 3000])
    offsets = np.cumsum([0, *sizes])
    points = rng.gamma(2, size=(offsets[-1], 5))
    cuts = np.sort(rng.choice(np.arange(1, len(points)), 15, replace=False))
    chunks = tuple(np.diff([0, *cuts, len(points)]).tolist())
    whole = km.Bags(points, offsets)

    chunked = km.embed(km.Bags(da.from_array(points, (chunks, 5)), offsets), features="views")

    views = km.embed(whole, features="views").features
    assert chunked.features == views
    np.testing.assert_allclose(chunked.values, views.embed(whole.as_block()), atol=1e-4)


def test_bags_that_span_strips():
    bags = skewed_bags(33, [4100, 5, 4500, *[2] * 300])
    views = fitted_views(bags[:2]).only(NAMES)
    embeddings = views.embed(bags.as_block())
    for bag in (0, 1, 2, 302):
        points, weights = unpack(bags[bag : bag + 1])[0]
        expected = [plain_view(name, views.arrays, points, weights) for name in NAMES]
        np.testing.assert_allclose(embeddings[bag], np.concatenate(expected), atol=1e-8)


def test_weights_act_as_repeats():
    rng = np.random.default_rng(0)
    points = [rng.normal(size=(size, 3)) for size in SIZES]
    counts = [rng.integers(1, 4, size) for size in SIZES]
    weighted = km.Bags.from_arrays(points, weights=counts)
    repeated = km.Bags.from_arrays(
        [np.repeat(bag, count, axis=0) for bag, count in zip(points, counts, strict=True)]
    )
    np.testing.assert_allclose(embedded(weighted, "views"), embedded(repeated, "views"), atol=1e-3)


def test_gaussians_lie_near_large_samples_of_themselves():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(6, 3))
    roots = rng.normal(size=(6, 3, 3)) / 2
    covariances = roots @ roots.mT + 0.1 * np.eye(3)
    samples = km.Bags.from_arrays(
        [rng.multivariate_normal(*pair, 2000) for pair in zip(means, covariances, strict=True)]
    )
    gaussians = km.embed(km.Gaussians(means, covariances), features="views")
    views = gaussians.features
    values = np.asarray(gaussians.values)
    sampled = embedded(samples, views)
    for name, columns in views.columns.items():
        nearest = cdist(values[:, columns], sampled[:, columns]).argmin(axis=1)
        assert list(nearest) == list(range(6)), name

    spreads = views.arrays["spreads"]
    variances = np.diagonal(covariances, axis1=1, axis2=2) / spreads**2
    moments = np.hstack([(means - views.arrays["center"]) / spreads, np.sqrt(variances + 0.01)])
    np.testing.assert_allclose(
        values[:, views.columns["moments_standard"]], moments / 6**0.5, atol=1e-5
    )


def test_constant_columns_move_no_bag():
    bags = skewed_bags(3)
    points = np.asarray(bags.samples)
    padded = km.Bags(np.column_stack([points, np.full((len(points), 2), 0.1)]), bags.offsets)
    plain = km.Bags(points, bags.offsets)
    with_constants = fitted_views(padded)
    check_against_definitions(padded, with_constants)
    names = [name for name in NAMES if name.startswith(("shares", "presence"))]
    np.testing.assert_allclose(
        embedded(padded, with_constants.only(names)),
        embedded(plain, fitted_views(plain).only(names)),
        atol=1e-8,
    )


def test_five_thousand_sparse_columns():
    rng = np.random.default_rng(0)
    points = (rng.random((600, 5000)) < 0.005).astype(np.float32)
    bags = km.Bags(points, np.arange(0, 601, 20))
    # Compiling is no part of the cost.
    embedded(km.Bags(points[:40, :9], [0, 20, 40]), "views")
    began = time.process_time()
    tracemalloc.start()
    try:
        embeddings = embedded(bags, "views")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert time.process_time() - began < 30
    assert peak < 300e6
    assert np.isfinite(embeddings).all()
    assert len(np.unique(embeddings, axis=0)) == len(bags)


@pytest.mark.parametrize("options", [{"kernel": km.RBF(2.0)}, {"kernel": "linear"}])
def test_views_refuse_a_kernel(options):
    with pytest.raises(km.KmedistError, match="choose their own"):
        km.embed(skewed_bags(2), features="views", **options)


def test_an_unknown_view_asks_for_an_upgrade():
    with pytest.raises(km.KmedistError, match="Upgrade"):
        Views(names=("future_normal",))
