"""Grouping bags by their subject, so that one person's replicates and visits share a fold.

The reader does so for the columns that it sees, a job looks again once bags and labels have met,
and a store does so when its appended parts are joined. ``subject_rules.py`` has the evidence.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.data.bag_table import BagTable, groups_by
from kmedist.data.collection import Collection
from kmedist.data.kept_columns import bag_column
from kmedist.data.recipes import NO_GROUP, Recipe
from kmedist.data.timeline import timeline_of
from kmedist.errors import DataError
from kmedist.read.bag_names import NamePattern
from kmedist.read.derived import joined, key_name
from kmedist.read.names import Names
from kmedist.read.subject_rules import (
    is_name_of_a_subject,
    subject_of_bags,
    subjects_by_response,
    subjects_in_ids,
)
from kmedist.read.values import as_objects, as_text
from kmedist.store.columns import Column
from kmedist.store.upgrade import LABEL_KEY_COLUMN, is_early_recipe

log = logging.getLogger("kmedist")

AnyCollection = TypeVar("AnyCollection", bound=Collection)

_MAX_COMBINED_PARTS = 4
# Of more bags than this, the ids and ``meta`` stay in their store, unless a name shows subjects.
MAX_SEARCHED_BAGS = 2**15


def with_subjects(
    table: BagTable,
    recipe: Recipe,
    others: Mapping[str, np.ndarray] | None = None,
    covariates: Mapping[str, np.ndarray] | None = None,
) -> tuple[BagTable, str | None]:
    """Group the bags by their subject, and name its column, if one is found.

    It is looked for in ``meta`` and among ``others``, which have a value for each bag. One that
    the recipe names comes first. ``covariates`` are as for ``subject_of_bags``.
    """
    columns = {name: _as_ids(table.meta[name]) for name in table.meta_names} | dict(others or {})
    names = Names(columns)
    parts = names.split([recipe.get("bag") or ""])
    if pattern := recipe.get("name_pattern"):
        parts += NamePattern(pattern).fields
    parts = list(dict.fromkeys(names.find_all(parts)))
    combined = _combined_parts(columns, parts, has_window="window" in recipe)
    columns |= combined
    subject = Names(columns).find(recipe.get("subject") or "")
    if subject is None:
        key = names.find((recipe.get("label_key") or "").partition("=")[0])
        subject = subject_of_bags(columns, table.labels, key, [*parts, *combined], covariates)
    if subject is None:
        return table, None
    if subject not in table.meta_names:
        table = table.with_meta({subject: columns[subject]})
    return replace(table, groups=groups_by(columns[subject], table.ids)), subject


def with_found_subjects(data: AnyCollection, covariates: Sequence[str] = ()) -> AnyCollection:
    """Group labelled bags by any subject that they show, unless their groups are settled.

    This is for jobs, whose bags and labels may never have met in a reader. ``covariates`` names the
    columns that the job allows for. The reader did not know of them, so if it took one for the
    subject, that is judged again.
    """
    recipe = data.recipe or Recipe()
    if data.labels is None or recipe.get("subject") == NO_GROUP:
        return data
    columns = {name: bag_column(data, name) for name in covariates}
    allowed_for = {
        str(column.name or name): _as_ids(column)
        for name, column in columns.items()
        if column is not None
    }
    earlier = None
    if allowed_for and _has_found_groups(data):
        earlier = recipe["subject"]
        data = data.with_table(replace(data.table, groups=None))
        data.recipe = recipe | {"subject": None}
    if data.groups is not None:
        return data
    are_few = len(data) <= MAX_SEARCHED_BAGS
    names = data.table.meta_names
    if names and (are_few or earlier or any(map(is_name_of_a_subject, names))):
        table, subject = with_subjects(data.table, recipe | {"subject": None}, None, allowed_for)
        if subject is not None:
            if subject != earlier:
                log.info("%s", note_on_subject(subject))
            data = data.with_table(table)
            if earlier:
                data.recipe = recipe | {"subject": subject}
            return data
    if earlier:
        log.info("%r is allowed for as a covariate, so its bags need not stay together.", earlier)
    if not are_few or timeline_of(data) is not None:
        return data
    return _with_unnamed_subjects(data, allowed_for)


def _has_found_groups(data: Collection) -> bool:
    """Say whether the bags' groups are those that a reader found, and not the user's own."""
    subject = (data.recipe or {}).get("subject")
    if data.groups is None or subject not in data.table.meta_names:
        return False
    return np.array_equal(data.groups, groups_by(_as_ids(data.meta[subject]), data.ids))


def _with_unnamed_subjects(
    data: AnyCollection, covariates: Mapping[str, np.ndarray]
) -> AnyCollection:
    """Group labelled bags by a part of their ids or by a shared response, if either shows any."""
    assert data.labels is not None
    subjects = subjects_in_ids(data.ids, data.labels, covariates)
    shared = "a part of their ids"
    # The rows of a table often share a response, and can be held out one by one.
    if subjects is None and data.sizes.max() > 1:
        subjects = subjects_by_response(data.ids, data.labels)
        shared = "their exact response"
    if subjects is None:
        return data
    log.info(
        "Bags that share %s are taken for one subject's, and stay together in every split; --group "
        "chooses a column, or none.",
        shared,
    )
    return data.with_table(replace(data.table, groups=groups_by(subjects, data.ids)))


def note_on_subject(name: str, examples: str = "Bags") -> str:
    """Write the sentence that tells the user which column groups the examples."""
    return (
        f"{examples} with the same {name!r} stay together in every split; --group chooses another "
        "column, or none."
    )


def _as_ids(column: pd.Series) -> np.ndarray:
    """Give a column's values. Those that cannot be compared, such as lists, become text."""
    values = column.to_numpy()
    if values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed"):
        return column.map(str, na_action="ignore").to_numpy(object)
    return values


