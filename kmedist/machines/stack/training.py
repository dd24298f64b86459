"""Fitting stacks on the workers, from sums over blocks of bags.

For each view, tasks choose the landmark bags, sum the kernel values' products block by block, and
solve for every penalty. Only coefficients, landmarks and a sample's residuals reach the client,
and of very many bags the totals.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import dask.array as da
import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_tree,
    add_value,
    graph_of,
    row_bounds,
    row_key,
    take_columns,
    unique_name,
)
from kmedist.compute.persist import persist_keys
from kmedist.compute.progress import Stage
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import constant, scaled
from kmedist.data.covariates import Covariates
from kmedist.data.sampling import choose_bags
from kmedist.data.space import Space
from kmedist.embedding.embed import plan_embedding
from kmedist.embedding.small_bags import are_summaries, distinct_bags
from kmedist.hashing import fingerprint
from kmedist.kernels import RBF
from kmedist.kernels.features import Nystrom
from kmedist.machines.stack.design import Examples, Pass, plan_passes, validation_sample
from kmedist.machines.stack.machine import SHAPE_VIEW, StackMachine, ViewBasis
from kmedist.machines.stack.members import (
    Member,
    MemberFit,
    Validation,
    add_by_cell,
    block_sums,
    solve_member,
)
from kmedist.machines.stack.streamed_sums import streamed_sums
from kmedist.machines.stack.weights import stack_weights
from kmedist.store.checkpoints import are_kept

_N_PENALTIES = 12
_LEAST_PENALTY = 1e-4
# Up to this many bags, every bag of several rows is a landmark.
_MAX_LANDMARKS = 1024
_FEWEST_LANDMARKS = 512
# Between those, bags × landmarks² stays at this.
_WORK = 2**33
_CANDIDATES_PER_LANDMARK = 2
# With few bags, small penalties amplify the rounding of float32 kernel values.
_MOST_FLOAT64_BAGS = 4096
# From so many bags and blocks on, the sums are small beside the data, and come through the client.
_FEWEST_STREAMED_BAGS = _WORK // _FEWEST_LANDMARKS**2
_FEWEST_STREAMED_BLOCKS = 128
_FITTING = Stage("Fitting", is_long=True)


class CovariateFit(NamedTuple):
    """The machines on the covariates alone, and their scores for a stack's ``held_out`` rows."""

    coef: np.ndarray
    intercepts: np.ndarray
    held_out_scores: np.ndarray


@dataclass(frozen=True, eq=False)
class StackFit:
    """A fitted stack, in the targets' units, and what its fit learned.

    ``held_out`` are the rows of the validation sample that it trained on, with the weights that
    they stand for and the stack's held-out scores. Each member has a mean squared held-out residual
    and a weight: the views in order, and last any ``covariates_alone``.
    """

    machine: StackMachine
    intercepts: np.ndarray
    held_out: np.ndarray
    held_out_weights: np.ndarray
    held_out_scores: np.ndarray
    view_losses: np.ndarray
    view_weights: np.ndarray
    covariates_alone: CovariateFit | None


