"""Values that belong to a whole bag: from a column of the long table, or from a second table."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kmedist.data import Collection
from kmedist.data.table import BagTable
from kmedist.errors import DataError, listing
from kmedist.readers.tables import Table, open_table


def encode(text: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code (−1 for a null), and the distinct values in order of first appearance."""
    encoded = pc.dictionary_encode(text.combine_chunks())
    return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_numpy(zero_copy_only=False)


def one_per_bag(table: Table, column: str, role: str, owners: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The one value, as text, that each bag's rows have. ``owners`` is each row's bag, or −1 for none."""
    codes, values = encode(table.text(column, role))
    known = (codes >= 0) & (owners >= 0)
    codes, owners = codes[known], owners[known]
    chosen = np.full(len(ids), -1)
    chosen[owners] = codes
    if (differs := chosen[owners] != codes).any():
        bag = owners[differs.argmax()]
        raise DataError(
            f"Bag {ids[bag]!r} has more than one {role} in column {column!r} of {table.name}: "
            f"{listing(values[np.unique(codes[owners == bag])])}. Each bag must have exactly one."
        )
    if (chosen < 0).any():
        raise DataError(
            f"There is no {role} for bag {listing(ids[chosen < 0])} in column {column!r} of {table.name}. "
            "Add it, or leave the bag out."
        )
    return values[chosen]


def rows_to_bags(table: Table, key: str, ids: np.ndarray) -> np.ndarray:
    """For each row of a second table, the position of the bag that it describes, or −1."""
    return pd.Index(ids).get_indexer(table.text(key, "bag").to_numpy())


def typed_labels(text: np.ndarray) -> np.ndarray:
    """Numbers, if the labels are all plainly numbers. A label such as 007 stays text."""
    distinct = pd.Series(pd.unique(text), dtype=object)
    if distinct.str.fullmatch(r"-?(0|[1-9]\d{0,17})").all():
        return text.astype(np.int64)
    if distinct.str.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?").all():
        numbers = text.astype(np.float64)
        return (
            numbers.astype(np.int64) if (numbers == np.round(numbers)).all() and abs(numbers).max() < 1e15 else numbers
        )
    return text


def relabelled(
    data: Collection, source: Any, key: str, label: str | None, group: str | None, bag_weight: str | None
) -> Any:
    """Stored data with its labels, groups or bag weights taken from a table."""
    table, ids = open_table(source, None), data.ids.astype(str).astype(object)
    owners = rows_to_bags(table, key, ids)
    changed = BagTable.checked(
        len(ids),
        data.ids,
        typed_labels(one_per_bag(table, label, "label", owners, ids)) if label else data.labels,
        one_per_bag(table, group, "group", owners, ids) if group else data.groups,
        typed_labels(one_per_bag(table, bag_weight, "bag weight", owners, ids)) if bag_weight else data.bag_weights,
        data.meta,
    )
    return data.with_table(changed)
