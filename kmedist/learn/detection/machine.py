"""A fitted detector of anomalies: the soft maximum of how odd a bag is in each of its views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import dask.array as da
import numpy as np
import pandas as pd
from scipy import special

from kmedist.compute.execution import compute
from kmedist.data.bag_table import Header
from kmedist.data.collection import Collection
from kmedist.data.covariates import Covariates
from kmedist.data.distributions import Distributions
from kmedist.data.space import Space
from kmedist.learn.detection.neighbourhoods import Neighbourhoods
from kmedist.learn.explain.tangents import Tangent, view_tangent
from kmedist.learn.machine import CovariatePart, ScoringPlan
from kmedist.learn.stack.bases import Basis
from kmedist.learn.stack.machine import COVARIATES, SHAPE_VIEW, StackMachine
from kmedist.store.generation import Generation
from kmedist.summary import Facts
from kmedist.typing import Array

# One view is enough to make a bag odd, so the maximum is soft only by this many deviations.
_SOFTNESS = 0.25


@dataclass(frozen=True, eq=False)
class DetectorMachine(StackMachine):
    """Its ``bases`` are ``Neighbourhoods``, and its score is minus their soft maximum.

    ``members`` has each one's ``view``, what it ``sees``, and its ``weight``: its share of the
    scores of the held-out training bags that were flagged.
    """

    covariates: Covariates | None

    route = "detectors"

    @classmethod
    def from_detectors(
        cls,
        space: Space,
        bases: Sequence[Basis],
        weights: np.ndarray,
        covariates: Covariates | None,
    ) -> Self:
        names, sees = zip(*(_described(each, space) for each in bases), strict=True)
        members = pd.DataFrame({"view": names, "weight": weights, "sees": sees})
        return cls(space, list(bases), np.ones((1, 1)), members, covariates)

    @property
    def _detectors(self) -> list[Neighbourhoods]:
        return cast(list[Neighbourhoods], self.bases)

    def plan_scoring(self, bags: Collection) -> ScoringPlan:
        rows, views = self.embedded(bags)
        if self.covariates is not None:
            rows = _beside(rows, covariate_columns(self.covariates, bags))
        return ScoringPlan(rows, partial(_score_rows, self._detectors, views.columns))

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        """Score the ``rows`` of a plan for some bags' points, once those are in memory."""
        return _score_rows(self._detectors, self.views.columns, rows)[0]

    def tangent(self, bags: Distributions, coef: np.ndarray) -> Tangent:
        columns = self.views.columns
        covariates = covariate_columns(self.covariates, bags)

        def gradients(embeddings: np.ndarray) -> np.ndarray:
            rows = np.hstack([embeddings, covariates])
            shares = oddness_shares(_standard_scores(self._detectors, columns, rows))
            total = np.zeros(embeddings.shape)
            for detector, share in zip(self._detectors, shares.T, strict=True):
                own = total[:, _columns_of(detector, columns)]
                points = _points(detector, columns, rows)
                own -= detector.gradients(coef * share[:, None], points)[:, : own.shape[1]]
            return total

        return view_tangent(self.views, bags, gradients)

    def covariate_part(self, bags: Distributions) -> CovariatePart | None:
        if self.covariates is None:
            return None
        covariates = self.covariates
        plain: list[Basis] = [each for each in self._detectors if not each.covariate_scale]
        without = replace(self, bases=plain, covariates=None)
        embeddings = compute(self.embedded(bags)[0])
        of_points = without.score_rows(embeddings)

        def added(values: np.ndarray) -> np.ndarray:
            return self.score_rows(np.hstack([embeddings, _coded(covariates, values)])) - of_points

        return CovariatePart(covariates, added, without)

    def facts(self) -> Facts:
        return {} if self.covariates is None else {"covariates": self.covariates.names}

    def header(self) -> Header:
        attributes, arrays = self._bases_header()
        arrays["view_weights"] = (self.members["weight"].to_numpy(), ("view",))
        if self.covariates is None:
            return attributes, arrays
        own_attributes, own_arrays = self.covariates.header()
        return attributes | own_attributes, arrays | own_arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        return cls.from_detectors(
            Space.from_store(stored),
            [Basis.from_store(stored, attributes) for attributes in stored.attributes["stack"]],
            stored.arrays["view_weights"].read(),
            Covariates.from_store(stored),
        )


def _described(detector: Basis, space: Space) -> tuple[str, str]:
    """Give a detector's name, and what it sees."""
    assert isinstance(detector, Neighbourhoods)
    if detector.view is None:
        return COVARIATES, "the covariates alone"
    sees = space.features.views[detector.view].description
    if not detector.covariate_scale:
        return detector.view, sees
    return f"{detector.view}+{COVARIATES}", f"{sees}, for such covariates"


def covariate_columns(covariates: Covariates | None, bags: Collection) -> np.ndarray:
    """Code the bags' covariates, if there are any, as (bags, columns)."""
    if covariates is None:
        return np.empty((len(bags), 0))
    return _coded(covariates, covariates.values(bags))


def _coded(covariates: Covariates, values: np.ndarray) -> np.ndarray:
    """Give the usual columns, which tame far numbers, and beside them the numbers untamed."""
    is_number = [member.levels is None for member in covariates.members]
    untamed = np.arcsinh(np.nan_to_num(values[:, is_number])) / len(is_number) ** 0.5
    return np.hstack([covariates.columns(values), untamed], dtype=np.float32)


def _beside(rows: Array, columns: np.ndarray) -> Array:
    if isinstance(rows, np.ndarray):
        return np.hstack([rows, columns])
    lazy = da.from_array(columns, chunks=(rows.chunks[0], -1))
    return da.concatenate([rows, lazy], axis=1).rechunk({1: -1})


def _columns_of(detector: Neighbourhoods, columns: dict[str, slice]) -> slice:
    return slice(0) if detector.view is None else columns[detector.view]


def _points(detector: Neighbourhoods, columns: dict[str, slice], rows: np.ndarray) -> np.ndarray:
    """Take a detector's points from rows that have the views, and then any covariates."""
    views_end = max(each.stop for each in columns.values())
    return detector.points(rows[:, _columns_of(detector, columns)], rows[:, views_end:])


def _standard_scores(
    detectors: list[Neighbourhoods], columns: dict[str, slice], rows: np.ndarray
) -> np.ndarray:
    return np.hstack([detector(_points(detector, columns, rows)) for detector in detectors])


def ordinariness(standard_scores: np.ndarray) -> np.ndarray:
    """Join (bags, detectors) scores into (bags,) that are low for anomalies."""
    return -_SOFTNESS * special.logsumexp(standard_scores / _SOFTNESS, axis=1)


def oddness_shares(standard_scores: np.ndarray) -> np.ndarray:
    """Give each detector's share of each bag's ``ordinariness``."""
    return special.softmax(standard_scores / _SOFTNESS, axis=1)


def _score_rows(
    detectors: list[Neighbourhoods], columns: dict[str, slice], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    scores = ordinariness(_standard_scores(detectors, columns, rows))
    return scores[:, None], rows[:, columns[SHAPE_VIEW]]