class StackTrainer:
    """Fits stacks to some bags, or to their embeddings in ``space``'s views.

    What uses no labels is computed once, for any targets and any subsets of the bags.
    ``inner_folds`` divides some examples by group, given a seed.
    """

    def __init__(
        self,
        data: Collection,
        space: Space,
        covariates: Covariates | None,
        inner_folds: Callable[[Examples, int], np.ndarray],
        seed: int,
    ) -> None:
        self.data = data
        self._covariate_values = None if covariates is None else covariates.values(data)
        self._space = space
        self._covariates = covariates
        self._inner_folds = inner_folds
        self._seed = seed
        self._members = _fit_members(data, space, covariates, seed)
        self._columns = list(space.features.columns.values())
        if covariates is not None:
            alone = Member(None, np.empty((0, 0)), covariates)
            add_value(self._members, unique_name("member"), alone)
            self._columns.append(slice(0))

    def fits(self, examples: Examples, trains: Sequence[np.ndarray]) -> Iterator[StackFit]:
        """A stack for each array of rows."""
        data = self.data
        weights = scaled(examples.weights, 1 / examples.weights.mean())
        examples = replace(examples, weights=weights, covariates=self._covariate_values)
        sample, sample_weights = validation_sample(examples, self._seed)
        values = _values(data, self._space)
        sample_values = values if len(sample) == len(data) else _values(data[sample], self._space)
        penalties = np.geomspace(_LEAST_PENALTY, max(30, len(data) / 100), _N_PENALTIES)

        def inner_folds(rows: np.ndarray) -> np.ndarray:
            return self._inner_folds(examples.take(rows), self._seed)

        for plan in plan_passes(examples.groups, trains, inner_folds):
            graph = graph_of(values, sample_values) | self._members
            validation = Validation(examples.take(sample), plan.cells[sample], sample_weights)
            validation_key = add_value(graph, unique_name("validation"), validation)
            block_keys = _add_examples(graph, values, examples, plan)
            options = {"fits": plan.trained_cells, "refits": plan.refits, "penalties": penalties}
            keys = []
            members = dict(zip(self._members, self._columns, strict=True))
            if len(data) >= _FEWEST_STREAMED_BAGS and len(block_keys) >= _FEWEST_STREAMED_BLOCKS:
                cells = sorted({cell for cells in plan.trained_cells for cell in cells})
                identity = self._sums_identity(values, plan) if are_kept() else None
                totals = streamed_sums(
                    graph, values, block_keys, members, cells, _FITTING, identity
                )
                sum_keys = [add_value(graph, unique_name("sums"), total) for total in totals]
            else:
                sum_keys = [_add_sums(graph, values, block_keys, *each) for each in members.items()]
            for (member, columns), sums in zip(members.items(), sum_keys, strict=True):
                inputs = (member, sums, _add_columns(graph, sample_values, columns), validation_key)
                keys.append(add_task(graph, unique_name("ridge"), solve_member, *inputs, **options))
            by_member = run_graph(graph, keys, _FITTING)
            for cells, fits in zip(plan.trained_cells, zip(*by_member, strict=True), strict=True):
                is_used = np.isin(validation.cells, cells)
                yield self._stack(fits, examples, sample[is_used], sample_weights[is_used])

    def _sums_identity(self, values: da.Array, plan: Pass) -> object:
        """What a pass's sums depend on, beyond the job. Processors may differ in the members."""
        name = unique_name("identity")
        graph = dict(self._members)
        keys = [add_task(graph, (name, i), _identity, key) for i, key in enumerate(self._members)]
        return self._space.identity, run_graph(graph, keys), values.chunks, plan.cells

    def _stack(
        self, fits: Sequence[MemberFit], examples: Examples, rows: np.ndarray, weights: np.ndarray
    ) -> StackFit:
        """Weigh the members' machines by their residuals on these rows, and join them."""
        residuals = np.array([fit.residuals.T for fit in fits])
        groups = examples.groups[rows]
        shares = np.empty((len(fits), residuals.shape[2]))
        for targets in examples.target_sets:
            chosen = stack_weights(residuals[:, :, targets], weights, groups, self._seed)
            shares[:, targets] = chosen[:, None]
        weighed = list(zip(fits, shares[:, :, None], strict=True))
        # The shape view is always read, for novelty, so a stack is never without one.
        views = [
            (fit.basis, share * fit.view_coef)
            for fit, share in weighed
            if fit.basis is not None and (share.any() or fit.basis.view == SHAPE_VIEW)
        ]
        machine = StackMachine(
            self._space,
            [basis for basis, _ in views],
            np.hstack([coef for _, coef in views]),
            self._covariates,
            np.sum([share * fit.covariate_coef for fit, share in weighed], axis=0),
        )

        truth = examples.targets[rows]
        deviations = truth - np.average(truth, axis=0, weights=weights)
        variance = (weights @ np.square(deviations)).sum() or 1.0
        alone = None
        if self._covariates is not None:
            alone = CovariateFit(fits[-1].coef, fits[-1].intercepts, truth - residuals[-1])
        return StackFit(
            machine=machine,
            intercepts=(shares * [fit.intercepts for fit in fits]).sum(axis=0),
            held_out=rows,
            held_out_weights=weights,
            held_out_scores=truth - np.einsum("vnk,vk->nk", residuals, shares),
            view_losses=(weights @ np.square(residuals)).sum(axis=1) / variance,
            view_weights=shares.mean(axis=1),
            covariates_alone=alone,
        )


