"""``read_bags``: a long table, with a row for each point, to ``Bags``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kmedist.data import Bags
from kmedist.data.pieces import offsets_of
from kmedist.errors import DataError, OptionError, listing
from kmedist.hashing import fingerprint
from kmedist.readers.per_bag import encode, one_per_bag, rows_to_bags, typed_labels
from kmedist.readers.tables import open_table


def read_bags(
    source: Any,
    *,
    bag: str | None = None,
    label: str | None = None,
    label_table: Any = None,
    group: str | None = None,
    columns: Sequence[str] | None = None,
    weight: str | None = None,
    bag_weight: str | None = None,
) -> Bags:
    """Read a table with a row for each point, in any order.

    Parameters
    ----------
    source : path, URL or pandas frame
        A CSV or Parquet file.
    bag : str
        The column that says which bag a row is in. Ids are text, in order of first appearance.
    label, group, bag_weight : str, optional
        Columns with one value for each bag, in ``label_table`` or in the source.
    label_table : path, URL or pandas frame, optional
        A second table, which has the ``bag`` column too.
    columns : sequence of str, optional
        The measurements. By default, every column that has no other role.
    weight : str, optional
        The column of points' weights within their bag.

    Examples
    --------
    >>> import pandas as pd
    >>> cells = pd.DataFrame({"person": ["a", "b", "a"], "size": [1.0, 2.0, 3.0], "ill": [0, 1, 0]})
    >>> bags = read_bags(cells, bag="person", label="ill")
    >>> bags.ids.tolist(), bags.labels.tolist(), bags[0].ravel().tolist()
    (['a', 'b'], [0, 1], [1.0, 3.0])
    """
    roles = {"label": label, "group": group, "weight": weight, "bag_weight": bag_weight}
    return read_rows(source, bag=bag, label_table=label_table, columns=columns, per_row=False, **roles)


def read_rows(
    source: Any,
    *,
    per_row: bool,
    bag: str | None = None,
    label: str | None = None,
    label_table: Any = None,
    group: str | None = None,
    columns: Sequence[str] | None = None,
    weight: str | None = None,
    bag_weight: str | None = None,
) -> Bags:
    """With ``per_row`` and no ``bag``, each row is a bag of its own."""
    per_bag_roles = {"label": label, "group": group, "bag weight": bag_weight}
    table = open_table(source, [name for name in (bag, *per_bag_roles.values()) if name])
    if bag is None and (not per_row or label_table is not None):
        raise OptionError(
            f"Say which column names each row's bag, with bag= (--bag). {table.name} has {listing(table.columns, 20)}."
        )
    if label_table is not None and not any(per_bag_roles.values()):
        raise OptionError("Say which column of the label table to use, with label= (--label).")
    owners, ids = encode(table.text(bag, "bag")) if bag else (np.arange(len(table.content)),) * 2
    if (owners < 0).any():
        raise DataError(f"{table.name}, data row {owners.argmin() + 1}: the bag column {bag!r} is blank. Fill it in.")
    second = None if label_table is None else open_table(label_table, None)

    def per_bag(role: str) -> Any:
        if (name := per_bag_roles[role]) is None:
            return None
        if second is not None and (name in second.columns or name not in table.columns):
            return one_per_bag(second, name, role, rows_to_bags(second, str(bag), ids), ids)
        return one_per_bag(table, name, role, owners, ids)

    labels, groups, bag_weights = map(per_bag, per_bag_roles)
    roles = {name for name in (bag, weight, *per_bag_roles.values()) if name}
    if columns is None:
        columns = [name for name in table.columns if name and name not in roles]
    columns = [columns] if isinstance(columns, str) else list(columns)
    if clash := roles.intersection(columns):
        raise OptionError(f"Column {listing(sorted(clash))} already has another role, so it cannot be a measurement.")
    if not columns:
        raise DataError(f"{table.name} has no column of measurements, only {listing(table.columns)}.")
    order = np.argsort(owners, kind="stable") if (np.diff(owners) < 0).any() else None
    rows = slice(None) if order is None else order
    bags = Bags(
        np.stack([table.numbers(name, "measurement")[rows] for name in columns], axis=1),
        offsets_of(np.bincount(owners)),
        weights=None if weight is None else table.numbers(weight, "weight")[rows],
        columns=columns,
        ids=ids,
        labels=None if labels is None else typed_labels(labels),
        groups=groups,
        bag_weights=None if bag_weights is None else typed_labels(bag_weights),
    )
    bags.samples.flags.writeable = False
    bags.recipe = {"bag": bag, "columns": columns, "weight": weight}
    bags.recipe |= {"label": label, "group": group, "bag_weight": bag_weight}
    identity = table.stamp and fingerprint(table.stamp, bags.recipe)
    arrays = bags.points.arrays | ({} if order is None else {"source_rows": order})
    bags.points = replace(bags.points, arrays=arrays, files=((table.name, len(owners)),), identity=identity)
    return bags
