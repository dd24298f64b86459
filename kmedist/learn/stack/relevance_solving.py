"""What a worker does for a relevance member: weigh the features, and fit a machine on them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kmedist.embedding.small_bags import distinct_bags
from kmedist.kernels.distances import squared_distances
from kmedist.kernels.features.nystrom import Nystrom, pivoted_whitening
from kmedist.kernels.microaggregation import middle_means
from kmedist.kernels.stationary import RBF
from kmedist.learn.stack.bases import ViewBasis
from kmedist.learn.stack.members import Examples, LinearScorer, MemberFit
from kmedist.solvers.ridge import RidgePath, RidgeSums

_N_LANDMARKS = 128
_MAX_FEATURES = 512
# A feature with less than this share of the largest relevance is dropped.
_MIN_RELEVANCE = 0.02
_PENALTIES = np.geomspace(1e-3, 30, 8)
_EIGENVALUE_CUT = 1e-7
# A feature that varies less than this share of the most varied one shows only rounding.
_MIN_SPREAD = 1e-6
# A normal distribution's interquartile range, in standard deviations.
_NORMAL_IQR = 1.35


@dataclass(frozen=True, eq=False)
class RelevantFeatures(ViewBasis, kind="relevant_features"):
    """An RBF kernel to some landmarks, on a few ``columns`` of the ``views`` side by side.

    A feature x enters as ``gains`` × tanh((x − ``center``) / ``scales``).
    """

    views: list[str]
    columns: np.ndarray
    center: np.ndarray
    scales: np.ndarray
    gains: np.ndarray
    landmarks: np.ndarray

    @property
    def view_names(self) -> tuple[str, ...]:
        return tuple(self.views)

    @property
    def width(self) -> int:
        return len(self.landmarks)

    def _squashed(self, embeddings: np.ndarray) -> np.ndarray:
        return np.tanh((embeddings[:, self.columns] - self.center) / self.scales)

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return _rbf(self._squashed(embeddings) * self.gains, self.landmarks)

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        squashed = self._squashed(embeddings)
        terms = coef * self(embeddings)
        by_input = terms @ self.landmarks - terms.sum(axis=1, keepdims=True) * squashed * self.gains
        gradients = np.zeros(embeddings.shape)
        gradients[:, self.columns] = by_input * self.gains * (1 - squashed**2) / self.scales
        return gradients


def _rbf(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * squared_distances(points, landmarks))


@dataclass(frozen=True, eq=False)
class SquashedViews:
    """Some bags' views under tanh, so that no outlier makes a feature relevant; and landmarks.

    No label shapes any of it.
    """

    views: list[str]
    center: np.ndarray
    scales: np.ndarray
    values: np.ndarray
    landmarks: np.ndarray

    @classmethod
    def fit(
        cls, embeddings: np.ndarray, views: list[str], is_summary: np.ndarray, seed: int
    ) -> Self:
        center = middle_means(embeddings).astype(np.float64)
        lower, upper = np.quantile(embeddings, [0.25, 0.75], axis=0)
        deviations = embeddings.std(axis=0, dtype=np.float64)
        # A rare population's share has next to no interquartile range.
        scales = 2 * np.maximum((upper - lower) / _NORMAL_IQR, deviations / 10)
        scales[deviations <= _MIN_SPREAD * deviations.max()] = np.inf
        values = np.tanh((embeddings - center) / scales).astype(np.float32)
        points, weights, is_summary = distinct_bags(values, np.ones(len(values)), is_summary)
        kernel = RBF().fit_isotropic(points, weights)
        nystrom = Nystrom(_N_LANDMARKS).fit_in_any_basis(
            kernel, points, weights, seed, "float32", is_summary
        )
        return cls(views, center, scales, values, nystrom.arrays["landmarks"])


def relevances(values: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Find each feature's mean squared correlation with the targets, less what chance gives."""
    shares = (weights / weights.sum()).astype(values.dtype)
    x = values - shares @ values
    y = (targets - shares @ targets).astype(values.dtype)
    variances = np.outer(np.einsum("i,ij,ij->j", shares, x, x), shares @ np.square(y))
    products = np.square(x.T @ (y * shares[:, None]))
    squares = np.divide(products, variances, out=np.zeros(products.shape), where=variances > 1e-12)
    excess = squares.mean(axis=1) - shares @ shares
    # If no feature beats chance, they all count alike.
    return excess.clip(min=0) if excess.max() > 0 else np.ones(len(excess))


class _Machines(NamedTuple):
    """Ridge machines at every penalty, on the whitened values of a ``basis``."""

    basis: RelevantFeatures
    whitening: np.ndarray
    path: RidgePath

    def residuals(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute (penalties, bags, targets) residuals, from the bags' squashed values."""
        basis = self.basis
        features = _rbf(values[:, basis.columns] * basis.gains, basis.landmarks) @ self.whitening
        return self.path.residuals(features, targets)


def _fit_machines(
    views: SquashedViews, rows: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> _Machines:
    values = views.values[rows]
    relevance = relevances(values, targets, weights)
    columns = np.argsort(-relevance, kind="stable")[:_MAX_FEATURES]
    columns = columns[relevance[columns] >= _MIN_RELEVANCE * relevance.max()]
    chosen = values[:, columns].astype(np.float64)
    deviations = chosen.std(axis=0)
    gains = np.sqrt(relevance[columns]) / np.where(deviations > _MIN_SPREAD, deviations, np.inf)
    squared = squared_distances(chosen * gains, views.landmarks[:, columns] * gains)
    probed = squared[:: len(squared) // _N_LANDMARKS + 1]
    median = np.median(probed[probed > 0]) if probed.any() else 1.0
    gains /= np.sqrt(median)

    landmarks = views.landmarks[:, columns] * gains
    pivots, whitening = pivoted_whitening(_rbf(landmarks, landmarks), _EIGENVALUE_CUT)
    features = np.exp(-0.5 * squared[:, pivots] / median) @ whitening
    basis = RelevantFeatures(
        views.views, columns, views.center[columns], views.scales[columns], gains, landmarks[pivots]
    )
    path = RidgePath(RidgeSums.from_rows(features, targets, weights), _PENALTIES)
    return _Machines(basis, whitening, path)


def solve_relevance(views: SquashedViews, examples: Examples, folds: np.ndarray) -> MemberFit:
    """Fit each set of targets on the bags whose inner fold is not −1, holding out each fold too."""
    rows = np.flatnonzero(folds >= 0)
    training = examples.take(rows)
    by_set = [
        _solve_set(views, rows, training.targets[:, columns], training.weights, folds[rows])
        for columns in examples.target_sets
    ]
    return MemberFit.from_sets(*zip(*by_set, strict=True))


def _solve_set(
    views: SquashedViews,
    rows: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> tuple[LinearScorer, np.ndarray]:
    """Fit one set of targets at its best penalty, and give its (bags, targets) residuals."""
    targets = targets.astype(np.float64)
    residuals = np.empty((len(_PENALTIES), *targets.shape))
    for fold in np.unique(folds):
        is_tested = folds == fold
        machines = _fit_machines(views, rows[~is_tested], targets[~is_tested], weights[~is_tested])
        tested = views.values[rows[is_tested]]
        residuals[:, is_tested] = machines.residuals(tested, targets[is_tested])
    best = (weights @ np.square(residuals)).sum(axis=1).argmin()
    machines = _fit_machines(views, rows, targets, weights)
    coef, intercepts = machines.path.solution(np.full(targets.shape[1], best))
    return LinearScorer(machines.basis, coef @ machines.whitening.T, intercepts), residuals[best]
