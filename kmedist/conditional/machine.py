"""A fitted conditional embedding: its answers for rows of x in memory, and its stored form."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kmedist.conditional.basis import Basis
from kmedist.conditional.designs import PROBES
from kmedist.conditional.neighbours import N_NEIGHBOURS, Neighbours
from kmedist.conditional.products import ProductFeatures
from kmedist.conditional.ranges import Ranges
from kmedist.conditional.readout import Correction, Readout, Statistic
from kmedist.conditional.support import Support
from kmedist.data.bag_table import Header
from kmedist.data.space import map_header, read_map
from kmedist.kernels import Kernel
from kmedist.kernels.weighted_sample import Atoms
from kmedist.store.generation import Generation

_PREFIX = "conditional_"
_NEIGHBOURS = ("x", "y", "weights", "units", "prior")


class Answers(NamedTuple):
    """An answer for each query, which queries are far, and which of those are unsupported.

    A model that normalises answers an unsupported query with the marginal distribution.
    """

    values: np.ndarray
    is_far: np.ndarray
    is_unsupported: np.ndarray


@dataclass(frozen=True, eq=False)
class ConditionalMachine:
    """All that it takes to answer queries. It is what travels to the workers, and is stored."""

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
    # It is false for a model stored in format 1 or 2.
    doubts_far_queries: bool = True

    @property
    def width(self) -> int:
        """The most values that any step holds for one query."""
        return max(*self.readout.coef.shape, len(self.readout.masses))

    def apply(self, x: np.ndarray, *arguments: np.ndarray, statistic: Statistic) -> Answers:
        """A statistic of the distribution at each query."""
        values = self.basis(x)
        is_far, is_unsupported = self._flag(x, values)
        answers = self.readout.apply(
            values,
            is_unsupported,
            statistic,
            *arguments,
            correction=self.correction(x),
            is_extrapolated=is_far & ~is_unsupported & self.doubts_far_queries,
        )
        return Answers(answers, is_far, is_unsupported)

    def correction(self, x: np.ndarray) -> Correction | None:
        return None if self.neighbours is None else self.neighbours.correction(x, self.basis)

    def diagnose(self, x: np.ndarray) -> Answers:
        """The sum, negative share and effective sample size of each query's raw weights."""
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
            sketch = corrected @ self.readout.extras[:, -PROBES:] / PROBES**0.5
        squares = np.einsum("ij,ij->i", sketch, sketch)
        if correction is not None:
            # The landmarks spread their weight so widely that it barely overlaps the neighbours'.
            squares += correction.shares.power(2).sum(axis=1)
        with np.errstate(divide="ignore", invalid="ignore", under="ignore"):
            figures = np.c_[sums, negative / (sums + 2 * negative), sums**2 / squares]
        return Answers(np.nan_to_num(figures, posinf=0), *self._flag(x, values))

    def _flag(self, x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which queries are far, and which are unsupported, given their basis values."""
        is_unsteady = self.readout.is_unsteady(values @ self._coef_sums)
        is_unsupported = self.support.excludes(x) | is_unsteady
        if self.ranges is None:
            return is_unsupported, is_unsupported
        is_far = is_unsupported | self.ranges.excludes(x)
        # Ranges have axes only for embeddings under a kernel with a lengthscale.
        extrapolates = not self.basis.kernel.has_lengthscale and self.ranges.axes is None
        if self.doubts_far_queries and self.readout.trend is None:
            # Weights alone cannot leave the responses' range. They would pile up at its end.
            extrapolates = False
        return is_far, is_unsupported if extrapolates else is_far

    @cached_property
    def _coef_sums(self) -> np.ndarray:
        return self.readout.coef.sum(axis=1)

    def header(self) -> Header:
        """The attributes and arrays that ``from_store`` reads back."""
        basis = self.basis
        readout = self.readout
        parts = {
            "coef": readout.coef,
            "trend": readout.trend,
            "extras": readout.extras,
            "mean": readout.mean,
            "masses": readout.masses,
            "least_sum": readout.least_sum,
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
            parts |= {f"neighbour_{name}": getattr(self.neighbours, name) for name in _NEIGHBOURS}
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
            "doubts_far_queries": self.doubts_far_queries,
        }
        if self.neighbours is not None:
            attributes["conditional"]["neighbours"] = N_NEIGHBOURS
        return attributes, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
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
            least_sum=read("least_sum"),
            normalize=settings["normalize"],
        )
        gaps = read_optional("gaps")
        neighbours = None
        if "neighbours" in settings:
            parts = {name: read(f"neighbour_{name}") for name in _NEIGHBOURS}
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
            doubts_far_queries=settings.get("doubts_far_queries", False),
        )


def _stacked(atoms: Atoms) -> np.ndarray:
    return np.stack([atoms.values, atoms.lows, atoms.highs])
