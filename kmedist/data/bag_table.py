"""What is known of each bag besides its points. Every job hands this on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data.stored_meta import EncodedMeta, encode_meta
from kmedist.errors import DataError, listing
from kmedist.hashing import fingerprint
from kmedist.store.columns import Column, StoredColumn, opened, read_sharing_text
from kmedist.store.generation import Generation

_OPTIONAL_FIELDS = ("labels", "groups", "bag_weights")
# What a store holds besides its large arrays: attributes, and small arrays with their dimensions.
Header = tuple[dict[str, Any], dict[str, tuple[Any, Any]]]


class _Unread:
    """Ids or a ``meta`` frame that are made when first asked for, once for all a table's copies."""

    def __init__(self, source: StoredColumn | EncodedMeta) -> None:
        self.content: Any = source


@dataclass(frozen=True, eq=False)
class BagTable:
    """The ids, labels, groups, weights and other columns of some bags, with a row for each.

    A long stored table reads its ``ids`` and its ``meta`` when they are first asked for. Jobs use
    ``lazy_ids`` instead. ``input_paths`` are the files and stores that the bags come from, and
    ``absent`` has the ids that those name but that gave no bag, each with the reason. Neither is
    stored.
    """

    _ids: np.ndarray | _Unread
    labels: np.ndarray | None
    groups: np.ndarray | None
    bag_weights: np.ndarray | None
    _meta: pd.DataFrame | _Unread
    input_paths: tuple[str, ...] = ()
    absent: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lazy_ids)

    @property
    def lazy_ids(self) -> Column:
        return self._ids.content if isinstance(self._ids, _Unread) else self._ids

    @property
    def ids(self) -> np.ndarray:
        if not isinstance(self._ids, _Unread):
            return self._ids
        self._ids.content = np.asarray(self._ids.content)
        return self._ids.content

    @property
    def _lazy_meta(self) -> pd.DataFrame | EncodedMeta:
        return self._meta.content if isinstance(self._meta, _Unread) else self._meta

    @property
    def meta(self) -> pd.DataFrame:
        if isinstance(self._meta, _Unread) and isinstance(self._meta.content, EncodedMeta):
            self._meta.content = self._meta.content.decoded(len(self))
        return self._lazy_meta

    @property
    def meta_names(self) -> list[str]:
        meta = self._lazy_meta
        if isinstance(meta, EncodedMeta):
            return [description["name"] for description in meta.descriptions]
        return list(meta)

    def in_memory(self) -> Self:
        """The same table, with no need of its store."""
        return replace(self, _ids=self.ids, _meta=self.meta)

    def with_ids(self, ids: np.ndarray) -> Self:
        return replace(self, _ids=ids)

    def with_meta(self, columns: Mapping[str, Any]) -> Self:
        """The same table with more columns in its ``meta``."""
        return replace(self, _meta=self.meta.assign(**columns))

    @classmethod
    def from_arrays(
        cls,
        n_bags: int,
        ids: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        bag_weights: ArrayLike | None = None,
        meta: pd.DataFrame | None = None,
    ) -> Self:
        """Make a table from what a user gave. Bags without ids are numbered."""
        ids = _checked_ids(ids, n_bags)
        checked_meta = _no_meta() if meta is None else _checked_meta(meta, ids)
        return cls(
            ids,
            None if labels is None else per_bag(labels, "labels", ids, wide=True),
            None if groups is None else per_bag(groups, "groups", ids),
            None if bag_weights is None else check_weights(bag_weights, "bag_weights", ids),
            checked_meta,
        )

    @classmethod
    def from_ids(cls, ids: np.ndarray) -> Self:
        """A table that has nothing but these ids, unchecked."""
        return cls(ids, None, None, None, _no_meta())

    def take(self, rows: np.ndarray) -> Self:
        fields: dict[str, Any] = {name: values[rows] for name, values in self._fields().items()}
        meta = self._lazy_meta
        if isinstance(meta, EncodedMeta):
            fields["_meta"] = _Unread(meta.take(rows))
        else:
            fields["_meta"] = meta.iloc[rows].reset_index(drop=True)
        return replace(self, **fields, _ids=_held(self.lazy_ids[rows]))

    def with_input_paths(self, paths: Iterable[str]) -> Self:
        """The same table with more ``input_paths``."""
        return replace(self, input_paths=(*self.input_paths, *paths))

    def _fields(self) -> dict[str, np.ndarray]:
        """Whichever of labels, groups and weights there are."""
        fields = {name: getattr(self, name) for name in _OPTIONAL_FIELDS}
        return {name: values for name, values in fields.items() if values is not None}

    def header(self, prefix: str = "") -> Header:
        """The attributes and small arrays that store this table."""
        meta = self._lazy_meta
        if not isinstance(meta, EncodedMeta) or meta.is_subset:
            meta = encode_meta(self.meta)
        dimensions = (f"{prefix}bag", f"{prefix}output")
        arrays = {}
        for name, values in ({"ids": self.lazy_ids} | self._fields() | meta.per_bag).items():
            arrays[prefix + name] = (values, dimensions[: values.ndim])
        for name, values in meta.categories.items():
            arrays[prefix + name] = (values, (prefix + name,))
        return {f"{prefix}meta": meta.descriptions}, arrays

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        def read(name: str) -> np.ndarray | None:
            array = stored.arrays.get(prefix + name)
            return None if array is None else read_sharing_text(array)

        ids = opened(stored.arrays[f"{prefix}ids"])
        meta = _stored_meta(stored, prefix)
        return cls(
            _held(ids),
            read("labels"),
            read("groups"),
            read("bag_weights"),
            _Unread(meta) if isinstance(ids, StoredColumn) else meta.decoded(len(ids)),
            (stored.store.url,),
        )

    def fingerprint(self) -> str:
        return fingerprint(self.header())


