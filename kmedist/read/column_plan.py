"""What each column is for, and how it is to be parsed.

``plan_columns`` drafts a plan from the options and the source's first rows. The draft lists every
column that may be a measurement. After the scan, ``decide.py`` makes the final plan from it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self, TypeAlias

import numpy as np
import pandas as pd

from kmedist.data.preprocessing import TABLE, Transform, check_transform
from kmedist.data.spelling import MISSING_WORDS
from kmedist.data.timeline import even_steps, is_name_of_a_time
from kmedist.errors import DataError, OptionError, listing
from kmedist.read.formats.anndata import IN_OBS
from kmedist.read.names import Names, at_the_ends, is_unnamed
from kmedist.read.numbers import are_distinct_numbers, missing_words
from kmedist.read.options import NUMERIC_AGGREGATES, ReadOptions
from kmedist.read.source import FILE, Head, Source
from kmedist.read.subject_rules import is_name_of_a_subject
from kmedist.read.values import (
    BadValueError,
    ColumnCells,
    DeclaredType,
    as_objects,
    as_text,
    codes_of,
    concatenate_text,
    content_of,
    declared_type,
    holds_plain_numbers,
    is_dated,
    stored_type,
    words_in,
)

# A measurement that is "unsure" is parsed both ways, until the scan shows which is right.
FeatureKind: TypeAlias = Literal["number", "text", "unsure"]

# Reasons for leaving a column out.
EXCLUDED = "excluded"
DATES = "dates or times"
UNUSABLE = "neither numbers nor text"
ALL_DIFFERENT = "text that differs in every row"

# Of a wide table, only so many columns at each end are looked at as possible facts about bags.
_WATCHED_AT_AN_END = 24
# In a source up to this size, a column is parsed even if the first rows give little hope for it.
_SMALL_BYTES = 2**23
# So many first rows that all differ show an id or free text.
_MIN_ROWS_OF_AN_ID = 400


@dataclass(frozen=True)
class Roles:
    """The source's columns that have a role."""

    label: list[str] = field(default_factory=list)
    group: list[str] = field(default_factory=list)
    bag_weight: list[str] = field(default_factory=list)
    # The column that is looked up in the label table.
    key: list[str] = field(default_factory=list)
    # The column that names rows that stand alone.
    id: list[str] = field(default_factory=list)
    # Those that go into ``meta``, unless they vary within a bag.
    carried: list[str] = field(default_factory=list)
    # Those that the label table overrides, which are not read.
    shadowed: list[str] = field(default_factory=list)

    @property
    def needed(self) -> list[str]:
        """The columns that are read, and of which each bag needs one value."""
        roles = (self.label, self.group, self.bag_weight, self.key, self.id)
        return list(dict.fromkeys(name for names in roles for name in names))


