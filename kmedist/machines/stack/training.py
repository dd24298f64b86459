"""Fitting stacks on the workers, from sums over blocks of bags.

For each view, tasks choose the landmark bags, sum the kernel values' products block by block, and
solve for every penalty. Only coefficients, landmarks and a sample's residuals reach the client.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import dask.array as da
import numpy as np

from kmedist.cluster.execution import keep, run
from kmedist.cluster.graphs import (
    Graph,
    Key,
    add_task,
    add_tree,
    add_value,
    graph_of,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.cluster.stage import Stage
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.sampling import choose_bags, distinct_points
from kmedist.data.space import Space
from kmedist.embedding.plan import plan_embedding
from kmedist.features import Nystrom
from kmedist.kernels import RBF
from kmedist.machines.stack.design import Examples, Pass, plan_passes, validation_sample
from kmedist.machines.stack.machine import StackMachine, ViewBasis
from kmedist.machines.stack.ridge import RidgePath, RidgeSums
from kmedist.machines.stack.weights import stack_weights

_N_PENALTIES = 12
_LEAST_PENALTY = 1e-4
# Up to this many bags, every bag is a landmark, and the machines are exact.
_MOST_LANDMARKS = 1024
_FEWEST_LANDMARKS = 512
# Between those, bags × landmarks² stays at this.
_WORK = 2**33
_CANDIDATES_PER_LANDMARK = 2
# With few bags, small penalties amplify the rounding of float32 kernel values.
_MOST_FLOAT64_BAGS = 4096


@dataclass(frozen=True, eq=False)
class StackFit:
    """A fitted stack, in the targets' units, and what its fit learned.

    ``held_out`` are the rows of the validation sample that it trained on, with the weights that
    they stand for and the stack's held-out scores. Each view has a mean squared held-out residual
    and a weight.
    """

    machine: StackMachine
    intercepts: np.ndarray
    held_out: np.ndarray
    held_out_weights: np.ndarray
    held_out_scores: np.ndarray
    view_losses: np.ndarray
    view_weights: np.ndarray


@dataclass(frozen=True, eq=False)
class _Level2:
    """A view's basis, and the matrix that whitens its values to Nyström features."""

    basis: ViewBasis
    whitening: np.ndarray


@dataclass(frozen=True, eq=False)
class _Validation:
    """The validation sample's examples and cells, and the weights that its bags stand for."""

    examples: Examples
    cells: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class _ViewFit:
    """One view's machine at its best penalties, and the sample's held-out residuals."""

    basis: ViewBasis
    coef: np.ndarray
    intercepts: np.ndarray
    residuals: np.ndarray


def fit_stacks(
    data: Collection,
    space: Space,
    examples: Examples,
    trains: Sequence[np.ndarray],
    inner_folds: Callable[[np.ndarray], np.ndarray],
    seed: int,
) -> Iterator[StackFit]:
    """A stack for each array of rows. ``data`` is bags, or their embeddings in ``space``'s views.

    What uses no labels is computed once for all. ``inner_folds`` divides rows by group.
    """
    examples = replace(examples, weights=examples.weights / examples.weights.mean())
    columns = space.features.columns
    level2s = _fit_level2s(data, space, examples.weights, seed)
    sample, sample_weights = validation_sample(examples, seed)
    sample_examples = replace(
        examples,
        targets=examples.targets[sample],
        weights=examples.weights[sample],
        groups=examples.groups[sample],
        strata=examples.strata[sample],
    )
    values = _values(data, space)
    sample_values = values if len(sample) == len(data) else _values(data[sample], space)
    penalties = np.geomspace(_LEAST_PENALTY, max(30, len(data) / 100), _N_PENALTIES)

    for plan in plan_passes(examples.groups, trains, inner_folds):
        graph = graph_of(values, sample_values) | level2s
        validation = _Validation(sample_examples, plan.cells[sample], sample_weights)
        validation_key = add_value(graph, unique_name("validation"), validation)
        label_keys = _add_labels(graph, values, examples, plan)
        keys = []
        for level2, view_columns in zip(level2s, columns.values(), strict=True):
            sums = _add_sums(graph, values, label_keys, level2, view_columns, plan.n_cells)
            rows = _add_columns(graph, sample_values, view_columns)
            options = {"fits": plan.trained_cells, "refits": plan.refits, "penalties": penalties}
            name = unique_name("ridge")
            keys.append(
                add_task(graph, name, _solve_view, level2, sums, rows, validation_key, **options)
            )
        by_view = run(graph, keys, Stage("Fitting", is_long=True))
        for cells, view_fits in zip(plan.trained_cells, zip(*by_view, strict=True), strict=True):
            is_used = np.isin(validation.cells, cells)
            yield _stack(space, view_fits, examples, sample[is_used], sample_weights[is_used], seed)


