"""Running many tests at once, with p-values adjusted by the max-T method of Westfall and Young.

A feature's *deviance* measures its correlation with the labels, on the scale of χ² with one degree
of freedom. A test takes the largest deviance of its features, or their sum. Its *score* is that,
less an allowance for how many chances it had, and plus its prior weight. A p-value is the share of
the permutations whose largest score, over all the tests, is as high. So allowances and weights only
share out the power: the family-wise error rate rests on the permutations alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.weighting import WeightedLevel
from kmedist.compute import progress
from kmedist.learn.permutation.strata import Level

# A finding is significant if its adjusted p-value is at most this.
ALPHA = 0.05
_VALUES_AT_ONCE = 2**18
# The 90% quantile of χ² with one degree of freedom.
_LONE_QUANTILE = 2.706
# Ties count against a finding, and rounding must not break them.
_TIE = 1e-6


class Evidence(NamedTuple):
    """How strongly each of k features goes with the labels, as three (k,) arrays.

    ``contrasts`` has the contrast with which a feature goes most, and the other two are for that
    one.
    """

    deviances: np.ndarray
    correlations: np.ndarray
    contrasts: np.ndarray


@dataclass(eq=False)
class FeatureTest:
    """A test of whether any of some (units, k) ``features`` go with the labels.

    ``run_tests`` gives it ``evidence``, ``score``, ``pvalue`` and ``own_threshold``, which is the
    deviance that a feature must pass to be significant if this were the only test.

    Attributes
    ----------
    weight : float
        Its prior share of the significance level.
    is_sum : bool
        Whether it adds its features' deviances. Otherwise it takes the largest.
    precisions : ndarray of shape (units,), optional
        How much each unit counts. One with 0 is left out.
    directions : ndarray of shape (a level's contrasts, k), optional
        For a one-sided test, the sign that each correlation must have to count, or 0 if none does.
    """

    features: np.ndarray
    weight: float
    is_sum: bool = False
    precisions: np.ndarray | None = None
    directions: np.ndarray | None = None

    def record(
        self, evidence: Evidence, deviances: np.ndarray, bonus: float, maxima: np.ndarray
    ) -> None:
        """Keep the result: its deviances, what is added to those, and the sorted null scores.

        The first of the ``deviances`` is under the true labels, and the others under permutations.
        """
        deviance = deviances[0]
        self.own_threshold = np.quantile(deviances, 1 - ALPHA, method="higher")
        self.evidence = evidence
        self.score = deviance + bonus
        self._bonus = bonus
        self._maxima = maxima
        self.pvalue = float(self.pvalues(np.array(deviance)))

    def pvalues(self, deviances: np.ndarray) -> np.ndarray:
        """Give the adjusted p-values that its features would have with these ``deviances``."""
        n_below = np.searchsorted(self._maxima, deviances + self._bonus - _TIE)
        return np.maximum(len(self._maxima) - n_below, 1) / len(self._maxima)


def evidence_of(
    design: PermutationDesign, features: np.ndarray, precisions: np.ndarray | None = None
) -> Evidence:
    """Measure how strongly each of some (units, k) features goes with the true labels."""
    tests = [FeatureTest(features, 1.0, precisions=precisions)]
    return _evidence([_Battery(tests, level) for level in design.levels])


def run_tests(
    tests: Sequence[FeatureTest], design: PermutationDesign, n_permutations: int, seed: int
) -> float:
    """Permute the labels, record each test's result in it, and return the overall p-value.

    Every test must have at least one feature.
    """
    alike = defaultdict(list)
    for test in tests:
        alike[id(test.precisions), test.directions is None].append(test)
    tests = [test for own in alike.values() for test in own]
    # For each set of like tests, a battery for each level.
    batteries = [[_Battery(own, level) for level in design.levels] for own in alike.values()]

    def deviances_under(by_level: list[np.ndarray]) -> np.ndarray:
        return np.hstack(
            [np.max(list(map(_Battery.deviances, own, by_level)), axis=0) for own in batteries]
        )

    rng = np.random.default_rng([seed, 32])
    widest = max(own[0].columns[-1].stop for own in batteries)
    step = int(np.clip(_VALUES_AT_ONCE // (len(design.contrasted) * widest), 8, 128))
    # The first row of deviances is that of the true labels.
    parts = [deviances_under([level.observed[:, None, :] for level in design.levels])]
    starts = range(0, n_permutations, step)
    with progress.stage("Permuting", len(starts)) as advance:
        for start in starts:
            count = min(step, n_permutations - start)
            parts.append(deviances_under([level.permuted(count, rng) for level in design.levels]))
            advance()
    deviances = np.vstack(parts)

    allowances = np.maximum(np.quantile(deviances, 0.9, axis=0) - _LONE_QUANTILE, 0)
    bonuses = 2 * np.log([test.weight for test in tests]) - allowances
    # A test whose features are all constant can find nothing, however it is weighted.
    varies = np.hstack([np.any([each.varies for each in own], axis=0) for own in batteries])
    bonuses[~varies] = -np.inf
    maxima = np.sort((deviances + bonuses).max(axis=1))
    by_test = []
    for own in batteries:
        evidence = _evidence(own)
        by_test += [Evidence(*(each[columns] for each in evidence)) for columns in own[0].columns]
    for i, test in enumerate(tests):
        test.record(by_test[i], deviances[:, i], bonuses[i], maxima)
    return min(test.pvalue for test in tests)


class _Battery:
    """The standardised features of some tests, side by side. The tests share their precisions."""

    def __init__(self, tests: Sequence[FeatureTest], level: Level) -> None:
        self._level = WeightedLevel(level, tests[0].precisions)
        features = self._level.standardised(np.hstack([test.features for test in tests]))
        widths = np.array([test.features.shape[1] for test in tests])
        self._starts = np.cumsum(widths) - widths
        self.columns = list(map(slice, self._starts, self._starts + widths))
        self.varies = np.logical_or.reduceat(features.any(axis=0), self._starts)
        self._features = features
        self._skews = _skews(self._level, features)
        directions = [test.directions for test in tests if test.directions is not None]
        self._directions = np.hstack(directions) if directions else None
        self._sums = {
            i: _moments_of_sum(features[:, self.columns[i]], self._level.freedom)
            for i, test in enumerate(tests)
            if test.is_sum and self.varies[i]
        }

    def observed(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the (contrasts, features) deviances and correlations under the true labels."""
        correlations = self._level.observed.T @ self._features
        return self._of_features(correlations), correlations

    def _of_features(self, correlations: np.ndarray) -> np.ndarray:
        deviances = _deviances(correlations, self._skews, self._level.freedom)
        if self._directions is None:
            return deviances
        return deviances * (correlations * self._directions > 0)

    def deviances(self, contrasts: np.ndarray) -> np.ndarray:
        """Compute each test's deviance under some permutations, as (permutations, tests).

        ``contrasts`` has the level's standardised labels, as (units, permutations, contrasts).
        """
        n_units, count, n_contrasts = contrasts.shape
        correlations = self._level.reweighed(contrasts).reshape(n_units, -1).T @ self._features
        by_feature = self._of_features(correlations.reshape(count, n_contrasts, -1))
        by_test = np.maximum.reduceat(by_feature, self._starts, axis=2)
        for i, (mean, variance) in self._sums.items():
            by_test[..., i] = _as_one_degree(
                by_feature[..., self.columns[i]].sum(2), mean, variance
            )
        return by_test.max(axis=1)


def _evidence(by_level: Sequence[_Battery]) -> Evidence:
    """Find each feature's best contrast, among those of all the levels."""
    deviances, correlations = np.hstack([battery.observed() for battery in by_level])
    best = deviances.argmax(axis=0)
    columns = np.arange(len(best))
    return Evidence(deviances[best, columns], correlations[best, columns], best)


def _skews(level: WeightedLevel, features: np.ndarray) -> np.ndarray:
    """Estimate the skewness of each (contrast, feature) correlation under permutations."""
    of_features = np.einsum("ij,ij,ij->j", features, features, features)
    return np.outer((level.observed**3).sum(axis=0), of_features) * level.n_rows**0.5


def _deviances(correlations: np.ndarray, skews: np.ndarray, freedom: int) -> np.ndarray:
    """Turn correlations into Bartlett's χ², with Bennett's correction on the side of a long tail.

    Without that, one odd row of a small sample would outscore any real change against a large one.
    """
    squares = -(freedom - 0.5) * np.log1p(-np.minimum(correlations**2, 1 - 1e-9))
    if np.abs(skews).max() < 1e-3:
        return squares
    excess = np.maximum(skews * np.copysign(np.sqrt(squares), correlations), 1e-3)
    return squares * 2 * ((1 + excess) * np.log1p(excess) - excess) / excess**2


def _moments_of_sum(features: np.ndarray, freedom: int) -> tuple[float, float]:
    """Compute the mean and variance, under permutations, of the sum of some features' deviances."""
    is_wide = features.shape[1] > features.shape[0]
    products = features @ features.T if is_wide else features.T @ features
    count = np.trace(products)
    return count, 2 * max(np.vdot(products, products) - count**2 / freedom, 1e-3 * count)


def _as_one_degree(sums: np.ndarray, mean: float, variance: float) -> np.ndarray:
    """Turn scaled χ² values into equally rare ones of one degree (Wilson and Hilferty)."""
    spread = variance / (9 * mean**2)
    normal = (np.cbrt(sums / mean) - (1 - spread)) / spread**0.5
    return np.maximum(7 / 9 + normal * (2 / 9) ** 0.5, 0) ** 3
