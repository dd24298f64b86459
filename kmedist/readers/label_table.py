"""Values that belong to whole bags: from the data's own columns, or from a second table."""

import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.readers.catalog import Catalog
from kmedist.readers.cells import BadCellError, as_floats, as_text, codes_of
from kmedist.readers.files import list_files, without_extension
from kmedist.readers.formats import open_sheets
from kmedist.readers.formats.frames import is_frame, open_frame
from kmedist.readers.names import NamePattern, Names, is_unnamed, tidy
from kmedist.readers.numbers import (
    MISSING,
    MISSING_WORDS,
    are_plain_numbers,
    looks_numeric,
    missing_words,
    without_zero_fraction,
)
from kmedist.readers.options import ReadOptions
from kmedist.readers.survey import one_for_each

ROLES = ("label", "group", "bag_weight")
_PLURALS = {"label": "labels", "group": "groups", "bag_weight": "bag_weights"}


@dataclass
class LabelTable:
    """Every column is text, with None for a blank."""

    name: str
    names: Names
    columns: dict[str, np.ndarray]
    decimal: str | None
    paths: tuple[str, ...]

    @classmethod
    def read(cls, options: ReadOptions) -> "LabelTable":
        source = options.label_table
        own = ReadOptions.of(
            label=[*(options.label or ()), *(options.label_key or "").split("=")],
            **{
                name: getattr(options, name) for name in ("bag", "group", "bag_weight", "row_names")
            },
        )
        files = [] if is_frame(source) else list_files(source)[0]
        if is_frame(source):
            sheets = [
                replace(
                    open_frame(source.compute() if hasattr(source, "dask") else source),
                    name="the label table",
                )
            ]
        else:
            sheets = [sheet for file in files for sheet in _opened(file, own, options)]
        catalog, columns = Catalog(sheets, own), dict[str, list[np.ndarray]]()
        for each in catalog.sources(catalog.names.all, lenient=len(sheets) == 1):
            cells = each.part.read((), list(each.positions.values()))
            for name, position in each.positions.items():
                columns.setdefault(name, []).append(_objects(cells[position]))
        catalog.sources([found for name in own.hints if (found := catalog.names.find(name))])
        whole = {name: np.concatenate(parts) for name, parts in columns.items()}
        # The data's decimal mark need not be the table's, so it only settles commas that could be read both ways.
        has_commas = any(
            "," in cell and looks_numeric(cell)
            for each in whole.values()
            for cell in each[:500]
            if cell
        )
        decimal = catalog.decimal or (options.decimal if has_commas else None)
        return cls(catalog.name, Names(columns), whole, decimal, tuple(file.url for file in files))

    def join(
        self, keys: np.ndarray, key: str | None, spoken_for: Sequence[str], are_files: bool
    ) -> tuple[str, Any]:
        """The key column, and for each of its rows the position among the distinct ``keys``, or −1."""
        named = [name for name in self.columns if not is_unnamed(name) and name not in spoken_for]
        matches = {
            name: _matched(self.columns[name], keys, are_files)
            for name in ([key] if key else named)
        }
        found = {name: len(np.unique(rows[rows >= 0])) for name, rows in matches.items()}
        best = [name for name, count in found.items() if count == max(found.values())]
        if not best or not found[best[0]]:
            example = (
                f": it has {listing(self.columns[key], 3)}"
                if key
                else f". It has {listing(self.columns, 12)}"
            )
            raise DataError(
                f"{f'Column {key!r}' if key else 'No named column'} of {self.name} {'has none of' if key else 'has'} "
                f"the ids {listing(keys, 3)}{example}. Name the column of ids with label_key= (--label-key)."
                + " If only a part of each file's name is the id, give name_pattern= (--name-pattern), as in "
                "'{COLUMN}_results'." * are_files
            )
        if any((matches[name] != matches[best[0]]).any() for name in best):
            raise OptionError(
                f"The columns {listing(best)} of {self.name} could each hold the ids. "
                "Choose with label_key= (--label-key)."
            )
        return best[0], matches[best[0]]


def _opened(file: Any, options: ReadOptions, data: ReadOptions) -> Any:
    """The data's encoding and decimal mark need not be the label table's, so they are only a fallback."""
    try:
        return open_sheets(file, options, scan=True)
    except DataError:
        if data.encoding is None and data.decimal is None:
            raise
        return open_sheets(
            file, replace(options, encoding=data.encoding, decimal=data.decimal), scan=True
        )


def _objects(column: Any) -> np.ndarray:
    try:
        return as_objects(as_text(column))
    except BadCellError:
        return np.full(len(column), None)


