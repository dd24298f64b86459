"""A fitted conditional embedding: how it answers queries in memory, and how it is stored."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kmedist.conditional.basis import Basis, ProductFeatures
from kmedist.conditional.far_queries import Ranges, Support
from kmedist.conditional.neighbours import N_NEIGHBOURS, Neighbours
from kmedist.conditional.readout import Correction, Readout, Statistic
from kmedist.conditional.regression import N_PROBES
from kmedist.data.bag_table import Header
from kmedist.data.space import map_header, read_map
from kmedist.kernels import Kernel
from kmedist.kernels.weighted_sample import Atoms
from kmedist.store.generation import Generation

# The coverages at which intervals are calibrated. Stored margins have a row for each.
COVERAGES = np.r_[np.arange(1, 100) / 100, 0.995, 0.999]

_PREFIX = "conditional_"
_NEIGHBOUR_ARRAYS = ("x", "y", "weights", "units", "prior")


class Answers(NamedTuple):
    """An answer for each of q queries, and two (q,) masks.

    A query ``is_far`` if it is unlike the training data. A far query also ``is_unsupported`` unless
    the model can extrapolate to it, and a model that normalises then answers it with the marginal
    distribution.
    """

    values: np.ndarray
    is_far: np.ndarray
    is_unsupported: np.ndarray


@dataclass(frozen=True, eq=False)
class ConditionalMachine:
    """All that it takes to answer queries. This is what travels to workers, and is stored."""

    basis: Basis
    support: Support
    # A stored model may lack them.
    ranges: Ranges | None
    readout: Readout
    # For each response, the width of the Gaussians that smooth its density.
    bandwidths: np.ndarray
    # What calibration adds to each end of an interval, as (coverages, responses).
    margins: np.ndarray | None
    # If the atoms are the training rows: the row of each atom, and each row's share of the weight.
    order: np.ndarray | None
    shares: np.ndarray | None
    # For each response, 1 if it takes whole numbers only.
    is_integer: np.ndarray
    neighbours: Neighbours | None = None
    # Whether far queries get unbounded intervals, and extrapolated ones the marginal's spread.
    # Every fit sets it, but a stored model may not have it.
    guards_far_queries: bool = True

    @property
    def width(self) -> int:
        """The most values that any step holds for one query."""
        return max(*self.readout.coef.shape, len(self.readout.masses))

    def apply(self, x: np.ndarray, *arguments: np.ndarray, statistic: Statistic) -> Answers:
        """Compute ``statistic(sample, *arguments)`` for the distributions at (q, d) queries."""
        values = self.basis(x)
        is_far, is_unsupported = self._find_far(x, values)
        answers = self.readout.apply(
            values,
            is_unsupported,
            statistic,
            *arguments,
            correction=self.correction(x),
            is_extrapolated=is_far & ~is_unsupported & self.guards_far_queries,
        )
        return Answers(answers, is_far, is_unsupported)

    def correction(self, x: np.ndarray) -> Correction | None:
        """Make the neighbours' correction of (q, d) queries, if the model has neighbours."""
        return None if self.neighbours is None else self.neighbours.correction(x, self.basis)

    def diagnose(self, x: np.ndarray) -> Answers:
        """Compute the sum, negative share and effective size of the raw weights, as (q, 3)."""
        values = self.basis(x)
        correction = self.correction(x)
        weights = self.readout.weights(values, correction)
        sums = weights.sum(axis=1)
        negative = np.maximum(-weights, 0).sum(axis=1)
        if self.readout.extras is None:
            sketch = weights
        else:
            # Random projections of the training rows' weights have about the same norm.
            corrected = values if correction is None else values - correction.values
            sketch = corrected @ self.readout.extras[:, -N_PROBES:] / N_PROBES**0.5
        squares = np.einsum("ij,ij->i", sketch, sketch)
        if correction is not None:
            # The landmarks spread their weight so widely that it barely overlaps the neighbours'.
            squares += correction.shares.power(2).sum(axis=1)
        with np.errstate(divide="ignore", invalid="ignore", under="ignore"):
            figures = np.c_[sums, negative / (sums + 2 * negative), sums**2 / squares]
        return Answers(np.nan_to_num(figures, posinf=0), *self._find_far(x, values))

    def _find_far(self, x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mark the far and the unsupported among (q, d) queries with (q, m) basis values."""
        is_unsteady = self.readout.is_unsteady(values @ self._coef_sums)
        is_unsupported = self.support.excludes(x) | is_unsteady
        if self.ranges is None:
            return is_unsupported, is_unsupported
        is_far = is_unsupported | self.ranges.excludes(x)
        # Ranges have axes only for embeddings under a kernel with a lengthscale.
        extrapolates = not self.basis.kernel.has_lengthscale and self.ranges.axes is None
        if self.guards_far_queries and self.readout.trend is None:
            # Weights alone cannot leave the responses' range. They would pile up at its end.
            extrapolates = False
        return is_far, is_unsupported if extrapolates else is_far

    @cached_property
    def _coef_sums(self) -> np.ndarray:
        return self.readout.coef.sum(axis=1)

    def header(self) -> Header:
        """Give the attributes and arrays to store, which ``from_store`` reads back."""
        basis = self.basis
        readout = self.readout
        parts = {
            "coef": readout.coef,
            "trend": readout.trend,
            "extras": readout.extras,
            "mean": readout.mean,
            "masses": readout.masses,
            "least_sum": readout.min_sum,
            "atoms": _stacked(readout.atoms),
            "marginal": _stacked(readout.marginal),
            **vars(self.support),
            "landmarks": basis.landmarks,
            "bandwidths": self.bandwidths,
            "margins": self.margins,
            "order": self.order,
            "shares": self.shares,
            "whole": self.is_integer,
        }
        if basis.products is not None:
            parts |= {f"product_{name}": values for name, values in vars(basis.products).items()}
        if self.ranges is not None:
            parts |= vars(self.ranges)
        if self.neighbours is not None:
            parts |= {
                f"neighbour_{name}": getattr(self.neighbours, name) for name in _NEIGHBOUR_ARRAYS
            }
            parts["neighbour_axes"] = self.neighbours.axes
            parts["neighbour_offsets"] = self.neighbours.offsets
        attributes, arrays = map_header(basis.features, f"{_PREFIX}features")
        for name, values in parts.items():
            if values is not None:
                arrays[_PREFIX + name] = (values, None)
        attributes["conditional"] = {
            "kernel": basis.kernel.to_json(),
            "dtype": basis.dtype,
            "exact": basis.is_exact,
            "normalize": readout.normalize,
            "doubts_far_queries": self.guards_far_queries,
        }
        if self.neighbours is not None:
            attributes["conditional"]["neighbours"] = N_NEIGHBOURS
        return attributes, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        """Read the machine from a stored model."""

        def read(name: str) -> np.ndarray:
            return stored.arrays[_PREFIX + name].read()

        def read_optional(name: str) -> np.ndarray | None:
            return read(name) if _PREFIX + name in stored.arrays else None

        settings = stored.attributes["conditional"]
        products = None
        if f"{_PREFIX}product_scales" in stored.arrays:
            names = (field.name for field in fields(ProductFeatures))
            products = ProductFeatures(*(read(f"product_{name}") for name in names))
        basis = Basis(
            kernel=Kernel.from_json(settings["kernel"]),
            dtype=settings["dtype"],
            landmarks=read_optional("landmarks"),
            features=read_map(stored, f"{_PREFIX}features"),
            is_exact=settings["exact"],
            products=products,
        )
        readout = Readout(
            atoms=Atoms(*read("atoms")),
            coef=read("coef"),
            trend=read_optional("trend"),
            extras=read_optional("extras"),
            mean=read("mean"),
            marginal=Atoms(*read("marginal")),
            masses=read("masses"),
            min_sum=read("least_sum"),
            normalize=settings["normalize"],
        )
        gaps = read_optional("gaps")
        neighbours = None
        if "neighbours" in settings:
            parts = {name: read(f"neighbour_{name}") for name in _NEIGHBOUR_ARRAYS}
            neighbours = Neighbours(
                **parts,
                axes=read_optional("neighbour_axes"),
                offsets=read_optional("neighbour_offsets"),
            )
        return cls(
            basis=basis,
            support=Support(*map(read, ("center", "units", "anchors", "reach", "floor"))),
            ranges=None if gaps is None else Ranges(gaps, read_optional("axes")),
            readout=readout,
            bandwidths=read("bandwidths"),
            margins=read_optional("margins"),
            order=read_optional("order"),
            shares=read_optional("shares"),
            is_integer=read("whole"),
            neighbours=neighbours,
            guards_far_queries=settings["doubts_far_queries"],
        )


def _stacked(atoms: Atoms) -> np.ndarray:
    return np.stack([atoms.values, atoms.lows, atoms.highs])
