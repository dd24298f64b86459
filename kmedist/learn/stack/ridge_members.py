"""The stack's ridge members: a kernel ridge machine on each view, and one on any covariates alone.

They use no labels to choose their features, so they are fitted from sums over blocks of bags, and
many fits share one pass. For each view, tasks choose the landmark bags, sum the kernel values'
products block by block, and solve for every penalty. Only coefficients, landmarks and a sample's
residuals reach the client, and of very many bags the totals.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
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
from kmedist.learn.stack.machine import COVARIATES, describe_ridge_members
from kmedist.learn.stack.members import (
    MAX_SMALL_GROUP,
    MAX_VALIDATION_BAGS,
    Examples,
    Member,
    MemberFit,
    StackInputs,
    StackJob,
)
from kmedist.learn.stack.ridge_solving import RidgeFeatures, RidgeRows, block_sums, solve_member
from kmedist.learn.stack.weighing import member_shares
from kmedist.solvers.ridge import RidgeSums
from kmedist.store.checkpoints import sum_blocks

_N_PENALTIES = 12
_MIN_PENALTY = 1e-4
_FEW_LANDMARKS = 128
_MIDDLE_LANDMARKS = 320
_N_REFINED = 3
# Where more landmarks lowered the held-out loss by less than this share, still more will not.
_MIN_GAIN = 0.01
# Up to this many bags, large machines for all the views cost little more than small ones.
_MAX_UNSCREENED_BAGS = 384
# Up to this many bags, every bag of several rows is a landmark.
_MAX_LANDMARKS = 1024
_MIN_LANDMARKS = 512
# Between those, bags × landmarks² stays at this.
_WORK = 2**32
_CANDIDATES_PER_LANDMARK = 2
# With few bags, small penalties amplify the rounding of float32 kernel values.
_MAX_FLOAT64_BAGS = 4096
# From so many bags and blocks on, the sums are small beside the data, and come through the client,
# which can then resume them.
_MIN_STREAMED_BAGS = 2**15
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
    """A ridge machine under an RBF kernel on each view, and one on any covariates alone.

    Of more than a few bags, every view first gets a small machine, on the validation sample. The
    views that then carry the most weight get larger ones, on all the bags, while that pays.
    """

    def __init__(self, inputs: StackInputs) -> None:
        super().__init__(inputs)
        n_bags = len(inputs.embedded)
        n_landmarks = int(np.clip((_WORK / n_bags) ** 0.5, _MIN_LANDMARKS, _MAX_LANDMARKS))
        dtype = "float64" if n_bags <= _MAX_FLOAT64_BAGS else inputs.space.features.dtype
        self._ladder = [_Machines(inputs, n_landmarks, dtype, uses_all_bags=True)]
        # Of more bags, a further pass would cost more than it could save.
        if _MAX_UNSCREENED_BAGS < n_bags <= MAX_VALIDATION_BAGS:
            self._ladder.insert(0, _Machines(inputs, _MIDDLE_LANDMARKS, dtype, uses_all_bags=True))
        if n_bags > _MAX_UNSCREENED_BAGS:
            self._ladder.insert(0, _Machines(inputs, _FEW_LANDMARKS, dtype, uses_all_bags=False))

    def describe(self) -> dict[str, str]:
        return describe_ridge_members(self.inputs.space, self.inputs.covariates)

    def fit_many(self, job: StackJob) -> Iterator[list[MemberFit]]:
        all_trains = iter(job.trains)
        first, *larger = self._ladder
        for plan in plan_passes(job):
            trains = list(islice(all_trains, len(plan.fits)))
            by_fit = first.fit(job, plan, dict.fromkeys(self.describe(), range(len(trains))))
            if larger:
                _refine(by_fit, larger, job, plan, trains)
            yield from (list(fits.values()) for fits in by_fit)


def _refine(
    by_fit: list[dict[str, MemberFit]],
    ladder: list["_Machines"],
    job: StackJob,
    plan: Pass,
    trains: list[np.ndarray],
) -> None:
    """Replace, in place, the fits of most weight by larger ones, until those gain no more."""
    choices = [_worth_refining(*each, job) for each in zip(by_fit, trains, strict=True)]
    for machines in ladder:
        wanted = {
            name: chosen
            for name in by_fit[0]
            if (chosen := [i for i, choice in enumerate(choices) if choice[name].any()])
        }
        if not wanted:
            return
        for i, larger_fits in enumerate(machines.fit(job, plan, wanted)):
            for name, larger in larger_fits.items():
                smaller = by_fit[i][name]
                by_fit[i][name] = smaller.replaced_by(larger, choices[i][name])
                before, after = (_losses(fit, trains[i], job) for fit in (smaller, larger))
                choices[i][name] &= after < (1 - _MIN_GAIN) * before


def _losses(fit: MemberFit, train: np.ndarray, job: StackJob) -> np.ndarray:
    """Give each target the held-out loss of its whole set of targets."""
    losses = np.square(fit.residuals) @ job.sample_weights[job.is_sampled_from(train)]
    size = job.examples.set_size
    return np.repeat(losses.reshape(-1, size).sum(axis=1), size)


def _worth_refining(
    fits: dict[str, MemberFit], train: np.ndarray, job: StackJob
) -> dict[str, np.ndarray]:
    """Mark, for each member, the targets for which it is among the few of most weight."""
    views = [name for name in fits if name != COVARIATES]
    shares = member_shares([fits[name] for name in views], job, train)
    ranks = np.argsort(np.argsort(-shares, axis=0, kind="stable"), axis=0)
    is_chosen = dict(zip(views, (ranks < _N_REFINED) & (shares > 0), strict=True))
    return {COVARIATES: np.ones(shares.shape[1], bool)} | is_chosen


class _Machines:
    """Ridge machines with so many landmarks. Each one's features are fitted when first needed."""

    def __init__(
        self, inputs: StackInputs, n_landmarks: int, dtype: str, uses_all_bags: bool
    ) -> None:
        self._inputs = inputs
        self._n_landmarks = n_landmarks
        self._dtype = dtype
        self._uses_all_bags = uses_all_bags
        # Each member's ``RidgeFeatures`` stay on the workers, under its key in this graph.
        self._graph = Graph()
        self._keys: dict[str, Key] = {}
        self._covariate_values = None
        if inputs.covariates is not None:
            self._covariate_values = inputs.covariates.values(inputs.embedded)
            alone = RidgeFeatures(None, np.empty((0, 0)), inputs.covariates)
            self._keys[COVARIATES] = add_value(self._graph, unique_name("member"), alone)

    def fit(
        self, job: StackJob, plan: Pass, wanted: Mapping[str, Sequence[int]]
    ) -> list[dict[str, MemberFit]]:
        """Make the ``wanted`` ones of a pass's fits, for each member. Give each fit's by member."""
        inputs = self._inputs
        names = [name for name in wanted if name != COVARIATES]
        self._fit_features([name for name in names if name not in self._keys])
        columns = inputs.space.features.only(names).columns | {COVARIATES: slice(0)}
        members = {self._keys[name]: columns[name] for name in wanted}

        sample_values = inputs.view_values(job.sample, names)
        sample = self._rows(job.examples.take(job.sample), plan, job.sample)
        values = sample_values
        if not self._uses_all_bags:
            rows = sample = sample._replace(examples=job.sampled_examples())
        else:
            rows = self._rows(job.examples, plan, slice(None))
            if len(job.sample) < len(plan.parts):
                values = inputs.view_values(names=names)
        graph = graph_of(values, sample_values) | self._graph
        sums = self._add_sums(graph, members, values, rows)
        shared = add_value(graph, unique_name("sample"), sample)
        solve = partial(
            solve_member,
            sample_weights=job.sample_weights,
            refits=plan.refits,
            penalties=np.geomspace(_MIN_PENALTY, max(30, len(plan.parts) / 100), _N_PENALTIES),
        )
        keys = []
        for (features, own), own_sums, fits in zip(
            members.items(), sums, wanted.values(), strict=True
        ):
            arguments = (features, own_sums, add_columns(graph, sample_values, own), shared)
            parts = [plan.fits[fit] for fit in fits]
            keys.append(add_task(graph, unique_name("ridge"), solve, *arguments, fits=parts))

        by_fit: list[dict[str, MemberFit]] = [{} for _ in plan.fits]
        stage = _FITTING if self._uses_all_bags else _FITTING.label
        for (name, fits), solved in zip(wanted.items(), run_graph(graph, keys, stage), strict=True):
            for fit, member_fit in zip(fits, solved, strict=True):
                by_fit[fit][name] = member_fit
        return by_fit

    def _rows(self, examples: Examples, plan: Pass, rows: np.ndarray | slice) -> RidgeRows:
        covariates = None if self._covariate_values is None else self._covariate_values[rows]
        return RidgeRows(examples, covariates, plan.parts[rows])

    def _add_sums(
        self, graph: Graph, members: dict[Key, slice], values: da.Array, rows: RidgeRows
    ) -> list[Key]:
        """Add the tasks that give each member's ``RidgeSums`` for each part of the bags."""
        name = unique_name("examples")
        bounds = row_bounds(values)
        blocks = [
            (row_key(values, i), add_value(graph, (name, i), rows.take(own)))
            for i, own in enumerate(map(slice, bounds[:-1], bounds[1:]))
        ]

        def add_terms(keys: list[Key]) -> list[Key]:
            name = unique_name("sums")
            columns = [members[key] for key in keys]
            return [
                add_task(graph, (name, i), block_sums, *block, *keys, columns=columns)
                for i, block in enumerate(blocks)
            ]

        if len(values) < _MIN_STREAMED_BAGS or len(blocks) < _MIN_STREAMED_BLOCKS:
            totals = [add_tree(graph, add_terms([key]), sum_parts) for key in members]
            return [add_task(graph, unique_name("sums"), itemgetter(0), key) for key in totals]
        identify = partial(self._identity, list(members), values, rows)
        totals = sum_blocks(
            graph, add_terms(list(members)), _FITTING, identify, classes=[RidgeSums]
        )
        return [add_value(graph, unique_name("sums"), total) for total in totals]

    def _identity(self, members: list[Key], values: da.Array, rows: RidgeRows) -> object:
        """Give what a pass's sums depend on, beyond the job. Landmarks vary with the processor."""
        name = unique_name("identity")
        graph = dict(self._graph)
        keys = [add_task(graph, (name, i), _digest, key) for i, key in enumerate(members)]
        labels = (rows.examples.targets, rows.examples.weights)
        return (
            self._inputs.space.identity,
            run_graph(graph, keys),
            values.chunks,
            rows.parts,
            labels,
        )

    def _fit_features(self, names: list[str]) -> None:
        """Fit some views' ``RidgeFeatures`` on a sample of the bags, to stay on the workers."""
        if not names:
            return
        inputs = self._inputs
        rows, fit = self._candidates
        values = inputs.view_values(rows, names)
        graph = graph_of(values)
        keys = [
            add_task(
                graph, unique_name("level2"), fit, add_columns(graph, values, columns), view=view
            )
            for view, columns in inputs.space.features.only(names).columns.items()
        ]
        self._graph |= persist_keys(graph, keys, "Fitting level 2")
        self._keys |= zip(names, keys, strict=True)

    @cached_property
    def _candidates(self) -> tuple[np.ndarray, Callable[..., RidgeFeatures]]:
        """The bags that may be landmarks, and the function that fits features to a view of them."""
        inputs = self._inputs
        bags = inputs.embedded
        weights = constant(1, len(bags)) if bags.bag_weights is None else bags.bag_weights
        rng = np.random.default_rng([inputs.seed, 23])
        rows = choose_bags(weights, len(bags), _CANDIDATES_PER_LANDMARK * self._n_landmarks, rng)
        return rows, partial(
            RidgeFeatures.fit,
            weights=weights[rows] / weights.mean(),
            is_summary=are_summaries(inputs.embedded_at(rows)),
            n_landmarks=self._n_landmarks,
            covariates=inputs.covariates,
            seed=inputs.seed,
            dtype=self._dtype,
        )


def _digest(features: RidgeFeatures) -> str:
    basis = features.basis
    return fingerprint(None if basis is None else (basis.lengthscale, basis.landmarks))
