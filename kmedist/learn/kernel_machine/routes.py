"""How a kernel machine reads the bags: as embeddings, or as a Gram matrix of the exact kernel."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import BagMatrix, Embeddings
from kmedist.embedding.embed import embed_bags
from kmedist.embedding.pairwise import gram_within
from kmedist.embedding.space_fitting import POOR_ERROR
from kmedist.errors import OptionError, withholding_warnings
from kmedist.kernels.features.feature_map import as_feature_map
from kmedist.kernels.features.nystrom import Nystrom
from kmedist.kernels.features.random_features import RandomFeatures
from kmedist.learn.kernel_machine.exact import ExactMachine, ExactTraining
from kmedist.learn.kernel_machine.on_features import FeatureMachine, FeatureTraining
from kmedist.learn.kernel_machine.training import KernelOptions, SolvedMachine, Training
from kmedist.solvers.trainers import gram_fits
from kmedist.store.generation import Generation

# Rounding moves an embedding by less than this share of its length, even after Nyström's whitening.
_MAX_ROUNDING = 1e-2
_FLOAT64_ROUNDING = 1e-12


def embed_for(bags: Collection, options: KernelOptions) -> Collection:
    """Compute the bags' embeddings, or their Gram matrix if the kernel is to be exact.

    Only a user who asks for it gets the exact kernel, since its model holds training rows. Bags
    stay as they are if their Gram matrix would not fit, and so does a matrix that was given.
    """
    if isinstance(bags, BagMatrix):
        _check_given_matrix(bags, options)
        return bags
    assert isinstance(bags, Distributions)
    shared: dict[str, Any] = {
        "kernel": options.kernel,
        "seed": options.seed,
        "dtype": options.dtype,
    }
    if options.features is not None:
        return _without_rounding(embed_bags(bags, features=options.features, **shared), bags)
    return gram_within(bags, **shared) if gram_fits(len(bags)) else bags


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
        values = embed_bags(bags, features=RandomFeatures(32), dtype="float64").values
    return bool(compute(values.max(axis=0) - values.min(axis=0)).max() < _FLOAT64_ROUNDING)


def require_close_map(bags: Collection, embedded: Collection, options: KernelOptions) -> None:
    """Refuse to learn on a map that "auto" chose for these bags, if it is far from the kernel."""
    was_chosen = options.features == "auto" and isinstance(bags, Distributions)
    if was_chosen and isinstance(embedded, Embeddings) and embedded.error > POOR_ERROR:
        raise OptionError(
            f"No feature map comes close to {embedded.kernel} on this data: the best is "
            f"{embedded.error:.0%} off. Use a wider kernel; or features='exact' (--features "
            "exact), whose model holds training rows; or name a map, such as features='nystrom'."
        )


def for_many_fits(embedded: Collection, options: KernelOptions) -> Collection:
    """Prepare the result of ``embed_for`` for fitting on many subsets of the bags.

    On so few bags that level 2 is exact, one Gram matrix spares each fit a level-2 map of its own.
    """
    level2 = options.level2
    can_share_gram = (
        isinstance(embedded, Embeddings)
        and len(embedded) <= Nystrom().n_components
        and options.solver == "auto"
        and options.level2_features is None
        and level2 is not None
        and level2.works_from_gram
        and level2.has_lengthscale
        # Inner products of means that lie far from the origin would cancel.
        and embedded.kernel.has_lengthscale
        # Inner products of equal embeddings differ by their own rounding.
        and not np.array_equal(*_first_and_last(embedded))
    )
    return gram_within(embedded, dtype="float64") if can_share_gram else embedded


def _check_given_matrix(data: BagMatrix, options: KernelOptions) -> None:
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


@contextmanager
def training(
    source: Collection, embedded: Collection, options: KernelOptions
) -> Iterator[Training]:
    """Hold the training matrix on the workers for the length of a ``with`` block.

    ``embedded`` is from ``embed_for``. ``source`` is the bags, or else ``embedded`` again.
    """
    with ExitStack() as stack:
        if isinstance(embedded, Embeddings):
            yield FeatureTraining(embedded, source, options, stack)
        else:
            yield ExactTraining(embedded, source, options, stack)


def read_solved_machine(stored: Generation) -> SolvedMachine:
    if stored.attributes["route"] == FeatureMachine.route:
        return FeatureMachine.from_store(stored)
    return ExactMachine.from_store(stored)
