"""What a worker does for the member of trees: bin the features, and boost in inner folds."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from kmedist.learn.stack.bases import ViewBasis
from kmedist.learn.stack.members import Examples, LinearScorer, MemberFit
from kmedist.loops.trees import N_BINS, grow_trees, sum_leaves

# In standard deviations. Stored trees name their thresholds by these.
_EDGES = 1.1 * special.ndtri(np.arange(1, N_BINS) / N_BINS)
# Trees gain a level for each doubling of the bags, from where they have so many for each leaf.
_MIN_DEPTH = 2
_MAX_DEPTH = 6
_BAGS_IN_A_LEAF = 400
_RATE = 0.06
# A leaf is shrunk as if it had so many more bags, of residual zero.
_PENALTY = 10.0
_SAMPLED_SHARE = 0.5
_MIN_CANDIDATES = 16
_TREES_IN_A_ROUND = 20
_MAX_ROUNDS = 40
# Boosting stops after so many rounds that lower the held-out loss by less than this share.
_PATIENCE = 2
_MIN_GAIN = 2e-4
_MIN_OFFSET = 0.5


def _binned(standard: np.ndarray) -> np.ndarray:
    """Turn (bags, features) standard scores into (features, bags) bins."""
    return np.searchsorted(_EDGES, np.ascontiguousarray(standard.T)).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class Trees(ViewBasis, kind="trees"):
    """A sum of oblivious trees, on some ``columns`` of the ``views`` side by side.

    ``splits`` is (trees, depth, 2): a position in ``columns``, and the last bin on the low side.
    ``leaves`` is (trees, 2^depth, targets).
    """

    views: list[str]
    columns: np.ndarray
    center: np.ndarray
    scales: np.ndarray
    splits: np.ndarray
    leaves: np.ndarray

    @property
    def view_names(self) -> tuple[str, ...]:
        return tuple(self.views)

    @property
    def width(self) -> int:
        return self.leaves.shape[2]

    def _standard(self, embeddings: np.ndarray) -> np.ndarray:
        return (embeddings[:, self.columns] - self.center) / self.scales

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return sum_leaves(_binned(self._standard(embeddings)), self.splits, self.leaves).T

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """Divide what each feature adds to the score, over its middle value, by its distance."""
        standard = self._standard(embeddings)
        bins = _binned(standard)
        gains = np.zeros(standard.shape)
        for feature in range(len(bins)):
            uses_it = (self.splits[:, :, 0] == feature).any(axis=1)
            trees = (self.splits[uses_it], self.leaves[uses_it])
            own_bins = bins[feature].copy()
            change = sum_leaves(bins, *trees)
            bins[feature] = N_BINS // 2
            change -= sum_leaves(bins, *trees)
            bins[feature] = own_bins
            gains[:, feature] = (coef * change.T).sum(axis=1)
        gradients = np.zeros(embeddings.shape)
        slopes = gains * standard / np.maximum(np.square(standard), _MIN_OFFSET**2)
        gradients[:, self.columns] = slopes / self.scales
        return gradients


@dataclass(frozen=True, eq=False)
class BinnedViews:
    """Some bags' views as (features, bags) ``bins``. No label shapes any of it."""

    views: list[str]
    center: np.ndarray
    scales: np.ndarray
    bins: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, views: list[str]) -> Self:
        center = embeddings.mean(axis=0, dtype=np.float64).astype(embeddings.dtype)
        spreads = embeddings.std(axis=0)
        scales = np.where(spreads > 1e-5 * np.abs(center), spreads, np.inf)
        return cls(views, center, scales, _binned((embeddings - center) / scales))

    def basis(self, splits: np.ndarray, leaves: np.ndarray) -> Trees:
        """Make the basis of some trees, which reads only the features that they split."""
        columns, positions = np.unique(splits[:, :, 0], return_inverse=True)
        splits = np.stack([positions.reshape(splits.shape[:2]), splits[:, :, 1]], axis=2)
        return Trees(
            self.views, columns, self.center[columns], self.scales[columns], splits, leaves
        )


class _Round(NamedTuple):
    splits: np.ndarray
    leaves: np.ndarray


