"""What is known of each bag besides its points. Every job hands this on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from kmedist.errors import DataError, listing
from kmedist.hashing import fingerprint
from kmedist.store.generation import Generation

_FIELDS = ("ids", "labels", "groups", "bag_weights")
Header = tuple[dict[str, Any], dict[str, tuple[np.ndarray, Any]]]


def aligned(values: Any, ids: np.ndarray, name: str) -> Any:
    """A Series or frame that is indexed by the bags' ids, in their order. Anything else goes by position."""
    if not isinstance(values, pd.Series | pd.DataFrame) or not _may_hold_ids(values.index, ids):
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
    """An unnamed index of integers mostly numbers the rows, and so do the ids of bags that were given none."""
    positions = np.arange(len(ids))
    if ids.dtype.kind == "i" and np.array_equal(ids, positions):
        return False
    if index.name is not None or index.dtype.kind not in "iu":
        return True
    numbers = np.sort(index.to_numpy())
    return not np.array_equal(numbers, positions) and set(numbers.astype(str)) == set(
        ids.astype(str)
    )


def per_bag(values: Any, name: str, ids: np.ndarray, *, wide: bool = False) -> np.ndarray:
    """One number or string for each bag (or, if ``wide``, a row of them). Text is held as Python strings."""
    values = aligned(values, ids, name)
    # NumPy would turn a list of text and NaN into text alone.
    array = (
        np.array(values, dtype=object) if isinstance(values, list | tuple) else np.asarray(values)
    )
    if array.shape[:1] != (len(ids),) or array.ndim > 1 + wide:
        raise DataError(
            f"There are {len(ids):,} bags, but {name} has shape {array.shape}. Give one for each bag."
        )
    if (missing := pd.isna(array)).any():
        raise DataError(
            f"Bag {str(ids[np.argwhere(missing)[0, 0]])!r} has no value in {name}. Fill it in or leave the bag out."
        )
    if array.dtype.kind in "biuf":
        return array
    array = array.astype(str if array.dtype.kind in "MmS" else object).astype(object)
    kind = pd.api.types.infer_dtype(array.ravel())
    if kind in ("integer", "floating", "mixed-integer-float", "boolean"):
        return np.array(array.tolist())
    if kind not in ("string", "empty"):
        raise DataError(
            f"{name} must be all text or all numbers, but is {kind}. Convert the values to text."
        )
    return array


def whole_numbers(values: Any) -> Any:
    """As integers, if it is a NumPy array of floats that all are."""
    if (
        isinstance(values, np.ndarray)
        and values.dtype.kind == "f"
        and (np.abs(values) < 1e15).all()
    ):
        return values.astype(np.int64) if (values % 1 == 0).all() else values
    return values


def check_weights(values: Any, name: str, ids: np.ndarray) -> np.ndarray:
    weights = per_bag(values, name, ids)
    if weights.dtype.kind == "O":
        raise DataError(f"{name} must be numbers, but holds text such as {weights[0]!r}.")
    weights = weights.astype(np.float64)
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise DataError(
            f"Bag {str(ids[bad][0])!r} has {weights[bad][0]} in {name}. Weights must be finite and not negative."
        )
    return weights


