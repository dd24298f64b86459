"""What the pipeline gives, and how it becomes a collection with a table of its bags."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data import Bags, Gaussians
from kmedist.data.bag_table import BagTable
from kmedist.data.pieces import offsets_of
from kmedist.data.points import Points
from kmedist.data.recipes import Recipe, preprocessor_of
from kmedist.read.aggregates import CHOOSING, aggregated
from kmedist.read.bag_totals import BagTotals
from kmedist.read.bag_values import INCOMPLETE, BagColumn, BagColumns, as_meta, make_bag_table
from kmedist.read.catalog import FILE, Catalog
from kmedist.read.cells import as_objects
from kmedist.read.label_table import LabelTable
from kmedist.read.layout import Layout
from kmedist.read.names import Names
from kmedist.read.options import ReadOptions
from kmedist.read.replicates import note_on_subject, with_subjects
from kmedist.read.roles import ROLES, RolePlan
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
        in_data = self.roles.in_data
        columns = {role: {name: self._bag_column(name) for name in in_data[role]} for role in ROLES}
        keys = self.values_of(in_data["key"][0]) if in_data["key"] else ids
        meta = {
            name: as_meta(self._bag_column(name), self.options.na_values)
            for name in self._meta_names()
        }
        absent = self.absent
        paths = list(self.points.input_paths)
        if self.label_table is not None:
            joined, table_meta, unlisted = self._join(self.label_table, keys)
            absent = unlisted | absent
            meta |= table_meta
            columns = {role: columns[role] | joined[role] for role in ROLES}
            paths += self.label_table.paths

        table, is_complete = make_bag_table(ids, columns, meta, self.options)
        self.summary["n_dropped_bags"] += int((~is_complete).sum())
        absent = absent | dict.fromkeys(map(str, ids[~is_complete]), INCOMPLETE)
        table = replace(table, absent=absent).with_input_paths(paths)
        return self._with_groups(table), is_complete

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

    def _with_groups(self, table: BagTable) -> BagTable:
        """Group the bags by any subject that they have, and record it."""
        earlier = self.options.earlier
        # A model's own column of groups is taken from ``meta`` when the model is judged.
        has_earlier_groups = Names(table.meta_names).find(earlier.get("group") or "")
        if table.groups is not None or has_earlier_groups or not self.options.finds_groups:
            return table
        table, subject = with_subjects(table, self.recipe | {"subject": earlier.get("subject")})
        if subject:
            self.recipe["subject"] = subject
            self.summary["notes"].append(note_on_subject(subject))
        return table

    def _join(
        self, table: LabelTable, keys: np.ndarray
    ) -> tuple[BagColumns, dict[str, np.ndarray], dict[str, str]]:
        """The label table's columns for each bag: those that have a role, and the others.

        The third result has the ids that it lists and no bag has.
        """
        used = self.roles.used_in_table
        are_files = self.layout.bag == FILE and not self.roles.in_data["key"]
        key_column, cells = table.look_up(keys, self.roles.table_key, used, are_files)
        self.summary["notes"].append(f"The key of {table.name} is {key_column!r}.")
        with_roles = {
            role: {name: table.bag_column(name, cells[name]) for name in names}
            for role, names in self.roles.in_table.items()
        }
        carried = table.names.find_all(self.options.carried)
        left_out = used if key_column in carried else [key_column, *used]
        meta = {
            name: as_meta(table.bag_column(name, column), self.options.na_values)
            for name, column in cells.items()
            if name not in left_out and "Unnamed: " not in name
        }
        return with_roles, meta, table.absent_ids(key_column, keys, are_files)
