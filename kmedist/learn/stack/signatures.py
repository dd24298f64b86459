"""The signature members: sums of the views' features, each weighted by its own test statistic.

Censored times are noisy labels, and a few dozen events cannot support a kernel machine on chosen
features. A signature estimates nothing jointly but one slope, as a polygenic score does.
"""

from dataclasses import dataclass

import numpy as np

from kmedist.learn.stack.bases import ViewBasis
from kmedist.learn.stack.members import Examples, LinearScorer, MemberFit
from kmedist.learn.stack.relevance import Relevance
from kmedist.learn.stack.relevance_solving import SquashedViews, TrainingSet, mean_tanh_slopes

_SHARP = "population_signature"
_BROAD = "broad_signature"
_SEES = {
    _SHARP: "a steady trend with the one population that goes most with the label",
    _BROAD: "a steady trend with all that goes with the label",
}
_MAX_FEATURES = 1024
# A feature with less than this share of the largest weight is dropped.
_MIN_WEIGHT = 1e-3
# A signature that held-out bags do not bear out keeps its order, at this slope.
_MIN_SLOPE = 1e-3


@dataclass(frozen=True, eq=False)
class Signature(ViewBasis, kind="signature"):
    """Σ ``gains`` × tanh((x − ``center``) / ``scales``), over some ``columns`` of the ``views``."""

    views: list[str]
    columns: np.ndarray
    center: np.ndarray
    scales: np.ndarray
    gains: np.ndarray

    @property
    def view_names(self) -> tuple[str, ...]:
        return tuple(self.views)

    @property
    def width(self) -> int:
        return 1

    def _inputs(self, embeddings: np.ndarray) -> np.ndarray:
        return (embeddings[:, self.columns] - self.center) / self.scales

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return np.tanh(self._inputs(embeddings)) @ self.gains[:, None]

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        gradients = np.zeros(embeddings.shape)
        slopes = mean_tanh_slopes(self._inputs(embeddings))
        gradients[:, self.columns] = coef * self.gains * slopes / self.scales
        return gradients


class Signatures(Relevance):
    """One signature that singles out a population, and one that pools all the views."""

    name = "signatures"
    # Fits are cheap, and one that lacks a fifth of the events often picks another population.
    n_folds = 20

    def _view_names(self) -> dict[str, list[str]]:
        populations = super()._view_names().get("relevant_populations")
        broad = {_BROAD: list(self.inputs.space.features.names)}
        return {_SHARP: populations} | broad if populations else broad

    def describe(self) -> dict[str, str]:
        return {name: _SEES[name] for name in self._view_names()}

    @staticmethod
    def _solve(views: SquashedViews, examples: Examples, folds: np.ndarray, name: str) -> MemberFit:
        is_trained = folds >= 0
        weights = examples.weights * is_trained
        targets = np.where(is_trained[:, None], examples.targets, 0).astype(np.float64)
        held_out = np.zeros(targets.shape)
        for test in (folds == fold for fold in range(folds.max() + 1)):
            if weights[~test].any():
                held_out[test] = _signatures(views, targets, weights * ~test, name)[1][test]
        gains, _, offsets = _signatures(views, targets, weights, name)
        means = np.average(targets, axis=0, weights=weights)
        slopes = weights @ (held_out * (targets - means))
        slopes = (slopes / (weights @ np.square(held_out)).clip(min=1e-12)).clip(min=_MIN_SLOPE)
        scorers = []
        for own, slope, intercept in zip(gains, slopes, means - slopes * offsets, strict=True):
            columns = np.union1d(np.flatnonzero(own), [0])
            fitted = (views.center[columns], views.scales[columns], own[columns])
            basis = Signature(views.views, columns, *fitted)
            scorers.append(LinearScorer(basis, np.array([[slope]]), np.array([intercept])))
        residuals = targets - means - slopes * held_out
        return MemberFit.from_sets(scorers, [residuals[is_trained]])


def _signatures(
    views: SquashedViews, targets: np.ndarray, weights: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit a signature of variance 1 to each target, on the bags that have any weight.

    Return the (targets, features) gains, every bag's centred values, and the means taken off.
    """
    training = TrainingSet(views, weights)
    shares = weights / weights.sum()
    z = training.correlations(targets).astype(np.float64) / (shares @ shares) ** 0.5
    if name == _SHARP:
        # This is each feature's posterior chance of being the only one that matters.
        sizes = np.exp((z**2 - (z**2).max(axis=1, keepdims=True)) / 2)
    else:
        sizes = np.abs(z) ** 3
    ordered = np.sort(sizes, axis=1)[:, -_MAX_FEATURES:]
    is_kept = sizes >= np.maximum(ordered[:, :1], _MIN_WEIGHT * ordered[:, -1:])
    gains = np.sign(z) * sizes * is_kept / training.deviations
    values = views.values @ gains.T.astype(np.float32)
    means = shares @ values
    spreads = np.sqrt(shares @ np.square(values - means))
    spreads = np.where(spreads > 0, spreads, np.inf)
    return gains / spreads[:, None], (values - means) / spreads, means / spreads
