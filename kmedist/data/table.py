"""A table, in which each example is a single row."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute.execution import compute
from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.bags import Bags
from kmedist.data.conversion import Conversion
from kmedist.data.points import Points, content_fingerprint
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe, preprocessor_of, recording
from kmedist.data.space import require_recognisable_gaps
from kmedist.hashing import fingerprint
from kmedist.typing import Array


class Table:
    """n rows of d numbers, which ``kmedist.read_table`` makes. Wherever bags are taken, its rows
    are one-point bags.

    Attributes
    ----------
    values : NumPy or Dask array of shape (n, d)
    columns : tuple of d str
    labels, groups, weights : arrays with a row for each of the table's, or None
    kept : dict of arrays of shape (n,)
    summary : dict
        What was used, encoded and left out.
    """

    is_convertible = True
    # Whether these may be only some of the rows that the recipe tells of.
    _is_subset = False

    def __init__(
        self,
        points: Points,
        columns: Sequence[str] | None,
        roles: dict[str, list[Array]],
        recipe: Recipe | None,
    ) -> None:
        """Make a table. ``roles`` has the (n,) columns for "label", "group" and "bag_weight"."""
        self.points = points
        self.columns = None if columns is None else tuple(columns)
        self.recipe = recipe
        self.summary: dict[str, Any] | None = None
        # Reads the table's source again, keeping some more columns. Only a whole table has it.
        self.read_again: Callable[[Table, list[str]], Table] | None = None
        # Gives some columns of numbers at some rows as the source has them, if there is a source.
        self.written_numbers: Callable[[Sequence[str], np.ndarray, Sequence[str]], Any] | None
        self.written_numbers = None
        self._roles = roles

    @classmethod
    def from_points(
        cls,
        points: Points,
        columns: Sequence[str] | None,
        *,
        labels: Array | None = None,
        groups: Array | None = None,
        weights: Array | None = None,
        recipe: Recipe | None = None,
        is_subset: bool = False,
    ) -> Self:
        """Make a table from arrays that were checked before. ``labels`` is (n,) or (n, k)."""
        roles: dict[str, list[Array]] = {}
        if weights is not None:
            roles["bag_weight"] = [weights]
        if groups is not None:
            roles["group"] = [groups]
        if labels is not None:
            roles["label"] = list(labels.reshape(len(labels), -1).T)
        table = cls(points, columns, roles, recipe)
        table._is_subset = is_subset
        return table

    def __repr__(self) -> str:
        return f"Table({len(self):,} rows, {self.n_columns:,} columns)"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Table:
        """Take some of the rows, as ``table[rows]`` or ``table[rows, ...]``."""
        if isinstance(key, tuple) and key[1:] == (...,):
            key = key[0]
        rows = np.atleast_1d(np.arange(len(self))[key])
        names = (*self.points.arrays, "source_rows")
        arrays = {name: self.points.array(name)[rows] for name in names}
        roles = {
            role: [column[rows] for column in columns] for role, columns in self._roles.items()
        }
        points = replace(self.points, arrays=arrays, identity=None)
        subset = Table(points, self.columns, roles, self.recipe)
        subset._is_subset = True
        return subset

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(compute(self.values), dtype, copy=copy)

    @property
    def values(self) -> Any:
        return self.points.array("samples")

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def n_columns(self) -> int:
        return self.shape[1]

    @property
    def kept(self) -> dict[str, Any]:
        return {name: self.points.array(f"kept_{i}") for i, name in enumerate(self.points.kept)}

    @property
    def input_paths(self) -> tuple[str, ...]:
        return self.points.input_paths

    @property
    def preprocessor(self) -> Preprocessor | None:
        return preprocessor_of(self.recipe)

    @property
    def labels(self) -> Any:
        return whole_numbers(self._role("label"))

    @property
    def groups(self) -> Any:
        return self._role("group")

    @property
    def weights(self) -> Any:
        return self._role("bag_weight")

    def _role(self, name: str) -> Array | None:
        """Give the columns that have a role: None, one as (n,), or several as (n, k)."""
        columns = self._roles.get(name)
        if not columns:
            return None
        if len(columns) == 1:
            return columns[0]
        stack = da.stack if self.points.is_lazy else np.stack
        return stack(columns, axis=1)

    def converted(self, conversion: Conversion) -> Self:
        """Return the rows as another preprocessor makes them. A table in memory stays there."""
        require_recognisable_gaps(self.points.chunked("samples"), conversion, self._is_subset)
        points = self.points.converted(conversion)
        if not self.points.is_lazy:
            points = points.with_samples(conversion.apply(self.values), points.identity)
        table = self._with_points(points, conversion.result.output_columns)
        table.recipe = recording(self.recipe, conversion.result)
        return table

    def reordered(self, order: list[int]) -> Self:
        """Return the same rows with the columns at these positions."""
        assert self.columns is not None
        columns = tuple(self.columns[i] for i in order)
        values = self.values[:, np.array(order)]
        return self._with_points(
            self.points.with_samples(values, self.points.identity_after(columns)), columns
        )

    def _with_points(self, points: Points, columns: tuple[str, ...]) -> Self:
        table = copy.copy(self)
        table.points = points
        table.columns = columns
        table.summary = None
        table.read_again = None
        return table

    def fingerprint(self) -> str:
        # The identity of files covers the columns that have roles.
        roles = None
        if not self.points.identity:
            columns = [column for columns in self._roles.values() for column in columns]
            roles = [content_fingerprint(column) for column in columns]
        return fingerprint(self.points.fingerprint(), self.columns, self.recipe, roles)

    def as_bags(self) -> Bags:
        """View the rows as one-point bags. That holds an id, a label and a weight for each."""
        table = BagTable.from_arrays(
            len(self),
            ids=None,
            labels=whole_numbers(compute(self.labels)),
            groups=compute(self.groups),
            bag_weights=compute(self.weights),
            meta=None,
        ).with_input_paths(self.input_paths)
        offsets = np.arange(len(self) + 1)
        bags = Bags.from_parts(self.points, offsets, table, self.columns, np.ones(len(self)))
        bags.recipe = self.recipe
        bags.summary = self.summary
        return bags
