"""What each column is for. It is guessed from a sample, and revised once every row has been seen."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kmedist.data.recipes import check_transform
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.readers.catalog import FILE, Catalog
from kmedist.readers.cells import BadCellError, as_floats, as_text, kind_of
from kmedist.readers.numbers import (
    MISSING,
    MISSING_WORDS,
    are_plain_numbers,
    looks_numeric,
    missing_words,
)
from kmedist.readers.options import ReadOptions

MOST_CATEGORIES, MOST_CATEGORIES_ASKED_FOR = 20, 1000
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{2,4}}([ T].*)?|\d\d?:\d\d(:\d\d.*)?"
)
_LIKE_AN_INDEX = re.compile(r"(.*[_. ])?(id|idx|index|row|no|nr)\.?|x", re.IGNORECASE)


@dataclass
class Layout:
    """``bag`` is None where each row stands alone.

    ``numeric`` are the numeric features and then the error columns, and ``text`` the features to encode.
    ``per_bag`` have one value in a bag, and ``per_row`` are carried along, as numbers if their entry is true.
    ``required`` are those of ``per_row`` that must not be missing.
    """

    bag: str | None
    weight: str | None
    roles: dict[str, list[str]]
    features: list[str]
    numeric: list[str]
    text: list[str]
    per_bag: list[str]
    per_row: dict[str, bool]
    required: list[str]
    kept: list[str]
    errors: dict[str, str]
    transform: dict[str, str]
    missing: str
    na_values: list[str] | None
    asked_for: set[str]
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def as_numbers(self) -> list[str]:
        return [*self.numeric, *filter(None, [self.weight])]

    @property
    def as_written(self) -> list[str]:
        return list(
            dict.fromkeys([*filter(None, [self.bag]), *self.text, *self.per_bag, *self.per_row])
        )

    def markers(self, name: str) -> Sequence[str]:
        """What means "missing" in a column of text. An id can be NA."""
        return missing_words(
            self.na_values,
            MISSING_WORDS if name in self.text or name in self.roles["label"] else (),
        )

    def leave_out(self, name: str, reason: str) -> None:
        if name in self.asked_for:
            raise DataError(f"Column {name!r} cannot be a measurement: {reason}. Leave it out.")
        for names in (self.features, self.numeric, self.text):
            names[:] = [each for each in names if each != name]
        self.left_out[name] = reason

    def make_numeric(self, name: str) -> None:
        self.text.remove(name)
        self.numeric[:] = [each for each in self.features if each not in self.text] + list(
            self.error_columns
        )

    @property
    def error_columns(self) -> list[str]:
        return list(dict.fromkeys(self.errors.values()))


def plan_layout(
    catalog: Catalog, options: ReadOptions, bag: str | None, roles: dict[str, list[str]]
) -> Layout:
    """``roles`` names the columns of the data that are its label, group and so on."""
    weight = options.weight and catalog.require(options.weight, "weight")
    errors = {
        catalog.require(value, "value"): catalog.require(error, "error")
        for value, error in (options.errors or {}).items()
    }
    kept = _selected(catalog, options.keep, "keep")
    busy = {bag, weight, *errors.values(), *(name for names in roles.values() for name in names)}
    features, asked_for, left_out = _features(catalog, options, busy, kept)
    if absent := [name for name in errors if name not in features]:
        raise OptionError(f"errors names {listing(absent)}, which is not among the measurements.")
    by_role = list(
        dict.fromkeys(name for role, names in roles.items() if role != "shadowed" for name in names)
    )
    required = [] if bag else by_role
    sample = catalog.sample([*features, *kept, *required])
    categorical = _selected(catalog, options.categorical, "categorical")
    if stray := [name for name in categorical if name not in features]:
        raise OptionError(
            f"categorical names {listing(stray)}, which is not among the measurements."
        )
    known = options.earlier.get("categories")
    categorical += [name for each in known or () if (name := catalog.names.find(each))]
    kinds = {
        name: "text"
        if name in categorical
        else "number"
        if known is not None or name in errors
        else _kind(catalog, name, sample)
        for name in features
    }
    texts = {bag, *roles["group"], *roles["id"], *roles["key"], *(by_role if bag else ())} | {
        name for name in features if kinds[name] == "text"
    }
    layout = Layout(
        bag,
        weight,
        roles,
        features,
        list(
            dict.fromkeys(
                [*(name for name in features if kinds[name] == "number"), *errors.values()]
            )
        ),
        [name for name in features if kinds[name] == "text"],
        by_role if bag else [],
        {
            name: name not in texts
            and (name in roles["bag_weight"] or _holds_plain_numbers(sample.get(name, ())))
            for name in (*kept, *required)
        },
        required,
        kept,
        errors,
        {},
        options.missing or "refuse",
        options.na_values,
        asked_for | set(categorical),
        left_out,
    )
    for name, kind in kinds.items():
        if kind not in ("number", "text"):
            layout.leave_out(name, kind)
        elif (
            kind == "text"
            and name not in layout.asked_for
            and len(set(_words(sample.get(name, ())))) > MOST_CATEGORIES
        ):
            layout.leave_out(name, f"text with more than {MOST_CATEGORIES} values")
    for name in [
        name
        for name in layout.text
        if name not in layout.asked_for and not catalog.is_everywhere(name)
    ]:
        layout.leave_out(name, "text that only some files have")
    layout.transform = _transforms(catalog, options, layout)
    if known is None:
        _warn_of_row_numbers([name for name in layout.numeric if name not in asked_for], sample)
    return layout


def _selected(catalog: Catalog, patterns: Sequence[str] | None, option: str) -> list[str]:
    chosen: dict[str, None] = {}
    for pattern in catalog.names.split(patterns or ()):
        if not (found := catalog.names.matching(pattern)):
            raise DataError(
                f"{catalog.name} has no column {pattern!r}, which {option} names. "
                f"Its columns are {listing(catalog.names.all, 20)}."
            )
        chosen |= dict.fromkeys(found)
    return list(chosen)


def _features(
    catalog: Catalog, options: ReadOptions, busy: set[Any], kept: list[str]
) -> tuple[list[str], set[str], dict[str, str]]:
    """The candidates in order, those that were named outright, and why the others are not."""
    names, excluded = catalog.names, set(_selected(catalog, options.exclude, "exclude"))
    asked_for = {
        found for each in names.split(options.columns or ()) if (found := names.find(each))
    } - excluded
    if clash := sorted(asked_for & busy):
        raise OptionError(
            f"Column {listing(clash)} already has another role, so it cannot be a measurement."
        )
    wanted = (
        "the model, or the earlier data,"
        if options.columns == options.earlier.get("columns")
        else "columns"
    )
    candidates = (
        names.all if options.columns is None else _selected(catalog, options.columns, wanted)
    )
    reasons = catalog.passive | dict.fromkeys(kept, "kept") | dict.fromkeys(excluded, "excluded")
    features = [
        name
        for name in candidates
        if name in asked_for or (name not in reasons and name not in busy)
    ]
    used = busy.union(features, kept)
    return (
        features,
        asked_for,
        {name: reasons.get(name, "not chosen") for name in names.all if name not in used},
    )


def _words(arrays: Sequence[Any]) -> list[str]:
    return [
        word
        for array in arrays
        for word in as_text(array).to_pylist()
        if word is not None and word not in MISSING
    ]


def are_mostly_numbers(words: Sequence[str]) -> bool:
    return 2 * sum(map(looks_numeric, words)) >= len(words) > 0


def _kind(catalog: Catalog, name: str, sample: dict[str, list[Any]]) -> str:
    """ "number", "text", or the reason to leave it out. With nothing to go by it is text, which loses nothing."""
    kinds = {kind_of(array) for array in sample.get(name, ())}
    if kinds & {"number", "float32"}:
        return "number"
    try:
        if "other" in kinds:
            raise BadCellError(0, "")
        # A few cells settle most columns, which matters when there are thousands.
        few = _words([array[:8] for array in sample.get(name, ())[:1]])
        words = (
            few if len(few) > 4 and all(map(looks_numeric, few)) else _words(sample.get(name, ()))
        )
    except BadCellError:
        return "neither numbers nor text"
    if words and all(map(_DATE.fullmatch, words)):
        return "dates or times"
    return "number" if are_mostly_numbers(words) else "text"


def _holds_plain_numbers(arrays: Sequence[Any]) -> bool:
    if any(kind_of(array) != "text" for array in arrays):
        return all(kind_of(array) in ("number", "float32") for array in arrays)
    try:
        return are_plain_numbers(_words(arrays))
    except BadCellError:
        return False


def _transforms(catalog: Catalog, options: ReadOptions, layout: Layout) -> dict[str, str]:
    chosen, numeric = dict[str, str](), set(layout.numeric) - set(layout.errors.values())
    for pattern, text in (options.transform or {}).items():
        if not (names := [name for name in catalog.names.matching(pattern) if name in numeric]):
            raise OptionError(
                f"transform names {pattern!r}, but the numeric columns are {listing(layout.numeric, 20)}."
            )
        chosen |= dict.fromkeys(names, check_transform(text))
    if uncertain := [name for name in layout.errors if name in chosen]:
        raise OptionError(
            f"A transform of {listing(uncertain)} would not fit its errors. Transform other columns only."
        )
    return chosen


def _warn_of_row_numbers(names: Sequence[str], sample: dict[str, list[Any]]) -> None:
    suspects = []
    for name in names if len(names) <= 200 else (*names[:100], *names[-100:]):
        try:
            values = np.concatenate(
                [as_floats(array, ".") for array in sample.get(name, ())] or [np.empty(0)]
            )
        except BadCellError:
            continue
        if len(values) >= 6 and np.isfinite(values).all() and (values % 1 == 0).all():
            values = values.astype(np.float64)
            counts_up, all_differ = (
                np.mean(np.diff(values) == 1) >= 0.75,
                len(np.unique(values)) == len(values),
            )
            suspects += [name] * bool(
                counts_up or (all_differ and len(values) >= 50 and _LIKE_AN_INDEX.fullmatch(name))
            )
    if suspects:
        warn(
            "row-number",
            f"Column {listing(suspects)} looks like a row number, but is used as a measurement. If it is one, leave "
            "it out with exclude= (--exclude): it can give away the label.",
        )


def bag_column(catalog: Catalog, options: ReadOptions, several: bool) -> str | None:
    """The column or field that says which bag a row is in; or None, if nothing does."""
    if options.bag is not None:
        return catalog.require(options.bag, "bag")
    first, earlier = catalog.sheets[0], options.earlier.get("layout")
    if first.bag_column is not None and len(catalog.sheets) == 1:
        return first.bag_column
    if first.bag_column is not None:
        raise DataError(
            f"{first.name} holds many bags in one array, so it has to be read on its own."
        )
    partitioned = any(catalog.passive.get(name) is None for name in catalog.fields)
    if earlier in ("files", "rows"):
        return FILE if earlier == "files" else None
    return FILE if (several and not partitioned) or first.is_bag or options.name_pattern else None
