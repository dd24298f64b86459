"""Giving stored data new labels, groups or bag weights from a label table."""

from dataclasses import replace

from kmedist.data import Collection
from kmedist.readers.bag_values import BagColumn, make_bag_table
from kmedist.readers.label_table import LabelTable
from kmedist.readers.options import ReadOptions
from kmedist.readers.roles import plan_roles


def relabelled(data: Collection, options: ReadOptions) -> Collection:
    """The data with the roles that the options name taken from their label table."""
    table = LabelTable.read(options)
    ids = data.ids.astype(str).astype(object)
    roles = plan_roles(None, table, options)
    _, cells = table.look_up(ids, roles.table_key, roles.used_in_table, are_files=True)
    columns = {
        role: {name: BagColumn(cells[name], table.name, table.decimal) for name in names}
        for role, names in roles.in_table.items()
    }
    new, is_complete = make_bag_table(ids, columns, {}, options)
    if not is_complete.all():
        data = data[is_complete]
    changes = {
        name: getattr(new, name)
        for name in ("labels", "groups", "bag_weights")
        if getattr(new, name) is not None
    }
    return data.with_table(replace(data.table, **changes))
