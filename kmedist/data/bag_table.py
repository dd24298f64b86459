"""What is known of each bag besides its points: id, label, group, weight and other columns.

Every job hands the ``BagTable`` on. This module also checks what a user gives for each bag, and
stores the ``meta`` frame as plain arrays.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data.survival import from_records, is_survival, survival_labels
from kmedist.errors import DataError, listing
from kmedist.hashing import fingerprint
from kmedist.store.columns import Column, StoredColumn, open_column, read_sharing_text
from kmedist.store.generation import Generation

_OPTIONAL_FIELDS = ("labels", "groups", "bag_weights")
# What a store holds besides its large arrays: attributes, and small arrays with their dimensions.
Header = tuple[dict[str, Any], dict[str, tuple[Any, Any]]]


# The meta frame in a store


class MetaColumn(TypedDict):
    """The stored description of a column. A categorical has ``ordered``, and its values' type."""

    name: str
    dtype: str
    ordered: NotRequired[bool]


@dataclass(frozen=True, eq=False)
class EncodedMeta:
    """A ``meta`` frame as plain arrays, from which its types can be restored.

    ``descriptions`` has each column's name and type, ``per_bag`` the arrays with a row for each
    bag, and ``categories`` those of categorical columns. ``is_subset`` says that rows were taken,
    after which the frame may encode differently, as when its gaps are gone.
    """

    descriptions: list[MetaColumn]
    per_bag: dict[str, Column]
    categories: dict[str, np.ndarray]
    is_subset: bool = False

    def take(self, rows: np.ndarray | slice) -> Self:
        per_bag = {name: values[rows] for name, values in self.per_bag.items()}
        return replace(self, per_bag=per_bag, is_subset=bool(per_bag))

    def decode(self, n_bags: int) -> pd.DataFrame:
        """Read the arrays, and rebuild the frame."""
        arrays = self.per_bag | self.categories
        columns = [
            _decode_column(description, f"meta_{position}", arrays)
            for position, description in enumerate(self.descriptions)
        ]
        if not columns:
            return pd.DataFrame(index=pd.RangeIndex(n_bags))
        return pd.concat(columns, axis=1)


def encode_meta(meta: pd.DataFrame) -> EncodedMeta:
    """Encode a frame as arrays of numbers or text, named ``meta_<position>``."""
    descriptions = []
    per_bag: dict[str, Column] = {}
    categories = {}
    for position, (name, column) in enumerate(meta.items()):
        key = f"meta_{position}"
        description = MetaColumn(name=str(name), dtype=str(column.dtype))
        if column.dtype == "category":
            description["dtype"] = str(column.cat.categories.dtype)
            description["ordered"] = bool(column.cat.ordered)
            categories[f"{key}_categories"] = _to_storable(pd.Series(column.cat.categories))
            per_bag[key] = column.cat.codes.to_numpy()
        else:
            per_bag[key] = _to_storable(column)
            if per_bag[key].dtype == object and column.hasnans:
                per_bag[f"{key}_missing"] = column.isna().to_numpy()
        descriptions.append(description)
    return EncodedMeta(descriptions, per_bag, categories)


def _decode_column(description: MetaColumn, key: str, arrays: dict[str, Column]) -> pd.Series:
    values = np.asarray(arrays[key])
    if "ordered" in description:
        stored_categories = np.asarray(arrays[f"{key}_categories"])
        categories = _from_storable(stored_categories, None, description["dtype"])
        column = pd.Series(pd.Categorical.from_codes(values, categories, description["ordered"]))
    else:
        gaps = arrays.get(f"{key}_missing")
        column = _from_storable(
            values, None if gaps is None else np.asarray(gaps), description["dtype"]
        )
    return column.rename(description["name"])


def _to_storable(column: pd.Series) -> np.ndarray:
    """Keep plain numbers as they are, and turn anything else into text."""
    column = column.infer_objects()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy()
    return np.where(column.isna(), "", column.astype(object).map(str).to_numpy(object))


def _from_storable(values: np.ndarray, is_missing: np.ndarray | None, dtype: str) -> pd.Series:
    """Undo ``_to_storable``: give a column its gaps and its type again."""
    entries = values if is_missing is None else np.where(is_missing, np.array(None), values)
    column = pd.Series(entries, dtype=values.dtype)
    if dtype == "boolean":
        column = column.map({"True": True, "False": False})
    try:
        return column.astype(dtype)
    except (TypeError, ValueError):
        # pandas cannot parse some types back, such as intervals. Their text is kept.
        return column


