"""What the pipeline gives, and how it becomes a collection with a table of its bags."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data import Bags, Gaussians
from kmedist.data.bag_table import BagTable
from kmedist.data.points import Points, offsets_of
from kmedist.data.recipes import Recipe, preprocessor_of
from kmedist.read.aggregates import CHOOSING, aggregated
from kmedist.read.bag_totals import BagTotals
from kmedist.read.catalog import FILE, Catalog
from kmedist.read.cells import as_objects
from kmedist.read.label_table import BagColumn, LabelTable
from kmedist.read.labels import ROLES, RolePlan, label_bags
from kmedist.read.layout import Layout
from kmedist.read.options import ReadOptions
from kmedist.read.summary import InputSummary, report
from kmedist.typing import Array

ReadCollection = TypeVar("ReadCollection", Bags, Gaussians)


@dataclass
class ReadResult:
    """The points of a source, and all that was learnt in reading them."""

    points: Points
    recipe: Recipe
    summary: InputSummary
    options: ReadOptions
    catalog: Catalog
    layout: Layout
    roles: RolePlan
    # None where each row stands alone.
    bags: BagTotals | None
    # The columns with a role that have a value for each row.
    per_row: dict[str, Array]
    label_table: LabelTable | None
    # The data's decimal mark.
    decimal: str | None
    # The ids that gave no bag, each with the reason.
    absent: dict[str, str]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the points' columns, once text is one-hot encoded."""
        preprocessor = preprocessor_of(self.recipe)
        assert preprocessor is not None
        return preprocessor.output_columns

    def values_of(self, name: str) -> np.ndarray:
        """The value of a column with a role for each bag, or for each row that stands alone."""
        if self.bags is None:
            return compute(self.per_row[name])
        if name in self.bags.values:
            return as_objects(self.bags.values[name])
        return np.full(len(self.bags.ids), self.bags.numbers[name], np.float64)

    def _bag_column(self, name: str) -> BagColumn:
        source = self.summary["source"]
        declared = self.layout.types.get(name)
        if name not in self.layout.aggregated:
            return BagColumn(self.values_of(name), source, self.decimal, declared)
        assert self.bags is not None
        assert self.options.label_from is not None
        how = self.options.label_from
        weights = self.points.arrays.get("weights")
        labels = aggregated(self.per_row[name], weights, self.bags.sizes, how)
        return BagColumn(labels, source, self.decimal, declared if how in CHOOSING else None)

    def as_collection(
        self, kind: type[ReadCollection], ids: np.ndarray, sizes: np.ndarray, totals: np.ndarray
    ) -> ReadCollection:
        """Make bags or Gaussians, without those that lack a label, and report the summary.

        ``totals`` has the sum of the weights in each.
        """
        table, is_complete = self._bag_table(ids)
        collection = kind.from_parts(
            self.points, offsets_of(sizes), table.from_ids(ids), self.columns, totals
        )
        if not is_complete.all():
            collection = collection[is_complete]
        collection = collection.with_table(table)
        collection.recipe = self.recipe
        collection.summary = self.summary
        report(self.summary)
        return collection

    def _bag_table(self, ids: np.ndarray) -> tuple[BagTable, np.ndarray]:
        """The table of the bags that lack nothing, and a mask of those."""
        meta_names = self._meta_names()
        names = [name for role in (*ROLES, "key") for name in self.roles.in_data[role]]
        labelled = label_bags(
            ids,
            {name: self._bag_column(name) for name in (*names, *meta_names)},
            meta_names,
            self.roles,
            self.label_table,
            self.options,
            self.recipe,
            self.layout.bag == FILE,
        )
        self.summary["n_dropped_bags"] += int((~labelled.is_complete).sum())
        self.summary["notes"] += labelled.notes
        if labelled.subject:
            self.recipe["subject"] = labelled.subject
        table = replace(labelled.table, absent={**labelled.table.absent, **self.absent})
        return table.with_input_paths(self.points.input_paths), labelled.is_complete

    def _meta_names(self) -> list[str]:
        """Name the data's columns that go into ``meta``."""
        in_data = self.roles.in_data
        keys = [name for name in in_data["key"] if name != self.layout.bag]
        names = [name for name in keys if name not in in_data["group"]]
        names = [*in_data["carried"], *names]
        if self.bags is None:
            return names
        names += [name for name in self.layout.watched if name not in self.layout.features]
        constant = {*self.bags.values, *self.bags.numbers, *self.layout.aggregated}
        return [name for name in dict.fromkeys(names) if name in constant]
