"""Appending to a store: what a new generation, or *part*, may hold. ``parts.py`` joins them.

A part holds only new rows. Where a column names the bags, those may belong to stored bags.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable, are_positions, with_shared_groups
from kmedist.data.file_digests import DIGESTS
from kmedist.data.points import Points
from kmedist.data.survival import is_survival
from kmedist.errors import DataError, StoreError, listing, warn
from kmedist.store.claim import generation_name, is_same_job
from kmedist.store.generation import Generation, open_for_appending
from kmedist.store.location import Location
from kmedist.typing import PathLike

_FIELDS = {"labels": "label", "groups": "group", "bag_weights": "bag weight"}


class Placement(NamedTuple):
    """Where a part's bags lie in the whole store, and the table of those that are new or differ."""

    positions: np.ndarray
    table: BagTable


def open_append_target(path: PathLike, kind: str) -> Generation | None:
    """Open the store to append to. Return None if the path holds no finished result.

    No chunk is checked, since the job may be about to mend the last part.
    """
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
    """Find the generation that a job extends, and whether the job has nothing left to do.

    A job that is run again finds its own part, and extends that part's base again. If later parts
    lie on top of its own, it has nothing to do.
    """
    if stored is None:
        return None, False
    for part in stored.lineage:
        if is_same_job(part.name, generation_name(part.kind, job, part.base)):
            return part.base, part is not stored
    return stored, False


def continue_table(table: BagTable, earlier: BagTable, store: Location) -> BagTable:
    """Check that the new bags' table can follow the earlier one, and return it.

    Ids that merely number the bags go on counting from the earlier ones.
    """
    table, earlier = with_shared_groups([table, earlier])
    if are_positions(table.ids) and are_positions(earlier.ids):
        table = table.with_ids(table.ids + len(earlier))
    _require_same_fields(table, earlier, store)
    is_taken = pd.Index(table.ids).isin(earlier.ids)
    if is_taken.any():
        raise DataError(
            f"{store} already has the bag {listing(table.ids[is_taken])}. Append only new bags. "
            "Rows can join a stored bag only if a column names the bags (--bag), and those are "
            "neither summarised nor labelled by label_from. Copy a store of an earlier version "
            "first, with `kmedist ingest OLD -o NEW`."
        )
    return table


def takes_rows(stored: Generation) -> bool:
    """Tell whether rows can join a store's bags. Without digests, some might count twice."""
    return all(DIGESTS in part.arrays for part in stored.lineage)


def grow_table(table: BagTable, earlier: BagTable, store: Location) -> BagTable:
    """Check the table of bags that may be stored already, and fill in the fields that it lacks."""
    table, earlier = with_shared_groups([table, earlier])
    positions = pd.Index(earlier.ids).get_indexer(table.ids)
    is_known = positions >= 0
    for name, words in _FIELDS.items():
        stored = getattr(earlier, name)
        if stored is None or getattr(table, name) is not None:
            continue
        if not is_known.all():
            raise DataError(
                f"The bags in {store} have a {words}, and the new bag "
                f"{listing(table.ids[~is_known])} has none. Give it one, in the same column or in "
                "a label table. Only rows of stored bags can do without."
            )
        table = replace(table, **{name: stored[positions]})
    _require_same_fields(table, earlier, store)
    for name, words in _FIELDS.items():
        if getattr(table, name) is None:
            continue
        given = getattr(table, name)[is_known]
        stored = getattr(earlier, name)
        stored = np.ones(len(given)) if stored is None else stored[positions[is_known]]
        differing = np.nonzero(given != stored)[0]
        if len(differing):
            row = differing[0]
            raise DataError(
                f"Bag {str(table.ids[is_known][row])!r} has the {words} "
                f"{stored.tolist()[row]!r} in {store}, but {given.tolist()[row]!r} in the new "
                f"rows. A bag has one {words}: mend the new rows, or leave the column out of them."
            )
    return table


def place_bags(table: BagTable, earlier: BagTable, updates_meta: bool) -> Placement:
    """Give stored bags their positions and new ones the next, and find what must be written."""
    positions = pd.Index(earlier.ids).get_indexer(table.ids).astype(np.int64)
    is_new = positions < 0
    is_written = is_new.copy()
    for name in table.meta_names if updates_meta else ():
        given = table.meta[name].to_numpy(object, na_value=None)
        is_changed = pd.notna(given)
        if name in earlier.meta_names:
            stored = earlier.meta[name].iloc[positions].to_numpy(object, na_value=None)
            is_changed &= given != stored
        is_written |= is_changed
    positions[is_new] = len(earlier) + np.arange(is_new.sum())
    return Placement(positions, table.take(np.flatnonzero(is_written)))


def warn_of_stored_files(names: list[str], store: Location) -> None:
    warn("already-stored", f"Skipped {listing(names)}, whose rows are in {store} already.")


def _require_same_fields(table: BagTable, earlier: BagTable, store: Location) -> None:
    # Bag weights need not be alike: where there are none, they are 1.
    for name in ("ids", "labels", "groups"):
        earlier_form = _describe_field(getattr(earlier, name))
        new_form = _describe_field(getattr(table, name))
        if earlier_form != new_form:
            raise DataError(
                f"The bags in {store} have {earlier_form} {name}, and the new ones {new_form} "
                f"{name}. Give both alike."
            )


def _describe_field(values: np.ndarray | None) -> str:
    """Give the words that go before "labels" or the like: "no", "text", "numeric 2-column"."""
    if values is None:
        return "no"
    if is_survival(values):
        return "survival"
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
    """List each array's name with the shape of a row, and each kept column's with its type."""
    descriptions = []
    for name in sorted(points.essential):
        row_shape = points.arrays[name].shape[1:]
        descriptions.append(f"{name} {row_shape}" if row_shape else name)
    for i, name in enumerate(points.kept):
        kind = "text" if points.arrays[f"kept_{i}"].dtype.kind in "OT" else "numbers"
        descriptions.append(f"{name} ({kind})")
    return descriptions