def _combined_parts(
    columns: Mapping[str, np.ndarray], parts: list[str], has_window: bool
) -> dict[str, np.ndarray]:
    """Join some parts of the bags' ids, since patients may be numbered anew at each site."""
    if len(parts) > _MAX_COMBINED_PARTS:
        return {}
    combined = {}
    for count in range(2, len(parts) + has_window):
        for chosen in combinations(parts, count):
            combined[key_name(chosen)] = joined_ids([columns[name] for name in chosen])
    return combined


def joined_ids(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Join some (n,) columns into (n,) ids such as ``JFK|3``. A gap in any gives None."""
    words = [as_text(pa.array(column, from_pandas=True)) for column in columns]
    return as_objects(words[0] if len(words) == 1 else joined(words))


def with_stored_subjects(data: AnyCollection, is_appended: bool) -> AnyCollection:
    """Give stored bags the groups that could not be known, or were not made, when they were read.

    Each part of an appended store may hold one visit of every subject.
    """
    recipe = data.recipe
    if not recipe or data.groups is not None:
        return data
    subject = None
    table = data.table
    if is_early_recipe(recipe):
        keys = _label_keys(table, recipe)
        if keys is not None:
            subject = subject_of_bags({LABEL_KEY_COLUMN: keys}, table.labels, LABEL_KEY_COLUMN, ())
            table = replace(table, groups=groups_by(keys, table.ids))
    elif is_appended and recipe.get("subject") != NO_GROUP:
        table, subject = with_subjects(table, recipe)
        recipe = recipe | {"subject": subject}
    if subject is None:
        return data
    grouped = data.with_table(table)
    grouped.recipe = recipe
    return grouped


def _label_keys(table: BagTable, recipe: Recipe) -> np.ndarray | None:
    """Give the key under which each bag's label was looked up, or None if that is not known."""
    if LABEL_KEY_COLUMN in table.meta_names:
        return table.meta[LABEL_KEY_COLUMN].to_numpy(object)
    return _keys_in_file_names(table.lazy_ids, recipe)


def _keys_in_file_names(ids: Column, recipe: Recipe) -> np.ndarray | None:
    """Read the key from the ids, if those are files' names and the key is one of their fields."""
    name_pattern = recipe.get("name_pattern")
    label_key = recipe.get("label_key")
    if recipe.get("layout") != "files" or not name_pattern or not label_key:
        return None
    pattern = NamePattern(name_pattern)
    field = Names(pattern.fields).find(label_key.partition("=")[0])
    if field is None:
        return None
    try:
        return np.array([pattern.fields_in(str(name))[field] for name in ids], dtype=object)
    except DataError:
        # The pattern may reach into folders that the ids leave out.
        return None
