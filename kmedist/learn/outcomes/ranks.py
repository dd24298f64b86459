"""Ranking: labels as an order, or pairs of bags in which one ranks above the other."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph, linalg

from kmedist.data.collection import Collection
from kmedist.errors import DataError, listing
from kmedist.learn.labels import Label, known_labels, single_output, weights_of
from kmedist.learn.outcomes.calibration import Outputs
from kmedist.learn.outcomes.metrics import (
    Estimate,
    Estimates,
    MetricRange,
    mean_over_folds,
    ranking_sets,
    weighted_mean,
    with_ties,
)
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.solvers.problem import Problem
from kmedist.solvers.terms import Pairs
from kmedist.summary import Metric

# Labels give at most this many pairs, or this many for each bag if that is more.
_MAX_PAIRS = 100_000
_PAIRS_PER_BAG = 10
# Strengths are pulled towards zero by this share of one pair, which settles their offset.
_PULL = 0.01


@dataclass(frozen=True, eq=False)
class Ranks(Outcome, task="ranking"):
    """An order of the bags, in which a larger label ranks higher.

    If the user gave pairs in place of labels, a bag's label is its wins less its losses.
    """

    given_pairs: Pairs | None = None

    title = "Ranking"
    metrics: ClassVar = {
        "pairwise_accuracy": Metric("pairwise accuracy", 1, "the share of pairs in the right order")
    }
    tested_metric = "pairwise_accuracy"
    is_pairwise = True
    targets_follow_training = True

    @classmethod
    def as_labels(cls, y: ArrayLike | None) -> ArrayLike | None:
        """Replace the categories of an ordered Categorical by their places."""
        if not isinstance(y, pd.Series | pd.Categorical | pd.Index):
            return y
        if not isinstance(y.dtype, pd.CategoricalDtype) or not y.dtype.ordered:
            return y
        codes = pd.Categorical(y).codes
        levels = np.where(codes < 0, np.nan, codes)
        return pd.Series(levels, y.index) if isinstance(y, pd.Series) else levels

    @classmethod
    def from_bags(cls, bags: Collection, positive: Label | None = None) -> Self:
        if known_labels(bags).dtype == object:
            raise DataError(
                "Labels that are text have no order. "
                "Pass y as an ordered Categorical, or give --order."
            )
        outcome = super().from_bags(bags, positive)
        return replace(outcome, labels=single_output(outcome.labels))

    @classmethod
    def from_pairs(cls, pairs: ArrayLike, bags: Collection) -> Self:
        """Check a user's (higher, lower) pairs. The outcome is of the bags that have any weight."""
        positions = _pair_positions(np.asarray(pairs), bags.ids)
        weights = weights_of(bags)
        has_weight = weights > 0
        positions = positions[has_weight[positions].all(axis=1)]
        if not len(positions):
            raise DataError(
                "Every pair has a bag whose weight is zero. Give those bags some weight."
            )
        winners, losers = (np.cumsum(has_weight) - 1)[positions].T
        given = Pairs(winners, losers, int(has_weight.sum()))
        net_wins = given.to_rows(np.ones(len(winners)))
        return cls(net_wins, weights[has_weight], np.array(["y0"], object), given)

    def as_strengths(self) -> tuple[Self, np.ndarray]:
        """Replace given pairs by a label for each bag in any pair. Also mark those bags.

        The labels are the strengths whose differences best fit the pairs by least squares, so a win
        over a strong bag counts for more than one over a weak bag.
        """
        pairs = self.pairs
        ends = np.r_[pairs.winners, pairs.losers]
        counts = pairs.weights(self.weights / self.weights.mean())
        links = sparse.coo_array((counts, (pairs.winners, pairs.losers)), (len(self),) * 2)
        system = csgraph.laplacian((links + links.T).tocsr()) + _PULL * sparse.eye_array(len(self))
        strengths, _ = linalg.cg(system, pairs.to_rows(counts), rtol=1e-9)
        is_paired = np.bincount(ends, minlength=len(self)) > 0
        outcome = replace(self, labels=strengths.round(6), given_pairs=None)
        return outcome.take(np.flatnonzero(is_paired)), is_paired

    @cached_property
    def _pairs_and_multiplicity(self) -> tuple[Pairs, float]:
        if self.given_pairs is not None:
            return self.given_pairs, 1.0
        return _pairs_of_levels(self.labels, self.objective.seed)

    @property
    def pairs(self) -> Pairs:
        """Every pair in which one bag ranks above the other, or an even sample of them."""
        return self._pairs_and_multiplicity[0]

    @cached_property
    def strata(self) -> np.ndarray:
        if self.given_pairs is not None:
            return np.zeros(len(self), np.int64)
        return super().strata

    def targets(self, train: np.ndarray) -> np.ndarray:
        """Give each label's mid-rank among the training labels, centred and standardised."""
        known = np.sort(self.labels[train])
        sides = np.searchsorted(known, self.labels) + np.searchsorted(known, self.labels, "right")
        return (sides[:, None] / (2 * len(known)) - 0.5) * 12**0.5

    def problems(self, weights: np.ndarray) -> list[Problem]:
        pairs, multiplicity = self._pairs_and_multiplicity
        costs = multiplicity * pairs.weights(weights)
        loss = self.objective.loss
        return [Problem(np.ones(len(costs)), costs, loss.margin, loss, pairs)]

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        return bool(self.pairs.weights(train).any() and self.pairs.weights(test).any())

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        """Measure the share of pairs within a fold that are put in the right order."""

        def within_fold(rows: np.ndarray) -> Estimate | None:
            if not np.ptp(self.labels[rows]):
                return None
            pairs, _ = _pairs_of_levels(self.labels[rows], seed=0)
            scores = with_ties(outputs["scores"][rows, 0])
            return pairwise_accuracy(pairs, scores, self.weights[rows])

        return {"pairwise_accuracy": mean_over_folds(within_fold, ranking_sets(self.labels, folds))}


