"""Giving bags their labels, groups, bag weights and ``meta``.

``plan_roles`` finds where each of those is, before any row is read. ``label_bags`` then looks the
bags up in any label table, types the cells, and makes the table of the bags. Cells of the data and
cells of a label table are typed by the same functions.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.recipes import FILLING, Recipe
from kmedist.data.spelling import MISSING, MISSING_WORDS, Spellings, count_words
from kmedist.data.survival import from_columns
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.read.bag_names import NamePattern
from kmedist.read.derived import Window
from kmedist.read.label_table import BagColumn, BagLookup, LabelTable, RowMatch
from kmedist.read.names import Names, folded, is_unnamed
from kmedist.read.numbers import (
    are_distinct_numbers,
    are_plain_numbers,
    is_infinite,
    looks_numeric,
    missing_words,
)
from kmedist.read.options import ReadOptions
from kmedist.read.subjects import joined_ids, note_on_subject, with_subjects
from kmedist.read.values import BadValueError, as_floats

ROLES = ("label", "group", "bag_weight")
# Why an id gave no bag, as ``BagTable.absent`` has it.
INCOMPLETE = "no label, group or bag weight"
_NO_ROWS = "no rows"

# Of distinct labels, so many are examined for stray words.
_MAX_EXAMINED = 10_000
# Whole numbers may name so many classes, as chromosomes do beside X and Y.
_MAX_NUMBERED_CLASSES = 25
# Beside numbered classes, a word that so few examples have is a slip, and no class.
_MAX_STRAY_EXAMPLES = 2
_MAX_STRAY_SHARE = 0.1

# By role, and then by the column's name.
RoleColumns: TypeAlias = dict[str, dict[str, BagColumn]]


@dataclass
class RolePlan:
    """Where the columns for each of ``ROLES`` are, and how bags are found in the label table.

    Attributes
    ----------
    in_data, in_table
        The columns for each role. ``in_data`` also has "key": the columns whose values are looked
        up in the label table. If there are none, the bags' ids are.
    table_key
        The label table's columns that hold those values. If there are none, the column is found
        by its values.
    is_key_optional
        Whether the key was only suggested, by a name pattern or a model. The bags' ids are then
        looked up too, and whichever the table lists is used.
    shadowed
        The data's columns that the label table has too, and overrides.
    """

    in_data: dict[str, list[str]]
    in_table: dict[str, list[str]]
    table_key: list[str] = field(default_factory=list)
    is_key_optional: bool = False
    shadowed: list[str] = field(default_factory=list)

    @property
    def used_in_table(self) -> list[str]:
        return [name for names in self.in_table.values() for name in names]


class LookedUp(NamedTuple):
    """What a label table says of some bags.

    ``columns`` has every column that gives each bag at most one value, ``key`` names the one that
    the bags were found by, and ``absent`` has the ids that it lists and no bag has.
    """

    columns: dict[str, BagColumn]
    key: str
    absent: dict[str, str]


class LabelledBags(NamedTuple):
    """The table of the bags that lack nothing, and an (n,) mask of those among all the bags.

    ``notes`` are for the summary, and ``subject`` names any column that was found to group them.
    """

    table: BagTable
    is_complete: np.ndarray
    notes: list[str]
    subject: str | None


def plan_roles(
    data_names: Names,
    source_name: str,
    table: LabelTable | None,
    options: ReadOptions,
    lookup: BagLookup | None = None,
) -> RolePlan:
    """Find the label, group and bag weight that the options name. The label table's come first.

    ``lookup`` is given if the label table also names the bags.
    """
    table_names = table.names if table else Names(())
    wanted = {
        "label": Names([*data_names.all, *table_names.all]).split(options.label or ()),
        "group": [options.group] if options.group else [],
        "bag_weight": [options.bag_weight] if options.bag_weight else [],
    }
    plan = RolePlan({role: [] for role in (*ROLES, "key")}, {role: [] for role in ROLES})
    for role, names in wanted.items():
        for name in names:
            if table_names.find(name):
                plan.in_table[role] += table_names.find_all([name])
            elif data_names.find(name):
                plan.in_data[role] += data_names.find_all([name])
            else:
                raise DataError(
                    f"{table.name if table else source_name} has no {role.replace('_', ' ')} "
                    f"column {name!r}. Its columns are "
                    f"{listing((table_names if table else data_names).all, 20)}."
                )
    if table is None:
        return plan
    if not (any(wanted.values()) or options.carried or options.earlier or lookup or options.time):
        raise OptionError("Say which column of the label table to use, with label= (--label).")
    # A carried column that the user also asks for in the data stays what it was asked to be.
    asked_for = data_names.find_all(
        data_names.split([*(options.columns or ()), *(options.keep or ())])
    )
    carried = [name for name in data_names.find_all(options.carried) if name not in asked_for]
    overriding = [*plan.used_in_table, *table_names.find_all(carried)]
    plan.shadowed = list(dict.fromkeys(data_names.find_all(overriding)))
    _plan_key(plan, data_names, table, options, lookup)
    return plan


def _plan_key(
    plan: RolePlan,
    data_names: Names,
    table: LabelTable,
    options: ReadOptions,
    lookup: BagLookup | None,
) -> None:
    """Fill in the plan's key, from the options or else from what suggests one."""
    if lookup is not None:
        # Bags are found by their ids, unless the table has only some of the columns that make one.
        if not _id_parts(table, options):
            plan.in_data["key"] = list(lookup.columns)
            plan.table_key = list(lookup.columns)
    elif options.label_key:
        data_key, table_key = table.split_key(options.label_key, data_names)
        plan.in_data["key"] = [data_key] if data_key else []
        plan.table_key = [table_key] if table_key else []
    else:
        plan.in_data["key"], plan.table_key = _suggested_key(data_names, table, options)
        plan.is_key_optional = True