def as_objects(text: Any) -> np.ndarray:
    return _spelled(text.dictionary, codes_of(text))


def _spelled(words: Any, codes: np.ndarray) -> np.ndarray:
    return np.append(words.to_numpy(zero_copy_only=False), np.array([None]))[codes]


def _matched(cells: np.ndarray, keys: np.ndarray, are_files: bool) -> np.ndarray:
    """A file may be named with or without its extension, and its folders if that leaves no doubt. 7.0 may be 7."""

    def stem(name: str) -> str:
        return tidy(without_extension(name.replace("\\", "/").removeprefix("./")))

    forms: list[Callable[[str], str]] = (
        [stem, lambda name: posixpath.basename(stem(name))] if are_files else []
    )
    rows = pd.Index(keys).get_indexer(cells)
    for form in (*forms, without_zero_fraction):
        if (
            len(np.unique(rows[rows >= 0])) < len(keys)
            and (index := pd.Index([form(key) for key in keys])).is_unique
        ):
            loose = index.get_indexer([cell and form(cell) for cell in cells])
            rows = np.where((rows < 0) & ~np.isin(loose, rows), loose, rows)
    return rows


def plan_roles(
    catalog: Catalog | None, table: LabelTable | None, options: ReadOptions
) -> tuple[dict[str, list[str]], dict[str, list[str]], str | None]:
    """The columns of each role in the data and in the label table, and the table's key if it is known."""
    names = Names([*(catalog.names.all if catalog else ()), *(table.names.all if table else ())])
    wanted: dict[str, Any] = {
        "label": names.split(options.label or ()),
        "group": [options.group],
        "bag_weight": [options.bag_weight],
    }
    own: dict[str, list[str]] = {role: [] for role in (*ROLES, "key", "id", "shadowed")}
    joined: dict[str, list[str]] = {role: [] for role in ROLES}
    for role, listed in wanted.items():
        for name in filter(None, listed):
            in_data = catalog and catalog.names.find(name)
            if table and (found := table.names.find(name)):
                joined[role].append(found)
                own["shadowed"] += [in_data] if in_data else []
            elif table and not in_data:
                raise DataError(
                    f"{table.name} has no {role} column {name!r}. Its columns are {listing(table.columns, 20)}."
                )
            elif catalog:
                own[role].append(catalog.require(name, role.replace("_", " ")))
    if table is None:
        return own, joined, None
    if not any(options.label or ()) and not options.group and not options.bag_weight:
        raise OptionError("Say which column of the label table to use, with label= (--label).")
    label_key = options.label_key or _pattern_key(table, options)
    field, _, column = (label_key or options.bag or "").partition("=")
    in_data, key = (
        catalog and catalog.names.find(field),
        table.names.find(column or field) if field else None,
    )
    if options.label_key and (not (in_data or key) or (column and not (in_data and key))):
        raise OptionError(
            f"label_key is {options.label_key!r}. It must be a field of the data, a column of {table.name} "
            f"({listing(table.columns, 12)}), or one of each as FIELD=COLUMN."
        )
    own["key"] = [in_data] if in_data and label_key else []
    return own, joined, key


def _pattern_key(table: LabelTable, options: ReadOptions) -> str | None:
    """Where files are bags, the lone field of their names, if the table has a column of that name."""
    fields = (
        NamePattern(options.name_pattern).fields if options.name_pattern and not options.bag else []
    )
    return fields[0] if len(fields) == 1 and table.names.find(fields[0]) else None


def from_table(
    table: LabelTable, keys: np.ndarray, key: str | None, used: Sequence[str], are_files: bool
) -> tuple[str, dict[str, np.ndarray]]:
    """The key column, and each column's value for each bag. One that is not ``used`` is left if it conflicts."""
    codes, distinct = pd.factorize(keys)
    key, rows = table.join(distinct, key, used, are_files)
    values = {}
    for name, cells in table.columns.items():
        text = as_text(pa.array(cells[rows >= 0], pa.string()))
        try:
            chosen = one_for_each(
                rows[rows >= 0],
                codes_of(text),
                distinct,
                text.dictionary,
                f"column {name!r} of {table.name}",
            )
        except DataError:
            if name in used:
                raise
        else:
            values[name] = _spelled(text.dictionary, np.append(chosen, -1)[codes])
    return key, values


def typed(text: np.ndarray, decimal: str | None, missing: Sequence[str] = ()) -> np.ndarray:
    """Numbers, if the cells are all plainly numbers. A column with 007 in it stays text."""
    if text.dtype != object:
        return whole_numbers(text)
    if not are_plain_numbers(
        [word for word in pd.unique(text) if word is not None and word not in MISSING]
    ):
        return text
    try:
        return whole_numbers(as_floats(pa.array(text, pa.string()), decimal, missing))
    except BadCellError:
        return text


