"""An estimator's checked parameters, as the routes need them."""

from dataclasses import dataclass
from typing import Any

from kmedist.features import FeatureMap
from kmedist.kernels import Kernel


@dataclass(frozen=True)
class RouteOptions:
    """``kernel`` and ``features`` are as the user gave them, since "auto" depends on the data.

    ``centred`` is false where the origin matters. ``level2_scale`` multiplies the fitted level-2 lengthscale.
    """

    kernel: Any
    features: Any
    level2: Kernel | None
    level2_features: FeatureMap | None
    solver: str
    max_iter: int
    seed: int
    dtype: str
    centred: bool = True
    level2_scale: float = 1.0
