"""The label table: a second table with a row for each bag, and how its rows are matched to bags."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.data.dates import BadDateError, day_orders, parse_dates, settled_order
from kmedist.data.spelling import MISSING, fold_spelling, without_zero_fraction
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.read.bag_names import IdMatcher, NamePattern, count_matched, file_key
from kmedist.read.derived import BagKey, Window, key_name
from kmedist.read.files import File
from kmedist.read.formats.frames import is_frame
from kmedist.read.formats.registry import without_extension
from kmedist.read.listing import list_files
from kmedist.read.names import Names, folded, is_unnamed, words_of
from kmedist.read.numbers import looks_numeric
from kmedist.read.options import ReadOptions
from kmedist.read.raw_table import FormatOptions, RawTable
from kmedist.read.sniff import open_file, open_in_memory
from kmedist.read.subject_rules import is_name_of_a_subject
from kmedist.read.values import BadValueError, DeclaredType, as_objects, as_text, declared_type

_NAME_OF_A_SAMPLE = re.compile(
    r"(sample|specimen|file|slide|image|scan|bag|case|tube|well) ?(id|no|nr|num|number|code|name)?"
)
_ONE_NUMBER = re.compile(r"\D*(\d+)\D*")
_MIN_SHARE_OF_RIVAL = 0.5
_MIN_SHARE_OF_REPEATING_RIVAL = 0.75
# So many of a column's first cells are looked at, where a hint is enough.
_SAMPLE_ROWS = 500


class BagColumn(NamedTuple):
    """One cell for each bag, from the data or from the label table, before it is typed.

    ``cells`` is an (n,) array of numbers, or of text with None for a blank. ``source`` names its
    table, ``decimal`` is that table's decimal mark, and ``declared`` is the type its format gave.
    """

    cells: np.ndarray
    source: str
    decimal: str | None
    declared: DeclaredType = None


@dataclass(frozen=True, eq=False)
class RowMatch:
    """The rows of a label table that belong to each bag. Bags may share a key, and so may rows.

    Attributes
    ----------
    column
        The table's column that holds the keys.
    keys
        The bags' distinct keys.
    key_of_bag, key_of_row
        The position in ``keys`` for each bag, and for each row. It is −1 for none.
    cells
        That column's.
    are_files
        Whether the keys are files' names.
    """

    column: str
    keys: np.ndarray
    key_of_bag: np.ndarray
    key_of_row: np.ndarray
    cells: np.ndarray
    are_files: bool = False

    @property
    def n_matched_bags(self) -> int:
        return int(np.isin(self.key_of_bag, self.key_of_row[self.key_of_row >= 0]).sum())

    @property
    def has_repeated_rows(self) -> bool:
        return count_matched(self.key_of_row) < int(np.count_nonzero(self.key_of_row >= 0))

    def values_by_key(self, cells: np.ndarray) -> np.ndarray:
        """Give each of the ``keys`` the value that its rows have in a column, or None."""
        has_value = (self.key_of_row >= 0) & pd.notna(cells)
        values = np.full(len(self.keys), None)
        values[self.key_of_row[has_value]] = cells[has_value]
        return values

    def values_by_bag(self, cells: np.ndarray) -> np.ndarray:
        """Give each bag the value that its rows have in a column, or None."""
        # The last entry is the one that a bag without a key picks.
        return np.append(self.values_by_key(cells), np.array([None]))[self.key_of_bag]

    def conflict(self, cells: np.ndarray) -> tuple[str, list[str]] | None:
        """Find a key whose rows disagree in a column of ``cells``, and give its values."""
        if not self.has_repeated_rows:
            return None
        pairs = pd.DataFrame({"key": self.key_of_row, "value": cells})
        pairs = pairs[self.key_of_row >= 0].dropna().drop_duplicates()
        repeated = pairs["key"][pairs["key"].duplicated()]
        if repeated.empty:
            return None
        key = repeated.iloc[0]
        return str(self.keys[key]), pairs["value"][pairs["key"] == key].tolist()


@dataclass(frozen=True)
class BagLookup:
    """Columns of the label table that name the bags, for workers to add to the data's rows.

    ``key`` is the data's column to look up, or None for the name of each row's file. ``by_key``
    has a dictionary for each of the ``columns``.
    """

    key: str | None
    columns: tuple[str, ...]
    by_key: tuple[dict[str, str], ...]
    table_name: str
    drops_unlisted: bool

    def values(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        """Look up (n,) keys in each column. One that has no value gives None, or is refused."""
        codes, distinct = pd.factorize(keys)
        values = {}
        for column, by_key in zip(self.columns, self.by_key, strict=True):
            found = [by_key.get(without_zero_fraction(key)) for key in distinct]
            if None in found and not self.drops_unlisted:
                raise DataError(
                    f"{self.table_name} has no {column!r} for {listing(distinct[pd.isna(found)])}. "
                    "Add it, or leave such rows out with missing='drop' (--missing drop)."
                )
            values[column] = np.array([*found, None], object)[codes]
        return values


@dataclass(frozen=True, eq=False)
class LabelTable:
    """A label table in memory.

    Every column is held as text, with None for a blank. Its cells are typed once they have been
    looked up, by the same rules as the data's own (``labels.py``).

    Attributes
    ----------
    name
        What messages call it.
    decimal
        Its decimal mark, if that is known.
    paths
        The files that it was read from.
    types
        The type of each column whose format declares one.
    """

    name: str
    columns: dict[str, np.ndarray]
    decimal: str | None = None
    paths: tuple[str, ...] = ()
    types: dict[str, DeclaredType] = field(default_factory=dict)

    @classmethod
    def read(cls, options: ReadOptions) -> Self:
        """Read ``options.label_table``. The options that describe the data's files do not apply."""
        source = options.label_table
        wanted = [options.bag, options.group, options.bag_weight, *(options.label or ())]
        wanted += (options.label_key or "").split("=")
        entries = [name for entry in filter(None, wanted) for name in (entry, *entry.split(","))]
        hints = frozenset(folded(name) for name in entries if name.strip())
        table_options = FormatOptions(row_names=options.row_names, hints=hints)
        if is_frame(source):
            files: list[File] = []
            tables = [replace(open_in_memory(source, table_options), name="the label table")]
        else:
            files, _ = list_files(source)
            tables = [table for file in files for table in _open_file(file, table_options, options)]
        name = tables[0].name + (f" and {len(tables) - 1:,} more" if len(tables) > 1 else "")
        marks = {part.decimal for table in tables for part in table.parts}
        if not marks:
            raise DataError(f"There are no rows in {name}.")
        for table in tables:
            for code, message in table.warnings:
                warn(code, message)

        arrays = _read_columns(tables, hints)
        columns = {column: _as_cells(pieces) for column, pieces in arrays.items()}
        types = {
            column: options.type_of(column, declared_type(pieces))
            for column, pieces in arrays.items()
            if all(table.has_type(column) for table in tables)
        }
        decimal = marks.pop() if len(marks) == 1 else None
        if decimal is None and _has_numbers_with_commas(columns):
            # The data's mark need not be the table's, so it only settles commas that are in doubt.
            decimal = options.decimal
        return cls(name, columns, decimal, tuple(file.url for file in files), types)

    @cached_property
    def names(self) -> Names:
        return Names(self.columns)

    def bag_column(self, name: str, cells: np.ndarray) -> BagColumn:
        """Wrap the cells that were looked up in a column, with what is needed to type them."""
        return BagColumn(cells, self.name, self.decimal, self.types.get(name))

    def date_formats(self, options: ReadOptions) -> dict[str, str]:
        """Give the format of each column that ``options.dates`` names, or "" if none is needed."""
        formats = {}
        for entry, form in (options.dates or {}).items():
            for name in self.names.find_all(self.names.split([entry])):
                words = filter(None, self.columns[name])
                formats[name] = form or settled_order(day_orders(words))
        return formats

    def with_dates(self, options: ReadOptions) -> Self:
        """Rewrite in ISO 8601 the dates that the options name, or that a model's table had."""
        columns = dict(self.columns)
        missing = options.na_values or ()
        for earlier_name, form in options.earlier.get("label_dates", {}).items():
            # A new table may write its dates in another way, which whoever uses them will judge.
            with suppress(BadDateError):
                for name in self.names.find_all([earlier_name]):
                    columns[name] = _as_iso_dates(self.columns[name], form, missing)
        for name, form in self.date_formats(options).items():
            try:
                columns[name] = _as_iso_dates(self.columns[name], form, missing)
            except BadDateError as error:
                raise DataError(f"Column {name!r} of {self.name} {error.problem}.") from None
        return replace(self, columns=columns)

    def with_joint_key(
        self, parts: Sequence[str], window: Window | None = None
    ) -> tuple[Self, str]:
        """Add a column of ids such as ``JFK|3``, made of several as the bags' are, and name it.

        A ``window`` is of the last part.
        """
        name = key_name(parts)
        key = BagKey(tuple(parts), (name,), [], window)
        try:
            ids = key.derive([pa.array(self.columns[p], pa.string()) for p in parts], self.decimal)
        except BadValueError as error:
            raise DataError(
                f"{self.name}, row {error.row + 1}: write {parts[-1]!r} as 2024-12-31 23:59, or as "
                "a number for windows of numbers."
            ) from None
        return replace(self, columns=self.columns | {name: as_objects(ids[0])}), name

    def match(
        self, keys: np.ndarray, column: str | None, used: Sequence[str], are_files: bool = False
    ) -> RowMatch | None:
        """Match the bags' (n,) keys to a ``column``, or return None if it holds none of them.

        If no column is named, it is whichever holds the keys, of those that are not ``used`` in
        another role. With ``are_files``, the keys may be files' names.
        """
        key_of_bag, distinct = pd.factorize(keys)
        matcher = IdMatcher(distinct, are_files)
        candidates = [column] if column else self._key_candidates(used, distinct)
        matches = self._matches(matcher, candidates)
        if not matches:
            return None
        column = self._key_among(matches, matcher, candidates)
        return RowMatch(
            column, distinct, key_of_bag, matches[column], self.columns[column], are_files
        )

    def _matches(self, matcher: IdMatcher, candidates: Sequence[str]) -> dict[str, np.ndarray]:
        """Match each row to an id, by each column that holds any of the ids."""
        columns = {name: self.columns[name] for name in candidates}
        exact = {name: matcher.positions(cells, exactly=True) for name, cells in columns.items()}
        is_settled = any(2 * count_matched(rows) > len(matcher.ids) for rows in exact.values())
        matches = {}
        for name, cells in columns.items():
            # Loose matching is slow, so once a column has most ids, others must show promise.
            has_some = (exact[name] >= 0).any()
            if has_some or not is_settled or (matcher.positions(cells[:_SAMPLE_ROWS]) >= 0).any():
                matches[name] = matcher.positions(cells)
            else:
                matches[name] = exact[name]
        return {name: rows for name, rows in matches.items() if (rows >= 0).any()}

    def _key_among(
        self, matches: dict[str, np.ndarray], matcher: IdMatcher, candidates: Sequence[str]
    ) -> str:
        """Choose the column that holds the most ids, unless another could as well be meant.

        Ids that are whole numbers are also held by any column that counts the rows, which would
        give every bag another's label. So for them a rival need hold only half as many. Only a
        name such as ``mouse`` or ``sample`` then settles the matter.
        """
        counts = {name: count_matched(rows) for name, rows in matches.items()}
        most = max(counts.values())
        leaders = [name for name in counts if counts[name] == most]
        best = next(filter(_is_name_of_ids, leaders), leaders[0])
        # A database calls its counter of rows "id", so that name settles nothing.
        is_named = _is_name_of_ids(best) and words_of(best) != "id"
        contenders = {name: matches[name] for name in leaders}
        others = [name for name in candidates if name not in leaders]
        for name in others if _are_whole_numbers(matcher.ids) else ():
            cells = self.columns[name]
            rows = matches.get(name, np.array([], int))
            if _is_name_of_ids(name) and not is_named:
                # The file 7.csv may well be the mouse M07.
                rows = matcher.positions(_numbers_in(cells))
            if _could_be_key(name, cells, count_matched(rows), most):
                contenders[name] = rows
        rivals = [
            name
            for name, rows in contenders.items()
            if ((rows >= 0) & (rows != matches[best])).any()
            and (_is_name_of_ids(name) or not is_named)
        ]
        if rivals:
            raise OptionError(
                f"The columns {listing([best, *rivals])} of {self.name} could each hold the ids "
                f"{listing(matcher.ids, 3)}, and would give them different rows. Choose with "
                "label_key= (--label-key)."
            )
        return best

    def no_match_error(self, keys: np.ndarray, column: str | None, are_files: bool) -> DataError:
        """Explain that ``column``, or else every column, lacks all of the keys."""
        ids = listing(pd.unique(keys), 3)
        if column:
            message = (
                f"Column {column!r} of {self.name} has none of the ids {ids}: it has "
                f"{listing(self.columns[column], 3)}."
            )
        else:
            message = (
                f"No named column of {self.name} has the ids {ids}. It has "
                f"{listing(self.columns, 12)}."
            )
        message += " Name the column of ids with label_key= (--label-key)."
        if are_files:
            message += (
                " If only a part of each file's name is the id, give name_pattern= "
                "(--name-pattern), as in '{COLUMN}_results'."
            )
        return DataError(message)

    def _key_candidates(self, used: Sequence[str], keys: np.ndarray) -> list[str]:
        """List the columns that may hold these keys: all but those ``used`` in another role."""
        # Where ids are whole numbers, a column with no name is the row numbers of pandas or R.
        are_numbers = _are_whole_numbers(keys)
        return [
            name
            for name in self.columns
            if name not in used and not (are_numbers and is_unnamed(name))
        ]

    def unmatched_ids(self, match: RowMatch) -> list[str]:
        """List the ids that the table has and no bag has."""
        ids = filter(None, self.columns[match.column][match.key_of_row < 0])
        return [without_extension(name) if match.are_files else name for name in ids]

    def split_key(self, label_key: str, data_names: Names) -> tuple[str | None, str | None]:
        """Find the data's column and the table's that a ``label_key`` names, or refuse it.

        ``FIELD=COLUMN`` names both. One name may be of either, or of both.
        """
        data_name, _, table_name = label_key.partition("=")
        found = (data_names.find(data_name), self.names.find(table_name or data_name))
        is_valid = all(found) if table_name else any(found)
        if not is_valid:
            raise OptionError(
                f"label_key is {label_key!r}. It must be a field of the data, a column of "
                f"{self.name} ({listing(self.columns, 12)}), or one of each as FIELD=COLUMN."
            )
        return found

    def bag_lookup(
        self, data_names: Names, options: ReadOptions, file_names: Sequence[str]
    ) -> BagLookup | None:
        """Plan to look up the columns of ``options.bag`` that only this table has, if any.

        That pools, say, the slides of a patient. The rows are matched by ``label_key``; or else by
        ``file_names``, the ids that the data's files would have as bags; or else by the one column
        that both tables have.
        """
        wanted = Names([*data_names.all, *self.columns]).split([options.bag or ""])
        columns = self.names.find_all(name for name in wanted if not data_names.find(name))
        if not columns:
            return None
        data_key = None
        table_key = None
        if options.label_key:
            data_key, table_key = self.split_key(options.label_key, data_names)
        files = np.array(file_names, object)
        match = None
        if data_key is None:
            used = self.names.find_all(self.names.split(options.label or ()))
            match = self.match(files, table_key, used, are_files=True)
        if match is None:
            data_key, table_key = self._shared_key(data_names, options, data_key, table_key, files)
            match = self._match_to_itself(table_key)
        keys = [without_zero_fraction(key) for key in match.keys]
        by_key = []
        for name in columns:
            self.refuse_conflict(match, name, self.columns[name])
            by_key.append(dict(zip(keys, match.values_by_key(self.columns[name]), strict=True)))
        drops = options.missing == "drop"
        return BagLookup(data_key, tuple(columns), tuple(by_key), self.name, drops)

    def _shared_key(
        self,
        data_names: Names,
        options: ReadOptions,
        data_key: str | None,
        table_key: str | None,
        files: np.ndarray,
    ) -> tuple[str, str]:
        """Complete the data's and the table's key columns, where files' names are not the key."""
        if data_key and table_key:
            return data_key, table_key
        earlier_field, _, earlier_column = (options.earlier.get("label_key") or "").partition("=")
        if not options.label_key:
            data_key = data_names.find(earlier_field)
            table_key = self.names.find(earlier_column or earlier_field)
            if data_key and table_key:
                return data_key, table_key
            shared = [
                name
                for name, cells in self.columns.items()
                if data_names.find(name) and not is_unnamed(name) and _are_distinct(cells)
            ]
            if len(shared) == 1:
                return data_names.find_all(shared)[0], shared[0]
        raise DataError(
            f"Only {self.name} has the bag column {options.bag!r}, but it does not list the files "
            f"{listing(files, 3)}. Say which column of the data and which of the table hold the "
            "same ids, with label_key= (--label-key FIELD=COLUMN)."
        )

    def _match_to_itself(self, column: str) -> RowMatch:
        """Make each distinct cell of a column a key, for data whose keys are not known yet."""
        key_of_row, keys = pd.factorize(self.columns[column])
        return RowMatch(column, keys, np.arange(len(keys)), key_of_row, self.columns[column])

    def refuse_conflict(self, match: RowMatch, name: str, cells: np.ndarray) -> None:
        """Refuse a column whose ``cells`` give one key two values."""
        conflict = match.conflict(cells)
        if conflict:
            key, values = conflict
            raise DataError(
                f"Bag {key!r} has more than one value in column {name!r} of {self.name}: "
                f"{listing(values)}. Each bag must have exactly one label, group and bag weight."
            )


