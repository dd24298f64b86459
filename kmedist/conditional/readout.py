"""From a query's basis values to its distribution, as a weighted sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from kmedist.conditional.bins import assign_to_atoms
from kmedist.conditional.designs import PROBES, Design, Response
from kmedist.kernels.weighted_sample import Atoms, WeightedSample

# ``statistic(sample, *arguments)`` gives a row for each of a weighted sample's distributions.
# Its arguments have a row for each too.
Statistic = Callable[..., np.ndarray]

# Weights that sum to less than this share of what is usual are too unsteady to normalise.
_LEAST_SUM = 0.02
# A response has no ties to speak of if over this share of its atoms differ.
_UNTIED = 0.95


class Correction(NamedTuple):
    """What neighbours add to some queries' weights: their ``shares`` at their own responses ``y``,
    less the weights of the basis ``values`` that those shares give. Any ``offsets`` spread
    each response, as in ``Neighbours``.
    """

    shares: sparse.csr_array
    y: np.ndarray
    values: np.ndarray
    offsets: np.ndarray | None = None

    def take(self, queries: slice) -> "Correction":
        return Correction(self.shares[queries], self.y, self.values[queries], self.offsets)

    def atom_weights(self, atoms: Atoms) -> np.ndarray:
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
    """Linear maps from a query's basis values: to the atoms' weights, the trend and the extras.

    ``extras`` are as in ``Response``. ``mean`` is that of all the responses, and ``marginal`` and
    ``masses`` are their distribution. ``least_sum`` is an array of one number, as it is stored.
    """

    atoms: Atoms
    coef: np.ndarray
    trend: np.ndarray | None
    extras: np.ndarray | None
    mean: np.ndarray
    marginal: Atoms
    masses: np.ndarray
    least_sum: np.ndarray
    normalize: bool

    @classmethod
    def of(
        cls,
        design: Design,
        response: Response,
        penalty: float,
        trend_penalty: float | None,
        normalize: bool,
        usual_features: np.ndarray,
    ) -> Self:
        """The readout from a design's features, given those of some ordinary rows."""
        coef = design.solved(response.moments, penalty)
        trend = None
        if trend_penalty is not None:
            trend = design.solved(design.trend_moments, trend_penalty)
        extras = None if response.extras is None else design.solved(response.extras, penalty)
        marginal, masses = design.marginal
        usual_sum = max(np.median(usual_features @ coef.sum(axis=1)), 1e-300)
        return cls(
            atoms=response.atoms,
            coef=coef,
            trend=trend,
            extras=extras,
            mean=design.summary.mean,
            marginal=marginal,
            masses=masses,
            least_sum=np.array([_LEAST_SUM * usual_sum]),
            normalize=normalize,
        )

    def projected(self, projection: np.ndarray) -> Self:
        """The same readout from the basis values, which ``projection`` takes to the features."""
        return replace(
            self,
            coef=projection @ self.coef,
            trend=None if self.trend is None else projection @ self.trend,
            extras=None if self.extras is None else projection @ self.extras,
        )

    def with_probes_mixed(self) -> Self:
        """Rotate the probes, which keeps their norms at every query.

        Their signs are known, so those of a small table could otherwise be solved for its rows.
        """
        if self.extras is None:
            return self
        probes = self.extras[:, -PROBES:]
        _, rotation = np.linalg.eigh(probes.T @ probes)
        return replace(self, extras=np.c_[self.extras[:, :-PROBES], probes @ rotation])

    def is_unsteady(self, sums: np.ndarray) -> np.ndarray:
        """Whether weights with these sums are too small to normalise."""
        return sums <= self.least_sum[0]

    def weights(self, values: np.ndarray, correction: Correction | None) -> np.ndarray:
        """The atoms' raw weights at each query."""
        if correction is None:
            return values @ self.coef
        return (values - correction.values) @ self.coef + correction.atom_weights(self.atoms)

    def _first_moments(self, values: np.ndarray, correction: Correction | None) -> np.ndarray:
        """The weighted sums of the centred responses, or of the residuals."""
        assert self.extras is not None
        coef = self.extras[:, :-PROBES]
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
        """A statistic of the distribution at each query, given the queries' basis values.

        If the weights are normalised, unsupported and unsteady queries get the marginal's.
        Extrapolated ones get that of the marginal moved to their own mean.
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
            sample = _moved_to(exact_means, sample)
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


def _moved_to(means: np.ndarray, sample: WeightedSample) -> WeightedSample:
    """The sample with its columns that have no ties moved to these means.

    Pooled atoms are only near its responses, so their means are a little off.
    """
    columns = sample.atoms.values.T
    is_untied = [len(np.unique(column)) > _UNTIED * len(column) for column in columns]
    return replace(sample, shifts=sample.shifts + np.where(is_untied, means - sample.mean(), 0))