def bag_table(
    ids: np.ndarray,
    values: dict[str, dict[str, tuple[np.ndarray, str, str | None]]],
    meta: dict[str, np.ndarray],
    options: ReadOptions,
) -> tuple[BagTable, np.ndarray]:
    """The table of the bags that have all their values, and a mask of those.

    ``values`` has, by role and column, the cells, their source's name and its decimal mark.
    """
    complete, arrays = np.ones(len(ids), bool), {}
    for role, columns in values.items():
        for name, (cells, where, decimal) in columns.items():
            cells = arrays[role, name] = _of_role(role, cells, name, decimal, options.na_values)
            if (absent := pd.isna(cells)).any() and options.missing != "drop":
                raise DataError(
                    f"There is no {role} for bag {listing(ids[absent])} in column {name!r} of {where}. "
                    "Add it, or leave such bags out with missing='drop' (--missing drop)."
                    + " If NA is a class, pass na_values='' (--na-values '')."
                    * (role == "label" and cells.dtype == object)
                )
            complete &= ~absent
    if not complete.any():
        raise DataError("No bag has a label, group and bag weight as asked for. Check the columns.")
    fields: dict[str, Any] = dict.fromkeys(_PLURALS.values())
    for role, columns in values.items():
        listed = [whole_numbers(arrays[role, name][complete]) for name in columns]
        fields[_PLURALS[role]] = (
            np.stack(listed, axis=1) if len(listed) > 1 else next(iter(listed), None)
        )
    warn_of_near_twins(fields["labels"])
    frame = (
        pd.DataFrame({name: whole_numbers(cells[complete]) for name, cells in meta.items()})
        if meta
        else None
    )
    return BagTable.checked(int(complete.sum()), ids[complete], meta=frame, **fields), complete


def _of_role(
    role: str, cells: np.ndarray, name: str, decimal: str | None, na_values: Any
) -> np.ndarray:
    """Groups are text, bag weights are numbers, and labels are either."""
    if cells.dtype != object:
        return cells
    markers = missing_words(na_values, MISSING_WORDS * (role != "group"))
    cells = np.where(pd.Series(cells).isin(markers), np.array(None), cells)
    if role == "label" and (cells := typed(cells, decimal, markers)).dtype == object:
        _warn_of_stray_words(cells, name, decimal)
    try:
        return (
            as_floats(pa.array(cells, pa.string()), decimal, markers)
            if role == "bag_weight"
            else cells
        )
    except BadCellError as error:
        raise DataError(f"The bag weight column {name!r} {error.problem}. Mend it.") from None


def _warn_of_stray_words(labels: np.ndarray, name: str, decimal: str | None) -> None:
    words = [word for word in pd.unique(labels)[:10_000] if word is not None]
    if 2 * sum(are_plain_numbers([word]) for word in words) > len(words):
        try:
            as_floats(pa.array(words, pa.string()), decimal)
        except BadCellError as error:
            warn(
                "labels-as-text",
                f"The labels count as text, since column {name!r} {error.problem}. If that means a missing value, "
                "list it in na_values (--na-values).",
            )


def warn_of_near_twins(labels: np.ndarray | None) -> None:
    if labels is not None and labels.dtype == object:
        distinct = pd.Series(pd.unique(labels.ravel()))
        plain = distinct.map(
            lambda label: unicodedata.normalize("NFKC", str(label)).casefold().rstrip(".")
        )
        if (twins := plain.duplicated(keep=False)).any():
            warn(
                "similar-labels",
                f"The labels {listing(distinct[twins])} differ only in case or form, yet count as different.",
            )


def relabelled(data: Any, options: ReadOptions) -> Any:
    """Stored data with its labels, groups or bag weights taken from a table."""
    table, ids = LabelTable.read(options), data.ids.astype(str).astype(object)
    _, joined, key = plan_roles(None, table, options)
    _, found = from_table(
        table, ids, key, [name for names in joined.values() for name in names], are_files=True
    )
    values = {
        role: {name: (found[name], table.name, table.decimal) for name in names}
        for role, names in joined.items()
    }
    new, complete = bag_table(ids, values, {}, options)
    data = data if complete.all() else data[complete]
    changes = {
        name: getattr(new, name) for name in _PLURALS.values() if getattr(new, name) is not None
    }
    return data.with_table(replace(data.table, **changes))
