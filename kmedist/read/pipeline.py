"""The one reader, as a straight line: sniff, scan, decide, encode, group, label.

1. *Sniff* (``sniff.py``, ``column_plan.py``): open the files, and draft a plan of the columns.
2. *Scan* (``scan.py``): parse every row once, and count each column's numbers, gaps and words.
3. *Decide* (``decide.py``): turn the counts into the final plan and its fitted preprocessor.
4. *Encode* and *group* (``encode.py``, ``group.py``): make arrays with each bag's rows together.

``read_points`` does those. ``collect.py`` then labels the result, and makes bags or a table of it.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

import dask
import numpy as np

from kmedist.compute.execution import active_client, require_visible
from kmedist.compute.planning import Resources
from kmedist.data.points import Points
from kmedist.data.preprocessing import TABLE, Code, Impute, Preprocessor
from kmedist.data.recipes import FILLING, NO_GROUP, Recipe, recording
from kmedist.data.survival import first_column
from kmedist.errors import DataError, KmedistError, OptionError, listing, warn, withholding_warnings
from kmedist.hashing import fingerprint
from kmedist.read.bag_keys import (
    find_bag_column,
    found_in_all_rows,
    parts_of_id,
    settle_date_formats,
    what_makes_a_bag,
)
from kmedist.read.bag_totals import BagTotals
from kmedist.read.column_plan import ColumnPlan, Roles, plan_columns
from kmedist.read.counts import Counts
from kmedist.read.decide import EMPTY, columns_that_drop_rows, decide_columns, fit_preprocessor
from kmedist.read.derived import LookedUp
from kmedist.read.encode import Encoder
from kmedist.read.events import match_entities, read_cutoffs
from kmedist.read.files import File
from kmedist.read.formats.anndata import IN_OBS, is_anndata
from kmedist.read.formats.frames import TableSource, is_frame, is_lazy
from kmedist.read.group import group_rows
from kmedist.read.input_summary import InputSummary, summarize
from kmedist.read.label_table import BagColumn, BagLookup, LabelTable, ListedFiles
from kmedist.read.labels import RolePlan, label_bags, plan_roles
from kmedist.read.listing import list_files
from kmedist.read.options import NO_CUTOFF, ReadOptions
from kmedist.read.parse import refusal_of_word
from kmedist.read.raw_table import RawTable
from kmedist.read.scan import (
    Scan,
    count_rows_before,
    scan_rows,
    scan_without_gaps,
    with_carried_columns,
)
from kmedist.read.several_tables import found_tables, named_tables
from kmedist.read.sniff import open_files, open_in_memory
from kmedist.read.source import FILE, Source
from kmedist.read.times import (
    other_time_formats,
    refuse_rows_after_dates,
    with_clocks,
    with_time_column,
)
from kmedist.read.values import ColumnCells, as_objects, content_of, words_in
from kmedist.typing import Array

# Sources up to this size are read here, so the workers need not see them.
_SMALL_BYTES = 32 * 2**20
# What a byte of source may take as arrays: a digit and a comma become eight bytes.
_GROWTH = 4


@dataclass(frozen=True)
class OpenSource:
    """A source whose headers and first rows have been read, with the draft plan of its columns."""

    source: Source
    # Empty for data in memory.
    files: list[File]
    options: ReadOptions
    label_table: LabelTable | None
    roles: RolePlan
    date_formats: dict[str, str]
    draft: ColumnPlan


@dataclass(frozen=True)
class ReadPoints:
    """The points of a source, and all that was learnt in reading them."""

    opened: OpenSource
    plan: ColumnPlan
    points: Points
    columns: tuple[str, ...]
    recipe: Recipe
    summary: InputSummary
    # None where each row stands alone.
    bags: BagTotals | None
    # The columns with a role that have a value for each row.
    per_row: dict[str, Array]
    # The ids that gave no bag, each with the reason.
    absent: dict[str, str]


def read_points(data: TableSource, options: ReadOptions, by_row: bool = False) -> ReadPoints:
    """Read a source. With ``by_row``, rows stand alone, and ``options.bag`` only names them."""
    label_table = None if options.label_table is None else LabelTable.read(options)
    if by_row and (options.time or isinstance(data, Mapping)):
        raise OptionError("Events, and several tables, make bags. Use read_bags.")
    sources = dict(data) if isinstance(data, Mapping) else {"": data}
    listings = {name: _list(each, label_table, options) for name, each in sources.items()}
    files = [file for own, _ in listings.values() for file in own]
    holds_many_files = any(holds_many for _, holds_many in listings.values())
    is_small = (
        not any(map(is_lazy, sources.values())) and sum(file.size for file in files) <= _SMALL_BYTES
    )
    if files and not is_small:
        require_visible(files[0].url)

    with _in_this_process_if(is_small):
        opened = {
            name: _open(each, listings[name][0], name, options) for name, each in sources.items()
        }
    tables = (
        named_tables(opened, options)
        if isinstance(data, Mapping)
        else found_tables(opened[""], options)
    )
    # Only now is the size of a frame, or of a compressed file's content, known.
    n_bytes = sum(part.n_bytes for table in tables for part in table.parts)
    with _in_this_process_if(is_small and n_bytes <= 2 * _SMALL_BYTES):
        source = Source(tables, options)
        options = with_time_column(source, options)
        own_dates = _dates_in_data(source, label_table, options)
        date_formats = settle_date_formats(source, replace(options, dates=own_dates))
        lookup = None if by_row else _add_looked_up_columns(source, label_table, options)
        bag = None if by_row else find_bag_column(source, options, date_formats, holds_many_files)
        if bag and is_anndata(data):
            options = _with_cell_columns(options, source, bag, date_formats)
        roles = plan_roles(source.names, source.name, label_table, options, lookup)
        own_roles = _roles_in_data(source, roles, options, bag, by_row)
        draft = plan_columns(
            source, replace(options, dates=own_dates), bag, own_roles, date_formats
        )
        if draft.time:
            draft = with_clocks(draft, source, options)
            _warn_of_blank_columns(source, options)
        if label_table and options.label and not options.time and options.cutoff is None:
            refuse_rows_after_dates(source, draft, label_table, roles, options)
        return _read_rows(
            OpenSource(source, files, options, label_table, roles, date_formats, draft)
        )


def _list(
    data: TableSource, label_table: LabelTable | None, options: ReadOptions
) -> tuple[list[File], bool]:
    """List a source's files, and say whether the user gave a list, folder, glob or archive."""
    if not (is_frame(data) or is_anndata(data)):
        labelled = ListedFiles(label_table, options) if label_table else ()
        return list_files(data, options.label_files, labelled)
    if options.is_newly_given("name_pattern"):
        raise OptionError("name_pattern applies to files, not to a frame. Leave it out.")
    return [], False


