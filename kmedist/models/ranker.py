"""The support measure machine for preferences."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from kmedist.data import Collection
from kmedist.errors import DataError, OptionError, check_seed, listing
from kmedist.inspection.explanation import ExplainedScore
from kmedist.model_selection.c_path import ChosenC
from kmedist.model_selection.confounders import warn_of_parted_replicates
from kmedist.models.smm import SupportMeasureMachine
from kmedist.solvers.problem import Problem
from kmedist.solvers.terms import Pairs
from kmedist.tasks.targets import (
    Targets,
    Units,
    drop_zero_weights,
    numeric_labels,
    quantile_strata,
    single_output,
    with_targets,
)

_MOST_PAIRS, _PAIRS_PER_BAG = 100_000, 10


class Preferences(Targets):
    """Each pair stands for ``count`` of them."""

    def __init__(self, pairs: Pairs, count: float, strata: np.ndarray, loss: str = "hinge") -> None:
        self.pairs, self.count, self.strata, self.loss, self.units = (
            pairs,
            count,
            strata,
            loss,
            Units.plain(1),
        )

    @classmethod
    def of_levels(cls, levels: np.ndarray, seed: int) -> Self:
        """Every pair of bags whose levels differ, or an even sample of them."""
        order = np.argsort(levels, kind="stable")
        below = np.searchsorted(levels[order], levels[order])
        ends, most = np.cumsum(below), max(_MOST_PAIRS, _PAIRS_PER_BAG * len(levels))
        if not (total := int(ends[-1])):
            raise DataError(
                "All the bags have one label (or there is 1 sample), so none ranks above another."
            )
        drawn = np.arange(total)
        if total > most:
            drawn = (
                (np.arange(most) + np.random.default_rng([seed, 7]).random(most)) * (total / most)
            ).astype(np.int64)
        winners = np.searchsorted(ends, drawn, side="right")
        pairs = Pairs(order[winners], order[drawn - (ends - below)[winners]], len(levels))
        return cls(pairs, total / len(drawn), quantile_strata(levels))

    def problems(self, weights: np.ndarray) -> list[Problem]:
        costs = self.count * self.pairs.weights(weights)
        return [
            Problem(
                np.ones(len(costs)), costs, float(self.loss != "logistic"), self.loss, self.pairs
            )
        ]

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        return bool(self.pairs.weights(train).any() and self.pairs.weights(test).any())

    def accuracy(self, scores: np.ndarray, weights: np.ndarray) -> float:
        """The share of pairs in the right order. A tie counts half."""
        return float(
            np.average(
                (1 + np.sign(self.pairs.of(scores))) / 2, weights=self.pairs.weights(weights)
            )
        )


class SMMRanker(SupportMeasureMachine):
    """Learns a score that puts bags in order, from ordered labels or from pairs.

    It minimises ½‖f‖² + C Σ s_i s_j loss(f(μ_i) − f(μ_j)) over the pairs in which i ranks above j. Labels give
    every such pair, up to 100,000 or ten for each bag; beyond that, a seeded sample stands for them.
    ``predict`` gives the score, whose mean over the training bags is 0.

    Parameters
    ----------
    loss : {"hinge", "squared_hinge", "logistic"}
    kernel, level2, C, features, level2_features, tol, max_iter, random_state, dtype
        As for ``SMMClassifier``, whose fitted attributes this has too.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = [rng.normal(scale=spread, size=(200, 2)) for spread in (1, 2, 3, 4)]
    >>> SMMRanker().fit(X, pairs=[(1, 0), (2, 1), (3, 2)]).predict(X).argsort().tolist()
    [0, 1, 2, 3]
    """

    task = "ranking"
    _losses: ClassVar = {"hinge": False, "squared_hinge": False, "logistic": False}
    solver, calibrate = "auto", False

    def __init__(
        self,
        kernel: Any = "auto",
        *,
        level2: Any = "rbf",
        C: Any = "auto",
        features: Any = "auto",
        level2_features: Any = "auto",
        loss: str = "hinge",
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Any = 0,
        dtype: Any = "float32",
    ) -> None:
        self._keep_params(locals())

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        pairs: Any = None,
    ) -> Self:
        """Fit to m bags, as ``SMMClassifier`` does.

        Parameters
        ----------
        y : m numbers, or an ordered pandas Categorical; default ``X.labels``
            A larger label ranks higher.
        pairs : array of shape (p, 2), optional
            In place of labels: the higher bag and then the lower, as positions in X or as ids that are text.
        """
        self._checked_options()
        data, targets = self._validate_data(X, y, sample_weight, groups, pairs)
        warn_of_parted_replicates(data)
        return self._fit_validated(data, targets)

    def _validate_data(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        pairs: Any = None,
    ) -> tuple[Collection, Preferences]:
        if pairs is not None and y is not None:
            raise OptionError("Give either ordered labels or pairs, not both.")
        whole: Any = with_targets(
            X, as_levels(y), sample_weight, groups, needs_labels=pairs is None
        )
        data: Any = drop_zero_weights(whole)
        if pairs is None:
            if data.labels.dtype == object:
                raise DataError(
                    "Labels that are text have no order. Pass y as an ordered Categorical, or give --order."
                )
            targets = Preferences.of_levels(
                numeric_labels(single_output(data.labels), data.ids), check_seed(self.random_state)
            )
        else:
            positions, counted = _positions(pairs, whole.ids), whole.bag_weights > 0
            positions = (np.cumsum(counted) - 1)[positions[counted[positions].all(axis=1)]]
            if not len(positions):
                raise DataError(
                    "Every pair has a bag whose weight is zero. Give those bags some weight."
                )
            targets = Preferences(
                Pairs(*positions.T, len(data)), 1.0, np.zeros(len(data), np.int64)
            )  # type: ignore[call-arg]
        targets.loss = self.loss
        return data, targets

    def _complete(
        self, targets: Any, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        self.intercept_ = self.intercept_ - np.average(scores, axis=0, weights=weights)

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0]

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, pairs: Any = None
    ) -> float:
        """The share of pairs that are put in the right order. ``y`` defaults to ``X.labels``."""
        data, targets = self._validate_data(X, y, sample_weight, None, pairs)
        return targets.accuracy(self.predict(data), np.asarray(data.bag_weights))

    def _explained_score(self, data: Collection, scores: np.ndarray, target: Any) -> ExplainedScore:
        return ExplainedScore.only(len(data), "higher", target, None)


def as_levels(y: Any) -> Any:
    if isinstance(getattr(y, "dtype", None), pd.CategoricalDtype) and y.dtype.ordered:
        codes = pd.Categorical(y).codes
        levels = np.where(codes < 0, np.nan, codes)
        return pd.Series(levels, y.index) if isinstance(y, pd.Series) else levels
    return y


def _positions(pairs: Any, ids: np.ndarray) -> np.ndarray:
    given = np.asarray(pairs)
    if given.ndim != 2 or given.shape[1] != 2 or not len(given) or given.dtype.kind not in "iuUO":
        raise DataError(
            f"pairs must be positions or ids of shape (pairs, 2), but is {given.dtype} of shape {given.shape}."
        )
    positions = given
    known = pd.Series(np.arange(len(ids)), ids.astype(str)).groupby(level=0).first()
    by_id = known.reindex(given.astype(str).ravel(), fill_value=-1).to_numpy().reshape(-1, 2)
    if given.dtype.kind in "UO":
        positions = by_id
    elif (by_id >= 0).all() and (by_id != given).any():
        raise DataError(
            "The numbers in pairs could be positions or ids, which differ here. For ids, pass pairs.astype(str); "
            "for positions, X.ids[pairs].astype(str)."
        )
    if (unknown := (positions < 0) | (positions >= len(ids))).any():
        raise DataError(f"pairs names {listing(np.unique(given[unknown]))}, and X has no such bag.")
    if (same := positions[:, 0] == positions[:, 1]).any():
        raise DataError(
            f"pairs ranks bag {listing(given[same, 0])} above itself. Leave that pair out."
        )
    return positions.astype(np.int64)
