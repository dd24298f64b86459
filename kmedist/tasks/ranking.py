"""Ranking: labels as an order, or pairs of bags in which one ranks above the other."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.errors import DataError, listing
from kmedist.solvers.losses import Loss
from kmedist.solvers.problem import Problem
from kmedist.solvers.terms import Pairs
from kmedist.tasks.base import Estimates, Scorer, Task, ranking_sets, with_ties
from kmedist.tasks.estimates import Estimate, Range, mean_over_folds, weighted_mean
from kmedist.tasks.outputs import Outputs
from kmedist.tasks.targets import (
    Label,
    Targets,
    Units,
    known_labels,
    numeric_labels,
    quantile_strata,
    single_output,
    weights_of,
)

# Labels give at most this many pairs, or this many for each bag if that is more.
_MOST_PAIRS = 100_000
_PAIRS_PER_BAG = 10


@dataclass(eq=False)
class Preferences(Targets):
    """The targets of a ranker: pairs of bags, each of which stands for ``multiplicity`` pairs."""

    pairs: Pairs
    multiplicity: float
    strata: np.ndarray
    loss: Loss

    def __post_init__(self) -> None:
        self.units = Units.plain(1)

    @classmethod
    def from_labels(cls, data: Collection, loss: Loss, seed: int) -> Self:
        """The preferences of bags in which a larger label ranks higher."""
        labels = known_labels(data)
        if labels.dtype == object:
            raise DataError(
                "Labels that are text have no order. "
                "Pass y as an ordered Categorical, or give --order."
            )
        levels = numeric_labels(single_output(labels), data.ids)
        pairs, multiplicity = _pairs_of_levels(levels, seed)
        return cls(pairs, multiplicity, quantile_strata(levels), loss)

    @classmethod
    def from_pairs(cls, pairs: ArrayLike, data: Collection, loss: Loss) -> Self:
        """A user's pairs of the bags in ``data``, as preferences among those with any weight."""
        positions = _pair_positions(np.asarray(pairs), data.ids)
        has_weight = weights_of(data) > 0
        positions = positions[has_weight[positions].all(axis=1)]
        if not len(positions):
            raise DataError(
                "Every pair has a bag whose weight is zero. Give those bags some weight."
            )
        winners, losers = (np.cumsum(has_weight) - 1)[positions].T
        n_bags = int(has_weight.sum())
        return cls(Pairs(winners, losers, n_bags), 1.0, np.zeros(n_bags, np.int64), loss)

    def problems(self, weights: np.ndarray) -> list[Problem]:
        costs = self.multiplicity * self.pairs.weights(weights)
        return [Problem(np.ones(len(costs)), costs, self.loss.margin, self.loss, self.pairs)]

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        return bool(self.pairs.weights(train).any() and self.pairs.weights(test).any())


class RankingScorer(Scorer):
    """The share of pairs within a fold that are put in the right order."""

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        levels = single_output(self.labels)

        def of_fold(rows: np.ndarray) -> Estimate | None:
            if not np.ptp(levels[rows]):
                return None
            pairs, _ = _pairs_of_levels(levels[rows], seed=0)
            scores = with_ties(outputs["scores"][rows, 0])
            return pairwise_accuracy(pairs, scores, self.weights[rows])

        return {"pairwise_accuracy": mean_over_folds(of_fold, ranking_sets(levels, folds))}

    def columns(self, outputs: Outputs) -> Outputs:
        return _ranking_columns(outputs)


class Ranking(Task):
    """The task of telling which of two bags comes higher."""

    name = "ranking"
    title = "Ranking"
    estimator_name = "SMMRanker"
    scorer = RankingScorer
    main_metric = "pairwise_accuracy"
    tested_metric = "pairwise_accuracy"
    plots = ("labels_and_scores",)

    def as_labels(self, y: ArrayLike | None) -> ArrayLike | None:
        """The labels, with the categories of an ordered Categorical replaced by their places."""
        dtype = getattr(y, "dtype", None)
        if not isinstance(dtype, pd.CategoricalDtype) or not dtype.ordered:
            return y
        codes = pd.Categorical(y).codes
        levels = np.where(codes < 0, np.nan, codes)
        return pd.Series(levels, y.index) if isinstance(y, pd.Series) else levels

    def _columns(self, model: BaseEstimator, outputs: Outputs, positive: Label | None) -> Outputs:
        return _ranking_columns(outputs)


RANKING = Ranking()


def _ranking_columns(outputs: Outputs) -> Outputs:
    return {"score_higher": outputs["scores"][:, 0]}


def pairwise_accuracy(pairs: Pairs, scores: np.ndarray, weights: np.ndarray) -> Estimate:
    """The weighted share of pairs that the scores put in the right order. A tie counts half."""
    credits = (1 + np.sign(pairs.from_scores(scores))) / 2
    by_pair = weighted_mean(credits, pairs.weights(weights), Range.UNIT)
    members = np.r_[pairs.winners, pairs.losers]
    influences = np.bincount(members, np.tile(by_pair.influences, 2), len(scores))
    shares = np.bincount(members, np.tile(by_pair.shares, 2), len(scores)) / 2
    return replace(by_pair, influences=influences, shares=shares)


def _pairs_of_levels(levels: np.ndarray, seed: int) -> tuple[Pairs, float]:
    """Every pair of bags whose levels differ, or an even sample; and how many each stands for."""
    order = np.argsort(levels, kind="stable")
    # Pairs are numbered by winner: each bag in turn, with every bag of a lower level.
    n_below = np.searchsorted(levels[order], levels[order])
    ends = np.cumsum(n_below)
    n_pairs = int(ends[-1])
    if not n_pairs:
        raise DataError(
            "All the bags have one label (or there is 1 sample), so none ranks above another."
        )
    most = max(_MOST_PAIRS, _PAIRS_PER_BAG * len(levels))
    if n_pairs > most:
        jitter = np.random.default_rng([seed, 7]).random(most)
        drawn = ((np.arange(most) + jitter) * (n_pairs / most)).astype(np.int64)
    else:
        drawn = np.arange(n_pairs)
    winners = np.searchsorted(ends, drawn, side="right")
    losers = drawn - (ends - n_below)[winners]
    return Pairs(order[winners], order[losers], len(levels)), n_pairs / len(drawn)


def _pair_positions(pairs: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Pairs of positions, or of ids as text, checked and as positions."""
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
