"""From a query's basis values to its distribution, as a weighted sample of atoms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from kmedist.conditional.atoms import assign_to_atoms
from kmedist.conditional.regression import N_PROBES, AtomTargets, Regression
from kmedist.kernels.weighted_sample import Atoms, WeightedSample

# ``statistic(sample, *arguments)`` gives a row for each of a weighted sample's distributions.
# Its arguments have a row for each too.
Statistic = Callable[..., np.ndarray]

# Weights that sum to less than this share of what is usual are too unsteady to normalise.
_MIN_SUM = 0.02
# A response has no ties to speak of if over this share of its atoms differ.
_UNTIED_SHARE = 0.95


class Correction(NamedTuple):
    """What nearest neighbours add to the weights of q queries.

    Each neighbour adds its share, from the sparse (q, neighbours) ``shares``, at its own response
    in ``y``. The model's weights at the neighbours are taken away, by way of ``values``: the (q, m)
    basis values of the neighbours, summed by share. ``offsets`` are as in ``Neighbours``.
    """

    shares: sparse.csr_array
    y: np.ndarray
    values: np.ndarray
    offsets: np.ndarray | None = None

    def take(self, queries: slice) -> "Correction":
        """Restrict the correction to a run of the queries."""
        return Correction(self.shares[queries], self.y, self.values[queries], self.offsets)

    def atom_weights(self, atoms: Atoms) -> np.ndarray:
        """Compute the weight that the neighbours' own responses give each atom, as (q, atoms)."""
        used = np.unique(self.shares.indices)
        y = self.y[used]
        places = [y]
        if self.offsets is not None:
            places += [y - self.offsets[used], y + self.offsets[used]]
        masses = np.full(len(used), 1 / len(places))
        assignments = reduce(add, (assign_to_atoms(atoms, place, masses) for place in places))
        return (self.shares[:, used] @ assignments.T).toarray()


