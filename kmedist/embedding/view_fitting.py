"""Fitting ``TableViews``: the views of each table's points, and those of its events."""

from functools import partial

import numpy as np

from kmedist.data.distributions import Distributions
from kmedist.data.events import Events
from kmedist.data.preprocessing import TABLE, OneHot, Preprocessor
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.sampling import choose_bags, distinct_points
from kmedist.kernels.blocks import Block
from kmedist.kernels.event_rows import EventRows
from kmedist.kernels.features.event_scalings import ScaledEvents, fit_event_scalings
from kmedist.kernels.features.event_views import EVENT_VIEWS, EventView
from kmedist.kernels.features.scalings import NORMAL, STANDARD, FittedArrays
from kmedist.kernels.features.table_views import (
    OfTable,
    TableRows,
    TableViews,
    of_table,
    table_prefix,
    table_sums,
)
from kmedist.kernels.features.views import MAX_SUMS, VIEWS, BagView, View, fit_views, sums_by_view

# Novelty compares whole bags by these.
_VIEWS_OF_ALL_ROWS = ("moments_standard", "shape_standard")
# The views of events describe each column, and these add quantiles and populations of rows.
_VIEWS_BESIDE_EVENTS = ("presence_normal", "quantiles_normal", "shares_normal")
# A wider one-hot block would swamp the numbers in the distances between events.
_MAX_CATEGORIES_BESIDE_NUMBERS = 8
_MAX_SCALED_ROWS = 2**17
_RANKED_BAGS = 2048
_MIN_POINTS = 3
_UNSEEN_SPREAD = 1e100


def has_tables_or_events(bags: Distributions) -> bool:
    preprocessor = bags.preprocessor
    return (
        bags.points.has("samples")
        and not bags.points.has("covariances")
        and (isinstance(bags, Events) or bool(preprocessor and preprocessor.tables))
    )


def fit_table_views(
    bags: Distributions, points: np.ndarray, weights: np.ndarray, seed: int, dtype: str
) -> TableViews:
    """Fit the views of some bags, given a sample of distinct (n, d) points with (n,) weights."""
    preprocessor = bags.preprocessor
    assert preprocessor is not None
    assert bags.columns is not None
    arrays, of_all_rows = _fit_to_all_rows(preprocessor, points, weights, seed)
    views: list[BagView] = list(of_all_rows)
    tables = preprocessor.tables or {"": list(preprocessor.columns)}
    sample = bags.sample() if isinstance(bags, Events) else None
    for position, (table, names) in enumerate(tables.items()):
        columns = [bags.columns.index(name) for name in _point_columns(preprocessor, names)]
        marker = bags.columns.index(f"{TABLE}={table}") if table else -1
        rows = TableRows(marker, np.array(columns, np.int64))
        own, own_views = _fit_to_points(rows, points, weights, sample is not None, seed, dtype)
        views += [of_table(view, table) for view in own_views]
        if sample is not None:
            assert isinstance(bags, Events)
            views += _fit_to_events(bags, sample, table, rows, own)
        own["columns"] = np.r_[marker, rows.columns]
        arrays |= {table_prefix(position) + name: values for name, values in own.items()}
    return TableViews(tables=tuple(tables)).from_views(views, dtype, arrays)


def _fit_to_all_rows(
    preprocessor: Preprocessor, points: np.ndarray, weights: np.ndarray, seed: int
) -> tuple[FittedArrays, list[View]]:
    """Fit the views of whole bags. They ignore ages, which rightly grow with the histories."""
    timing = preprocessor.timing
    ages = () if timing is None else (timing.column, *timing.dates)
    is_age = np.isin(preprocessor.output_columns, ages)
    arrays, views = fit_views(_VIEWS_OF_ALL_ROWS, *distinct_points(points * ~is_age, weights), seed)
    arrays["spreads"][is_age] = _UNSEEN_SPREAD
    return arrays, views


