"""Each column's share of each bag's score, found by exchanging columns with a reference bag.

A column's *effect* is the mean of two changes: what the bag's score loses when it takes that column
from the reference, and what the reference's gains when it takes the bag's. Where columns interact
only in pairs, that is the column's Shapley value. Effects are centred over the bags, which cancels
most of what is peculiar to the reference. Half the difference of the two changes is the column's
*interaction*: what it does only together with other columns.

Wide data exchanges a few groups of columns, so its cost does not grow with their number. The
columns that go most with the points' scores get the smallest groups.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.compute import progress
from kmedist.data import Distributions
from kmedist.data.events import Events
from kmedist.data.sampling import limit_sizes
from kmedist.data.space import Space
from kmedist.errors import warn, withholding_warnings
from kmedist.kernels import Block
from kmedist.kernels.gaussians import variances_of
from kmedist.learn.explain.attribution import attribute_in_batches
from kmedist.learn.explain.event_columns import event_changes
from kmedist.learn.explain.pairing import WHOLE_LINE, Pairing, mixed_bags
from kmedist.learn.fit import Fit
from kmedist.learn.machine import CovariatePart
from kmedist.learn.outcomes.calibration import ExplainedScore

_MIN_BAGS = 8
# Up to so many columns are exchanged one by one. Beyond that, groups get fewer as columns get more.
_MAX_SINGLE_COLUMNS = 40
_MIN_GROUPS = 6
# The bounds on the points that stand for a large bag, and the values that cost next to nothing.
_MIN_POINTS = 128
_MAX_POINTS = 4096
_FREE_VALUES = 2**18
# The bounds on a batch of bags: its points that are scored, and the bytes of those that are read.
_BATCH_POINTS = 2**20
_BATCH_BYTES = 2**26
_COVARIATE_ROWS = 2**14


class ColumnWeights(NamedTuple):
    """Each bag's ``shares``, and each column's ``importance``, which counts interactions too."""

    shares: pd.DataFrame
    importance: pd.Series


class _Split(NamedTuple):
    """The (bags, groups or columns) shares and interactions."""

    shares: np.ndarray
    interactions: np.ndarray


def weigh_columns(
    fit: Fit,
    data: Distributions,
    subject: ExplainedScore,
    all_scores: np.ndarray,
    scored: pd.DataFrame | None = None,
) -> ColumnWeights:
    """Split each bag's score, less the bags' mean, among the raw columns and the covariates.

    ``data`` is in source order, and ``all_scores`` are its (bags, machines) scores. One bag alone
    differs from no mean, and gets NaN. ``scored`` spares a pass, if ``attribute`` has given all the
    points their scores already.
    """
    if len(data) < _MIN_BAGS:
        warn(
            "few-bags",
            f"Columns are weighed by how the bags differ in them, and {len(data)} bags are too "
            "few. Give more bags.",
        )
    reference = int(np.square(all_scores - all_scores.mean(axis=0)).sum(axis=1).argmin())
    splits = []
    covariates = []
    # Scoring the bags has given the same warnings.
    with withholding_warnings():
        part = _covariate_part(fit, data)
        if part is not None:
            values = part.covariates.values(data)
            added = part.added(values)
            splits.append(
                _split_covariates(part, values, _centred(added, subject), subject, reference)
            )
            all_scores = all_scores - added
            covariates = part.covariates.names
            fit = replace(fit, machine=part.without)
    totals = _centred(all_scores, subject)
    if isinstance(data, Events):
        changes, names = event_changes(fit, data)
        of_points = _split(changes, subject, totals)
    else:
        sources, names = _raw_columns(fit.machine.space, data)
        counted = limit_sizes(data, _BATCH_POINTS) if scored is None else data
        of_points = _Exchange(fit, counted, subject, totals, sources, reference, scored).split()
    names += [f"{name} (covariate)" if name in names else name for name in covariates]
    shares, interactions = map(np.hstack, zip(of_points, *splits, strict=True))
    if len(data) == 1:
        shares *= np.nan
    importance = np.sqrt(np.mean(shares**2 + interactions**2, axis=0))
    return ColumnWeights(
        pd.DataFrame(shares, pd.Index(data.ids, name="id"), names), pd.Series(importance, names)
    )


def _raw_columns(space: Space, data: Distributions) -> tuple[np.ndarray, list[str | int]]:
    """Give the position of each column's source among the user's own columns, and name those.

    A one-hot block has one source, and so has a column with the mark of its gaps.
    """
    if data.columns is None:
        return np.arange(data.n_columns), list(range(data.n_columns))
    sources = {}
    if (steps := space.preprocessor) is not None:
        sources = {made: raw for raw in steps.columns for made in steps.outputs_of(raw)}
    codes, names = pd.factorize(pd.Index([sources.get(name, name) for name in data.columns]))
    return codes, names.tolist()


@dataclass(frozen=True, eq=False)
class _Exchange:
    """The exchange of the points' columns between each bag and the one at ``reference``.

    Each bag's shares add up to its entry of ``totals``. ``sources`` has each column's raw column.
    """

    fit: Fit
    data: Distributions
    subject: ExplainedScore
    totals: np.ndarray
    sources: np.ndarray
    reference: int
    scored: pd.DataFrame | None

    def split(self) -> _Split:
        """Compute the shares and interactions of the raw columns."""
        is_grouped = self._n_groups < self._n_raw
        stage = progress.stage("Weighing the columns", (2 + is_grouped) * len(self._batches))
        with stage as advance, progress.listening(None):
            reference_ends = self._reference_pairing.ends
            pairings = []
            for rows in self._batches:
                points = self._scored_points(rows)
                pairings.append(Pairing.from_points(points, self._n_points, reference_ends))
                advance()

            def batches() -> Iterator[tuple[Pairing, Block]]:
                for rows, pairing in zip(self._batches, pairings, strict=True):
                    yield pairing, pairing.read(self.data[rows])
                    advance()

            if not is_grouped:
                return self._split_groups(batches(), self.sources)
            relevance = self._relevance(batches())
            groups = _grouped_by_rank(relevance.mean(axis=0), self._n_groups)
            shares, interactions = self._split_groups(batches(), groups[self.sources])
        parts = _parts_of_groups(groups, relevance)
        return _Split(shares[:, groups] * parts, interactions[:, groups] * parts)

    @cached_property
    def _n_raw(self) -> int:
        return int(self.sources.max()) + 1

    @property
    def _n_groups(self) -> int:
        return min(self._n_raw, max(_MIN_GROUPS, _MAX_SINGLE_COLUMNS**2 // self._n_raw))

    @cached_property
    def _n_points(self) -> int:
        """How many points stand for a large bag, so that the exchanges cost a few predictions."""
        affordable = self.data.sizes.mean() / self._n_groups
        free = _FREE_VALUES / (len(self.data) * self.data.n_columns)
        most = min(_MAX_POINTS, _BATCH_BYTES // self._row_bytes)
        return max(_MIN_POINTS, int(min(max(affordable, free), most)))

    @property
    def _row_bytes(self) -> int:
        return max(8 * self.data.n_columns, self.data.points.row_bytes)

    @cached_property
    def _batches(self) -> list[slice]:
        """Runs of bags whose pairs fit in memory."""
        sizes = self.data.sizes
        n_read = np.minimum(sizes, self._n_points)
        n_bytes = (n_read + n_read[self.reference]) * self._row_bytes
        loads = np.maximum(sizes / _BATCH_POINTS, n_bytes / _BATCH_BYTES)
        _, starts = np.unique(np.floor(np.cumsum(loads)), return_index=True)
        return [slice(*ends) for ends in pairwise([*starts.tolist(), len(sizes)])]

    @property
    def _reference_rows(self) -> slice:
        return slice(self.reference, self.reference + 1)

    @cached_property
    def _reference_pairing(self) -> Pairing:
        """The reference bag's line. Its order is random, so that partners are independent."""
        points = self._scored_points(self._reference_rows)
        points["score"] = np.random.default_rng(0).random(len(points))
        return Pairing.from_points(points, self._n_points, WHOLE_LINE)

    @cached_property
    def _reference_block(self) -> Block:
        return self._reference_pairing.read(self.data[self._reference_rows])

    def _scored_points(self, rows: slice) -> pd.DataFrame:
        """Score some bags' points, counting from the mean bag's score."""
        totals = self.totals[rows]
        if self.scored is None:
            subject = scores_of_some(self.subject, rows)
            return attribute_in_batches(self.fit.machine, self.data[rows], subject, totals)[0]
        start = self.data.offsets[rows.start]
        stop = self.data.offsets[rows.stop]
        points = self.scored.iloc[start:stop]
        owners = points["bag"].to_numpy() - rows.start
        shifts = totals - np.bincount(owners, points["weight"] * points["score"])
        scores = points["score"] + shifts[owners]
        return points.assign(bag=owners, place=points["place"] - start, score=scores)

    def _split_groups(self, batches: Iterator[tuple[Pairing, Block]], groups: np.ndarray) -> _Split:
        """Compute the shares and interactions of groups, given each column's group."""
        changes = []
        for pairing, own in batches:
            partners = pairing.partner_rows(self._reference_block)
            changes.append(_changes(partial(self._mixed_scores, own, partners), groups))
        return _split(np.concatenate(changes, axis=1), self.subject, self.totals)

    def _mixed_scores(self, own: Block, partners: Block, is_own: np.ndarray) -> np.ndarray:
        return self.fit.point_scores(mixed_bags(self.data, own, partners, is_own))

    def _relevance(self, batches: Iterator[tuple[Pairing, Block]]) -> np.ndarray:
        """Measure how far each raw column goes with the points' scores, as (bags, columns).

        That is the product of two correlations: the bag's own, and the mean of the bags with the
        same target. It is summed for the column's value, and for its distance from the middle.
        """
        middle = self._reference_block.weights @ self._reference_block.points
        products = []
        mean_scores = []
        moments = np.zeros((2, 2 * len(middle)))
        for pairing, block in batches:
            deviations = block.points - middle
            squares = np.square(deviations)
            if block.covariances is not None:
                squares += variances_of(block)
            values = np.hstack([deviations, np.sqrt(squares)])
            moments += [block.weights @ values, block.weights @ np.square(values)]
            # Each bag counts alike, however steep its tangent.
            sizes = np.sqrt(np.bincount(pairing.owners, block.weights * pairing.scores**2))
            scores = _ratio(pairing.scores, sizes[pairing.owners])
            products.append(block.reduce(values * scores[:, None]))
            mean_scores.append(np.bincount(pairing.owners, block.weights * scores))
        means, mean_squares = moments / len(self.data)
        covariances = np.concatenate(products) - np.outer(np.concatenate(mean_scores), means)
        own = _ratio(covariances, np.sqrt(np.maximum(mean_squares - means**2, 0)))
        for machine in np.unique(self.subject.machines):
            is_alike = self.subject.machines == machine
            own[is_alike] *= own[is_alike].mean(axis=0)
        raw = np.tile(self.sources, 2)
        gathering = sparse.csr_array((np.ones(len(raw)), (np.arange(len(raw)), raw)))
        return np.maximum(own @ gathering, 0)