def _values(data: Collection, space: Space) -> da.Array:
    if isinstance(data, Embeddings):
        return data.values
    assert isinstance(data, Distributions)
    return plan_embedding(data, space.features)[0]


def _add_columns(graph: Graph, values: da.Array, columns: slice) -> Key:
    """Add a task that gathers some columns of all the rows."""
    name = unique_name("columns")
    keys = [
        add_task(graph, (name, block), _take_columns, row_key(values, block), columns=columns)
        for block in range(values.numblocks[0])
    ]
    return add_task(graph, unique_name("rows"), _stack_rows, *keys)


def _take_columns(block: np.ndarray, columns: slice) -> np.ndarray:
    return block[:, columns].copy()


def _stack_rows(*blocks: np.ndarray) -> np.ndarray:
    return np.concatenate(blocks)


def _fit_level2s(data: Collection, space: Space, weights: np.ndarray, seed: int) -> Graph:
    """Each view's ``_Level2``, which stays on the workers. No label is used."""
    n_bags = len(data)
    n_landmarks = int(np.clip((_WORK / n_bags) ** 0.5, _FEWEST_LANDMARKS, _MOST_LANDMARKS))
    rng = np.random.default_rng([seed, 23])
    rows = choose_bags(weights, n_bags, _CANDIDATES_PER_LANDMARK * n_landmarks, rng)
    values = _values(data if len(rows) == n_bags else data[rows], space)
    graph = graph_of(values)
    options = {
        "weights": weights[rows],
        "features": Nystrom(n_landmarks),
        "seed": seed,
        "dtype": "float64" if n_bags <= _MOST_FLOAT64_BAGS else space.features.dtype,
    }
    keys = []
    for view, columns in space.features.columns.items():
        candidates = _add_columns(graph, values, columns)
        name = unique_name("level2")
        keys.append(add_task(graph, name, _fit_level2, candidates, view=view, **options))
    return keep(graph, keys, "Fitting level 2")


def _fit_level2(
    embeddings: np.ndarray, view: str, weights: np.ndarray, features: Nystrom, seed: int, dtype: str
) -> _Level2:
    points, weights = distinct_points(embeddings, weights)
    points = points.astype(np.float64)
    kernel = RBF().fit_isotropic(points, weights)
    arrays = features.fit_in_any_basis(kernel, points, weights, seed, "float32").arrays
    landmarks = arrays["landmarks"].astype(embeddings.dtype)
    return _Level2(ViewBasis(view, kernel, landmarks, dtype), arrays["whitening"])


def _add_labels(graph: Graph, values: da.Array, examples: Examples, plan: Pass) -> list[Key]:
    """Add each block's targets, weights and cells, which all the views' tasks share."""
    name = unique_name("labels")
    bounds = row_bounds(values)
    keys = []
    for block, rows in enumerate(map(slice, bounds[:-1], bounds[1:])):
        labels = (examples.targets[rows], examples.weights[rows], plan.cells[rows])
        keys.append(add_value(graph, (name, block), labels))
    return keys


def _add_sums(
    graph: Graph, values: da.Array, label_keys: list[Key], level2: Key, columns: slice, n_cells: int
) -> Key:
    """Add the tasks that give one view's ``RidgeSums`` for each cell."""
    name = unique_name("sums")
    options = {"columns": columns, "n_cells": n_cells}
    keys = [
        add_task(graph, (name, block), _block_sums, level2, row_key(values, block), key, **options)
        for block, key in enumerate(label_keys)
    ]
    return add_tree(graph, keys, _add_by_cell)