@dataclass(frozen=True, eq=False)
class Readout:
    """The linear maps from a query's m basis values to its distribution over k responses.

    Attributes
    ----------
    atoms : Atoms
    coef : array of shape (m, atoms)
        Gives the atoms' raw weights.
    trend : array of shape (m, k), or None
        Gives the centred mean of a detrended model, whose atoms are residuals.
    extras : array of shape (m, k + N_PROBES), or None
        The regressions of ``AtomTargets.extras``.
    mean, marginal, masses
        The (k,) mean of all the responses, and their distribution as atoms with probabilities.
    min_sum : array of shape (1,)
        Raw weights that sum to no more than this are too unsteady to normalise.
    normalize : bool
    """

    atoms: Atoms
    coef: np.ndarray
    trend: np.ndarray | None
    extras: np.ndarray | None
    mean: np.ndarray
    marginal: Atoms
    masses: np.ndarray
    min_sum: np.ndarray
    normalize: bool

    @classmethod
    def from_regression(
        cls,
        regression: Regression,
        targets: AtomTargets,
        penalty: float,
        trend_penalty: float | None,
        normalize: bool,
        usual_features: np.ndarray,
    ) -> Self:
        """Solve a regression for the readout from its whitened features.

        ``usual_features`` are the (rows, r) features of some ordinary rows, which set ``min_sum``.
        """
        coef = regression.system.solve(targets.moments, penalty)
        trend = None
        if trend_penalty is not None:
            trend = regression.system.solve(regression.trend_moments, trend_penalty)
        extras = None
        if targets.extras is not None:
            extras = regression.system.solve(targets.extras, penalty)
        marginal, masses = regression.marginal
        usual_sum = max(np.median(usual_features @ coef.sum(axis=1)), 1e-300)
        return cls(
            atoms=targets.atoms,
            coef=coef,
            trend=trend,
            extras=extras,
            mean=regression.summary.mean,
            marginal=marginal,
            masses=masses,
            min_sum=np.array([_MIN_SUM * usual_sum]),
            normalize=normalize,
        )

    def projected(self, projection: np.ndarray) -> Self:
        """Turn a readout from whitened features into one from basis values, by an (m, r) map."""
        trend = None if self.trend is None else projection @ self.trend
        extras = None if self.extras is None else projection @ self.extras
        return replace(self, coef=projection @ self.coef, trend=trend, extras=extras)

    def with_probes_mixed(self) -> Self:
        """Rotate the probes, which keeps their norms at every query.

        Their signs are known, so those of a small table could otherwise be solved for its rows.
        """
        if self.extras is None:
            return self
        probes = self.extras[:, -N_PROBES:]
        _, rotation = np.linalg.eigh(probes.T @ probes)
        return replace(self, extras=np.c_[self.extras[:, :-N_PROBES], probes @ rotation])

    def is_unsteady(self, sums: np.ndarray) -> np.ndarray:
        """Mark the queries whose raw weights have sums that are too small to normalise."""
        return sums <= self.min_sum[0]

    def weights(self, values: np.ndarray, correction: Correction | None) -> np.ndarray:
        """Compute the atoms' raw weights, as (q, atoms), from (q, m) basis values."""
        if correction is None:
            return values @ self.coef
        return (values - correction.values) @ self.coef + correction.atom_weights(self.atoms)

    def _first_moments(self, values: np.ndarray, correction: Correction | None) -> np.ndarray:
        """Compute the weighted sums of the centred responses, or of the residuals, as (q, k)."""
        assert self.extras is not None
        coef = self.extras[:, :-N_PROBES]
        if correction is None:
            return values @ coef
        centred = correction.y - self.mean if self.trend is None else correction.y
        return (values - correction.values) @ coef + correction.shares @ centred

    def apply(
        self,
        values: np.ndarray,
        is_unsupported: np.ndarray,
        statistic: Statistic,
        *arguments: np.ndarray,
        correction: Correction | None = None,
        is_extrapolated: np.ndarray | bool = False,
    ) -> np.ndarray:
        """Compute ``statistic(sample, *arguments)`` at q queries, from their (q, m) basis values.

        If the weights are normalised, a query that ``is_unsupported`` or is unsteady gets the
        marginal distribution. One that ``is_extrapolated`` gets the marginal, moved to its own
        mean.
        """
        weights = self.weights(values, correction)
        if self.trend is None:
            shifts = np.zeros((len(values), len(self.mean)))
        else:
            shifts = self.mean + values @ self.trend
        if not self.normalize:
            raw = WeightedSample(self.atoms, weights, shifts)
            return statistic(raw if self.trend is None else raw.with_rest_at_zero(), *arguments)

        sums = weights.sum(axis=1)
        gets_marginal = is_unsupported | self.is_unsteady(sums)
        # Any weights that can be normalised will do for the answers that are replaced below.
        weights[gets_marginal] = 1
        sums[gets_marginal] = 1
        sample = WeightedSample(self.atoms, weights, shifts).made_valid()
        if self.extras is not None and len(self.mean) > 1:
            offsets = self.mean if self.trend is None else shifts
            exact_means = self._first_moments(values, correction) / sums[:, None] + offsets
            sample = _shift_to_means(exact_means, sample)
        answers = statistic(sample, *arguments)
        is_replaced = gets_marginal | is_extrapolated
        if is_replaced.any():
            moves = sample.mean() - self.masses @ self.marginal.values
            moves[gets_marginal] = 0
            masses = np.tile(self.masses, (is_replaced.sum(), 1))
            marginal = WeightedSample(self.marginal, masses, moves[is_replaced])
            their_arguments = [argument[is_replaced] for argument in arguments]
            answers[is_replaced] = statistic(marginal, *their_arguments)
        return answers


def _shift_to_means(means: np.ndarray, sample: WeightedSample) -> WeightedSample:
    """Shift a sample's responses to have the (q, k) means, unless they have ties to keep.

    Atoms of several responses are only near the rows that they stand for, so their means are a
    little off.
    """
    columns = sample.atoms.values.T
    is_untied = [len(np.unique(column)) > _UNTIED_SHARE * len(column) for column in columns]
    return replace(sample, shifts=sample.shifts + np.where(is_untied, means - sample.mean(), 0))


def central_interval(sample: WeightedSample, coverages: np.ndarray) -> list[np.ndarray]:
    """Find the low ends and the high ends of central intervals, each as (q, coverages, k)."""
    levels = np.r_[(1 - coverages) / 2, (1 + coverages) / 2]
    return np.split(sample.quantile(levels), 2, axis=1)
