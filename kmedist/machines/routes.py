"""Choosing between explicit features and the exact kernel."""

from contextlib import AbstractContextManager
from typing import TypeAlias

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions, Embeddings, Gram
from kmedist.data.matrices import BagMatrix
from kmedist.embedding.embed import embed
from kmedist.embedding.pairwise import gram
from kmedist.embedding.space_fitting import POOR_ERROR
from kmedist.errors import OptionError, withholding_warnings
from kmedist.kernels.features import Nystrom, RandomFeatures, as_feature_map
from kmedist.machines.exact import ExactMachine
from kmedist.machines.features import FeatureMachine
from kmedist.machines.options import RouteOptions
from kmedist.solvers.trainers import Trainer, gram_fits
from kmedist.store.generation import Generation

Machine: TypeAlias = FeatureMachine | ExactMachine

# Rounding moves an embedding by less than this share of its length, even after Nyström's whitening.
_MAX_ROUNDING = 1e-2
_FLOAT64_ROUNDING = 1e-12


def represent(data: Collection, options: RouteOptions) -> Collection:
    """The data as a machine is trained on it: embeddings, or a Gram matrix.

    Only a user who asks for it gets the exact kernel, since its model holds training rows.
    Bags stay as they are if the kernel is to be exact and their Gram matrix would not fit.
    """
    if isinstance(data, BagMatrix):
        _check_carried(data, options)
        return data
    assert isinstance(data, Distributions)
    kernel = options.kernel
    features = options.features
    if features is not None:
        embeddings = embed(
            data, kernel=kernel, features=features, random_state=options.seed, dtype=options.dtype
        )
        return _without_rounding(embeddings, data)
    if gram_fits(len(data)):
        return gram(data, kernel=kernel, random_state=options.seed, dtype=options.dtype)
    return data


def _without_rounding(embeddings: Embeddings, bags: Distributions) -> Embeddings:
    """Give bags that all hold the same values one embedding.

    Theirs differ by rounding, which follows the order of their rows, and a machine would learn it.
    """
    if not isinstance(bags, Bags) or not embeddings.is_cheap_to_read:
        return embeddings
    first, last = _first_and_last(embeddings)
    length = max(1.0, float(np.linalg.norm(first)))
    is_close = np.linalg.norm(first - last) <= _MAX_ROUNDING * length
    if not (is_close and _are_copies(bags[np.array([0, len(bags) - 1])]) and _are_copies(bags)):
        return embeddings
    return embeddings[np.zeros(len(bags), np.int64)].with_table(embeddings.table)


def _first_and_last(embeddings: Embeddings) -> np.ndarray:
    return compute(embeddings.values[np.array([0, len(embeddings) - 1])])


def _are_copies(bags: Bags) -> bool:
    """Tell whether bags are one distribution, by a few features that are free of such rounding."""
    with withholding_warnings():
        values = embed(bags, features=RandomFeatures(32), dtype="float64").values
    return bool(compute(values.max(axis=0) - values.min(axis=0)).max() < _FLOAT64_ROUNDING)


def require_close_map(data: Collection, represented: Collection, options: RouteOptions) -> None:
    """Refuse to learn on a map that "auto" chose for these bags, if it is far from the kernel."""
    was_chosen = options.features == "auto" and isinstance(data, Distributions)
    if was_chosen and isinstance(represented, Embeddings) and represented.error > POOR_ERROR:
        raise OptionError(
            f"No feature map comes close to {represented.kernel} on this data: the best is "
            f"{represented.error:.0%} off. Use a wider kernel; or features='exact' (--features "
            "exact), whose model holds training rows; or name a map, such as features='nystrom'."
        )


def for_many_fits(data: Collection, options: RouteOptions) -> Collection:
    """The data as ``represent`` gives it, for fitting on many subsets.

    On so few bags that level 2 is exact, one Gram matrix spares each fit a level-2 map of its own.
    """
    represented = represent(data, options)
    require_close_map(data, represented, options)
    level2 = options.level2
    can_share_gram = (
        isinstance(represented, Embeddings)
        and len(data) <= Nystrom().n_components
        and options.solver == "auto"
        and options.level2_features is None
        and level2 is not None
        and level2.works_from_gram
        and level2.has_lengthscale
        # Inner products of means that lie far from the origin would cancel.
        and represented.kernel.has_lengthscale
        # Inner products of equal embeddings differ by their own rounding.
        and not np.array_equal(*_first_and_last(represented))
    )
    return gram(represented, dtype="float64") if can_share_gram else represented


def _check_carried(data: BagMatrix, options: RouteOptions) -> None:
    """Refuse options that conflict with the space in which X was computed."""
    features = options.features
    data.space.check_options(options.kernel, features or "auto")
    if features != "auto" and (features is None) != (data.features is None):
        wanted = "the exact kernel" if features is None else as_feature_map(features)
        raise OptionError(
            f"features asks for {wanted}, but X is {data}. Leave it at 'auto', or give the bags."
        )
    check_precision(data, options.dtype)


def check_precision(data: BagMatrix, dtype: str) -> None:
    """Refuse a matrix that is less precise than ``dtype``."""
    if dtype == "float64" and data.values.dtype != np.float64:
        raise OptionError("dtype is 'float64', but X was computed in float32. Compute it again.")


def training(
    data: Collection, weights: np.ndarray, options: RouteOptions, represented: Collection
) -> AbstractContextManager[tuple[Machine, Trainer]]:
    """A machine that lacks only its coefficients, and a trainer to find them.

    ``represented`` is the result of ``represent``.
    """
    represented = represented.with_table(data.table)
    if isinstance(represented, Embeddings):
        return FeatureMachine.training(represented, data, weights, options)
    matrix = represented if isinstance(represented, Gram) else None
    bags = data if isinstance(data, Distributions) else None
    return ExactMachine.training(matrix, bags, options)


def machine_from_store(stored: Generation) -> Machine:
    if stored.attributes["route"] == FeatureMachine.route:
        return FeatureMachine.from_store(stored)
    return ExactMachine.from_store(stored)
