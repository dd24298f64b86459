"""Platt scaling: from scores to probabilities, fitted on bags that were held out."""

import numpy as np
from scipy import optimize, special

# The range of the factor from standardised scores to logits.
_SHARPNESS_RANGE = (1e-2, 1e3)
# A class's intercept is expected within about ½ of its base rate's, as it may rest on a few bags.
_SHIFT_PRECISION = 4.0
# A class's own factor is expected within about a third of the shared one.
_STRETCH_PRECISION = 10.0
_MAX_STRETCH = 3.0
# A predicted class that must be raised to first place keeps this share of its lead in score.
_KEPT_LEAD = 1e-3


def fit_platt(scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit a factor for all the (bags, machines) scores, and an intercept for each class.

    Return them in one array, the factor first. With no bags, that is the identity.
    """
    logits = _logits(scores)
    if not len(scores):
        return np.r_[1.0, np.zeros(logits.shape[1])]
    factors, intercepts = _fit_logits(logits, codes, weights, max_stretch=0.0)
    return np.r_[factors[0], intercepts]


def log_odds_scaling(
    scores: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the factor and the intercept that turn each machine's scores into log odds.

    Of several classes each has its own factor, since least squares gives a rare one small
    scores.
    """
    if scores.shape[1] > 1:
        return _fit_logits(scores, codes, weights, _MAX_STRETCH)
    factors, intercepts = _fit_logits(_logits(scores), codes, weights, max_stretch=0.0)
    return factors[1:], np.diff(intercepts)


def _fit_logits(
    logits: np.ndarray, codes: np.ndarray, weights: np.ndarray, max_stretch: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each class's factor and intercept. A *stretch* is log(own factor / shared factor)."""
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
    bounds += [(-max_stretch, max_stretch)] * n_classes
    best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B")
    # Scores of pure noise gain a deviance of about 1 over the base rates. That much is luck.
    base_rate_loss, _ = loss_and_gradient(np.zeros_like(start))
    gain = 2 * (base_rate_loss - best.fun)
    shrunk = best.x * (1 - 1 / max(gain, 1.0))
    shifts, stretches = np.split(shrunk[1:], 2)
    factors = max(shrunk[0], _SHARPNESS_RANGE[0]) * np.exp(stretches) / unit
    return factors, log_rates + shifts - factors * means


def _softened_labels(codes: np.ndarray, n_classes: int, n_bags: float) -> np.ndarray:
    """Smooth the labels into (bags, classes) probabilities.

    Half a bag in all is imagined wrong, so that few bags cannot give certainty.
    """
    smoothing = 0.5 / (n_bags + 1)
    targets = np.full((len(codes), n_classes), smoothing / (n_classes - 1))
    targets[np.arange(len(codes)), codes] = 1 - smoothing
    return targets


def is_platt_fitted(platt: np.ndarray) -> bool:
    """Say whether ``fit_platt`` had any bags, and so did not return the identity."""
    return bool(platt[0] != 1 or platt[1:].any())


def _logits(scores: np.ndarray) -> np.ndarray:
    """Give scores a column for each class. The first of two has no machine, and gets 0."""
    return scores if scores.shape[1] > 1 else np.hstack([np.zeros_like(scores), scores])


def platt_probabilities(scores: np.ndarray, platt: np.ndarray) -> np.ndarray:
    """Compute (bags, classes) probabilities, given the result of ``fit_platt``.

    Where the intercepts would put another class first, the predicted one is raised just above
    it.
    """
    logits = _logits(scores)
    predicted = (np.arange(len(scores)), logits.argmax(axis=1))
    leads = np.diff(np.sort(logits, axis=1)[:, -2:])[:, 0]
    logits = platt[0] * logits + platt[1:]
    predicted_logits = logits[predicted]
    logits[predicted] = -np.inf
    best_others = logits.max(axis=1)
    logits[predicted] = np.maximum(predicted_logits, best_others + _KEPT_LEAD * leads)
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
