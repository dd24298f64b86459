"""Aligning batches: a scale and a shift for each column of each batch, found without labels.

A batch's mean and spread move to those of a *reference*. Bags differ even within a batch, so each
move is shrunk as James and Stein do: a difference that so few bags could show by chance is left.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypedDict, cast

import numpy as np

from kmedist.hashing import fingerprint

_MAX_FACTOR = 100.0
_STRAY_DEVIATIONS = 3
_MAD_TO_DEVIATION = 1.48
# Fewer bags cannot show which of them is a stray, nor tell a batch's effect from their own.
MIN_TELLING_BAGS = 3


class Moments(NamedTuple):
    """The (bags, columns) means and variances of one batch's bags, with NaN for a blank column."""

    means: np.ndarray
    variances: np.ndarray

    def without_strays(self, is_sparse: np.ndarray) -> "Moments":
        """Blank a bag's column where it is far unlike the others', lest it move the whole batch.

        Classes may well differ by a point's deviation, so a stray lies several of those away.
        """
        if len(self.means) < MIN_TELLING_BAGS:
            return self
        distances = np.abs(self.means - _medians(self.means))
        usual_variance = _medians(self.variances)
        unit = np.maximum(_MAD_TO_DEVIATION * _medians(distances), np.sqrt(usual_variance))
        is_far = (distances > _STRAY_DEVIATIONS * unit) & (unit > 0)
        is_wide = (self.variances > _STRAY_DEVIATIONS**2 * usual_variance) & (usual_variance > 0)
        is_stray = (is_far | is_wide) & ~is_sparse
        return Moments(*(np.where(is_stray, np.nan, each) for each in self))

    @property
    def n_bags(self) -> np.ndarray:
        return np.count_nonzero(~np.isnan(self.means), axis=0)

    @property
    def centre(self) -> np.ndarray:
        return np.nansum(self.means, axis=0) / self.n_bags.clip(min=1)

    @property
    def spreads(self) -> np.ndarray:
        """Each bag's mean square about the batch's centre."""
        unbiasing = self.n_bags / (self.n_bags - 1).clip(min=1)
        return self.variances + unbiasing * np.square(self.means - self.centre)

    @property
    def spread(self) -> np.ndarray:
        return np.nansum(self.spreads, axis=0) / self.n_bags.clip(min=1)


class StoredAlignment(TypedDict):
    """An alignment as a recipe holds it. The lists have an entry for each of the ``columns``."""

    identity: str
    columns: list[str]
    # The reference's mean and variance.
    centre: list[float]
    spread: list[float]
    # How far one bag's mean strays within a batch; and its spread, as a share of the batch's.
    centre_noise: list[float]
    spread_noise: list[float]
    # The columns that are mostly zeros. They are only scaled, so that zeros stay zeros.
    is_sparse: list[bool]
    # By batch, its scales and then its shifts.
    batches: dict[str, list[list[float]]]


@dataclass(frozen=True)
class Alignment:
    """A reference and the batches that were aligned to it. Those of one reference are equal."""

    column: str
    identity: str
    stored: StoredAlignment = field(compare=False, repr=False)

    @classmethod
    def from_batches(
        cls, column: str, columns: list[str], batches: list[Moments], is_sparse: np.ndarray
    ) -> Self:
        """Make the reference of some batches: their average, in which each bag counts once."""
        counts = np.array([batch.n_bags for batch in batches])
        spreads = np.array([batch.spread for batch in batches])
        varying = counts * (spreads > 0)
        spread = np.exp(_ratio((varying * np.log(_ratio(spreads, 1, 1))).sum(0), varying.sum(0)))
        freedom = (counts - 1).clip(min=0).sum(axis=0)

        def noise(deviations: list[np.ndarray]) -> np.ndarray:
            return np.sqrt(_ratio(np.nansum(np.square(np.vstack(deviations)), axis=0), freedom))

        reference = {
            "centre": _ratio((counts * [batch.centre for batch in batches]).sum(0), counts.sum(0)),
            "spread": spread,
            "centre_noise": noise(
                [(b.means - b.centre) * np.sqrt(_ratio(spread, b.spread)) for b in batches]
            ),
            "spread_noise": noise([_ratio(b.spreads, b.spread, 1) - 1 for b in batches]),
            "is_sparse": is_sparse,
        }
        identity = fingerprint(columns, reference)
        lists = {name: values.tolist() for name, values in reference.items()}
        stored = lists | {"identity": identity, "columns": columns, "batches": {}}
        return cls(column, identity, cast(StoredAlignment, stored))

    def with_batches(self, batches: dict[str, Moments]) -> Self:
        """Add the moves of some batches, by name."""
        moves = {name: self._move(batch).tolist() for name, batch in batches.items()}
        stored = self.stored.copy()
        stored["batches"] = stored["batches"] | moves
        return replace(self, stored=stored)

    def _move(self, batch: Moments) -> np.ndarray:
        """Find a batch's (2, columns) scales and shifts."""
        stored = self.stored
        roots = np.sqrt(batch.n_bags.clip(min=1))
        log_ratios = np.log(_ratio(np.array(stored["spread"]), batch.spread, 1))
        scales = np.exp(_shrunk(log_ratios, stored["spread_noise"] / roots) / 2)
        errors = stored["centre_noise"] / roots / np.maximum(scales, 1)
        distances = np.where(batch.n_bags > 0, stored["centre"] - batch.centre, 0)
        centres = batch.centre + _shrunk(distances, errors)
        scales = np.where(stored["is_sparse"], _ratio(centres, batch.centre, 1), scales)
        scales = scales.clip(1 / _MAX_FACTOR, _MAX_FACTOR)
        return np.array([scales, np.where(stored["is_sparse"], 0, centres - scales * batch.centre)])

    def is_unlike(self, name: str, batch: Moments) -> bool:
        """Say whether some bags lie too far off to be of the stored batch with this name.

        Even the bags of one class lie within about one bag's noise of their batch's centre.
        """
        n_bags = len(batch.means)
        scales, shifts = np.array(self.stored["batches"][name])
        misses = (batch.centre * scales + shifts - self.stored["centre"]) * (batch.n_bags > 0)
        distance = np.sqrt(np.mean(np.square(_ratio(misses, self.stored["centre_noise"]))))
        return bool(n_bags >= MIN_TELLING_BAGS and distance > 1 + 3 / np.sqrt(n_bags))


def _medians(values: np.ndarray) -> np.ndarray:
    """Give each column's median without its NaNs, or 0 if it has nothing else."""
    return np.ma.median(np.ma.masked_invalid(values), axis=0).filled(0)


def _shrunk(differences: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Shrink differences towards zero by their standard errors, and no further than zero."""
    return differences * (1 - _ratio(np.square(errors), np.square(differences))).clip(min=0)


def _ratio(above: np.ndarray, below: object, otherwise: float = 0) -> np.ndarray:
    """Divide, and give ``otherwise`` wherever either side is zero."""
    above, divisors = np.broadcast_arrays(above, np.asarray(below, np.float64))
    result = np.full(above.shape, float(otherwise))
    return np.divide(above, divisors, out=result, where=(above != 0) & (divisors != 0))
