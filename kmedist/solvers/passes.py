"""The questions that a solver asks of the matrix X. Each block answers for its own rows.

Blocks know nothing of the loss and keep no state, so a lost worker costs only its blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.kernels.memory import require_memory
from kmedist.loops.linear import matrix_vector, weighted_sums


@dataclass(frozen=True, eq=False)
class ScoresQuery:
    """Asks for X v."""

    vector: np.ndarray

    def of_rows(self, rows: Any) -> Self:
        return self

    def answer(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([matrix_vector(block, self.vector) for block in blocks])

    @staticmethod
    def merge(answers: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(answers)


@dataclass(frozen=True, eq=False)
class Curvature:
    """Σ h_i r_i r_iᵀ as ``square + factor.T @ factor``. A few rows are cheaper than their square."""

    square: np.ndarray | None
    factor: np.ndarray

    @classmethod
    def of(cls, parts: Sequence["Curvature"]) -> "Curvature":
        squares = [part.square for part in parts if part.square is not None]
        factor = np.concatenate([part.factor for part in parts])
        if len(factor) > factor.shape[1] or (squares and len(factor)):
            width = factor.shape[1]
            require_memory(2 * 8 * width**2, f"The solver's curvature for {width - 1:,} features")
            squares, factor = [*squares, factor.T @ factor], np.empty((0, factor.shape[1]))
        return cls(sum(squares[1:], squares[0]) if squares else None, factor)


@dataclass(frozen=True, eq=False)
class MomentsQuery:
    """Asks for Xᵀc for each row c of ``coefficients``, and for the curvature of r_i = (x_i − center, 1)."""

    coefficients: np.ndarray
    curvatures: np.ndarray | None = None
    center: np.ndarray | None = None

    def of_rows(self, rows: Any) -> Self:
        curvatures = None if self.curvatures is None else self.curvatures[rows]
        return type(self)(self.coefficients[:, rows], curvatures, self.center)

    def answer(self, blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, Curvature]:
        width = blocks[0].shape[1]
        sums, top = np.zeros((len(self.coefficients), width)), 0
        parts = [Curvature(None, np.empty((0, width + 1)))]
        for block in blocks:
            rows, whole = slice(top, top + len(block)), np.array([0, len(block)])
            top += len(block)
            for total, coefficients in zip(sums, self.coefficients, strict=True):
                total += weighted_sums(block, coefficients[rows], whole)[0]
            if self.curvatures is not None and len(curved := np.flatnonzero(self.curvatures[rows])):
                purpose = f"The solver's curvature for {len(curved):,} rows of {width:,} features"
                require_memory(2 * 8 * len(curved) * width, purpose)
                factor = np.ones((len(curved), width + 1))
                factor[:, :-1] = block[curved]
                factor[:, :-1] -= self.center
                factor *= np.sqrt(self.curvatures[rows][curved])[:, None]
                parts.append(Curvature(None, factor))
                if sum(len(part.factor) for part in parts) > 2 * width:
                    parts = [Curvature.of(parts)]
        return sums, Curvature.of(parts)

    @staticmethod
    def merge(answers: Sequence[tuple[np.ndarray, Curvature]]) -> tuple[np.ndarray, Curvature]:
        return np.sum([sums for sums, _ in answers], axis=0), Curvature.of(
            [part for _, part in answers]
        )


@dataclass(frozen=True, eq=False)
class RowsQuery:
    """Asks for the rows whose ``places`` are not negative, and is given those places too."""

    places: np.ndarray

    def of_rows(self, rows: Any) -> Self:
        return type(self)(self.places[rows])

    def answer(self, blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        masks = np.split(self.places >= 0, np.cumsum([len(block) for block in blocks])[:-1])
        rows = [block[mask] for block, mask in zip(blocks, masks, strict=True)]
        return self.places[self.places >= 0], np.concatenate(rows)

    @staticmethod
    def merge(answers: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        return np.concatenate([places for places, _ in answers]), np.concatenate(
            [rows for _, rows in answers]
        )


Query = ScoresQuery | MomentsQuery | RowsQuery
