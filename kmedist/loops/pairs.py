"""Weighted sums of a kernel over all pairs of points, for each pair of bags."""

from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from kmedist.loops import small
from kmedist.loops.gaussian_pairs import sum_equal_rows
from kmedist.loops.jit import loop, reduction
from kmedist.loops.simd import (
    Vector,
    broadcast,
    exp2,
    floor_exponent,
    fma,
    full,
    lanes,
    load,
    sqrt,
    store,
)
from kmedist.loops.tiles import (
    BlockArrays,
    LoopScratch,
    TilePlan,
    fill_tile,
    loop_input,
    pack_panels,
    plan_tiles,
    products,
    repeated,
    squared_distances,
    workspace,
)

# The Matérn profiles take the distance times √(2ν).
GAUSSIAN, MATERN_12, MATERN_32, MATERN_52, _POLYNOMIAL = range(5)


_STRIP_COLUMNS = 1024
# Products take half the time of differences, but cancel. They are used for the Gaussian profile on
# rows whose exponent of two at the centre is within this, which keeps its error near 1e-6.
_PRODUCT_REACH = 12.0
# ``sum_equal_rows`` also needs the columns' exponents within this, and segments of so many rows.
_COLUMN_REACH = 40.0
_FEWEST_EQUAL_ROWS = 8
_LN2 = float(np.log(2))


# Up to ``_STRIP_COLUMNS`` points of the right side: their panels; their terms, which are −½ of
# their squared norms; their weights; those times the Gaussian at the centre, unless any is out of
# reach; their bags' offsets within the strip; and the number of the first of those bags.
Strip = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]


def nanoseconds_per_pair(n_columns: int) -> float:
    """A fixed model of one core's time in these loops for a pair of points, in float32."""
    return 0.35 + n_columns / 40


class PairLoop:
    """The right side of the sums, laid out once for any number of left sides.

    Each side is (points, weights, offsets). ``form`` is a profile and a degree. ``rates`` multiply
    distances, or are added to products, and set the precision.
    """

    def __init__(
        self,
        right: BlockArrays,
        center: np.ndarray,
        column_factors: np.ndarray,
        form: tuple[int, int],
        rates: np.ndarray,
    ) -> None:
        self._right = right
        self._center = center
        self._factors = column_factors
        self._form = form
        self._rates = rates

    @cached_property
    def _strips(self) -> list[Strip]:
        return [
            _strip(self._right, start, self._center, self._factors, self._rates)
            for start in range(0, len(self._right[0]), _STRIP_COLUMNS)
        ]

    @cached_property
    def _scaled_right(self) -> np.ndarray:
        return small.scaled_points(self._right[0], self._center, self._factors, self._rates.dtype)

    @classmethod
    def of_profile(
        cls,
        right: BlockArrays,
        center: np.ndarray,
        column_factors: np.ndarray,
        profile: int,
        scales: np.ndarray,
        dtype: DTypeLike,
    ) -> Self:
        """For k(r / scale), with r the distance once the columns have their factors.

        All scales share one pass over the distances.
        """
        rates = -0.5 / scales**2 / _LN2 if profile == GAUSSIAN else -1 / scales / _LN2
        return cls(right, center, column_factors, (profile, 0), rates.astype(dtype))

    def sums(self, left: BlockArrays) -> np.ndarray:
        """Σ a_i b_j k(x_i, z_j), as (rates, left bags, right bags) in float64."""
        is_small = small.is_small(len(left[0]), *self._right[0].shape)
        return self._small_sums(left) if is_small else self.compiled_sums(left)

    def compiled_sums(self, left: BlockArrays) -> np.ndarray:
        """``sums`` by the compiled loop, however few the points."""
        points, weights, offsets = left
        rates = self._rates
        out = np.zeros((len(rates), len(offsets) - 1, len(self._right[2]) - 1))
        rows = (loop_input(points), loop_input(weights, rates.dtype))
        plan = plan_tiles(loop_input(offsets, np.int64))
        scratch = workspace(points.shape[1], len(rates) * _STRIP_COLUMNS, rates.dtype, len(points))
        frame = (repeated(self._center), repeated(self._factors))
        for strip in self._strips:
            _strip_sums(*rows, plan, *frame, strip, self._form, rates, scratch, out)
        return out

    def _small_sums(self, left: BlockArrays) -> np.ndarray:
        """``sums`` in NumPy."""
        x = small.scaled_points(left[0], self._center, self._factors, self._rates.dtype)
        z = self._scaled_right
        values = x @ z.T if self._form[0] == _POLYNOMIAL else small.squared_distances(x, z)
        out = np.empty((len(self._rates), len(left[2]) - 1, len(self._right[2]) - 1))
        # As in the loop, a polynomial that overflows is left for the kernel to refuse.
        with np.errstate(over="ignore", invalid="ignore"):
            for sums, rate in zip(out, self._rates, strict=True):
                by_left_bag = small.bag_sums(_small_kernel_values(*self._form, values, rate), left)
                sums[:] = small.bag_sums(by_left_bag.T, self._right).T
        return out


