import dask.array as da
import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.sampling import sample_bags
from tests.reference import random_bags, unpack

POINTS = np.arange(12.0).reshape(6, 2)
OFFSETS = [0, 2, 6]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    "key", [slice(2, 9, 3), [7, 0, 0, -1], np.arange(12) % 3 == 0, (np.array([5, 2]), ...)]
)
def test_subsets_hold_the_right_bags(key, chunked):
    options = {"labels": np.arange(12) * 2, "meta": {"age": np.arange(12) * 3}}
    bags, plain = (
        random_bags(0, weighted=True, chunked=each, **options) for each in (chunked, False)
    )
    rows, subset = np.arange(12)[key], bags[key]
    assert subset.shape == (len(rows), 3)
    assert (subset.labels == 2 * rows).all()
    assert (subset.meta["age"] == 3 * rows).all()
    for position, (row, (points, weights)) in enumerate(zip(rows, unpack(subset), strict=True)):
        np.testing.assert_array_equal(points, plain[row])
        np.testing.assert_array_equal(subset[position], plain[row])
        np.testing.assert_allclose(weights, unpack(plain)[row][1])


def test_making_and_indexing_dask_bags_computes_nothing(no_compute):
    with no_compute():
        subset = random_bags(0, weighted=True, chunked=True)[[3, 1]][:1]
        assert isinstance(subset.samples, da.Array)
    assert subset.ids.tolist() == [3]


def test_weights_are_normalised_and_their_totals_kept():
    bags = km.Bags(POINTS, OFFSETS, weights=[1, 3, 2, 2, 0, 4])
    assert bags.weights.tolist() == [0.25, 0.75, 0.25, 0.25, 0, 0.5]
    assert bags.weight_totals.tolist() == [4, 8]


@pytest.mark.parametrize("weights", [np.ones(6), [1 / 2] * 2 + [1 / 4] * 4])
def test_uniform_weights_are_not_mistaken_for_bag_weights(weights):
    assert km.Bags(POINTS, OFFSETS, weights=weights).weights[0] == 0.5


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": np.where(POINTS == 7, np.nan, POINTS)}, "'b'.*NaN.*'y'"),
        ({"samples": np.where(POINTS == 2, -np.inf, POINTS)}, "'a'.*infinite.*'x'"),
        ({"weights": np.array([1, 2, 3, -1, 1, 1.0])}, "'b'.*negative"),
        ({"weights": np.array([1, np.nan, 3, 1, 1, 1.0])}, "'a'.*nan"),
        ({"weights": np.array([0, 0, 3, 1, 1, 1.0])}, "'a' add up to 0"),
        ({"weights": np.array([2, 2, 5, 5, 5, 5.0])}, "constant within every bag.*bag_weights"),
        ({"weights": np.ones(2)}, "bag_weights"),
        ({"offsets": [0, 6, 6]}, "'b' is empty"),
        ({"offsets": [0, 2, 5]}, "offsets"),
        ({"offsets": [0.0, 2.0, 6.0]}, "whole numbers"),
        ({"samples": np.arange(6.0)}, "shape"),
        ({"labels": ["x", None]}, "'b' has no value in labels"),
        ({"labels": ["x", np.nan]}, "'b' has no value in labels"),
        ({"labels": ["x", 1]}, "all text or all numbers"),
        ({"labels": [1]}, "2 bags"),
        ({"ids": ["a", "a"]}, "Two bags"),
        ({"bag_weights": [1, -2]}, "'b'.*negative"),
        ({"columns": ["x", "x"]}, "Two columns"),
    ],
)
def test_bad_input_is_named(options, message, lazy):
    options = {
        "samples": POINTS,
        "offsets": OFFSETS,
        "ids": ["a", "b"],
        "columns": ["x", "y"],
    } | options
    if lazy:
        options |= {
            name: da.from_array(options[name], 3)
            for name in ("samples", "weights")
            if name in options
        }
    with pytest.raises(km.KmedistError, match=message):
        km.embed(km.Bags(**options))


def test_from_arrays_orders_frames_by_column_name():
    bags = km.Bags.from_arrays(
        [pd.DataFrame({"x": [1], "y": [2]}), pd.DataFrame({"y": [4], "x": [3]})]
    )
    assert (bags.columns, bags.samples.tolist()) == (("x", "y"), [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("second", "message"), [(np.ones((0, 2)), "'1' is empty"), (np.ones((2, 3)), "'1' has shape")]
)
def test_from_arrays_names_the_bad_bag(second, message):
    with pytest.raises(km.KmedistError, match=message):
        km.Bags.from_arrays([np.ones((2, 2)), second])


@pytest.mark.parametrize("weighted", [False, True])
def test_samples_do_not_depend_on_chunking(weighted):
    plain, chunked = (
        sample_bags(
            random_bags(1, most=300, weighted=weighted, chunked=each),
            8,
            200,
            np.random.default_rng(0),
        )[0]
        for each in (False, True)
    )
    np.testing.assert_array_equal(plain.points, chunked.points)
    np.testing.assert_allclose(plain.weights, chunked.weights)


def test_samples_follow_the_weights():
    weights = np.zeros(100_000)
    weights[[5, 77_777]] = 1, 3
    bags = km.Bags(np.arange(100_000.0)[:, None], [0, 100_000], weights=weights)
    block, _ = sample_bags(bags, 1, 100, np.random.default_rng(0))
    assert (block.points.ravel().tolist(), block.weights.tolist()) == ([5, 77_777], [0.25, 0.75])
