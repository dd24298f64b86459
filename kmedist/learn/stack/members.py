"""``Member``: the unit of a stack, which learns from labels and scores bags that it did not see.

A new member is one subclass of ``RefittedMember``, which may use the labels and the points. It is
fitted again in every inner fold, in every fold of an evaluation, and for every permutation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import dask.array as da
import numpy as np
from scipy import linalg

from kmedist.compute.execution import compute
from kmedist.compute.graphs import in_row_blocks, map_rows
from kmedist.data.collection import Collection
from kmedist.data.covariates import Covariates
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import Embeddings
from kmedist.data.space import Space
from kmedist.embedding.embed import plan_embedding
from kmedist.learn.fit import Represented
from kmedist.learn.splits.folds import INNER_FOLDS, assign_folds
from kmedist.learn.stack.bases import Basis, PointBasis, ViewBasis

MAX_VALIDATION_BAGS = 4096
# A group up to this size can be held out of a ridge machine by a formula, with no refit.
MAX_SMALL_GROUP = 64
# Blocks of embeddings with fewer bags are joined, up to this size.
_MIN_BLOCK_BAGS = 128
_JOINED_BYTES = 2**24

# Each kind of member, by its name, in the order in which they were defined.
MEMBERS: dict[str, type["Member"]] = {}


@dataclass(frozen=True, eq=False)
class StackInputs(Represented):
    """All that members may use without labels.

    ``embedded`` has the views of ``space``, or is the bags if those do not fit in memory.
    """

    space: Space
    covariates: Covariates | None
    seed: int

    def embedded_at(self, rows: np.ndarray | None) -> Collection:
        """Give some sorted rows of ``embedded``, or all of them without a copy."""
        is_whole = rows is None or len(rows) == len(self.embedded)
        return self.embedded if is_whole else self.embedded[rows]

    def view_values(
        self, rows: np.ndarray | None = None, names: Sequence[str] | None = None
    ) -> da.Array:
        """Give the lazy (bags, features) matrix of some views or all, for some rows or for all."""
        bags = self.embedded_at(rows)
        features = self.space.features
        if isinstance(bags, Distributions):
            return plan_embedding(bags, features if names is None else features.only(names))[0]
        assert isinstance(bags, Embeddings)
        values = bags.values
        # Large bags are embedded a few to a block, and each block costs every member a task.
        rows_in_block = min(_MIN_BLOCK_BAGS, _JOINED_BYTES // values[0].nbytes)
        if max(values.chunks[0]) < rows_in_block:
            values = in_row_blocks(values, rows_in_block)
        if names is None or tuple(names) == features.names:
            return values
        width = sum(features.views[name].width for name in names)
        return map_rows(values, _take_columns, features.columns_of(names), width, values.dtype)

    def views(self, names: Sequence[str], rows: np.ndarray) -> np.ndarray:
        """Fetch some views of some bags to the client, side by side."""
        return compute(self.view_values(rows, names))

    def basis_values(self, basis: Basis, rows: np.ndarray) -> np.ndarray:
        """Evaluate a basis on some bags."""
        if isinstance(basis, ViewBasis):
            return basis(self.views(basis.view_names, rows))
        assert isinstance(basis, PointBasis)
        return basis(self.bags[rows])


def _take_columns(columns: slice | np.ndarray, block: np.ndarray) -> np.ndarray:
    return block[:, columns]


@dataclass(frozen=True, eq=False)
class Examples:
    """Each bag's (bags, targets) targets, weight, group and stratum.

    Groups and strata are codes from 0. Each run of ``set_size`` targets is one model, as the
    machines of several classes are, and so shares its penalties and the members' weights.
    """

    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    strata: np.ndarray
    set_size: int

    @property
    def target_sets(self) -> list[slice]:
        starts = range(0, self.targets.shape[1], self.set_size)
        return [slice(start, start + self.set_size) for start in starts]

    def take(self, rows: np.ndarray | slice) -> "Examples":
        arrays = (self.targets, self.weights, self.groups, self.strata)
        targets, weights, groups, strata = (values[rows] for values in arrays)
        return Examples(targets, weights, groups, strata, self.set_size)


@dataclass(frozen=True, eq=False)
class StackJob:
    """What the members are to learn: the ``examples``, on each array of rows in ``trains``.

    They are weighed by their held-out residuals on the *validation sample*: the bags at the sorted
    rows ``sample``, which stand for all the bags under ``sample_weights``.
    """

    examples: Examples
    trains: Sequence[np.ndarray]
    sample: np.ndarray
    sample_weights: np.ndarray
    seed: int

    @classmethod
    def from_examples(cls, examples: Examples, trains: Sequence[np.ndarray], seed: int) -> Self:
        return cls(examples, trains, *_validation_sample(examples, seed), seed)

    def sampled_examples(self) -> Examples:
        """Give the validation sample's examples, weighted to stand for all the bags."""
        return replace(self.examples.take(self.sample), weights=self.sample_weights)

    def is_sampled_from(self, train: np.ndarray) -> np.ndarray:
        """Mark the bags of the validation sample that belong to a sorted training set."""
        places = np.searchsorted(train, self.sample).clip(max=len(train) - 1)
        return train[places] == self.sample

    def inner_folds(self, train: np.ndarray, count: int = INNER_FOLDS) -> np.ndarray:
        """Divide a training set into folds of whole groups, numbered from 0 without a gap."""
        examples = self.examples
        folds = assign_folds(examples.strata[train], examples.groups[train], count, self.seed)
        return np.unique(folds, return_inverse=True)[1]


