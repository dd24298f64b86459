"""The weight w(x) that each training row gets at each query, as a lazy array.

Other answers need only the atoms' weights. This is the one that needs the training rows themselves.
"""

from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.compute.execution import one_blas_thread
from kmedist.compute.graphs import in_row_blocks, map_rows, unique_name
from kmedist.conditional.machine import ConditionalMachine
from kmedist.data.checks import check_finite
from kmedist.data.rows import Rows
from kmedist.solvers.ridge import RidgeSystem

_QUERIES_PER_BLOCK = 1024
_TRAINING_ROWS_PER_BLOCK = 4096


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """What a model that is not exact needs for its rows' weights. None of it is stored.

    ``projection`` is the (m, r) map from basis values to whitened features, and ``system`` solves
    the ridge regression on those at ``penalty``. If the model has neighbours, ``blend_shares`` has
    each row's share in each, as a sparse (blends, rows).
    """

    rows: Rows
    projection: np.ndarray
    system: RidgeSystem
    penalty: float
    total_weight: float
    blend_shares: sparse.csr_array | None


@dataclass(frozen=True, eq=False)
class _WeightMap:
    """The part of ``TrainingRows`` that every task needs, with the regression solved."""

    machine: ConditionalMachine
    projection: np.ndarray
    # The (r, m) ridge coefficients that each basis function's moments would get.
    solved: np.ndarray
    total_weight: float
    blend_shares: sparse.csr_array | None


def lazy_weights(
    machine: ConditionalMachine, x: da.Array, training: TrainingRows | None
) -> da.Array:
    """Plan the training rows' weights at the (q, d) queries x, as (q, training rows).

    An exact model needs no ``training``, since its atoms are its rows.
    """
    x = in_row_blocks(x, _QUERIES_PER_BLOCK)
    if training is None:
        assert machine.shares is not None
        return map_rows(x, _exact_weights, machine, len(machine.shares), np.float64)

    rows = training.rows
    with one_blas_thread():
        solved = training.system.solve(training.projection.T, training.penalty)
    weight_map = _WeightMap(
        machine, training.projection, solved, training.total_weight, training.blend_shares
    )
    # As a delayed value, the map travels to each worker only once.
    shared = dask.delayed(weight_map, name=unique_name("weight-map"), traverse=False)
    return da.blockwise(
        _approximate_weights,
        "qn",
        *(x, "qd"),
        *(in_row_blocks(rows.x, _TRAINING_ROWS_PER_BLOCK), "nd"),
        *(in_row_blocks(rows.weights, _TRAINING_ROWS_PER_BLOCK), "n"),
        *(da.arange(len(rows), chunks=_TRAINING_ROWS_PER_BLOCK), "n"),
        *(shared, None),
        concatenate=True,
        name=unique_name("weights"),
        meta=np.empty((0, 0)),
    )


def _exact_weights(machine: ConditionalMachine, x: np.ndarray) -> np.ndarray:
    """Compute all the training rows' weights at one block of queries, on the exact kernel."""
    check_finite(x, "a block of X", 0)
    assert machine.shares is not None
    weights = np.zeros((len(x), len(machine.shares)))
    weights[:, machine.order] = machine.basis(x) @ machine.readout.coef
    return _normalized(machine, x, weights, machine.shares)


def _approximate_weights(
    x: np.ndarray,
    train_x: np.ndarray,
    train_weights: np.ndarray,
    positions: np.ndarray,
    weight_map: _WeightMap,
) -> np.ndarray:
    """Compute the weights of one block of training rows at one block of queries.

    ``positions`` are those of the block's rows among all the training rows.
    """
    machine = weight_map.machine
    check_finite(x, "a block of X", 0)
    correction = machine.correction(x)
    values = machine.basis(x)
    if correction is not None:
        values = values - correction.values
    moments = machine.basis(train_x).T * train_weights
    weights = values @ weight_map.projection @ weight_map.solved @ moments
    if correction is not None:
        assert weight_map.blend_shares is not None
        shares = weight_map.blend_shares[:, positions[0] : positions[-1] + 1]
        weights += (correction.shares @ shares).toarray()
    return _normalized(machine, x, weights, train_weights / weight_map.total_weight)


def _normalized(
    machine: ConditionalMachine, x: np.ndarray, weights: np.ndarray, marginal: np.ndarray
) -> np.ndarray:
    """Divide raw (q, rows) weights by their sum over all the rows, if the model normalises.

    Unsupported queries get the (rows,) ``marginal`` weights.
    """
    if not machine.readout.normalize:
        return weights
    figures, _, is_unsupported = machine.diagnose(x)
    sums = np.where(is_unsupported, 1, figures[:, 0])
    return np.where(is_unsupported[:, None], marginal, weights / sums[:, None])
