"""The views that are made of distances to landmarks."""

from typing import ClassVar

import numpy as np

from kmedist.kernels.features.nystrom import whitening
from kmedist.kernels.lengthscale import squared_distances
from kmedist.kernels.views.base import View
from kmedist.kernels.views.scalings import FittedArrays, ScaledBlock
from kmedist.loops.landmarks import CLOSENESS_POWER, LEAST_CLOSENESS, NARROW_POWER

# Directions below this share of the largest eigenvalue would only amplify the loop's rounding.
_EIGENVALUE_CUT = 1e-6
# These are added under square roots, which would otherwise be infinitely steep at zero.
_SHARE_FLOOR = 1e-6
_SQUARED_DISTANCE_FLOOR = 0.01


class Shape(View, kind="shape"):
    """Nyström features of the RBF kernel at the median distance."""

    sees = "the overall shape"
    _sums: ClassVar[str] = "wide"
    _power: ClassVar[int] = 1

    def fit(self) -> FittedArrays:
        landmarks = self.landmarks.with_gaussians / self.landmarks.median_distance
        gram = np.exp(-0.5 * self._power * squared_distances(landmarks, landmarks))
        return {f"{self.name}_whitening": whitening(gram, _EIGENVALUE_CUT)}

    @property
    def _whitening(self) -> np.ndarray:
        return self.arrays[f"{self.name}_whitening"]

    @property
    def sum_width(self) -> int:
        return self._whitening.shape[0]

    @property
    def width(self) -> int:
        return self._whitening.shape[1]

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return block.landmark_sums[self._sums]

    def link(self, sums: np.ndarray) -> np.ndarray:
        return sums @ self._whitening

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        return gradients @ self._whitening.T


class Detail(Shape, kind="detail"):
    """Nyström features of the RBF kernel at 0.41 median distances."""

    sees = "the finer shape"
    _sums = "narrow"
    _power = NARROW_POWER


class Shares(View, kind="shares"):
    """The root of the weight near each landmark, so that distances are Hellinger's."""

    sees = "the sizes of populations, small ones too"

    @property
    def sum_width(self) -> int:
        return len(self.landmarks.points)

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return block.landmark_sums["shares"]

    def link(self, sums: np.ndarray) -> np.ndarray:
        return np.sqrt(sums + _SHARE_FLOOR)

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        return gradients / (2 * self.link(sums))


class Presence(View, kind="presence"):
    """A soft distance from each landmark to the bag's nearest point: a power mean of distances."""

    sees = "whether any point lies near a place: rare points and outlines"

    @property
    def sum_width(self) -> int:
        return len(self.landmarks.points)

    @property
    def _scale(self) -> float:
        return self.landmarks.spacing / self.landmarks.median_distance / self.width**0.5

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return block.landmark_sums["closeness"]

    @staticmethod
    def _power_mean(sums: np.ndarray) -> np.ndarray:
        """1 + the squared soft distance. Three square roots are quicker than one eighth root."""
        return 1 / np.sqrt(np.sqrt(np.sqrt(np.clip(sums, LEAST_CLOSENESS, 1))))

    def link(self, sums: np.ndarray) -> np.ndarray:
        return self._scale * np.sqrt(self._power_mean(sums) - (1 - _SQUARED_DISTANCE_FLOOR))

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        by_power_mean = gradients * self._scale**2 / (2 * self.link(sums))
        slopes = -self._power_mean(sums) / (CLOSENESS_POWER * np.maximum(sums, LEAST_CLOSENESS))
        return by_power_mean * slopes