def _open(data: TableSource, files: list[File], name: str, options: ReadOptions) -> list[RawTable]:
    if not (is_frame(data) or is_anndata(data)):
        return open_files(files, options.for_files())
    table = open_in_memory(data, options.for_files())
    return [replace(table, name=f"the table {name!r}") if name else table]


def _read_rows(opened: OpenSource) -> ReadPoints:
    """Scan, decide, encode and group."""
    source = opened.source
    options = opened.options
    _require_features(opened.draft, source)
    hold = not source.stays_sparse and Resources.current().can_hold(_GROWTH * source.n_bytes)
    scan = scan_rows(source, opened.draft, hold)
    counts = scan.counts
    if not counts.n_rows:
        raise DataError(f"There are no rows in {source.name}.")
    if counts.bags is not None and not len(counts.bags.ids):
        raise DataError(
            f"Column {opened.draft.bag!r} of {source.name} is blank in every row, and it names the "
            "bag. Give another with bag= (--bag)."
        )

    known = _counts_before_cutoffs(opened, scan)
    deciding = counts if options.earlier else known
    bag_labels = cache(partial(_first_labels, opened, deciding))
    plan = decide_columns(opened.draft, deciding, options, bag_labels)
    _refuse_stray_words(plan, scan)
    _require_features(plan, source)
    if plan.summed_columns != opened.draft.summed_columns:
        # The rows' totals counted a column that proved to be no measurement.
        scan = scan_rows(source, replace(opened.draft, transforms=plan.transforms), hold)
        counts = scan.counts
    scan = with_carried_columns(scan, source, plan)
    if incomplete := columns_that_drop_rows(plan, counts):
        if plan.keeps_rows:
            raise _refusal_of_gaps(plan, scan, incomplete)
        scan = scan_without_gaps(scan, plan, incomplete, hold)
    kept = scan.counts
    if not kept.n_rows:
        reason = f"every row lacks a value in {listing(incomplete)}"
        raise DataError(f"Nothing is left of {source.name}: {reason}.")
    preprocessor = fit_preprocessor(plan, counts, kept, options)
    if source.table_columns:
        preprocessor = replace(preprocessor, tables=_measurements_by_table(source, plan, options))
    totals = kept.bags
    if plan.time and totals is not None and known.bags is not None and known is not counts:
        totals = totals.with_facts_of(known.bags)

    encoder = Encoder.from_counts(plan, preprocessor, kept, source.decimal, options.earlier_classes)
    arrays = group_rows(scan, encoder, source.stays_sparse)
    with_roles = [*plan.required, *plan.optional, *plan.roles.group]
    names = plan.aggregated if plan.bag else with_roles
    per_row = {name: arrays[encoder.array_name(name)] for name in names}
    for name in plan.per_row.keys() - set(plan.kept):
        del arrays[encoder.array_name(name)]

    recipe = _make_recipe(opened, plan, preprocessor)
    if plan.time:
        recipe["untimed"] = [name for name in known.patchy_facts() if name not in plan.features]
    stamps = {file.url: file.stamp for file in opened.files}
    points = Points(
        arrays,
        files=tuple(zip([table.name for table in source.tables], scan.table_sizes, strict=True)),
        identity=_identity(opened.files, recipe, plan),
        kept=tuple(plan.kept),
        input_paths=tuple(stamps),
        input_stamps=tuple(stamps.values()),
    )
    return ReadPoints(
        opened=opened,
        plan=plan,
        points=points,
        columns=preprocessor.output_columns,
        recipe=recipe,
        summary=summarize(source, plan, preprocessor, counts, kept),
        bags=totals,
        per_row=per_row,
        absent=_absent_bags(source, plan, counts, kept),
    )


