"""Turning a conditional model's input into rows of x with their responses, weights and groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import dask.array as da
from numpy.typing import ArrayLike

from kmedist.data import Collection, Embeddings
from kmedist.data.bag_table import align_to_ids
from kmedist.data.checks import as_numbers
from kmedist.data.rows import Rows, in_blocks
from kmedist.data.table import Table
from kmedist.errors import DataError
from kmedist.learn.mean_embedding import MeanEmbedding
from kmedist.read.open import as_collection, as_table, open_data, refuse_path
from kmedist.store.scratch import materialize
from kmedist.typing import Array, DataLike


@dataclass(frozen=True, eq=False)
class Examples:
    """A user's input, opened once.

    ``table`` is the same data as a table, or None unless every example is a single point. If the
    examples ``have_ids`` that the user knows, a Series of labels is matched to them by its index.
    """

    data: Table | Collection
    table: Table | None
    have_ids: bool

    @classmethod
    def from_input(cls, X: DataLike, like: object = None) -> Self:
        """Open X. A raw frame is read as the data of ``like`` was."""
        refuse_path(X)
        data = open_data(X, like=like)
        # The bags of a list of arrays are only numbered, so their labels go by position.
        have_ids = isinstance(X, Collection) or data.recipe is not None
        return cls(data, as_table(data), have_ids)

    def as_bags(self) -> Collection:
        """Give the examples as a collection, in which a table's rows are one-point bags."""
        return as_collection(self.data)

    def responses(self, y: ArrayLike | None) -> Array:
        """Give y, or else the examples' own labels, as numbers of shape (n,) or (n, k)."""
        labels = self.data.labels if y is None else self._in_order(y, "y")
        if labels is None:
            raise DataError(
                "This requires y to be passed, but the target y is None. "
                "Pass y, or read it with --label."
            )
        try:
            return as_numbers(labels, "y")
        except DataError as error:
            raise DataError(
                "The response must be numbers; for classes, use SMMClassifier or `kmedist fit`. "
                f"{error}"
            ) from None

    def labelled_rows(
        self,
        x: Array,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Rows:
        """Pair x, which has a row for each example, with responses, weights and groups.

        Labels and groups that are not passed are the examples' own. Their own weights multiply
        ``sample_weight``.
        """
        data = self.data
        groups = data.groups if groups is None else self._in_order(groups, "groups")
        sample_weight = self._in_order(sample_weight, "sample_weight")
        rows = Rows.from_arrays(x, self.responses(y), sample_weight, groups)
        weights = data.weights if isinstance(data, Table) else data.bag_weights
        return rows if weights is None else replace(rows, weights=rows.weights * weights)

    def _in_order(self, values: ArrayLike | None, name: str) -> ArrayLike | None:
        if self.have_ids and isinstance(self.data, Collection):
            return align_to_ids(values, self.data.table.lazy_ids, name)
        return values


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The examples of a fit as rows, which may be lazy, and what the model records about them.

    ``embedding`` is what made rows of bags or Gaussians, and is None for a table. ``outputs`` names
    the responses, ``is_flat`` says that y had one dimension, and saving spares ``input_paths``.
    """

    examples: Examples
    rows: Rows
    embedding: MeanEmbedding | None
    outputs: list[str]
    is_flat: bool
    input_paths: tuple[str, ...]

    @contextmanager
    def loaded_rows(self) -> Iterator[Rows]:
        """Hold the rows for the several passes of a fit, in memory or in a scratch store."""
        if not isinstance(self.rows.x, da.Array):
            yield self.rows
            return
        data = self.examples.data
        is_cheap_to_read = self.embedding is None
        location = None
        if isinstance(data, Embeddings):
            is_cheap_to_read = data.is_cheap_to_read
            location = data.location
        with materialize(in_blocks(self.rows.x), is_cheap_to_read, location, "Loading") as (x, _):
            yield replace(self.rows, x=x)
