"""A second table, with a row for each bag, and how its rows are matched to the bags."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.errors import DataError, KeyMismatchError, OptionError, listing
from kmedist.read.bag_totals import one_code_per_bag
from kmedist.read.bag_values import BagColumn
from kmedist.read.catalog import Catalog
from kmedist.read.cells import (
    BadCellError,
    ColumnCells,
    DeclaredType,
    as_objects,
    as_text,
    codes_of,
    spelled,
)
from kmedist.read.column_kinds import declared_type
from kmedist.read.derived import BagKey, key_name
from kmedist.read.file_list import list_files
from kmedist.read.files import File
from kmedist.read.formats.registry import without_extension
from kmedist.read.frames import as_frame, is_frame, open_frame
from kmedist.read.names import Names, is_unnamed, tidy
from kmedist.read.numbers import looks_numeric, without_zero_fraction
from kmedist.read.open_sheets import sheets_of_file
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Sheet
from kmedist.read.windows import Window


@dataclass
class LabelTable:
    """A label table in memory. Every column is text, with None for a blank."""

    name: str
    names: Names
    columns: dict[str, np.ndarray]
    decimal: str | None
    paths: tuple[str, ...]
    types: dict[str, DeclaredType]

    @classmethod
    def read(cls, options: ReadOptions) -> Self:
        """Read ``options.label_table``. The options that describe the data's files do not apply."""
        source = options.label_table
        table_options = ReadOptions.from_arguments(
            label=[*(options.label or ()), *(options.label_key or "").split("=")],
            bag=options.bag,
            group=options.group,
            bag_weight=options.bag_weight,
            row_names=options.row_names,
        )
        files: list[File] = []
        if is_frame(source):
            frame = as_frame(source)
            frame = frame if isinstance(frame, pd.DataFrame) else frame.compute()
            sheets = [replace(open_frame(frame), name="the label table")]
        else:
            files, _ = list_files(source)
            sheets = [sheet for file in files for sheet in _open(file, table_options, options)]
        catalog = Catalog(sheets, table_options)
        cells = _read_columns(catalog, lenient=len(sheets) == 1)
        columns = {name: np.concatenate(list(map(_text_or_blanks, cells[name]))) for name in cells}
        types = {
            name: options.type_of(name, declared_type(cells[name]))
            for name in cells
            if catalog.is_typed
        }
        # This refuses two columns of one name, if the options mention it.
        catalog.parts(catalog.names.find_all(table_options.hints))
        decimal = catalog.decimal
        if decimal is None and _has_numbers_with_commas(columns):
            # The data's mark need not be the table's, so it only settles commas that are in doubt.
            decimal = options.decimal
        paths = tuple(file.url for file in files)
        return cls(catalog.name, Names(columns), columns, decimal, paths, types)

    @property
    def words(self) -> set[str]:
        """All that its cells hold, among which are the bags' ids."""
        return {cell for column in self.columns.values() for cell in column if cell}

    def joint_key(self, options: ReadOptions) -> str | None:
        """If it has all the columns that make the bags, add their ids as one more."""
        wanted = self.names.split([options.bag or ""])
        window = Window.of(options.window) if options.window else None
        if window:
            wanted.append(self.names.find(window.column) or "window")
        found = self.names.find_all(wanted)
        if len(found) < len(wanted):
            return None
        key = BagKey(tuple(found), (key_name(found),), [], window)
        try:
            ids = key.derive(
                [pa.array(self.columns[name], pa.string()) for name in found], self.decimal
            )
        except BadCellError as error:
            raise DataError(
                f"{self.name}, row {error.row + 1}: write {found[-1]!r} as 2024-12-31 23:59, or as "
                "a number for windows of numbers."
            ) from None
        self.columns[key.outputs[0]] = as_objects(ids[0])
        return key.outputs[0]

    def look_up(
        self, keys: np.ndarray, key_column: str | None, used: Sequence[str], are_files: bool
    ) -> tuple[str, dict[str, np.ndarray]]:
        """The column that holds the keys, and each column's value for each key, or None.

        Two values for one key are an error in a column that is ``used``, and leave out any other.
        With ``are_files``, the keys may be files' names.
        """
        key_codes, distinct = pd.factorize(keys)
        key_column, matches = self._match_rows(distinct, key_column, used, are_files)
        is_matched = matches >= 0
        values = {}
        for name, cells in self.columns.items():
            text = as_text(pa.array(cells[is_matched], pa.string()))
            place = f"column {name!r} of {self.name}"
            try:
                codes = one_code_per_bag(
                    matches[is_matched], codes_of(text), distinct, text.dictionary, place
                )
            except DataError as error:
                if name in used:
                    raise KeyMismatchError(str(error)) from None
                continue
            values[name] = spelled(text.dictionary, np.append(codes, -1)[key_codes])
        return key_column, values

    def absent_ids(self, key_column: str, keys: np.ndarray, are_files: bool) -> dict[str, str]:
        """Give the ids that the table lists and no bag has, each with that as the reason."""
        cells = self.columns[key_column]
        unmatched = cells[_match(cells, pd.unique(keys), are_files) < 0]
        names = filter(None, unmatched)
        return dict.fromkeys(map(_stem, names) if are_files else names, "no rows")

    def bag_column(self, name: str, cells: np.ndarray) -> BagColumn:
        """Cells that were looked up in one of its columns, with what it knows of them."""
        return BagColumn(cells, self.name, self.decimal, self.types.get(name))

    def _match_rows(
        self, keys: np.ndarray, key_column: str | None, used: Sequence[str], are_files: bool
    ) -> tuple[str, np.ndarray]:
        """The column with the most of the distinct keys, and each row's key's position, or −1."""
        if key_column:
            candidates = [key_column]
        else:
            candidates = [
                name for name in self.columns if not is_unnamed(name) and name not in used
            ]
        matches = {name: _match(self.columns[name], keys, are_files) for name in candidates}
        counts = {name: _n_matched(positions) for name, positions in matches.items()}
        most = max(counts.values(), default=0)
        if not most:
            raise self._no_match(keys, key_column, are_files)
        best = [name for name, count in counts.items() if count == most]
        if any((matches[name] != matches[best[0]]).any() for name in best):
            raise OptionError(
                f"The columns {listing(best)} of {self.name} could each hold the ids. "
                "Choose with label_key= (--label-key)."
            )
        return best[0], matches[best[0]]

    def _no_match(self, keys: np.ndarray, key_column: str | None, are_files: bool) -> DataError:
        if key_column:
            message = (
                f"Column {key_column!r} of {self.name} has none of the ids {listing(keys, 3)}: it "
                f"has {listing(self.columns[key_column], 3)}."
            )
        else:
            message = (
                f"No named column of {self.name} has the ids {listing(keys, 3)}. It has "
                f"{listing(self.columns, 12)}."
            )
        message += " Name the column of ids with label_key= (--label-key)."
        if are_files:
            message += (
                " If only a part of each file's name is the id, give name_pattern= "
                "(--name-pattern), as in '{COLUMN}_results'."
            )
        return KeyMismatchError(message)