class LinearScorer(NamedTuple):
    """Scores that are ``intercepts`` plus (targets, width) ``coef`` times a basis's values."""

    basis: Basis
    coef: np.ndarray
    intercepts: np.ndarray


@dataclass(frozen=True, eq=False)
class MemberFit:
    """What a member learned from one training set. Every array has a row for each target.

    Its scores are the ``intercepts``, plus ``coef`` times the functions of its ``bases``, plus any
    ``covariate_coef`` times the covariates' features. ``residuals`` has a column for each of the
    training set's bags in the validation sample, from a fit that did not see that bag's group.
    """

    bases: list[Basis]
    coef: np.ndarray
    intercepts: np.ndarray
    residuals: np.ndarray
    covariate_coef: np.ndarray | None = None

    @classmethod
    def from_sets(cls, scorers: Sequence[LinearScorer], residuals: Sequence[np.ndarray]) -> Self:
        """Join a scorer for each set of targets, with its (bags, targets) held-out residuals."""
        return cls(
            bases=[scorer.basis for scorer in scorers],
            coef=linalg.block_diag(*(scorer.coef for scorer in scorers)),
            intercepts=np.concatenate([scorer.intercepts for scorer in scorers]),
            residuals=np.hstack(residuals).T,
        )

    def replaced_by(self, other: "MemberFit", is_replaced: np.ndarray) -> "MemberFit":
        """Take another fit of the same member for the targets that a (targets,) mask marks."""
        if is_replaced.all():
            return other
        mask = is_replaced[:, None]
        covariate_coef = None
        if self.covariate_coef is not None and other.covariate_coef is not None:
            covariate_coef = np.where(mask, other.covariate_coef, self.covariate_coef)
        return MemberFit(
            [*self.bases, *other.bases],
            np.hstack([self.coef * ~mask, other.coef * mask]),
            np.where(is_replaced, other.intercepts, self.intercepts),
            np.where(mask, other.residuals, self.residuals),
            covariate_coef,
        )


class Member(ABC):
    """One way of scoring bags, or several that share their work.

    Making it does whatever needs no labels, once for all the folds.
    """

    name: ClassVar[str]
    # What it sees in a bag, in plain words.
    sees: ClassVar[str]
    # Whether it reads the points, and so is left out where only stored views are given.
    needs_points: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            MEMBERS[name] = cls

    def __init__(self, inputs: StackInputs) -> None:
        self.inputs = inputs

    @classmethod
    def suits(cls, inputs: StackInputs) -> bool:
        """Say whether the member has anything to offer on these bags."""
        return True

    def describe(self) -> dict[str, str]:
        """Say what each of the fits that it gives for a training set sees, by its name."""
        return {self.name: self.sees}

    @abstractmethod
    def fit_many(self, job: StackJob) -> Iterator[list[MemberFit]]:
        """Yield the fits that ``describe`` names, for each of the job's training sets in turn."""


class RefittedMember(Member):
    """A member whose held-out scores come from fitting it again in each inner fold."""

    @abstractmethod
    def fit(self, rows: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> LinearScorer:
        """Learn (rows, targets) values from the bags at these rows of ``self.inputs``."""

    def fit_many(self, job: StackJob) -> Iterator[list[MemberFit]]:
        for train in job.trains:
            folds = job.inner_folds(train)
            by_set = [self._fit_set(job, train, folds, each) for each in job.examples.target_sets]
            yield [MemberFit.from_sets(*zip(*by_set, strict=True))]

    def _fit_set(
        self, job: StackJob, train: np.ndarray, folds: np.ndarray, columns: slice
    ) -> tuple[LinearScorer, np.ndarray]:
        """Fit one set of targets, and find its (sampled bags, targets) held-out residuals."""
        targets = job.examples.targets[:, columns]
        weights = job.examples.weights
        sampled = job.sample[job.is_sampled_from(train)]
        sampled_folds = folds[np.searchsorted(train, sampled)]
        residuals = targets[sampled].astype(np.float64)
        for fold in np.unique(sampled_folds):
            rows = train[folds != fold]
            scorer = self.fit(rows, targets[rows], weights[rows])
            is_tested = sampled_folds == fold
            values = self.inputs.basis_values(scorer.basis, sampled[is_tested])
            residuals[is_tested] -= scorer.intercepts + values @ scorer.coef.T
        return self.fit(train, targets[train], weights[train]), residuals


def _validation_sample(examples: Examples, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose the rows whose held-out residuals are computed, and weigh them to stand for all.

    Every stratum gets a like share of the sample, so a rare class is not missed. Small groups
    are taken whole.
    """
    n_bags = len(examples.weights)
    if n_bags <= MAX_VALIDATION_BAGS:
        return np.arange(n_bags), examples.weights
    units = examples.groups
    if np.bincount(units).max() > MAX_SMALL_GROUP:
        units = np.arange(n_bags)
    counts = np.bincount(examples.strata)
    stratum_odds = MAX_VALIDATION_BAGS / np.count_nonzero(counts) / np.maximum(counts, 1)
    odds: np.ndarray = np.bincount(units, stratum_odds[examples.strata])
    odds /= np.bincount(units).clip(min=1)
    np.minimum(odds, 1, out=odds)
    is_drawn = np.random.default_rng([seed, 21]).random(len(odds)) < odds
    rows = np.flatnonzero(is_drawn[units])
    return rows, examples.weights[rows] / odds[units[rows]]
