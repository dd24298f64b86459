"""The stack's ridge members: a kernel ridge machine on each view, and one on any covariates alone.

They use no labels to choose their features, so they are fitted from sums over blocks of bags, and
many fits share one pass. For each view, tasks choose the landmark bags, sum the kernel values'
products block by block, and solve for every penalty. Only coefficients, landmarks and a sample's
residuals reach the client, and of very many bags the totals.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import dask.array as da
import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_columns,
    add_task,
    add_tree,
    add_value,
    graph_of,
    row_bounds,
    row_key,
    sum_parts,
    unique_name,
)
from kmedist.compute.persist import persist_keys
from kmedist.compute.progress import Stage
from kmedist.data.bag_table import constant
from kmedist.data.sampling import choose_bags
from kmedist.embedding.small_bags import are_summaries
from kmedist.hashing import fingerprint
from kmedist.learn.stack.machine import describe_ridge_members
from kmedist.learn.stack.members import (
    MAX_SMALL_GROUP,
    Examples,
    Member,
    MemberFit,
    StackInputs,
    StackJob,
)
from kmedist.learn.stack.ridge_solving import RidgeFeatures, RidgeRows, block_sums, solve_member
from kmedist.solvers.ridge import RidgeSums
from kmedist.store.checkpoints import sum_blocks

_N_PENALTIES = 12
_MIN_PENALTY = 1e-4
# Up to this many bags, every bag of several rows is a landmark.
_MAX_LANDMARKS = 1024
_MIN_LANDMARKS = 512
# Between those, bags × landmarks² stays at this.
_WORK = 2**33
_CANDIDATES_PER_LANDMARK = 2
# With few bags, small penalties amplify the rounding of float32 kernel values.
_MAX_FLOAT64_BAGS = 4096
# From so many bags and blocks on, the sums are small beside the data, and come through the client,
# which can then resume them.
_MIN_STREAMED_BAGS = _WORK // _MIN_LANDMARKS**2
_MIN_STREAMED_BLOCKS = 128
# Each part of a pass has sums of its own, which bounds how many fits can share that pass.
_MAX_FITS_IN_A_PASS = 5
_FITTING = Stage("Fitting", is_long=True)


@dataclass(frozen=True, eq=False)
class Pass:
    """The plan of one pass over the bags, which sums them apart by their ``parts``.

    A bag of part −1 is not used. Each fit trains on the parts that ``fits`` lists for it. With
    ``refits``, it holds out each of those parts in turn, and otherwise each group, by a formula.
    """

    parts: np.ndarray
    fits: list[list[int]]
    refits: bool


def plan_passes(job: StackJob) -> Iterator[Pass]:
    """Plan the passes that fit on each of a job's training sets, in order."""
    groups = job.examples.groups
    if np.bincount(groups).max() > MAX_SMALL_GROUP:
        for rows in job.trains:
            parts = np.full(len(groups), -1, np.int8)
            parts[rows] = job.inner_folds(rows)
            yield Pass(parts, [list(range(parts.max() + 1))], refits=True)
        return
    # Fits share a pass while the bags that they leave out do not overlap, as those of folds do not.
    left_out: list[np.ndarray] = []
    for rows in job.trains:
        mask = np.ones(len(groups), bool)
        mask[rows] = False
        if len(left_out) == _MAX_FITS_IN_A_PASS or any((mask & other).any() for other in left_out):
            yield _shared_pass(left_out)
            left_out = []
        left_out.append(mask)
    yield _shared_pass(left_out)


def _shared_pass(left_out: list[np.ndarray]) -> Pass:
    """Put the bags that fit i leaves out in part i + 1, and those that all fits use in part 0."""
    parts = np.zeros(len(left_out[0]), np.int8)
    for fit, mask in enumerate(left_out):
        parts[mask] = fit + 1
    used = np.unique(parts).tolist()
    fits = [[part for part in used if part != fit + 1] for fit in range(len(left_out))]
    return Pass(parts, fits, refits=False)