def _identity(member: Member) -> str:
    basis = member.basis
    return fingerprint(None if basis is None else (basis.kernel.identity(), basis.landmarks))


def _values(data: Collection, space: Space) -> da.Array:
    if isinstance(data, Embeddings):
        return data.values
    assert isinstance(data, Distributions)
    return plan_embedding(data, space.features)[0]


def _add_columns(graph: Graph, values: da.Array, columns: slice) -> Key:
    """Add a task that gathers some columns of all the rows."""
    taken = take_columns(values, columns)
    graph |= graph_of(taken)
    keys = [row_key(taken, block) for block in range(taken.numblocks[0])]
    return add_task(graph, unique_name("rows"), _stack_rows, *keys)


def _stack_rows(*blocks: np.ndarray) -> np.ndarray:
    return np.concatenate(blocks)


def _fit_members(data: Collection, space: Space, covariates: Covariates | None, seed: int) -> Graph:
    """Each view's ``Member``, which stays on the workers. No label is used."""
    n_bags = len(data)
    weights = constant(1, n_bags) if data.bag_weights is None else data.bag_weights
    n_landmarks = int(np.clip((_WORK / n_bags) ** 0.5, _FEWEST_LANDMARKS, _MAX_LANDMARKS))
    rng = np.random.default_rng([seed, 23])
    rows = choose_bags(weights, n_bags, _CANDIDATES_PER_LANDMARK * n_landmarks, rng)
    sample = data if len(rows) == n_bags else data[rows]
    values = _values(sample, space)
    graph = graph_of(values)
    options = {
        "weights": weights[rows] / weights.mean(),
        "is_summary": are_summaries(sample),
        "features": Nystrom(n_landmarks),
        "covariates": covariates,
        "seed": seed,
        "dtype": "float64" if n_bags <= _MOST_FLOAT64_BAGS else space.features.dtype,
    }
    keys = []
    for view, columns in space.features.columns.items():
        candidates = _add_columns(graph, values, columns)
        name = unique_name("level2")
        keys.append(add_task(graph, name, _fit_member, candidates, view=view, **options))
    return persist_keys(graph, keys, "Fitting level 2")


def _fit_member(
    embeddings: np.ndarray,
    view: str,
    weights: np.ndarray,
    is_summary: np.ndarray,
    features: Nystrom,
    covariates: Covariates | None,
    seed: int,
    dtype: str,
) -> Member:
    points, weights, is_summary = distinct_bags(embeddings, weights, is_summary)
    kernel = RBF().fit_isotropic(points, weights)
    arrays = features.fit_in_any_basis(kernel, points, weights, seed, "float32", is_summary).arrays
    landmarks = arrays["landmarks"].astype(embeddings.dtype)
    return Member(ViewBasis(view, kernel, landmarks, dtype), arrays["whitening"], covariates)


def _add_examples(graph: Graph, values: da.Array, examples: Examples, plan: Pass) -> list[Key]:
    """Add each block's examples and cells, which all the members' tasks share."""
    name = unique_name("examples")
    bounds = row_bounds(values)
    return [
        add_value(graph, (name, block), (examples.take(rows), plan.cells[rows]))
        for block, rows in enumerate(map(slice, bounds[:-1], bounds[1:]))
    ]


def _add_sums(
    graph: Graph, values: da.Array, block_keys: list[Key], member: Key, columns: slice
) -> Key:
    """Add the tasks that give one member's ``RidgeSums`` for each cell."""
    name = unique_name("sums")
    keys = [
        add_task(graph, (name, i), block_sums, member, row_key(values, i), key, columns=columns)
        for i, key in enumerate(block_keys)
    ]
    return add_tree(graph, keys, add_by_cell)
