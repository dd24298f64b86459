"""Fourier sums of large bags with few columns, by spreading their points on a grid first.

Each point is shared among the nearest nodes by a B-spline. The nodes' Fourier sums are then the
points' times the spline's own transform, which is divided out. What is left is aliasing, and the
grid is fine enough to keep that below float32's rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

from kmedist.loops.jit import inlined, loop
from kmedist.loops.simd import fma, full, lanes, load, store
from kmedist.loops.tiles import BlockArrays, loop_input

MAX_COLUMNS = 3
# The nodes that a point reaches along each column.
_ORDER = 8
# In radians of the highest frequency. Its aliasing is (step / (2π − step))^order, or 6e-7.
_STEP = 0.9
# Spreading a point costs about as much as this many frequencies, by the number of columns.
_SPREADING_COST = {1: 32, 2: 64, 3: 256}
# A bag is binned if that would save this share of its work.
_MIN_SAVING = 0.3
_FEWEST_ROWS = 512
_MAX_NODES = 2**18
_PROBES = 512

# Takes bags, a centre and a scale, and gives their cosine and then their sine sums.
FourierSums = Callable[[BlockArrays, np.ndarray, np.ndarray], np.ndarray]


def _spline_coefficients() -> np.ndarray:
    """Each node's share as a polynomial in a point's place in its cell, as (powers, nodes)."""
    shares = [
        sum(
            (-1) ** k
            * math.comb(_ORDER, k)
            * Polynomial([_ORDER - 1 - node - k, 1]) ** (_ORDER - 1)
            for k in range(_ORDER - node)
        ).coef  # type: ignore[union-attr]
        for node in range(_ORDER)
    ]
    return np.ascontiguousarray(np.transpose(shares)[::-1]) / math.factorial(_ORDER - 1)


_SPLINE = _spline_coefficients()


@dataclass(frozen=True, eq=False)
class _Grid:
    """``shape`` nodes, ``steps`` lengthscales apart. The first is ``low`` steps from the centre."""

    steps: np.ndarray
    low: np.ndarray
    shape: np.ndarray

    @classmethod
    def around(cls, scaled: np.ndarray, steps: np.ndarray) -> "_Grid":
        """A grid that holds nearly all of the points that these are a sample of."""
        low, high = np.quantile(np.clip(scaled / steps, -1e9, 1e9), [0.01, 0.99], axis=0)
        margin = (high - low) / 4 + _ORDER / 2
        low = np.floor(low - margin)
        return cls(steps, low, np.ceil(high + margin) + 1 - low)

    def places(self, nodes: np.ndarray) -> np.ndarray:
        """Where nodes with these flat indices lie, in lengthscales from the centre."""
        indices = np.unravel_index(nodes, tuple(self.shape.astype(np.int64)))
        return (np.stack(indices, axis=1) + self.low) * self.steps


def binned_fourier_sums(
    direct: FourierSums,
    bags: BlockArrays,
    center: np.ndarray,
    scale: np.ndarray,
    frequencies: np.ndarray,
) -> np.ndarray:
    """What ``direct`` gives. Large bags go through a grid, but for their points that lie off it."""
    points, weights, offsets = bags
    d = points.shape[1]
    sizes = np.diff(offsets)
    saving = 1 - _MIN_SAVING - _SPREADING_COST[d] / len(frequencies)
    if saving * sizes.max(initial=0) < _FEWEST_ROWS:
        return direct(bags, center, scale)
    with np.errstate(over="ignore"):
        probes = (points[:: len(points) // _PROBES + 1] - center) * scale
        grid = _Grid.around(probes, _STEP / np.maximum(np.abs(frequencies).max(axis=0), 1e-3))
    is_binned = saving * sizes >= max(grid.shape.prod(), _FEWEST_ROWS)
    if grid.shape.prod() > _MAX_NODES or not is_binned.any():
        return direct(bags, center, scale)

    binned = np.flatnonzero(is_binned)
    masses = np.zeros((len(binned), int(grid.shape.prod())))
    is_left = np.repeat(~is_binned, sizes)
    # A point's nodes lie on both sides of it.
    first_cell = grid.low + (_ORDER / 2 - 1)
    _spread(
        loop_input(points),
        loop_input(weights, np.float64),
        np.stack([offsets[binned], offsets[binned + 1]], axis=1).astype(np.int64),
        np.stack([center, scale / grid.steps, first_cell]),
        grid.shape.astype(np.int64),
        _SPLINE,
        masses,
        is_left,
    )
    left = np.flatnonzero(is_left)
    left_bags = (points[left], weights[left], np.searchsorted(left, offsets))
    sums = _sums_with_empty_bags(direct, left_bags, center, scale, 2 * len(frequencies))

    owners, nodes = np.nonzero(masses)
    node_offsets = np.searchsorted(owners, np.arange(len(binned) + 1))
    node_bags = (grid.places(nodes), masses[owners, nodes], node_offsets)
    node_sums = _sums_with_empty_bags(direct, node_bags, np.zeros(d), np.ones(d), sums.shape[1])
    transform = np.prod(np.sinc(frequencies * grid.steps / (2 * np.pi)) ** _ORDER, axis=1)
    sums[binned] += node_sums / np.tile(transform, 2)
    return sums


def _sums_with_empty_bags(
    direct: FourierSums, bags: BlockArrays, center: np.ndarray, scale: np.ndarray, width: int
) -> np.ndarray:
    points, weights, offsets = bags
    sums = np.zeros((len(offsets) - 1, width), np.float32)
    if len(points):
        sums[np.diff(offsets) > 0] = direct((points, weights, np.unique(offsets)), center, scale)
    return sums


@inlined
def _write_shares(spline: np.ndarray, fraction: float, shares: np.ndarray, column: int) -> None:
    for lane in range(0, _ORDER, lanes(spline)):
        value = load(spline, lane)
        for power in range(1, _ORDER):
            value = fma(value, full(spline, fraction), load(spline, power * _ORDER + lane))
        store(shares, column * _ORDER + lane, value)


@inlined
def _add_line(grid: np.ndarray, first: int, weight: float, shares: np.ndarray, column: int) -> None:
    """Add a weight to a run of nodes along the last column."""
    for lane in range(0, _ORDER, lanes(grid)):
        line = load(shares, column * _ORDER + lane)
        store(grid, first + lane, fma(full(grid, weight), line, load(grid, first + lane)))


@loop
def _spread(
    points: np.ndarray,
    weights: np.ndarray,
    spans: np.ndarray,
    frame: np.ndarray,
    shape: np.ndarray,
    spline: np.ndarray,
    masses: np.ndarray,
    is_left: np.ndarray,
) -> None:
    """Spread each span of rows on its row of ``masses``, and mark the rows that lie off the grid.

    ``frame`` has the centre, the factors that give steps, and the start of the first cell in steps.
    """
    d = points.shape[1]
    shares = np.zeros((d, _ORDER))
    for bag in range(len(spans)):
        grid = masses[bag]
        for row in range(spans[bag, 0], spans[bag, 1]):
            first = 0
            for k in range(d):
                place = (points[row, k] - frame[0, k]) * frame[1, k] - frame[2, k]
                if not 0 <= place < shape[k] - (_ORDER - 1):
                    is_left[row] = True
                    break
                cell = np.int64(place)
                _write_shares(spline, place - cell, shares, k)
                first = first * shape[k] + cell
            if is_left[row]:
                continue
            if d == 1:
                _add_line(grid, first, weights[row], shares, 0)
            elif d == 2:
                for i in range(_ORDER):
                    _add_line(grid, first + i * shape[1], weights[row] * shares[0, i], shares, 1)
            else:
                for i in range(_ORDER):
                    for j in range(_ORDER):
                        weight = weights[row] * shares[0, i] * shares[1, j]
                        _add_line(grid, first + (i * shape[1] + j) * shape[2], weight, shares, 2)