class RidgeMembers(Member, name="ridge"):
    """A ridge machine under an RBF kernel on each view, and one on any covariates alone."""

    def __init__(self, inputs: StackInputs) -> None:
        super().__init__(inputs)
        covariates = inputs.covariates
        self._covariate_values = None if covariates is None else covariates.values(inputs.embedded)
        # Each member's ``RidgeFeatures`` stay on the workers, under the keys of this graph.
        self._features = _fit_features(inputs)
        self._names = inputs.space.features.member_names
        self._columns = list(inputs.space.features.only(self._names).columns.values())
        if covariates is not None:
            alone = RidgeFeatures(None, np.empty((0, 0)), covariates)
            add_value(self._features, unique_name("member"), alone)
            self._columns.append(slice(0))

    def describe(self) -> dict[str, str]:
        return describe_ridge_members(self.inputs.space, self.inputs.covariates)

    def fit_many(self, job: StackJob) -> Iterator[list[MemberFit]]:
        values = self.inputs.view_values(names=self._names)
        is_all_sampled = len(job.sample) == len(values)
        sample_values = (
            values if is_all_sampled else self.inputs.view_values(job.sample, self._names)
        )
        penalties = np.geomspace(_MIN_PENALTY, max(30, len(values) / 100), _N_PENALTIES)
        for plan in plan_passes(job):
            graph = graph_of(values, sample_values) | self._features
            sample = add_value(graph, unique_name("sample"), self._rows(job, plan, job.sample))
            sums = self._add_sums(graph, values, job, plan)
            solve = partial(
                solve_member,
                sample_weights=job.sample_weights,
                fits=plan.fits,
                refits=plan.refits,
                penalties=penalties,
            )
            keys = []
            for features, own_sums, columns in zip(
                self._features, sums, self._columns, strict=True
            ):
                inputs = (features, own_sums, add_columns(graph, sample_values, columns), sample)
                keys.append(add_task(graph, unique_name("ridge"), solve, *inputs))
            by_member = run_graph(graph, keys, _FITTING)
            yield from map(list, zip(*by_member, strict=True))

    def _rows(self, job: StackJob, plan: Pass, rows: np.ndarray | slice) -> RidgeRows:
        covariates = None if self._covariate_values is None else self._covariate_values[rows]
        return RidgeRows(job.examples.take(rows), covariates, plan.parts[rows])

    def _add_sums(self, graph: Graph, values: da.Array, job: StackJob, plan: Pass) -> list[Key]:
        """Add the tasks that give each member's ``RidgeSums`` for each part of the bags."""
        name = unique_name("examples")
        bounds = row_bounds(values)
        blocks = [
            (row_key(values, i), add_value(graph, (name, i), self._rows(job, plan, rows)))
            for i, rows in enumerate(map(slice, bounds[:-1], bounds[1:]))
        ]

        def add_terms(members: list[Key], columns: list[slice]) -> list[Key]:
            name = unique_name("sums")
            return [
                add_task(graph, (name, i), block_sums, *block, *members, columns=columns)
                for i, block in enumerate(blocks)
            ]

        if len(values) < _MIN_STREAMED_BAGS or len(blocks) < _MIN_STREAMED_BLOCKS:
            pairs = zip(self._features, self._columns, strict=True)
            totals = [add_tree(graph, add_terms([key], [own]), sum_parts) for key, own in pairs]
            return [add_task(graph, unique_name("sums"), itemgetter(0), key) for key in totals]
        terms = add_terms(list(self._features), self._columns)
        identify = partial(self._identity, values, job.examples, plan)
        totals = sum_blocks(graph, terms, _FITTING, identify, classes=[RidgeSums])
        return [add_value(graph, unique_name("sums"), total) for total in totals]

    def _identity(self, values: da.Array, examples: Examples, plan: Pass) -> object:
        """Give what a pass's sums depend on, beyond the job. Landmarks vary with the processor."""
        name = unique_name("identity")
        graph = dict(self._features)
        keys = [add_task(graph, (name, i), _digest, key) for i, key in enumerate(self._features)]
        labels = (examples.targets, examples.weights)
        return self.inputs.space.identity, run_graph(graph, keys), values.chunks, plan.parts, labels


def _digest(features: RidgeFeatures) -> str:
    basis = features.basis
    return fingerprint(None if basis is None else (basis.lengthscale, basis.landmarks))


def _fit_features(inputs: StackInputs) -> Graph:
    """Fit each view's ``RidgeFeatures`` on a sample of the bags, and keep them on the workers."""
    bags = inputs.embedded
    n_bags = len(bags)
    weights = constant(1, n_bags) if bags.bag_weights is None else bags.bag_weights
    n_landmarks = int(np.clip((_WORK / n_bags) ** 0.5, _MIN_LANDMARKS, _MAX_LANDMARKS))
    rng = np.random.default_rng([inputs.seed, 23])
    rows = choose_bags(weights, n_bags, _CANDIDATES_PER_LANDMARK * n_landmarks, rng)
    views = inputs.space.features.only(inputs.space.features.member_names)
    values = inputs.view_values(rows, views.names)
    graph = graph_of(values)
    fit = partial(
        RidgeFeatures.fit,
        weights=weights[rows] / weights.mean(),
        is_summary=are_summaries(inputs.embedded_at(rows)),
        n_landmarks=n_landmarks,
        covariates=inputs.covariates,
        seed=inputs.seed,
        dtype="float64" if n_bags <= _MAX_FLOAT64_BAGS else inputs.space.features.dtype,
    )
    keys = [
        add_task(graph, unique_name("level2"), fit, add_columns(graph, values, columns), view=view)
        for view, columns in views.columns.items()
    ]
    return persist_keys(graph, keys, "Fitting level 2")