@dataclass(frozen=True)
class ColumnPlan:
    """The use that is made of each of a source's columns."""

    # The column that names a row's bag, or None where each row stands alone.
    bag: str | None
    weight: str | None
    roles: Roles
    # The measurements, in order.
    features: dict[str, FeatureKind]
    # The measurements that are dates, each with its format.
    dates: dict[str, str]
    # The error column of each measurement that has one.
    errors: dict[str, str]
    transforms: dict[str, Transform]
    # The measurements that the user named outright, which are never left out silently.
    asked_for: frozenset[str]
    # Those of them that are one-hot encoded whatever they hold.
    categorical: frozenset[str]
    # The columns that have no use, each with the reason.
    left_out: dict[str, str]

    # The columns with a role that have one value in a bag.
    per_bag: list[str]
    # The columns that the points carry along, and whether each is held as numbers.
    per_row: dict[str, bool]
    # Those of ``per_row`` that the user asked to keep.
    kept: list[str]
    # Those of ``per_row`` that have a role, and so must not be missing.
    required: list[str]
    # The labels in ``per_row`` from which each bag gets one.
    aggregated: list[str]
    # Columns that are parsed as text in case they have one value in each bag, or name subjects.
    watched: list[str]
    # By column of a format with types, what that type declares.
    types: dict[str, DeclaredType]

    # What becomes of a gap in a measurement: "refuse", "drop", "impute" or "indicate".
    missing: str
    # Whether a row that lacks its bag, weight or label is refused. Otherwise it is dropped.
    keeps_rows: bool
    na_values: list[str] | None
    infinite_is_gap: bool
    # Whether the format holds ids and labels apart from the measurements, as AnnData does.
    has_ids_apart: bool
    # Each measurement's name in the earlier data, where that spells it in another way.
    earlier_names: dict[str, str]
    # The measurements that some table lacks. Their gaps are filled, whatever ``missing`` says.
    lacking: frozenset[str]
    # The measurement that has the rows' times, if they are events and so are read as a log.
    time: str | None

    # The zone to which the dates of events are converted, if they name any.
    time_zone: str | None = None
    # By position in the source, the format of the times in tables that name that column otherwise.
    time_formats: dict[int, str] = field(default_factory=dict)

    # The text columns of a log whose values are only counted, since they are ids.
    counted: frozenset[str] = frozenset()
    # The columns of ``left_out`` whose values showed them to be no measurements.
    set_aside: tuple[str, ...] = ()
    # The column that was found to group rows that stand alone.
    subject: str | None = None

    @cached_property
    def number_columns(self) -> list[str]:
        """The columns that are parsed into a batch's matrix. Any weight is the last."""
        features = [name for name, kind in self.features.items() if kind != "text"]
        names = list(dict.fromkeys([*features, *self.errors.values()]))
        return [*names, self.weight] if self.weight else names

    @cached_property
    def transforms_by_position(self) -> dict[int, Transform]:
        """The transforms, by their columns' positions among ``number_columns``."""
        numbered = enumerate(self.number_columns)
        return {j: self.transforms[name] for j, name in numbered if name in self.transforms}

    @cached_property
    def summed_columns(self) -> list[str]:
        """The columns that make up a row's total for ``lognorm``."""
        return [name for name, step in self.transforms.items() if step.total is not None]

    @cached_property
    def text_features(self) -> list[str]:
        return [name for name, kind in self.features.items() if kind != "number"]

    @cached_property
    def text_columns(self) -> list[str]:
        """The columns that are parsed as text."""
        bag = [self.bag] if self.bag else []
        names = [*bag, *self.text_features, *self.per_bag, *self.per_row, *self.watched]
        return [name for name in dict.fromkeys(names) if not self.per_row.get(name)]

    @property
    def carried_numbers(self) -> list[str]:
        """The columns of ``per_row`` that are parsed as numbers."""
        return [name for name, is_number in self.per_row.items() if is_number]

    @cached_property
    def numeric(self) -> frozenset[str]:
        """The columns that are known to hold numbers."""
        return frozenset({*self.number_columns, *self.carried_numbers} - set(self.text_features))

    @property
    def optional(self) -> list[str]:
        """The columns that go into ``meta`` if they have one value in each bag, gaps aside."""
        identifying = (*self.roles.key, *self.roles.id)
        return [name for name in self.roles.carried if name not in identifying]

    def is_flag(self, name: str) -> bool:
        """Say whether a column of ``per_row`` is parsed as numbers, and becomes booleans again."""
        is_boolean = self.types.get(name) == "boolean" and name not in self.aggregated
        return is_boolean and self.per_row[name] and name not in self.roles.bag_weight

    def missing_markers(self, name: str) -> Sequence[str]:
        """List what means "missing" in a column of text. An id can be NA."""
        is_text_feature = self.features.get(name, "number") != "number"
        holds_values = is_text_feature or name in self.roles.label or name in self.watched
        return missing_words(self.na_values, MISSING_WORDS if holds_values else ())

    def stored_name(self, name: str) -> str:
        """Return a measurement's name in the recipe, which is the earlier data's if it has one."""
        return self.earlier_names.get(name, name)

    def without(self, reasons: Mapping[str, str]) -> Self:
        """Make a copy that leaves out some measurements. Refuse if one was asked for."""
        for name, reason in reasons.items():
            if name in self.asked_for:
                raise DataError(f"Column {name!r} cannot be a measurement: {reason}. Leave it out.")
        return replace(
            self,
            features={name: kind for name, kind in self.features.items() if name not in reasons},
            dates={name: form for name, form in self.dates.items() if name not in reasons},
            transforms={name: t for name, t in self.transforms.items() if name not in reasons},
            left_out={**self.left_out, **reasons},
        )