def _held(ids: Column) -> np.ndarray | _Unread:
    return _Unread(ids) if isinstance(ids, StoredColumn) else ids


def _stored_meta(stored: Generation, prefix: str) -> EncodedMeta:
    meta = EncodedMeta(stored.attributes[f"{prefix}meta"], {}, {})
    for name, array in stored.arrays.items():
        if not name.startswith(f"{prefix}meta_"):
            continue
        if name.endswith("_categories"):
            meta.categories[name.removeprefix(prefix)] = array.read()
        else:
            meta.per_bag[name.removeprefix(prefix)] = opened(array)
    return meta


def _checked_ids(ids: ArrayLike | None, n_bags: int) -> np.ndarray:
    positions = np.arange(n_bags)
    if ids is None:
        return positions
    ids = per_bag(ids, "ids", positions)
    is_repeated = pd.Index(ids).duplicated()
    if is_repeated.any():
        raise DataError(
            f"Two bags have the id {str(ids[is_repeated][0])!r}. Give each bag its own."
        )
    return ids


def _no_meta() -> _Unread:
    """An empty frame, which takes longer to make than a small bag takes to score."""
    return _Unread(EncodedMeta([], {}, {}))


def _checked_meta(meta: pd.DataFrame, ids: np.ndarray) -> pd.DataFrame:
    frame = align_to_ids(pd.DataFrame(meta), ids, "meta")
    if len(frame) != len(ids):
        raise DataError(
            f"There are {len(ids):,} bags, but meta has {len(frame):,} rows. Give one for each bag."
        )
    return frame.reset_index(drop=True).rename(columns=str)


def are_positions(ids: np.ndarray) -> bool:
    """Whether ids merely number the bags from 0, as for bags that were given none."""
    return ids.dtype.kind == "i" and np.array_equal(ids, np.arange(len(ids)))


def align_to_ids(values: Any, ids: Column, name: str) -> Any:
    """A Series or frame that is indexed by the bags' ids, put in their order.

    Anything else goes by position, and is returned as it is.
    """
    if not isinstance(values, pd.Series | pd.DataFrame):
        return values
    ids = np.asarray(ids)
    if not _may_hold_ids(values.index, ids):
        return values
    index = values.index.astype(str)
    wanted = pd.Index(ids.astype(str))
    is_listed = wanted.isin(index)
    if index.equals(wanted) or not is_listed.any():
        return values
    if not is_listed.all():
        problem = f"lacks {listing(ids[~is_listed])}"
    elif index.has_duplicates:
        problem = f"repeats {listing(index[index.duplicated()])}"
    else:
        return values.iloc[index.get_indexer(wanted)]
    raise DataError(
        f"The index of {name} holds the bags' ids, but {problem}. "
        "Give one row for each id; or, to match by position, use .reset_index(drop=True)."
    )


