"""The relevance members' formulas, against plain ones."""

import numpy as np
import pytest

from kmedist.learn.stack import relevance_solving
from kmedist.learn.stack.members import Examples
from kmedist.learn.stack.relevance_solving import SquashedViews, TrainingSet, solve_relevance

N = 80
FOLDS = np.arange(N) % 5


@pytest.fixture(scope="module")
def embeddings():
    return np.random.default_rng(0).normal(3, 1, (N, 300)).astype(np.float32)


def fit_of(embeddings, targets, folds=FOLDS, is_summary=True):
    views = SquashedViews.fit(embeddings, ["view"], np.full(N, is_summary), 0)
    examples = Examples(targets.reshape(N, -1), np.ones(N), np.arange(N), np.zeros(N, int), 1)
    return solve_relevance(views, examples, folds)


def relevances(values, targets, weights):
    views = SquashedViews(["view"], None, None, values, None)
    return TrainingSet(views, weights).relevances(targets)


def scores_of(fit, embeddings):
    return np.hstack([basis(embeddings) for basis in fit.bases]) @ fit.coef.T + fit.intercepts


def test_relevance_is_the_squared_correlation_less_chance(embeddings):
    targets = embeddings[:, :2] + embeddings[:, 2:4]
    correlations = np.corrcoef(embeddings.T, targets.T)[:300, 300:]
    expected = (np.square(correlations).mean(axis=1) - 1 / N).clip(min=0)
    np.testing.assert_allclose(relevances(embeddings, targets, np.ones(N)), expected, atol=1e-5)


def test_a_bag_without_weight_makes_nothing_relevant(embeddings):
    targets = embeddings[:, :1] ** 2
    weights = (np.arange(N) < 50).astype(float)
    expected = relevances(embeddings[:50], targets[:50], np.ones(50))
    np.testing.assert_allclose(relevances(embeddings, targets, weights), expected, atol=1e-5)


def test_one_feature_among_hundreds_is_found_and_noise_is_not(embeddings):
    noise = np.random.default_rng(1).normal(size=N)
    fit = fit_of(embeddings, np.c_[embeddings[:, 7], noise])
    assert fit.bases[0].columns[fit.bases[0].gains.argmax()] == 7
    losses = np.square(fit.residuals).mean(axis=1) / [embeddings[:, 7].var(), noise.var()]
    assert losses[0] < 0.4
    assert losses[1] > 0.9


def test_bags_outside_the_training_set_lend_it_no_label(embeddings):
    folds = np.where(np.arange(N) < 60, FOLDS, -1)
    targets = embeddings[:, 7]
    fits = [fit_of(embeddings, each, folds) for each in (targets, np.where(folds < 0, 99, targets))]
    np.testing.assert_array_equal(*(scores_of(fit, embeddings) for fit in fits))
    assert fits[0].residuals.shape == (1, 60)


def test_gradients_add_up_to_the_change_from_the_middle_and_do_not_saturate(embeddings):
    is_marked = np.arange(N) % 2
    marked = embeddings.copy()
    marked[:, 7] += 20 * is_marked
    fit = fit_of(marked, 2.0 * is_marked - 1)
    [basis] = fit.bases
    gradients = basis.gradients(np.tile(fit.coef, (N, 1)), marked)
    assert (gradients.argmax(axis=1) == 7).all()
    middle = np.zeros((1, 300))
    middle[:, basis.columns] = basis.center
    changes = scores_of(fit, marked) - scores_of(fit, middle)
    np.testing.assert_allclose((gradients * (marked - middle)).sum(axis=1), changes[:, 0], atol=0.2)


def test_no_bag_of_one_row_is_a_landmark(embeddings):
    [basis] = fit_of(embeddings, embeddings[:, 7], is_summary=False).bases
    assert basis(embeddings).max() < 0.999


def test_features_or_targets_that_never_vary_give_the_mean(embeddings):
    constant = np.ones_like(embeddings)
    targets = embeddings[:, 0]
    np.testing.assert_allclose(
        scores_of(fit_of(constant, targets), constant), targets.mean(), rtol=1e-5
    )
    np.testing.assert_allclose(scores_of(fit_of(embeddings, np.full(N, 2.0)), embeddings), 2)


def test_held_out_residuals_are_those_of_a_fit_without_the_fold(embeddings, monkeypatch):
    monkeypatch.setattr(relevance_solving, "_PENALTIES", np.array([0.1]))
    targets = embeddings[:, 7] + embeddings[:, 8]
    without = fit_of(embeddings, targets, np.where(FOLDS == 4, -1, FOLDS))
    expected = (targets - scores_of(without, embeddings)[:, 0])[FOLDS == 4]
    np.testing.assert_allclose(fit_of(embeddings, targets).residuals[0, 4::5], expected, atol=1e-4)


def test_a_sample_with_nothing_to_hold_out_gives_finite_residuals(embeddings):
    assert np.isfinite(fit_of(embeddings, embeddings[:, 7], 0 * FOLDS).residuals).all()
