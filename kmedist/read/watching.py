"""Choosing, from the first rows, the unused columns that may yet say something of whole bags.

Parsing a column as text costs time, so one that is seen to vary within a bag is not read.
"""

import numpy as np
import pandas as pd

from kmedist.data.timeline import even_steps, is_name_of_a_time
from kmedist.read.catalog import FILE, Catalog, CellSample
from kmedist.read.cells import BadValueError, ColumnCells, as_objects, as_text
from kmedist.read.column_kinds import DATES, UNUSABLE, feature_kind, holds_plain_numbers
from kmedist.read.layout import Layout, RoleColumns
from kmedist.read.names import at_the_ends, is_unnamed
from kmedist.read.numbers import MISSING_WORDS
from kmedist.read.subject_rules import is_name_of_a_subject

# Of a wide table, only so many columns at each end are looked at.
_AT_AN_END = 24
# In a source up to this size, a column is read even if the first rows give no hint.
_SMALL_BYTES = 2**23


def unchosen_to_sample(
    catalog: Catalog, left_out: dict[str, str], bag: str | None, roles: RoleColumns
) -> list[str]:
    """Name the columns that are no measurements from the start, and are worth a first look."""
    if bag is None and (roles["group"] or not roles["label"]):
        return []
    names = [name for name, why in left_out.items() if why != "excluded" and not is_unnamed(name)]
    return at_the_ends(names, _AT_AN_END)


def worth_watching(layout: Layout, catalog: Catalog, sample: CellSample) -> list[str]:
    """Name the columns that may have one value in each bag, or name the subjects of rows."""
    labels = layout.roles["label"]
    if layout.bag is None and (layout.roles["group"] or not labels):
        return []
    names = [name for name in layout.left_out if name in sample or name in catalog.fields]
    names = [name for name in names if layout.left_out[name] != "excluded"]
    if layout.bag is not None:
        # Parsed as numbers, 007 and true would lose their form.
        numeric = at_the_ends([name for name in layout.numeric if name in sample], _AT_AN_END)
        names += [
            name
            for name in numeric
            if name not in layout.asked_for and not holds_plain_numbers([sample[name][0][:4]])
        ]
    return [
        name
        for name in names
        if name not in catalog.derivations
        and catalog.is_once_in_every_sheet(name)
        and (name in catalog.fields or _may_matter(name, layout, catalog, sample))
    ]


def dates_of_a_series(layout: Layout, catalog: Catalog, sample: CellSample) -> str | None:
    """Name an unused column of dates by which labelled rows follow each other at an even pace."""
    are_labelled_rows = layout.bag is None and layout.roles["label"] and not layout.roles["group"]
    # The client holds the date of each row.
    if not are_labelled_rows or catalog.n_bytes > _SMALL_BYTES:
        return None
    for name, reason in layout.left_out.items():
        is_date = reason == DATES and is_name_of_a_time(name) and name in sample
        if not is_date or not catalog.is_once_in_every_sheet(name):
            continue
        if even_steps(pd.Series(_words(sample[name]))) is not None:
            return name
    return None


def _may_matter(name: str, layout: Layout, catalog: Catalog, sample: CellSample) -> bool:
    if feature_kind(sample[name]) == UNUSABLE:
        return False
    if layout.bag is None and is_name_of_a_subject(name):
        return True
    try:
        values = _words(sample[name])
        if layout.bag is None:
            # A subject has one label, as a bag has one value of a fact.
            keys = values
            values = _words(sample.get(layout.roles["label"][0], []))
        elif layout.bag in sample:
            keys = _words(sample[layout.bag])
        else:
            keys = _sheet_numbers(sample[name], layout.bag == FILE)
    except BadValueError:
        return False
    if len(keys) != len(values):
        return True
    pairs = pd.DataFrame({"key": keys, "value": values}).dropna()
    if pairs.drop_duplicates()["key"].duplicated().any():
        return False
    has_repeats = pairs["key" if layout.bag is None else "value"].duplicated().any()
    return bool(has_repeats) or catalog.n_bytes <= _SMALL_BYTES or is_name_of_a_subject(name)


def _words(arrays: list[ColumnCells]) -> np.ndarray:
    words = [as_objects(as_text(array, MISSING_WORDS)) for array in arrays]
    return np.concatenate(words) if words else np.array([], object)


def _sheet_numbers(arrays: list[ColumnCells], sheets_are_bags: bool) -> np.ndarray:
    """Give each sampled row's sheet if that is its bag, and else a number of its own."""
    lengths = [len(array) for array in arrays]
    return (
        np.repeat(np.arange(len(arrays)), lengths) if sheets_are_bags else np.arange(sum(lengths))
    )
