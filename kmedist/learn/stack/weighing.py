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
    residuals = np.array([fit.residuals.T for fit in fits])
    shares = np.empty((len(fits), residuals.shape[2]))
    for targets in job.examples.target_sets:
        shares[:, targets] = stack_weights(residuals[:, :, targets], weights, groups, job.seed)[
            :, None
        ]
    return shares


def stack_weights(
    residuals: np.ndarray, weights: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """Find weights that sum to 1, from held-out residuals of shape (members, bags, targets).

    This is bagged ensemble selection: members are chosen greedily and with replacement, on each
    of several bootstrap draws of the groups, and the draws' choices are averaged.
    """
    n_members = len(residuals)
    _, codes = np.unique(groups, return_inverse=True)
    n_groups = codes.max() + 1
    rng = np.random.default_rng([seed, 22])
    draws = rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), _N_DRAWS)
    # Draws go to the groups in order of their errors, so that the bags' own order does not matter.
    errors = np.bincount(codes, np.square(residuals).sum(axis=(0, 2)))
    draws = draws[:, np.argsort(np.argsort(errors))]
    by_bag = residuals.transpose(1, 0, 2)
    products = np.tensordot(draws[:, codes] * weights, by_bag @ by_bag.mT, 1)

    counts = np.zeros((_N_DRAWS, n_members))
    for _ in range(_N_STEPS):
        # What each member would add to the squared error of the sum of those chosen so far.
        added = 2 * np.einsum("dv,dvw->dw", counts, products) + np.einsum("dvv->dv", products)
        counts[np.arange(_N_DRAWS), added.argmin(axis=1)] += 1

    prior_share = _PRIOR_GROUPS / (_PRIOR_GROUPS + n_groups)
    shares = (1 - prior_share) * counts.mean(axis=0) / _N_STEPS + prior_share / n_members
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
    return shares / shares.sum()