def plan_columns(
    source: Source,
    options: ReadOptions,
    bag: str | None,
    roles: Roles,
    date_formats: dict[str, str],
) -> ColumnPlan:
    """Draft a plan from the options and the source's first rows."""
    plan = _plan_from_options(source, options, bag, roles, date_formats)
    unsure = [name for name, kind in plan.features.items() if kind == "unsure"]
    unused = _unused_worth_a_look(plan)
    carried = [*plan.kept, *plan.required, *roles.label, *plan.optional]
    looked_at = [*unsure, *carried, *unused]
    if bag and (unused or unsure):
        looked_at.append(bag)
    head = source.head(list(dict.fromkeys(looked_at)))

    plan = _with_kinds(plan, source, head, is_second_side="empty" in options.earlier)
    types = {
        name: options.type_of(name, declared_type(head.get(name, ())))
        for name in dict.fromkeys([*head, *carried])
        if source.has_type(name)
    }
    plan = replace(plan, types=types, transforms=_choose_transforms(source, options, plan))
    plan = replace(plan, per_row=_per_row(plan, options, head))
    plan = _with_dates_of_a_series(plan, source, head)
    return replace(plan, watched=_worth_watching(plan, source, head))


def _plan_from_options(
    source: Source,
    options: ReadOptions,
    bag: str | None,
    roles: Roles,
    date_formats: dict[str, str],
) -> ColumnPlan:
    """Settle all that the options and the header can tell. Open questions are "unsure"."""
    weight = source.require(options.weight, "weight") if options.weight else options.weight
    errors = {
        source.require(value, "value"): source.require(error, "error")
        for value, error in (options.errors or {}).items()
    }
    kept = source.select(options.keep, "keep")
    dated = source.select(list(options.dates or ()), "dates")
    busy = {bag, weight, *errors.values(), *roles.needed, *roles.carried, *roles.shadowed}
    kept += _kept_as_before(source, options, busy.union(kept))
    time = source.names.find(options.time or "") or next(
        iter(source.names.find_all(options.time_names)), None
    )
    if time and bag is None:
        raise OptionError(
            "Say whose events the rows are, with bag= (--bag), or leave out time= (--time)."
        )
    if time in source.select(options.exclude, "exclude"):
        raise OptionError(f"{time!r} has the times, so it cannot be excluded. Leave out one flag.")
    # These are needed, whatever the options choose.
    structural = [name for name in (time, source.table_columns and TABLE) if name]
    features, asked_for, left_out = _choose_features(source, options, busy, kept, dated, structural)
    _require_among(features, list(errors), "errors")
    dates = {name: date_formats[name] for name in dated if name in features}
    categorical = source.select(options.categorical, "categorical")
    _require_among([name for name in features if name not in dates], categorical, "categorical")

    earlier = options.earlier
    earlier_text = [*(earlier.get("categories") or ()), *earlier.get("coded", ())]
    categorical += source.names.find_all([*earlier_text, TABLE])
    # A column that was empty in the earlier data says nothing of what it holds here.
    once_empty = set(source.names.find_all(earlier.get("empty", ())))
    is_known = earlier.get("categories") is not None
    kinds: dict[str, FeatureKind] = {}
    for name in features:
        if name in categorical and name not in dates:
            kinds[name] = "text"
        elif name in dates or name == time or name in errors or name in source.matrix_names:
            kinds[name] = "number"
        else:
            kinds[name] = "number" if is_known and name not in once_empty else "unsure"

    aggregated = _aggregated_labels(options, bag, roles)
    with_roles = list(dict.fromkeys([*roles.needed, *roles.carried]))
    optional = set(roles.carried) - {*roles.key, *roles.id}
    earlier_names = {source.names.find(name): name for name in earlier.get("columns") or ()}
    missing = options.missing or _default_for_gaps(options)
    return ColumnPlan(
        bag=bag,
        weight=weight,
        roles=roles,
        features=kinds,
        dates=dates,
        errors=errors,
        transforms={},
        asked_for=frozenset({*asked_for, *categorical} - once_empty),
        categorical=frozenset(categorical),
        left_out=left_out,
        per_bag=[name for name in with_roles if bag and name not in aggregated],
        per_row={},
        kept=kept,
        required=[] if bag else [name for name in roles.needed if name not in optional],
        aggregated=aggregated,
        watched=[],
        types={},
        missing=missing,
        keeps_rows=options.missing is None or missing == "refuse",
        na_values=options.na_values,
        infinite_is_gap=options.is_compared and missing != "refuse",
        has_ids_apart=IN_OBS in source.ignored.values(),
        earlier_names={own: name for own, name in earlier_names.items() if own and own != name},
        lacking=source.lacking,
        time=time,
    )


