"""Settling how each column of dates is written, once for all the files."""

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_value, unique_name
from kmedist.read.catalog import Catalog
from kmedist.read.options import ReadOptions
from kmedist.read.placed_parts import PlacedPart, batched
from kmedist.read.survey import add_reading
from kmedist.read.times import DAY_FIRST, MONTH_FIRST, day_orders
from kmedist.read.windows import Window


def date_forms(catalog: Catalog, options: ReadOptions) -> dict[str, str]:
    """The format of each column of ``dates`` and of any window's, or empty where none is needed."""
    forms = {
        name: form
        for pattern, form in (options.dates or {}).items()
        for name in catalog.select([pattern], "dates")
    }
    if options.window and (window := Window.from_text(options.window)).unit:
        forms.setdefault(catalog.require(window.column, "window"), "")
    for earlier_name, form in options.earlier.get("dates", {}).items():
        name = catalog.names.find(earlier_name)
        if name in forms and not forms[name]:
            forms[name] = form
    unsettled = [name for name, form in forms.items() if not form]
    for name, sample in (catalog.sample(unsettled) if unsettled else {}).items():
        if any(map(day_orders, sample)):
            forms[name] = _order_in_all(catalog, name)
    return forms


def _order_in_all(catalog: Catalog, name: str) -> str:
    """Whether the day or the month is first. If the dates do not settle it, parsing says so."""
    graph = Graph()
    task = unique_name("dates")
    shared = add_value(graph, unique_name("column"), name)
    batches = batched(catalog.parts([name]), lambda placed: placed.part.n_bytes)
    keys = [
        add_reading(graph, (task, i), _orders, shared, parts) for i, parts in enumerate(batches)
    ]
    shown = set().union(*run_graph(graph, keys, "Reading dates")) & {DAY_FIRST, MONTH_FIRST}
    return shown.pop() if len(shown) == 1 else ""


def _orders(name: str, parts: list[PlacedPart]) -> set[str]:
    return set().union(*(day_orders(placed.read((), [name])[name]) for placed in parts))
