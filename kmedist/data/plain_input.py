"""Whatever a user passes as X, as one row for each example."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.data.arrays import as_table
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.coreset import Coreset
from kmedist.data.inputs import as_collection, holds_arrays
from kmedist.data.recipes import require_alike
from kmedist.data.table import Table
from kmedist.errors import DataError, listing


@dataclass(frozen=True, eq=False)
class Plain:
    """A table, with the attributes that a collection has. Unlike one, it holds nothing for each row."""

    values: Any
    columns: tuple[str, ...] | None
    labels: Any = None
    bag_weights: Any = None
    groups: Any = None
    recipe: Any = None

    @classmethod
    def of(cls, X: Any) -> Self | None:
        """None if the examples are not single points."""
        X = X.as_table() if isinstance(X, Coreset) else X
        if isinstance(X, Table):
            return cls(X.values, X.columns, X.labels, X.weights, X.groups, X.recipe)
        if isinstance(X, Collection | str) or not hasattr(X, "__len__") or holds_arrays(X):
            X = as_collection(X)
            is_table = isinstance(X, Bags) and X.sizes.max() == 1
            return (
                cls(X.samples, X.columns, X.labels, X.bag_weights, X.groups, X.recipe)
                if is_table
                else None
            )
        values, columns = as_table(X, "X", None)
        if not len(values):
            raise DataError("X has no rows. Give at least one.")
        return cls(values, columns)

    def conformed(
        self, columns: tuple[str, ...] | None, n_columns: int, recipe: Any, user: str
    ) -> Any:
        if recipe and self.recipe:
            require_alike(self.recipe, recipe)
        if columns and self.columns and columns != self.columns:
            if set(columns) != set(self.columns):
                raise DataError(
                    f"X has the columns {listing(self.columns)}, but the model needs {listing(columns)}. "
                    "A reader picks them if you pass it like=."
                )
            return self.values[:, np.array([self.columns.index(name) for name in columns])]
        if self.values.shape[1] != n_columns:
            raise DataError(
                f"X has {self.values.shape[1]} features, but {user} is expecting {n_columns} features "
                "as input. Give the same columns as for fit."
            )
        return self.values