def polynomial_pair_sums(
    left: BlockArrays, right: BlockArrays, *, degree: int, offset: float
) -> np.ndarray:
    """Σ a_i b_j (⟨x_i, z_j⟩ + offset)^degree, as (1, left bags, right bags), all in float64."""
    d = left[0].shape[1]
    rates = np.array([offset], np.float64)
    return PairLoop(right, np.zeros(d), np.ones(d), (_POLYNOMIAL, degree), rates).sums(left)


def _strip(
    right: BlockArrays,
    start: int,
    center: np.ndarray,
    column_factors: np.ndarray,
    rates: np.ndarray,
) -> Strip:
    columns, weights, offsets = right
    dtype = rates.dtype
    stop = min(start + _STRIP_COLUMNS, len(columns))
    first = np.searchsorted(offsets, start, side="right") - 1
    last = np.searchsorted(offsets, stop)
    panels = pack_panels((columns[start:stop] - center) * column_factors, dtype)
    terms = -0.5 * np.einsum("pkj,pkj->pj", panels, panels, dtype=np.float64).ravel()
    weights = loop_input(weights[start:stop], np.float64)
    exponents = -2 * float(rates[0]) * terms[: len(weights)]
    is_near = np.abs(exponents).max() <= _COLUMN_REACH
    return (
        panels,
        terms.astype(dtype),
        weights,
        loop_input(weights * np.exp2(exponents) if is_near else np.empty(0)),
        np.clip(offsets[first : last + 1], start, stop).astype(np.int64) - start,
        int(first),
    )


def _small_kernel_values(
    profile: int, degree: int, values: np.ndarray, rate: np.floating
) -> np.ndarray:
    """``_kernel_value`` in NumPy."""
    if profile == GAUSSIAN:
        return np.exp2(small.floored(values * rate, rate.dtype))
    if profile == _POLYNOMIAL:
        return (values + rate) ** degree
    powers = small.floored(np.sqrt(values) * rate, rate.dtype)
    decay = np.exp2(powers)
    if profile == MATERN_12:
        return decay
    r = powers * -_LN2
    return (1 + r if profile == MATERN_32 else 1 + r + r * r / 3) * decay


@loop
def _kernel_value(profile: int, degree: int, value: Vector, rate: Vector) -> Vector:
    """The kernel at a squared distance, or for a polynomial at an inner product."""
    if profile == GAUSSIAN:
        return exp2(floor_exponent(value * rate))
    if profile == _POLYNOMIAL:
        result = base = value + rate
        for _ in range(degree - 1):
            result = result * base
        return result
    power = floor_exponent(sqrt(value) * rate)
    decay = exp2(power)
    if profile == MATERN_12:
        return decay
    r = power * full(rate, -_LN2)
    one = full(rate, 1.0)
    if profile == MATERN_32:
        return fma(r, decay, decay)
    return fma(fma(r, full(rate, 1 / 3), one), r, one) * decay