def _suggested_key(
    data_names: Names, table: LabelTable, options: ReadOptions
) -> tuple[list[str], list[str]]:
    """Return the data's and the table's columns that a model's key or a name pattern suggests."""
    earlier_field, _, earlier_column = (options.earlier.get("label_key") or "").partition("=")
    if earlier_field and data_names.find(earlier_field):
        table_key = table.names.find_all([earlier_column, earlier_field])
        return data_names.find_all([earlier_field]), table_key[:1]
    pattern = options.name_pattern or options.earlier.get("name_pattern")
    fields = NamePattern(pattern).fields if pattern and not options.bag else []
    shared = [name for name in data_names.find_all(fields) if table.names.find(name)]
    return shared, table.names.find_all(shared)


def _id_parts(table: LabelTable, options: ReadOptions) -> list[str]:
    """Name the table's columns that make up the bags' ids, or none unless it has them all."""
    wanted = table.names.split([options.bag or ""])
    if options.window:
        wanted.append(table.names.find(Window.from_text(options.window).column) or "window")
    found = table.names.find_all(wanted)
    return found if len(found) == len(wanted) else []


def label_bags(
    ids: np.ndarray,
    columns: Mapping[str, BagColumn],
    meta_names: Sequence[str],
    roles: RolePlan,
    table: LabelTable | None,
    options: ReadOptions,
    recipe: Recipe,
    ids_are_files: bool,
) -> LabelledBags:
    """Make the table of the bags with these (n,) ids, and group them by any subject.

    ``columns`` are the data's columns that have one value in each bag: those in ``roles.in_data``,
    and those for ``meta``. The label table's other columns go into ``meta`` too.
    """
    by_role = {role: {name: columns[name] for name in roles.in_data[role]} for role in ROLES}
    meta = {name: columns[name] for name in meta_names}
    notes = []
    absent = {}
    if table is not None:
        keys = [columns[name].cells for name in roles.in_data["key"]]
        found = look_up(ids, keys, roles, table, options, ids_are_files)
        notes.append(f"The key of {table.name} is {found.key!r}.")
        absent = found.absent
        for role, names in roles.in_table.items():
            by_role[role] |= {name: found.columns[name] for name in names}
        left_out = roles.used_in_table
        if found.key not in table.names.find_all(options.carried):
            left_out.append(found.key)
        meta |= {name: column for name, column in found.columns.items() if name not in left_out}
    bag_table, is_complete = make_bag_table(ids, by_role, meta, options, notes)
    absent |= dict.fromkeys(map(str, ids[~is_complete]), INCOMPLETE)
    bag_table = replace(bag_table, absent=absent).with_input_paths(table.paths if table else ())

    subject = None
    # A model's own column of groups is taken from ``meta`` when the model is judged.
    has_earlier_groups = Names(bag_table.meta_names).find(options.earlier.get("group") or "")
    if bag_table.groups is None and options.finds_groups and not has_earlier_groups:
        earlier_subject = options.earlier.get("subject")
        bag_table, subject = with_subjects(bag_table, recipe | {"subject": earlier_subject})
    if subject:
        notes.append(note_on_subject(subject))
    return LabelledBags(bag_table, is_complete, notes, subject)


