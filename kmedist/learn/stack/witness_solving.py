"""Fitting many witnesses at once, by their logistic loss, and turning their scores into targets.

L-BFGS runs in lockstep, so that each step multiplies the points by a matrix. That is far quicker
than one vector at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import linalg, optimize, special

from kmedist.kernels.blocks import Block
from kmedist.learn.stack.members import Examples

# The loss is a mean over bags, and the components have a variance of 1.
_PENALTY = 0.01
_MAX_STEPS = 50
_MEMORY = 6
# A witness is finished once a step gains less than this.
_TOLERANCE = 1e-5
_MIN_STEP_LENGTH = 1e-3
# Armijo's share of the predicted gain that a step must reach.
_SUFFICIENT_GAIN = 1e-4
# So many scores of points at a time stay in the processor's cache.
_STRIP_VALUES = 2**17
_WITNESSES_AT_ONCE = 96

# Takes (problems, parameters) points and the problems' positions. Gives the losses and gradients.
Losses = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def marked_chances(targets: np.ndarray, training: np.ndarray, set_size: int) -> np.ndarray:
    """Turn (bags, targets) targets into the chance, for each witness, that a bag is marked.

    A target that stands alone gets two witnesses, for its high and its low values. A class's ±1
    becomes 1 or 0. A response rises from one to the other within a standard deviation either side
    of the mean of its ``training`` values.
    """
    are_classes = (np.abs(training) == 1).all(axis=0)
    spreads = training.std(axis=0)
    standardised = (targets - training.mean(axis=0)) / np.where(spreads > 0, spreads, np.inf)
    high = (1 + np.where(are_classes, targets, standardised).clip(-1, 1)) / 2
    if set_size > 1:
        return high
    return np.stack([high, 1 - high], axis=2).reshape(len(targets), -1)


def combine_witnesses(
    scores: np.ndarray, examples: Examples, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Regress each set of targets on its own witnesses' held-out (bags, witnesses) scores.

    Return the coefficients, the intercepts and each inner fold's held-out residuals, each with a
    row for each target.
    """
    sets = examples.target_sets
    coefs = []
    intercepts = []
    residuals = examples.targets.astype(np.float64)
    weights = examples.weights
    for columns, own in zip(sets, np.hsplit(scores, len(sets)), strict=True):
        targets = examples.targets[:, columns]
        for fold in np.unique(folds):
            test = folds == fold
            if weights[~test].any():
                coef, intercept = _signed_ridge(own[~test], targets[~test], weights[~test])
                residuals[test, columns] -= own[test] @ coef.T + intercept
        coef, intercept = _signed_ridge(own, targets, weights)
        coefs.append(coef)
        intercepts.append(intercept)
    return linalg.block_diag(*coefs), np.concatenate(intercepts), residuals.T


