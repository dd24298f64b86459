import dask.array as da
import numpy as np
import pytest
from scipy import stats

import kmedist as km
from kmedist.comparison import units
from tests.reference import rbf, spread_bags


def assert_holds_its_level(pvalues, level=0.1):
    low, high = stats.binom.interval(0.999, len(pvalues), level)
    assert low <= np.sum(np.array(pvalues) <= level) <= high


def test_the_statistic_is_the_unbiased_mmd():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2)), rng.normal(size=(17, 2)) + 1
    k = rbf(1.5)
    expected = (
        (k(x, x).sum() - 30) / (30 * 29) + (k(y, y).sum() - 17) / (17 * 16) - 2 * k(x, y).mean()
    )
    for pair in ((x, y), ([x], [y]), (da.from_array(x, 7), y)):
        assert km.two_sample_test(*pair, kernel=km.RBF(1.5)).statistic == pytest.approx(
            expected, rel=1e-5
        )


@pytest.mark.parametrize(("method", "n"), [("exact", 20), ("linear", 100)])
def test_it_rejects_at_its_level_under_the_null(method, n, one_thread, monkeypatch):
    # Batches of about three points, as in samples four times the size.
    monkeypatch.setattr(units, "_BATCHES", 128)
    rng = np.random.default_rng(0)
    options = {"features": km.RandomFeatures(32)} if method == "linear" else {}
    pvalues = []
    for seed in range(200):
        # Sorted, unequal samples: neither may fool the batches.
        x, y = (np.sort(rng.exponential(size=size)) for size in (n, 3 * n))
        pvalues.append(
            km.two_sample_test(
                x, y, method=method, n_permutations=99, random_state=seed, **options
            ).pvalue
        )
    assert_holds_its_level(pvalues)


def test_units_are_each_sides_groups_in_any_order_of_the_bags():
    first = km.Bags.from_arrays(np.zeros((4, 2, 1)), groups=[10, 2, 10, 7])
    second = km.Bags.from_arrays(np.zeros((3, 2, 1)), groups=[10.0, 3.0, 2.0])
    found = units.Units.from_two_samples(first, second)
    assert found.of_bags.tolist() == [2, 0, 2, 1, 5, 4, 3]
    assert found.sides.tolist() == [0, 0, 0, 1, 1, 1]
    assert sorted(found.pairs.tolist()) == [[0, 3], [2, 5]]


def test_power_against_a_wider_gaussian(one_thread):
    rng = np.random.default_rng(0)
    pairs = ((rng.normal(size=(500, 5)), rng.normal(size=(500, 5)) * 1.5**0.5) for _ in range(30))
    assert (
        np.mean([km.two_sample_test(*pair, n_permutations=199).pvalue <= 0.05 for pair in pairs])
        >= 0.9
    )


def test_large_samples_take_the_linear_form_whatever_their_chunks():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60_000, 2)), rng.normal(size=(40_000, 2)) * 1.03
    plain, chunked = km.two_sample_test(x, y), km.two_sample_test(da.from_array(x, (7000, 2)), y)
    assert (plain.method, plain.pvalue) == ("linear", 0.001)
    assert chunked.statistic == pytest.approx(plain.statistic, rel=1e-3)


def test_identical_samples_are_not_rejected():
    assert km.two_sample_test(np.ones((9, 2)), np.ones((7, 2))).pvalue == 1


def test_collections_permute_whole_groups():
    bags = spread_bags(0)
    assert km.two_sample_test(bags[::2], bags[1::2]).pvalue == 0.001
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(8), 6)
    arrays = rng.normal(size=(8, 1, 2))[groups] + 0.1 * rng.normal(size=(48, 9, 2))
    loose, grouped = (km.Bags.from_arrays(arrays, groups=each) for each in (None, groups))
    assert (
        km.two_sample_test(loose[:24], loose[24:]).pvalue
        < 0.01
        < 0.1
        < km.two_sample_test(grouped[:24], grouped[24:]).pvalue
    )


def before_and_after(seed, shift, sizes=(30, 30), n_people=10):
    rng = np.random.default_rng(seed)
    people = rng.normal(size=(n_people, 1, 2))
    return [
        km.Bags.from_arrays(
            people + move + 0.3 * rng.normal(size=(n_people, size, 2)), groups=np.arange(n_people)
        )
        for move, size in zip((0, shift), sizes, strict=True)
    ]


@pytest.mark.parametrize("sizes", [(30, 30), (10, 100)])
def test_groups_in_both_samples_are_paired(sizes):
    before, after = before_and_after(0, 0.4, sizes)
    assert km.two_sample_test(before, after[::-1]).pvalue < 0.05
    assert km.two_sample_test(before, after[:-1]).pvalue < 0.05
    unpaired = [km.Bags.from_arrays(list(bags)) for bags in (before, after)]
    assert km.two_sample_test(*unpaired).pvalue > 0.2


def test_a_paired_test_holds_its_level_and_its_statistic_is_unbiased():
    results = [
        km.two_sample_test(*before_and_after(seed, 0), kernel=km.RBF(1.0), n_permutations=99)
        for seed in range(30)
    ]
    assert sum(result.pvalue <= 0.05 for result in results) <= 4
    statistics = [result.statistic for result in results]
    assert abs(np.mean(statistics)) < 3 * np.std(statistics) / 30**0.5


def test_a_table_is_not_compared_with_bags():
    rng = np.random.default_rng(0)
    with pytest.raises(km.KmedistError, match="same form"):
        km.two_sample_test(rng.normal(size=(20, 2)), rng.normal(size=(20, 50, 2)))


def test_the_linear_kernel_ignores_the_origin():
    x, y = np.random.default_rng(0).normal(size=(2, 100)) + np.array([[0], [0.3]])
    near, far = (
        km.two_sample_test(list(x + shift), y + shift, kernel="linear") for shift in (0, 1e7)
    )
    assert (far.pvalue, far.statistic) == (near.pvalue, pytest.approx(near.statistic))


def test_the_linear_method_keeps_a_small_difference_far_from_the_origin():
    rng = np.random.default_rng(0)
    x, y = (1e6 + rng.integers(0, 9, (2, 20_000)) / 16).astype(np.float32)
    options = {"kernel": "linear", "method": "linear"}
    near = km.two_sample_test(x - np.float32(1e6), y - np.float32(1e6), **options)
    assert km.two_sample_test(x, y, **options).statistic == pytest.approx(near.statistic, rel=1e-3)


def test_gaussians_may_differ_in_form():
    rng = np.random.default_rng(0)
    x, y, variances = rng.normal(size=(9, 2)), rng.normal(size=(9, 2)), rng.random(9)
    full = km.Gaussians(y, variances[:, None, None] * np.eye(2))
    found = [
        km.two_sample_test(km.Gaussians(x, variances), each)
        for each in (full, km.Gaussians(y, variances))
    ]
    assert found[0].statistic == pytest.approx(found[1].statistic, rel=1e-4)
