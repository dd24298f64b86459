"""Replicates: bags that take their label from one row of a label table."""

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable
from kmedist.data.recipes import Recipe
from kmedist.errors import DataError
from kmedist.readers.name_pattern import NamePattern
from kmedist.readers.names import Names
from kmedist.readers.path_fields import pattern_fields
from kmedist.store.columns import Column

# A column of ``meta``, so that the keys follow the bags into subsets, embeddings and stores.
KEY_COLUMN = "label_table_key"


def label_keys(table: BagTable, recipe: Recipe | None) -> np.ndarray | None:
    """The key under which each bag's label was looked up, or None if that is not known."""
    if KEY_COLUMN in table.meta_names:
        return table.meta[KEY_COLUMN].to_numpy(object)
    return _keys_in_file_names(table.lazy_ids, recipe or {})


def with_label_keys(table: BagTable, keys: np.ndarray, recipe: Recipe) -> BagTable:
    """The table, from which ``label_keys`` can recover these keys."""
    known = label_keys(table, recipe)
    if known is not None and np.array_equal(known, keys):
        return table
    return table.with_meta({KEY_COLUMN: keys})


def parts_replicates(keys: np.ndarray, groups: np.ndarray | None) -> bool:
    """Whether folds that keep these groups together could part two bags with one key."""
    bags = pd.DataFrame({"key": keys, "group": np.arange(len(keys)) if groups is None else groups})
    return bool(bags.dropna().drop_duplicates()["key"].duplicated().any())


def _keys_in_file_names(ids: Column, recipe: Recipe) -> np.ndarray | None:
    """Where each file is a bag, its id is its name, of which the key may be a field."""
    name_pattern = recipe.get("name_pattern")
    label_key = recipe.get("label_key")
    if recipe.get("layout") != "files" or not name_pattern or not label_key:
        return None
    pattern = NamePattern(name_pattern)
    field = Names(pattern.fields).find(label_key.partition("=")[0])
    if field is None:
        return None
    try:
        return np.array([pattern_fields(pattern, str(name))[field] for name in ids], dtype=object)
    except DataError:
        # The pattern may reach into folders that the ids leave out.
        return None
