"""Tables and bags that were read on their own become what reading them with like= gives."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.space import conform
from kmedist.read.open import as_table

EARLIER = pd.DataFrame({"x": [1.0, 2, 4, 8, 3], "tint": list("rgbrg"), "z": [1.0, 0, 2, 5, 3]})
LATER = pd.DataFrame({"z": [3.0, 1, 4, 1], "tint": list("rggr"), "x": [np.nan, 10, 20, 40]})


@pytest.fixture(scope="module")
def earlier():
    return km.read_table(EARLIER, transform="log1p", missing="impute")


@pytest.mark.parametrize("as_bags", [False, True])
def test_conforming_is_reading_alike(earlier, as_bags):
    table = km.read_table(LATER, missing="impute")
    conformed = conform(table.as_bags() if as_bags else table, earlier)
    assert conformed.columns == earlier.columns
    expected = km.read_table(LATER, like=earlier).values
    np.testing.assert_allclose(conformed.samples if as_bags else conformed.values, expected)
    assert conform(conformed, earlier) is conformed
    assert table.recipe["transform"] is None


@pytest.mark.parametrize("bag", [None, "k"])
def test_raw_values_get_the_transform_or_are_refused(bag):
    raw = pd.DataFrame(np.exp(np.random.default_rng(0).normal(4, 1, (12, 2))), columns=["u", "v"])
    source = raw.assign(k=np.arange(12) % 3) if bag else raw
    earlier = km.read_bags(source, bag=bag, transform="log1p")
    np.testing.assert_allclose(conform(as_table(raw, earlier), earlier).values, np.log1p(raw))
    named = km.Bags(raw.to_numpy(), [0, 12], columns=["u", "v"])
    np.testing.assert_allclose(conform(named, earlier).samples, np.log1p(raw))
    with pytest.raises(km.KmedistError, match="transform of 'u'.*like="):
        conform(as_table(raw.to_numpy()), earlier)


def test_arrays_are_taken_as_transformed_with_a_warning(earlier):
    table = as_table(np.ones((2, earlier.n_columns)))
    with pytest.warns(km.KmedistWarning, match="transformed already"):
        assert conform(table, earlier) is table


def test_a_subset_is_not_refilled_by_guesswork(earlier):
    # One row is filled with 20, and the subset's only 20 is a measurement.
    table = km.read_table(LATER.assign(x=[np.nan, 10, 20, 30]), missing="impute")
    with pytest.raises(km.KmedistError, match="'x' were filled with this data's own means"):
        conform(table[1:], earlier)


def test_a_wrong_width_is_refused_in_the_words_of_scikit_learn(earlier):
    with pytest.raises(km.KmedistError, match="X has 2 features, but Model is expecting 5"):
        conform(as_table(np.ones((3, 2))), earlier, "Model")


def test_only_single_points_make_a_table():
    bags = km.Bags([[1.0], [2.0]], [0, 1, 2], labels=["a", "b"], bag_weights=[3, 4])
    table = as_table(bags)
    assert table.values.tolist() == [[1], [2]]
    assert table.labels.tolist() == ["a", "b"]
    assert table.weights.tolist() == [3, 4]
    assert as_table([np.ones((2, 1))]) is None
