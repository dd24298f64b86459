"""Cutting labelled bags of events from a log: one for each entity, or for each label table's row."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.bags import Bags
from kmedist.data.event_log import time_ranges
from kmedist.data.events import Events
from kmedist.data.recipes import NO_GROUP, Recipe, timing_of
from kmedist.data.timing import Timing, parse_span
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.read.cutoffs import Cutoffs, possible_cutoffs, refuse_unnamed_cutoffs
from kmedist.read.label_table import LabelTable, RowMatch
from kmedist.read.labels import INCOMPLETE, RolePlan, make_bag_table, match_rows
from kmedist.read.names import is_unnamed
from kmedist.read.options import ReadOptions
from kmedist.read.source import FILE
from kmedist.read.subjects import note_on_subject, with_subjects

# What ``meta`` calls a cut-off that all the bags share.
_CUTOFF = "cutoff"


class _Rows(NamedTuple):
    """The bags to cut: their table, their entities' positions in the log, and any cut-offs."""

    table: BagTable
    entities: np.ndarray
    cutoffs: np.ndarray | None


def cut_events(
    log: Bags,
    table: LabelTable | None,
    roles: RolePlan | None,
    options: ReadOptions,
    notes: list[str],
) -> Events:
    """Cut the bags that the options ask for. Sentences for the summary are added to ``notes``.

    The log's own labels, groups and ``meta`` hold for each of an entity's bags.
    """
    assert log.recipe is not None
    recipe = log.recipe.copy()
    timing = timing_of(recipe)
    assert timing is not None
    if options.lookback is not None:
        recipe["lookback"] = parse_lookback(options.lookback, recipe)
    elif options.earlier_events is not None:
        recipe["lookback"] = options.earlier.get("lookback")
    cutoffs = read_cutoffs(recipe, table, options)
    if cutoffs is not None:
        recipe["cutoff"] = cutoffs.column or _CUTOFF

    if table is None or roles is None:
        times = None if cutoffs is None else np.repeat(cutoffs.times, len(log))
        rows = _Rows(log.table, np.arange(len(log)), times)
    else:
        match = match_entities(log.ids, roles, table, options, recipe)
        if (
            cutoffs is None
            and options.cutoff is None
            and (candidates := possible_cutoffs(table, options, timing.is_dated))
        ):
            refuse_unnamed_cutoffs(
                table, candidates, match, timing.column, *time_ranges(log, timing.column)
            )
        rows = _rows_of_table(log, table, match, roles, cutoffs, timing, options, recipe, notes)
    if rows.cutoffs is not None:
        shown = timing.spell(rows.cutoffs) if timing.is_dated else whole_numbers(rows.cutoffs)
        rows = rows._replace(table=rows.table.with_meta({recipe["cutoff"]: shown}))
    bag_table = _grouped(rows.table, recipe, options, notes)
    events = Events.from_log(
        log, bag_table, rows.entities, rows.cutoffs, recipe, options.earlier_events
    )
    _report_on_times(events, notes)
    return _without_later_facts(
        events, [name for name in log.table.meta_names if not (table and table.names.find(name))]
    )


def parse_lookback(text: str, recipe: Recipe) -> float:
    """Convert a lookback to the units of the times in the data that has this recipe."""
    lookback = parse_span("lookback", text, recipe["time"] in recipe.get("dates", ()))
    if not lookback:
        raise OptionError("A lookback of zero leaves no rows. Give a longer one.")
    return lookback


def read_cutoffs(recipe: Recipe, table: LabelTable | None, options: ReadOptions) -> Cutoffs | None:
    """Read the options' cut-offs, as times of the data that has this recipe."""
    timing = timing_of(recipe)
    assert timing is not None
    form = recipe.get("dates", {}).get(timing.column, "")
    earlier = options.earlier.get("cutoff")
    if options.cutoff is None and earlier and table is not None and table.names.find(earlier):
        options = replace(options, cutoff=earlier)
    return Cutoffs.from_options(options, table, timing, form, recipe.get("time_zone"))


def match_entities(
    ids: np.ndarray, roles: RolePlan, table: LabelTable, options: ReadOptions, recipe: Recipe
) -> RowMatch:
    """Find the entity of each of a label table's rows, among those with these ids."""
    are_files = recipe.get("layout") == "files"
    keys = ids.astype(str).astype(object)
    match = match_rows(keys, roles, table, options, are_files)
    if match is not None:
        return match
    column = table.names.find(recipe.get("bag") or FILE)
    if options.earlier_events is None or column is None:
        raise table.no_match_error(keys, column, are_files)
    # A model may well be asked about newcomers alone.
    cells = table.columns[column]
    return RowMatch(column, keys, np.arange(len(keys)), np.full(len(cells), -1), cells)


