"""Making labelled bags, Gaussians or a table of the points that the pipeline reads."""

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.compute.execution import compute
from kmedist.data import Bags, Gaussians
from kmedist.data.bag_table import stated_order
from kmedist.data.checks import check_weight_summary
from kmedist.data.events import Events
from kmedist.data.points import offsets_of
from kmedist.data.preprocessing import TABLE
from kmedist.data.recipes import FILLING
from kmedist.data.spelling import MISSING_WORDS
from kmedist.data.table import Table
from kmedist.errors import DataError, OptionError, listing
from kmedist.read.aggregates import CHOOSING, aggregated
from kmedist.read.bag_totals import BagTotals
from kmedist.read.events import cut_events
from kmedist.read.formats.anndata import is_anndata
from kmedist.read.formats.frames import TableSource
from kmedist.read.input_summary import report, with_event_columns
from kmedist.read.label_table import BagColumn
from kmedist.read.labels import label_bags
from kmedist.read.options import ReadOptions
from kmedist.read.pipeline import ReadPoints, read_points
from kmedist.read.source import FILE
from kmedist.read.source_values import written_numbers
from kmedist.read.values import as_objects

ReadCollection = TypeVar("ReadCollection", Bags, Gaussians)

_MAX_IDS_SEARCHED_FOR_COMMENTS = 100_000


def bags_from(source: TableSource, options: ReadOptions) -> Bags:
    """Read bags, with options that ``following`` has completed."""
    if options.errors:
        raise OptionError("The earlier data had error columns. Read this with read_gaussians too.")
    read = read_points(source, options)
    bags = _as_events(read) if read.plan.time else _as_bags(read)
    return _reported(_with_label_order(bags, source, options))


def gaussians_from(source: TableSource, options: ReadOptions) -> Gaussians:
    """Read a Gaussian from each row, with options that ``following`` has completed."""
    if not options.errors:
        raise OptionError(
            "Say which column holds each value's error, as in errors={'u': 'sig_u'} "
            "(--errors u=sig_u)."
        )
    if options.weight:
        raise OptionError(
            "A Gaussian has no points to weigh. Give its weight as bag_weight (--bag-weight)."
        )
    if options.missing in FILLING:
        raise OptionError(
            "An imputed value would have no honest error. Use missing='drop' (--missing drop)."
        )
    read = read_points(source, options, by_row=True)
    n_rows = read.summary["n_rows"]
    id_columns = read.plan.roles.id
    ids = _values_of(read, id_columns[0]) if id_columns else np.arange(n_rows)
    return _reported(
        _as_collection(read, Gaussians, ids, np.ones(n_rows, np.int64), np.ones(n_rows))
    )


def table_from(source: TableSource, options: ReadOptions) -> Table:
    """Read rows that stand alone, with options that ``following`` has completed."""
    read = read_points(source, options, by_row=True)
    table = _as_table(read)
    table.written_numbers = partial(written_numbers, read.opened.source, options.na_values or ())
    return table


def read_compared(source: TableSource, options: ReadOptions) -> Bags | Table:
    """Read one side of a comparison, whose gaps and categories are its own.

    It is a table, which holds nothing for each row, if its rows have nothing but values.
    """
    read = read_points(source, options.for_comparing())
    summary = read.summary
    if summary["n_imputed"]:
        summary["notes"].append(f"Its {summary['n_imputed']:,} gaps count as gaps.")
        summary["n_imputed"] = 0
    if read.plan.time:
        return _reported(_as_events(read))
    if read.bags is not None or read.per_row or read.plan.weight:
        return _reported(_as_bags(read))
    return _as_table(read)


def _with_label_order(bags: Bags, source: Any, options: ReadOptions) -> Bags:
    """Keep the order of a label that is an ordered categorical of a frame or of an AnnData."""
    for frame in (options.label_table, source.obs if is_anndata(source) else source):
        if options.label and isinstance(frame, pd.DataFrame) and options.label[0] in frame:
            order = stated_order(frame[options.label[0]])
            return bags.with_table(replace(bags.table, label_order=order))
    return bags


def _reported(collection: ReadCollection) -> ReadCollection:
    assert collection.summary is not None
    report(collection.summary)
    return collection


def _as_events(read: ReadPoints) -> Events:
    """Make a log of all the entities, and cut the bags from it.

    A label table that is keyed by another column than the bag's labels the entities themselves.
    """
    opened = read.opened
    table = opened.label_table
    keys = opened.roles.in_data["key"]
    if keys and keys != [read.plan.bag] and not opened.roles.is_key_optional:
        if table and table.names.find(opened.options.cutoff or ""):
            raise OptionError(
                "A label table with cut-offs has a row for each bag, so its key must be the bag's "
                f"own column, and not {listing(keys)}."
            )
        table = None
    else:
        roles = replace(opened.roles, in_table={role: [] for role in opened.roles.in_table})
        read = replace(read, opened=replace(opened, label_table=None, roles=roles))
    log = _as_bags(read)
    assert log.summary is not None
    events = cut_events(log, table, opened.roles, opened.options, log.summary["notes"], True)
    events.summary = with_event_columns(log.summary, events.preprocessor)
    return events


