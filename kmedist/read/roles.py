"""TEMPORARY: joins the old pipeline to ``labels.plan_roles``. Delete it with that pipeline."""

from kmedist.read import labels
from kmedist.read.catalog import Catalog
from kmedist.read.label_table import LabelTable
from kmedist.read.options import ReadOptions


def plan_catalog_roles(
    catalog: Catalog, table: LabelTable | None, options: ReadOptions
) -> labels.RolePlan:
    plan = labels.plan_roles(catalog.names, catalog.name, table, options)
    names = catalog.names
    taken = set(names.find_all(names.split([*(options.columns or ()), *(options.keep or ())])))
    taken.update(name for role in labels.ROLES for name in plan.in_data[role])
    taken.update(plan.shadowed)
    carried = dict.fromkeys(names.find_all(options.carried))
    plan.in_data["carried"] = [
        name for name in carried if name not in taken and catalog.is_in_every_sheet(name)
    ]
    plan.in_data["id"] = []
    plan.in_data["shadowed"] = plan.shadowed
    return plan
