"""Cutting a table into cells that are squashed apart: its strata, and halves of those that need many points."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.data.sampling import first_of_each
from kmedist.squashing.sample import StratifiedSample, shared_out

# The cost of choosing points grows with the cube of their number.
MOST_POINTS = 1024


@dataclass(frozen=True, eq=False)
class Cells:
    """Each stratum has a tree: a cell's number, or (column, threshold, tree, tree). ``sizes`` are the cells' points.

    With ``may_repeat``, a cell gets points in proportion to its weight, however few distinct rows it has.
    """

    trees: list[Any]
    sizes: list[int]
    may_repeat: bool

    @classmethod
    def of(
        cls, drawn: StratifiedSample, sizes: np.ndarray, units: np.ndarray, may_repeat: bool = False
    ) -> Self:
        cells = cls([], [], may_repeat)
        for rows, size in zip(members(drawn.strata, len(sizes)), sizes, strict=True):
            cells.trees.append(cells._grown(drawn.x[rows], drawn.weights[rows], int(size), units))
        return cells

    def _grown(self, x: np.ndarray, weights: np.ndarray, size: int, units: np.ndarray) -> Any:
        if size <= MOST_POINTS or not np.ptp(x, axis=0).any():
            self.sizes.append(size)
            return len(self.sizes) - 1
        column = int((x.std(axis=0, dtype=np.float64) * (np.ptp(x, axis=0) > 0) / units).argmax())
        values = x[:, column]
        threshold = min(
            np.quantile(values, 0.5, method="lower"), values[values < values.max()].max()
        )
        sides = [values <= threshold, values > threshold]
        most = np.array(
            [size if self.may_repeat else len(first_of_each(x[side])) for side in sides]
        )
        sizes = shared_out(size, np.array([weights[side].sum() for side in sides]), most)
        halves = [
            self._grown(x[side], weights[side], int(each), units)
            for side, each in zip(sides, sizes, strict=True)
        ]
        return column, threshold, *halves

    def members(self, x: np.ndarray, strata: np.ndarray) -> list[np.ndarray]:
        """The rows of each cell."""
        found = list[np.ndarray]()

        def descend(tree: Any, rows: np.ndarray) -> None:
            if isinstance(tree, int):
                found.append(rows)
            else:
                is_low = x[rows, tree[0]] <= tree[1]
                descend(tree[2], rows[is_low])
                descend(tree[3], rows[~is_low])

        for tree, rows in zip(self.trees, members(strata, len(self.trees)), strict=True):
            descend(tree, rows)
        return found


def members(codes: np.ndarray, count: int) -> list[np.ndarray]:
    if count == 1:
        return [np.arange(len(codes))]
    return np.split(
        np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes, minlength=count))[:-1]
    )
