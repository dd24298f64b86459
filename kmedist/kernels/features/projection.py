"""The principal components of wide data, on which views and witnesses look for structure.

Among hundreds of columns, a distance is mostly noise, and a pattern that a few dozen columns share
is lost in it. The leading components keep such patterns. No label goes into them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

# Data with fewer columns is not projected.
MIN_PROJECTED_COLUMNS = 32
MAX_COMPONENTS = 64
# Standard scores are clipped here, so that a rare column's few values make no component.
_REACH = 10.0
# Of more columns, only so many are projected: those that vary most. Each column of pure noise
# blurs the components, and data so wide is on one scale, as genes' counts are.
_MAX_COLUMNS = 4096
_MIN_POINTS_PER_COMPONENT = 4
# A component with more of its variance in one point is a copy of that row, and is dropped.
_MAX_POINT_SHARE = 0.5
_MIN_COMPONENTS = 2
# A component with less than this share of the first one's deviation is rounding.
_MIN_DEVIATION_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class Projection:
    """Standardise some ``columns``, clip them, and multiply by (columns, components) ``axes``.

    With the ``offsets`` subtracted, each component has mean 0 and variance 1 on the sample.
    """

    columns: np.ndarray
    center: np.ndarray
    spreads: np.ndarray
    axes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        weights: np.ndarray,
        center: np.ndarray,
        spreads: np.ndarray,
        seed: int,
    ) -> Self | None:
        """Fit to (n, d) points with (n,) weights, given each column's center and spread.

        Return None if the columns or the points are too few to gain by it.
        """
        # Imported here because scikit-learn is slow to import, and workers do not need it.
        from sklearn.utils.extmath import randomized_svd

        count = min(MAX_COMPONENTS, points.shape[1], len(points) // _MIN_POINTS_PER_COMPONENT)
        if points.shape[1] < MIN_PROJECTED_COLUMNS or count < _MIN_COMPONENTS:
            return None
        varying = np.flatnonzero(np.ptp(points, axis=0))
        columns = np.sort(varying[np.argsort(-spreads[varying], kind="stable")[:_MAX_COLUMNS]])
        if len(columns) < _MIN_COMPONENTS:
            return None
        shares = (weights / weights.sum()).astype(np.float32)
        scaled = _standard_scores(points, columns, center[columns], spreads[columns])
        means = shares @ scaled
        scaled -= means
        scaled *= np.sqrt(shares)[:, None]
        scores, deviations, axes = randomized_svd(
            scaled, min(count, len(columns)), n_oversamples=32, random_state=seed % 2**32
        )
        is_real = deviations > _MIN_DEVIATION_SHARE * deviations[0]
        is_real &= np.square(scores).max(axis=0) <= _MAX_POINT_SHARE
        if np.count_nonzero(is_real) < _MIN_COMPONENTS:
            return None
        whitening = (axes[is_real] / deviations[is_real, None]).T
        return cls(columns, center[columns], spreads[columns], whitening, means @ whitening)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self | None:
        """Rebuild it from a feature map's arrays. Return None if they hold no projection."""
        if "projection_axes" not in arrays:
            return None
        names = ("columns", "center", "spreads", "axes", "offsets")
        return cls(*(arrays[f"projection_{name}"] for name in names))

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"projection_{name}": values for name, values in vars(self).items()}

    @property
    def n_components(self) -> int:
        return self.axes.shape[1]

    def __call__(self, points: np.ndarray, count: int | None = None) -> np.ndarray:
        """Project (n, d) points on all the components, or on the first ``count``, in float32."""
        scaled = _standard_scores(points, self.columns, self.center, self.spreads)
        return scaled @ self.axes[:, :count] - self.offsets[:count]


def _standard_scores(
    points: np.ndarray, columns: np.ndarray, center: np.ndarray, spreads: np.ndarray
) -> np.ndarray:
    chosen = points if len(columns) == points.shape[1] else points[:, columns]
    scaled = chosen - center
    scaled /= spreads
    return np.clip(scaled, -_REACH, _REACH, out=scaled).astype(np.float32)
