"""Aligning batches: a scale and a shift for each column of each batch, found without labels.

A batch's mean and spread move to those of a *reference*. Bags differ even within a batch, so each
move is shrunk as James and Stein do: a difference that so few bags could show by chance is left.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypedDict, cast

import numpy as np

from kmedist.hashing import fingerprint

_MAX_FACTOR = 100.0
# So many bags, and no fewer, can show that a stored batch's name now stands for another batch.
MIN_TELLING_BAGS = 3


class Moments(NamedTuple):
    """The (bags, columns) means and variances of one batch's bags, with NaN for a blank column."""

    means: np.ndarray
    variances: np.ndarray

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


def _shrunk(differences: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Shrink differences towards zero by their standard errors, and no further than zero."""
    return differences * (1 - _ratio(np.square(errors), np.square(differences))).clip(min=0)


def _ratio(above: np.ndarray, below: object, otherwise: float = 0) -> np.ndarray:
    """Divide, and give ``otherwise`` wherever either side is zero."""
    above, divisors = np.broadcast_arrays(above, np.asarray(below, np.float64))
    result = np.full(above.shape, float(otherwise))
    return np.divide(above, divisors, out=result, where=(above != 0) & (divisors != 0))
