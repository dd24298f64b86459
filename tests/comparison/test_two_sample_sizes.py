import dask.array as da
import numpy as np
import pytest
from scipy import stats

import kmedist as km
from kmedist.comparison.mmd_statistics import halved, welch_pvalue

pytestmark = pytest.mark.usefixtures("one_thread")

GRID = np.linspace(-2, 2, 9)[:, None]


def bags(rng, n_bags, size, skew=0.0, shift=0.0, spread=0.0, **options):
    """Each bag is sorted, which must not fool the halving."""
    points = (
        np.sort(rng.normal(size=(n_bags, size, 1)), axis=1)
        + shift
        + spread * rng.normal(size=(n_bags, 1, 1))
    )
    weights = np.exp(skew * rng.normal(size=(n_bags, size))) if skew else None
    return km.Bags.from_arrays(points, weights=weights, **options)


def counts(rng, total):
    return km.Bags.from_counts(rng.multinomial(total, np.full(9, 1 / 9), 20), GRID)


NULLS = {
    "weights": lambda rng: (bags(rng, 20, 30, 0.1), bags(rng, 20, 30, 2.0)),
    "sizes": lambda rng: (bags(rng, 20, 4), bags(rng, 20, 40)),
    "few noisy bags": lambda rng: (bags(rng, 5, 4), bags(rng, 30, 40)),
    "counts": lambda rng: (counts(rng, 10), counts(rng, 300)),
    "groups": lambda rng: (bags(rng, 6, 8), bags(rng, 120, 8, groups=np.arange(120) // 8)),
}


@pytest.mark.parametrize(
    ("null", "features"), [*((null, None) for null in NULLS), ("sizes", km.RandomFeatures(32))]
)
def test_noise_alone_is_not_a_difference(null, features):
    pairs = (NULLS[null](np.random.default_rng(seed)) for seed in range(12))
    options = {"kernel": km.RBF(1.0), "features": features, "n_permutations": 99}
    pvalues = np.array([km.two_sample_test(*pair, **options).pvalue for pair in pairs])
    assert (pvalues <= 0.05).sum() <= 2
    assert np.median(pvalues) > 0.2


@pytest.mark.parametrize("difference", [{"shift": 0.6}, {"spread": 1.0}])
def test_a_real_difference_shows_through_unequal_noise(difference):
    pairs = (
        (bags(rng, 30, 10, **difference), bags(rng, 30, 50))
        for rng in map(np.random.default_rng, range(6))
    )
    assert sum(km.two_sample_test(*pair).pvalue < 0.01 for pair in pairs) >= 5


def test_bags_that_vary_more_about_the_same_average_are_told_apart():
    rng = np.random.default_rng(0)
    pure = rng.normal(size=(30, 10, 1)) + np.tile([-1.0, 1.0], 15)[:, None, None]
    mixed = rng.normal(size=(30, 50, 1)) + rng.choice([-1.0, 1.0], (30, 50, 1))
    assert km.two_sample_test(pure, mixed).pvalue < 0.01


def test_chunks_do_not_change_the_result():
    rng = np.random.default_rng(0)
    noisy, clean = NULLS["weights"](rng)
    lazy = km.Bags(
        da.from_array(noisy.samples, 77), noisy.offsets, weights=da.from_array(noisy.weights, 50)
    )
    expected = km.two_sample_test(noisy[::-1], clean)
    assert km.two_sample_test(lazy[::-1], clean).statistic == pytest.approx(
        expected.statistic, abs=1e-4
    )


def test_halves_add_up_to_their_bags():
    rng = np.random.default_rng(0)
    for whole in (bags(rng, 4, 7), bags(rng, 4, 7, 3.0), counts(rng, 5)):
        halves, shares = halved(whole, rng)
        means = km.embed(halves, kernel="linear").values.compute().reshape(-1, 2)
        np.testing.assert_allclose(
            (means * shares).sum(axis=1), km.embed(whole, kernel="linear").values[:, 0], atol=1e-12
        )


def test_bags_that_cannot_be_halved_are_compared_on_average_with_a_warning():
    rng = np.random.default_rng(0)
    ragged = [rng.normal(size=(1 + i % 3, 1)) for i in range(30)]
    with pytest.warns(km.KmedistWarning, match="only one point.*average"):
        assert km.two_sample_test(ragged, bags(rng, 30, 40)).pvalue > 0.05
    with pytest.warns(km.KmedistWarning, match="only one point.*average"):
        assert km.two_sample_test(ragged, bags(rng, 30, 40, shift=1)).pvalue < 0.01


def test_in_one_dimension_the_guard_is_welchs_t_test():
    rng = np.random.default_rng(0)
    x = 3 * rng.normal(size=60) + 1
    y = rng.normal(size=200)
    pooled = np.r_[x, y]
    expected = stats.ttest_ind(x, y, equal_var=False).pvalue
    assert welch_pvalue(np.outer(pooled, pooled), len(x)) == pytest.approx(expected, rel=0.1)
