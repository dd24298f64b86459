"""Measuring how noisy each bag is as a sample of its distribution, and making bags equally noisy.

A bag of few points, or of uneven weights, lies further from its distribution. A test or a model can
see that, and would take bags of different sizes for different distributions. The remedy is to make
the larger bags as noisy as the smaller ones. Plain points are simply thinned. Weighted points,
counts and fitted Gaussians each need a step of their own, which leaves the distribution that a bag
stands for as it was.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import add_task, array_of, unique_name
from kmedist.data.bags import N_POINTS, Gaussians
from kmedist.data.distributions import Distributions
from kmedist.data.points import Chunk, Piece, Points, offsets_of
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.sampling import sample_bags, thin
from kmedist.kernels import Block

# Noise levels within this ratio count as equal.
_EQUAL_RATIO = 1.01
# Mean noise levels beyond this ratio count as different, however few the bags.
_DIFFERENT_RATIO = 1.25
# Histograms are told by a sample of so many bags and points.
_SAMPLE_SHAPE = (64, 2**13)
# Bags that share points and never repeat one are histograms, if samples that share as many would
# be expected to repeat at least this many.
_MIN_EXPECTED_REPEATS = 4
# A bag of counts keeps at most this many draws. A task has to list them, and more add no power.
MAX_DRAWS = 2**20
# A bag that was squashed so many times smaller has little of its source's noise beside its own.
_MIN_COMPRESSION = 20


def noise_levels(data: Distributions) -> np.ndarray:
    """Compute one over each bag's effective number of points, as (bags,).

    The variance of a bag's embedding is in proportion to this.
    """
    if holds_counts(data):
        return 1 / data.weight_totals
    if data.points.has("weights"):
        return squared_weights(data)
    sizes = fitted_sizes(data)
    return 1 / (data.sizes if sizes is None else sizes)


def squared_weights(data: Distributions) -> np.ndarray:
    """Sum the squares of each bag's normalised weights."""
    return reduce_bags(data, BagReduction(partial=_squared_weights, width=1)).compute()[:, 0]


def _squared_weights(block: Block) -> np.ndarray:
    return block.reduce(block.weights[:, None])


def n_weighted_rows(data: Distributions) -> np.ndarray:
    """Count each bag's rows that have any weight."""
    if not data.points.has("weights"):
        return data.sizes
    return reduce_bags(data, BagReduction(partial=_weighted_rows, width=1)).compute()[:, 0]


def _weighted_rows(block: Block) -> np.ndarray:
    """Count each bag's rows that have any weight, as (bags, 1)."""
    running = np.cumsum(np.append(0.0, block.weights > 0))
    return np.diff(running[block.offsets])[:, None]


def fitted_sizes(data: Distributions) -> np.ndarray | None:
    """Give the number of points that each Gaussian was fitted to, or None if that is unknown."""
    if not isinstance(data, Gaussians) or N_POINTS not in data.table.meta_names:
        return None
    sizes = pd.to_numeric(data.meta[N_POINTS], errors="coerce").to_numpy(np.float64)
    return sizes.astype(np.int64) if (sizes >= 1).all() else None


def are_histograms(data: Distributions) -> bool:
    """Say whether weighted bags list the same points as each other, and each of them once.

    Their weights then say how common a point is, and their rows are no sample.
    """
    if data.points.has("words"):
        return True
    if not data.points.has("weights"):
        return False
    block, _ = sample_bags(data, *_SAMPLE_SHAPE, np.random.default_rng(0))
    rows = pd.DataFrame(block.points)
    owners = np.repeat(np.arange(block.n_bags), np.diff(block.offsets))
    if rows.assign(owner=owners).duplicated().any():
        return False
    n_holders = rows.value_counts().to_numpy()
    n_shared_pairs = (n_holders * (n_holders - 1)).sum() / 2
    return bool(n_shared_pairs >= _MIN_EXPECTED_REPEATS * max(block.n_bags - 1, 1))


def holds_counts(data: Distributions) -> bool:
    """Say whether the weights count independent draws, as those of whole-number histograms do."""
    if not data.points.has("weights") or data.fidelity is not None:
        return False
    if (data.weight_totals % 1).any() or compute((data.gather("weights") % 1).any()):
        return False
    return are_histograms(data)