@dataclass(frozen=True, eq=False)
class BagTable:
    """``input_paths`` are the files and stores that the bags come from. They are not stored."""

    ids: np.ndarray
    labels: np.ndarray | None
    groups: np.ndarray | None
    bag_weights: np.ndarray | None
    meta: pd.DataFrame
    input_paths: tuple[str, ...] = ()

    @classmethod
    def checked(
        cls, n_bags: int, ids: Any, labels: Any, groups: Any, bag_weights: Any, meta: Any
    ) -> Self:
        positions = np.arange(n_bags)
        ids = positions if ids is None else per_bag(ids, "ids", positions)
        if ids is not positions and (repeated := pd.Index(ids).duplicated()).any():
            raise DataError(
                f"Two bags have the id {str(ids[repeated][0])!r}. Give each bag its own."
            )
        meta = (
            pd.DataFrame(index=positions)
            if meta is None
            else aligned(pd.DataFrame(meta), ids, "meta")
        )
        if len(meta) != n_bags:
            raise DataError(
                f"There are {n_bags:,} bags, but meta has {len(meta):,} rows. Give one for each bag."
            )
        return cls(
            ids,
            None if labels is None else per_bag(labels, "labels", ids, wide=True),
            None if groups is None else per_bag(groups, "groups", ids),
            None if bag_weights is None else check_weights(bag_weights, "bag_weights", ids),
            meta.reset_index(drop=True).rename(columns=str),
        )

    @classmethod
    def of_ids(cls, ids: np.ndarray) -> Self:
        return cls(ids, None, None, None, pd.DataFrame(index=np.arange(len(ids))))

    def take(self, rows: np.ndarray) -> Self:
        fields: list[Any] = [getattr(self, name) for name in _FIELDS]
        taken: list[Any] = [None if values is None else values[rows] for values in fields]
        return replace(
            self,
            **dict(zip(_FIELDS, taken, strict=True)),
            meta=self.meta.iloc[rows].reset_index(drop=True),
        )

    def coming_from(self, paths: Iterable[str]) -> Self:
        return replace(self, input_paths=(*self.input_paths, *paths))

    def header(self, prefix: str = "") -> Header:
        """The attributes and small arrays that store this table."""
        arrays = {name: values for name in _FIELDS if (values := getattr(self, name)) is not None}
        described: list[dict[str, Any]] = []
        categories = {}
        for position, (name, column) in enumerate(self.meta.items()):
            name_here = f"meta_{position}"
            described.append({"name": name, "dtype": str(column.dtype)})
            if column.dtype == "category":
                described[-1] |= {
                    "ordered": bool(column.cat.ordered),
                    "dtype": str(column.cat.categories.dtype),
                }
                categories[f"{name_here}_categories"] = _storable(pd.Series(column.cat.categories))
                arrays[name_here] = column.cat.codes.to_numpy()
                continue
            arrays[name_here] = _storable(column)
            if arrays[name_here].dtype == object and column.hasnans:
                arrays[f"{name_here}_missing"] = column.isna().to_numpy()
        dimensions = (f"{prefix}bag", f"{prefix}output")
        stored = {name: (values, dimensions[: values.ndim]) for name, values in arrays.items()}
        stored |= {name: (values, (prefix + name,)) for name, values in categories.items()}
        return {f"{prefix}meta": described}, {prefix + name: each for name, each in stored.items()}

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        def read(name: str) -> Any:
            return stored.arrays[prefix + name].read() if prefix + name in stored.arrays else None

        ids, columns = read("ids"), []
        for position, described in enumerate(stored.attributes[f"{prefix}meta"]):
            values, missing = read(f"meta_{position}"), read(f"meta_{position}_missing")
            if "ordered" in described:
                categories = _restored(
                    read(f"meta_{position}_categories"), None, described["dtype"]
                )
                column = pd.Series(
                    pd.Categorical.from_codes(values, categories, described["ordered"])
                )
            else:
                column = _restored(values, missing, described["dtype"])
            columns.append(column.rename(described["name"]))
        meta = pd.concat(columns, axis=1) if columns else pd.DataFrame(index=np.arange(len(ids)))
        return cls(
            ids, read("labels"), read("groups"), read("bag_weights"), meta, (stored.store.url,)
        )

    def fingerprint(self) -> str:
        return fingerprint(self.header())


def _storable(column: pd.Series) -> np.ndarray:
    """Plain numbers as they are, and anything else as text."""
    column = column.infer_objects()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy()
    return np.where(column.isna(), "", column.astype(object).map(str).to_numpy(object))


def _restored(values: np.ndarray, missing: np.ndarray | None, dtype: str) -> pd.Series:
    column = pd.Series(
        values if missing is None else np.where(missing, None, values), dtype=values.dtype
    )  # type: ignore[call-overload]
    if dtype == "boolean":
        column = column.map({"True": True, "False": False})
    try:
        return column.astype(dtype)
    except (TypeError, ValueError):
        # Such as intervals, which pandas cannot parse back. Their text is kept.
        return column
