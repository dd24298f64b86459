"""Weighing the views' machines by their held-out residuals."""

import numpy as np

_N_DRAWS = 30
_N_STEPS = 10
# Equal weights count as much as this many groups' evidence, since few bags give noisy weights.
_PRIOR_GROUPS = 20
# A view with less weight is dropped, and need not be computed to predict.
_LEAST_WEIGHT = 0.01


def stack_weights(
    residuals: np.ndarray, weights: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """Weights that sum to 1, from residuals of shape (views, bags, targets).

    Views are chosen greedily and with replacement, on each of several bootstrap draws of the
    groups. The draws' choices are then averaged.
    """
    n_views = len(residuals)
    _, codes = np.unique(groups, return_inverse=True)
    n_groups = codes.max() + 1
    rng = np.random.default_rng([seed, 22])
    draws = rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), _N_DRAWS)
    # Draws go to the groups in order of their errors, so that the bags' own order does not matter.
    errors = np.bincount(codes, np.square(residuals).sum(axis=(0, 2)))
    draws = draws[:, np.argsort(np.argsort(errors))]
    by_bag = residuals.transpose(1, 0, 2)
    products = np.tensordot(draws[:, codes] * weights, by_bag @ by_bag.mT, 1)

    counts = np.zeros((_N_DRAWS, n_views))
    for _ in range(_N_STEPS):
        # What each view would add to the squared error of the sum of those chosen so far.
        added = 2 * np.einsum("dv,dvw->dw", counts, products) + np.einsum("dvv->dv", products)
        counts[np.arange(_N_DRAWS), added.argmin(axis=1)] += 1

    prior_share = _PRIOR_GROUPS / (_PRIOR_GROUPS + n_groups)
    shares = (1 - prior_share) * counts.mean(axis=0) / _N_STEPS + prior_share / n_views
    shares[shares < _LEAST_WEIGHT] = 0
    return shares / shares.sum()
