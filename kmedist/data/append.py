"""Appending: a store's later generations hold only the new bags, and are joined to the earlier ones on reading."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kmedist.cluster.graphs import stack_rows
from kmedist.data.bag_table import BagTable
from kmedist.data.points import Points
from kmedist.errors import DataError, StoreError, listing
from kmedist.store.generation import Generation
from kmedist.store.index import open_for_appending
from kmedist.store.location import Location
from kmedist.store.writer import generation_name

_FIELDS = ("labels", "groups", "bag_weights")


def existing(path: Any, kind: str) -> Generation | None:
    """What there is to append to, if anything. The last part may be damaged, since its job can mend it."""
    pointer = Location.of(path).read_pointer()
    if pointer is None or pointer.current is None:
        return None
    stored = open_for_appending(path)
    if stored.kind != kind:
        raise StoreError(
            f"{stored.store} holds {stored.kind}, so {kind} cannot be appended. Choose another path."
        )
    return stored


def base_for(stored: Generation | None, job: str) -> tuple[Generation | None, bool]:
    """The generation that a job extends, and whether its part is there already beneath later ones."""
    for part in stored.lineage if stored else ():
        if part.name == generation_name(part.kind, job, part.base):
            return part.base, part is not stored
    return stored, False


def continued(table: BagTable, earlier: BagTable, store: Location) -> BagTable:
    """The new bags' table, if it can follow the earlier one. Ids that are mere positions go on counting."""
    if all(
        each.ids.dtype.kind == "i" and (each.ids == np.arange(len(each.ids))).all()
        for each in (table, earlier)
    ):
        table = replace(table, ids=table.ids + len(earlier.ids))
    for name in ("ids", *_FIELDS):
        forms = [_form(getattr(each, name)) for each in (earlier, table)]
        if forms[0] != forms[1] and name != "bag_weights":
            raise DataError(
                f"The bags in {store} have {forms[0]} {name}, and the new ones {forms[1]} {name}. Give both alike."
            )
    if (taken := pd.Index(table.ids).isin(earlier.ids)).any():
        raise DataError(
            f"{store} already has the bag {listing(table.ids[taken])}. Append only new bags."
        )
    return table


def _form(values: np.ndarray | None) -> str:
    if values is None:
        return "no"
    return ("text" if values.dtype == object else "numeric") + (
        f" {values.shape[1]}-column" if values.ndim > 1 else ""
    )


def require_same_arrays(new: Points, earlier: Points, store: Location) -> None:
    def form(points: Points) -> list[str]:
        shapes = [
            f"{name} {points.arrays[name].shape[1:] or ''}".strip()
            for name in sorted(points.essential)
        ]
        kinds = [
            "text" if points.arrays[f"kept_{i}"].dtype.kind in "OT" else "numbers"
            for i in range(len(points.kept))
        ]
        return [
            *shapes,
            *(f"{name} ({kind})" for name, kind in zip(points.kept, kinds, strict=True)),
        ]

    if form(new) != form(earlier) or not np.array_equal(new.vocabulary, earlier.vocabulary):  # type: ignore[arg-type]
        raise DataError(
            f"The points in {store} have {listing(form(earlier))}, and the new ones {listing(form(new))}. "
            "Give them the same weights, kept columns and vocabulary."
        )


def joined_tables(tables: Sequence[BagTable]) -> BagTable:
    if len(tables) == 1:
        return tables[0]

    def joined(name: str) -> Any:
        parts = [getattr(table, name) for table in tables]
        if all(part is None for part in parts):
            return None
        return np.concatenate(
            [np.ones(len(t.ids)) if p is None else p for t, p in zip(tables, parts, strict=True)]
        )

    if any(len(table.meta.columns) for table in tables):
        meta = pd.concat([table.meta for table in tables], ignore_index=True)
    else:
        meta = pd.DataFrame(index=pd.RangeIndex(sum(len(table.ids) for table in tables)))
    return BagTable(
        joined("ids"),
        joined("labels"),
        joined("groups"),
        joined("bag_weights"),
        meta,
        tables[0].input_paths,
    )


def joined_points(parts: Sequence[Points]) -> Points:
    """Its identity is the last part's, which covers the others."""
    if len(parts) == 1:
        return parts[0]
    counts = [
        sum(count for _, count in part.files) or len(part.arrays["source_rows"]) for part in parts
    ]
    rows_before = np.cumsum([0, *counts[:-1]]).tolist()
    arrays = {
        name: stack_rows(
            [part.arrays[name] for part in parts], rows_before if name == "source_rows" else None
        )
        for name in parts[0].arrays
    }
    files = tuple(
        each
        for part, count in zip(parts, counts, strict=True)
        for each in part.files or [("", count)]
    )
    return replace(parts[-1], arrays=arrays, files=files)
