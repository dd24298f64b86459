"""A fitted conditional embedding, from rows of x to weighted samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from kmedist.data.bag_table import Header
from kmedist.data.stored_features import map_header, read_map
from kmedist.kernels import Kernel, Scaled
from kmedist.kernels.weighted_sample import Atoms, WeightedSample
from kmedist.models.conditional.basis import Basis, Support
from kmedist.models.conditional.designs import PROBES, Design, Response
from kmedist.models.conditional.ranges import Ranges
from kmedist.store.generation import Generation

# Weights that sum to less than this share of what is usual are too unsteady to normalise.
_LEAST_SUM = 0.02
_UNTIED = 0.95
_PREFIX = "conditional_"


class Answers(NamedTuple):
    """An answer for each query, which queries are far, and which of those are unsupported.

    A model that normalises answers an unsupported query with the marginal distribution.
    """

    values: np.ndarray
    is_far: np.ndarray
    is_unsupported: np.ndarray


@dataclass(frozen=True, eq=False)
class Readout:
    """Linear maps from a query's basis values: to the atoms' weights, to the trend, and to ``Response.extras``."""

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
        usual: Any,
    ) -> Self:
        """On the design's eigenfeatures, of which ``usual`` are those of some ordinary rows."""
        coef = design.solved(response.moments, penalty)
        return cls(
            response.atoms,
            coef,
            None if trend_penalty is None else design.solved(design.trend_moments, trend_penalty),
            None if response.extras is None else design.solved(response.extras, penalty),
            design.summary.mean,
            *design.marginal,
            np.array([_LEAST_SUM * max(np.median(usual @ coef.sum(axis=1)), 1e-300)]),
            normalize,
        )

    def projected(self, projection: np.ndarray) -> Self:
        maps = {name: getattr(self, name) for name in ("coef", "trend", "extras")}
        return replace(
            self, **{name: projection @ each for name, each in maps.items() if each is not None}
        )

    def is_unsteady(self, sums: np.ndarray) -> np.ndarray:
        return sums <= self.least_sum[0]

    def apply(
        self,
        values: np.ndarray,
        far: np.ndarray,
        method: Callable[..., np.ndarray],
        *arguments: Any,
    ) -> Any:
        """``method(sample, *arguments)`` for each query. The arguments have a row for each."""
        weights = values @ self.coef
        shifts = (
            np.zeros((len(values), len(self.mean)))
            if self.trend is None
            else self.mean + values @ self.trend
        )
        sample = WeightedSample(self.atoms, weights, shifts)
        if not self.normalize:
            return method(sample if self.trend is None else sample.with_rest_at_zero(), *arguments)
        far = far | self.is_unsteady(sums := weights.sum(axis=1))
        weights[far], sums[far] = 1, 1
        sample = sample.made_valid()
        if self.extras is not None and len(self.mean) > 1:
            # The atoms are only near the responses, so columns without ties are moved to their exact means.
            exact = values @ self.extras[:, :-PROBES] / sums[:, None] + (
                self.mean if self.trend is None else shifts
            )
            is_smooth = [
                len(np.unique(column)) > _UNTIED * len(column) for column in self.atoms.values.T
            ]
            sample = replace(sample, shifts=shifts + (exact - sample.mean()) * is_smooth)
        found = method(sample, *arguments)
        if far.any():
            marginal = WeightedSample(
                self.marginal, np.tile(self.masses, (far.sum(), 1)), 0 * shifts[far]
            )
            found[far] = method(marginal, *(each[far] for each in arguments))
        return found


