"""All the sheets of a source, seen as one table."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_task, unique_name
from kmedist.errors import DataError, LabelKeyError, listing, warn
from kmedist.read import limits
from kmedist.read.bag_names import NamePattern
from kmedist.read.cells import ColumnCells
from kmedist.read.derived import Derivation, VectorItems, vector_length
from kmedist.read.formats.registry import without_extension
from kmedist.read.names import Names, is_unnamed, tidy
from kmedist.read.open_sheets import PART_NAME, PartitionPart, Sheet, is_parquet, share_decimal_mark
from kmedist.read.options import ReadOptions
from kmedist.read.placed_parts import PlacedPart

# By column, its first cells in each of a few sheets.
CellSample: TypeAlias = dict[str, list[ColumnCells]]

# The field that names the bag where each sheet is one.
FILE = "<file>"
_SAMPLE_ROWS = 500
_SAMPLE_SHEETS = 8


class Catalog:
    """The sheets that have rows, and the columns and fields that any of them has."""

    def __init__(self, sheets: list[Sheet], options: ReadOptions) -> None:
        doubts = [(sheet.doubt_code, doubt) for sheet in sheets for doubt in sheet.doubts]
        for code, doubt in doubts[:3]:
            warn(code, doubt)
        # The ids that empty files would have as bags.
        self.empty_bags = [
            name for name, sheet in zip(_bag_names(sheets), sheets, strict=True) if not sheet.parts
        ]
        sheets = _without_empty(sheets, options)
        self.sheets = sheets
        self.decimal = share_decimal_mark([part for sheet in sheets for part in sheet.parts])
        self.name = sheets[0].name
        if len(sheets) > 1:
            self.name += f" and {len(sheets) - 1:,} more"
        self.fields = list(dict.fromkeys(name for sheet in sheets for name in sheet.fields))
        # The first sheet with each header.
        self._by_header = {sheet.columns: sheet for sheet in reversed(sheets)}

        columns = Names(())
        for header in dict.fromkeys(sheet.columns for sheet in sheets):
            columns = columns.extended(header)
        pattern_fields = NamePattern(options.name_pattern).fields if options.name_pattern else []
        clashes = [name for name in pattern_fields if columns.find(name)]
        if clashes:
            raise LabelKeyError(
                f"{listing(clashes)} is both a column and a field of the name pattern. Rename the "
                "field."
            )
        self.names = columns.extended(self.fields)
        # Columns that are features only if asked for, each with the reason.
        self.passive = {name: reason for sheet in sheets for name, reason in sheet.passive.items()}
        self.passive |= dict.fromkeys(pattern_fields, "part of the file's name")
        self.passive |= {name: "it has no name" for name in columns.all if is_unnamed(name)}
        # By the name of each column that is made from others, what makes it.
        self.derivations: dict[str, Derivation] = {}
        # See ``date_forms.py``.
        self.date_forms: dict[str, str] = {}
        # The columns that have taken the place of each column of vectors.
        self._items: dict[str, tuple[str, ...]] = {}

    def add_derived(self, derivation: Derivation) -> None:
        self.derivations |= dict.fromkeys(derivation.outputs, derivation)

    def spread_vectors(self) -> None:
        """Replace each column of equally long vectors by a column for each item."""
        nested = self.names.find_all({name for sheet in self.sheets for name in sheet.nested})
        for name, sample in (self.sample(nested) if nested else {}).items():
            length = vector_length(sample)
            limits.check_columns(self.name, len(self.names.all) + length - 1)
            items = tuple(f"{name}_{i + 1}" for i in range(length))
            if items and not self.names.find_all(items):
                self._items[name] = items
                self.add_derived(VectorItems((name,), items))
        if self._items:
            self.names = Names(i for name in self.names.all for i in self._items.get(name, [name]))

    @property
    def is_typed(self) -> bool:
        return all(sheet.parts[0].is_typed for sheet in self.sheets)

    @property
    def n_bytes(self) -> int:
        return sum(part.n_bytes for sheet in self.sheets for part in sheet.parts)

    def require(self, name: str, role: str) -> str:
        """A column's name as the source spells it, or an error that says what it was wanted for."""
        spelling = self.names.find(name)
        if spelling is None:
            raise DataError(
                f"{self.name} has no {role} column {name!r}. Its columns are "
                f"{listing(self.names.all, 20)}."
            )
        return spelling

    def select(self, patterns: Sequence[str] | None, option: str) -> list[str]:
        """The columns that an option's names and patterns stand for. Each must match some."""
        chosen: list[str] = []
        for pattern in self.names.split(patterns or ()):
            vector = Names(self._items).find(pattern)
            matches = self._items[vector] if vector else self.names.matching(pattern)
            if not matches:
                raise DataError(
                    f"{self.name} has no column {pattern!r}, which {option} names. "
                    f"Its columns are {listing(self.names.all, 20)}."
                )
            chosen += matches
        return list(dict.fromkeys(chosen))

    def is_in_every_sheet(self, name: str) -> bool:
        return name in self.fields or all(names.find(name) for names in self._names_by_header)

    def is_once_in_every_sheet(self, name: str) -> bool:
        is_repeated = any(header.count(name) > 1 for header in self._by_header)
        return self.is_in_every_sheet(name) and not is_repeated

    @cached_property
    def _names_by_header(self) -> list[Names]:
        return [Names(header) for header in self._by_header]

    def parts(self, wanted: Sequence[str], lenient: bool = False) -> list[PlacedPart]:
        """Every part. Unless ``lenient``, each sheet must have each wanted column exactly once."""
        # A derivation can have thousands of outputs, so it is not hashed for each.
        needed = {id(each): each for each in map(self.derivations.get, wanted) if each}
        derivations = tuple(needed.values())
        wanted = [name for name in wanted if name not in self.derivations]
        wanted += [name for derivation in derivations for name in derivation.inputs]
        positions = {}
        for header, sheet in self._by_header.items():
            positions[header] = _positions(header, wanted)
            if not lenient:
                self._require_columns(sheet, wanted, positions[header])
        bag_names = _bag_names(self.sheets) if FILE in wanted else []
        placed = []
        for i, sheet in enumerate(self.sheets):
            fields = dict.fromkeys(self.fields) | sheet.fields
            if bag_names:
                fields[FILE] = bag_names[i]
            for part in sheet.parts:
                placed.append(PlacedPart(part, i, positions[sheet.columns], fields, derivations))
        return placed

    def _require_columns(
        self, sheet: Sheet, wanted: Sequence[str], positions: dict[str, int]
    ) -> None:
        seen: set[str] = set()
        for name in sheet.columns:
            if name in seen and name in positions:
                raise DataError(
                    f"{sheet.name} has two columns named {name!r}. Rename one, or exclude both."
                )
            seen.add(name)
        present = {*positions, *self.fields, FILE}
        absent = [name for name in wanted if name not in present]
        if absent:
            others = self._by_header.values()
            other = next(other for other in others if set(other.columns) & set(absent))
            raise DataError(
                f"{sheet.name} lacks the column {listing(absent)}, which {other.name} has; it has "
                f"{listing(sheet.columns)}. Leave out the file, or the column (--exclude). If one "
                "of these files holds the labels, give it as --label-table."
            )

    def sample(self, wanted: Sequence[str]) -> CellSample:
        """The first cells of some columns, from the first few sheets."""
        firsts = {placed.sheet: placed for placed in reversed(self.parts(wanted, lenient=True))}
        parts = [firsts[i] for i in range(min(len(firsts), _SAMPLE_SHEETS))]
        # The head of a Dask frame is a job of its own, which no task should start.
        if isinstance(parts[0].part, PartitionPart):
            return _sample(parts, wanted)
        graph = Graph()
        key = add_task(graph, unique_name("sample"), _sample, parts=parts, wanted=wanted)
        return run_graph(graph, [key])[0]


