"""A search's grid: its default, and its candidates, gathered by the embeddings that they share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from kmedist.data import Collection, Distributions
from kmedist.data.matrices import Gram
from kmedist.embedding.space_fitting import asks_for_views, fit_space, refuse_views
from kmedist.errors import OptionError, check_positive
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import as_feature_map
from kmedist.kernels.features.feature_map import is_exact
from kmedist.kernels.level2 import as_level2
from kmedist.learn.kernel_machine.c_path import CLike
from kmedist.learn.kernel_machine.learner import KernelMachine
from kmedist.learn.kernel_smm import KernelSMM

# Values of an estimator's parameters, by name.
Setting = dict[str, Any]
# Values to try for each parameter, or several such grids.
GridLike = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Sequence[Any]]]

# The names in a grid that multiply a lengthscale, and are not parameters of the estimator.
SCALES = ("kernel_scale", "level2_scale")
# The first of equals wins, so the automatic value leads.
_KERNEL_SCALES = [1.0, 0.5, 2.0, 0.25]
_LEVEL2_SCALES = [1.0, 0.5, 2.0]


@dataclass(eq=False)
class Candidate:
    """A setting of all but C, with the values of C to try and the place of each in the grid."""

    params: Setting
    model: KernelSMM
    c_places: list[tuple[CLike, int]]

    @cached_property
    def learner(self) -> KernelMachine:
        """The model's learner, with the candidate's ``level2_scale``."""
        learner = self.model.learner()
        level2 = learner.options.level2
        scale = self.params.get("level2_scale", 1.0)
        if scale != 1 and (level2 is None or not level2.has_lengthscale):
            raise OptionError(
                f"level2={self.model.level2!r} has no lengthscale for level2_scale. "
                "Give it a grid of its own."
            )
        return replace(learner, options=replace(learner.options, level2_scale=scale))

    def space_key(self) -> Hashable:
        """Gather all that the embeddings depend on. Candidates with one key share theirs."""
        options = self.learner.options
        kernel = options.kernel if isinstance(options.kernel, str) else options.kernel.identity()
        return kernel, options.features, options.dtype, str(self.model.random_state)


def default_grid(estimator: KernelSMM, data: Collection) -> GridLike:
    """List multiples of each lengthscale that can still vary, and a linear level 2."""
    shared: Setting = {}
    has_scale = isinstance(data, Distributions) and as_kernel(estimator.kernel).has_lengthscale
    if has_scale and not _has_fitted_map(estimator) and not asks_for_views(estimator.features):
        shared["kernel_scale"] = _KERNEL_SCALES
    level2 = as_level2(estimator.level2)
    has_level2_scale = level2 is not None and level2.works_from_gram and level2.has_lengthscale
    is_level2_applied = isinstance(data, Gram) and data.level2 is not None
    if not has_level2_scale or is_level2_applied:
        return [shared]
    grids = [shared | {"level2_scale": _LEVEL2_SCALES}]
    if estimator.level2_features == "auto":
        grids.append(shared | {"level2": [None]})
    return grids


def _has_fitted_map(estimator: KernelSMM) -> bool:
    if is_exact(estimator.features):
        return False
    features = as_feature_map(estimator.features)
    return features is not None and features.is_fitted


def candidates_by_space(
    estimator: KernelSMM, grid: GridLike, data: Collection
) -> list[list[Candidate]]:
    """List a grid's candidates, in a list for each set of embeddings that they need."""
    spaces: dict[Hashable, list[Candidate]] = {}
    for candidate in _candidates(estimator, grid, data):
        spaces.setdefault(candidate.space_key(), []).append(candidate)
    return list(spaces.values())


def _candidates(estimator: KernelSMM, grid: GridLike, data: Collection) -> list[Candidate]:
    """Check a grid's settings, and merge those that differ only in C."""
    candidates: list[Candidate] = []
    fitted_kernels: dict[Hashable, Kernel] = {}
    for place, setting in enumerate(_settings(grid)):
        model = clone(estimator).set_params(
            **{name: value for name, value in setting.items() if name not in SCALES}
        )
        model.learner()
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


def _fitted_kernel(model: KernelSMM, data: Collection, cache: dict[Hashable, Kernel]) -> Kernel:
    """Fit the lengthscale of the model's kernel, which is done once for each kernel."""
    if not isinstance(data, Distributions):
        raise OptionError(
            "X was computed with one kernel, so kernel_scale cannot vary. Give the bags."
        )
    refuse_views(model.features, "kernel_scale", "Leave it out of the grid.")
    kernel = as_kernel(model.kernel)
    if kernel.identity() not in cache:
        seed = model.objective().seed
        cache[kernel.identity()] = fit_space(data, kernel, None, seed=seed).space.kernel
    return cache[kernel.identity()]


def _are_same(first: Setting, second: Setting) -> bool:
    """Say whether two settings hold the very same objects, which need not be comparable."""
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)
