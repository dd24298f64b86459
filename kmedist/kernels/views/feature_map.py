"""All the views as one feature map, whose columns are theirs side by side."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from kmedist.errors import OptionError
from kmedist.kernels import RBF, Block, Kernel
from kmedist.kernels.features.base import FeatureMap
from kmedist.kernels.gaussian_points import POINTS_PER_GAUSSIAN, as_points
from kmedist.kernels.views import column_views, landmark_views  # noqa: F401  They register their views.
from kmedist.kernels.views.base import VIEWS, View
from kmedist.kernels.views.scalings import STANDARD, Landmarks, ScaledBlock, fit_scalings

# Points are scaled a strip at a time, which stays in cache and bounds the memory.
_STRIP_VALUES = 2**17
_MOST_SUMS = 2**22
# The links' intermediate arrays then stay in cache.
_BAGS_LINKED_AT_ONCE = 128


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
        for name in set(self.names) - VIEWS.keys():
            raise OptionError(f"This version of kmedist has no view {name!r}. Upgrade kmedist.")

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
        arrays = fit_scalings(points, weights, seed)
        candidates = (kind(scaling, arrays) for _, (kind, scaling) in sorted(VIEWS.items()))
        views = [view for view in candidates if view.suits_data]
        for view in views:
            arrays.update(view.fit())
        lengthscales = arrays["spreads"] * Landmarks.of(STANDARD, arrays).median_distance
        return self._holding_views(views, RBF(lengthscales), dtype, arrays)

    def only(self, names: Iterable[str]) -> Self:
        """The same map with fewer views, which spares computing the others."""
        names = tuple(names)
        if names not in self._parts:
            views = [self.views[name] for name in names]
            self._parts[names] = self._holding_views(views, self.kernel, self.dtype, self.arrays)
        return self._parts[names]

    @cached_property
    def _parts(self) -> dict[tuple[str, ...], Self]:
        return {}

    def _holding_views(
        self, views: list[View], kernel: Kernel, dtype: str, arrays: dict[str, np.ndarray]
    ) -> Self:
        unfitted = type(self)(sum(view.width for view in views), tuple(view.name for view in views))
        return unfitted.holding(kernel, dtype, **arrays)

    def covers(self, fitted: FeatureMap) -> bool:
        return self == fitted or (self == type(self)() and isinstance(fitted, Views))

    @cached_property
    def views(self) -> dict[str, View]:
        return {name: VIEWS[name][0](VIEWS[name][1], self.arrays) for name in self.names}

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Each view's columns among the embeddings'."""
        return self._slices(view.width for view in self.views.values())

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
    def most_bags_at_once(self) -> int:
        return max(1, _MOST_SUMS // self.sum_width)

    @property
    def n_columns(self) -> int:
        return len(self.arrays["center"])

    def sums(self, block: Block) -> np.ndarray:
        return block.through_words(self._sums_of_rows)

    def _sums_of_rows(self, block: Block) -> np.ndarray:
        sums = np.zeros((block.n_bags, self.sum_width))
        values_per_row = self.n_columns * (1 if block.covariances is None else POINTS_PER_GAUSSIAN)
        for bags, strip in block.strips(max(256, _STRIP_VALUES // values_per_row)):
            points = as_points(strip)
            scalings = {view.scaling for view in self.views.values()}
            scaled = {name: ScaledBlock(points, name, self.arrays, self.dtype) for name in scalings}
            for name, view in self.views.items():
                sums[bags, self._sum_columns[name]] += view.sums(scaled[view.scaling])
        return sums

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
        """Turn each bag's gradient by its embedding into the gradient by its sums."""
        parts = [
            view.pull_back(sums[:, self._sum_columns[name]], gradients[:, self.columns[name]])
            for name, view in self.views.items()
        ]
        return np.hstack(parts)