def _counts_before_cutoffs(opened: OpenSource, scan: Scan) -> Counts:
    """Count only the rows that some bag will have, so that no later one decides a column's use."""
    counts = scan.counts
    options = opened.options
    # Earlier data has settled the columns, so only the covariates of a model are open.
    is_settled = options.earlier and not opened.draft.optional
    if not options.has_cutoff or counts.bags is None or is_settled:
        return counts
    if opened.draft.aggregated and not options.earlier:
        raise OptionError(
            "label_from (--label-from) would take labels from rows after the cutoff. Give them in "
            "a label table."
        )
    recipe = _timing_recipe(opened, opened.draft) | Recipe(
        layout=what_makes_a_bag(opened.source, opened.draft.bag)
    )
    table = opened.label_table
    cutoffs = read_cutoffs(recipe, table, options)
    assert cutoffs is not None
    ids = counts.bags.ids.to_numpy(zero_copy_only=False)
    match = (
        match_entities(ids, opened.roles, table, options, recipe)
        if table and cutoffs.column
        else None
    )
    before = count_rows_before(scan, cutoffs.latest_by_entity(match, len(ids)))
    if not before.n_rows and options.earlier:
        return counts
    if not before.n_rows:
        raise DataError(
            f"No row of {opened.source.name} lies before its cut-off. Give a later one."
        )
    return before


def _warn_of_blank_columns(source: Source, options: ReadOptions) -> None:
    """Warn of values in columns that a store of events lacks, since its first rows had none."""
    names = source.names.find_all(options.earlier.get("blank", ()))
    names = [name for name in names if name not in source.select(options.exclude, "exclude")]
    filled = [name for name in names if True in found_in_all_rows(source, name, _has_values)]
    if filled and "coded" in options.earlier:
        warn(
            "columns-left-out",
            f"Column {listing(filled)} is left out, since it was empty in the earlier rows. To "
            "have it, read all the files together.",
        )


def _has_values(cells: ColumnCells) -> set[bool]:
    return {bool(words_in([cells]))}


def _measurements_by_table(
    source: Source, plan: ColumnPlan, options: ReadOptions
) -> dict[str, list[str]]:
    if "tables" in options.earlier:
        return options.earlier["tables"]
    return {
        table: [name for name in plan.features if columns.find(name)]
        for table, columns in source.table_columns.items()
    }


def _in_this_process_if(condition: bool) -> AbstractContextManager[object]:
    """Run tasks on threads here, even though a cluster is connected."""
    if condition and active_client():
        return dask.config.set(scheduler="threads")
    return nullcontext()


def _dates_in_data(
    source: Source, table: LabelTable | None, options: ReadOptions
) -> dict[str, str] | None:
    """Return the option ``dates`` without the label table's columns, or other tables' times."""
    others = other_time_formats(options)
    dates = {name: form for name, form in (options.dates or {}).items() if name not in others}
    if table is None or not options.is_newly_given("dates"):
        return dates or None
    own = {
        name: form
        for entry, form in dates.items()
        for name in source.names.split([entry])
        if source.names.find(name) or not table.names.find(name)
    }
    return own or options.earlier.get("dates")


