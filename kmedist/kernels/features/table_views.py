"""``TableViews``: views of each table of a bag apart, and for events the views of those too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kmedist.kernels.blocks import Block
from kmedist.kernels.features.event_scalings import ScaledEvents
from kmedist.kernels.features.event_views import EVENT_VIEWS, EventView, RankedView
from kmedist.kernels.features.scalings import FittedArrays
from kmedist.kernels.features.views import VIEWS, BagView, Quantiles, View, Views, sums_by_view

# The views of events say much the same as these, and each further member makes weights noisier.
_ALSO_IN_EVENTS = ("moments", "quantiles", "shares")


def table_prefix(position: int) -> str:
    """Give what the names of a table's arrays begin with."""
    return f"table{position}_"


@dataclass(frozen=True, eq=False)
class TableRows:
    """Picks one table's rows from a block, and the ``columns`` that its views of points see.

    ``marker`` is the column that is 1 in those rows, or −1 if all the rows are the table's.
    """

    marker: int
    columns: np.ndarray

    def __call__(self, block: Block) -> tuple[np.ndarray | slice, Block]:
        """Give the positions of the bags that have any such rows, and those bags' block."""
        if self.marker < 0:
            points = block.points[:, self.columns]
            return slice(None), Block(points, block.weights, block.offsets, events=block.events)
        rows = np.flatnonzero(block.points[:, self.marker] == 1)
        offsets = np.searchsorted(rows, block.offsets)
        return np.flatnonzero(np.diff(offsets)), Block(
            block.points[np.ix_(rows, self.columns)],
            block.weights[rows],
            np.unique(offsets),
            events=None if block.events is None else block.events[rows],
        )


class OfTable(BagView):
    """A view of one table's rows, under a name that says which table, if there are several."""

    def __init__(self, view: View | EventView, table: str) -> None:
        self.view = view
        self.table = table
        self.kind = view.kind
        self.name = f"{table}/{view.name}" if table else view.name

    @property
    def description(self) -> str:
        description = self.view.description
        return f"{self.table}: {description}" if self.table else description

    @property
    def sum_width(self) -> int:
        return self.view.sum_width

    @property
    def width(self) -> int:
        return self.view.width

    def link(self, sums: np.ndarray) -> np.ndarray:
        return self.view.link(sums)

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        return self.view.pull_back(sums, gradients)


class PointsOfTable(OfTable):
    """A view of points, whose sums are divided by the table's share of the bag, their last column.

    A bag that lacks the table is given the training points' sums, and so looks ordinary.
    """

    @property
    def sum_width(self) -> int:
        return self.view.sum_width + 1

    def _normalised(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        has_rows = sums[:, -1:] > 0
        shares = np.where(has_rows, sums[:, -1:], np.inf)
        typical = self.view.arrays[f"{self.view.name}_typical"]
        return np.where(has_rows, sums[:, :-1] / shares, typical), shares

    def link(self, sums: np.ndarray) -> np.ndarray:
        return self.view.link(self._normalised(sums)[0])

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        normalised, shares = self._normalised(sums)
        by_sum = self.view.pull_back(normalised, gradients) / shares
        return np.hstack([by_sum, -(by_sum * normalised).sum(axis=1, keepdims=True)])


def of_table(view: View | EventView, table: str) -> OfTable:
    return PointsOfTable(view, table) if isinstance(view, View) else OfTable(view, table)


def table_sums(
    views: Sequence[OfTable], rows: TableRows, block: Block, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the sums of each of some views of one table."""
    bags, own = rows(block)
    if not len(own):
        return
    of_points = [each.view for each in views if isinstance(each.view, View)]
    shares = np.add.reduceat(own.weights, own.offsets[:-1])
    sums = {name: np.c_[each, shares] for name, each in sums_by_view(of_points, own, dtype)}
    if of_events := [each.view for each in views if isinstance(each.view, EventView)]:
        events = ScaledEvents(own, of_events[0].arrays)
        sums |= {view.name: view.sums(events) for view in of_events}
    for view in views:
        of_all_bags = np.zeros((block.n_bags, view.sum_width))
        of_all_bags[bags] = sums[view.view.name]
        yield view.name, of_all_bags


def aggregate_views(features: Views) -> list[str]:
    """Name the views of events whose features are each one aggregate, with the quantiles beside."""
    inner = {name: view.view for name, view in features.views.items() if isinstance(view, OfTable)}
    if not any(isinstance(view, RankedView) for view in inner.values()):
        return []
    return [name for name, view in inner.items() if isinstance(view, RankedView | Quantiles)]


@dataclass(frozen=True, repr=False)
class TableViews(Views, name="table_views"):
    """The views of data that has several ``tables``, or events. A lone table's name is empty.

    The views on the standard scale that name no table are of all the rows and columns.
    """

    tables: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tables", tuple(self.tables))

    @staticmethod
    def _is_known(name: str) -> bool:
        return name.rpartition("/")[2] in VIEWS | EVENT_VIEWS

    @cached_property
    def member_names(self) -> tuple[str, ...]:
        if not aggregate_views(self):
            return self.names
        return tuple(name for name, view in self.views.items() if view.kind not in _ALSO_IN_EVENTS)

    @cached_property
    def _arrays_by_table(self) -> dict[str, FittedArrays]:
        return {
            table: {
                name.removeprefix(table_prefix(position)): values
                for name, values in self.arrays.items()
                if name.startswith(table_prefix(position))
            }
            for position, table in enumerate(self.tables)
        }

    def _view_named(self, name: str) -> BagView:
        table, _, own_name = name.rpartition("/")
        arrays = self._arrays_by_table.get(table, {})
        if own_name in EVENT_VIEWS:
            return of_table(EVENT_VIEWS[own_name](arrays), table)
        if f"{own_name}_typical" not in arrays:
            return super()._view_named(name)
        kind, scaling = VIEWS[own_name]
        return of_table(kind(scaling, arrays), table)

    def _sums_by_view(self, points: Block) -> Iterator[tuple[str, np.ndarray]]:
        yield from super()._sums_by_view(points)
        of_tables = [view for view in self.views.values() if isinstance(view, OfTable)]
        for table, arrays in self._arrays_by_table.items():
            if views := [view for view in of_tables if view.table == table]:
                rows = TableRows(int(arrays["columns"][0]), arrays["columns"][1:])
                yield from table_sums(views, rows, points, self.dtype)