# The table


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
    stored. ``label_order`` lists the labels from the lowest, if they came as ordered categories.
    """

    _ids: np.ndarray | _Unread
    labels: np.ndarray | None
    groups: np.ndarray | None
    bag_weights: np.ndarray | None
    _meta: pd.DataFrame | _Unread
    input_paths: tuple[str, ...] = ()
    absent: Mapping[str, str] = field(default_factory=dict)
    label_order: tuple[str, ...] = ()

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
            self._meta.content = self._meta.content.decode(len(self))
        return self._lazy_meta

    @property
    def meta_names(self) -> list[str]:
        meta = self._lazy_meta
        if isinstance(meta, EncodedMeta):
            return [description["name"] for description in meta.descriptions]
        return list(meta)

    def in_memory(self) -> Self:
        """Read the ids and ``meta``, so that the table no longer needs its store."""
        return replace(self, _ids=self.ids, _meta=self.meta)

    def with_ids(self, ids: np.ndarray) -> Self:
        return replace(self, _ids=ids)

    def with_meta(self, columns: Mapping[str, Any]) -> Self:
        """Return the table with more columns in its ``meta``."""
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
        ids = _check_ids(ids, n_bags)
        checked_meta = _no_meta() if meta is None else _check_meta(meta, ids)
        return cls(
            ids,
            None if labels is None else per_bag(labels, "labels", ids, wide=True),
            None if groups is None else per_bag(groups, "groups", ids),
            None if bag_weights is None else check_weights(bag_weights, "bag_weights", ids),
            checked_meta,
            label_order=stated_order(labels),
        )

    @classmethod
    def from_ids(cls, ids: np.ndarray) -> Self:
        """Make a table that has nothing but these ids, without checking them."""
        return cls(ids, None, None, None, _no_meta())

    def take(self, rows: np.ndarray) -> Self:
        """Return the table of the bags at these positions. Stored columns stay unread."""
        fields: dict[str, Any] = {name: values[rows] for name, values in self._fields().items()}
        meta = self._lazy_meta
        if isinstance(meta, EncodedMeta):
            fields["_meta"] = _Unread(meta.take(rows))
        else:
            fields["_meta"] = meta.iloc[rows].reset_index(drop=True)
        return replace(self, **fields, _ids=_defer_if_stored(self.lazy_ids[rows]))

    def with_input_paths(self, paths: Iterable[str]) -> Self:
        """Return the table with more ``input_paths``, which no job may then write over."""
        return replace(self, input_paths=(*self.input_paths, *paths))

    def _fields(self) -> dict[str, np.ndarray]:
        """Collect whichever of labels, groups and weights there are, by name."""
        fields = {name: getattr(self, name) for name in _OPTIONAL_FIELDS}
        return {name: values for name, values in fields.items() if values is not None}

    def header(self, prefix: str = "") -> Header:
        """Collect the attributes and small arrays that store this table."""
        meta = self._lazy_meta
        if not isinstance(meta, EncodedMeta) or meta.is_subset:
            meta = encode_meta(self.meta)
        dimensions = (f"{prefix}bag", f"{prefix}output")
        fields = self._fields()
        if is_survival(self.labels):
            fields["label_events"] = fields["labels"]["event"].copy()
            fields["labels"] = fields["labels"]["time"].copy()
        arrays = {}
        for name, values in ({"ids": self.lazy_ids} | fields | meta.per_bag).items():
            arrays[prefix + name] = (values, dimensions[: values.ndim])
        for name, values in meta.categories.items():
            arrays[prefix + name] = (values, (prefix + name,))
        order = {f"{prefix}label_order": self.label_order} if self.label_order else {}
        return {f"{prefix}meta": meta.descriptions, **order}, arrays

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        def read(name: str) -> np.ndarray | None:
            array = stored.arrays.get(prefix + name)
            return None if array is None else read_sharing_text(array)

        ids = open_column(stored.arrays[f"{prefix}ids"])
        meta = _open_meta(stored, prefix)
        labels, events = read("labels"), read("label_events")
        return cls(
            _defer_if_stored(ids),
            labels if labels is None or events is None else survival_labels(events, labels),
            read("groups"),
            read("bag_weights"),
            _Unread(meta) if isinstance(ids, StoredColumn) else meta.decode(len(ids)),
            (stored.store.url,),
            label_order=tuple(stored.attributes.get(f"{prefix}label_order", ())),
        )

    def fingerprint(self) -> str:
        return fingerprint(self.header())


def _defer_if_stored(ids: Column) -> np.ndarray | _Unread:
    return _Unread(ids) if isinstance(ids, StoredColumn) else ids


def _open_meta(stored: Generation, prefix: str) -> EncodedMeta:
    meta = EncodedMeta(stored.attributes[f"{prefix}meta"], {}, {})
    for name, array in stored.arrays.items():
        if not name.startswith(f"{prefix}meta_"):
            continue
        if name.endswith("_categories"):
            meta.categories[name.removeprefix(prefix)] = array.read()
        else:
            meta.per_bag[name.removeprefix(prefix)] = open_column(array)
    return meta


# Checking what a user gives for each bag


def _check_ids(ids: ArrayLike | None, n_bags: int) -> np.ndarray:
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
    """Defer making an empty frame, which takes longer than scoring a small bag."""
    return _Unread(EncodedMeta([], {}, {}))


def _check_meta(meta: pd.DataFrame, ids: np.ndarray) -> pd.DataFrame:
    frame = align_to_ids(pd.DataFrame(meta), ids, "meta")
    if len(frame) != len(ids):
        raise DataError(
            f"There are {len(ids):,} bags, but meta has {len(frame):,} rows. Give one for each bag."
        )
    return frame.reset_index(drop=True).rename(columns=str)


def stated_order(values: Any) -> tuple[str, ...]:
    """List the categories of an ordered categorical, from the lowest. Other values have none."""
    dtype = getattr(values, "dtype", None)
    if not isinstance(dtype, pd.CategoricalDtype) or not dtype.ordered:
        return ()
    return tuple(map(str, dtype.categories))


def are_positions(ids: np.ndarray) -> bool:
    """Tell whether ids merely number the bags from 0, as for bags that were given none."""
    return ids.dtype.kind == "i" and np.array_equal(ids, np.arange(len(ids)))


def align_to_ids(values: Any, ids: Column, name: str) -> Any:
    """Put a Series or frame that is indexed by the bags' ids into the bags' order.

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
    """Tell whether an index may be of ids. Unnamed integers must be exactly the ids."""
    if are_positions(ids):
        return False
    if index.name is not None or index.dtype.kind not in "iu":
        return True
    numbers = np.sort(index.to_numpy())
    if np.array_equal(numbers, np.arange(len(ids))):
        return False
    return set(numbers.astype(str)) == set(ids.astype(str))