def look_up(
    ids: np.ndarray,
    key_columns: Sequence[np.ndarray],
    roles: RolePlan,
    table: LabelTable,
    options: ReadOptions,
    ids_are_files: bool,
) -> LookedUp:
    """Look bags up in a label table, by the (n,) values of ``roles.in_data["key"]`` or by id."""
    table = table.with_dates(options)
    used = roles.used_in_table
    is_optional = roles.is_key_optional
    match = None
    if key_columns:
        keys = joined_ids(key_columns)
        table, column = _with_key(table, roles.table_key, None)
        match = table.match(keys, column, used)
        if match is None and not is_optional:
            raise table.no_match_error(keys, column, False)
    is_complete = match and match.n_matched_bags == len(ids) and not match.has_repeated_rows
    if not key_columns or (is_optional and not is_complete):
        table, column = _with_ids(table, [] if key_columns else roles.table_key, options)
        by_id = _match_ids(ids, table, column, used, options, ids_are_files)
        if by_id and (match is None or by_id.n_matched_bags >= match.n_matched_bags):
            match = by_id
        if match is None:
            raise table.no_match_error(ids, column, ids_are_files)
    assert match is not None
    absent = dict.fromkeys(table.unmatched_ids(match), _NO_ROWS)
    return LookedUp(_matched_columns(table, match, used), match.column, absent)


def match_rows(
    ids: np.ndarray, roles: RolePlan, table: LabelTable, options: ReadOptions, are_files: bool
) -> RowMatch | None:
    """Match a label table's rows to distinct ids, or return None if it has none of them."""
    table, column = _with_ids(table, roles.table_key, options)
    return _match_ids(ids, table, column, roles.used_in_table, options, are_files)


def _with_ids(
    table: LabelTable, key: Sequence[str], options: ReadOptions
) -> tuple[LabelTable, str | None]:
    """Name the table's column of ids: any ``key``, or else the parts that the bags' ids have."""
    if key:
        return _with_key(table, key, None)
    window = Window.from_text(options.window) if options.window else None
    return _with_key(table, _id_parts(table, options), window)


def _match_ids(
    ids: np.ndarray,
    table: LabelTable,
    column: str | None,
    used: Sequence[str],
    options: ReadOptions,
    are_files: bool,
) -> RowMatch | None:
    """Match bags by their ids. If no ``column`` is named, a model's key column is tried first."""
    keys = ids.astype(str).astype(object)
    earlier = table.names.find((options.earlier.get("label_key") or "").rpartition("=")[2])
    if column is None and earlier:
        match = table.match(keys, earlier, used, are_files)
        if match is not None:
            return match
    return table.match(keys, column, used, are_files)


def _with_key(
    table: LabelTable, parts: Sequence[str], window: Window | None
) -> tuple[LabelTable, str | None]:
    """Name the table's one column for a key, joining its ``parts`` if need be. None for none."""
    if parts and (window or len(parts) > 1):
        return table.with_joint_key(parts, window)
    return table, next(iter(parts), None)


def _matched_columns(
    table: LabelTable, match: RowMatch, used: Sequence[str]
) -> dict[str, BagColumn]:
    """Give the bags' cells in each column. A bag's rows must agree in those that are ``used``."""
    columns = {}
    for name, cells in table.columns.items():
        if name in used and match.conflict(cells):
            cells = Spellings.from_words(cells).respell_all(cells)
            table.refuse_conflict(match, name, cells)
        if name in used or not (is_unnamed(name) or match.conflict(cells)):
            columns[name] = table.bag_column(name, match.values_by_bag(cells))
    return columns