def scores_of_some(subject: ExplainedScore, rows: slice | np.ndarray) -> ExplainedScore:
    """Narrow the choice of scores to some bags, and leave out their losses."""
    return ExplainedScore(subject.machines[rows], subject.factors[rows], subject.names[rows])


def _changes(scores_with: Callable[[np.ndarray], np.ndarray], groups: np.ndarray) -> np.ndarray:
    """Compute what the bags lose and what the reference gains, as (2, bags, groups, machines).

    ``scores_with`` scores the bags with their own values in the columns that it is given a mask of.
    """
    masks = [groups == group for group in range(groups.max() + 1)]
    own = scores_with(np.ones(len(groups), bool))
    reference = scores_with(np.zeros(len(groups), bool))
    losses = np.stack([own - scores_with(~mask) for mask in masks], axis=1)
    gains = np.stack([scores_with(mask) - reference for mask in masks], axis=1)
    return np.array([losses, gains], np.float64)


def _split(changes: np.ndarray, subject: ExplainedScore, totals: np.ndarray) -> _Split:
    """Turn the result of ``_changes`` into interactions, and shares that add up to ``totals``."""
    losses, gains = changes
    effects = _centred((losses + gains) / 2, subject)
    interactions = (losses - gains)[np.arange(len(totals)), :, subject.machines] / 2
    return _Split(_adding_up(effects, totals), interactions)


