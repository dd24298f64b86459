"""Gathering a model's responses onto a few atoms, as a histogram gathers values into bins.

A predicted distribution is a weight for each atom. Every atom stands for several rows, so no row's
response can be read from a stored model.
"""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kmedist.conditional.far_queries import clip_wild_values
from kmedist.kernels.k_means import nearest
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, microaggregate, outermost_first
from kmedist.kernels.weighted_sample import Atoms, neighbourly_order

_QUANTILE_NODES = 224
_EVEN_NODES = 32
_MAX_JOINT_ATOMS = 1024
# Among several responses, a value that has this share of its column stays exact.
_COMMON_SHARE = 0.02
# A grid's ends are rounded outwards, by at most this share of its width.
_END_STEP = 0.02


def make_atoms(sample: np.ndarray, low: np.ndarray, high: np.ndarray) -> Atoms:
    """Make atoms from an (n, k) sample of responses: a grid if k is 1, or else means of its rows.

    ``low`` and ``high`` are (k,) bounds on all the responses, including those outside the sample.
    """
    if sample.shape[1] > 1:
        return _joint_atoms(sample[: MIN_GROUP_ROWS * _MAX_JOINT_ATOMS])
    return _grid(sample[:, 0], low[0], high[0])


def _grid(sample: np.ndarray, low: float, high: float) -> Atoms:
    """Make the atoms of one response from its (n,) sample, each spread halfway to the next."""
    values, counts = np.unique(sample, return_counts=True)
    # A value that is common in its own right, such as zero, stays a point.
    is_common = counts >= MIN_GROUP_ROWS
    is_discrete = len(values) <= _QUANTILE_NODES and counts[is_common].sum() > 0.9 * len(sample)
    if not is_discrete:
        is_common &= counts > 2 * len(sample) / _QUANTILE_NODES
    points = values[is_common]
    inner = _inner_nodes(np.repeat(values[~is_common], counts[~is_common]))

    # With ends beyond every response, splitting a row between two nodes keeps its mean.
    step = _end_step(sample)
    ends = np.array([values[0], values[-1], min(low, values[0]), max(high, values[-1])])
    rounded = np.where([False, True] * 2, np.ceil(ends / step), np.floor(ends / step)) * step
    ends = np.where(np.isin(ends, points), ends, rounded)
    nodes = np.unique(np.r_[points, inner, ends])

    gaps = np.diff(nodes)
    below = np.r_[0, gaps]
    above = np.r_[gaps, 0]
    # An atom beside a valley, or beside a wild value, must not spread across it.
    lows = nodes - np.minimum(below / 2, 2 * above)
    highs = nodes + np.minimum(above / 2, 2 * below)
    # An end spreads inwards only. As a point, it would make a small table's outer quantiles leap.
    is_low_end = np.isin(nodes, ends[0::2])
    is_high_end = np.isin(nodes, ends[1::2])
    lows = np.where(is_high_end, nodes - np.minimum(below / 2, 4 * np.r_[0, below[:-1]]), lows)
    highs = np.where(is_low_end, nodes + np.minimum(above / 2, 4 * np.r_[above[1:], 0]), highs)
    is_point = np.isin(nodes, points)
    lows = np.where(is_point | is_low_end, nodes, lows)
    highs = np.where(is_point | is_high_end, nodes, highs)
    return Atoms(nodes[:, None], lows[:, None], highs[:, None])


def _inner_nodes(ordered: np.ndarray) -> np.ndarray:
    """Place nodes among sorted values: quantiles for the bulk, and even steps for the tails."""
    n_runs = min(_QUANTILE_NODES, len(ordered) // MIN_GROUP_ROWS)
    if n_runs < 2:
        return np.empty(0)
    # Each node is a mean over the rows where two runs meet, so the ends have a run each too.
    meetings = np.arange(1, n_runs) * len(ordered) // n_runs
    quantiles = ordered[meetings[:, None] + np.arange(-2, 2)].mean(axis=1)
    # Steps serve only where there are rows enough to share each.
    inside = ordered[MIN_GROUP_ROWS:-MIN_GROUP_ROWS]
    if len(inside) < 2 * MIN_GROUP_ROWS * _QUANTILE_NODES:
        return quantiles
    counts, edges = np.histogram(inside, _EVEN_NODES)
    steps = (edges[:-1] + edges[1:]) / 2
    return np.r_[quantiles, steps[counts >= MIN_GROUP_ROWS]]


def _end_step(sample: np.ndarray) -> float:
    """Find the power of ten to which a grid's ends are rounded. That never changes their sign."""
    width = 4 * column_spreads(sample[:, None], np.ones(len(sample)))[0]
    return 10.0 ** np.floor(np.log10(_END_STEP * width))


def _joint_atoms(sample: np.ndarray) -> Atoms:
    """Make the atoms of (n, k) responses: their common rows, and means of a few others each."""
    rows, counts = np.unique(sample, axis=0, return_counts=True)
    is_common = counts >= max(MIN_GROUP_ROWS, _COMMON_SHARE * len(sample))
    atoms = rows[is_common]
    others = clip_wild_values(rows)[~is_common]
    if len(others) >= MIN_GROUP_ROWS or not len(atoms):
        units = column_spreads(sample, np.ones(len(sample)))
        count = max(1, len(others) // MIN_GROUP_ROWS)
        means = microaggregate(others, outermost_first(others, units), count, units, 0)
        closest = others[nearest(means, others, units)]
        means = _restore_spread(means, others)
        # A common value, such as zero, would be lost in a mean.
        for j, column in enumerate(sample.T):
            values, counts = np.unique(column, return_counts=True)
            common = values[counts >= max(2 * MIN_GROUP_ROWS, _COMMON_SHARE * len(column))]
            means[:, j] = np.where(np.isin(closest[:, j], common), closest[:, j], means[:, j])
        atoms = np.unique(np.r_[atoms, means], axis=0)
    return Atoms.at(atoms[neighbourly_order(atoms)])


def _restore_spread(means: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Stretch means of some rows to the rows' own spread, while they stay in the rows' range."""
    center = means.mean(axis=0)
    spreads = means.std(axis=0)
    widened = center + (means - center) * rows.std(axis=0) / np.where(spreads > 0, spreads, np.inf)
    return np.where((rows.min(axis=0) < widened) & (widened < rows.max(axis=0)), widened, means)


def assign_to_atoms(atoms: Atoms, values: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Share the (n,) weights of (n, k) responses among the atoms, as a sparse (atoms, n).

    On a grid, a row is split between the two nearest nodes, which keeps its mean (linear binning).
    Otherwise it goes to the nearest atom.
    """
    nodes = atoms.values
    rows = np.arange(len(values))
    shape = (len(nodes), len(values))
    if nodes.shape[1] > 1 or len(nodes) == 1:
        units = column_spreads(nodes, np.ones(len(nodes)))
        _, closest = KDTree(nodes / units).query(values / units)
        return sparse.csr_array((weights, (closest, rows)), shape)
    places = np.interp(values[:, 0], nodes[:, 0], np.arange(len(nodes)))
    below = np.minimum(places.astype(np.int64), len(nodes) - 2)
    weights_above = weights * (places - below)
    entries = np.r_[weights - weights_above, weights_above]
    return sparse.csr_array((entries, (np.r_[below, below + 1], np.r_[rows, rows])), shape)
