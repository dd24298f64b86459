"""What a worker does for a relevance member: weigh the features, and fit a machine on them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from kmedist.data.sampling import choose_bags
from kmedist.embedding.small_bags import distinct_bags
from kmedist.kernels.distances import squared_distances
from kmedist.kernels.features.nystrom import Nystrom
from kmedist.kernels.microaggregation import middle_means
from kmedist.kernels.stationary import RBF
from kmedist.learn.stack.bases import ViewBasis
from kmedist.learn.stack.members import Examples, LinearScorer, MemberFit
from kmedist.solvers.ridge import RidgeSums

_N_LANDMARKS = 128
# The landmarks are chosen among bags that hold at most so many values in all.
_MAX_CANDIDATE_VALUES = 2**22
_MIN_CANDIDATES = 64
_STRIP_VALUES = 2**20
_MAX_FEATURES = 512
# A feature with less than this share of the largest relevance is dropped.
_MIN_RELEVANCE = 0.02
_PENALTIES = np.geomspace(1e-3, 30, 8)
# This is added to the landmarks' kernel, since on a few features some of them nearly coincide.
_JITTER = 1e-4
# A feature that varies by less than this share of the largest typical value shows only rounding.
_MIN_SPREAD = 1e-5
_MIN_SQUASHED_VARIANCE = 1e-6
_PATH_STEPS = (0.125, 0.375, 0.625, 0.875)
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
        points = self._squashed(embeddings) * self.gains
        return np.exp(-0.5 * squared_distances(points, self.landmarks))

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """Average the gradient along the way from the landmarks' mean to each bag.

        A bag that is clearly of one class lies where the score is flat, and the gradient there
        says nothing of what put it in that class.
        """
        squashed = self._squashed(embeddings)
        points = squashed * self.gains
        origin = self.landmarks.mean(axis=0)
        by_point = np.zeros(points.shape)
        for step in _PATH_STEPS:
            places = origin + step * (points - origin)
            terms = coef * np.exp(-0.5 * squared_distances(places, self.landmarks))
            by_point += terms @ self.landmarks - terms.sum(axis=1, keepdims=True) * places
        # The slope of tanh is averaged too, from the center.
        slopes = mean_tanh_slopes((embeddings[:, self.columns] - self.center) / self.scales)
        gradients = np.zeros(embeddings.shape)
        gradients[:, self.columns] = by_point / len(_PATH_STEPS) * self.gains * slopes / self.scales
        return gradients


def mean_tanh_slopes(inputs: np.ndarray) -> np.ndarray:
    """Give the mean slope of tanh from zero to each input."""
    return np.divide(np.tanh(inputs), inputs, out=np.ones(inputs.shape), where=inputs != 0)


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
        center = np.empty(embeddings.shape[1])
        scales = np.empty(embeddings.shape[1])
        deviations = np.empty(embeddings.shape[1])
        step = _STRIP_VALUES // len(embeddings)
        quartile = len(embeddings) // 4
        for start in range(0, len(center), step):
            strip = slice(start, start + step)
            # Sorting is far quicker along rows, and so is sorting again.
            ordered = np.sort(embeddings[:, strip].T.copy()).T
            center[strip] = middle_means(ordered)
            deviations[strip] = ordered.std(axis=0, dtype=np.float64)
            lower, upper = ordered[[quartile, -1 - quartile]]
            # A rare population's share has next to no interquartile range.
            scales[strip] = 2 * np.maximum((upper - lower) / _NORMAL_IQR, deviations[strip] / 10)
        scales[deviations <= _MIN_SPREAD * np.abs(center).max()] = np.inf
        values = np.subtract(embeddings, center, out=np.empty(embeddings.shape, np.float32))
        values /= scales
        np.tanh(values, out=values)
        return cls(views, center, scales, values, _landmarks(values, is_summary, seed))


def _landmarks(values: np.ndarray, is_summary: np.ndarray, seed: int) -> np.ndarray:
    nystrom = Nystrom(_N_LANDMARKS)
    count = np.clip(
        _MAX_CANDIDATE_VALUES // values.shape[1], _MIN_CANDIDATES, nystrom.min_sample_size
    )
    rows = choose_bags(None, len(values), int(count), np.random.default_rng([seed, 34]))
    points, weights, is_summary = distinct_bags(values[rows], np.ones(len(rows)), is_summary[rows])
    kernel = RBF().fit_isotropic(points, weights)
    nystrom = nystrom.fit_in_any_basis(kernel, points, weights, seed, "float32", is_summary)
    return nystrom.arrays["landmarks"].astype(np.float32)


class _Machines(NamedTuple):
    """A ``basis``, every bag's ``values`` of it, and the training bags' sums."""

    basis: RelevantFeatures
    values: np.ndarray
    gram: np.ndarray
    sums: RidgeSums

    def solve(self, penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give (penalties, landmarks, targets) coefficients and (penalties, targets) intercepts.

        For so few penalties, solving each is far quicker than whitening and a path.
        """
        sums = self.sums
        mean = sums.x / sums.weight
        scatter = sums.xx - np.outer(sums.x, mean)
        covariances = sums.xy - np.outer(mean, sums.y)
        coef = np.array([_solved(scatter + each * self.gram, covariances) for each in penalties])
        return coef, sums.y / sums.weight - mean @ coef