def make_bag_table(
    ids: np.ndarray,
    by_role: RoleColumns,
    meta: Mapping[str, BagColumn],
    options: ReadOptions,
    notes: list[str],
) -> tuple[BagTable, np.ndarray]:
    """Type the bags' cells, and make the table of those that have a value for every role.

    Return it with an (n,) mask of those bags. Sentences for the summary are added to ``notes``.
    """
    label_columns = {
        name: _like_earlier_labels(name, column, options)
        for name, column in by_role["label"].items()
    }
    typed = {
        "label": {
            name: _as_labels(name, column, ids, options, notes)
            for name, column in label_columns.items()
        },
        "group": {name: _as_groups(column, options) for name, column in by_role["group"].items()},
        "bag_weight": {
            name: _as_weights(name, column, options)
            for name, column in by_role["bag_weight"].items()
        },
    }
    is_complete = np.ones(len(ids), bool)
    for role, columns in typed.items():
        for name, values in columns.items():
            _check_gaps(role, name, by_role[role][name].source, values, ids, options)
            is_complete &= pd.notna(values)
    if not is_complete.any():
        raise DataError("No bag has a label, group and bag weight as asked for. Check the columns.")

    labels = _stacked(typed["label"].values(), is_complete)
    if options.event and typed["label"]:
        known = {name: values[is_complete] for name, values in typed["label"].items()}
        labels = from_columns(known, options.event, ids[is_complete])
    elif labels is not None and all(each.declared == "boolean" for each in label_columns.values()):
        labels = labels.astype(bool)
    typed_meta = {
        name: whole_numbers(as_meta(name, column, options)[is_complete])
        for name, column in meta.items()
    }
    table = BagTable.from_arrays(
        int(is_complete.sum()),
        ids[is_complete],
        labels=labels,
        groups=_stacked(typed["group"].values(), is_complete),
        bag_weights=_stacked(typed["bag_weight"].values(), is_complete),
        meta=pd.DataFrame(typed_meta) if typed_meta else None,
    )
    return table, is_complete


def _check_gaps(
    role: str, name: str, source: str, values: np.ndarray, ids: np.ndarray, options: ReadOptions
) -> None:
    """Refuse bags that have no value for a role, unless the options say to leave them out."""
    lacking = ids[pd.isna(values)]
    if not len(lacking) or options.missing == "drop":
        return
    if role == "label" and options.label_from and options.missing in FILLING:
        warn(
            "bags-left-out", f"No row of bag {listing(lacking)} has a {name!r}, so it is left out."
        )
        return
    message = (
        f"There is no {role} for bag {listing(lacking)} in column {name!r} of {source}. Add it, or "
        "leave such bags out with missing='drop' (--missing drop)."
    )
    if folded(name) == folded(options.event or ""):
        message += " If a blank means that no event came, write 0: dropping would bias the result."
    elif role == "label" and values.dtype == object:
        message += " If NA is a class, pass na_values='' (--na-values '')."
    raise DataError(message)


def _stacked(columns: Iterable[np.ndarray], rows: np.ndarray) -> np.ndarray | None:
    """Take some rows of a role's columns: None for none, (n,) for one, and (n, k) for several."""
    taken = [whole_numbers(column[rows]) for column in columns]
    if not taken:
        return None
    return taken[0] if len(taken) == 1 else np.stack(taken, axis=1)


def _like_earlier_labels(name: str, labels: BagColumn, options: ReadOptions) -> BagColumn:
    """Declare the words true and false to be booleans, if the earlier data's labels were."""
    if options.earlier_kinds.get(folded(name)) != "b" or labels.cells.dtype != object:
        return labels
    words = {word.lower() for word in pd.unique(labels.cells) if word}
    return labels._replace(declared="boolean") if words <= {"true", "false"} else labels


def _with_gaps(cells: np.ndarray, markers: Sequence[str]) -> np.ndarray:
    """Put None in place of the words that mean "missing"."""
    return np.where(pd.Series(cells).isin(markers), np.array(None), cells)


