"""How many points were sampled, and in what order they come, is no difference."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kmedist as km
from kmedist.data.sampling_noise import as_draws, holds_counts, matched_counts, with_fewer_draws

LABELS = np.arange(40) % 2
GRID = np.linspace(-2, 2, 30)[:, None]


def bags(rng, shift, sizes, spreads=None, labels=LABELS, **table):
    """``spreads`` are those of the bags' log weights."""
    points = [rng.normal(shift * up, 1, (n, 2)) for n, up in zip(sizes, labels, strict=True)]
    if spreads is not None:
        table["weights"] = [rng.lognormal(0, s, n) for n, s in zip(sizes, spreads, strict=True)]
    return km.Bags.from_arrays(points, labels=labels, **table)


def histograms(rng, shift):
    shares = stats.norm.pdf(GRID[:, 0] - shift * LABELS[:, None])
    counts = rng.multinomial(np.where(LABELS, 1000, 20), shares / shares.sum(1, keepdims=True))
    return km.Bags.from_arrays([GRID] * 40, weights=counts, labels=LABELS)


def batches(rng, shift):
    """The batch decides the size, and leans to one label."""
    batch = np.arange(80) // 40
    labels = (np.arange(80) % 4 == 0) ^ batch
    meta = pd.DataFrame({"batch": batch.astype(str)})
    return bags(rng, shift, np.where(batch, 200, 10), labels=labels, meta=meta)


def visits(rng, shift):
    """Older people have more samples, and more often the label."""
    age = rng.random(120)
    labels = (rng.random(120) < 0.15 + 0.7 * age).astype(int)
    person = np.repeat(np.arange(120), 1 + (8 * age).astype(int))
    meta = pd.DataFrame({"age": age[person]})
    return bags(rng, shift, [10] * len(person), labels=labels[person], groups=person, meta=meta)


DESIGNS = {
    "weights": lambda rng, shift: bags(rng, shift, np.where(LABELS, 300, 20), [0.3] * 40),
    "one side's weights": lambda rng, shift: bags(rng, shift, [100] * 40, 1.2 * LABELS),
    "histograms": histograms,
    "gaussians": lambda rng, shift: km.Gaussians.from_bags(
        bags(rng, shift, np.where(LABELS, 200, 6))
    ),
    "batches": batches,
    "visits": visits,
}


@pytest.mark.parametrize("design", DESIGNS)
def test_size_is_no_finding_and_a_shift_is(design):
    def pvalue(seed, shift):
        data = DESIGNS[design](np.random.default_rng(seed), shift)
        covariates = [name for name in ("batch", "age") if name in data.meta]
        return km.compare(data, covariates=covariates, n_permutations=99).pvalue

    assert np.median([pvalue(seed, 0) for seed in range(5)]) > 0.15
    assert pvalue(0, 0.8) <= 0.02


@pytest.mark.parametrize("design", ["histograms", "gaussians"])
def test_the_kernel_test_allows_for_size_too(design):
    def pvalue(seed, shift):
        data = DESIGNS[design](np.random.default_rng(seed), shift)
        return km.two_sample_test(data[::2], data[1::2], n_permutations=99).pvalue

    assert np.median([pvalue(seed, 0) for seed in range(3)]) > 0.15
    assert pvalue(0, 0.8) <= 0.02


def test_matched_counts_have_one_distribution():
    rng = np.random.default_rng(0)
    counts = np.r_[rng.integers(10, 100, 300), rng.integers(50, 60, 100)]
    matched = matched_counts(counts, np.arange(400) >= 300, rng)
    assert (matched <= counts).all()
    assert stats.ks_2samp(matched[:300], matched[300:]).statistic < 0.02
    assert matched.max() == 59


@pytest.mark.parametrize("are_counts", [True, False])
def test_fewer_draws_keep_the_distribution_whatever_the_chunks(are_counts):
    rng = np.random.default_rng(0)
    points = np.tile(GRID, (40, 1)) if are_counts else rng.uniform(-2, 2, (1200, 1))
    weights = np.round(20 + 8 * points[:, 0])
    offsets = 30 * np.arange(41)
    kept = []
    for held in (points, da.from_array(points, 77)):
        data = km.Bags(held, offsets, weights=weights)[1:]
        assert holds_counts(data) == are_counts
        fewer = with_fewer_draws(as_draws(data, 0)[0], np.full(39, 8), 0)
        assert (fewer.weight_totals == 8).all()
        kept.append(np.asarray(km.embed(fewer, kernel="linear")))
    np.testing.assert_allclose(*kept, atol=1e-6)
    assert kept[0].mean() == pytest.approx(np.average(points[:, 0], weights=weights), abs=0.15)


@pytest.mark.parametrize("form", ["full", "diagonal", "spherical"])
def test_a_refitted_gaussian_is_as_noisy_as_a_smaller_fit(form):
    points = np.random.default_rng(0).normal(size=(3000, 8, 3))
    refitted = with_fewer_draws(
        km.Gaussians.from_bags(points, covariance=form), np.full(3000, 3), 0
    )
    smaller = km.Gaussians.from_bags(points[:, :3], covariance=form)
    np.testing.assert_allclose(refitted.means.var(0), smaller.means.var(0), rtol=0.1)
    np.testing.assert_allclose(refitted.covariances.mean(0), smaller.covariances.mean(0), atol=0.05)


def test_bags_squashed_from_unlike_sizes_are_refused():
    source = bags(np.random.default_rng(0), 0, [20, 200] * 4, labels=LABELS[:8])
    with pytest.raises(km.KmedistError, match="before squashing"):
        km.compare(km.squash_bags(source, 10))


@pytest.mark.filterwarnings("ignore:The bags differ so little")
@pytest.mark.parametrize("groups", [None, np.arange(40) // 2], ids=["unpaired", "paired"])
def test_the_order_of_rows_is_no_finding(groups):
    rng = np.random.default_rng(0)
    values = np.sort(rng.normal(size=(150, 2)), axis=0)
    points = [rng.permutation(values) if label else values for label in LABELS]
    data = km.Bags.from_arrays(points, labels=LABELS, groups=groups)
    assert km.compare(data, n_permutations=99).pvalue == 1
    for kernel in ("auto", "linear"):
        assert km.two_sample_test(data[::2], data[1::2], kernel=kernel).pvalue == 1
