"""Giving stored data new labels, groups, bag weights or ``meta``, without reading its points."""

import logging
from dataclasses import replace

import numpy as np

from kmedist.data.bag_table import group_names, groups_by
from kmedist.data.collection import Collection
from kmedist.data.kept_columns import bag_column
from kmedist.data.recipes import NO_GROUP, Recipe
from kmedist.errors import DataError, listing
from kmedist.read.bag_names import NamePattern, name_pattern_for
from kmedist.read.label_table import LabelTable
from kmedist.read.labels import INCOMPLETE, as_meta, look_up, make_bag_table, plan_roles
from kmedist.read.names import Names
from kmedist.read.options import ReadOptions
from kmedist.read.subjects import note_on_subject, with_found_subjects, with_subjects

log = logging.getLogger("kmedist")


def relabel(
    data: Collection, options: ReadOptions, earlier: Recipe | None = None, group: str | None = None
) -> Collection:
    """Apply a name pattern, a label table and a choice of groups to stored data.

    Parameters
    ----------
    options
        Any ``name_pattern``, and any ``label_table`` with the columns to take from it.
    earlier
        The recipe of a model, whose name pattern and key are used where they apply.
    group
        A column to group by, or "none". With a label table, the column is that table's.
    """
    if earlier:
        options = replace(options, earlier=earlier)
    data = _with_name_fields(data, options)
    if options.label_table is not None:
        data = _with_label_table(data, options)
    if group == NO_GROUP or (group and options.label_table is None):
        data = regrouped(data, group)
    return data


def _with_name_fields(data: Collection, options: ReadOptions) -> Collection:
    """Add to ``meta`` the fields of a name pattern, taking the bags' ids for their files' names."""
    recipe = data.recipe or Recipe()
    text = options.name_pattern or options.earlier.get("name_pattern")
    # Where the pattern gave the bags themselves, the files' names are no longer known.
    if not text or (recipe.get("layout") == "column" and recipe.get("name_pattern") == text):
        return data
    names = data.ids.astype(str).tolist()
    if options.name_pattern:
        pattern: NamePattern | None = NamePattern(options.name_pattern)
    else:
        pattern = name_pattern_for(options, names, Names(()))
    if pattern is None:
        return data
    matches = [pattern.fields_in(name) for name in names]
    fields = {
        field: np.array([match[field] for match in matches], object) for field in pattern.fields
    }
    return data.with_table(data.table.with_meta(fields))


def _with_label_table(data: Collection, options: ReadOptions) -> Collection:
    """Take the roles and the carried columns that the options name from their label table."""
    table = LabelTable.read(options)
    recipe = data.recipe or Recipe()
    own_names = Names([*data.meta, *filter(None, [recipe.get("group")])])
    roles = plan_roles(own_names, "the store", table, options)
    elsewhere = [name for role in roles.in_table for name in roles.in_data[role]]
    if roles.in_data["label"] or roles.in_data["bag_weight"]:
        raise DataError(
            f"{table.name} has no column {listing(elsewhere)}. Its columns are "
            f"{listing(table.columns, 20)}."
        )
    ids = data.ids.astype(str).astype(object)
    keys = [_as_keys(data, name) for name in roles.in_data["key"]]
    found = look_up(ids, keys, roles, table, options, ids_are_files=True)
    by_role = {
        role: {name: found.columns[name] for name in names}
        for role, names in roles.in_table.items()
    }
    carried = {name: found.columns[name] for name in Names(found.columns).find_all(options.carried)}
    notes: list[str] = []
    new, is_complete = make_bag_table(ids, by_role, carried, options, notes)
    for note in notes:
        log.info("%s", note)

    if not is_complete.all():
        data = data[is_complete]
    old = data.table.with_meta(new.meta)
    data = data.with_table(
        replace(
            old,
            labels=old.labels if new.labels is None else new.labels,
            groups=old.groups if new.groups is None else new.groups,
            bag_weights=old.bag_weights if new.bag_weights is None else new.bag_weights,
            absent=found.absent | dict.fromkeys(ids[~is_complete], INCOMPLETE),
        )
    )
    data.label_names = list(options.label) if options.label else None
    if options.label and data.recipe:
        data.recipe = data.recipe | {"label": options.label}
        data.recipe.pop("event", None)
        if options.event:
            data.recipe["event"] = options.event
    if data.recipe and (date_formats := table.date_formats(options)):
        data.recipe = data.recipe | {"label_dates": date_formats}

    if roles.in_data["group"]:
        return regrouped(data, roles.in_data["group"][0])
    has_given_groups = data.groups is not None and not recipe.get("subject")
    is_settled = new.groups is not None or has_given_groups or recipe.get("subject") == NO_GROUP
    if is_settled or not options.finds_groups:
        return data
    unused = {
        name: as_meta(name, column, options)[is_complete]
        for name, column in found.columns.items()
        if name != found.key and name not in roles.used_in_table
    }
    search = recipe | {"label_key": next(iter(roles.in_data["key"]), None), "subject": None}
    if options.name_pattern:
        search["name_pattern"] = options.name_pattern
    grouped, subject = with_subjects(data.table, search, unused)
    if subject is None:
        return data
    log.info("%s", note_on_subject(subject))
    data = data.with_table(grouped)
    if data.recipe:
        data.recipe = data.recipe | {"subject": subject}
    return data


def _as_keys(data: Collection, name: str) -> np.ndarray:
    """Return a column of the stored bags as (n,) text, with None for a gap."""
    column = bag_column(data, name)
    if column is None:
        raise DataError(f"The stored bags have no column {name!r} to look up in the label table.")
    return np.where(column.isna(), np.array(None), group_names(column.to_numpy()).astype(object))


def regrouped(data: Collection, group: str) -> Collection:
    """Group stored data by a column that it has, or leave its bags apart for "none"."""
    if group == NO_GROUP:
        groups = None
        changes = Recipe(group=None, subject=NO_GROUP)
    else:
        column = bag_column(data, group)
        if column is None:
            raise DataError(
                f"The stored bags have no column {group!r} to group by, only "
                f"{listing(data.meta) or 'their ids'}. Give it in a --label-table."
            )
        groups = groups_by(column.to_numpy(), data.ids)
        changes = Recipe(group=group, subject=None)
    data = data.with_table(replace(data.table, groups=groups))
    if data.recipe:
        data.recipe = data.recipe | changes
    elif groups is None and with_found_subjects(data).groups is not None:
        # No recipe can record the choice, so each bag is made a group of its own.
        return data.with_table(replace(data.table, groups=data.ids))
    return data