def _rows_of_table(
    log: Bags,
    table: LabelTable,
    match: RowMatch,
    roles: RolePlan,
    cutoffs: Cutoffs | None,
    timing: Timing,
    options: ReadOptions,
    recipe: Recipe,
    notes: list[str],
) -> _Rows:
    """Make a bag of each of a label table's rows. The ``recipe`` learns which column has entities."""
    entities = match.key_of_row
    written = match.cells
    if pd.isna(written).any():
        raise DataError(
            f"{table.name}, row {pd.isna(written).argmax() + 1}: {match.column!r} is blank, and it "
            "names the bag. Fill it in, or remove the row."
        )
    names = np.where(entities < 0, written, match.keys[entities])
    times = None if cutoffs is None else np.broadcast_to(cutoffs.times, len(names))
    rows = _distinct_rows(table, names, times, roles)
    entities, names = entities[rows], names[rows]
    times = None if times is None else times[rows]
    recurs = not pd.Index(names).is_unique
    ids = names + "|" + timing.spell(times) if recurs and times is not None else names

    table = table.with_dates(options)
    columns = {name: table.bag_column(name, cells[rows]) for name, cells in table.columns.items()}
    by_role = {role: {name: columns[name] for name in own} for role, own in roles.in_table.items()}
    used = {*roles.used_in_table, match.column, cutoffs and cutoffs.column}
    meta = {
        name: column
        for name, column in columns.items()
        if name not in used and not is_unnamed(name)
    }
    bag_table, is_complete = make_bag_table(ids, by_role, meta, options, notes)
    absent = dict.fromkeys(ids[~is_complete], INCOMPLETE)
    entities, names = entities[is_complete], names[is_complete]
    if recurs:
        recipe["entity"] = match.column
        bag_table = bag_table.with_meta({match.column: names})
    bag_table = _with_entity_facts(bag_table, log.table, entities, table.name)

    notes.append(f"The key of {table.name} is {match.column!r}.")
    n_unlisted = len(log) - len(np.unique(entities[entities >= 0]))
    if n_unlisted:
        notes.append(f"{n_unlisted:,} entities that it does not list give no bag.")
    bag_table = replace(bag_table, absent=absent).with_input_paths((*table.paths, *log.input_paths))
    return _Rows(bag_table, entities, None if times is None else times[is_complete])


def _distinct_rows(
    table: LabelTable, names: np.ndarray, times: np.ndarray | None, roles: RolePlan
) -> np.ndarray:
    """List the first row for each entity and cut-off. Any other must say the same."""
    keys = pd.DataFrame({"entity": names, "time": 0 if times is None else times})
    is_repeat = keys.duplicated().to_numpy()
    if is_repeat.any():
        said = keys.join(
            pd.DataFrame({i: table.columns[name] for i, name in enumerate(roles.used_in_table)})
        )
        differs = is_repeat & ~said.duplicated().to_numpy()
        if differs.any():
            remedy = (
                "Keep one."
                if times is not None
                else "If they are of different times, name that column as cutoff= (--cutoff)."
            )
            raise DataError(
                f"{table.name} has several rows for {listing(pd.unique(names[differs]), 3)}, which "
                f"differ in {listing(roles.used_in_table)}. {remedy}"
            )
    return np.flatnonzero(~is_repeat)


def _with_entity_facts(
    own: BagTable, known: BagTable, entities: np.ndarray, table_name: str
) -> BagTable:
    """Give bags whatever their entities' rows say, and the label table does not."""
    fields: dict[str, Any] = {}
    for name in ("labels", "groups", "bag_weights"):
        values = getattr(known, name)
        if getattr(own, name) is not None or values is None:
            continue
        if name == "groups":
            fields[name] = np.where(entities < 0, own.ids, values.astype(str)[entities]).astype(
                object
            )
        elif (entities < 0).any():
            raise DataError(
                f"Bag {listing(own.ids[entities < 0], 3)} has no rows, and the {name} come from the "
                f"rows. Put them in {table_name}."
            )
        else:
            fields[name] = values[entities]
    facts = known.meta.reindex(entities).reset_index(drop=True)
    own = own.with_meta({name: facts[name] for name in facts if name not in own.meta_names})
    return replace(own, **fields)


def _grouped(table: BagTable, recipe: Recipe, options: ReadOptions, notes: list[str]) -> BagTable:
    """Group bags that have no groups by their entity, or else by any subject that they show."""
    if not options.finds_groups:
        recipe["subject"] = NO_GROUP
        return replace(table, groups=None)
    if table.groups is not None:
        return table
    subject = recipe.get("entity")
    if subject is None:
        table, subject = with_subjects(table, recipe | {"subject": options.earlier.get("subject")})
        if subject is not None:
            notes.append(note_on_subject(subject))
    else:
        table = replace(table, groups=table.meta[subject].to_numpy(object))
    recipe["subject"] = subject
    return table


def _without_later_facts(events: Events, names: list[str]) -> Events:
    """Blank what only later rows say of an entity, since that shows that there will be some."""
    is_empty = events.counts == 0
    names = [
        name for name in names if name not in ((events.recipe or {}).get("bag") or "").split(",")
    ]
    if not names or not is_empty.any():
        return events
    return events.with_table(
        events.table.with_meta(events.meta[names].mask(pd.Series(is_empty), axis=0))
    )


def _report_on_times(events: Events, notes: list[str]) -> None:
    timing = events.preprocessor.timing
    assert timing is not None
    n_empty = np.count_nonzero(events.counts == 0)
    if events.cutoffs is not None:
        ends = listing(
            timing.spell(
                np.unique(events.cutoffs[[events.cutoffs.argmin(), events.cutoffs.argmax()]])
            )
        )
        notes.append(f"Each bag has the rows before its cut-off: {ends.replace(', ', ' to ')}.")
    elif timing.origin is None:
        notes.append("Ages count back from each bag's own last row; --cutoff chooses a time.")
    else:
        [origin] = timing.spell(np.array([timing.origin])).tolist()
        notes.append(f"Ages count back from {origin}; --cutoff chooses another time.")
    if 2 * n_empty > len(events) > 1:
        warn(
            "empty-bags",
            f"{n_empty:,} of the {len(events):,} bags have no rows. Check that the ids match, and "
            "any cutoff and lookback.",
        )
    elif n_empty:
        notes.append(f"{n_empty:,} bags have no rows yet.")
