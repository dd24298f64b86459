import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import kmedist as km


def frames():
    """Two samples, each with a category that the other lacks."""
    rng = np.random.default_rng(0)
    return [
        pd.DataFrame(
            {"x": rng.normal(size=120), "kind": rng.choice(kinds, 120), "bag": np.arange(120) // 15}
        )
        for kinds in (["a", "b", "b", "y"], ["a", "b", "b", "z"])
    ]


def one_hot(frame):
    return np.column_stack([frame.x, *(frame.kind == kind for kind in "abyz")]).astype(float)


@pytest.mark.parametrize("as_bags", [False, True])
def test_the_test_sees_both_samples_categories_in_either_order(as_bags):
    if as_bags:
        a, b = (km.read_bags(frame, bag="bag") for frame in frames())
        encoded = [one_hot(frame).reshape(8, 15, 5) for frame in frames()]
    else:
        a, b = (km.read_table(frame, exclude="bag") for frame in frames())
        encoded = [one_hot(frame) for frame in frames()]
    forward = km.two_sample_test(a, b)
    assert forward == km.two_sample_test(b, a)
    assert forward.pvalue < 0.01
    expected = km.two_sample_test(*encoded, kernel=km.RBF(1.0)).statistic
    assert km.two_sample_test(a, b, kernel=km.RBF(1.0)).statistic == pytest.approx(
        expected, rel=1e-4
    )


def test_a_transform_of_either_sample_applies_to_both():
    frame = frames()[0][["x"]]
    plain = km.read_table(frame)
    transformed = km.read_table(frame, transform="arcsinh")
    expected = km.two_sample_test(transformed, transformed).statistic
    for pair in ((plain, transformed), (transformed, plain)):
        assert km.two_sample_test(*pair).statistic == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("n_gaps", [0, 30])
def test_gaps_are_filled_alike_in_either_order(n_gaps):
    first, second = (frame[["x"]].assign(y=frame.x**2) for frame in frames())
    first.loc[np.arange(120) < 40, "x"] = np.nan
    second.loc[np.arange(120) < n_gaps, "x"] = np.nan
    a, b = (km.read_table(frame, missing="impute") for frame in (first, second))
    filling = {"x": (first.x.mean() + second.x.mean()) / 2}
    options = {"kernel": km.RBF(1.0), "dtype": "float64"}
    expected = km.two_sample_test(
        first.fillna(filling), second.fillna(filling), **options
    ).statistic
    for pair in ((a, b), (b, a)):
        assert km.two_sample_test(*pair, **options).statistic == pytest.approx(expected)


def test_mmd_sees_both_collections_categories():
    a, b = (km.read_bags(frame, bag="bag") for frame in frames())
    expected = cdist(*(one_hot(frame).reshape(8, 15, 5).mean(axis=1) for frame in frames()))
    np.testing.assert_allclose(km.mmd(a, b, kernel="linear"), expected, atol=1e-6)
    np.testing.assert_allclose(km.mmd(a, b), km.mmd(b, a).T, atol=1e-3)


def test_gram_keeps_the_columns_of_its_reference_and_says_so():
    a, b = (km.read_bags(frame, bag="bag") for frame in frames())
    with pytest.warns(km.KmedistWarning, match="'y', which the earlier data lacked"):
        assert km.gram(a, b).space == km.gram(b).space
