"""Cutting labelled bags from a log of events: one for each entity, or each label table's row."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.bags import Bags
from kmedist.data.event_facts import facts_as_of
from kmedist.data.event_log import time_ranges
from kmedist.data.events import Events
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import NO_GROUP, Recipe, timing_of
from kmedist.data.timing import Timing, parse_span
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.read.cutoffs import Cutoffs, possible_cutoffs, refuse_unnamed_cutoffs
from kmedist.read.label_table import LabelTable, RowMatch
from kmedist.read.labels import INCOMPLETE, RolePlan, make_bag_table, match_rows
from kmedist.read.names import is_unnamed
from kmedist.read.options import NO_CUTOFF, ReadOptions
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
    is_just_read: bool = False,
) -> Events:
    """Cut the bags that the options ask for. Sentences for the summary are added to ``notes``.

    The log's own labels and groups hold for each of an entity's bags. If it ``is_just_read``, its
    ``meta`` is from the rows before each entity's last cut-off.
    """
    assert log.recipe is not None
    recipe = with_lookback(log.recipe, options.lookback, options.earlier_events)
    timing = timing_of(recipe)
    assert timing is not None
    cutoffs = read_cutoffs(recipe, table, options)
    if cutoffs is not None:
        recipe["cutoff"] = cutoffs.column or _CUTOFF

    if table is None or roles is None:
        times = None if cutoffs is None else np.repeat(cutoffs.times, len(log))
        rows = _Rows(replace(log.table, _meta=log.meta[[]]), np.arange(len(log)), times)
    else:
        match = match_entities(log.ids, roles, table, options, recipe)
        if options.cutoff != NO_CUTOFF and (cutoffs is None or not cutoffs.column):
            _refuse_unused_cutoffs(log, table, match, cutoffs, timing, options)
        rows = _rows_of_table(log, table, match, roles, cutoffs, timing, options, recipe, notes)
    facts = facts_as_of(log, rows.entities, rows.cutoffs)
    if rows.cutoffs is not None and (not is_just_read or "entity" in recipe):
        facts = facts.drop(columns=recipe.get("untimed", []), errors="ignore")
    own = rows.table.meta_names
    rows = rows._replace(table=rows.table.with_meta(facts.drop(columns=own, errors="ignore")))
    if rows.cutoffs is not None:
        shown = timing.spell(rows.cutoffs) if timing.is_dated else whole_numbers(rows.cutoffs)
        rows = rows._replace(table=rows.table.with_meta({recipe["cutoff"]: shown}))
    bag_table = _grouped(rows.table, recipe, options, notes)
    events = Events.from_log(
        log, bag_table, rows.entities, rows.cutoffs, recipe, options.earlier_events
    )
    _report_on_times(events, notes)
    return events


def _refuse_unused_cutoffs(
    log: Bags,
    table: LabelTable,
    match: RowMatch,
    shared: Cutoffs | None,
    timing: Timing,
    options: ReadOptions,
) -> None:
    """Refuse a label table whose dates lie among the rows that its bags would have."""
    if shared is not None and not options.label:
        return
    if candidates := possible_cutoffs(table, options, timing.column, timing.is_dated):
        firsts, lasts = time_ranges(log, timing.column)
        if shared is not None:
            lasts = np.minimum(lasts, np.nextafter(shared.times, -np.inf))
        refuse_unnamed_cutoffs(table, candidates, match, timing.column, firsts, lasts)


def with_lookback(recipe: Recipe, text: str | None, like: Preprocessor | None) -> Recipe:
    """Copy the recipe of some events, with any lookback in the units of their times."""
    if text is None:
        return recipe.copy()
    lookback = parse_span("lookback", text, recipe["time"] in recipe.get("dates", ()))
    if not lookback:
        raise OptionError("A lookback of zero leaves no rows. Give a longer one.")
    if like is not None and like.timing is not None and like.timing.lookback != lookback:
        raise OptionError(
            f"The model, or the earlier data, has another lookback than {text}, and new bags must "
            "be like its own. Leave out lookback= (--lookback)."
        )
    return recipe | {"lookback": lookback}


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
    """Make a bag of each of a label table's rows. The ``recipe`` learns the entities' column."""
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
    bag_table = _with_entity_roles(bag_table, log.table, entities, table.name)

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


def _with_entity_roles(
    own: BagTable, known: BagTable, entities: np.ndarray, table_name: str
) -> BagTable:
    """Give bags any labels, groups and weights that the rows have, and the label table lacks."""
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
                f"Bag {listing(own.ids[entities < 0], 3)} has no rows, and the {name} come from "
                f"the rows. Put them in {table_name}."
            )
        else:
            fields[name] = values[entities]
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
        notes.append(f"Bags with no rows yet: {n_empty:,}.")
    if zone := (events.recipe or {}).get("time_zone"):
        notes.append(f"Times, and cut-offs that name no zone, are on the clock of {zone}.")
    other_dates = [name for name in timing.dates if name != timing.column]
    other_dates = [name for name in other_dates if name in events.preprocessor.columns]
    if other_dates and events.cutoffs is not None:
        notes.append(
            f"In {listing(other_dates)}, a date from the cut-off on is a gap. Leave out a column "
            "that is written into old rows later, such as the date of a last visit."
        )
