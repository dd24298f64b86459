import pickle

import numpy as np
import pytest

import kmedist as km
from kmedist.embedding import embed, pairwise
from tests.reference import assert_close, random_bags, rbf, slow_gram, spread_bags, unpack


def gram_of(embeddings):
    values = embeddings.values.compute().astype(np.float64)
    return values @ values.T


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", range(4))
def test_embeddings_are_weighted_means_of_features(seed, dtype, small_chunks):
    bags = random_bags(seed, most=400, weighted=seed % 2, chunked=seed > 1)[[4, 2, 2, 9, 11, 0]]
    embeddings = km.embed(bags, kernel=km.RBF(1.5), features=km.RandomFeatures(50), dtype=dtype)
    arrays = embeddings.features.arrays
    angles = [
        ((points - arrays["center"]) / 1.5 @ arrays["frequencies"].T, weights)
        for points, weights in unpack(bags)
    ]
    assert embeddings.values.dtype == dtype
    assert_close(
        embeddings.values.compute(), [w @ np.c_[np.cos(t), np.sin(t)] / 5 for t, w in angles], dtype
    )


@pytest.mark.parametrize(
    ("features", "bound"), [("auto", 1e-3), (km.Nystrom(64), 1e-2), ("random", 1e-2)]
)
def test_the_reported_error_is_the_real_one(features, bound):
    bags = random_bags(0, weighted=True)
    embeddings = km.embed(bags, features=features)
    exact = slow_gram(rbf(embeddings.kernel.lengthscale), bags)
    error = np.linalg.norm(gram_of(embeddings) - exact) / np.linalg.norm(exact)
    assert error < bound
    assert embeddings.error == pytest.approx(error, rel=0.01, abs=1e-6)


def test_the_linear_kernel_gives_the_means_in_full_precision():
    bags = random_bags(0, weighted=True, shift=1e6)
    assert_close(
        km.embed(bags, kernel="linear").values.compute(),
        [w @ x for x, w in unpack(bags)],
        "float64",
    )


@pytest.mark.parametrize("features", [km.RandomFeatures(128), km.Nystrom(128)])
def test_chunking_origin_and_units_do_not_matter(features, small_chunks):
    bags = random_bags(3, most=300, weighted=True)
    expected = gram_of(km.embed(bags, features=features))
    moved = km.Bags(bags.samples * [1, 1e8, 1e-8] + [1e6, 0, 0], bags.offsets, weights=bags.weights)
    for other in (moved, random_bags(3, most=300, weighted=True, chunked=True)):
        assert_close(gram_of(km.embed(other, features=features)), expected)


def test_point_weights_equal_repeats():
    rng = np.random.default_rng(0)
    arrays, counts = rng.normal(size=(6, 20, 2)), rng.integers(0, 4, (6, 20))
    repeated = [
        np.repeat(array, count, axis=0) for array, count in zip(arrays, counts, strict=True)
    ]
    assert_close(
        gram_of(km.embed(km.Bags.from_arrays(arrays, weights=counts))), gram_of(km.embed(repeated))
    )


def test_like_reuses_the_space_and_orders_columns():
    bags = spread_bags(0, bag_weights=np.arange(40), groups=np.arange(40) // 2)
    first = km.embed(bags)
    swapped = km.Bags(bags.samples[:, ::-1], bags.offsets, columns=["v", "u"])
    second = km.embed(swapped[:5], like=first)
    assert (second.kernel, second.features) == (first.kernel, first.features)
    assert_close(second.values.compute(), first[:5].values.compute())
    assert first[[3]].groups == 1
    assert first[[3]].bag_weights == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": km.RBF(9.0)}, "conflicts"),
        ({"kernel": "linear"}, "conflicts"),
        ({"features": "random"}, "conflicts"),
        ({"like": "path.zarr"}, "kmedist.load"),
        ({"like": None, "kernel": km.RBF([1, 2])}, "2 lengthscales.*3 columns"),
        ({"like": None, "kernel": "linear", "features": "random"}, "stationary"),
        ({"like": None, "dtype": "float16"}, "dtype"),
    ],
)
def test_conflicting_options_are_refused(options, message):
    bags = random_bags(0)
    with pytest.raises(km.KmedistError, match=message):
        km.embed(bags, **{"like": km.embed(bags, features=km.Nystrom(32)), **options})


@pytest.mark.parametrize(("lengthscale", "message"), [(1e-4, "diagonal"), (1e6, "constant")])
def test_a_hopeless_lengthscale_warns(lengthscale, message):
    with pytest.warns(km.KmedistWarning, match=message):
        km.embed(random_bags(0), kernel=km.RBF(lengthscale))


def test_embeddings_can_be_pickled_for_parallel_searches():
    embeddings = km.embed(random_bags(0))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(embeddings))[3], embeddings[3])


def test_open_bags_are_embedded_and_compared_without_converting_them_again(monkeypatch):
    bags = random_bags(0)
    embedded = km.embed(bags, features="random", random_state=3).values.compute()
    exact = km.gram(bags, level2="rbf").values.compute()
    approximate = km.gram(bags, features="random").values.compute()
    for module in (embed, pairwise):
        monkeypatch.delattr(module, "as_collection")
        monkeypatch.delattr(module, "conform")
    assert (embed.embed_bags(bags, features="random", seed=3).values == embedded).all()
    assert (pairwise.gram_within(bags, level2="rbf").values == exact).all()
    assert (pairwise.gram_within(bags, features="random").values == approximate).all()
