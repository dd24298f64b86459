"""The questions that a solver asks of the matrix X, each answered in one pass over its blocks.

A query has three methods. ``restricted_to`` cuts it down to the rows of some blocks, ``answer``
runs on those blocks, and ``merge`` combines the answers. Blocks know nothing of the loss and keep
no state, so a lost worker costs only the recomputing of its blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.kernels.memory import require_memory
from kmedist.loops.linear import centred_rows, matrix_vector, weighted_sums

# Up to this trace, float32's rounding of a curvature is small beside the penalty's identity.
_MAX_FLOAT32_TRACE = 1e6
# Rows are gathered until there are so many for each feature, which repays adding up their squares.
_ROWS_PER_FEATURE = 4


@dataclass(frozen=True, eq=False)
class ScoresQuery:
    """A request for the product X v, as (rows,). ``vector`` is v, as (features,)."""

    vector: np.ndarray

    def restricted_to(self, rows: Sequence[slice]) -> Self:
        return self

    def answer(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([matrix_vector(block, self.vector) for block in blocks])

    @staticmethod
    def merge(answers: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(answers)


@dataclass(frozen=True, eq=False)
class Curvature:
    """A loss's Hessian, Σ h_i r_i r_iᵀ, held as ``square + factor.T @ factor``.

    With p features and a bias, ``square`` is (p + 1, p + 1) or None, and ``factor`` is (rows, p +
    1). While the rows with curvature are fewer than p, the factor is the cheaper form.
    """

    square: np.ndarray | None
    factor: np.ndarray

    @classmethod
    def total(cls, parts: Sequence["Curvature"]) -> "Curvature":
        """Add some curvatures. The sum has either a square or a factor, whichever is smaller."""
        squares = [part.square for part in parts if part.square is not None]
        factors = [part.factor for part in parts if len(part.factor)] or [parts[0].factor]
        factor = np.concatenate(factors)
        if len(factor) > factor.shape[1] or (squares and len(factor)):
            width = factor.shape[1]
            require_memory(2 * 8 * width**2, f"The solver's curvature for {width - 1:,} features")
            if np.einsum("ij,ij->", factor[:, :-1], factor[:, :-1]) > _MAX_FLOAT32_TRACE:
                factor = factor.astype(np.float64, copy=False)
            squares.append(factor.T @ factor)
            factor = np.empty((0, width))
        square = sum(squares[1:], squares[0]) if squares else None
        return cls(square, factor)


@dataclass(frozen=True, eq=False)
class MomentsQuery:
    """A request for Xᵀc for each row c of ``coefficients``, and for a ``Curvature``.

    ``coefficients`` is (k, rows), and its answer is (k, features). The curvature takes h_i from the
    (rows,) ``curvatures``, and has r_i = (x_i − center, 1). If it ``is_rough`` it only steers a
    step, and may be computed in float32.
    """

    coefficients: np.ndarray
    curvatures: np.ndarray | None = None
    center: np.ndarray | None = None
    is_rough: bool = False

    def restricted_to(self, rows: Sequence[slice]) -> Self:
        curvatures = None if self.curvatures is None else _take_runs(self.curvatures, rows)
        return type(self)(
            _take_runs(self.coefficients, rows), curvatures, self.center, self.is_rough
        )

    def answer(self, blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, Curvature]:
        width = blocks[0].shape[1]
        sums = np.zeros((len(self.coefficients), width))
        parts = [Curvature(None, np.empty((0, width + 1)))]
        start = 0
        for block in blocks:
            rows = slice(start, start + len(block))
            start = rows.stop
            one_run = np.array([0, len(block)])
            for total, coefficients in zip(sums, self.coefficients, strict=True):
                total += weighted_sums(block, coefficients[rows], one_run)[0]
            if self.curvatures is not None and self.curvatures[rows].any():
                parts.append(self._curvature_of(block, self.curvatures[rows]))
                if sum(len(part.factor) for part in parts) > _ROWS_PER_FEATURE * width:
                    parts = [Curvature.total(parts)]
        return sums, Curvature.total(parts)

    def _curvature_of(self, block: np.ndarray, curvatures: np.ndarray) -> Curvature:
        """Compute one block's curvature, as a factor with a row for each h_i above zero."""
        curved = np.flatnonzero(curvatures)
        width = block.shape[1]
        purpose = f"The solver's curvature for {len(curved):,} rows of {width:,} features"
        require_memory(2 * 8 * len(curved) * width, purpose)
        assert self.center is not None
        dtype = block.dtype if self.is_rough else np.float64
        factor = np.empty((len(curved), width + 1), dtype)
        centred_rows(block, curved, self.center, np.sqrt(curvatures[curved]), factor)
        return Curvature(None, factor)

    @staticmethod
    def merge(answers: Sequence[tuple[np.ndarray, Curvature]]) -> tuple[np.ndarray, Curvature]:
        sums, curvatures = zip(*answers, strict=True)
        return np.sum(sums, axis=0), Curvature.total(curvatures)


@dataclass(frozen=True, eq=False)
class RowsQuery:
    """A request for some rows of X themselves.

    ``places`` is (rows,), and is negative for the rows that are not wanted. The answer has the
    wanted rows' places and their values, in the order in which the blocks answered.
    """

    places: np.ndarray

    def restricted_to(self, rows: Sequence[slice]) -> Self:
        return type(self)(_take_runs(self.places, rows))

    def answer(self, blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        masks = np.split(self.places >= 0, np.cumsum([len(block) for block in blocks])[:-1])
        rows = [block[mask] for block, mask in zip(blocks, masks, strict=True)]
        return self.places[self.places >= 0], np.concatenate(rows)

    @staticmethod
    def merge(answers: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        places, rows = zip(*answers, strict=True)
        return np.concatenate(places), np.concatenate(rows)


def _take_runs(values: np.ndarray, rows: Sequence[slice]) -> np.ndarray:
    """Join some slices of the last axis. A single slice is not copied."""
    parts = [values[..., run] for run in rows]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


Query = ScoresQuery | MomentsQuery | RowsQuery
