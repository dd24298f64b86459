"""A large model's responses, gathered onto a few atoms."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.weighted_sample import Atoms, neighbourly_order

_GRID, _EVEN_GRID, _SAMPLE = 224, 32, 1024


def atoms_for(sample: np.ndarray, low: np.ndarray, high: np.ndarray) -> Atoms:
    """A grid for one column, or else some of the sample's rows. No value lies outside ``low`` and ``high``."""
    if sample.shape[1] > 1:
        rows = np.unique(sample[:_SAMPLE], axis=0)
        return Atoms.at(rows[neighbourly_order(rows)])
    values, counts = np.unique(sample, return_counts=True)
    ends = [min(low[0], values[0]), max(high[0], values[-1])]
    if len(values) <= _GRID:
        return Atoms.at(np.union1d(values, ends)[:, None])
    # Quantiles serve the bulk, and even steps the tails and the valleys.
    levels = np.quantile(sample, np.linspace(0, 1, _GRID), method="inverted_cdf")
    nodes = np.unique(np.r_[levels, np.linspace(values[0], values[-1], _EVEN_GRID), ends])
    # A value that is common in its own right, such as zero, stays a point; and so do the ends.
    is_point = np.isin(
        nodes, np.r_[values[counts > 2 * len(sample) / _GRID], ends, values[[0, -1]]]
    )
    middles = np.r_[nodes[0], (nodes[:-1] + nodes[1:]) / 2, nodes[-1]]
    return Atoms(
        *(
            each[:, None]
            for each in (
                nodes,
                np.where(is_point, nodes, middles[:-1]),
                np.where(is_point, nodes, middles[1:]),
            )
        )
    )


def shares(atoms: Atoms, values: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """(atoms, rows). On a grid each row is split between two nodes, which keeps its mean."""
    nodes, rows, shape = atoms.values, np.arange(len(values)), (len(atoms.values), len(values))
    if nodes.shape[1] > 1 or len(nodes) == 1:
        units = column_spreads(nodes, np.ones(len(nodes)))
        return sparse.csr_array(
            (weights, (KDTree(nodes / units).query(values / units)[1], rows)), shape
        )
    places = np.interp(values[:, 0], nodes[:, 0], np.arange(len(nodes)))
    below = np.minimum(places.astype(np.int64), len(nodes) - 2)
    upper = weights * (places - below)
    return sparse.csr_array(
        (np.r_[weights - upper, upper], (np.r_[below, below + 1], np.r_[rows, rows])), shape
    )
