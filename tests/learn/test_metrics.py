"""Metrics and their influences, judged by scikit-learn and by finite differences."""

import numpy as np
import pytest
from sklearn import metrics

from kmedist.learn.outcomes import metrics as estimates
from kmedist.learn.outcomes.ranks import _pairs_of_levels, pairwise_accuracy


def plain_pairwise(levels, scores, sample_weight):
    weights = np.outer(sample_weight, sample_weight) * (levels[:, None] > levels)
    return np.average((1 + np.sign(scores[:, None] - scores)) / 2, weights=weights)


CASES = {
    "auroc": (lambda y, s, w: estimates.auroc(y > 0, s, w), metrics.roc_auc_score),
    "average_precision": (
        lambda y, s, w: estimates.average_precision(y > 0, s, w),
        metrics.average_precision_score,
    ),
    "r2": (lambda y, s, w: estimates.r_squared(y, y - s, w), metrics.r2_score),
    "rmse": (lambda y, s, w: estimates.root_mean_square(y - s, w), metrics.root_mean_squared_error),
    "pairwise": (
        lambda y, s, w: pairwise_accuracy(_pairs_of_levels(y, 0)[0], s, w),
        plain_pairwise,
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_an_influence_is_the_derivative_by_a_weights_logarithm(name, seed):
    ours, plain = CASES[name]
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(14) % 2).astype(float)
    # Rounding gives ties.
    scores = np.round(y + rng.normal(size=14))
    weights = rng.uniform(0.5, 2, 14)
    estimate = ours(y, scores, weights)
    value = plain(y, scores, sample_weight=weights)
    assert estimate.value == pytest.approx(value)
    assert estimate.shares.sum() == pytest.approx(1)
    moved = [plain(y, scores, sample_weight=weights * (1 + step)) for step in 1e-6 * np.eye(14)]
    np.testing.assert_allclose(estimate.influences, (np.array(moved) - value) / 1e-6, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_auroc_of_all_classes_and_folds_at_once_is_the_mean_of_each(seed):
    rng = np.random.default_rng(seed)
    # The last class is absent, and some folds lack others.
    are_members = rng.integers(3, size=(30, 1)) == np.arange(4)
    scores = rng.integers(5, size=(30, 4)) + rng.normal(0, 1e-9, (30, 4))
    weights = rng.uniform(0.2, 3, 30)
    folds = rng.permutation(30) % 7
    by_class = [
        estimates.two_class_mean(estimates.auroc, members, own, weights, folds)
        for members, own in zip(are_members.T, scores.T, strict=True)
    ]
    expected = estimates.mean_estimate(by_class).value
    assert estimates.mean_auroc(are_members, scores, weights, folds) == pytest.approx(expected)
    assert estimates.mean_auroc(are_members[:, 3:], scores[:, 3:], weights, folds) is None
