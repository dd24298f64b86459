"""Conformal intervals and thresholds, from the scores of bags that were held out."""

import numpy as np

from kmedist.errors import OptionError

# The share of bags that intervals cover, unless another is asked for.
COVERAGE = 0.9
_MAX_RESIDUALS = 4096
_TAIL_BAGS = 5


def residual_table(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Tabulate rising half-widths, and the coverage of each, as (2, outputs, widths).

    ``residuals`` are (bags, outputs). A new bag, drawn by weight, is counted as one more
    residual that may be the largest.
    """
    order = np.argsort(np.abs(residuals), axis=0).T
    widths = np.take_along_axis(np.abs(residuals).T, order, axis=1)
    total_weight = weights.sum() + _new_bag_weight(weights) if len(weights) else 1.0
    coverages = np.cumsum(weights[order], axis=1) / total_weight
    places = np.linspace(0, len(weights) - 1, min(len(weights), _MAX_RESIDUALS))
    kept = np.unique(places.round().astype(np.int64))
    # A store has no empty arrays, and an infinite width covers everything.
    last = np.broadcast_to(np.array([np.inf, 1.0])[:, None, None], (2, len(order), 1))
    return np.concatenate([np.stack([widths[:, kept], coverages[:, kept]]), last], axis=2)


def _new_bag_weight(weights: np.ndarray) -> float:
    """Return the expected weight of a bag that is drawn in proportion to weight."""
    return weights @ weights / weights.sum()


def half_widths(table: np.ndarray, coverage: float) -> np.ndarray:
    """Look up each output's least half-width that has this coverage in a ``residual_table``."""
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
    """Find the score below which this share of new bags are expected, from held-out bags'.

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