def per_bag(values: ArrayLike, name: str, ids: Column, *, wide: bool = False) -> np.ndarray:
    """Check that there is one number or string for each bag, and return them as an array.

    If ``wide``, each bag may have a row of values, or a record of an event and a time. Text is
    held as Python strings. ``name`` is what an error calls the values.
    """
    values = align_to_ids(values, ids, name)
    # NumPy would turn a list of text and NaN into text alone.
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    max_axes = 2 if wide else 1
    if array.shape[:1] != (len(ids),) or array.ndim > max_axes:
        raise DataError(
            f"There are {len(ids):,} bags, but {name} has shape {array.shape}. "
            "Give one for each bag."
        )
    if wide and array.ndim == 1 and len(array) and isinstance(array[0], np.void):
        return from_records(array.astype(array[0].dtype, copy=False), ids)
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
    """Check that each bag has one finite weight of zero or more, and return them as float64."""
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


# Groups


def group_names(groups: np.ndarray) -> np.ndarray:
    """Spell groups as text, in which 7 and 7.0 are the same."""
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
    """Cast a NumPy array of floats to integers, if they all are. Leave anything else."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return values
    if (np.abs(values) < 1e15).all() and (values % 1 == 0).all():
        return values.astype(np.int64)
    return values


# Constant weights, which are read-only and take no memory


def constant(value: float, count: int) -> np.ndarray:
    """Make ``count`` equal weights, as a view of one number."""
    return np.broadcast_to(np.float64(value), count)


def is_constant(values: np.ndarray) -> bool:
    """Tell whether an array was made by ``constant``."""
    return values.strides == (0,) and len(values) > 0


def scaled(values: np.ndarray, factors: float | np.ndarray) -> np.ndarray:
    """Multiply weights by factors. The product is constant too if both sides are."""
    if isinstance(factors, np.ndarray) and is_constant(factors):
        factors = factors[0]
    if is_constant(values) and np.ndim(factors) == 0:
        return constant(values[0] * factors, len(values))
    return values * factors
