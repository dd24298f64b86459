"""An estimator's checked parameters, as the routes need them."""

from dataclasses import dataclass

from kmedist.kernels import Kernel
from kmedist.kernels.features import FeatureMap
from kmedist.typing import FeaturesLike, KernelLike


@dataclass(frozen=True)
class RouteOptions:
    """The parameters that decide how a machine is represented and trained.

    ``kernel`` and ``features`` are as the user gave them, since "auto" depends on the data.
    ``centred`` is false where the origin matters. ``level2_scale`` multiplies the fitted level-2
    lengthscale.
    """

    kernel: KernelLike
    features: "FeaturesLike | None"
    level2: Kernel | None
    level2_features: FeatureMap | None
    solver: str
    max_iter: int
    seed: int
    dtype: str
    centred: bool = True
    level2_scale: float = 1.0