def _kept_as_before(source: Source, options: ReadOptions, taken: set[str | None]) -> list[str]:
    """List the columns that a model's training data kept, if they are here with no other use."""
    if not options.earlier_keep:
        return []
    taken = taken.union(source.select(options.exclude, "exclude"), options.columns or ())
    patterns = source.names.split(options.earlier_keep)
    found = dict.fromkeys(name for pattern in patterns for name in source.matching(pattern))
    return [name for name in found if name not in taken and source.is_once_in_every_table(name)]


def _default_for_gaps(options: ReadOptions) -> str:
    """Mark gaps, unless the value that fills them would mislead."""
    # An imputed value has no honest error, and a model of arrays has no mean to impute.
    lacks_means = options.earlier and options.earlier.get("means") is None
    return "refuse" if options.errors or lacks_means else "indicate"


def _choose_features(
    source: Source,
    options: ReadOptions,
    busy: set[str | None],
    kept: list[str],
    dates: list[str],
    structural: list[str],
) -> tuple[list[str], set[str], dict[str, str]]:
    """Return the candidates in order, those that were named outright, and why others are none.

    ``busy`` are the columns that have another role.
    """
    names = source.names
    excluded = set(source.select(options.exclude, "exclude"))
    if not options.is_newly_given("dates"):
        dates = []
    asked_for = {*names.find_all(names.split(options.columns or ())), *dates} - excluded
    asked_for.update(structural)
    clashes = sorted(asked_for & busy)
    if clashes:
        raise OptionError(
            f"Column {listing(clashes)} already has another role, so it cannot be a measurement."
        )
    unchosen = "not chosen"
    if options.columns is None:
        candidates = names.all
    elif options.is_newly_given("columns"):
        candidates = source.select(options.columns, "columns")
    elif options.is_compared:
        candidates = source.select(options.columns, "the other sample")
        unchosen = "not among the other sample's measurements"
    else:
        candidates = source.select(options.columns, "the model, or the earlier data,")
    reasons = source.ignored | dict.fromkeys(kept, "kept") | dict.fromkeys(excluded, EXCLUDED)
    features = [
        name
        for name in dict.fromkeys([*candidates, *dates, *structural])
        if name in asked_for or (name not in reasons and name not in busy)
    ]
    used = busy.union(features, kept)
    left_out = {name: reasons.get(name, unchosen) for name in names.all if name not in used}
    return features, asked_for, left_out


def _require_among(features: list[str], names: list[str], option: str) -> None:
    strays = [name for name in names if name not in features]
    if strays:
        raise OptionError(f"{option} names {listing(strays)}, which is not among the measurements.")


def _aggregated_labels(options: ReadOptions, bag: str | None, roles: Roles) -> list[str]:
    """List the labels that vary within bags, and from which ``label_from`` makes one."""
    if options.is_newly_given("label_from") and not (bag and roles.label):
        raise OptionError(
            "label_from (--label-from) makes a bag's label from its rows' labels. Give bags "
            "(--bag), and a label column of the data (--label)."
        )
    if not (bag and options.label_from):
        return []
    if not roles.label:
        # A model's label goes into ``meta``, so that the model can be judged.
        carried = Names(roles.carried)
        return carried.find_all(carried.split(options.earlier.get("label") or ()))
    if set(roles.label) & {*roles.group, *roles.bag_weight, *roles.key, *roles.carried}:
        raise OptionError(
            "A label that varies within bags can have no other role. Copy its column."
        )
    return roles.label


