"""Views: several embeddings of a bag, each of which sees another side of it.

``BagView`` and ``View`` are their base classes. Then come the views of single columns and of pairs
of them, the views of distances to landmarks, and ``Views``, the map that sets them side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import ClassVar, Self

import numpy as np

from kmedist.errors import OptionError
from kmedist.kernels import RBF, Block, Kernel
from kmedist.kernels.distances import squared_distances
from kmedist.kernels.features.feature_map import FeatureMap
from kmedist.kernels.features.nystrom import whitening
from kmedist.kernels.features.projection import Projection
from kmedist.kernels.features.scalings import (
    COMPONENTS,
    NORMAL,
    NORMAL_REACH,
    STANDARD,
    FittedArrays,
    Landmarks,
    ScaledBlock,
    fit_scalings,
)
from kmedist.kernels.gaussians import POINTS_PER_GAUSSIAN, as_points
from kmedist.loops.columns import histograms, outer_sums, quantile_integrals
from kmedist.loops.landmarks import CLOSENESS_POWER, MIN_CLOSENESS, NARROW_POWER

# Each view's class and scaling, by the view's name.
VIEWS: dict[str, tuple[type["View"], str]] = {}
_SCALING_WORDS = {
    STANDARD: "standardised values",
    NORMAL: "ranks",
    COMPONENTS: "principal components",
}
# From this many columns on, each column's distribution is described coarsely.
_MANY_COLUMNS = 60
MAX_COVARIANCE_COLUMNS = 40
# These keep the links from being infinitely steep at a bag of one point.
_VARIANCE_FLOOR = 0.01
_COVARIANCE_FLOOR = 0.05
# Directions below this share of the largest eigenvalue would only amplify the loop's rounding.
_EIGENVALUE_CUT = 1e-6
# These are added under square roots, which would otherwise be infinitely steep at zero.
_SHARE_FLOOR = 1e-6
_SQUARED_DISTANCE_FLOOR = 0.01
# Points are scaled a strip at a time, which stays in cache and bounds the memory.
_STRIP_VALUES = 2**17
MAX_SUMS = 2**22
# The links' intermediate arrays then stay in cache.
_BAGS_LINKED_AT_ONCE = 128


class BagView(ABC):
    """One embedding of a bag: features of each point, their weighted sum, and then a link.

    Stores name their views, so the formula of a kind must never change: a better one takes a new
    kind. Links scale their results so that very different bags lie about 1 apart.
    """

    name: str
    kind: str

    @property
    @abstractmethod
    def description(self) -> str:
        """What it sees in a bag, in plain words."""

    @property
    @abstractmethod
    def sum_width(self) -> int:
        """The number of columns of its sums."""

    @property
    def width(self) -> int:
        """The number of columns that ``link`` gives."""
        return self.sum_width

    @abstractmethod
    def link(self, sums: np.ndarray) -> np.ndarray:
        """Turn whole bags' (bags, ``sum_width``) sums into their (bags, ``width``) embeddings."""

    @abstractmethod
    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Apply the chain rule through ``link``, at these sums.

        ``gradients`` is by each bag's embedding, (bags, ``width``). The result is by its sums.
        """


class View(BagView):
    """A view of the points under a scaling of their columns.

    A subclass is registered once for each of its ``scalings``, as "<kind>_<scaling>".
    """

    sees: ClassVar[str]

    def __init_subclass__(
        cls, kind: str, scalings: tuple[str, ...] = tuple(_SCALING_WORDS)
    ) -> None:
        cls.kind = kind
        for scaling in scalings:
            VIEWS[f"{kind}_{scaling}"] = (cls, scaling)

    def __init__(self, scaling: str, arrays: FittedArrays) -> None:
        self.scaling = scaling
        self.name = f"{self.kind}_{scaling}"
        self.arrays = arrays
        self.landmarks = Landmarks.from_arrays(scaling, arrays)
        self.n_columns = self.landmarks.points.shape[1]

    @property
    def description(self) -> str:
        return f"{self.sees} ({_SCALING_WORDS[self.scaling]})"

    @property
    def suits_data(self) -> bool:
        """Whether the view should be used on data with these columns."""
        return True

    def fit(self) -> FittedArrays:
        """Compute any arrays that the view needs beside the scalings'.

        Their names must begin with the view's own.
        """
        return {}

    @abstractmethod
    def sums(self, block: ScaledBlock) -> np.ndarray:
        """Compute Σ w · features over each bag or part of a bag, as (bags, ``sum_width``)."""


class Quantiles(View, kind="quantiles", scalings=(NORMAL,)):
    """Each column's mean within bands of its quantiles, which are narrower in the tails.

    Unlike single quantiles, these change smoothly with the points' weights.
    """

    sees = "each column's own distribution"

    @property
    def _nodes(self) -> np.ndarray:
        count = 65 if self.n_columns < _MANY_COLUMNS else 17
        return np.linspace(-NORMAL_REACH, NORMAL_REACH, count)

    @property
    def _levels(self) -> np.ndarray:
        """The edges of the bands."""
        n_bands = 16 if self.n_columns < _MANY_COLUMNS else 3
        return (1 - np.cos(np.linspace(0, np.pi, n_bands + 1))) / 2

    @property
    def _band_scales(self) -> np.ndarray:
        return 1 / np.diff(self._levels) / (4 * self.width) ** 0.5

    @property
    def sum_width(self) -> int:
        return self.n_columns * len(self._nodes)

    @property
    def width(self) -> int:
        return self.n_columns * (len(self._levels) - 1)

    def sums(self, block: ScaledBlock) -> np.ndarray:
        masses = histograms(block.loop_arrays, NORMAL_REACH, len(self._nodes))
        return masses.reshape(len(masses), -1)

    def link(self, sums: np.ndarray) -> np.ndarray:
        masses = np.ascontiguousarray(sums).reshape(-1, len(self._nodes))
        integrals = quantile_integrals(masses, self._nodes, self._levels)
        return (np.diff(integrals) * self._band_scales).reshape(len(sums), -1)

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        nodes = self._nodes
        cumulative = np.cumsum(sums.reshape(-1, len(nodes)), axis=1)
        by_band = gradients.reshape(len(cumulative), -1) * self._band_scales
        by_integral = -np.diff(by_band, append=0)
        # The integral over all levels is the mean.
        result = by_integral[:, -1:] * nodes
        for i, level in enumerate(self._levels[1:-1]):
            quantiles = nodes[(cumulative[:, :-1] < level).sum(axis=1)]
            # Weight that is added below a quantile takes the place of weight at that quantile.
            result += by_integral[:, i, None] * np.minimum(nodes - quantiles[:, None], 0)
        return result.reshape(sums.shape)


class Moments(View, kind="moments", scalings=(STANDARD,)):
    """Each column's mean and standard deviation, which suit sparse and wide data."""

    sees = "each column's mean and spread"

    @property
    def sum_width(self) -> int:
        return 2 * self.n_columns

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return np.hstack([block.reduce(block.points), block.reduce(np.square(block.points))])

    @staticmethod
    def _means_and_spreads(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, squares = np.split(sums, 2, axis=1)
        return means, np.sqrt(np.maximum(squares - means**2, 0) + _VARIANCE_FLOOR)

    def link(self, sums: np.ndarray) -> np.ndarray:
        return np.hstack(self._means_and_spreads(sums)) / self.width**0.5

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        means, spreads = self._means_and_spreads(sums)
        by_mean, by_spread = np.split(gradients / self.width**0.5, 2, axis=1)
        by_square = by_spread / (2 * spreads)
        return np.hstack([by_mean - 2 * means * by_square, by_square])


class Covariance(View, kind="covariance", scalings=(NORMAL,)):
    """The matrix logarithm of the covariance."""

    sees = "how the columns depend on one another"

    @property
    def suits_data(self) -> bool:
        return 2 <= self.n_columns <= MAX_COVARIANCE_COLUMNS

    @property
    def sum_width(self) -> int:
        return self.n_columns + self.n_columns**2

    @property
    def width(self) -> int:
        return self.n_columns * (self.n_columns + 1) // 2

    @property
    def _triangle(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The upper triangle's rows and columns, and the scales that give it the whole's norm."""
        rows, columns = np.triu_indices(self.n_columns)
        return rows, columns, np.where(rows == columns, 1, 2**0.5) / (4 * self.n_columns) ** 0.5

    def sums(self, block: ScaledBlock) -> np.ndarray:
        products = outer_sums(block.loop_arrays)
        return np.hstack([block.reduce(block.points), products.reshape(len(products), -1)])

    def _spectra(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the eigenvalues and eigenvectors of each bag's regularised covariance."""
        d = self.n_columns
        means = sums[:, :d]
        covariances = sums[:, d:].reshape(-1, d, d) - means[:, :, None] * means[:, None, :]
        return np.linalg.eigh(covariances + _COVARIANCE_FLOOR * np.eye(d))

    def link(self, sums: np.ndarray) -> np.ndarray:
        values, vectors = self._spectra(sums)
        logarithms = (vectors * np.log(values)[:, None, :]) @ vectors.mT
        rows, columns, scales = self._triangle
        return logarithms[:, rows, columns] * scales

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        d = self.n_columns
        rows, columns, scales = self._triangle
        by_logarithm = np.zeros((len(sums), d, d))
        by_logarithm[:, rows, columns] = gradients * scales / 2
        by_logarithm = by_logarithm + by_logarithm.mT
        # In the eigenvectors' basis, a matrix function's derivative is by divided differences.
        values, vectors = self._spectra(sums)
        excess = values[:, :, None] / values[:, None, :] - 1
        ratios = np.divide(np.log1p(excess), excess, out=np.ones_like(excess), where=excess != 0)
        rotated = vectors.mT @ by_logarithm @ vectors * ratios / values[:, None, :]
        by_covariance = vectors @ rotated @ vectors.mT
        by_mean = -2 * np.einsum("nij,nj->ni", by_covariance, sums[:, :d])
        return np.hstack([by_mean, by_covariance.reshape(len(sums), -1)])


class Shape(View, kind="shape", scalings=(STANDARD, NORMAL)):
    """Nyström features of the RBF kernel at the median distance."""

    sees = "the overall shape"
    _sums: ClassVar[str] = "wide"
    _power: ClassVar[int] = 1

    def fit(self) -> FittedArrays:
        landmarks = self.landmarks.with_gaussians / self.landmarks.median_distance
        gram = np.exp(-0.5 * self._power * squared_distances(landmarks, landmarks))
        return {f"{self.name}_whitening": whitening(gram, _EIGENVALUE_CUT)}

    @property
    def _whitening(self) -> np.ndarray:
        return self.arrays[f"{self.name}_whitening"]

    @property
    def sum_width(self) -> int:
        return self._whitening.shape[0]

    @property
    def width(self) -> int:
        return self._whitening.shape[1]

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return block.landmark_sums[self._sums]

    def link(self, sums: np.ndarray) -> np.ndarray:
        return sums @ self._whitening

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        return gradients @ self._whitening.T


class Detail(Shape, kind="detail", scalings=(STANDARD, NORMAL)):
    """Nyström features of the RBF kernel at 0.41 median distances."""

    sees = "the finer shape"
    _sums = "narrow"
    _power = NARROW_POWER


class Shares(View, kind="shares"):
    """The root of the weight near each landmark, so that distances are Hellinger's."""

    sees = "the sizes of populations, small ones too"

    @property
    def sum_width(self) -> int:
        return len(self.landmarks.points)

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return block.landmark_sums["shares"]

    def link(self, sums: np.ndarray) -> np.ndarray:
        return np.sqrt(sums + _SHARE_FLOOR)

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        return gradients / (2 * self.link(sums))


class Presence(View, kind="presence"):
    """A soft distance from each landmark to the bag's nearest point: a power mean of distances."""

    sees = "whether any point lies near a place: rare points and outlines"

    @property
    def sum_width(self) -> int:
        return len(self.landmarks.points)

    @property
    def _scale(self) -> float:
        return self.landmarks.spacing / self.landmarks.median_distance / self.width**0.5

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return block.landmark_sums["closeness"]

    @staticmethod
    def _power_mean(sums: np.ndarray) -> np.ndarray:
        """Compute 1 + the squared soft distance. Three square roots are quicker than one eighth."""
        return 1 / np.sqrt(np.sqrt(np.sqrt(np.clip(sums, MIN_CLOSENESS, 1))))

    def link(self, sums: np.ndarray) -> np.ndarray:
        return self._scale * np.sqrt(self._power_mean(sums) - (1 - _SQUARED_DISTANCE_FLOOR))

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        by_power_mean = gradients * self._scale**2 / (2 * self.link(sums))
        slopes = -self._power_mean(sums) / (CLOSENESS_POWER * np.maximum(sums, MIN_CLOSENESS))
        return by_power_mean * slopes


def fit_views(
    names: Iterable[str], points: np.ndarray, weights: np.ndarray, seed: int
) -> tuple[FittedArrays, list[View]]:
    """Fit those of the named views that suit distinct (n, d) points with (n,) weights."""
    kinds = [VIEWS[name] for name in sorted(names)]
    arrays = fit_scalings(points, weights, seed, {scaling for _, scaling in kinds})
    candidates = (
        kind(scaling, arrays) for kind, scaling in kinds if f"{scaling}_landmarks" in arrays
    )
    views = [view for view in candidates if view.suits_data]
    for view in views:
        arrays.update(view.fit())
    return arrays, views


def sums_by_view(
    views: Sequence[View], points: Block, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the sums of each of some views that were fitted together."""
    scaled = {view.scaling: ScaledBlock(points, view.scaling, view.arrays, dtype) for view in views}
    return ((view.name, view.sums(scaled[view.scaling])) for view in views)


@dataclass(frozen=True, repr=False)
class Views(FeatureMap, name="views"):
    """``features="views"``. Fitting settles the ``names`` of the views, and so ``n_components``.

    They approximate no one kernel. The map's ``kernel`` is that of the view ``shape_standard``.
    """

    is_mean_embedding = False

    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "names", tuple(self.names))
        for name in self.names:
            if not self._is_known(name):
                raise OptionError(f"This version of kmedist has no view {name!r}. Upgrade kmedist.")

    @staticmethod
    def _is_known(name: str) -> bool:
        return name in VIEWS

    def __repr__(self) -> str:
        if not self.is_fitted:
            return "Views()"
        return f"Views({len(self.names)} views, {self.n_components:,} features)"

    def fit(
        self, kernel: Kernel, points: np.ndarray, weights: np.ndarray, seed: int, dtype: str
    ) -> Self:
        if self != type(self)() or kernel != RBF():
            raise OptionError(
                "Views choose their own kernels, lengthscales and numbers of features. "
                "Leave those at their defaults, or use features='auto'."
            )
        arrays, views = fit_views(VIEWS, points, weights, seed)
        return self.from_views(views, dtype, arrays)

    def from_views(self, views: Sequence[BagView], dtype: str, arrays: FittedArrays) -> Self:
        """Make the fitted map of some views, whose ``arrays`` include the standard scaling's."""
        lengthscales = arrays["spreads"] * Landmarks.from_arrays(STANDARD, arrays).median_distance
        return self._with_views(views, RBF(lengthscales), dtype, arrays)

    def only(self, names: Iterable[str]) -> Self:
        """Give the same map with only the named views, which spares computing the others."""
        names = tuple(names)
        if names == self.names:
            return self
        if names not in self._parts:
            views = [self.views[name] for name in names]
            self._parts[names] = self._with_views(views, self.kernel, self.dtype, self.arrays)
        return self._parts[names]

    @cached_property
    def _parts(self) -> dict[tuple[str, ...], Self]:
        return {}

    def _with_views(
        self, views: Sequence[BagView], kernel: Kernel, dtype: str, arrays: dict[str, np.ndarray]
    ) -> Self:
        unfitted = self.with_params(
            n_components=sum(view.width for view in views), names=[view.name for view in views]
        )
        return unfitted.with_fitted_state(kernel, dtype, **arrays)

    def is_compatible(self, fitted: FeatureMap) -> bool:
        return self == fitted or (self == type(self)() and isinstance(fitted, Views))

    @cached_property
    def views(self) -> dict[str, BagView]:
        """The fitted views by name, in the order of their columns."""
        return {name: self._view_named(name) for name in self.names}

    def _view_named(self, name: str) -> BagView:
        kind, scaling = VIEWS[name]
        return kind(scaling, self.arrays)

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Each view's columns among the embeddings'."""
        return self._slices(view.width for view in self.views.values())

    @property
    def member_names(self) -> tuple[str, ...]:
        """The views that each get a machine of their own. Any others only feed further members."""
        return self.names

    def columns_of(self, names: Sequence[str]) -> slice | np.ndarray:
        """Index the embeddings' columns that hold these views, in this order."""
        slices = [self.columns[name] for name in names]
        return slices[0] if len(slices) == 1 else np.r_[*slices]

    @cached_property
    def _sum_columns(self) -> dict[str, slice]:
        return self._slices(view.sum_width for view in self.views.values())

    def _slices(self, widths: Iterable[int]) -> dict[str, slice]:
        bounds = pairwise(accumulate(widths, initial=0))
        return {name: slice(*ends) for name, ends in zip(self.names, bounds, strict=True)}

    @property
    def sum_width(self) -> int:
        return sum(view.sum_width for view in self.views.values())

    @property
    def max_bags_at_once(self) -> int:
        return max(1, MAX_SUMS // self.sum_width)

    @property
    def n_columns(self) -> int:
        return len(self.arrays["center"])

    @property
    def projection(self) -> Projection | None:
        """The principal components of the columns, if those are many."""
        return Projection.from_arrays(self.arrays)

    def sums(self, block: Block) -> np.ndarray:
        return block.through_words(self._sums_of_rows)

    def _sums_of_rows(self, block: Block) -> np.ndarray:
        sums = np.zeros((block.n_bags, self.sum_width))
        values_per_row = self.n_columns * (1 if block.covariances is None else POINTS_PER_GAUSSIAN)
        for bags, strip in block.strips(max(256, _STRIP_VALUES // values_per_row)):
            for name, own in self._sums_by_view(as_points(strip)):
                sums[bags, self._sum_columns[name]] += own
        return sums

    def _sums_by_view(self, points: Block) -> Iterator[tuple[str, np.ndarray]]:
        views = [view for view in self.views.values() if isinstance(view, View)]
        return sums_by_view(views, points, self.dtype)

    def finish(self, sums: np.ndarray) -> np.ndarray:
        self._require_memory_for(len(sums))
        embeddings = np.empty((len(sums), self.n_components), self.dtype)
        for start in range(0, len(sums), _BAGS_LINKED_AT_ONCE):
            bags = slice(start, start + _BAGS_LINKED_AT_ONCE)
            for name, view in self.views.items():
                embeddings[bags, self.columns[name]] = view.link(
                    sums[bags, self._sum_columns[name]]
                )
        return embeddings

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Apply the chain rule through every view's link, as ``View.pull_back`` does for one."""
        parts = [
            view.pull_back(sums[:, self._sum_columns[name]], gradients[:, self.columns[name]])
            for name, view in self.views.items()
        ]
        return np.hstack(parts)
