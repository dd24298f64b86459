"""Gathering a large model's responses onto a few atoms, as a histogram does onto bins."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.weighted_sample import Atoms, neighbourly_order

_QUANTILE_NODES = 224
_EVEN_NODES = 32
_MOST_ROWS_AS_ATOMS = 1024


def atoms_for(sample: np.ndarray, low: np.ndarray, high: np.ndarray) -> Atoms:
    """Atoms for responses like ``sample``: a grid for one column, or else some of its rows.

    No response lies outside ``low`` and ``high``.
    """
    if sample.shape[1] > 1:
        rows = np.unique(sample[:_MOST_ROWS_AS_ATOMS], axis=0)
        return Atoms.at(rows[neighbourly_order(rows)])
    values, counts = np.unique(sample, return_counts=True)
    ends = [min(low[0], values[0]), max(high[0], values[-1])]
    if len(values) <= _QUANTILE_NODES:
        return Atoms.at(np.union1d(values, ends)[:, None])

    # Quantiles serve the bulk, and even steps the tails and the valleys.
    quantiles = np.quantile(sample, np.linspace(0, 1, _QUANTILE_NODES), method="inverted_cdf")
    even_steps = np.linspace(values[0], values[-1], _EVEN_NODES)
    nodes = np.unique(np.r_[quantiles, even_steps, ends])
    # A value that is common in its own right, such as zero, stays a point; and so do the ends.
    common_values = values[counts > 2 * len(sample) / _QUANTILE_NODES]
    is_point = np.isin(nodes, np.r_[common_values, ends, values[[0, -1]]])
    edges = np.r_[nodes[0], (nodes[:-1] + nodes[1:]) / 2, nodes[-1]]
    lows = np.where(is_point, nodes, edges[:-1])
    highs = np.where(is_point, nodes, edges[1:])
    return Atoms(nodes[:, None], lows[:, None], highs[:, None])


def assign_to_atoms(atoms: Atoms, values: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """The weight that each row gives to each atom, as (atoms, rows).

    On a grid a row is split between two nodes, which keeps its mean. Otherwise it goes to the
    nearest atom.
    """
    nodes = atoms.values
    rows = np.arange(len(values))
    shape = (len(nodes), len(values))
    if nodes.shape[1] > 1 or len(nodes) == 1:
        units = column_spreads(nodes, np.ones(len(nodes)))
        _, nearest = KDTree(nodes / units).query(values / units)
        return sparse.csr_array((weights, (nearest, rows)), shape)
    places = np.interp(values[:, 0], nodes[:, 0], np.arange(len(nodes)))
    below = np.minimum(places.astype(np.int64), len(nodes) - 2)
    weights_above = weights * (places - below)
    entries = np.r_[weights - weights_above, weights_above]
    return sparse.csr_array((entries, (np.r_[below, below + 1], np.r_[rows, rows])), shape)