def _bag_names(sheets: list[Sheet]) -> list[str]:
    """An id for each sheet: its path, without a shared folder, or a needless extension."""
    paths = [sheet.path for sheet in sheets]
    folders = {path.partition("/")[0] for path in paths}
    if len(folders) == 1 and all("/" in path for path in paths):
        paths = [path.partition("/")[2] for path in paths]
    stems = [tidy(without_extension(path)) for path in paths]
    return stems if len(set(stems)) == len(stems) else paths


def _without_empty(sheets: list[Sheet], options: ReadOptions) -> list[Sheet]:
    """The sheets that have rows. The others are an error, unless what is missing is dropped."""
    empty = [sheet.name for sheet in sheets if not sheet.parts]
    if not empty:
        return sheets
    if len(empty) == len(sheets):
        raise DataError(f"There are no rows in {listing(empty)}.")
    kept = [sheet for sheet in sheets if sheet.parts]
    if all(_is_piece_of_a_table(sheet, options) for sheet in sheets if not sheet.parts):
        kept[0].notes.append(f"There are no rows in {listing(empty)}.")
        return kept
    if options.missing != "drop":
        raise DataError(
            f"There are no rows in {listing(empty)}. Remove such files, or skip them with "
            "missing='drop' (--missing drop)."
        )
    warn("files-left-out", f"There are no rows in {listing(empty)}, which were left out.")
    return kept


def _is_piece_of_a_table(sheet: Sheet, options: ReadOptions) -> bool:
    """Whether it is a piece such as writers leave empty, and so no bag that has been lost."""
    has_bag_column = is_parquet(sheet.path) and Names(sheet.columns).find_all(options.hints)
    is_partition = sheet.fields and not options.name_pattern
    return bool(has_bag_column or is_partition or PART_NAME.search(sheet.path))


def _positions(header: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    names = Names(header)
    positions = {name: names.position(name) for name in wanted}
    return {name: position for name, position in positions.items() if position is not None}


def _sample(parts: list[PlacedPart], wanted: Sequence[str]) -> CellSample:
    sample: CellSample = {}
    n_rows = 0
    for placed in parts:
        if not placed.positions:
            continue
        columns = replace(placed, part=placed.part.head(), fields={}).read((), wanted)
        for name, cells in columns.items():
            sample.setdefault(name, []).append(cells[:_SAMPLE_ROWS])
        n_rows += len(next(iter(columns.values())))
        if n_rows >= _SAMPLE_ROWS:
            break
    return sample
