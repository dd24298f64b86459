"""The ``meta`` frame of a bag table as plain arrays, from which its types can be restored."""

from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd


class MetaColumn(TypedDict):
    """The stored description of a column. A categorical has ``ordered``, and its values' type."""

    name: str
    dtype: str
    ordered: NotRequired[bool]


def encode_meta(
    meta: pd.DataFrame,
) -> tuple[list[MetaColumn], dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each column's description; the arrays with a row for each bag; and those of categories."""
    descriptions = []
    per_bag = {}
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
    return descriptions, per_bag, categories


def decode_meta(
    descriptions: list[MetaColumn], read: Callable[[str], np.ndarray | None], n_bags: int
) -> pd.DataFrame:
    """The frame again. ``read`` gives a stored array by name, or None if there is none."""
    columns = []
    for position, description in enumerate(descriptions):
        key = f"meta_{position}"
        values = read(key)
        assert values is not None
        if "ordered" in description:
            stored_categories = read(f"{key}_categories")
            assert stored_categories is not None
            categories = _restored(stored_categories, None, description["dtype"])
            column = pd.Series(
                pd.Categorical.from_codes(values, categories, description["ordered"])
            )
        else:
            column = _restored(values, read(f"{key}_missing"), description["dtype"])
        columns.append(column.rename(description["name"]))
    if not columns:
        return pd.DataFrame(index=np.arange(n_bags))
    return pd.concat(columns, axis=1)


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
