"""Probabilities, intervals and thresholds, from the scores of bags that were held out."""

import numpy as np
from scipy import optimize, special

from kmedist.errors import OptionError

# The range of the factor from standardised scores to logits.
_SHARPNESS_RANGE = (1e-2, 1e3)
# A class's intercept is expected within about ½ of its base rate's, as it may rest on a few bags.
_SHIFT_PRECISION = 4.0
# A class's own factor is expected within about a third of the shared one.
_STRETCH_PRECISION = 10.0
_MOST_STRETCH = 3.0
_MOST_RESIDUALS = 4096
# A predicted class that must be raised to first place keeps this share of its lead in score.
_KEPT_LEAD = 1e-3
_TAIL_BAGS = 5


def fit_calibration(scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Platt scaling: one factor for all the scores, and then an intercept for each class."""
    logits = _logits(scores)
    if not len(scores):
        return np.r_[1.0, np.zeros(logits.shape[1])]
    factors, intercepts = _fit_logits(logits, codes, weights, most_stretch=0.0)
    return np.r_[factors[0], intercepts]


def log_odds_scaling(
    scores: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the intercept that turn each machine's scores into log odds.

    Of several classes each has its own factor, since least squares gives a rare one small scores.
    """
    if scores.shape[1] > 1:
        return _fit_logits(scores, codes, weights, _MOST_STRETCH)
    factors, intercepts = _fit_logits(_logits(scores), codes, weights, most_stretch=0.0)
    return factors[1:], np.diff(intercepts)


def _fit_logits(
    logits: np.ndarray, codes: np.ndarray, weights: np.ndarray, most_stretch: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's factor and intercept. A *stretch* is log(own factor / shared factor)."""
    n_classes = logits.shape[1]
    # Scaled to sum to the effective number of bags, against which the priors are weighed.
    counts = weights * weights.sum() / (weights @ weights)
    truth = _softened_labels(codes, n_classes, counts.sum()) * counts[:, None]
    log_rates = np.log(np.bincount(codes, counts, n_classes) + 0.5)
    means = logits.mean(axis=0)
    unit = max((logits - means).std(), 1e-6)
    standard = (logits - means) / unit

    def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness = coefficients[0]
        shifts, stretches = np.split(coefficients[1:], 2)
        stretched = standard * np.exp(stretches)
        logs = special.log_softmax(sharpness * stretched + log_rates + shifts, axis=1)
        errors = counts[:, None] * np.exp(logs) - truth
        prior = _SHIFT_PRECISION * (shifts @ shifts) + _STRETCH_PRECISION * (stretches @ stretches)
        by_factor = (errors * stretched).sum(axis=0)
        by_shift = errors.sum(axis=0) + _SHIFT_PRECISION * shifts
        by_stretch = sharpness * by_factor + _STRETCH_PRECISION * stretches
        return prior / 2 - (truth * logs).sum(), np.r_[by_factor.sum(), by_shift, by_stretch]

    start = np.r_[1.0, np.zeros(2 * n_classes)]
    bounds = [_SHARPNESS_RANGE, *[(None, None)] * n_classes]
    bounds += [(-most_stretch, most_stretch)] * n_classes
    best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B")
    # Scores of pure noise gain a deviance of about 1 over the base rates. That much is luck.
    base_rate_loss, _ = loss_and_gradient(np.zeros_like(start))
    gain = 2 * (base_rate_loss - best.fun)
    shrunk = best.x * (1 - 1 / max(gain, 1.0))
    shifts, stretches = np.split(shrunk[1:], 2)
    factors = max(shrunk[0], _SHARPNESS_RANGE[0]) * np.exp(stretches) / unit
    return factors, log_rates + shifts - factors * means


def _softened_labels(codes: np.ndarray, n_classes: int, n_bags: float) -> np.ndarray:
    """Each bag's target probabilities.

    Half a bag in all is imagined wrong, so that few bags cannot give certainty.
    """
    doubt = 0.5 / (n_bags + 1)
    targets = np.full((len(codes), n_classes), doubt / (n_classes - 1))
    targets[np.arange(len(codes)), codes] = 1 - doubt
    return targets


def is_fitted(calibration: np.ndarray) -> bool:
    """Whether a calibration came from held-out bags, and is not the identity that stands in."""
    return bool(calibration[0] != 1 or calibration[1:].any())


def _logits(scores: np.ndarray) -> np.ndarray:
    """Scores with a column for each class. The first of two classes has no machine, and gets 0."""
    return scores if scores.shape[1] > 1 else np.hstack([np.zeros_like(scores), scores])


def probabilities(scores: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Each bag's calibrated probability of each class.

    Where the intercepts would put another class first, the predicted one is raised just above it.
    """
    logits = _logits(scores)
    predicted = (np.arange(len(scores)), logits.argmax(axis=1))
    leads = np.diff(np.sort(logits, axis=1)[:, -2:])[:, 0]
    logits = calibration[0] * logits + calibration[1:]
    predicted_logits = logits[predicted]
    logits[predicted] = -np.inf
    best_rivals = logits.max(axis=1)
    logits[predicted] = np.maximum(predicted_logits, best_rivals + _KEPT_LEAD * leads)
    return special.softmax(logits, axis=1)


def towards_shares(values: np.ndarray, shares: np.ndarray, trust: np.ndarray) -> np.ndarray:
    """Mix (bags, classes) probabilities with the classes' shares, keeping ``trust`` of each bag's.

    While any trust is left, the mixing stops before another class would come first.
    """
    leads = values.max(axis=1, keepdims=True) - values
    deficits = np.maximum(shares - shares[values.argmax(axis=1), None], 0)
    ties = (deficits / np.maximum(deficits + leads, 1e-300)).max(axis=1)
    kept = np.where(trust > 0, np.maximum(trust, ties + _KEPT_LEAD * (1 - ties)), 0)[:, None]
    return kept * values + (1 - kept) * shares


def residual_table(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Rising half-widths of intervals, and the coverage that each gives, as (2, outputs, n).

    A new bag, drawn by weight, is counted as one more residual that may be the largest.
    """
    order = np.argsort(np.abs(residuals), axis=0).T
    widths = np.take_along_axis(np.abs(residuals).T, order, axis=1)
    total_weight = weights.sum() + _new_bag_weight(weights) if len(weights) else 1.0
    coverages = np.cumsum(weights[order], axis=1) / total_weight
    places = np.linspace(0, len(weights) - 1, min(len(weights), _MOST_RESIDUALS))
    kept = np.unique(places.round().astype(np.int64))
    # A store has no empty arrays, and an infinite width covers everything.
    last = np.broadcast_to(np.array([np.inf, 1.0])[:, None, None], (2, len(order), 1))
    return np.concatenate([np.stack([widths[:, kept], coverages[:, kept]]), last], axis=2)


def _new_bag_weight(weights: np.ndarray) -> float:
    """The expected weight of a bag that is drawn in proportion to weight."""
    return weights @ weights / weights.sum()


def half_widths(table: np.ndarray, coverage: float) -> np.ndarray:
    """Each output's least half-width, in a ``residual_table``, that gives this coverage."""
    coverage = check_coverage(coverage)
    return np.array(
        [
            widths[np.searchsorted(coverages, coverage - 1e-12)]
            for widths, coverages in zip(*table, strict=True)
        ]
    )


def check_coverage(coverage: float) -> float:
    """Refuse a coverage that is not a float between 0 and 1."""
    if not isinstance(coverage, float | np.floating) or not 0 < coverage < 1:
        raise OptionError(f"coverage must lie between 0 and 1, as in 0.9, not {coverage!r}.")
    return float(coverage)


def lower_threshold(scores: np.ndarray, weights: np.ndarray, share: float) -> float:
    """The score below which this share of new bags are expected, given those of held-out bags.

    A new bag falls below the k-th lowest of n with probability k / (n + 1).
    """
    order = np.argsort(scores, kind="stable")
    scores = scores[order]
    weights = weights[order]
    new_weight = _new_bag_weight(weights)
    levels = (np.cumsum(weights) + (new_weight - weights) / 2) / (weights.sum() + new_weight)
    if share >= levels[0]:
        return float(np.interp(share, levels, scores))
    # So small a share lies below every held-out bag. The tail is continued as an exponential one.
    tail = scores[: _TAIL_BAGS + 1]
    decay = (tail[-1] - tail).sum() / max(len(tail) - 1, 1)
    return float(scores[0] - decay * np.log(levels[0] / share))
