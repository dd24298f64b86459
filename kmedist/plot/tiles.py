"""Heat maps of points whose positions lie on a grid, as the patches of a slide do."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from scipy.spatial import KDTree

from kmedist.plot.colours import SCORE_COLOURS

# On a grid, at least this share of the points have their nearest neighbour one step along an axis.
# Each piece of tissue may have a grid of its own, and some patches stand alone.
_MIN_SHARE_IN_STEP = 0.5
# Positions may be off by this share of a step, as when they were rounded to whole pixels.
_TOLERANCE = 0.02
_MIN_POINTS = 4
# With more steps than this across, tiles would be too small to see.
_MAX_STEPS = 600
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2


@dataclass(frozen=True, eq=False)
class Grid:
    """(n, 2) ``positions``, whose neighbours lie one ``step`` away along either axis."""

    positions: np.ndarray
    step: float

    @classmethod
    def from_positions(cls, positions: np.ndarray) -> Self | None:
        """Find the grid of (n, 2) positions. Return None if they are scattered, or often repeat."""
        if len(positions) < _MIN_POINTS or not np.isfinite(positions).all():
            return None
        positions = positions.astype(np.float64)
        _, nearest = KDTree(positions).query(positions, k=2)
        across, along = np.sort(np.abs(positions[nearest[:, 1]] - positions[nearest[:, 0]])).T
        step = float(np.quantile(along, 0.25, method="lower"))
        if not step or np.ptp(positions, axis=0).max() > _MAX_STEPS * step:
            return None
        is_in_step = np.maximum(across, np.abs(along - step)) <= _TOLERANCE * step
        return cls(positions, step) if is_in_step.mean() >= _MIN_SHARE_IN_STEP else None

    @property
    def is_compact(self) -> bool:
        """Whether it spreads both ways, as a picture does and a counter beside a code does not."""
        extents = np.ptp(self.positions, axis=0)
        return bool(4 * extents.min() >= extents.max())

    def draw(self, ax: Axes, scores: np.ndarray, scale: Normalize) -> PolyCollection:
        """Draw a square for each point, the strongest in front. As in an image, y runs down."""
        order = np.argsort(np.abs(scale(scores) - 0.5))
        tiles = PolyCollection(
            list(self.positions[order, None] + self.step * _CORNERS),
            array=scores[order],
            cmap=SCORE_COLOURS,
            norm=scale,
            linewidths=0,
            antialiaseds=False,
            rasterized=True,
        )
        ax.add_collection(tiles)
        ax.autoscale_view()
        ax.set_aspect("equal")
        ax.yaxis.set_inverted(True)
        return tiles
