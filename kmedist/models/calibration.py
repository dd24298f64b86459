"""Probabilities and intervals, from the scores of bags that were held out."""

import numpy as np
from scipy import optimize, special

from kmedist.errors import OptionError

_SLOPE_RANGE = np.log([1e-3, 1e6])
_MOST_RESIDUALS = 4096


def fit_slopes(scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The factors on negative and on positive scores that give the likeliest ``probabilities``.

    There is no intercept, so the likeliest class is always the predicted one. Several classes share one factor.
    """
    if not len(scores):
        return np.ones(2)
    n_classes = max(2, scores.shape[1])
    # Platt's smoothing: one bag of each class is imagined wrong, so that few bags cannot give certainty.
    counts = np.bincount(codes, minlength=n_classes)[codes]
    truth = (np.eye(n_classes)[codes] * counts[:, None] + 1) / (counts[:, None] + n_classes)

    def best(rows: np.ndarray) -> float:
        logits, wanted = _logits(scores[rows], np.ones(2)), truth[rows] * weights[rows, None]
        found = optimize.minimize_scalar(
            lambda log: -(wanted * special.log_softmax(np.exp(log) * logits, axis=1)).sum(), bounds=_SLOPE_RANGE
        )
        return float(np.exp(found.x))

    sides, everything = [scores[:, 0] <= 0, scores[:, 0] > 0], np.ones(len(scores), bool)
    if scores.shape[1] > 1 or min(side.sum() for side in sides) < 10:
        return np.full(2, best(everything))
    return np.array([best(side) for side in sides])


def _logits(scores: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    scaled = scores * slopes[(scores > 0).astype(np.int64)]
    return scaled if scores.shape[1] > 1 else np.hstack([np.zeros_like(scaled), scaled])


def probabilities(scores: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return special.softmax(_logits(scores, slopes), axis=1)


def residual_table(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each output, rising half-widths and the coverage that each gives, as (2, outputs, n).

    A new bag, of average weight, is counted as one more residual that may be the largest.
    """
    order = np.argsort(np.abs(residuals), axis=0).T
    widths = np.take_along_axis(np.abs(residuals).T, order, axis=1)
    coverages = np.cumsum(weights[order], axis=1) / (weights.sum() * (1 + 1 / max(1, len(weights))) or 1.0)
    kept = np.unique(np.linspace(0, len(weights) - 1, min(len(weights), _MOST_RESIDUALS)).round().astype(np.int64))
    # A store has no empty arrays, and an infinite width covers everything.
    last = np.broadcast_to(np.array([np.inf, 1.0])[:, None, None], (2, len(order), 1))
    return np.concatenate([np.stack([widths[:, kept], coverages[:, kept]]), last], axis=2)


def half_widths(table: np.ndarray, coverage: float) -> np.ndarray:
    if isinstance(coverage, bool) or not isinstance(coverage, float | np.floating) or not 0 < coverage < 1:
        raise OptionError(f"coverage must lie between 0 and 1, as in 0.9, not {coverage!r}.")
    return np.array(
        [widths[np.searchsorted(reached, coverage - 1e-12)] for widths, reached in zip(*table, strict=True)]
    )