def _add_looked_up_columns(
    source: Source, table: LabelTable | None, options: ReadOptions
) -> BagLookup | None:
    """Add to the source any columns of the label table that name the bags."""
    if table is None or options.bag is None:
        return None
    lookup = table.bag_lookup(source.names, options, source.file_ids)
    if lookup is not None:
        derivation = LookedUp((lookup.key or FILE,), lookup.columns, lookup.values)
        source.add_derived(derivation, named=lookup.columns)
        source.ignored |= dict.fromkeys(lookup.columns, "it is from the label table")
        if lookup.key:
            source.ignored[lookup.key] = "it is the label table's key"
    return lookup


def _with_cell_columns(
    options: ReadOptions, source: Source, bag: str, date_formats: dict[str, str]
) -> ReadOptions:
    """Keep an AnnData's names of cells, for ``to_anndata``, and carry the rest of its ``obs``."""
    *obs, cell_names = (name for name, reason in source.ignored.items() if reason == IN_OBS)
    unwanted = [bag, *source.select(options.exclude, "exclude"), *date_formats]
    head = source.head([name for name in obs if name not in unwanted])
    carried = [name for name, pieces in head.items() if content_of(pieces, True) != "unusable"]
    return replace(options.carrying(carried), keep=[*(options.keep or ()), cell_names])


def _roles_in_data(
    source: Source, roles: RolePlan, options: ReadOptions, bag: str | None, by_row: bool
) -> Roles:
    """Gather the source's own columns that have a role, or that go into ``meta``."""
    if by_row and options.window:
        raise OptionError("Rows that stand alone have no windows. Use read_bags.")
    in_data = roles.in_data
    ids = [source.require(options.bag, "bag")] if by_row and options.bag else []
    if options.label_table is not None and not (bag or ids or in_data["key"]):
        raise OptionError(
            f"Say which column names each row's bag, with bag= (--bag). "
            f"{source.name} has {listing(source.names.all, 20)}."
        )
    names = source.names
    # A column that the user asks for in another way is not carried.
    taken = {*names.find_all(names.split([*(options.columns or ()), *(options.keep or ())]))}
    taken.update(in_data["label"], in_data["group"], in_data["bag_weight"], roles.shadowed)
    carried = [
        name
        for name in names.find_all(options.carried)
        if name not in taken and source.is_in_every_table(name)
    ]
    return Roles(
        label=in_data["label"],
        group=in_data["group"],
        bag_weight=in_data["bag_weight"],
        key=in_data["key"],
        id=ids,
        carried=list(dict.fromkeys([*parts_of_id(source, bag), *carried])),
        shadowed=roles.shadowed,
    )


def _first_labels(opened: OpenSource, counts: Counts) -> np.ndarray | None:
    """Give each scanned bag's first label, or None in its place. Return None if there are none."""
    totals = counts.bags
    draft = opened.draft
    if totals is None or not opened.options.label or draft.aggregated:
        return None
    source = opened.source
    columns = {
        name: BagColumn(as_objects(totals.values[name]), source.name, source.decimal, None)
        for name in draft.roles.needed
    }
    ids = totals.ids.to_numpy(zero_copy_only=False)
    options = replace(opened.options, missing="drop", finds_groups=False)
    arguments = (opened.roles, opened.label_table, options, Recipe(), draft.bag == FILE)
    try:
        with withholding_warnings():
            labelled = label_bags(ids, columns, (), *arguments)
    except KmedistError:
        # Labelling the bags that are finally kept will say what is wrong, if anything is.
        return None
    found = np.asarray(labelled.table.labels)
    labels = np.full(len(ids), None, object)
    labels[labelled.is_complete] = first_column(found)
    return labels


def _require_features(plan: ColumnPlan, source: Source) -> None:
    if plan.features:
        return
    message = f"{source.name} has no column of measurements, only {listing(source.names.all)}."
    for name, reason in list(plan.left_out.items())[:5]:
        message += f" {name!r} was left out: {reason}."
    raise DataError(message)


def _refuse_stray_words(plan: ColumnPlan, scan: Scan) -> None:
    """Refuse a word in a measurement that only the scan showed to hold numbers."""
    for name, stray in scan.counts.strays.items():
        if plan.features.get(name) == "number":
            raise refusal_of_word(scan.place(stray.row), name, stray.problem, plan)


