"""Points as codes of their columns, and as coordinates in the space where regions are found."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kmedist.comparison.columns import Categories, Column, Numbers
from kmedist.data import Distributions
from kmedist.data.pieces import offsets_of
from kmedist.data.preprocessing import GAP, Transform
from kmedist.kernels import Block
from kmedist.kernels.gaussians import POINTS_PER_GAUSSIAN, as_points
from kmedist.loops.codes import bin_columns

_N_EDGES = 64
# From this many columns on, each has fewer edges.
_MANY_COLUMNS = 100
_N_COARSE_EDGES = 16
# Points are taken a strip at a time, which stays in cache and bounds the memory.
_STRIP_VALUES = 2**16


@dataclass(frozen=True, eq=False)
class Coding:
    """All the columns: first those of numbers, and then those of text."""

    numbers: list[Numbers]
    texts: list[Categories]

    @classmethod
    def fit(cls, data: Distributions, points: np.ndarray, weights: np.ndarray) -> Self:
        """Fit the columns of some data on a weighted sample of points."""
        names = data.columns or [f"column {i}" for i in range(data.n_columns)]
        positions = {name: i for i, name in enumerate(names)}
        preprocessor = data.preprocessor
        transforms = {} if preprocessor is None else preprocessor.steps_of(Transform)
        texts = []
        if preprocessor is not None:
            for name, words in preprocessor.categories.items():
                own = [positions.pop(output) for output in preprocessor.outputs_of(name)]
                texts.append(Categories(name, own, words))
        n_edges = _N_EDGES if len(positions) < _MANY_COLUMNS else _N_COARSE_EDGES
        numbers = [
            Numbers.fit(name, i, transforms.get(name), (points[:, i], weights), n_edges)
            for name, i in positions.items()
        ]
        return cls(numbers, texts)

    @cached_property
    def columns(self) -> list[Column]:
        return [*self.numbers, *self.texts]

    @cached_property
    def code_bounds(self) -> np.ndarray:
        """Where each column's codes begin among all the columns', and last where they end."""
        return offsets_of(np.array([column.n_codes for column in self.columns]))

    @cached_property
    def _edges(self) -> np.ndarray:
        longest = max((len(column.edges) for column in self.numbers), default=1)
        edges = np.full((len(self.numbers), 2 ** (longest - 1).bit_length()), np.inf)
        for row, column in zip(edges, self.numbers, strict=True):
            row[: len(column.edges)] = column.edges
        return edges

    def number_values(self, points: np.ndarray) -> np.ndarray:
        """The points' columns of numbers."""
        return points[:, [column.position for column in self.numbers]] if self.texts else points

    def codes(self, points: np.ndarray) -> np.ndarray:
        """Each point's code in each column."""
        codes = [bin_columns(self.number_values(points), self._edges, GAP)]
        for column in self.texts:
            numbered = np.arange(1, column.n_codes, dtype=points.dtype)
            codes.append((points[:, column.positions] @ numbered).astype(np.uint16)[:, None])
        return np.hstack(codes)

    @cached_property
    def coordinate_owners(self) -> np.ndarray:
        """The column that each coordinate belongs to."""
        widths = [column.coordinates.shape[1] for column in self.columns]
        return np.repeat(np.arange(len(widths)), widths)

    @cached_property
    def coordinate_names(self) -> list[str]:
        return [name for column in self.columns for name in column.coordinate_names]

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """Each coordinate's value for each code, end to end, and where each coordinate's begin."""
        tables = [table for column in self.columns for table in column.coordinates.T]
        starts = offsets_of(np.array([len(table) for table in tables]))[:-1]
        return np.concatenate(tables).astype(np.float32), starts

    def coordinates(self, codes: np.ndarray) -> np.ndarray:
        values, starts = self._lookup
        return values.take(codes.take(self.coordinate_owners, axis=1) + starts)

    def strips(self, block: Block) -> Iterator[tuple[slice, Block]]:
        """``Block.strips``, each as plain points."""
        width = len(self.coordinate_owners)
        values_per_row = width * (1 if block.covariances is None else POINTS_PER_GAUSSIAN)
        for bags, strip in block.strips(max(256, _STRIP_VALUES // values_per_row)):
            yield bags, as_points(strip.expand_words())
