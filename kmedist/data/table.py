"""A plain table that was read from files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from kmedist.cluster.execution import compute
from kmedist.data.arrays import content_fingerprint
from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.bags import Bags
from kmedist.data.imputation import without_counts
from kmedist.data.points import Points
from kmedist.hashing import fingerprint


class Table:
    """n rows of d numbers, which ``kmedist.read_table`` makes. Wherever bags are taken, its rows are one-point bags.

    Attributes
    ----------
    values : NumPy or Dask array of shape (n, d)
    columns : tuple of d str
    labels, groups, weights : arrays with a row for each of the table's, or None
    kept : dict of arrays of shape (n,)
    summary : dict
        What was used, encoded and left out.
    """

    def __init__(
        self,
        points: Points,
        columns: Sequence[str] | None,
        roles: dict[str, list[Any]],
        recipe: Any,
    ) -> None:
        self.points, self.columns, self.recipe, self._roles = (
            points,
            None if columns is None else tuple(columns),
            recipe,
            roles,
        )
        self.summary: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"Table({len(self):,} rows, {self.shape[1]:,} columns)"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> "Table":
        """Some of the rows, as ``table[rows]`` or ``table[rows, ...]``."""
        rows = np.atleast_1d(
            np.arange(len(self))[key[0] if isinstance(key, tuple) and key[1:] == (...,) else key]
        )
        arrays = {
            name: self.points.array(name)[rows] for name in (*self.points.arrays, "source_rows")
        }
        roles = {role: [each[rows] for each in own] for role, own in self._roles.items()}
        return Table(
            replace(self.points, arrays=arrays, identity=None), self.columns, roles, self.recipe
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(compute(self.values), dtype, copy=copy)

    @property
    def values(self) -> Any:
        return self.points.array("samples")

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def kept(self) -> dict[str, Any]:
        return {name: self.points.array(f"kept_{i}") for i, name in enumerate(self.points.kept)}

    @property
    def input_paths(self) -> tuple[str, ...]:
        return self.points.input_paths

    def _role(self, name: str) -> Any:
        arrays = self._roles.get(name) or [None]
        return (
            arrays[0]
            if len(arrays) == 1
            else (da if self.points.is_lazy else np).stack(arrays, axis=1)
        )

    @property
    def labels(self) -> Any:
        return whole_numbers(self._role("label"))

    @property
    def groups(self) -> Any:
        return self._role("group")

    @property
    def weights(self) -> Any:
        return self._role("bag_weight")

    def with_values(self, values: Any, columns: Sequence[str] | None) -> "Table":
        arrays = {name: self.points.array(name) for name in self.points.arrays} | {
            "samples": values
        }
        identity = self.points.identity and fingerprint(self.points.identity, columns)
        return Table(
            replace(self.points, arrays=arrays, identity=identity),
            columns,
            self._roles,
            self.recipe,
        )

    def fingerprint(self) -> str:
        roles = (
            None
            if self.points.identity
            else [content_fingerprint(each) for own in self._roles.values() for each in own]
        )
        return fingerprint(
            self.points.fingerprint(), self.columns, without_counts(self.recipe), roles
        )

    def as_bags(self) -> Bags:
        labels, groups, weights = (
            whole_numbers(compute(self.labels)),
            compute(self.groups),
            compute(self.weights),
        )
        table = BagTable.checked(len(self), None, labels, groups, weights, None).coming_from(
            self.input_paths
        )
        bags = Bags.of_parts(
            self.points, np.arange(len(self) + 1), table, self.columns, np.ones(len(self))
        )
        bags.recipe, bags.summary = self.recipe, self.summary
        return bags
