"""Weighing a stack's members by their residuals on held-out bags."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from kmedist.learn.stack.members import MemberFit, StackJob
from kmedist.solvers.cox import RiskSets

_N_DRAWS = 30
_N_STEPS = 10
# Equal weights count as much as this many groups' evidence, since few bags give noisy weights.
_PRIOR_GROUPS = 20
# A member with less weight is dropped, and need not be computed to predict.
_MIN_WEIGHT = 0.01
# Under Cox's likelihood, each weight has a prior deviation of 0.1 about that of its own evidence.
_COX_PENALTY = 100.0


def member_shares(fits: Sequence[MemberFit], job: StackJob, train: np.ndarray) -> np.ndarray:
    """Weigh some members' fits to one training set, as (members, targets)."""
    is_sampled = job.is_sampled_from(train)
    weights = job.sample_weights[is_sampled]
    groups = job.examples.groups[job.sample[is_sampled]]
    set_size = job.examples.set_size
    residuals = np.array([fit.residuals for fit in fits])
    by_set = residuals.reshape(len(fits), -1, set_size, len(groups)).transpose(1, 0, 3, 2)
    return stack_weights(by_set, weights, groups, job.seed).T.repeat(set_size, axis=1)


def stack_weights(
    residuals: np.ndarray, weights: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """Find (sets, members) weights from held-out residuals of shape (sets, members, bags, targets).

    This is bagged ensemble selection: members are chosen greedily and with replacement, on each
    of several bootstrap draws of the groups, and the draws' choices are averaged. Each set of
    targets is weighed apart, and its weights sum to 1.
    """
    n_sets, n_members, n_bags, _ = residuals.shape
    _, codes = np.unique(groups, return_inverse=True)
    n_groups = codes.max() + 1
    rng = np.random.default_rng([seed, 22])
    draws = rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), _N_DRAWS)
    products = np.empty((n_sets, _N_DRAWS, n_members**2))
    for own, out in zip(residuals, products, strict=True):
        by_bag = np.ascontiguousarray(own.transpose(1, 0, 2))
        pairs = (by_bag @ by_bag.mT).reshape(n_bags, -1)
        # Draws go to the groups in order of their errors, so the bags' own order does not matter.
        errors = np.bincount(codes, pairs[:, :: n_members + 1].sum(axis=1))
        out[:] = draws[:, errors.argsort().argsort()[codes]] * weights @ pairs
    products = products.reshape(-1, n_members, n_members)

    trials = np.arange(len(products))
    counts = np.zeros((len(products), n_members))
    # What each member would add to the squared error of the sum of those chosen so far.
    added = products.diagonal(axis1=1, axis2=2).copy()
    for _ in range(_N_STEPS):
        chosen = added.argmin(axis=1)
        counts[trials, chosen] += 1
        added += 2 * products[trials, chosen]

    prior_share = _PRIOR_GROUPS / (_PRIOR_GROUPS + n_groups)
    chosen_shares = counts.reshape(n_sets, _N_DRAWS, n_members).mean(axis=1) / _N_STEPS
    shares = (1 - prior_share) * chosen_shares + prior_share / n_members
    return _without_slight(shares)


def cox_shares(risks: np.ndarray, sets: RiskSets) -> np.ndarray:
    """Find weights that sum to 1, by the partial likelihood of held-out (bags, members) risks.

    Few events cannot choose among members, and many can tell which complement one another. So the
    weights start from each member's own tempered likelihood, and a joint fit moves them from there.
    """
    no_risk = sets.loss(np.zeros(len(risks)))[0]
    gains = np.array([no_risk - sets.loss(sets.slope(own) * own)[0] for own in risks.T])
    # Chance moves a gain by about its root.
    prior = special.softmax(gains / max(gains.max(), 1) ** 0.5)

    def objective(shares: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = sets.loss(risks @ shares)
        excess = shares - prior
        return value + _COX_PENALTY * (
            excess @ excess
        ) / 2, gradient @ risks + _COX_PENALTY * excess

    shares = optimize.minimize(objective, prior, jac=True, bounds=[(0, None)] * len(prior)).x
    return _without_slight(shares / shares.sum() if shares.any() else prior)


def _without_slight(shares: np.ndarray) -> np.ndarray:
    shares = np.where(shares < _MIN_WEIGHT, 0, shares)
    return shares / shares.sum(axis=-1, keepdims=True)