@loop
def _strip_sums(
    points: np.ndarray,
    weights: np.ndarray,
    plan: TilePlan,
    center: np.ndarray,
    column_factors: np.ndarray,
    strip: Strip,
    form: tuple[int, int],
    rates: np.ndarray,
    scratch: LoopScratch,
    out: np.ndarray,
) -> None:
    """Add the sums between all points and one strip to ``out``, a tile at a time."""
    rows, bags, tiles = plan
    profile, degree = form
    panels, column_terms, column_weights, damped_weights, column_offsets, first_column_bag = strip
    tile, squared, sums = scratch
    n = lanes(tile)
    row_terms = np.zeros(len(tile), tile.dtype)
    steepest = 0.0
    for scale in range(len(rates)):
        steepest = max(steepest, -rates[scale])
    may_fuse = profile == GAUSSIAN and len(rates) == 1 and len(damped_weights) > 0
    may_multiply = profile == GAUSSIAN and tile.shape[1] > 4
    for t in range(len(tiles) - 1):
        first = tiles[t]
        last = tiles[t + 1]
        first_row = rows[first]
        fill_tile(points[first_row : rows[last]], center, column_factors, tile)
        n_rows = rows[last] - first_row
        fuse = may_fuse and _are_long_and_equal(weights, rows[first : last + 1])
        is_near = (fuse or may_multiply) and (
            _half_norms(tile[:n_rows], row_terms) * steepest <= _PRODUCT_REACH
        )
        if fuse and is_near:
            # These give exponents of two.
            _multiply(tile[:n_rows].reshape(-1), -(rates[0] + rates[0]))
            _multiply(row_terms[:n_rows], -(rates[0] + rates[0]))
            for segment in range(first, last):
                span = (rows[segment] - first_row, rows[segment + 1] - first_row)
                sum_equal_rows(tile, row_terms, span, weights[rows[segment]], panels, sums[0])
                target = out[0, bags[segment], first_column_bag:]
                _add_by_bag(sums[0], damped_weights, column_offsets, target)
            continue
        multiply = may_multiply and is_near
        for panel in range(len(panels)):
            if multiply:
                products(tile, n_rows, panels, panel, (row_terms, column_terms), squared)
            elif profile == _POLYNOMIAL:
                products(tile, n_rows, panels, panel, None, squared)
            else:
                squared_distances(tile, n_rows, panels, panel, squared)
            for scale in range(len(rates)):
                # The products come out as −½ of the squared distances.
                rate = broadcast(rates, scale) * full(tile, -2.0 if multiply else 1.0)
                for segment in range(first, last):
                    sum0 = sum1 = full(tile, 0.0)
                    for row in range(rows[segment], rows[segment + 1]):
                        w = broadcast(weights, row)
                        at = (row - first_row) * 2 * n
                        sum0 = fma(w, _kernel_value(profile, degree, load(squared, at), rate), sum0)
                        sum1 = fma(
                            w, _kernel_value(profile, degree, load(squared, at + n), rate), sum1
                        )
                    at = (segment - first) * sums.shape[1] + scale * _STRIP_COLUMNS + panel * 2 * n
                    store(sums, at, sum0)
                    store(sums, at + n, sum1)
        for scale in range(len(rates)):
            for segment in range(first, last):
                part = sums[segment - first, scale * _STRIP_COLUMNS :]
                _add_by_bag(
                    part,
                    column_weights,
                    column_offsets,
                    out[scale, bags[segment], first_column_bag:],
                )


@loop
def _multiply(values: np.ndarray, factor: float) -> None:
    """``values *= factor``, which on a slice would take Numba seconds to compile."""
    for i in range(len(values)):
        values[i] *= factor


@loop
def _are_long_and_equal(weights: np.ndarray, rows: np.ndarray) -> bool:
    """Whether segments with these offsets are mostly long, and each has one weight throughout."""
    if rows[-1] - rows[0] < _FEWEST_EQUAL_ROWS * (len(rows) - 1):
        return False
    n_unequal = 0
    for segment in range(len(rows) - 1):
        for weight in weights[rows[segment] : rows[segment + 1]]:
            n_unequal += weight != weights[rows[segment]]
    return n_unequal == 0


@reduction
def _half_norms(tile: np.ndarray, out: np.ndarray) -> float:
    """Write −½‖row‖² for each row, and return the largest ‖row‖²."""
    largest = 0.0
    for row in range(tile.shape[0]):
        norm = 0.0
        for k in range(tile.shape[1]):
            norm += np.float64(tile[row, k]) * tile[row, k]
        out[row] = -0.5 * norm
        largest = max(largest, norm)
    return largest


@reduction
def _add_by_bag(
    values: np.ndarray, weights: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    """Add Σ weights · values over each bag to ``out``."""
    if len(offsets) - 1 == len(weights):
        for j in range(len(weights)):
            out[j] += values[j] * weights[j]
        return
    for bag in range(len(offsets) - 1):
        total = 0.0
        # Unsigned indices spare the check for negative ones.
        for at in range(np.uint64(offsets[bag]), np.uint64(offsets[bag + 1])):
            total += values[at] * weights[at]
        out[bag] += total