def _may_hold_ids(index: pd.Index, ids: np.ndarray) -> bool:
    """An unnamed index of integers mostly numbers the rows, so it must be exactly the ids."""
    if are_positions(ids):
        return False
    if index.name is not None or index.dtype.kind not in "iu":
        return True
    numbers = np.sort(index.to_numpy())
    if np.array_equal(numbers, np.arange(len(ids))):
        return False
    return set(numbers.astype(str)) == set(ids.astype(str))


def per_bag(values: ArrayLike, name: str, ids: Column, *, wide: bool = False) -> np.ndarray:
    """One number or string for each bag, or if ``wide`` perhaps a row of them.

    Text is held as Python strings.
    """
    values = align_to_ids(values, ids, name)
    # NumPy would turn a list of text and NaN into text alone.
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    most_axes = 2 if wide else 1
    if array.shape[:1] != (len(ids),) or array.ndim > most_axes:
        raise DataError(
            f"There are {len(ids):,} bags, but {name} has shape {array.shape}. "
            "Give one for each bag."
        )
    is_missing = pd.isna(array)
    if is_missing.any():
        bag = ids[np.argwhere(is_missing)[0, 0]]
        raise DataError(
            f"Bag {str(bag)!r} has no value in {name}. Fill it in or leave the bag out."
        )
    return _as_numbers_or_text(array, name)


def _as_numbers_or_text(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "MmS":
        array = array.astype(str)
    array = array.astype(object, copy=False)
    kind = pd.api.types.infer_dtype(array.ravel())
    if kind in ("integer", "floating", "mixed-integer-float", "boolean"):
        return np.array(array.tolist())
    if kind not in ("string", "empty"):
        raise DataError(
            f"{name} must be all text or all numbers, but is {kind}. Convert the values to text."
        )
    return array


def check_weights(values: ArrayLike, name: str, ids: Column) -> np.ndarray:
    """One finite weight of zero or more for each bag, in float64."""
    weights = per_bag(values, name, ids)
    if weights.dtype.kind == "O":
        raise DataError(f"{name} must be numbers, but holds text such as {weights[0]!r}.")
    weights = weights.astype(np.float64)
    is_bad = ~np.isfinite(weights) | (weights < 0)
    if is_bad.any():
        raise DataError(
            f"Bag {str(ids[is_bad][0])!r} has {weights[is_bad][0]} in {name}. "
            "Weights must be finite and not negative."
        )
    return weights


def group_names(groups: np.ndarray) -> np.ndarray:
    """Groups as text, in which 7 and 7.0 are one."""
    names = groups.astype(str)
    if groups.dtype.kind != "f":
        return names
    return np.array([name.removesuffix(".0") for name in names.tolist()])


def groups_by(subjects: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Make groups from each bag's subject. A bag that has none is a group of its own."""
    groups = group_names(subjects).astype(object)
    is_unknown = pd.isna(subjects)
    groups[is_unknown] = [f"bag {name}" for name in ids[is_unknown]]
    return groups


def with_shared_groups(tables: Sequence[BagTable]) -> list[BagTable]:
    """Group every part of a store by the column of ``meta`` that groups one of them, if any does.

    A part that holds one visit of each subject has no groups of its own.
    """
    grouped = next((table for table in tables if table.groups is not None), None)
    ungrouped = [table for table in tables if table.groups is None]
    if grouped is None or not ungrouped:
        return list(tables)

    def by(table: BagTable, name: str) -> np.ndarray:
        return groups_by(table.meta[name].to_numpy(), table.ids)

    for name in grouped.meta_names:
        is_shared = all(name in table.meta_names for table in ungrouped)
        if is_shared and np.array_equal(by(grouped, name), np.asarray(grouped.groups)):
            return [
                replace(table, groups=by(table, name)) if table.groups is None else table
                for table in tables
            ]
    return list(tables)


def whole_numbers(values: Any) -> Any:
    """A NumPy array of floats as integers, if they all are. Anything else is returned as it is."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return values
    if (np.abs(values) < 1e15).all() and (values % 1 == 0).all():
        return values.astype(np.int64)
    return values
