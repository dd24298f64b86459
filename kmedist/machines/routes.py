"""Choosing between explicit features and the exact kernel."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from kmedist.data import Collection, Distributions, Embeddings, Gram
from kmedist.data.bag_matrix import BagMatrix
from kmedist.embedding.embed import embed
from kmedist.embedding.gram import gram
from kmedist.embedding.space import fit_space, is_affordable
from kmedist.errors import OptionError
from kmedist.features import Nystrom, as_feature_map
from kmedist.kernels import DotProduct, Scaled, Stationary, as_kernel
from kmedist.machines.exact import ExactMachine
from kmedist.machines.features import FeatureMachine
from kmedist.machines.options import RouteOptions
from kmedist.solvers.trainers import LIBSVM_MOST_ROWS, Trainer, gram_fits
from kmedist.store.generation import Generation

Machine = FeatureMachine | ExactMachine


def represent(data: Collection, options: RouteOptions) -> Collection:
    """Embeddings or a Gram matrix; or the data as it is, if it is to be exact and its Gram matrix would not fit."""
    if isinstance(data, BagMatrix):
        _check_carried(data, options)
        return data
    assert isinstance(data, Distributions)
    kernel, features = options.kernel, options.features
    if isinstance(features, str) and features == "auto":
        kernel = as_kernel(kernel)
        if _could_be_exact(data, options):
            fitted = fit_space(data, kernel, "auto", seed=options.seed, dtype=options.dtype)
            kernel = fitted.space.kernel
            features = fitted.space.features if fitted.error.is_negligible else None
    if features is not None:
        return embed(
            data, kernel=kernel, features=features, random_state=options.seed, dtype=options.dtype
        )
    return (
        gram(data, kernel=kernel, random_state=options.seed, dtype=options.dtype)
        if gram_fits(len(data))
        else data
    )


def for_many_fits(data: Collection, options: RouteOptions) -> Collection:
    """``represent``; but on so few bags that level 2 is exact, one Gram matrix spares each fit a map of its own."""
    represented = represent(data, options)
    is_plain = (
        options.solver == "auto"
        and options.level2_features is None
        and isinstance(options.level2, Stationary)
    )
    if is_plain and isinstance(represented, Embeddings) and len(data) <= Nystrom().n_components:
        # Inner products of means that lie far from the origin would cancel.
        return (
            gram(represented, dtype="float64")
            if isinstance(represented.kernel, Scaled)
            else represented
        )
    return represented


def _could_be_exact(data: Distributions, options: RouteOptions) -> bool:
    return (
        options.level2_features is None
        and isinstance(options.level2, Stationary | DotProduct | None)
        and len(data) <= LIBSVM_MOST_ROWS
        and gram_fits(len(data))
        and is_affordable(as_kernel(options.kernel), data)
    )


def _check_carried(data: BagMatrix, options: RouteOptions) -> None:
    data.space.check_options(options.kernel, options.features or "auto")
    if options.features != "auto" and (options.features is None) != (data.features is None):
        wanted = (
            "the exact kernel" if options.features is None else as_feature_map(options.features)
        )
        raise OptionError(
            f"features asks for {wanted}, but X is {data}. Leave it at 'auto', or give the bags."
        )
    check_precision(data, options.dtype)


def check_precision(data: BagMatrix, dtype: str) -> None:
    if dtype == "float64" and data.values.dtype != np.float64:
        raise OptionError("dtype is 'float64', but X was computed in float32. Compute it again.")


def training(
    data: Collection,
    weights: np.ndarray,
    options: RouteOptions,
    represented: Collection | None = None,
) -> AbstractContextManager[tuple[Any, Trainer]]:
    """A machine that lacks only its coefficients, and a trainer to find them. ``represented`` saves a step."""
    represented = (
        represent(data, options) if represented is None else represented.with_table(data.table)
    )
    if isinstance(represented, Embeddings):
        return FeatureMachine.training(represented, weights, options)
    bags = data if isinstance(data, Distributions) else None
    return ExactMachine.training(
        represented if isinstance(represented, Gram) else None, bags, options
    )


def machine_from_store(stored: Generation) -> Machine:
    kind = FeatureMachine if stored.attributes["route"] == FeatureMachine.route else ExactMachine
    return kind.from_store(stored)
