"""From the cells that belong to whole bags to their typed labels, groups, weights and meta."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.recipes import FILLING
from kmedist.errors import DataError, listing, warn
from kmedist.read.cells import BadCellError, DeclaredType, as_floats
from kmedist.read.label_words import class_spellings, refuse_stray_words, respelled
from kmedist.read.names import folded
from kmedist.read.numbers import (
    MISSING,
    MISSING_WORDS,
    are_distinct_numbers,
    are_plain_numbers,
    is_infinite,
    missing_words,
)
from kmedist.read.options import ReadOptions

INCOMPLETE = "no label, group or bag weight"


class BagColumn(NamedTuple):
    """A cell for each bag, with the name and the decimal mark of the table that they came from."""

    cells: np.ndarray
    source: str
    decimal: str | None
    declared: DeclaredType = None


# By role, and then by the column's name.
BagColumns: TypeAlias = dict[str, dict[str, BagColumn]]


def make_bag_table(
    ids: np.ndarray, columns: BagColumns, meta: dict[str, np.ndarray], options: ReadOptions
) -> tuple[BagTable, np.ndarray]:
    """The table of the bags that have all their values, and a mask of those."""
    columns = columns | {
        "label": {name: _as_earlier(name, each, options) for name, each in columns["label"].items()}
    }
    is_complete = np.ones(len(ids), bool)
    values: dict[str, list[np.ndarray]] = {role: [] for role in columns}
    for role, by_name in columns.items():
        for name, column in by_name.items():
            cells = _typed_for_role(role, name, column, options)
            is_absent = pd.isna(cells)
            if role == "label":
                _refuse_infinite(cells, name, ids)
            skips = role == "label" and options.label_from and options.missing in FILLING
            if is_absent.any() and skips:
                warn(
                    "bags-left-out",
                    f"No row of bag {listing(ids[is_absent])} has a {name!r}, so it is left out.",
                )
            elif is_absent.any() and options.missing != "drop":
                message = (
                    f"There is no {role} for bag {listing(ids[is_absent])} in column {name!r} of "
                    f"{column.source}. Add it, or leave such bags out with missing='drop' "
                    "(--missing drop)."
                )
                if role == "label" and cells.dtype == object:
                    message += " If NA is a class, pass na_values='' (--na-values '')."
                raise DataError(message)
            is_complete &= ~is_absent
            values[role].append(cells)
    if not is_complete.any():
        raise DataError("No bag has a label, group and bag weight as asked for. Check the columns.")

    labels = _stacked(values["label"], is_complete)
    if labels is not None and all(each.declared == "boolean" for each in columns["label"].values()):
        labels = labels.astype(bool)
    meta = {name: whole_numbers(cells[is_complete]) for name, cells in meta.items()}
    table = BagTable.from_arrays(
        int(is_complete.sum()),
        ids[is_complete],
        labels=labels,
        groups=_stacked(values["group"], is_complete),
        bag_weights=_stacked(values["bag_weight"], is_complete),
        meta=pd.DataFrame(meta) if meta else None,
    )
    return table, is_complete


def _as_earlier(name: str, labels: BagColumn, options: ReadOptions) -> BagColumn:
    """The words true and false are booleans, if the earlier data's labels were."""
    if options.earlier_kinds.get(folded(name)) != "b" or labels.cells.dtype != object:
        return labels
    words = {word.lower() for word in pd.unique(labels.cells) if word}
    return labels._replace(declared="boolean") if words <= {"true", "false"} else labels


def _stacked(columns: list[np.ndarray], rows: np.ndarray) -> np.ndarray | None:
    """Some rows of a role's columns: None, one as (n,), or several as (n, k)."""
    if not columns:
        return None
    columns = [whole_numbers(column[rows]) for column in columns]
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)


def as_meta(column: BagColumn, na_values: Sequence[str] | None) -> np.ndarray:
    """A column of ``meta``, with gaps where the user's ``na_values`` stand."""
    cells = column.cells
    if cells.dtype == object:
        cells = np.where(pd.Series(cells).isin(["", *(na_values or ())]), np.array(None), cells)
    if column.declared == "boolean" and not pd.isna(cells).any():
        return cells == "true" if cells.dtype == object else cells.astype(bool)
    return cells if column.declared else as_numbers_if_plain(cells, column.decimal)


def _refuse_infinite(labels: np.ndarray, name: str, ids: np.ndarray) -> None:
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise DataError(
            f"Bag {listing(ids[np.isinf(labels)])} has the label inf, in column {name!r}. Mend it, "
            "or list it in na_values (--na-values) and drop such bags (--missing drop)."
        )


def as_numbers_if_plain(
    cells: np.ndarray, decimal: str | None, missing: Sequence[str] = (), with_infinite: bool = False
) -> np.ndarray:
    """Numbers, if the cells are all plainly numbers. A column with 007 in it stays text."""
    if cells.dtype != object:
        return whole_numbers(cells)
    words = [word for word in pd.unique(cells) if word is not None and word not in MISSING]
    if not are_plain_numbers([word for word in words if not (with_infinite and is_infinite(word))]):
        return cells
    try:
        return whole_numbers(as_floats(pa.array(cells, pa.string()), decimal, missing))
    except BadCellError:
        return cells


def _typed_for_role(role: str, name: str, column: BagColumn, options: ReadOptions) -> np.ndarray:
    """Groups are text, bag weights are numbers, and labels are either."""
    if column.cells.dtype != object:
        return column.cells
    markers = missing_words(options.na_values, () if role == "group" else MISSING_WORDS)
    cells = np.where(pd.Series(column.cells).isin(markers), np.array(None), column.cells)
    if role == "label" and column.declared == "boolean":
        cells = as_floats(pa.array(cells, pa.string()), None)
    elif role == "label":
        numbers = as_numbers_if_plain(cells, column.decimal, markers, with_infinite=True)
        if not column.declared or are_distinct_numbers(list(filter(None, pd.unique(cells)))):
            cells = numbers
        if cells.dtype == object:
            refuse_stray_words(cells, name, column.decimal)
            cells = respelled(cells, class_spellings(cells, options.earlier_classes))
    elif role == "bag_weight":
        try:
            cells = as_floats(pa.array(cells, pa.string()), column.decimal, markers)
        except BadCellError as error:
            raise DataError(f"The bag weight column {name!r} {error.problem}. Mend it.") from None
    return cells