class ListedFiles:
    """The files that a label table lists, which are data whatever their extension.

    ``path in listed`` asks for one file. That is before the table's key is known, so any column
    may list it.
    """

    def __init__(self, table: LabelTable, options: ReadOptions) -> None:
        self._table = table
        text = options.name_pattern or options.earlier.get("name_pattern")
        self._pattern = NamePattern(text) if text else None

    @cached_property
    def _keys(self) -> set[str]:
        """All the table's cells, folded, both as they are and as names of files."""
        cells = {cell for column in self._table.columns.values() for cell in column if cell}
        return {*map(fold_spelling, cells), *map(file_key, cells)}

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, str)
        if file_key(path) in self._keys:
            return True
        if self._pattern is None or not self._pattern.fits(path):
            return False
        fields = self._pattern.fields_in(path)
        # Fields that the table has no column for, such as a replicate's number, say nothing.
        telling = [name for name in fields if self._table.names.find(name)] or list(fields)[:1]
        return all(fold_spelling(fields[name]) in self._keys for name in telling)


def _as_iso_dates(cells: np.ndarray, form: str, missing: Sequence[str]) -> np.ndarray:
    """Rewrite (n,) dates of one format in ISO 8601, with None for a gap."""
    column = pd.Series(cells)
    codes, words = pd.factorize(column.mask(column.isin([*MISSING, *missing])))
    times = parse_dates(list(words), form)
    return np.array([*pd.Series(times).astype(str), None], object)[codes]


