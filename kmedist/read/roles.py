"""Finding the columns that name a row's bag, and that hold its label, group and bag weight."""

from dataclasses import dataclass

from kmedist.errors import DataError, LabelKeyError, OptionError, listing
from kmedist.read.catalog import Catalog
from kmedist.read.label_table import LabelTable
from kmedist.read.layout import RoleColumns
from kmedist.read.name_pattern import NamePattern
from kmedist.read.names import Names
from kmedist.read.options import ReadOptions

ROLES = ("label", "group", "bag_weight")


@dataclass
class RolePlan:
    """Where the column for each of ``ROLES`` is: in the data, or in the label table.

    ``in_data`` has four more entries. "key" is the column to look up in the label table, "id" the
    one that names rows that stand alone, "shadowed" those that the label table overrides, and
    "carried" those that go into ``meta``.
    """

    in_data: RoleColumns
    in_table: RoleColumns
    # The label table's column of ids, or None if it is to be found by its values.
    table_key: str | None = None

    @property
    def used_in_table(self) -> list[str]:
        return [name for names in self.in_table.values() for name in names]


def plan_roles(
    catalog: Catalog | None,
    table: LabelTable | None,
    options: ReadOptions,
    stored_fields: Names | None = None,
) -> RolePlan:
    """Find the columns that the options name.

    Without a catalog the data is in a store, whose ``stored_fields`` can serve as a key.
    """
    data_names = catalog.names if catalog else Names(())
    table_names = table.names if table else Names(())
    wanted = {
        "label": Names([*data_names.all, *table_names.all]).split(options.label or ()),
        "group": [options.group] if options.group else [],
        "bag_weight": [options.bag_weight] if options.bag_weight else [],
    }
    plan = RolePlan(
        in_data={role: [] for role in (*ROLES, "key", "id", "shadowed", "carried")},
        in_table={role: [] for role in ROLES},
    )
    for role, names in wanted.items():
        for name in filter(None, names):
            table_column = table_names.find(name)
            if table_column:
                plan.in_table[role].append(table_column)
                plan.in_data["shadowed"] += data_names.find_all([name])
            elif table and not data_names.find(name):
                raise DataError(
                    f"{table.name} has no {role} column {name!r}. Its columns are "
                    f"{listing(table.columns, 20)}."
                )
            elif catalog:
                plan.in_data[role].append(catalog.require(name, role.replace("_", " ")))
    if table is not None:
        has_role = any(options.label or ()) or options.group or options.bag_weight
        if not has_role and not options.carried and not options.earlier:
            raise OptionError("Say which column of the label table to use, with label= (--label).")
        fields = stored_fields or data_names
        plan.in_data["key"], plan.table_key = _join_columns(fields, table, options)
    if catalog:
        _add_carried(plan, catalog, table_names, options)
    return plan


def _add_carried(
    plan: RolePlan, catalog: Catalog, table_names: Names, options: ReadOptions
) -> None:
    """Find the carried columns in the data, but for those that are asked for in another way."""
    names = catalog.names
    taken = set(names.find_all(names.split([*(options.columns or ()), *(options.keep or ())])))
    taken.update(name for role in ROLES for name in plan.in_data[role])
    for name in dict.fromkeys(names.find_all(options.carried)):
        if name in taken:
            continue
        if table_names.find(name):
            plan.in_data["shadowed"].append(name)
        elif catalog.is_in_every_sheet(name):
            plan.in_data["carried"].append(name)


def _join_columns(
    data_names: Names, table: LabelTable, options: ReadOptions
) -> tuple[list[str], str | None]:
    """The data's column to look up, unless that is the bags' ids; and the table's, if known."""
    label_key = options.label_key or _lone_pattern_field(table, options)
    field, _, column = (label_key or options.bag or "").partition("=")
    if not label_key and (options.window or len(table.names.split([field])) > 1):
        return [], table.joint_key(options)
    data_key = data_names.find(field)
    table_key = table.names.find(column or field) if field else None
    sides = [data_key, table_key]
    is_valid = all(sides) if column else any(sides)
    if options.label_key and not is_valid:
        raise LabelKeyError(
            f"label_key is {options.label_key!r}. It must be a field of the data, a column of "
            f"{table.name} ({listing(table.columns, 12)}), or one of each as FIELD=COLUMN."
        )
    return [data_key] if data_key and label_key else [], table_key


def _lone_pattern_field(table: LabelTable, options: ReadOptions) -> str | None:
    """Where files are bags, the only field of their names, if the table has such a column."""
    if not options.name_pattern or options.bag:
        return None
    fields = NamePattern(options.name_pattern).fields
    return fields[0] if len(fields) == 1 and table.names.find(fields[0]) else None