def _open(file: File, options: ReadOptions, data_options: ReadOptions) -> list[Sheet]:
    """Open a label table's file. The data's encoding and decimal mark are only a fallback."""
    options = replace(options, scan_text=True)
    try:
        return sheets_of_file(file, options)
    except DataError:
        if data_options.encoding is None and data_options.decimal is None:
            raise
        fallback = replace(options, encoding=data_options.encoding, decimal=data_options.decimal)
        return sheets_of_file(file, fallback)


def _read_columns(catalog: Catalog, lenient: bool) -> dict[str, list[ColumnCells]]:
    pieces: dict[str, list[ColumnCells]] = {}
    for placed in catalog.parts(catalog.names.all, lenient):
        for name, cells in placed.read((), list(placed.positions)).items():
            pieces.setdefault(name, []).append(cells)
    return pieces


def _text_or_blanks(column: ColumnCells) -> np.ndarray:
    try:
        return as_objects(as_text(column))
    except BadCellError:
        return np.full(len(column), None)


def _has_numbers_with_commas(columns: dict[str, np.ndarray]) -> bool:
    cells = (cell for column in columns.values() for cell in column[:500] if cell)
    return any("," in cell and looks_numeric(cell) for cell in cells)


def _match(cells: np.ndarray, keys: np.ndarray, are_files: bool) -> np.ndarray:
    """Each cell's position among the keys, or −1.

    Where it leaves no doubt, a file may be named without its extension or its folders, and 7.0
    may be 7.
    """
    loose_forms: list[Callable[[str], str]] = [_stem, _base_stem] if are_files else []
    loose_forms.append(without_zero_fraction)
    positions = pd.Index(keys).get_indexer(cells)
    for form in loose_forms:
        if _n_matched(positions) == len(keys):
            break
        index = pd.Index([form(key) for key in keys])
        if index.is_unique:
            loose = index.get_indexer([form(cell) if cell else cell for cell in cells])
            positions = np.where((positions < 0) & ~np.isin(loose, positions), loose, positions)
    return positions


def _n_matched(positions: np.ndarray) -> int:
    return len(np.unique(positions[positions >= 0]))


def _stem(path: str) -> str:
    return tidy(without_extension(path.replace("\\", "/").removeprefix("./")))


def _base_stem(path: str) -> str:
    return posixpath.basename(_stem(path))