def _is_name_of_ids(name: str) -> bool:
    return is_name_of_a_subject(name) or bool(_NAME_OF_A_SAMPLE.fullmatch(words_of(name)))


def _could_be_key(name: str, cells: np.ndarray, n_held: int, most_held: int) -> bool:
    """Say whether a column holds enough ids to rival the one that holds the most.

    Small numbers that repeat, such as cages or grades, hold some ids by accident.
    """
    if n_held < 2:
        return False
    if _are_distinct(cells):
        return n_held >= _MIN_SHARE_OF_RIVAL * most_held
    return _is_name_of_ids(name) and n_held >= _MIN_SHARE_OF_REPEATING_RIVAL * most_held


def _are_distinct(cells: np.ndarray) -> bool:
    return bool(pd.Series(cells).dropna().is_unique)


def _are_whole_numbers(keys: np.ndarray) -> bool:
    return all(key.isdecimal() for key in keys if key)


def _numbers_in(cells: np.ndarray) -> np.ndarray:
    """Reduce each cell that has one number in it, such as M07, to that number. Others give None."""
    matches = (_ONE_NUMBER.fullmatch(without_zero_fraction(cell or "")) for cell in cells)
    return np.array([match and (match[1].lstrip("0") or "0") for match in matches], object)


def _has_numbers_with_commas(columns: dict[str, np.ndarray]) -> bool:
    cells = (cell for column in columns.values() for cell in column[:_SAMPLE_ROWS] if cell)
    return any("," in cell and looks_numeric(cell) for cell in cells)