@dataclass(frozen=True, eq=False)
class ConditionalMachine:
    """``margins`` calibrate intervals. If the atoms are the training rows, ``order`` says which each is, and
    ``shares`` has the rows' shares of the weight.
    """

    basis: Basis
    territory: Support
    readout: Readout
    bandwidths: np.ndarray
    margins: np.ndarray | None
    order: np.ndarray | None
    shares: Any
    # For each response, 1 if it takes whole numbers only.
    whole: np.ndarray
    # A stored model may lack them.
    ranges: Ranges | None

    @property
    def width(self) -> int:
        return max(*self.readout.coef.shape, len(self.readout.masses))

    def _flag(self, x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which queries are far, and which are unsupported, given their basis values."""
        is_unsteady = self.readout.is_unsteady(values @ self._coef_sums)
        is_unsupported = self.territory.excludes(x) | is_unsteady
        if self.ranges is None:
            return is_unsupported, is_unsupported
        is_far = is_unsupported | self.ranges.excludes(x)
        # Ranges have axes only for embeddings under a kernel with a lengthscale.
        extrapolates = not isinstance(self.basis.kernel, Scaled) and self.ranges.axes is None
        return is_far, is_unsupported if extrapolates else is_far

    @cached_property
    def _coef_sums(self) -> np.ndarray:
        return self.readout.coef.sum(axis=1)

    def apply(self, x: np.ndarray, method: Callable[..., np.ndarray], *arguments: Any) -> Answers:
        """``method``'s answer for each query, and whether that query is far."""
        values = self.basis(x)
        is_far, is_unsupported = self._flag(x, values)
        answers = self.readout.apply(values, is_unsupported, method, *arguments)
        return Answers(answers, is_far, is_unsupported)

    def diagnose(self, x: np.ndarray) -> Answers:
        """For each query: the raw weights' sum, negative share and effective sample size; and whether it is far."""
        values, readout = self.basis(x), self.readout
        weights = values @ readout.coef
        sums, negative = weights.sum(axis=1), np.maximum(-weights, 0).sum(axis=1)
        spread = (
            weights
            if readout.extras is None
            else values @ readout.extras[:, -PROBES:] / PROBES**0.5
        )
        squares = np.einsum("ij,ij->i", spread, spread)
        with np.errstate(divide="ignore", invalid="ignore", under="ignore"):
            figures = np.nan_to_num(
                np.c_[sums, negative / (sums + 2 * negative), sums**2 / squares], posinf=0
            )
        return Answers(figures, *self._flag(x, values))

    def header(self) -> Header:
        basis, readout = self.basis, self.readout
        attributes, arrays = map_header(basis.features, f"{_PREFIX}features")
        own = {
            name: getattr(readout, name)
            for name in ("coef", "trend", "extras", "mean", "masses", "least_sum")
        }
        own |= {
            name: np.stack(list(vars(getattr(readout, name)).values()))
            for name in ("atoms", "marginal")
        }
        own |= vars(self.territory) | {"landmarks": basis.landmarks}
        own |= {
            "bandwidths": self.bandwidths,
            "margins": self.margins,
            "order": self.order,
            "shares": self.shares,
            "whole": self.whole,
        }
        if self.ranges is not None:
            own |= vars(self.ranges)
        arrays |= {
            _PREFIX + name: (values, None) for name, values in own.items() if values is not None
        }
        settings = {"kernel": basis.kernel.to_json(), "dtype": basis.dtype, "exact": basis.is_exact}
        return attributes | {"conditional": settings | {"normalize": readout.normalize}}, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        def read(*names: str) -> list[Any]:
            return [
                stored.arrays[_PREFIX + name].read() if _PREFIX + name in stored.arrays else None
                for name in names
            ]

        own, features = stored.attributes["conditional"], read_map(stored, f"{_PREFIX}features")
        basis = Basis(
            Kernel.from_json(own["kernel"]),
            own["dtype"],
            read("landmarks")[0],
            features,
            own["exact"],
        )
        atoms, marginal = (Atoms(*each) for each in read("atoms", "marginal"))
        coef, trend, extras, mean, masses, least_sum = read(
            "coef", "trend", "extras", "mean", "masses", "least_sum"
        )
        readout = Readout(
            atoms, coef, trend, extras, mean, marginal, masses, least_sum, own["normalize"]
        )
        territory = Support(*read("center", "units", "anchors", "reach", "floor"))
        gaps, axes = read("gaps", "axes")
        ranges = None if gaps is None else Ranges(gaps, axes)
        bandwidths, margins, order, shares, whole = read(
            "bandwidths", "margins", "order", "shares", "whole"
        )
        return cls(basis, territory, readout, bandwidths, margins, order, shares, whole, ranges)
