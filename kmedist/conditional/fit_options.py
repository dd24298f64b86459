"""The settings of a conditional fit, and what "auto" means for its features and its kernels."""

from dataclasses import dataclass

import numpy as np

from kmedist.kernels import RBF, Kernel, Laplacian, LaplacianL1, Linear, as_kernel
from kmedist.kernels.features import FeatureMap, Nystrom, as_feature_map
from kmedist.kernels.features.feature_map import is_exact
from kmedist.kernels.memory import require_memory
from kmedist.typing import FeaturesLike, KernelLike

# The most rows that are fitted in memory, under "auto" and under a given feature map.
_MAX_ROWS_IN_MEMORY = 2048
_MAX_ROWS_IN_MEMORY_WITH_MAP = 4096
# Pairs of (work, floor). Each allows as many landmarks as keep rows × landmarks² within the work,
# but no fewer than the floor. The smaller allowance holds.
_WORK = ((5e10, 1280), (2.5e11, 512))
_MAX_LANDMARKS = 2048
# Landmarks are not the rows themselves, so it takes more of them to span as much.
_LANDMARKS_PER_ROW = 2
_MIN_LANDMARKS = 128
# A table up to this width may get the L1 kernel, and neighbours.
MAX_NARROW_COLUMNS = 32
# Diagonalising holds about this many square matrices at once.
_SQUARES_HELD = 6


@dataclass(frozen=True)
class FitOptions:
    """The estimator's parameters, checked and settled for the data at hand."""

    # None is the exact kernel.
    features: FeatureMap | None
    # Whether the rows are few enough to be held in memory, and each be left out in turn.
    is_in_memory: bool
    are_features_automatic: bool
    # Whether a large model is corrected by its queries' neighbours, should that help.
    tries_neighbours: bool
    # Each of these three is None if it is to be chosen. The regularization is ε.
    regularization: float | None
    detrend: bool | None
    bandwidths: list[float] | None
    normalize: bool
    calibrate: bool
    seed: int
    dtype: str
    # Whether the rows are the embeddings of bags, whose columns share one lengthscale.
    are_embeddings: bool
    # Whether they are embeddings under a kernel with a lengthscale, so have a norm of at most 1.
    # Views count as such, since most of them are bounded too.
    are_bounded: bool


def is_auto(value: object) -> bool:
    """Say whether a parameter, which may be an array, was left at "auto"."""
    return isinstance(value, str) and value == "auto"


def max_landmarks(n_rows: int) -> int:
    """Give the number of landmarks beyond which a table of so many rows gains nothing."""
    return max(_LANDMARKS_PER_ROW * n_rows, _MIN_LANDMARKS)


def choose_features(features: "FeaturesLike | None", n_rows: int) -> tuple[FeatureMap | None, bool]:
    """Settle the feature map for so many rows, and say whether to fit them in memory.

    The map is None for the exact kernel. A choice whose matrices would not fit in memory is
    refused.
    """
    if is_auto(features) and n_rows <= _MAX_ROWS_IN_MEMORY:
        return Nystrom(min(max_landmarks(n_rows), _MAX_LANDMARKS)), True
    if is_exact(features):
        purpose = f"The exact kernel on {n_rows:,} rows"
        require_memory(_SQUARES_HELD * 8 * n_rows**2, purpose, "Leave the features at 'auto'.")
        return None, True
    is_in_memory = not is_auto(features) and n_rows <= _MAX_ROWS_IN_MEMORY_WITH_MAP
    if is_auto(features):
        counts = [np.clip((work / n_rows) ** 0.5, least, _MAX_LANDMARKS) for work, least in _WORK]
        features = Nystrom(int(min(counts)) // 64 * 64)
    feature_map = as_feature_map(features)
    assert feature_map is not None
    width = feature_map.n_components
    if feature_map.uses_landmarks and not feature_map.is_fitted:
        width = min(width, max_landmarks(n_rows))
    remedy = "Ask for fewer features, or leave them at 'auto'."
    require_memory(_SQUARES_HELD * 8 * width**2, f"A fit on {width:,} features", remedy)
    return feature_map, is_in_memory


def candidate_kernels(
    kernel: "KernelLike | None", options: FitOptions, n_columns: int
) -> list[Kernel]:
    """List the kernels between rows that a fit compares: one, unless it is "auto"."""
    features = options.features
    if features is not None and features.is_fitted:
        return [as_kernel(kernel, features.kernel)]
    if kernel is None and options.are_embeddings:
        return [Linear()]
    if not is_auto(kernel):
        return [as_kernel(kernel)]
    kernels: list[Kernel] = [RBF(), Laplacian()]
    is_narrow_table = not options.are_embeddings and 1 < n_columns <= MAX_NARROW_COLUMNS
    needs_spectrum = features is not None and features.needs_spectrum
    if is_narrow_table and not needs_spectrum:
        kernels.append(LaplacianL1())
    return kernels