def _with_kinds(plan: ColumnPlan, source: Source, head: Head, is_second_side: bool) -> ColumnPlan:
    """Settle what the first rows show of the unsure columns, and leave out the hopeless ones."""
    features = dict(plan.features)
    reasons = {}
    for name in plan.text_features:
        pieces = head.get(name, ())
        if features[name] == "unsure":
            content = content_of(pieces, source.has_type(name), plan.na_values or ())
            if content in ("dates", "unusable"):
                reasons[name] = DATES if content == "dates" else UNUSABLE
                continue
            features[name] = content
        if features[name] == "number" or name in plan.asked_for:
            continue
        if features[name] == "text" and source.n_bytes > _SMALL_BYTES and _all_differ(pieces):
            # Counting its words would take most of the scan's time.
            reasons[name] = ALL_DIFFERENT
        elif not source.is_in_every_table(name):
            reasons[name] = "text that only some files have"
    # Other data is to lose these too: ids, and whatever the other side of a comparison had empty.
    lost = tuple(name for name, why in reasons.items() if why == ALL_DIFFERENT or is_second_side)
    return replace(plan, features=features, set_aside=lost).without(reasons)


def _all_differ(pieces: Sequence[ColumnCells]) -> bool:
    words = words_in(pieces)
    return len(set(words)) == len(words) >= _MIN_ROWS_OF_AN_ID


def _choose_transforms(
    source: Source, options: ReadOptions, plan: ColumnPlan
) -> dict[str, Transform]:
    numeric = [name for name, kind in plan.features.items() if kind != "text"]
    transformable = set(numeric) - {*plan.dates, plan.time}
    transforms: dict[str, Transform] = {}
    for pattern, text in (options.transform or {}).items():
        names = [name for name in source.names.matching(pattern) if name in transformable]
        if not names:
            raise OptionError(
                f"transform names {pattern!r}, but the numeric columns are {listing(numeric, 20)}."
            )
        function = check_transform(text)
        transforms |= {name: Transform(name, function) for name in names}
    uncertain = [name for name in plan.errors if name in transforms]
    if uncertain:
        raise OptionError(
            f"A transform of {listing(uncertain)} would not fit its errors. Transform other "
            "columns only."
        )
    return transforms


def _per_row(plan: ColumnPlan, options: ReadOptions, head: Head) -> dict[str, bool]:
    """List the columns that the points carry along, and whether each is held as numbers."""
    roles = plan.roles
    always_text = {plan.bag, *roles.group, *roles.id, *roles.key, *plan.per_bag}
    always_text.update(plan.text_features)
    per_row = {
        name: name not in always_text and _is_carried_as_numbers(name, plan, head.get(name, ()))
        for name in (*plan.kept, *plan.required)
    }
    per_row |= dict.fromkeys(plan.aggregated, options.label_from in NUMERIC_AGGREGATES)
    if plan.bag is None:
        per_row |= {name: False for name in plan.optional if name not in per_row}
    return per_row


def _is_carried_as_numbers(name: str, plan: ColumnPlan, pieces: Sequence[ColumnCells]) -> bool:
    """Keep as text what a format calls text, unless it is labels that lose nothing as numbers."""
    declared = plan.types.get(name)
    if name in plan.roles.bag_weight or declared == "boolean":
        return True
    if declared == "text" and name not in plan.roles.label:
        return False
    return holds_plain_numbers(pieces) and (not declared or are_distinct_numbers(words_in(pieces)))


def _may_have_facts_or_subjects(plan: ColumnPlan) -> bool:
    """Say whether there are bags, or else labelled rows that have no groups yet."""
    return plan.bag is not None or bool(plan.roles.label and not plan.roles.group)


def _unused_worth_a_look(plan: ColumnPlan) -> list[str]:
    """Name the columns that are no measurements, but may say something of whole bags."""
    if not _may_have_facts_or_subjects(plan):
        return []
    names = [name for name, why in plan.left_out.items() if why != EXCLUDED]
    return at_the_ends([name for name in names if not is_unnamed(name)], _WATCHED_AT_AN_END)