def _point_columns(preprocessor: Preprocessor, names: list[str]) -> list[str]:
    """Name the output columns of a table that its views of points see."""
    encodings = preprocessor.steps_of(OneHot)
    if preprocessor.timing is not None:
        is_narrow = {
            name: len(step.categories) <= _MAX_CATEGORIES_BESIDE_NUMBERS
            for name, step in encodings.items()
        }
        names = [name for name in names if is_narrow.get(name, True)]
    return [
        output
        for name in names
        if name in preprocessor.columns
        for output in preprocessor.outputs_of(name)
    ]


def _fit_to_points(
    rows: TableRows,
    points: np.ndarray,
    weights: np.ndarray,
    are_events: bool,
    seed: int,
    dtype: str,
) -> tuple[FittedArrays, list[View]]:
    """Fit the views of one table's points, and find the sums that stand in for an empty bag."""
    _, block = rows(Block(points, weights, np.array([0, len(points)])))
    if len(block) < _MIN_POINTS or not len(rows.columns):
        return {}, []
    points, weights = distinct_points(block.points, block.weights)
    of_any_data = [name for name, (_, scaling) in VIEWS.items() if scaling in (STANDARD, NORMAL)]
    arrays, views = fit_views(
        _VIEWS_BESIDE_EVENTS if are_events else of_any_data, points, weights, seed
    )
    pooled = Block(points, weights / weights.sum(), np.array([0, len(points)]))
    arrays |= {f"{name}_typical": sums[0] for name, sums in sums_by_view(views, pooled, dtype)}
    return arrays, views


def _fit_to_events(
    bags: Events, sample: Events, table: str, rows: TableRows, arrays: FittedArrays
) -> list[OfTable]:
    """Fit the views of one table's events, and add what they need to its ``arrays``."""
    filled = sample.take(np.flatnonzero(sample.counts))
    if not len(filled):
        return []
    present, block = rows(filled.as_block())
    if len(block) < _MIN_POINTS:
        return []
    assert block.events is not None
    owners = np.repeat(filled.entities[present], np.diff(block.offsets))
    preprocessor = bags.preprocessor
    own = preprocessor.tables.get(table, preprocessor.columns)
    all_numbers, all_texts = preprocessor.event_columns
    numbers, texts = (
        np.flatnonzero([name in own for name in names]) for names in (all_numbers, all_texts)
    )
    has_categories = np.array([bool(preprocessor.categories[all_texts[j]]) for j in texts], bool)
    chosen = choose_bags(None, len(block), _MAX_SCALED_ROWS, np.random.default_rng(36))
    event_rows = EventRows(block.events[chosen], len(all_numbers))
    arrays |= fit_event_scalings(event_rows, owners[chosen], numbers, texts, has_categories)

    views: list[EventView] = [kind(arrays) for kind in EVENT_VIEWS.values()]
    first_row = ScaledEvents(block.rows(0, 1)[1], arrays)
    for view in views:
        arrays |= view.fit_widths(first_row)
    # Large bags leave the sample with too few to rank.
    ranked = sample if len(sample) >= min(len(bags), _RANKED_BAGS) else bags
    ranked = ranked.take(
        choose_bags(ranked.bag_weights, len(ranked), _RANKED_BAGS, np.random.default_rng(37))
    )
    widths = [view.sum_width for view in views]
    reduction = BagReduction(
        partial=partial(_sums_side_by_side, [of_table(view, table) for view in views], rows),
        width=sum(widths),
        max_bags=max(1, MAX_SUMS // sum(widths)),
    )
    all_sums = np.split(reduce_bags(ranked, reduction).compute(), np.cumsum(widths)[:-1], axis=1)
    fitted = []
    for view, sums in zip(views, all_sums, strict=True):
        if (link := view.fit(sums)) is not None:
            arrays |= link
            fitted.append(of_table(view, table))
    return fitted


def _sums_side_by_side(views: list[OfTable], rows: TableRows, block: Block) -> np.ndarray:
    sums = [each for _, each in table_sums(views, rows, block, "float64")]
    return (
        np.hstack(sums) if sums else np.zeros((block.n_bags, sum(view.sum_width for view in views)))
    )