def _signed_ridge(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each target so that it can only rise with its own witness, and fall with the others.

    A fold's witnesses lean away from the labels that they did not see, and the other sign would
    learn that.
    """
    mean_scores = np.average(scores, axis=0, weights=weights)
    mean_targets = np.average(targets, axis=0, weights=weights)
    weighted = (scores - mean_scores).T * weights
    root = linalg.cholesky(weighted @ (scores - mean_scores) + np.eye(scores.shape[1]))
    sides = linalg.solve_triangular(root, weighted @ (targets - mean_targets), trans="T")
    signs = 2 * np.eye(targets.shape[1], scores.shape[1]) - 1
    pairs = zip(signs, sides.T, strict=True)
    coef = signs * [optimize.nnls(root * sign, side)[0] for sign, side in pairs]
    return coef, mean_targets - coef @ mean_scores


def fit_witnesses(sample: Block, chances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit a witness to each column of ``chances`` under each column of ``weights``.

    Both have a row for each bag of the sample. The result is (weightings, witnesses, components
    + 1), with each witness's direction w and then its bias b.
    """
    is_used = np.asarray(weights.any(axis=1))
    strips = _strips(sample, is_used)
    shares = (weights / np.maximum(weights.sum(axis=0), 1e-300)).T
    all_chances = np.tile(chances.T, (len(shares), 1))
    all_shares = np.repeat(shares, chances.shape[1], axis=0)
    # At w = 0, this is the best bias.
    rates = (all_shares * all_chances).sum(axis=1).clip(1e-3, 1 - 1e-3)
    found = np.c_[np.zeros((len(rates), sample.points.shape[1])), special.logit(rates)]
    for start in range(0, len(found), _WITNESSES_AT_ONCE):
        part = slice(start, start + _WITNESSES_AT_ONCE)
        losses = partial(witness_losses, strips, all_chances[part], all_shares[part])
        found[part] = minimize_together(losses, found[part])
    return found.reshape(len(shares), chances.shape[1], -1).astype(np.float32)


def _strips(sample: Block, is_used: np.ndarray) -> list[tuple[slice, Block]]:
    """Cut the bags that are used into short runs of whole bags, each with its slice of the bags."""
    stretches = sample.offsets[:-1] // (_STRIP_VALUES // 32)
    is_start = np.r_[True, (np.diff(stretches) != 0) | (is_used[1:] != is_used[:-1])]
    bounds = np.r_[np.flatnonzero(is_start), sample.n_bags]
    sample = replace(sample, weights=sample.weights.astype(np.float32))
    return [
        sample.rows(sample.offsets[first], sample.offsets[last])
        for first, last in pairwise(bounds)
        if is_used[first]
    ]


def witness_losses(
    strips: list[tuple[slice, Block]],
    chances: np.ndarray,
    shares: np.ndarray,
    parameters: np.ndarray,
    active: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the penalised logistic loss of the ``active`` witnesses, and its gradient.

    ``chances`` and ``shares`` are (witnesses, bags). ``parameters`` has a row for each active one.
    """
    directions = parameters[:, :-1].astype(np.float32)
    chances = chances[active]
    shares = shares[active]
    losses = _PENALTY * np.square(parameters[:, :-1]).sum(axis=1)
    gradients = 2 * _PENALTY * parameters
    gradients[:, -1] = 0
    for bags, strip in strips:
        terms = directions @ strip.points.T
        peaks = terms.max(axis=1, keepdims=True)
        terms -= peaks
        # The floor keeps a bag's sum above zero, and out of the slow subnormal numbers.
        np.exp(np.maximum(terms, -60, out=terms), out=terms)
        terms *= strip.weights
        sums = np.add.reduceat(terms, strip.offsets[:-1], axis=1).astype(np.float64)
        scores = parameters[:, -1:] + peaks + np.log(np.maximum(sums, 1e-35))
        own_chances = chances[:, bags]
        losses += np.sum(shares[:, bags] * (np.logaddexp(0, scores) - own_chances * scores), axis=1)
        errors = shares[:, bags] * (special.expit(scores) - own_chances)
        factors = (errors / np.maximum(sums, 1e-35)).astype(np.float32)
        terms *= np.repeat(factors, np.diff(strip.offsets), axis=1)
        gradients[:, :-1] += terms @ strip.points
        gradients[:, -1] += errors.sum(axis=1)
    return losses, gradients


def minimize_together(losses_at: Losses, start: np.ndarray) -> np.ndarray:
    """Run L-BFGS on one problem for each row of ``start``, with one call of the loss a step.

    A problem whose step fails to gain tries a shorter one at the next call, while others go on.
    """
    x = start.copy()
    active = np.arange(len(x))
    losses, gradients = losses_at(x, active)
    moves = np.zeros((len(x), _MEMORY, x.shape[1]))
    changes = np.zeros_like(moves)
    lengths = np.ones(len(x))
    for _ in range(_MAX_STEPS):
        steps = lengths[active, None] * _descent(gradients[active], moves[active], changes[active])
        new_losses, new_gradients = losses_at(x[active] + steps, active)
        gains = losses[active] - new_losses
        has_gained = gains >= -_SUFFICIENT_GAIN * np.sum(steps * gradients[active], axis=1)

        change = new_gradients - gradients[active]
        # Where the loss curves downwards, a pair would spoil the estimate of the curvature.
        is_kept = has_gained & (np.sum(steps * change, axis=1) > 1e-12)
        kept = active[is_kept]
        moves[kept] = np.concatenate([steps[is_kept, None], moves[kept, :-1]], axis=1)
        changes[kept] = np.concatenate([change[is_kept, None], changes[kept, :-1]], axis=1)

        moved = active[has_gained]
        x[moved] += steps[has_gained]
        losses[moved] = new_losses[has_gained]
        gradients[moved] = new_gradients[has_gained]
        lengths[active] = np.where(
            has_gained, np.where(is_kept, 1, 2 * lengths[active]), lengths[active] / 4
        )
        is_finished = np.where(has_gained, gains < _TOLERANCE, lengths[active] < _MIN_STEP_LENGTH)
        active = active[~is_finished]
        if not len(active):
            break
    return x


def _descent(gradients: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Apply the two-loop recursion to each problem's (memory, parameters) pairs, newest first.

    A pair of zeros has no effect.
    """
    products = np.sum(moves * changes, axis=2)
    inverses = np.divide(1, products, out=np.zeros_like(products), where=products > 0)
    direction = -gradients
    factors = []
    for age in range(_MEMORY):
        factors.append(inverses[:, age] * np.sum(moves[:, age] * direction, axis=1))
        direction -= factors[age][:, None] * changes[:, age]
    squares = np.square(changes[:, 0]).sum(axis=1)
    direction *= np.divide(products[:, 0], squares, out=np.ones(len(squares)), where=squares > 0)[
        :, None
    ]
    for age in reversed(range(_MEMORY)):
        back = inverses[:, age] * np.sum(changes[:, age] * direction, axis=1)
        direction += (factors[age] - back)[:, None] * moves[:, age]
    return direction