def _with_dates_of_a_series(plan: ColumnPlan, source: Source, head: Head) -> ColumnPlan:
    """Carry into ``meta`` an unused column of dates by which labelled rows follow evenly."""
    are_labelled_rows = plan.bag is None and _may_have_facts_or_subjects(plan)
    # The client holds the date of each row.
    if not are_labelled_rows or source.n_bytes > _SMALL_BYTES:
        return plan
    for name, reason in plan.left_out.items():
        is_date = reason == DATES and is_name_of_a_time(name) and name in head
        if not is_date or not source.is_once_in_every_table(name):
            continue
        if even_steps(pd.Series(_cells_as_words(head[name]))) is None:
            continue
        if name in plan.per_row:
            return plan
        roles = replace(plan.roles, carried=[*plan.roles.carried, name])
        return replace(plan, roles=roles, per_row=plan.per_row | {name: False})
    return plan


def _worth_watching(plan: ColumnPlan, source: Source, head: Head) -> list[str]:
    """Name the columns that may have one value in each bag, or name the subjects of rows.

    Parsing a column as text costs time, so one that is seen to vary within a bag is not watched.
    """
    if not _may_have_facts_or_subjects(plan):
        return []
    names = [name for name, why in plan.left_out.items() if why != EXCLUDED]
    names = [name for name in names if name in head or name in source.fields]
    if plan.bag is not None:
        # Parsed as numbers, 007 and true would lose their form.
        numeric = [name for name, kind in plan.features.items() if kind == "number"]
        names += [
            name
            for name in at_the_ends([name for name in numeric if name in head], _WATCHED_AT_AN_END)
            if name not in plan.asked_for and not holds_plain_numbers([head[name][0][:4]])
        ]
    return [
        name
        for name in names
        if name not in source.derivations
        and not plan.per_row.get(name)
        and source.is_once_in_every_table(name)
        and (name in source.fields or _may_matter(name, plan, source, head))
    ]


def _may_matter(name: str, plan: ColumnPlan, source: Source, head: Head) -> bool:
    """Say whether the first rows allow a column to be a fact about bags, or to name subjects."""
    pieces = head[name]
    if any(stored_type(piece) == "other" and not is_dated(piece) for piece in pieces):
        return False
    try:
        values = _codes_of_cells(pieces)
        if plan.bag is None:
            if is_name_of_a_subject(name):
                return True
            # A subject has one label, as a bag has one value of a fact.
            keys = values
            values = _codes_of_cells(head.get(plan.roles.label[0], []))
        elif plan.bag in head:
            keys = _codes_of_cells(head[plan.bag])
        elif plan.bag == FILE:
            keys = np.repeat(np.arange(len(pieces)), [len(piece) for piece in pieces])
        else:
            keys = np.arange(len(values))
    except BadValueError:
        return False
    if len(keys) != len(values):
        return True
    is_filled = (keys >= 0) & (values >= 0)
    keys, values = keys[is_filled], values[is_filled]
    if len(set(zip(keys.tolist(), values.tolist(), strict=True))) > len(set(keys.tolist())):
        return False
    repeated = keys if plan.bag is None else values
    return (
        len(set(repeated.tolist())) < len(repeated)
        or source.n_bytes <= _SMALL_BYTES
        or is_name_of_a_subject(name)
    )


def _codes_of_cells(pieces: Sequence[ColumnCells]) -> np.ndarray:
    """Number the distinct words in pieces of a column, with −1 in the gaps."""
    texts = [as_text(piece, MISSING_WORDS) for piece in pieces]
    return codes_of(concatenate_text(texts)) if texts else np.array([], np.int64)


def _cells_as_words(pieces: Sequence[ColumnCells]) -> np.ndarray:
    """Join pieces of a column as an array of text, with None in the gaps."""
    words = [as_objects(as_text(piece, MISSING_WORDS)) for piece in pieces]
    return np.concatenate(words) if words else np.array([], object)
