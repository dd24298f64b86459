"""One detector: a bag's distance to the nearest share of the training bags, in one view.

That is the *distance to a measure*. A few anomalies among the training bags, even alike ones, fill
only a part of a neighbourhood, and so cannot vouch for one another.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from kmedist.data.sampling import choose_bags
from kmedist.embedding.small_bags import distinct_bags
from kmedist.kernels.distances import squared_distances
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, without_rows
from kmedist.learn.stack.bases import ViewBasis

_N_LANDMARKS = 256
_NEAR_SHARE = 0.15
# Covariates divide the bags further, so fewer are alike in both.
_NEAR_SHARE_WITH_COVARIATES = 0.05
# Views are scaled so that very different bags lie about 1 apart. This much is only rounding.
_ROUNDING = 1e-8
# This share of the usual squared distance is added under the logarithm.
_FLOOR_SHARE = 0.1
_MIN_SPREAD = 0.02
# The normal distribution's quantile at 0.9.
_Z_90 = 1.28


@dataclass(frozen=True, eq=False)
class Neighbourhoods(ViewBasis, kind="neighbourhoods"):
    """The standard score of log(``floor`` + the mean squared distance to the nearest landmarks).

    A bag's point is its embedding in any ``view``, and then any covariates' columns times
    ``covariate_scale``. Each landmark stands for ``masses`` training bags, and a neighbourhood
    holds ``near_mass`` of them.
    """

    view: str | None
    covariate_scale: float
    landmarks: np.ndarray
    masses: np.ndarray
    near_mass: float
    floor: float = 1.0
    center: float = 0.0
    spread: float = 1.0

    @property
    def view_names(self) -> tuple[str, ...]:
        return () if self.view is None else (self.view,)

    @property
    def width(self) -> int:
        return 1

    def points(self, embeddings: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        return _joined(embeddings, covariates, self.covariate_scale)

    def _neighbours(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give (bags, landmarks) squared distances, and each landmark's share of their mean."""
        squared = squared_distances(points, self.landmarks.astype(np.float64))
        order = np.argsort(squared, axis=1)
        masses = self.masses[order]
        # A training bag is no neighbour of itself.
        is_landmark = squared.min(axis=1) < _ROUNDING
        if self.masses.sum() > 1:
            masses[:, 0] -= is_landmark * masses[:, 0].clip(max=1)
        filled = np.diff(np.cumsum(masses, axis=1).clip(max=self.near_mass), prepend=0)
        shares = np.empty(squared.shape)
        np.put_along_axis(shares, order, filled / filled.sum(axis=1, keepdims=True), axis=1)
        return squared, shares

    def distances(self, points: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", *self._neighbours(points))

    def standardised(self, distances: np.ndarray) -> np.ndarray:
        return (np.log(self.floor + distances) - self.center) / self.spread

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return self.standardised(self.distances(embeddings))[:, None]

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        squared, shares = self._neighbours(embeddings)
        distances = np.einsum("ij,ij->i", squared, shares)[:, None]
        slopes = 2 * coef / (self.spread * (self.floor + distances))
        return slopes * (embeddings - shares @ self.landmarks)

    def scaled_to(self, distances: np.ndarray, noises: np.ndarray, is_typical: np.ndarray) -> Self:
        """Standardise by the typical bags' held-out distances, of which a few may be anomalies'.

        ``noises`` are the logarithms of the bags' sampling variances. The scale is for the noisiest
        of the typical bags.
        """
        floor = _FLOOR_SHARE * float(np.median(distances[is_typical])) + _ROUNDING
        logs = np.log(floor + distances)
        # Sampling noise can only add to a distance, and at most in proportion.
        slope = float(np.clip(np.polyfit(noises, logs, 1)[0], 0, 1)) if np.ptp(noises) else 0.0
        logs = (logs + slope * (noises[is_typical].max() - noises))[is_typical]
        center, upper = np.quantile(logs, [0.5, 0.9]).tolist()
        spread = max(
            (upper - center) / _Z_90,
            # Where nearly all bags are alike, the quantiles would make the rest infinitely odd.
            float(logs.std()) / 2,
            # A view that follows size closely would drown all the others in every small bag.
            slope * min(float(noises.std()), 1) / 2,
            _MIN_SPREAD,
        )
        return replace(self, floor=floor, center=center, spread=spread)


def _joined(embeddings: np.ndarray, covariates: np.ndarray, scale: float) -> np.ndarray:
    return np.hstack([embeddings, scale * covariates] if scale else [embeddings], dtype=np.float64)


class Sample(NamedTuple):
    """Some training bags' covariates' columns, weights and inner folds, and which may be stored."""

    covariates: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    is_summary: np.ndarray


class FittedDetector(NamedTuple):
    """A detector without each inner fold in turn, and last on all; and the held-out distances."""

    fits: list[Neighbourhoods]
    distances: np.ndarray


def fit_detector(
    embeddings: np.ndarray, sample: Sample, view: str | None, has_covariates: bool, seed: int
) -> FittedDetector:
    """Fit the detector of one view, of the covariates, or of both, on a worker."""
    scale = 0.0
    if has_covariates:
        # The view and the covariates count alike.
        scale = ((_variance(embeddings) or 1.0) / (_variance(sample.covariates) or 1.0)) ** 0.5
    points = _joined(embeddings, sample.covariates, scale)
    # A bag's covariates are a row of their own, which a model must not hold.
    is_summary = sample.is_summary & (not has_covariates)
    n_chosen = _N_LANDMARKS * (1 if is_summary.any() else MIN_GROUP_ROWS)
    share = _NEAR_SHARE_WITH_COVARIATES if has_covariates else _NEAR_SHARE
    fits = []
    distances = np.empty(len(points))
    for fold in range(sample.folds.max() + 2):
        is_tested = sample.folds == fold
        rows = np.flatnonzero(~is_tested)
        rows = rows[choose_bags(None, len(rows), n_chosen, np.random.default_rng([seed, 41]))]
        landmarks, masses = _landmarks(points[rows], sample.weights[rows], is_summary[rows])
        near_mass = max(share * len(rows), min(MIN_GROUP_ROWS, len(rows) / 2))
        fits.append(Neighbourhoods(view, scale, landmarks, masses, near_mass))
        if is_tested.any():
            distances[is_tested] = fits[-1].distances(points[is_tested])
    return FittedDetector(fits, distances)


def _variance(points: np.ndarray) -> float:
    return float(points.var(axis=0, dtype=np.float64).sum())


def _landmarks(
    points: np.ndarray, weights: np.ndarray, is_summary: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Make landmarks that hold no single row, and give each the bags that lie nearest to it."""
    points, weights, is_summary = distinct_bags(points, weights / weights.mean(), is_summary)
    landmarks = without_rows(points, is_summary)
    nearest = squared_distances(points, landmarks).argmin(axis=1)
    return landmarks.astype(np.float32), np.bincount(nearest, weights, len(landmarks))