def _refusal_of_gaps(plan: ColumnPlan, scan: Scan, columns: list[str]) -> DataError:
    """Make the error for gaps in ``columns``, which names the first of them all."""
    gaps = scan.counts.gaps(plan)
    name = min(columns, key=lambda name: gaps[name].row)
    problem = "is blank, and it names the bag" if name == plan.bag else "has a missing value"
    tallies = [f"{column} ({gaps[column].n_rows:,})" for column in columns]
    tally = listing(tallies, 6).replace("'", "")
    remedy = "Drop such rows with missing='drop' (--missing drop)"
    if TABLE in plan.features:
        remedy = "Fill them in, or remove those rows"
    is_measurement = name in plan.features and name != plan.time
    if is_measurement and not plan.errors:
        remedy += ", fill them with missing='impute' or 'indicate'"
    if is_measurement:
        remedy += ", or leave out the columns (--exclude)"
    return DataError(
        f"{scan.place(gaps[name].row)}: column {name!r} {problem}. Values are missing in: "
        f"{tally}. {remedy}."
    )


def _absent_bags(source: Source, plan: ColumnPlan, counts: Counts, kept: Counts) -> dict[str, str]:
    """List the ids that gave no bag, each with the reason."""
    absent: dict[str, str] = {}
    if counts.bags is not None and kept.bags is not None and kept is not counts:
        absent |= dict.fromkeys(counts.bags.ids_not_in(kept.bags), "all its rows have gaps")
    if plan.bag == FILE:
        absent |= dict.fromkeys(source.empty_bags, "its file has no rows")
    return absent


def _make_recipe(opened: OpenSource, plan: ColumnPlan, preprocessor: Preprocessor) -> Recipe:
    """Record how a source was read, so that later files can be read alike."""
    source = opened.source
    options = opened.options
    first = source.tables[0]
    errors = {plan.stored_name(name): error for name, error in plan.errors.items()}
    recipe = options.stored() | Recipe(
        layout=what_makes_a_bag(source, plan.bag),
        name_pattern=source.name_pattern,
        group=options.group or plan.subject,
        subject=plan.subject if options.finds_groups else NO_GROUP,
        weight=plan.weight,
        errors=errors or None,
        missing=plan.missing,
        width=None if first.has_header else first.width,
        label_files=options.label_files,
    )
    for table in source.tables:
        recipe.update(cast(Recipe, table.recorded))
    recipe |= _timing_recipe(opened, plan)
    if plan.time:
        recipe["coded"] = {
            name: list(step.words) for name, step in preprocessor.steps_of(Code).items()
        }
        recipe["named"] = sorted(map(plan.stored_name, plan.asked_for))
        recipe["blank"] = [name for name, reason in plan.left_out.items() if reason == EMPTY]
    if opened.label_table and (label_dates := opened.label_table.date_formats(options)):
        recipe["label_dates"] = label_dates
    if looked_up := [n for n, each in source.derivations.items() if isinstance(each, LookedUp)]:
        recipe["looked_up"] = looked_up
    if plan.missing in FILLING:
        fillings = preprocessor.steps_of(Impute).values()
        recipe["imputed"] = {step.column: step.n_filled for step in fillings if step.n_filled}
        if plan.keeps_rows:
            recipe["keeps_rows"] = True
    return recording(recipe, preprocessor)


def _timing_recipe(opened: OpenSource, plan: ColumnPlan) -> Recipe:
    """Record how dates were written, and any column of times."""
    recipe = Recipe()
    if opened.date_formats:
        recipe["dates"] = {plan.stored_name(n): form for n, form in opened.date_formats.items()}
        recipe["dates"] |= other_time_formats(opened.options)
    if opened.options.cutoff == NO_CUTOFF:
        recipe["passes_over_dates"] = True
    if plan.time:
        recipe["time"] = plan.stored_name(plan.time)
        if opened.source.table_columns and len(opened.options.time_names) > 1:
            recipe["other_times"] = opened.options.time_names[1:]
        if plan.time_zone:
            recipe["time_zone"] = plan.time_zone
    return recipe


def _identity(files: list[File], recipe: Recipe, plan: ColumnPlan) -> str | None:
    """Fingerprint the points by their files and recipe, if the files tell when they change."""
    if not files or not all(file.is_versioned for file in files):
        return None
    return fingerprint([(file.url, file.member, file.stamp) for file in files], recipe, plan.kept)
