# SHIM

from dataclasses import dataclass
from typing import Any, Self

from kmedist.data.collection import Collection
from kmedist.data.conform import preprocessed_as, with_columns
from kmedist.data.inputs import as_table
from kmedist.data.points import Points
from kmedist.data.recipes import preprocessor_of
from kmedist.data.table import Table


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
        t = as_table(X)
        if t is None:
            return None
        labels = X.labels if isinstance(X, Collection) else t.labels
        return cls(t.values, t.columns, labels, t.weights, t.groups, t.recipe)

    def conformed(
        self, columns: tuple[str, ...] | None, n_columns: int, recipe: Any, user: str
    ) -> Any:
        table = Table.of_points(
            Points({"samples": self.values}), self.columns, recipe=self.recipe, is_subset=True
        )
        table = preprocessed_as(table, preprocessor_of(recipe))
        return with_columns(table, columns, n_columns, user).values
