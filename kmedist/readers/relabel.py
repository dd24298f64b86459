"""Giving stored data new labels, groups, bag weights or other columns from a label table."""

from dataclasses import replace

import numpy as np

from kmedist.data import Collection
from kmedist.data.bag_columns import bag_column
from kmedist.readers.bag_values import as_meta, make_bag_table
from kmedist.readers.label_table import LabelTable
from kmedist.readers.name_pattern import NamePattern
from kmedist.readers.names import Names
from kmedist.readers.options import ReadOptions
from kmedist.readers.path_fields import pattern_fields
from kmedist.readers.replicates import parts_replicates, with_label_keys
from kmedist.readers.roles import plan_roles


def relabelled(data: Collection, options: ReadOptions) -> Collection:
    """The data with the roles and carried columns that the options name, from their label table."""
    table = LabelTable.read(options)
    ids = data.ids.astype(str).astype(object)
    fields = Names([*data.meta, *filter(None, [(data.recipe or {}).get("group")])])
    roles = plan_roles(None, table, options, fields)
    key_column = bag_column(data, roles.in_data["key"][0]) if roles.in_data["key"] else None
    keys = ids if key_column is None else key_column.astype(str).to_numpy(object)
    _, cells = table.look_up(keys, roles.table_key, roles.used_in_table, key_column is None)
    columns = {
        role: {name: table.bag_column(name, cells[name]) for name in names}
        for role, names in roles.in_table.items()
    }
    carried = {
        name: as_meta(table.bag_column(name, cells[name]), options.na_values)
        for name in Names(cells).find_all(options.carried)
    }
    new, is_complete = make_bag_table(ids, columns, carried, options)
    if not is_complete.all():
        data = data[is_complete]
    changes = {
        name: getattr(new, name)
        for name in ("labels", "groups", "bag_weights")
        if getattr(new, name) is not None
    }
    joined = replace(data.table.with_meta(new.meta), **changes)
    if roles.in_table["label"] and parts_replicates(keys[is_complete], joined.groups):
        joined = with_label_keys(joined, keys[is_complete], data.recipe or {})
    return data.with_table(joined)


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
