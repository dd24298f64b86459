"""Passes over the queries on the workers: for their answers, and for the training rows' weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.compute.execution import one_blas_thread
from kmedist.compute.graphs import (
    add_task,
    add_value,
    array_of,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.compute.progress import Stage
from kmedist.conditional.machine import Answers, ConditionalMachine
from kmedist.data.checks import check_finite
from kmedist.data.rows import Rows, tiles
from kmedist.store.checkpoints import resumable_rows

_PREDICTING = Stage("Predicting", is_long=True)
_QUERIES_PER_BLOCK = 1024
_TRAINING_ROWS_PER_BLOCK = 4096


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """What a model that is not exact needs for its rows' weights, and does not store.

    ``projection`` takes basis values to features, and ``solve`` applies the inverse of their
    regularised second moments. ``blend_shares`` has each row's share in each of any neighbours.
    """

    rows: Rows
    projection: np.ndarray
    solve: Callable[[np.ndarray], np.ndarray]
    total_weight: float
    blend_shares: sparse.csr_array | None


def answer_queries(
    machine: ConditionalMachine,
    x: da.Array,
    answer: Callable[..., Answers],
    arguments: Sequence[np.ndarray] = (),
) -> Answers:
    """``answer(machine, queries, *arguments)`` for all the queries x, block by block.

    An argument has a row for each query, or one row for all.
    """
    graph = graph_of(x)
    name = unique_name("queries")
    shared = add_value(graph, unique_name("machine"), machine)
    keys = []
    for block, (start, stop) in enumerate(pairwise(row_bounds(x))):
        if stop == start:
            continue
        sliced = [values if len(values) == 1 else values[start:stop] for values in arguments]
        key = add_task(
            graph,
            (name, block),
            _answer_block,
            shared,
            row_key(x, block),
            answer=answer,
            arguments=sliced,
            first_row=start,
        )
        keys.append(key)
    job = (answer, arguments, x.chunks)
    runs = resumable_rows(graph, keys, _PREDICTING, lambda: (machine.header(), job))
    return _joined([Answers(*arrays) for arrays in runs])


def _answer_block(
    machine: ConditionalMachine,
    x: np.ndarray,
    answer: Callable[..., Answers],
    arguments: list[np.ndarray],
    first_row: int,
) -> Answers:
    """The answers for one block of queries, worked out in tiles that bound the memory."""
    check_finite(x, "X", first_row)
    arguments = [np.broadcast_to(values, (len(x), *values.shape[1:])) for values in arguments]
    parts = [
        answer(machine, x[rows], *(values[rows] for values in arguments))
        for rows in tiles(len(x), machine.width)
    ]
    return _joined(parts)


def _joined(parts: list[Answers]) -> Answers:
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))


def lazy_weights(
    machine: ConditionalMachine, x: da.Array, training: TrainingRows | None
) -> da.Array:
    """The training rows' weights at the queries x, as (queries, training rows).

    An exact model needs no ``training``, since its atoms are its rows.
    """
    x = in_row_blocks(x, _QUERIES_PER_BLOCK)
    name = unique_name("weights")
    if training is None:
        assert machine.shares is not None
        graph = graph_of(x)
        shared = add_value(graph, unique_name("machine"), machine)
        for i in range(x.numblocks[0]):
            add_task(graph, (name, i, 0), _small_weights, shared, row_key(x, i))
        return array_of(graph, name, (x.chunks[0], machine.shares.shape), np.float64)

    train_x = in_row_blocks(training.rows.x, _TRAINING_ROWS_PER_BLOCK)
    train_weights = in_row_blocks(training.rows.weights, _TRAINING_ROWS_PER_BLOCK)
    graph = graph_of(x, train_x, train_weights)
    with one_blas_thread():
        solved = training.solve(training.projection.T)
    fitted = (machine, training.projection, solved, training.total_weight, training.blend_shares)
    shared = add_value(graph, unique_name("machine"), fitted)
    bounds = row_bounds(train_x)
    for i, j in np.ndindex(x.numblocks[0], train_x.numblocks[0]):
        blocks = (row_key(x, i), row_key(train_x, j), row_key(train_weights, j))
        add_task(graph, (name, i, j), _large_weights, shared, *blocks, first_row=bounds[j])
    return array_of(graph, name, (x.chunks[0], train_x.chunks[0]), np.float64)


def _small_weights(machine: ConditionalMachine, x: np.ndarray) -> np.ndarray:
    """All the training rows' weights, at one block of queries."""
    check_finite(x, "a block of X", 0)
    assert machine.shares is not None
    weights = np.zeros((len(x), len(machine.shares)))
    weights[:, machine.order] = machine.basis(x) @ machine.readout.coef
    return _normalized(machine, x, weights, machine.shares)


def _large_weights(
    fitted: tuple[ConditionalMachine, np.ndarray, np.ndarray, float, sparse.csr_array | None],
    x: np.ndarray,
    train_x: np.ndarray,
    train_weights: np.ndarray,
    first_row: int,
) -> np.ndarray:
    """The weights of one block of training rows, at one block of queries."""
    machine, projection, solved, total_weight, blend_shares = fitted
    check_finite(x, "a block of X", 0)
    correction = machine.correction(x)
    values = machine.basis(x) if correction is None else machine.basis(x) - correction.values
    weights = values @ projection @ solved @ (machine.basis(train_x).T * train_weights)
    if correction is not None:
        assert blend_shares is not None
        here = blend_shares[:, first_row : first_row + len(train_x)]
        weights += (correction.shares @ here).toarray()
    return _normalized(machine, x, weights, train_weights / total_weight)


def _normalized(
    machine: ConditionalMachine, x: np.ndarray, weights: np.ndarray, marginal: np.ndarray
) -> np.ndarray:
    """Raw weights divided by their sum over all the training rows, if the model normalises."""
    if not machine.readout.normalize:
        return weights
    figures, _, is_unsupported = machine.diagnose(x)
    sums = np.where(is_unsupported, 1, figures[:, 0])
    return np.where(is_unsupported[:, None], marginal, weights / sums[:, None])