def levels_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Tell whether two samples' ``noise_levels`` are too unlike for their bags to be exchanged.

    They are if their means differ by a quarter or by two standard errors, or if a
    Kolmogorov–Smirnov test tells them apart.
    """
    pooled = np.concatenate([first, second])
    if pooled.max() <= _EQUAL_RATIO * pooled.min():
        return False
    low, high = sorted([first.mean(), second.mean()])
    if high > _DIFFERENT_RATIO * low:
        return True
    standard_error = np.sqrt(first.var() / len(first) + second.var() / len(second))
    return bool(
        high - low > 2 * standard_error
        or stats.ks_2samp(first, second, method="asymp").pvalue < 0.05
    )


def keep_source_noise(sizes: np.ndarray, source_sizes: np.ndarray) -> bool:
    """Tell whether squashed bags of these ``sizes`` still show their sources' sampling noise."""
    return bool(np.median(sizes) * _MIN_COMPRESSION > np.quantile(source_sizes, 0.25))


def matched_counts(counts: np.ndarray, bands: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Lower some ``counts`` until they have one distribution in every band (quantile matching).

    ``bands`` has a code for each count. Each count becomes the least that any band has at the same
    quantile, and ``rng`` breaks ties.
    """
    order = rng.permutation(len(counts))
    order = order[np.argsort(counts[order], kind="stable")]
    by_band = [order[bands[order] == band] for band in np.unique(bands)]
    levels = np.empty(len(counts))
    for members in by_band:
        levels[members] = (np.arange(len(members)) + 0.5) / len(members)
    matched = counts
    for members in by_band:
        matched = np.minimum(matched, counts[members][(levels * len(members)).astype(np.int64)])
    return matched


def as_draws(bags: Distributions, seed: int) -> tuple[Distributions, np.ndarray]:
    """Turn bags in source order into draws of equal weight, and give each bag's number of them.

    Weighted points are rejection-sampled: each is kept with a chance of its weight over the largest
    in its bag. Unlike resampling this repeats no point, so what is left is a plain sample.
    """
    sizes = fitted_sizes(bags)
    if sizes is not None:
        return bags, sizes
    if not bags.points.has("weights"):
        return bags, bags.sizes
    if holds_counts(bags):
        return bags, np.minimum(bags.weight_totals, MAX_DRAWS).astype(np.int64)
    reduction = BagReduction(partial=_largest_shares, combine=_largest_of_parts, width=1)
    largest = reduce_bags(bags, reduction).compute("Checking weights")[:, 0]
    _, pieces = bags.cut()
    first_rows = offsets_of(np.array([piece.n_rows for piece, _ in pieces]))[:-1]
    arguments = [
        {"largest": largest[piece.first_bag : piece.last_bag + 1], "first_row": row, "seed": seed}
        for (piece, _), row in zip(pieces, first_rows, strict=True)
    ]
    accepted = _reweighted(bags, _accepted, arguments, ["accepted", seed])
    return accepted, accepted.weight_totals.astype(np.int64)


def with_fewer_draws(draws: Distributions, sizes: np.ndarray, seed: int) -> Distributions:
    """Thin bags from ``as_draws``, so that bag i keeps ``sizes[i]`` of its draws."""
    if isinstance(draws, Gaussians):
        return _refitted(draws, sizes, np.random.default_rng([seed, 35]))
    if holds_counts(draws):
        return _with_fewer_counts(draws, sizes, seed)
    return thin(draws, sizes, seed)


def _largest_shares(block: Block) -> np.ndarray:
    return np.maximum.reduceat(block.weights, block.offsets[:-1])[:, None]


def _largest_of_parts(parts: np.ndarray) -> np.ndarray:
    return parts.max(axis=0)


def _accepted(
    chunk: Chunk, piece: Piece, largest: np.ndarray, first_row: int, seed: int
) -> np.ndarray:
    """Give 1 for each of a piece's rows that is kept, and 0 for the others."""
    # A hash of the row's number is random, yet does not depend on the chunking.
    rows = np.arange(first_row, first_row + piece.n_rows, dtype=np.uint64)
    salt = np.random.default_rng([seed, 34]).integers(2**62, dtype=np.uint64)
    uniform = pd.util.hash_array(rows + salt) / 2.0**64
    is_kept = uniform * np.repeat(largest, piece.sizes) < piece.shares(chunk["weights"])
    return is_kept.astype(np.float64)


def _with_fewer_counts(bags: Distributions, sizes: np.ndarray, seed: int) -> Distributions:
    """Draw ``sizes[i]`` of bag i's counted points, without replacement."""
    graph, pieces = bags.cut()
    name = unique_name("counts")
    keys = [
        add_task(graph, (name, i), _count_of_last_bag, chunk, piece=piece)
        for i, (piece, chunk) in enumerate(pieces)
    ]
    earlier = np.zeros(len(bags), np.int64)
    arguments = []
    for (piece, _), count in zip(pieces, run_graph(graph, keys, "Thinning"), strict=True):
        own_sizes = sizes[piece.first_bag : piece.last_bag + 1]
        arguments.append({"sizes": own_sizes, "skipped": earlier[piece.first_bag], "seed": seed})
        earlier[piece.last_bag] += count
    return _reweighted(bags, _drawn_counts, arguments, ["fewer counts", sizes, seed])


def _count_of_last_bag(chunk: Chunk, piece: Piece) -> int:
    return int(piece.take(chunk["weights"])[-piece.sizes[-1] :].astype(np.int64).sum())


def _drawn_counts(
    chunk: Chunk, piece: Piece, sizes: np.ndarray, skipped: int, seed: int
) -> np.ndarray:
    """Give the new counts of a piece's rows.

    ``sizes`` has the number of draws to keep of each of its bags. The first bag may have begun in
    earlier pieces, which hold ``skipped`` of its counted points.
    """
    counts = piece.take(chunk["weights"]).astype(np.int64)
    drawn = []
    for bag, own in enumerate(np.split(counts, offsets_of(piece.sizes)[1:-1])):
        rng = np.random.default_rng([seed, 36, piece.first_bag + bag])
        chosen = np.sort(rng.choice(int(piece.totals[bag]), sizes[bag], replace=False))
        bounds = offsets_of(own) + (skipped if bag == 0 else 0)
        drawn.append(np.diff(np.searchsorted(chosen, bounds)))
    return np.concatenate(drawn).astype(np.float64)


def _reweighted(
    bags: Distributions,
    weigh: Callable[..., np.ndarray],
    arguments: Sequence[dict[str, Any]],
    change: list[object],
) -> Distributions:
    """Give each piece's rows the weights ``weigh(chunk, piece, **its arguments)``, lazily.

    ``change`` describes that in plain values, for the fingerprint.
    """
    graph, pieces = bags.cut()
    name = unique_name("reweighted")
    for i, (piece, chunk) in enumerate(pieces):
        add_task(graph, (name, i), weigh, chunk, piece=piece, **arguments[i])
    weights = array_of(graph, name, [[piece.n_rows for piece, _ in pieces]], np.float64)
    arrays = {name: bags.gather(name) for name in bags.points.essential}
    arrays["weights"] = weights if bags.points.is_lazy else compute(weights)
    identity = bags.points.identity_after([*change, bags.ids, bags.sizes])
    return bags.with_rows(Points(arrays, bags.points.vocabulary, identity=identity), bags.offsets)


def _refitted(gaussians: Gaussians, sizes: np.ndarray, rng: np.random.Generator) -> Gaussians:
    """Make fitted Gaussians as noisy as fits to ``sizes`` points.

    A fit to n points is refitted to k draws from itself, where 1 − 1/size = (1 − 1/n)(1 − 1/k).
    That gives its mean the variance, and its covariance the bias, of the smaller fit.
    """
    own_sizes = fitted_sizes(gaussians)
    if own_sizes is None:
        return gaussians
    means = np.array(compute(gaussians.means), np.float64)
    covariances = np.array(compute(gaussians.covariances), np.float64)
    for i in np.flatnonzero(sizes < own_sizes):
        k = round(sizes[i] * (own_sizes[i] - 1.0) / (own_sizes[i] - sizes[i]))
        shift, covariances[i] = _fit_to_draws(covariances[i], means.shape[1], k, rng)
        means[i] += shift
    points = Points({"samples": means, "covariances": covariances})
    return gaussians.with_rows(points, gaussians.offsets)


def _fit_to_draws(
    covariance: np.ndarray, d: int, k: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate the mean and covariance of k draws from a centred Gaussian, in the same form."""
    noise = rng.normal(size=d) / k**0.5
    if covariance.ndim < 2:
        n_pooled = d if covariance.ndim == 0 else 1
        squares = rng.gamma((k - 1) * n_pooled / 2, 2, covariance.shape)
        return np.sqrt(covariance) * noise, covariance * squares / (k * n_pooled)
    variances, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(np.maximum(variances, 0))
    # Bartlett's factor of a Wishart matrix, whose rank is at most k − 1.
    freedoms = np.maximum(k - 1 - np.arange(d), 0)
    bartlett = np.tril(rng.normal(size=(d, d)), -1) * (freedoms > 0)
    bartlett += np.diag(np.sqrt(rng.gamma(freedoms / 2, 2)))
    factor = root @ bartlett
    return root @ noise, factor @ factor.T / k
