"""The ``meta`` frame of a bag table as plain arrays, from which its types can be restored."""

from dataclasses import dataclass, replace
from typing import NotRequired, Self, TypedDict

import numpy as np
import pandas as pd

from kmedist.store.columns import Column


class MetaColumn(TypedDict):
    """The stored description of a column. A categorical has ``ordered``, and its values' type."""

    name: str
    dtype: str
    ordered: NotRequired[bool]


@dataclass(frozen=True, eq=False)
class EncodedMeta:
    """Each column's description; the arrays with a row for each bag; and those of categories.

    Once rows are taken, the frame that it gives might be encoded otherwise, as if it has no gaps.
    """

    descriptions: list[MetaColumn]
    per_bag: dict[str, Column]
    categories: dict[str, np.ndarray]
    is_subset: bool = False

    def take(self, rows: np.ndarray | slice) -> Self:
        per_bag = {name: values[rows] for name, values in self.per_bag.items()}
        return replace(self, per_bag=per_bag, is_subset=bool(per_bag))

    def decoded(self, n_bags: int) -> pd.DataFrame:
        arrays = self.per_bag | self.categories
        columns = [
            _decoded_column(description, f"meta_{position}", arrays)
            for position, description in enumerate(self.descriptions)
        ]
        if not columns:
            return pd.DataFrame(index=pd.RangeIndex(n_bags))
        return pd.concat(columns, axis=1)


def encode_meta(meta: pd.DataFrame) -> EncodedMeta:
    descriptions = []
    per_bag: dict[str, Column] = {}
    categories = {}
    for position, (name, column) in enumerate(meta.items()):
        key = f"meta_{position}"
        description = MetaColumn(name=str(name), dtype=str(column.dtype))
        if column.dtype == "category":
            description["dtype"] = str(column.cat.categories.dtype)
            description["ordered"] = bool(column.cat.ordered)
            categories[f"{key}_categories"] = _storable(pd.Series(column.cat.categories))
            per_bag[key] = column.cat.codes.to_numpy()
        else:
            per_bag[key] = _storable(column)
            if per_bag[key].dtype == object and column.hasnans:
                per_bag[f"{key}_missing"] = column.isna().to_numpy()
        descriptions.append(description)
    return EncodedMeta(descriptions, per_bag, categories)


def _decoded_column(description: MetaColumn, key: str, arrays: dict[str, Column]) -> pd.Series:
    values = np.asarray(arrays[key])
    if "ordered" in description:
        stored_categories = np.asarray(arrays[f"{key}_categories"])
        categories = _restored(stored_categories, None, description["dtype"])
        column = pd.Series(pd.Categorical.from_codes(values, categories, description["ordered"]))
    else:
        gaps = arrays.get(f"{key}_missing")
        column = _restored(values, None if gaps is None else np.asarray(gaps), description["dtype"])
    return column.rename(description["name"])


def _storable(column: pd.Series) -> np.ndarray:
    """Plain numbers as they are, and anything else as text."""
    column = column.infer_objects()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy()
    return np.where(column.isna(), "", column.astype(object).map(str).to_numpy(object))


def _restored(values: np.ndarray, is_missing: np.ndarray | None, dtype: str) -> pd.Series:
    """A column with its gaps and its type again, from what ``_storable`` made of it."""
    cells = values if is_missing is None else np.where(is_missing, np.array(None), values)
    column = pd.Series(cells, dtype=values.dtype)
    if dtype == "boolean":
        column = column.map({"True": True, "False": False})
    try:
        return column.astype(dtype)
    except (TypeError, ValueError):
        # pandas cannot parse some types back, such as intervals. Their text is kept.
        return column
