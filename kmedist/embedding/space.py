"""Settling the space in which collections are compared, from the arguments and the data."""

from typing import Any

from kmedist.data import Collection, Distributions, Embeddings, Gaussians, Gram, as_collection
from kmedist.data.recipes import recipe_of
from kmedist.data.space import Space
from kmedist.embedding.costs import AFFORDABLE_SECONDS, modelled_seconds
from kmedist.embedding.feature_selection import (
    fit_feature_map,
    fit_kernel,
    precision_for,
    sample_points,
)
from kmedist.errors import DataError
from kmedist.features import as_feature_map
from kmedist.kernels import Kernel, Linear, as_kernel


def as_operands(a: Any, b: Any) -> tuple[Collection, Collection | None]:
    first, second = as_collection(a), None if b is None or b is a else as_collection(b)
    if isinstance(first, Gram) or isinstance(second, Gram):
        raise DataError("This is a Gram matrix already. Give bags, Gaussians or embeddings.")
    return first, second


def is_affordable(kernel: Kernel, data: Distributions) -> bool:
    """Whether the exact Gram matrix within a collection exists, and is cheap."""
    has_formula = kernel.has_gaussian_formula or not isinstance(data, Gaussians)
    return has_formula and modelled_seconds(kernel, data, data) <= AFFORDABLE_SECONDS


def exact_space(data: Distributions, kernel: Kernel, seed: int) -> Space:
    return Space(fit_kernel(kernel, *sample_points(data, seed)), None, data.columns, data.n_columns)


def choose_space(
    a: Collection,
    b: Collection | None,
    kernel: Any,
    features: Any,
    like: Any,
    seed: int,
    dtype: str,
) -> Space:
    """What ``like`` or some embeddings have fixed; the rest is fitted on ``b``, so that it agrees with b's own."""
    reference = b or a
    earlier = (
        like
        if like is not None
        else next((each for each in (b, a) if isinstance(each, Embeddings)), None)
    )
    if earlier is not None:
        space = Space.of(earlier)
        space.check_options(kernel, features or "auto")
        if space.features is not None or features in (None, "auto"):
            return space
        kernel, reference = space.kernel, reference.with_columns(space.columns, space.n_columns)
    if not isinstance(reference, Distributions):
        raise DataError("These embeddings are not in the space of like=. Give the bags themselves.")
    wanted = None if features is None else as_feature_map(features)
    kernel = as_kernel(kernel, wanted.kernel if wanted else None)
    if features is None or (
        wanted is None and (isinstance(kernel, Linear) or is_affordable(kernel, reference))
    ):
        return exact_space(reference, kernel, seed)
    if wanted is None or not wanted.is_fitted:
        wanted, _, _ = fit_feature_map(
            reference, kernel, wanted, seed, precision_for(reference, kernel, dtype)
        )
    return Space(wanted.kernel, wanted, reference.columns, reference.n_columns)


def in_space(a: Collection, b: Collection | None, space: Space, like: Any) -> tuple[Any, Any]:
    """Both with the columns, transforms and categories of ``like``, or else of ``b``."""
    recipe = recipe_of(b if like is None else like)
    first, second = (
        data and data.read_as(recipe).with_columns(space.columns, space.n_columns)
        for data in (a, b)
    )
    return first, second