def _as_labels(
    name: str, column: BagColumn, ids: np.ndarray, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """Type a column of labels as numbers, or else as text with one spelling for each class."""
    labels = column.cells
    if labels.dtype == object:
        markers = missing_words(options.na_values, MISSING_WORDS)
        labels = _with_gaps(labels, markers)
        if column.declared == "boolean":
            return as_floats(pa.array(labels, pa.string()), None)
        # What a format calls text is read as numbers only if that merges none, as 1.1 and 1.10.
        if not column.declared or are_distinct_numbers(list(count_words(labels))):
            labels = as_numbers_if_plain(labels, column.decimal, markers, with_infinite=True)
    if labels.dtype == object:
        counts = count_words(labels)
        spellings = check_label_words(counts, name, column.decimal, options.earlier_classes)
        variants = [word for word in counts if spellings.respell(word) != word]
        if variants:
            chosen = dict.fromkeys(map(spellings.respell, variants))
            notes.append(f"In {name!r}, {listing(variants)} is read as {listing(chosen)}.")
        return spellings.respell_all(labels)
    if np.isinf(labels).any():
        raise DataError(
            f"Bag {listing(ids[np.isinf(labels)])} has the label inf, in column {name!r}. Mend it, "
            "or list it in na_values (--na-values) and drop such bags (--missing drop)."
        )
    return labels


def _as_groups(column: BagColumn, options: ReadOptions) -> np.ndarray:
    """Type a column of groups. They stay text, in which NA is a name like any other."""
    if column.cells.dtype != object:
        return column.cells
    groups = _with_gaps(column.cells, missing_words(options.na_values, ()))
    # P01 and p01 in two folds would be a leak.
    return Spellings.from_words(groups).respell_all(groups)


def _as_weights(name: str, column: BagColumn, options: ReadOptions) -> np.ndarray:
    """Type a column of bag weights as numbers."""
    if column.cells.dtype != object:
        return column.cells
    markers = missing_words(options.na_values, MISSING_WORDS)
    try:
        return as_floats(pa.array(column.cells, pa.string()), column.decimal, markers)
    except BadValueError as error:
        raise DataError(f"The bag weight column {name!r} {error.problem}. Mend it.") from None


def as_meta(name: str, column: BagColumn, options: ReadOptions) -> np.ndarray:
    """Type a column for ``meta``: as its format declares, or else as numbers if it plainly is."""
    cells = column.cells
    if cells.dtype == object:
        cells = _with_gaps(cells, ["", *(options.na_values or ())])
    if column.declared == "boolean" and not pd.isna(cells).any():
        return cells == "true" if cells.dtype == object else cells.astype(bool)
    if not column.declared:
        cells = as_numbers_if_plain(cells, column.decimal)
    # A model's label is carried along in ``meta``, so that the model can be judged on it.
    if cells.dtype == object and Names(options.earlier.get("label") or ()).find(name):
        return Spellings.from_words(cells, options.earlier_classes).respell_all(cells)
    return cells


def as_numbers_if_plain(
    cells: np.ndarray, decimal: str | None, missing: Sequence[str] = (), with_infinite: bool = False
) -> np.ndarray:
    """Convert (n,) cells to numbers if nothing is lost by that. A column with 007 stays text."""
    if cells.dtype != object:
        return whole_numbers(cells)
    words = [word for word in pd.unique(cells) if word is not None and word not in MISSING]
    if with_infinite:
        words = [word for word in words if not is_infinite(word)]
    if not are_plain_numbers(words):
        return cells
    try:
        return whole_numbers(as_floats(pa.array(cells, pa.string()), decimal, missing))
    except BadValueError:
        return cells


def check_label_words(
    counts: Mapping[str, int], name: str, decimal: str | None, known: Sequence[str] = ()
) -> Spellings:
    """Check labels that could not be read as numbers, and choose one spelling for each class.

    ``counts`` has the examples of each word in the column ``name``, and ``known`` are the classes
    of earlier data. A stray word among numbers is refused, since it would turn a regression into
    a classifier with a class for each number.
    """
    examined = {word: counts[word] for word in list(counts)[:_MAX_EXAMINED] if word}
    spellings = Spellings.from_counts(counts, known)
    are_known = set(map(spellings.respell, examined)) <= set(known)
    if not are_known and _are_meant_as_numbers(examined):
        try:
            as_floats(pa.array(list(examined), pa.string()), decimal)
        except BadValueError as error:
            raise DataError(
                f"The labels are numbers, but column {name!r} {error.problem}. Mend it, or list it "
                "in na_values (--na-values) and drop such examples (--missing drop)."
            ) from None
    return spellings


def _are_meant_as_numbers(counts: Mapping[str, int]) -> bool:
    """Tell numbers with stray words from classes such as 1, 2, 3 and other, by their counts."""
    # Amounts such as $5.20 or <0.5 are no names of classes if there are many.
    if sum(map(looks_numeric, counts)) > max(_MAX_NUMBERED_CLASSES, len(counts) / 2):
        return True
    numbers = {word for word in counts if are_plain_numbers([word])}
    n_examples = sum(counts.values())
    word_counts = [count for word, count in counts.items() if word not in numbers]
    are_few = sum(word_counts) <= _MAX_STRAY_SHARE * n_examples
    if are_few and max(word_counts, default=0) <= _MAX_STRAY_EXAMPLES:
        return True
    if 2 * len(numbers) <= len(counts) and not are_few:
        return False
    are_whole = all(word.lstrip("+-").isdecimal() for word in numbers)
    return not are_whole or len(numbers) > min(_MAX_NUMBERED_CLASSES, max(4, n_examples // 3))
