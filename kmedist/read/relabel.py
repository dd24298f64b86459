"""Giving stored data new labels, groups, bag weights or other columns from a label table."""

import logging
from dataclasses import replace

import numpy as np

from kmedist.data import Collection
from kmedist.data.bag_columns import bag_column
from kmedist.data.bag_table import groups_by
from kmedist.data.recipes import NO_GROUP, Recipe
from kmedist.errors import DataError, listing
from kmedist.read.bag_values import INCOMPLETE, as_meta, make_bag_table
from kmedist.read.label_table import LabelTable
from kmedist.read.name_pattern import NamePattern
from kmedist.read.names import Names, is_unnamed
from kmedist.read.options import ReadOptions
from kmedist.read.path_fields import pattern_fields
from kmedist.read.replicates import note_on_subject, with_found_subjects, with_subjects
from kmedist.read.roles import plan_roles


def relabelled(data: Collection, options: ReadOptions) -> Collection:
    """The data with the roles and carried columns that the options name, from their label table."""
    table = LabelTable.read(options)
    ids = data.ids.astype(str).astype(object)
    fields = Names([*data.meta, *filter(None, [(data.recipe or {}).get("group")])])
    roles = plan_roles(None, table, options, fields)
    key_column = bag_column(data, roles.in_data["key"][0]) if roles.in_data["key"] else None
    keys = ids if key_column is None else key_column.astype(str).to_numpy(object)
    are_files = key_column is None
    table_key, cells = table.look_up(keys, roles.table_key, roles.used_in_table, are_files)
    columns = {
        role: {name: table.bag_column(name, cells[name]) for name in names}
        for role, names in roles.in_table.items()
    }
    others = {
        name: as_meta(table.bag_column(name, column), options.na_values)
        for name, column in cells.items()
        if not is_unnamed(name)
    }
    carried = {name: others[name] for name in Names(others).find_all(options.carried)}
    new, is_complete = make_bag_table(ids, columns, carried, options)
    if not is_complete.all():
        data = data[is_complete]
    changes = {
        name: getattr(new, name)
        for name in ("labels", "groups", "bag_weights")
        if getattr(new, name) is not None
    }
    absent = table.absent_ids(table_key, keys, are_files)
    absent |= dict.fromkeys(ids[~is_complete], INCOMPLETE)
    data = data.with_table(replace(data.table.with_meta(new.meta), **changes, absent=absent))
    recipe = data.recipe or Recipe()
    has_given_groups = data.groups is not None and not recipe.get("subject")
    is_settled = new.groups is not None or has_given_groups or recipe.get("subject") == NO_GROUP
    if is_settled or not options.finds_groups:
        return data
    unused = [name for name in others if name not in (table_key, *roles.used_in_table)]
    keyed = recipe | {"label_key": next(iter(roles.in_data["key"]), None), "subject": None}
    if options.name_pattern:
        keyed["name_pattern"] = options.name_pattern
    candidates = {name: others[name][is_complete] for name in unused}
    grouped, subject = with_subjects(data.table, keyed, candidates)
    if subject is None:
        return data
    logging.getLogger("kmedist").info("%s", note_on_subject(subject))
    data = data.with_table(grouped)
    data.recipe = data.recipe and data.recipe | {"subject": subject}
    return data


def regrouped(data: Collection, group: str) -> Collection:
    """Give stored data the groups of a column that it has, or none."""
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
    data.recipe = data.recipe and data.recipe | changes
    if not data.recipe and groups is None and with_found_subjects(data).groups is not None:
        # No recipe can record the choice, so each bag is made a group of its own.
        return data.with_table(replace(data.table, groups=data.ids))
    return data


def with_pattern_fields(data: Collection, name_pattern: str) -> Collection:
    """Stored data with the fields of its files' names, which are its bags' ids, in ``meta``."""
    recipe = data.recipe or {}
    if recipe.get("layout") == "column" and recipe.get("name_pattern") == name_pattern:
        # The pattern gave the bags themselves, and the files' names are no longer known.
        return data
    pattern = NamePattern(name_pattern)
    matches = [pattern_fields(pattern, str(name)) for name in data.ids]
    fields = {
        field: np.array([match[field] for match in matches], object) for field in pattern.fields
    }
    return data.with_table(data.table.with_meta(fields))