def _block_sums(
    level2: _Level2,
    embeddings: np.ndarray,
    labels: tuple[np.ndarray, np.ndarray, np.ndarray],
    columns: slice,
    n_cells: int,
) -> dict[int, RidgeSums]:
    targets, weights, cells = labels
    sums = {}
    for cell in range(n_cells):
        rows = np.flatnonzero(cells == cell)
        if len(rows):
            values = level2.basis(embeddings[rows, columns])
            sums[cell] = RidgeSums.of(values, targets[rows], weights[rows])
    return sums


def _add_by_cell(*parts: dict[int, RidgeSums]) -> dict[int, RidgeSums]:
    cells = sorted({cell for part in parts for cell in part})
    return {cell: RidgeSums.total([part[cell] for part in parts if cell in part]) for cell in cells}


def _solve_view(
    level2: _Level2,
    cell_sums: dict[int, RidgeSums],
    embeddings: np.ndarray,
    validation: _Validation,
    fits: list[list[int]],
    refits: bool,
    penalties: np.ndarray,
) -> list[_ViewFit]:
    """One view's machine for each fit, given the cells that it trains on."""
    sums = {cell: part.transformed(level2.whitening) for cell, part in cell_sums.items()}
    features = level2.basis(embeddings) @ level2.whitening
    examples = validation.examples

    def path_on(cells: Sequence[int]) -> RidgePath:
        return RidgePath(RidgeSums.total([sums[cell] for cell in cells]), penalties)

    view_fits = []
    for cells in fits:
        rows = np.flatnonzero(np.isin(validation.cells, cells))
        x = features[rows]
        y = examples.targets[rows]
        path = path_on(cells)
        if refits:
            residuals = np.empty((len(penalties), *y.shape))
            for cell in cells:
                test = validation.cells[rows] == cell
                others = [other for other in cells if other != cell]
                residuals[:, test] = path_on(others).residuals(x[test], y[test])
        else:
            residuals = path.held_out_residuals(x, y, examples.weights[rows], examples.groups[rows])

        losses = validation.weights[rows] @ np.square(residuals)
        choices = np.empty(y.shape[1], np.int64)
        for targets in examples.target_sets:
            choices[targets] = losses[:, targets].sum(axis=1).argmin()
        coef, intercepts = path.solution(choices)
        chosen = residuals[choices, :, np.arange(len(choices))].T
        view_fits.append(_ViewFit(level2.basis, coef @ level2.whitening.T, intercepts, chosen))
    return view_fits


def _stack(
    space: Space,
    view_fits: Sequence[_ViewFit],
    examples: Examples,
    rows: np.ndarray,
    weights: np.ndarray,
    seed: int,
) -> StackFit:
    """Weigh the views' machines by their residuals on these rows, and join them."""
    residuals = np.array([fit.residuals for fit in view_fits])
    shares = np.empty((len(view_fits), residuals.shape[2]))
    for targets in examples.target_sets:
        chosen = stack_weights(residuals[:, :, targets], weights, examples.groups[rows], seed)
        shares[:, targets] = chosen[:, None]
    members = [(fit, share) for fit, share in zip(view_fits, shares, strict=True) if share.any()]
    coef = np.hstack([share[:, None] * fit.coef for fit, share in members])

    truth = examples.targets[rows]
    deviations = truth - np.average(truth, axis=0, weights=weights)
    variance = (weights @ np.square(deviations)).sum() or 1.0
    return StackFit(
        machine=StackMachine(space, [fit.basis for fit, _ in members], coef),
        intercepts=np.sum([share * fit.intercepts for fit, share in members], axis=0),
        held_out=rows,
        held_out_weights=weights,
        held_out_scores=truth - np.einsum("vnk,vk->nk", residuals, shares),
        view_losses=(weights @ np.square(residuals)).sum(axis=1) / variance,
        view_weights=shares.mean(axis=1),
    )