def pairwise_accuracy(pairs: Pairs, scores: np.ndarray, weights: np.ndarray) -> Estimate:
    """Estimate the weighted share of pairs that the scores order rightly. A tie counts half."""
    credits = (1 + np.sign(pairs.from_scores(scores))) / 2
    by_pair = weighted_mean(credits, pairs.weights(weights), MetricRange.UNIT)
    members = np.r_[pairs.winners, pairs.losers]
    influences = np.bincount(members, np.tile(by_pair.influences, 2), len(scores))
    shares = np.bincount(members, np.tile(by_pair.shares, 2), len(scores)) / 2
    return replace(by_pair, influences=influences, shares=shares)


def _pairs_of_levels(levels: np.ndarray, seed: int) -> tuple[Pairs, float]:
    """List the pairs whose levels differ, or an even sample; and how many each stands for."""
    order = np.argsort(levels, kind="stable")
    # Pairs are numbered by winner: each bag in turn, with every bag of a lower level.
    n_below = np.searchsorted(levels[order], levels[order])
    ends = np.cumsum(n_below)
    n_pairs = int(ends[-1])
    if not n_pairs:
        raise DataError(
            "All the bags have one label (or there is 1 sample), so none ranks above another."
        )
    limit = max(_MAX_PAIRS, _PAIRS_PER_BAG * len(levels))
    if n_pairs > limit:
        jitter = np.random.default_rng([seed, 7]).random(limit)
        drawn = ((np.arange(limit) + jitter) * (n_pairs / limit)).astype(np.int64)
    else:
        drawn = np.arange(n_pairs)
    winners = np.searchsorted(ends, drawn, side="right")
    losers = drawn - (ends - n_below)[winners]
    return Pairs(order[winners], order[losers], len(levels)), n_pairs / len(drawn)


def _pair_positions(pairs: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Check (pairs, 2) positions, or ids as text, and return them as positions."""
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs) or pairs.dtype.kind not in "iuUO":
        raise DataError(
            "pairs must be positions or ids of shape (pairs, 2), "
            f"but is {pairs.dtype} of shape {pairs.shape}."
        )
    position_of_id = pd.Series(np.arange(len(ids)), ids.astype(str)).groupby(level=0).first()
    by_id = position_of_id.reindex(pairs.astype(str).ravel(), fill_value=-1)
    by_id = by_id.to_numpy().reshape(-1, 2)
    are_ids = pairs.dtype.kind in "UO"
    if not are_ids and (by_id >= 0).all() and (by_id != pairs).any():
        raise DataError(
            "The numbers in pairs could be positions or ids, which differ here. "
            "For ids, pass pairs.astype(str); for positions, X.ids[pairs].astype(str)."
        )
    positions = by_id if are_ids else pairs
    is_unknown = (positions < 0) | (positions >= len(ids))
    if is_unknown.any():
        raise DataError(
            f"pairs names {listing(np.unique(pairs[is_unknown]))}, and X has no such bag."
        )
    is_one_bag = positions[:, 0] == positions[:, 1]
    if is_one_bag.any():
        raise DataError(
            f"pairs ranks bag {listing(pairs[is_one_bag, 0])} above itself. Leave that pair out."
        )
    return positions.astype(np.int64)