def _centred(values: np.ndarray, subject: ExplainedScore) -> np.ndarray:
    """Centre (bags, ..., machines) values over the bags, and take those of each bag's target."""
    own = (values - values.mean(axis=0))[np.arange(len(values)), ..., subject.machines]
    return (subject.factors * own.T).T


def _adding_up(effects: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Scale (bags, groups) effects to add up to ``totals``, and change no sign that can be kept.

    Effects miss their total where three or more groups interact, or a bag was read in part.
    """
    signs = np.where(totals < 0, -1, 1)[:, None]
    along = np.maximum(signs * effects, 0)
    against = np.maximum(-signs * effects, 0)
    # So much of the two sides cancels, and the total lies on the side of its own sign.
    cancelled = np.minimum(along.sum(axis=1), against.sum(axis=1))[:, None]
    carriers = np.where(along.any(axis=1, keepdims=True), along, against)
    of_total = (np.abs(totals)[:, None] + cancelled) * _proportions(carriers)
    return signs * (of_total - cancelled * _proportions(against))


def _grouped_by_rank(relevance: np.ndarray, n_groups: int) -> np.ndarray:
    """Give each column a group. Groups grow geometrically, from the most relevant column alone."""
    ends = np.maximum(np.geomspace(1, len(relevance), n_groups).round(), np.arange(n_groups) + 1)
    ranks = np.argsort(np.argsort(-relevance, kind="stable"))
    return np.searchsorted(ends, ranks, side="right")


def _parts_of_groups(groups: np.ndarray, relevance: np.ndarray) -> np.ndarray:
    """Give each column its part of its group in each bag, by its (bags, columns) relevance."""
    parts = np.empty(relevance.shape)
    for group in np.unique(groups):
        members = relevance[:, groups == group]
        # Where a bag shows nothing of a group, the other bags say how to divide it.
        members = np.where(members.any(axis=1, keepdims=True), members, members.mean(axis=0))
        parts[:, groups == group] = _proportions(members)
    return parts


def _proportions(weights: np.ndarray) -> np.ndarray:
    """Scale each row to sum to 1. A row of zeros is divided equally."""
    weights = np.where(weights.any(axis=1, keepdims=True), weights, 1)
    return weights / weights.sum(axis=1, keepdims=True)


def _ratio(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values / np.where(scales > 0, scales, np.inf)


def _covariate_part(fit: Fit, data: Distributions) -> CovariatePart | None:
    """Set apart what any covariates add, whether they have a machine of their own or not."""
    linear = fit.covariates
    if linear is None:
        return fit.machine.covariate_part(data)

    def added(values: np.ndarray) -> np.ndarray:
        batches = np.split(values, range(_COVARIATE_ROWS, len(values), _COVARIATE_ROWS))
        return np.vstack([linear.covariates.features(each) @ linear.coef.T for each in batches])

    return CovariatePart(linear.covariates, added, fit.machine)


def _split_covariates(
    part: CovariatePart,
    values: np.ndarray,
    totals: np.ndarray,
    subject: ExplainedScore,
    reference: int,
) -> _Split:
    """Split the covariates' part of the scores in the same way."""

    def scores_with(is_own: np.ndarray) -> np.ndarray:
        return part.added(np.where(is_own, values, values[reference]))

    return _split(_changes(scores_with, np.arange(values.shape[1])), subject, totals)
