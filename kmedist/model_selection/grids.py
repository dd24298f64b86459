"""A search's grid: its default, and its candidates, gathered by the embeddings that they share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from kmedist.data import Collection, Distributions
from kmedist.embedding.space_fitting import asks_for_views, fit_space, refuse_views
from kmedist.errors import OptionError, check_positive
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import as_feature_map
from kmedist.kernels.features.feature_map import is_exact
from kmedist.kernels.level2 import as_level2
from kmedist.machines.options import RouteOptions
from kmedist.model_selection.c_path import CLike
from kmedist.tasks.targets import Targets
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed

# Values of an estimator's parameters, by name.
Setting = dict[str, Any]
# Values to try for each parameter, or several such grids.
GridLike = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Sequence[Any]]]

# The names in a grid that multiply a lengthscale, and are not parameters of the estimator.
SCALES = ("kernel_scale", "level2_scale")
# The first of equals wins, so the automatic value leads.
_KERNEL_SCALES = [1.0, 0.5, 2.0, 0.25]
_LEVEL2_SCALES = [1.0, 0.5, 2.0]


class Tunable(Protocol):
    """What a search needs of the support measure machine that it tunes."""

    kernel: KernelLike
    level2: "KernelLike | None"
    features: "FeaturesLike | None"
    level2_features: FeaturesLike
    C: CLike
    random_state: Seed

    def set_params(self, **params: Any) -> Self: ...

    def _checked_options(self) -> RouteOptions: ...

    def _validate_data(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[Collection, Targets]: ...

    def _standard_c(self, targets: Targets) -> np.ndarray | None: ...


@dataclass(eq=False)
class Candidate:
    """A setting of all but C, with the values of C to try and the place of each in the grid."""

    params: Setting
    model: Tunable
    c_places: list[tuple[CLike, int]]

    @cached_property
    def options(self) -> RouteOptions:
        """The model's checked options, with the candidate's ``level2_scale``."""
        options = self.model._checked_options()
        scale = self.params.get("level2_scale", 1.0)
        has_lengthscale = options.level2 is not None and options.level2.has_lengthscale
        if scale != 1 and not has_lengthscale:
            raise OptionError(
                f"level2={self.model.level2!r} has no lengthscale for level2_scale. "
                "Give it a grid of its own."
            )
        return replace(options, level2_scale=scale)

    def space_key(self) -> Hashable:
        """All that ``represent`` depends on. Candidates with one key share their embeddings."""
        options = self.options
        kernel = options.kernel if isinstance(options.kernel, str) else options.kernel.identity()
        return kernel, options.features, options.dtype, str(self.model.random_state)


def default_grid(estimator: Tunable, data: Collection) -> GridLike:
    """Multiples of each lengthscale that can still vary, and a linear level 2 where it can be."""
    shared: Setting = {}
    has_scale = isinstance(data, Distributions) and as_kernel(estimator.kernel).has_lengthscale
    if has_scale and not _has_fitted_map(estimator) and not asks_for_views(estimator.features):
        shared["kernel_scale"] = _KERNEL_SCALES
    level2 = as_level2(estimator.level2)
    has_level2_scale = level2 is not None and level2.works_from_gram and level2.has_lengthscale
    is_level2_applied = getattr(data, "level2", None) is not None
    if not has_level2_scale or is_level2_applied:
        return [shared]
    grids = [shared | {"level2_scale": _LEVEL2_SCALES}]
    if estimator.level2_features == "auto":
        grids.append(shared | {"level2": [None]})
    return grids


def _has_fitted_map(estimator: Tunable) -> bool:
    if is_exact(estimator.features):
        return False
    return getattr(as_feature_map(estimator.features), "is_fitted", False)


def candidates_by_space(
    estimator: Tunable, grid: GridLike, data: Collection
) -> list[list[Candidate]]:
    """A grid's candidates, in a list for each set of embeddings that they need."""
    spaces: dict[Hashable, list[Candidate]] = {}
    for candidate in _candidates(estimator, grid, data):
        spaces.setdefault(candidate.space_key(), []).append(candidate)
    return list(spaces.values())


def _candidates(estimator: Tunable, grid: GridLike, data: Collection) -> list[Candidate]:
    """A grid's settings, checked, with those that differ only in C merged."""
    candidates: list[Candidate] = []
    fitted_kernels: dict[Hashable, Kernel] = {}
    for place, setting in enumerate(_settings(grid)):
        model = clone(estimator).set_params(
            **{name: value for name, value in setting.items() if name not in SCALES}
        )
        model._checked_options()
        params = {name: value for name, value in setting.items() if name != "C"}
        for name in SCALES:
            if name in params:
                check_positive(name, params[name])
        twin = next((other for other in candidates if _are_same(other.params, params)), None)
        if twin is not None:
            twin.c_places.append((model.C, place))
            continue
        if "kernel_scale" in params:
            kernel = _fitted_kernel(model, data, fitted_kernels)
            model.kernel = kernel.rescaled(params["kernel_scale"])
        candidates.append(Candidate(params, model, [(model.C, place)]))
    return candidates


def _settings(grid: GridLike) -> list[Setting]:
    try:
        settings = list(ParameterGrid(grid))
    except (TypeError, ValueError) as error:
        raise OptionError(f"param_grid must map names to lists of values: {error}") from error
    if not settings:
        raise OptionError("param_grid is empty. Leave it out for the default grid.")
    return settings


def _fitted_kernel(model: Tunable, data: Collection, cache: dict[Hashable, Kernel]) -> Kernel:
    """The model's kernel with its lengthscale fitted, which is done once for each kernel."""
    if not isinstance(data, Distributions):
        raise OptionError(
            "X was computed with one kernel, so kernel_scale cannot vary. Give the bags."
        )
    refuse_views(model.features, "kernel_scale", "Leave it out of the grid.")
    kernel = as_kernel(model.kernel)
    if kernel.identity() not in cache:
        seed = model._checked_options().seed
        cache[kernel.identity()] = fit_space(data, kernel, None, seed=seed).space.kernel
    return cache[kernel.identity()]


def _are_same(first: Setting, second: Setting) -> bool:
    """Whether two settings hold the very same objects, which need not be comparable."""
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)
