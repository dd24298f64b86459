"""What is known of each bag besides its points. Every job hands this on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data.stored_meta import decode_meta, encode_meta
from kmedist.errors import DataError, listing
from kmedist.hashing import fingerprint
from kmedist.store.generation import Generation

_FIELDS = ("ids", "labels", "groups", "bag_weights")
# What a store holds besides its large arrays: attributes, and small arrays with their dimensions.
Header = tuple[dict[str, Any], dict[str, tuple[np.ndarray, Any]]]


@dataclass(frozen=True, eq=False)
class BagTable:
    """The ids, labels, groups, weights and other columns of some bags, with a row for each.

    ``input_paths`` are the files and stores that the bags come from. They are not stored.
    """

    ids: np.ndarray
    labels: np.ndarray | None
    groups: np.ndarray | None
    bag_weights: np.ndarray | None
    meta: pd.DataFrame
    input_paths: tuple[str, ...] = ()

    @classmethod
    def checked(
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
        meta = _checked_meta(meta, ids)
        return cls(
            ids,
            None if labels is None else per_bag(labels, "labels", ids, wide=True),
            None if groups is None else per_bag(groups, "groups", ids),
            None if bag_weights is None else check_weights(bag_weights, "bag_weights", ids),
            meta,
        )

    @classmethod
    def of_ids(cls, ids: np.ndarray) -> Self:
        """A table that has nothing but these ids, unchecked."""
        return cls(ids, None, None, None, pd.DataFrame(index=np.arange(len(ids))))

    def take(self, rows: np.ndarray) -> Self:
        fields: dict[str, Any] = {name: values[rows] for name, values in self._fields().items()}
        return replace(self, **fields, meta=self.meta.iloc[rows].reset_index(drop=True))

    def coming_from(self, paths: Iterable[str]) -> Self:
        """The same table with more ``input_paths``."""
        return replace(self, input_paths=(*self.input_paths, *paths))

    def _fields(self) -> dict[str, np.ndarray]:
        """The ids, and whichever of labels, groups and weights there are."""
        return {name: getattr(self, name) for name in _FIELDS if getattr(self, name) is not None}

    def header(self, prefix: str = "") -> Header:
        """The attributes and small arrays that store this table."""
        descriptions, meta_arrays, categories = encode_meta(self.meta)
        dimensions = (f"{prefix}bag", f"{prefix}output")
        arrays = {}
        for name, values in (self._fields() | meta_arrays).items():
            arrays[prefix + name] = (values, dimensions[: values.ndim])
        for name, values in categories.items():
            arrays[prefix + name] = (values, (prefix + name,))
        return {f"{prefix}meta": descriptions}, arrays

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        def read(name: str) -> np.ndarray | None:
            array = stored.arrays.get(prefix + name)
            return None if array is None else array.read()

        ids = stored.arrays[f"{prefix}ids"].read()
        meta = decode_meta(stored.attributes[f"{prefix}meta"], read, len(ids))
        paths = (stored.store.url,)
        return cls(ids, read("labels"), read("groups"), read("bag_weights"), meta, paths)

    def fingerprint(self) -> str:
        return fingerprint(self.header())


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


def _checked_meta(meta: pd.DataFrame | None, ids: np.ndarray) -> pd.DataFrame:
    if meta is None:
        return pd.DataFrame(index=pd.RangeIndex(len(ids)))
    frame = aligned(pd.DataFrame(meta), ids, "meta")
    if len(frame) != len(ids):
        raise DataError(
            f"There are {len(ids):,} bags, but meta has {len(frame):,} rows. Give one for each bag."
        )
    return frame.reset_index(drop=True).rename(columns=str)


def are_positions(ids: np.ndarray) -> bool:
    """Whether ids merely number the bags from 0, as for bags that were given none."""
    return ids.dtype.kind == "i" and np.array_equal(ids, np.arange(len(ids)))


def aligned(values: Any, ids: np.ndarray, name: str) -> Any:
    """A Series or frame that is indexed by the bags' ids, put in their order.

    Anything else goes by position, and is returned as it is.
    """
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
    """An unnamed index of integers mostly numbers the rows, so it must be exactly the ids."""
    if are_positions(ids):
        return False
    if index.name is not None or index.dtype.kind not in "iu":
        return True
    numbers = np.sort(index.to_numpy())
    if np.array_equal(numbers, np.arange(len(ids))):
        return False
    return set(numbers.astype(str)) == set(ids.astype(str))


def per_bag(values: ArrayLike, name: str, ids: np.ndarray, *, wide: bool = False) -> np.ndarray:
    """One number or string for each bag, or if ``wide`` perhaps a row of them.

    Text is held as Python strings.
    """
    values = aligned(values, ids, name)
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
    array = array.astype(object)
    kind = pd.api.types.infer_dtype(array.ravel())
    if kind in ("integer", "floating", "mixed-integer-float", "boolean"):
        return np.array(array.tolist())
    if kind not in ("string", "empty"):
        raise DataError(
            f"{name} must be all text or all numbers, but is {kind}. Convert the values to text."
        )
    return array


def check_weights(values: ArrayLike, name: str, ids: np.ndarray) -> np.ndarray:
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


def whole_numbers(values: Any) -> Any:
    """A NumPy array of floats as integers, if they all are. Anything else is returned as it is."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return values
    if (np.abs(values) < 1e15).all() and (values % 1 == 0).all():
        return values.astype(np.int64)
    return values
