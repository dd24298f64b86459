"""Columns that name each point's category, such as its cell type, and reading them in a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kmedist.comparison.coding import Coding
from kmedist.comparison.labelling import positions_among
from kmedist.compute.execution import compute, run_each
from kmedist.compute.graphs import Graph, Key, graph_of, row_key
from kmedist.data import Distributions
from kmedist.data.bag_table import group_names
from kmedist.data.kept_columns import spelling_among
from kmedist.data.points import Piece
from kmedist.errors import DataError, OptionError, listing

MAX_CATEGORIES = 200


@dataclass(frozen=True, eq=False)
class Categories:
    """The ``names`` that a ``column`` holds.

    It is a kept column, or else the text at the ``position`` among a coding's columns.
    """

    column: str
    names: list[str]
    position: int | None = None

    @classmethod
    def from_kept(cls, parts: Sequence[Distributions], column: str) -> Self | None:
        """List a kept column's values. Give None if they are too many, or have fractions."""
        names: set[str] = set()
        for part in parts:
            values = part.points.chunked(_array_name(part, column))
            # A column of ids or of measurements shows itself in its first block.
            if _distinct(compute(values.blocks[0])) is None:
                return None
            for found in run_each(_distinct, values):
                if found is None:
                    return None
                names.update(found)
        return cls(column, sorted(names)) if 0 < len(names) <= MAX_CATEGORIES else None

    @classmethod
    def from_name(cls, parts: Sequence[Distributions], coding: Coding, wanted: str) -> Self:
        """Find the column that ``within`` names, or refuse it."""
        kept = kept_by_all(parts)
        if column := spelling_among(wanted, kept):
            categories = cls.from_kept(parts, column)
            if categories is None:
                raise DataError(
                    f"within (--within) takes a column of up to {MAX_CATEGORIES} categories, such "
                    f"as cell types, and {column!r} has none, more, or numbers with fractions."
                )
            return categories
        texts = [text.name for text in coding.texts]
        if column := spelling_among(wanted, texts):
            place = texts.index(column)
            return cls(column, list(coding.texts[place].words), len(coding.numbers) + place)
        others = f", only {listing([*kept, *texts])}" if kept or texts else ""
        raise OptionError(
            f"The points carry no column of categories called {wanted!r}{others}. Read them with "
            f"keep={wanted!r} (--keep)."
        )

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Give the position among the ``names`` of each of a kept column's values, or −1."""
        codes, distinct = pd.factorize(values)
        return np.r_[positions_among(group_names(distinct).tolist(), self.names), -1][codes]


def kept_by_all(parts: Sequence[Distributions]) -> list[str]:
    """Name the kept columns that all the parts have."""
    return [name for name in parts[0].points.kept if all(name in p.points.kept for p in parts)]


def holds_numbers(part: Distributions, column: str) -> bool:
    """Tell whether a kept column is one of numbers."""
    return part.points.array(_array_name(part, column)).dtype.kind in "iuf"


def cut_with_kept(
    part: Distributions, columns: Sequence[str]
) -> tuple[Graph, list[tuple[Piece, list[Key]]]]:
    """Cut bags into pieces. Each has the keys of its chunk of points, and of each kept column's."""
    graph, pieces = part.cut()
    arrays = [part.points.chunked(_array_name(part, column)) for column in columns]
    graph |= graph_of(*arrays)
    return graph, [
        (piece, [chunk, *(row_key(array, piece.chunk) for array in arrays)])
        for piece, chunk in pieces
    ]


def _array_name(part: Distributions, column: str) -> str:
    return f"kept_{part.points.kept.index(column)}"


def _distinct(values: np.ndarray) -> list[str] | None:
    """Spell a block's distinct values but the blanks. Give None unless they could be categories."""
    distinct = pd.factorize(values)[1]
    if len(distinct) > MAX_CATEGORIES + 1:
        return None
    if distinct.dtype.kind == "f" and (distinct != distinct.round()).any():
        return None
    return [name for name in group_names(distinct).tolist() if name]
