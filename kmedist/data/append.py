"""Appending to a store: later generations hold only the new bags, and are joined on reading."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pandas as pd

from kmedist.compute.graphs import stack_rows
from kmedist.data.bag_table import BagTable, are_positions, with_shared_groups
from kmedist.data.points import Points
from kmedist.errors import DataError, StoreError, listing
from kmedist.store.claim import generation_name, is_same_job
from kmedist.store.generation import Generation
from kmedist.store.index import open_for_appending
from kmedist.store.location import Location
from kmedist.typing import PathLike


def open_append_target(path: PathLike, kind: str) -> Generation | None:
    """What there is to append to, if anything. Its last part may be damaged: a job can mend it."""
    pointer = Location.from_path(path).read_pointer()
    if pointer is None or pointer.current is None:
        return None
    stored = open_for_appending(path)
    if stored.kind != kind:
        raise StoreError(
            f"{stored.store} holds {stored.kind}, so {kind} cannot be appended. "
            "Choose another path."
        )
    return stored


def base_for(stored: Generation | None, job: str) -> tuple[Generation | None, bool]:
    """The generation that a job extends, and whether its part lies beneath later ones already."""
    if stored is None:
        return None, False
    for part in stored.lineage:
        if is_same_job(part.name, generation_name(part.kind, job, part.base)):
            return part.base, part is not stored
    return stored, False


def continue_table(table: BagTable, earlier: BagTable, store: Location) -> BagTable:
    """The new bags' table, if it can follow the earlier one. Mere positions go on counting."""
    table, earlier = with_shared_groups([table, earlier])
    if are_positions(table.ids) and are_positions(earlier.ids):
        table = table.with_ids(table.ids + len(earlier))
    # Bag weights need not be alike: where there are none, they are 1.
    for name in ("ids", "labels", "groups"):
        earlier_form = _describe_field(getattr(earlier, name))
        new_form = _describe_field(getattr(table, name))
        if earlier_form != new_form:
            raise DataError(
                f"The bags in {store} have {earlier_form} {name}, and the new ones {new_form} "
                f"{name}. Give both alike."
            )
    is_taken = pd.Index(table.ids).isin(earlier.ids)
    if is_taken.any():
        raise DataError(
            f"{store} already has the bag {listing(table.ids[is_taken])}. Append only new bags."
        )
    return table


def _describe_field(values: np.ndarray | None) -> str:
    """The words that go before "labels" or the like: "no", "text" or "numeric 2-column"."""
    if values is None:
        return "no"
    kind = "text" if values.dtype == object else "numeric"
    return kind if values.ndim == 1 else f"{kind} {values.shape[1]}-column"


def require_same_arrays(new: Points, earlier: Points, store: Location) -> None:
    """Refuse new points whose arrays cannot be stacked beneath the earlier ones."""
    new_form = _describe_arrays(new)
    earlier_form = _describe_arrays(earlier)
    same_words = np.array_equal(np.asarray(new.vocabulary), np.asarray(earlier.vocabulary))
    if new_form != earlier_form or not same_words:
        raise DataError(
            f"The points in {store} have {listing(earlier_form)}, and the new ones "
            f"{listing(new_form)}. Give them the same weights, kept columns and vocabulary."
        )


def _describe_arrays(points: Points) -> list[str]:
    """Each array's name with the shape of a row, and each kept column's with its type."""
    descriptions = []
    for name in sorted(points.essential):
        row_shape = points.arrays[name].shape[1:]
        descriptions.append(f"{name} {row_shape}" if row_shape else name)
    for i, name in enumerate(points.kept):
        kind = "text" if points.arrays[f"kept_{i}"].dtype.kind in "OT" else "numbers"
        descriptions.append(f"{name} ({kind})")
    return descriptions


def joined_tables(tables: Sequence[BagTable]) -> BagTable:
    """The tables of a store's parts, end to end."""
    if len(tables) == 1:
        return tables[0]
    tables = with_shared_groups(tables)
    ids = np.concatenate([table.ids for table in tables])
    if any(len(table.meta.columns) for table in tables):
        meta = pd.concat([table.meta for table in tables], ignore_index=True)
    else:
        meta = pd.DataFrame(index=pd.RangeIndex(len(ids)))
    return BagTable(
        ids,
        _joined_field(tables, "labels"),
        _joined_field(tables, "groups"),
        _joined_field(tables, "bag_weights"),
        meta,
        tables[0].input_paths,
    )


def _joined_field(tables: Sequence[BagTable], name: str) -> np.ndarray | None:
    """One field of all the tables. Only bag weights can be lacking in some, and are then 1."""
    if all(getattr(table, name) is None for table in tables):
        return None
    parts = []
    for table in tables:
        values = getattr(table, name)
        parts.append(np.ones(len(table.ids)) if values is None else values)
    return np.concatenate(parts)


def joined_points(parts: Sequence[Points]) -> Points:
    """The points of a store's parts, end to end. The last part's identity covers the others."""
    if len(parts) == 1:
        return parts[0]
    files: list[tuple[str, int]] = []
    counts = []
    for part in parts:
        n_rows = sum(count for _, count in part.files) or len(part.arrays["source_rows"])
        counts.append(n_rows)
        files += part.files or [("", n_rows)]
    rows_before = [0, *accumulate(counts[:-1])]
    arrays = {}
    for name in parts[0].arrays:
        shifts = rows_before if name == "source_rows" else None
        arrays[name] = stack_rows([part.arrays[name] for part in parts], shifts)
    return replace(parts[-1], arrays=arrays, files=tuple(files))