def _as_table(read: ReadPoints) -> Table:
    roles = read.plan.roles
    names = {"label": roles.label, "group": roles.group, "bag_weight": roles.bag_weight}
    arrays = {role: [read.per_row[name] for name in names[role]] for role in names}
    table = Table(read.points, read.columns, arrays, read.recipe)
    table.summary = read.summary
    report(read.summary)
    return table


def _as_bags(read: ReadPoints) -> Bags:
    bags = read.bags
    if bags is None:
        if read.plan.weight:
            raise OptionError(
                "Each row is an example here, so give its weight as bag_weight (--bag-weight), or "
                "give --bag."
            )
        n_rows = read.summary["n_rows"]
        sizes = np.ones(n_rows, np.int64)
        return _as_collection(read, Bags, np.arange(n_rows), sizes, np.ones(n_rows))
    ids = bags.ids.to_numpy(zero_copy_only=False)
    if bags.weights is None:
        totals = bags.sizes.astype(np.float64)
    else:
        # Earlier data has shown that the column weighs points. A day may have one for each bag.
        is_settled = read.opened.options.earlier.get("weight") == read.plan.weight
        totals = check_weight_summary(bags.weights.T, ids, is_settled)
    if read.plan.na_values is None:
        read.summary["notes"] += _notes_on_ids_like_na(bags, ids)
    _refuse_commented_rows(ids[:_MAX_IDS_SEARCHED_FOR_COMMENTS])
    return _as_collection(read, Bags, ids, bags.sizes, totals)


def _notes_on_ids_like_na(bags: BagTotals, ids: np.ndarray) -> list[str]:
    suspects = np.flatnonzero(pc.is_in(bags.ids, pa.array(MISSING_WORDS)))
    if not suspects.size:
        return []
    return [
        f"The id {listing(ids[suspects])} names a bag ({bags.sizes[suspects].sum():,} rows); if it "
        "means a missing id, list it in --na-values."
    ]


def _refuse_commented_rows(ids: np.ndarray) -> None:
    """Refuse the ids a and #a together, since the rows of #a may be meant as comments."""
    uncommented = {name[1:] for name in ids if name.startswith("#")}
    twins = sorted(uncommented.intersection(ids))
    if twins:
        raise DataError(
            f"Some rows of {listing(twins)} begin with #, which could make them comments or other "
            "bags. Put a space after the # to skip them, or else rename those bags."
        )


def _as_collection(
    read: ReadPoints,
    kind: type[ReadCollection],
    ids: np.ndarray,
    sizes: np.ndarray,
    weight_totals: np.ndarray,
) -> ReadCollection:
    """Label m bags or Gaussians, and leave out the incomplete ones.

    The last three arguments have shape (m,).
    """
    opened = read.opened
    meta_names: list[str] = _meta_names(read)
    names = dict.fromkeys([*read.plan.roles.needed, *meta_names])
    labelled = label_bags(
        ids,
        {name: _bag_column(read, name) for name in names},
        meta_names,
        replace(opened.roles, in_data=opened.roles.in_data | {"group": read.plan.roles.group}),
        opened.label_table,
        opened.options,
        read.recipe,
        ids_are_files=read.plan.bag == FILE,
    )
    table = replace(labelled.table, absent={**labelled.table.absent, **read.absent})
    table = table.with_input_paths(read.points.input_paths)
    collection = kind.from_parts(
        read.points, offsets_of(sizes), table.from_ids(ids), read.columns, weight_totals
    )
    if not labelled.is_complete.all():
        collection = collection[labelled.is_complete]
    collection = collection.with_table(table)
    collection.recipe = read.recipe
    if labelled.subject:
        collection.recipe = read.recipe | {"subject": labelled.subject}
    summary = read.summary
    summary["n_dropped_bags"] += int((~labelled.is_complete).sum())
    summary["notes"] += labelled.notes
    collection.summary = summary
    return collection


def _meta_names(read: ReadPoints) -> list[str]:
    """Name the source's columns that go into ``meta``."""
    plan = read.plan
    roles = plan.roles
    keys = [name for name in roles.key if name != plan.bag and name not in roles.group]
    names = [*roles.carried, *keys]
    if read.bags is None:
        return names
    names += [name for name in plan.watched if name not in plan.features]
    if plan.time:
        names += [name for name in plan.features if name not in (plan.time, TABLE)]
    return [
        name
        for name in dict.fromkeys(names)
        if read.bags.is_constant(name) or name in plan.aggregated
    ]


def _values_of(read: ReadPoints, name: str) -> np.ndarray:
    """Give a column's value for each bag, or for each row that stands alone."""
    bags = read.bags
    if bags is None:
        return compute(read.per_row[name])
    if name in bags.values:
        return as_objects(bags.values[name])
    return np.full(len(bags.ids), bags.numbers[name], np.float64)


def _bag_column(read: ReadPoints, name: str) -> BagColumn:
    """Give a column's cell for each bag. A label that varies within bags is aggregated."""
    source = read.opened.source
    declared = read.plan.types.get(name)
    how = read.opened.options.label_from
    if read.bags is None or how is None or name not in read.plan.aggregated:
        return BagColumn(_values_of(read, name), source.name, source.decimal, declared)
    weights = read.points.arrays.get("weights")
    labels = aggregated(read.per_row[name], weights, read.bags.sizes, how)
    return BagColumn(labels, source.name, source.decimal, declared if how in CHOOSING else None)