def _solved(system: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve by Cholesky's method, unless rounding has left the system short of positive."""
    _, solution, failure = linalg.lapack.dposv(system.T, right, lower=True)
    return np.linalg.solve(system, right) if failure else solution


class TrainingSet:
    """The bags to which ``weights`` gives any weight. It does what needs no targets once."""

    def __init__(self, views: SquashedViews, weights: np.ndarray) -> None:
        self._views = views
        self._weights = weights
        self._shares = weights / weights.sum()
        shares = self._shares.astype(np.float32)
        squares = np.einsum("i,ij,ij->j", shares, views.values, views.values)
        variances = squares.astype(np.float64) - np.square(shares @ views.values)
        self.deviations = np.sqrt(np.where(variances > _MIN_SQUASHED_VARIANCE, variances, np.inf))

    def correlations(self, targets: np.ndarray) -> np.ndarray:
        """Correlate (bags, targets) targets with the features, as (targets, features)."""
        shares = self._shares
        centred = targets - shares @ targets
        spreads = np.sqrt(shares @ np.square(centred))
        weighted = shares * (centred / np.where(spreads > 1e-9, spreads, np.inf)).T
        return weighted.astype(np.float32) @ self._views.values / self.deviations

    def relevances(self, targets: np.ndarray) -> np.ndarray:
        """Find each feature's mean squared correlation with the targets, less what chance gives."""
        excess = np.square(self.correlations(targets)).mean(axis=0) - self._shares @ self._shares
        # If no feature beats chance, they all count alike.
        return excess.clip(min=0) if excess.max() > 0 else np.ones(len(excess))

    def fit(self, targets: np.ndarray) -> _Machines:
        """Choose and weigh the features for (bags, targets) targets, and sum the kernel values."""
        views = self._views
        relevances = self.relevances(targets)
        columns = np.flatnonzero(relevances >= _MIN_RELEVANCE * relevances.max())
        if len(columns) > _MAX_FEATURES:
            columns = columns[np.argsort(-relevances[columns], kind="stable")[:_MAX_FEATURES]]
        gains = np.sqrt(relevances[columns]) / self.deviations[columns]
        landmarks = views.landmarks.take(columns, axis=1) * gains
        points = views.values.take(columns, axis=1) * gains
        lengthscale, gram, values = _kernel_values(landmarks, points)
        basis = RelevantFeatures(
            views.views,
            columns,
            views.center[columns],
            views.scales[columns],
            gains / lengthscale,
            landmarks / lengthscale,
        )
        sums = RidgeSums.from_rows(values, targets, self._weights)
        return _Machines(basis, values, gram + _JITTER * np.eye(len(gram)), sums)


def _kernel_values(
    landmarks: np.ndarray, points: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Find the landmarks' median distance, and its RBF kernel among them and with the points."""
    count = len(landmarks)
    rows = np.vstack([landmarks, points])
    # The lengthscale is far above what this quick form of the distances loses to rounding.
    norms = np.einsum("ij,ij->i", rows, rows)
    squared = rows @ (-2 * landmarks.T)
    squared += norms[:, None]
    squared += norms[:count]
    pairs = squared[:count].ravel()[:: count // 16 + 1]
    apart = pairs[pairs > 1e-9 * norms.max()]
    median = np.median(apart) if len(apart) else 1.0
    squared *= -0.5 / median
    values = np.exp(squared, out=squared)
    return median**0.5, values[:count], values[count:]


def solve_relevance(views: SquashedViews, examples: Examples, folds: np.ndarray) -> MemberFit:
    """Fit each set of targets on the bags whose inner fold is not −1, holding out each fold too."""
    is_trained = folds >= 0
    weights = examples.weights * is_trained
    whole = TrainingSet(views, weights)
    tests = [folds == fold for fold in range(folds.max() + 1)]
    inner = [(test, TrainingSet(views, weights * ~test)) for test in tests if weights[~test].any()]
    scorers = []
    residuals = []
    for columns in examples.target_sets:
        targets = np.where(is_trained[:, None], examples.targets[:, columns], 0).astype(np.float64)
        by_penalty = np.tile(targets, (len(_PENALTIES), 1, 1))
        for test, training in inner:
            machines = training.fit(targets)
            coef, intercepts = machines.solve(_PENALTIES)
            by_penalty[:, test] -= machines.values[test] @ coef + intercepts[:, None]
        best = (weights @ np.square(by_penalty)).sum(axis=1).argmin()
        machines = whole.fit(targets)
        [coef], [intercepts] = machines.solve(_PENALTIES[[best]])
        scorers.append(LinearScorer(machines.basis, coef.T, intercepts))
        residuals.append(by_penalty[best, is_trained])
    return MemberFit.from_sets(scorers, residuals)
