"""Probabilities and intervals, from the scores of bags that were held out."""

from typing import Any

import numpy as np
from scipy import optimize, special

from kmedist.errors import OptionError

_SLOPE_RANGE = (1e-2, 1e3)
_MOST_RESIDUALS = 4096
_LEAD = 1e-3


def fit_calibration(scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Platt scaling: a slope for all the scores, and then an intercept for each class."""
    logits = _logits(scores)
    n_classes = logits.shape[1]
    if not len(scores):
        return np.r_[1.0, np.zeros(n_classes)]
    # One bag of each class is imagined wrong, so that few bags cannot give certainty.
    counts = np.bincount(codes, minlength=n_classes)[codes, None]
    truth, shares = (np.eye(n_classes)[codes] * counts + 1) / (counts + n_classes), weights[:, None] / weights.sum()
    means = logits.mean(axis=0)
    unit = max((logits - means).std(), 1e-6)
    standard = (logits - means) / unit

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(coefficients[0] * standard + coefficients[1:], axis=1)
        errors = shares * (np.exp(logs) - truth)
        return -(shares * truth * logs).sum(), np.r_[(errors * standard).sum(), errors.sum(axis=0)]

    bounds = [_SLOPE_RANGE, *[(None, None)] * n_classes]
    found = optimize.minimize(loss, np.r_[1.0, np.zeros(n_classes)], jac=True, bounds=bounds, method="L-BFGS-B").x
    return np.r_[found[0] / unit, found[1:] - found[0] / unit * means]


def _logits(scores: np.ndarray) -> np.ndarray:
    return scores if scores.shape[1] > 1 else np.hstack([np.zeros_like(scores), scores])


def probabilities(scores: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Where the intercepts would put another class first, the predicted one is raised just above it."""
    logits, rows = _logits(scores), np.arange(len(scores))
    winners, lead = logits.argmax(axis=1), np.diff(np.sort(logits, axis=1)[:, -2:])[:, 0]
    logits = calibration[0] * logits + calibration[1:]
    own, logits[rows, winners] = logits[rows, winners], -np.inf
    logits[rows, winners] = np.maximum(own, logits.max(axis=1) + _LEAD * lead)
    return special.softmax(logits, axis=1)


def residual_table(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each output, rising half-widths and the coverage that each gives, as (2, outputs, n).

    A new bag, drawn by weight, is counted as one more residual that may be the largest.
    """
    order = np.argsort(np.abs(residuals), axis=0).T
    widths = np.take_along_axis(np.abs(residuals).T, order, axis=1)
    coverages = np.cumsum(weights[order], axis=1) / (weights.sum() + weights @ weights / (weights.sum() or 1.0) or 1.0)
    kept = np.unique(np.linspace(0, len(weights) - 1, min(len(weights), _MOST_RESIDUALS)).round().astype(np.int64))
    # A store has no empty arrays, and an infinite width covers everything.
    last = np.broadcast_to(np.array([np.inf, 1.0])[:, None, None], (2, len(order), 1))
    return np.concatenate([np.stack([widths[:, kept], coverages[:, kept]]), last], axis=2)


def check_coverage(coverage: Any) -> float:
    if not isinstance(coverage, float | np.floating) or not 0 < coverage < 1:
        raise OptionError(f"coverage must lie between 0 and 1, as in 0.9, not {coverage!r}.")
    return float(coverage)


def half_widths(table: np.ndarray, coverage: float) -> np.ndarray:
    coverage = check_coverage(coverage)
    return np.array(
        [widths[np.searchsorted(reached, coverage - 1e-12)] for widths, reached in zip(*table, strict=True)]
    )
