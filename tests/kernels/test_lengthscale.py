import numpy as np
import pytest

import kmedist as km
from kmedist.data.sampling import distinct_points
from kmedist.kernels.lengthscale import column_spreads

N = 4000
RNG = np.random.default_rng(0)
COLUMNS = {
    "rare flag": 1.0 * (np.arange(N) < 20),
    "very rare flag": 1.0 * (np.arange(N) < 3),
    "nearly always set": 1.0 * (np.arange(N) >= 20),
    "sparse counts": np.where(np.arange(N) < 30, RNG.integers(1, 6, N), 0.0),
    "sparse amounts": np.where(np.arange(N) < 30, RNG.lognormal(size=N), 0.0),
}
DENSE = {"one-hot": 1.0 * (np.arange(N) < 400), "normal": RNG.normal(size=N)}


def spread(column):
    return column_spreads(column[:, None], np.ones(len(column)))[0]


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize(
    "sentinels", [[-9999], [9999], [-999, 9999, -9999, 1e30], [-9999] * 100 + [9999] * 50]
)
def test_sentinels_do_not_change_a_sparse_columns_scale(name, sentinels):
    column = np.r_[COLUMNS[name], sentinels]
    assert spread(column) == pytest.approx(COLUMNS[name].std(), rel=0.03)
    assert spread(column * 1e-6 + 3) == pytest.approx(spread(column) * 1e-6)
    assert column_spreads(*distinct_points(column[:, None], np.ones(len(column)))) == pytest.approx(
        spread(column)
    )


@pytest.mark.parametrize("name", DENSE)
def test_many_sentinels_do_not_change_a_dense_columns_scale(name):
    assert spread(np.r_[DENSE[name], [-9999] * 200]) == pytest.approx(DENSE[name].std(), rel=0.03)


@pytest.mark.parametrize("name", COLUMNS | DENSE)
def test_an_ordinary_columns_scale_is_its_deviation(name):
    column = (COLUMNS | DENSE)[name]
    assert spread(column) == pytest.approx(column.std(), rel=1e-12)


def test_one_tiny_measurement_does_not_make_sentinels_of_the_rest():
    column = np.r_[np.zeros(N), 1e-4, 0.8, 1.1, 2.0]
    assert spread(column) == pytest.approx(column.std())


@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize("wild", [-9999, 1e12, 1e30])
def test_a_wild_value_hardly_changes_the_lengthscale(row, wild):
    points = np.random.default_rng(0).normal(size=(600, 2))
    clean = km.RBF().fit(points, np.ones(600)).lengthscale
    points[row, 0] = wild
    np.testing.assert_allclose(km.RBF().fit(points, np.ones(600)).lengthscale, clean, rtol=0.15)