def _open_file(file: File, table_options: FormatOptions, options: ReadOptions) -> list[RawTable]:
    """Open a label table's file. The data's encoding and decimal mark are only a fallback."""
    try:
        return open_file(file, table_options)
    except DataError:
        if options.encoding is None and options.decimal is None:
            raise
    fallback = replace(table_options, encoding=options.encoding, decimal=options.decimal)
    return open_file(file, fallback)


def _read_columns(tables: list[RawTable], hints: frozenset[str]) -> dict[str, list[pa.Array]]:
    """Read every column of some tables, as a piece for each part. ``hints`` must be unambiguous."""
    names = Names(())
    for table in tables:
        names = names.extended(table.columns)
        for name, count in Counter(table.columns).items():
            if count > 1 and folded(name) in hints:
                raise DataError(f"{table.name} has two columns named {name!r}. Rename one.")
    pieces: dict[str, list[pa.Array]] = {name: [] for name in names.all}
    for table in tables:
        own_names = Names(table.columns)
        for part in table.parts:
            batch = part.read_batch(range(len(table.columns)))
            for name, arrays in pieces.items():
                position = own_names.position(name)
                arrays.append(pa.nulls(len(batch)) if position is None else batch.column(position))
    return pieces


def _as_cells(arrays: list[pa.Array]) -> np.ndarray:
    """Join a column's pieces as text. A column that cannot be text, such as lists, is blank."""
    try:
        return np.concatenate([as_objects(as_text(array)) for array in arrays])
    except BadValueError:
        return np.full(sum(map(len, arrays)), None)
