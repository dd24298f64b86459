"""A search's grid: its default, and its candidates, gathered by the embeddings that they can share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from kmedist.data import Collection, Distributions
from kmedist.embedding.space import exact_space
from kmedist.errors import OptionError, check_positive
from kmedist.features import as_feature_map
from kmedist.kernels import DotProduct, Scaled, Stationary, as_kernel
from kmedist.kernels.level2 import as_level2
from kmedist.machines.options import RouteOptions
from kmedist.models.smm import SupportMeasureMachine

# The first of equals wins, so the automatic value leads.
_KERNEL_SCALES, _LEVEL2_SCALES = [1.0, 0.5, 2.0, 0.25], [1.0, 0.5, 2.0]
SCALES = ("kernel_scale", "level2_scale")


@dataclass(eq=False)
class Candidate:
    """A setting of all but C. ``costs`` maps each value of C to its place in the grid."""

    params: dict[str, Any]
    model: SupportMeasureMachine
    costs: list[tuple[Any, int]]

    @cached_property
    def options(self) -> RouteOptions:
        options, scale = self.model._checked_options(), self.params.get("level2_scale", 1.0)
        if scale != 1 and not isinstance(options.level2, Scaled):
            raise OptionError(
                f"level2={self.model.level2!r} has no lengthscale for level2_scale. Give it a grid of its own."
            )
        return replace(options, level2_scale=scale)

    def space_key(self) -> tuple[Any, ...]:
        """All that ``represent`` depends on."""
        options = self.options
        kernel = options.kernel if isinstance(options.kernel, str) else options.kernel.identity()
        can_be_exact = options.level2_features is None and isinstance(
            options.level2, Stationary | DotProduct | None
        )
        return kernel, options.features, options.dtype, str(self.model.random_state), can_be_exact


def default_grid(estimator: SupportMeasureMachine, data: Collection) -> list[dict[str, Any]]:
    has_scale = isinstance(data, Distributions) and isinstance(as_kernel(estimator.kernel), Scaled)
    shared = (
        {"kernel_scale": _KERNEL_SCALES} if has_scale and not _has_fitted_map(estimator) else {}
    )
    if (
        not isinstance(as_level2(estimator.level2), Stationary)
        or getattr(data, "level2", None) is not None
    ):
        return [shared]
    linear = [shared | {"level2": [None]}] if estimator.level2_features == "auto" else []
    return [shared | {"level2_scale": _LEVEL2_SCALES}, *linear]


def _has_fitted_map(estimator: SupportMeasureMachine) -> bool:
    return estimator.features is not None and getattr(
        as_feature_map(estimator.features), "is_fitted", False
    )


def candidates_by_space(
    estimator: SupportMeasureMachine, grid: Any, data: Collection
) -> list[list[Candidate]]:
    try:
        settings = list(ParameterGrid(grid))
    except (TypeError, ValueError) as error:
        raise OptionError(f"param_grid must map names to lists of values: {error}") from error
    if not settings:
        raise OptionError("param_grid is empty. Leave it out for the default grid.")
    candidates, fitted = list[Candidate](), dict[str, Any]()
    for place, setting in enumerate(settings):
        model = clone(estimator).set_params(
            **{name: value for name, value in setting.items() if name not in SCALES}
        )
        model._checked_options()
        params = {name: value for name, value in setting.items() if name != "C"}
        for name in params.keys() & set(SCALES):
            check_positive(name, params[name])
        if same := next((each for each in candidates if _are_same(each.params, params)), None):
            same.costs.append((model.C, place))
            continue
        if "kernel_scale" in params:
            if not isinstance(data, Distributions):
                raise OptionError(
                    "X was computed with one kernel, so kernel_scale cannot vary. Give the bags."
                )
            kernel = as_kernel(model.kernel)
            if kernel.identity() not in fitted:
                fitted[kernel.identity()] = exact_space(
                    data, kernel, model._checked_options().seed
                ).kernel
            model.kernel = fitted[kernel.identity()].rescaled(params["kernel_scale"])
        candidates.append(Candidate(params, model, [(model.C, place)]))
    spaces: dict[tuple[Any, ...], list[Candidate]] = {}
    for candidate in candidates:
        spaces.setdefault(candidate.space_key(), []).append(candidate)
    return list(spaces.values())


def _are_same(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return a.keys() == b.keys() and all(a[name] is b[name] for name in a)