class _Booster:
    """Boosts on the bags that have any ``weights``, and keeps the residuals of all the bags."""

    def __init__(self, bins: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        self._bins = bins
        self._weights = weights
        self.intercepts = np.average(targets, axis=0, weights=weights)
        self.residuals = targets - self.intercepts
        self.rounds: list[_Round] = []

    def add_round(self, is_drawn: np.ndarray, candidates: np.ndarray) -> None:
        n_trees, depth, _ = candidates.shape
        splits = np.empty((n_trees, depth, 2), np.int64)
        leaves = np.empty((n_trees, 2**depth, self.residuals.shape[1]))
        weights = self._weights * is_drawn
        grow_trees(self._bins, self.residuals, weights, candidates, _PENALTY, _RATE, splits, leaves)
        self.rounds.append(_Round(splits, leaves))


def boost(
    views: BinnedViews, examples: Examples, folds: np.ndarray, is_sampled: np.ndarray, seed: int
) -> MemberFit:
    """Fit each set of targets on the bags whose inner fold is not −1.

    The model is the mean of the inner folds' own, stopped where their held-out loss is least.
    Residuals are given for the bags that ``is_sampled`` marks.
    """
    is_trained = folds >= 0
    bins = np.ascontiguousarray(views.bins[:, is_trained])
    examples = examples.take(np.flatnonzero(is_trained))
    scorers = []
    residuals = []
    for columns in examples.target_sets:
        targets = np.ascontiguousarray(examples.targets[:, columns], np.float64)
        boosters, n_rounds, held_out = _boost_in_folds(
            bins, targets, examples, folds[is_trained], seed
        )
        rounds = [each for booster in boosters for each in booster.rounds[:n_rounds]]
        splits, leaves = map(np.concatenate, zip(*rounds, strict=True))
        basis = views.basis(splits, leaves / len(boosters))
        intercepts = np.mean([booster.intercepts for booster in boosters], axis=0)
        scorers.append(LinearScorer(basis, np.eye(basis.width), intercepts))
        residuals.append(held_out[is_sampled[is_trained]])
    return MemberFit.from_sets(scorers, residuals)


def _boost_in_folds(
    bins: np.ndarray, targets: np.ndarray, examples: Examples, folds: np.ndarray, seed: int
) -> tuple[list[_Booster], int, np.ndarray]:
    """Boost with each fold held out. Give the best number of rounds, and its held-out residuals."""
    weights = examples.weights
    tests = [folds == fold for fold in np.unique(folds)]
    # With one fold there is nothing to hold out, and its residuals stay those of no model.
    trained_on = [weights * ~test for test in tests] if len(tests) > 1 else [weights]
    boosters = [_Booster(bins, targets, own) for own in trained_on]
    depth = int(np.clip(np.log2(len(targets) / _BAGS_IN_A_LEAF), _MIN_DEPTH, _MAX_DEPTH))
    n_candidates = max(_MIN_CANDIDATES, round(len(bins) ** 0.5))
    # Draws go by group, so that they do not follow the bags' order.
    groups = np.unique(examples.groups, return_inverse=True)[1]
    rng = np.random.default_rng([seed, 38])
    held_out = targets - np.average(targets, axis=0, weights=weights)
    best = (np.inf, 1, held_out.copy())
    for n_rounds in range(1, _MAX_ROUNDS + 1):
        for booster, test in zip(boosters, tests, strict=True):
            is_drawn = rng.random((_TREES_IN_A_ROUND, groups.max() + 1)) < _SAMPLED_SHARE
            candidates = rng.integers(len(bins), size=(_TREES_IN_A_ROUND, depth, n_candidates))
            booster.add_round(is_drawn[:, groups], candidates)
            if len(tests) > 1:
                held_out[test] = booster.residuals[test]
        loss = (weights @ np.square(held_out)).sum()
        if loss < best[0] * (1 - _MIN_GAIN):
            best = (loss, n_rounds, held_out.copy())
        elif n_rounds >= best[1] + _PATIENCE:
            break
    return boosters, best[1], best[2]
