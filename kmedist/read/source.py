"""All the tables of a source, seen as one table whose columns are found by name.

The formats give a ``RawTable`` for each file, worksheet or frame, with its columns by position.
A ``Source`` unites their headers, and adds the fields of their paths and any derived columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, Key, add_task, graph_of, unique_name
from kmedist.data.lacking_columns import may_differ, require_fillable, warn_of_lacking
from kmedist.data.preprocessing import TABLE
from kmedist.data.recipes import preprocessor_of
from kmedist.data.sparse_rows import MAX_DENSE_BYTES
from kmedist.errors import DataError, listing, warn
from kmedist.read import limits
from kmedist.read.bag_names import name_pattern_for
from kmedist.read.derived import Derivation, VectorItems, vector_length
from kmedist.read.formats.registry import without_extension
from kmedist.read.names import Names, is_unnamed, tidy
from kmedist.read.options import ReadOptions
from kmedist.read.raw_table import LazyPart, Part, RawTable
from kmedist.read.several_tables import columns_by_table
from kmedist.read.values import BadValueError, ColumnCells

# By column, its first cells in each of a few tables.
Head: TypeAlias = dict[str, list[ColumnCells]]

# The field that names the bag where each table is one.
FILE = "<file>"
_HEAD_ROWS = 500
_HEAD_TABLES = 8


@dataclass(frozen=True)
class SourcePart:
    """Some rows that one task reads, with what the task needs to know of their table."""

    part: Part
    # The table's position in the source.
    table: int
    # Where the table has each wanted column.
    positions: dict[str, int]
    # The positions of the columns that can be read together as a matrix.
    matrix_columns: range
    # The columns that have one value throughout the table.
    fields: dict[str, str | None]
    # What makes the wanted columns that the table does not store, each after those that it needs.
    derivations: tuple[Derivation, ...] = ()
    # The earlier data's columns that the table lacks, which are read as gaps.
    lacking: frozenset[str] = frozenset()

    def read(self, numbers: Sequence[str], written: Sequence[str]) -> dict[str, ColumnCells]:
        """Read columns by name. Those that the table lacks are absent from the result.

        A format without types may parse ``numbers``, but gives ``written`` as text.
        """
        written = [*written, *(name for each in self.derivations for name in each.inputs)]
        positions = self.positions
        unparsed = {positions[name] for name in written if name in positions}
        parsed = {positions[name] for name in numbers if name in positions} - unparsed
        columns = self._read_positions(parsed, unparsed)
        n_rows = len(next(iter(columns.values())))
        gaps = np.full(n_rows if self.lacking else 0, np.nan, np.float32)
        cells = {}
        for name in (*numbers, *written):
            if name in positions:
                cells[name] = columns[positions[name]]
            elif name in self.fields:
                cells[name] = pa.repeat(pa.scalar(self.fields[name], pa.string()), n_rows)
            elif name in self.lacking:
                cells[name] = gaps
        for derivation in self.derivations:
            if cells.keys() >= set(derivation.inputs):
                cells.update(zip(derivation.outputs, self._derive(derivation, cells), strict=True))
        return cells

    def read_matrix(self, names: Sequence[str]) -> tuple[list[int], np.ndarray]:
        """Read at once those of some columns that the table holds in a matrix.

        Return their positions among ``names``, and their (rows, columns) array. There may be none.
        """
        held = self.matrix_columns
        found = [j for j, name in enumerate(names) if self.positions.get(name, -1) in held]
        matrix = self.part.read_matrix([self.positions[names[j]] for j in found]) if found else None
        return ([], np.empty((0, 0))) if matrix is None else (found, matrix)

    def _read_positions(self, parsed: set[int], unparsed: set[int]) -> dict[int, ColumnCells]:
        # If only fields are wanted, some column has to tell the number of rows.
        wanted = sorted(parsed | unparsed) or [0]
        in_matrix = [position for position in wanted if position in self.matrix_columns]
        matrix = self.part.read_matrix(in_matrix) if in_matrix else None
        columns = {} if matrix is None else dict(zip(in_matrix, matrix.T, strict=True))
        others = [position for position in wanted if position not in columns]
        if others:
            columns.update(zip(others, self.part.read_batch(others, parsed).columns, strict=True))
        return columns

    def _derive(self, derivation: Derivation, cells: dict[str, ColumnCells]) -> list[ColumnCells]:
        try:
            return derivation.derive([cells[name] for name in derivation.inputs], self.part.decimal)
        except BadValueError as error:
            place = self.part.place(error.row)
            raise DataError(f"{place}: column {derivation.inputs[-1]!r} {error.problem}.") from None


# It takes a value that all tasks share, and the parts of one task.
PartsReader: TypeAlias = Callable[[Any, list[SourcePart]], Any]


def group_into_tasks(parts: list[SourcePart]) -> list[list[SourcePart]]:
    """Group small parts into runs that make one task each. A lazy part is a task of its own."""
    tasks: list[list[SourcePart]] = []
    for is_lazy, run in groupby(parts, lambda each: isinstance(each.part, LazyPart)):
        if is_lazy:
            tasks += ([part] for part in run)
        else:
            tasks += limits.batched(list(run), lambda each: each.part.n_bytes)
    return tasks


def add_reading(
    graph: Graph, key: Key, read: PartsReader, shared: Key, parts: list[SourcePart]
) -> Key:
    """Add the task ``read(shared, parts)`` to a graph, for one run of ``group_into_tasks``."""
    part = parts[0].part
    if not isinstance(part, LazyPart):
        return add_task(graph, key, read, shared, parts=parts)
    if part.block.key not in graph:
        graph.update(graph_of(part.block))
    # The block comes as an input, since the task must not carry its whole graph.
    template = replace(parts[0], part=None)  # type: ignore[arg-type]
    arguments = {"read": read, "to_part": part.to_part, "template": template}
    return add_task(graph, key, _read_block, shared, part.block.key, **arguments)


def _read_block(
    shared: Any, block: Any, read: PartsReader, to_part: Callable[[Any], Part], template: SourcePart
) -> Any:
    return read(shared, [replace(template, part=to_part(block))])


class Source:
    """The tables that have rows, and the columns and fields that any of them has.

    Attributes
    ----------
    names : Names
        Every column, field and derived column that an option can name.
    ignored : dict
        The columns that are measurements only if asked for, each with the reason.
    empty_bags : list of str
        The ids that the tables without rows would have had as bags.
    lacking : frozenset of str
        The columns of wide earlier data that some table lacks. They count among the ``names``.
    table_columns : dict
        The columns of each table by its name, if the source has several that differ.
    """

    def __init__(self, tables: list[RawTable], options: ReadOptions) -> None:
        for code, message in [warning for table in tables for warning in table.warnings][:3]:
            warn(code, message)
        ids = _ids_from_paths(tables)
        self.empty_bags = [name for name, table in zip(ids, tables, strict=True) if not table.parts]
        self.tables = _without_empty(tables, options)
        self.name = self.tables[0].name
        if len(self.tables) > 1:
            self.name += f" and {len(self.tables) - 1:,} more"
        marks = {part.decimal for table in self.tables for part in table.parts}
        self.decimal = marks.pop() if len(marks) == 1 else None
        _refuse_unequal_widths(self.tables, options.earlier.get("width"))

        # The first table with each header.
        self._by_header: dict[tuple[str, ...], RawTable] = {}
        for table in self.tables:
            self._by_header.setdefault(table.columns, table)
        columns = Names(())
        for header in self._by_header:
            columns = columns.extended(header)
        self.ignored = {name: why for table in self.tables for name, why in table.ignored.items()}
        self.ignored |= {name: "it has no name" for name in columns.all if is_unnamed(name)}
        self.name_pattern = self._apply_name_pattern(options, columns)
        self.fields = list(dict.fromkeys(name for table in self.tables for name in table.fields))
        self.names = columns.extended(self.fields)
        # By the name of each column that is made from others, what makes it.
        self.derivations: dict[str, Derivation] = {}
        # The columns that have taken the place of each column of vectors.
        self._items: dict[str, tuple[str, ...]] = {}
        # By header, the earlier data's columns that it lacks. Vectors' items are not among them.
        self._lacking_by_header: dict[tuple[str, ...], frozenset[str]] = {}
        self._heads: dict[tuple[str, ...], Head] = {}
        self.table_columns = columns_by_table(tables)
        self._spread_vectors()
        self.lacking = frozenset[str]()
        if self.table_columns:
            self._lacking_by_header = self._columns_of_other_tables(options)
        else:
            self._lacking_by_header = self._add_lacking_columns(options)
            self.lacking = self.lacking.union(*self._lacking_by_header.values())

    def _columns_of_other_tables(
        self, options: ReadOptions
    ) -> dict[tuple[str, ...], frozenset[str]]:
        """List what each header lacks, of all the tables' columns. None may lack the bag's."""
        self.names = self.names.extended(options.earlier.get("columns") or ())
        needed = self.names.find_all(self.names.split([options.bag or "", options.weight or ""]))
        stored = set(self.names.all) - {*self.fields, *self.derivations, *needed}
        return {
            header: frozenset(name for name in stored if not names.find(name))
            for header, names in self._names.items()
        }

    def _apply_name_pattern(self, options: ReadOptions, columns: Names) -> str | None:
        """Give each table the fields of its path, and return the pattern that was used, if any."""
        paths = [table.full_path for table in self.tables]
        pattern = name_pattern_for(options, paths, columns) if all(paths) else None
        if pattern is None:
            return None
        for table in self.tables:
            table.fields = table.fields | pattern.fields_in(table.full_path)
        self.ignored |= dict.fromkeys(pattern.fields, "part of the file's name")
        return pattern.text

    def _spread_vectors(self) -> None:
        """Replace each column of equally long vectors by a column for each item."""
        nested = self.names.find_all({name for table in self.tables for name in table.nested})
        for name, pieces in self.head(nested).items():
            length = vector_length(pieces)
            limits.check_columns(self.name, len(self.names.all) + length - 1)
            items = tuple(f"{name}_{i + 1}" for i in range(length))
            if items and not self.names.find_all(items):
                self._items[name] = items
                self.add_derived(VectorItems((name,), items))
        if self._items:
            self.names = Names(i for name in self.names.all for i in self._items.get(name, [name]))

    def _add_lacking_columns(self, options: ReadOptions) -> dict[tuple[str, ...], frozenset[str]]:
        """Add the few columns of wide earlier data that tables lack, and list each header's."""
        earlier = preprocessor_of(options.earlier)
        if earlier is None or options.is_newly_given("columns") or options.errors:
            return {}
        # To a comparison of two samples, such a column would be the largest difference of all.
        if options.is_compared and not options.is_assigned:
            return {}
        made = Names([*self.fields, *self.derivations])
        found = {}
        for header, table in self._by_header.items():
            names = self._names[header]
            lacking = [n for n in earlier.columns if not (names.find(n) or made.find(n))]
            if lacking and may_differ(earlier, [*header, *made.all]):
                require_fillable(earlier, lacking, table.name)
                found[header] = lacking
        everywhere = list(dict.fromkeys(name for lacking in found.values() for name in lacking))
        warn_of_lacking(everywhere, self.name)
        if everywhere:
            self.names = self.names.extended(everywhere)
        return {header: frozenset(self.names.find_all(own)) for header, own in found.items()}

    def add_derived(self, derivation: Derivation, named: Sequence[str] = ()) -> None:
        """Add a derivation's outputs as columns. Options can refer to the ``named`` ones."""
        self._heads.clear()
        self.derivations |= dict.fromkeys(derivation.outputs, derivation)
        if named:
            self.names = self.names.extended(named)

    @cached_property
    def file_ids(self) -> list[str]:
        """The id that each table has as a bag, which is the value of its field ``FILE``."""
        return _ids_from_paths(self.tables)

    @cached_property
    def n_bytes(self) -> int:
        return sum(part.n_bytes for table in self.tables for part in table.parts)

    @cached_property
    def stays_sparse(self) -> bool:
        """Whether it holds a sparse matrix that is too large to be made dense as a whole."""
        is_sparse = any(table.is_sparse for table in self.tables)
        return is_sparse and self.n_bytes > MAX_DENSE_BYTES

    @cached_property
    def matrix_names(self) -> frozenset[str]:
        """The columns that some table holds in a matrix of numbers."""
        tables = self._by_header.values()
        return frozenset(table.columns[j] for table in tables for j in table.matrix_columns)

    @cached_property
    def _untyped_names(self) -> frozenset[str] | None:
        """The columns of typed tables that have no one type, or None if some table has no types."""
        if not all(table.is_typed for table in self.tables):
            return None
        return frozenset(name for table in self.tables for name in table.untyped)

    def has_type(self, name: str) -> bool:
        """Say whether every table declares a column's type, which is then to be believed."""
        untyped = self._untyped_names
        return untyped is not None and name not in untyped and name not in self.derivations

    def require(self, name: str, role: str) -> str:
        """Return a column's name as the source spells it, or say which ``role`` lacks a column."""
        spelling = self.names.find(name)
        if spelling is None:
            raise DataError(
                f"{self.name} has no {role} column {name!r}. Its columns are "
                f"{listing(self.names.all, 20)}."
            )
        return spelling

    def select(self, patterns: Sequence[str] | None, option: str) -> list[str]:
        """List the columns that an option's names and patterns stand for. Each must match some."""
        chosen: list[str] = []
        for pattern in self.names.split(patterns or ()):
            matches = self.matching(pattern)
            if not matches:
                raise DataError(
                    f"{self.name} has no column {pattern!r}, which {option} names. "
                    f"Its columns are {listing(self.names.all, 20)}."
                )
            chosen += matches
        return list(dict.fromkeys(chosen))

    def matching(self, pattern: str) -> Sequence[str]:
        """List the columns that a name, a pattern or the name of a vector stands for."""
        vector = Names(self._items).find(pattern) if self._items else None
        return self._items[vector] if vector else self.names.matching(pattern)

    def is_in_every_table(self, name: str) -> bool:
        """Say whether every row has a column, if only as a gap because it is another table's."""
        if name in self.fields or self.table_columns:
            return True
        return all(names.find(name) for names in self._names.values())

    def is_once_in_every_table(self, name: str) -> bool:
        is_repeated = any(header.count(name) > 1 for header in self._by_header)
        return self.is_in_every_table(name) and not is_repeated

    @cached_property
    def _names(self) -> dict[tuple[str, ...], Names]:
        return {header: Names(header) for header in self._by_header}

    def parts(self, wanted: Sequence[str], lenient: bool = False) -> list[SourcePart]:
        """List every part, ready to read the wanted columns.

        Unless ``lenient``, each table must have each wanted column exactly once.
        """
        derivations = self._derivations_of(wanted)
        inputs = [name for derivation in derivations for name in derivation.inputs]
        stored = [name for name in (*wanted, *inputs) if name not in self.derivations]
        positions = {}
        for header, table in self._by_header.items():
            names = self._names[header]
            found = {name: names.position(name) for name in stored}
            positions[header] = {name: j for name, j in found.items() if j is not None}
            if not lenient:
                self._require_columns(table, stored, positions[header])
        needs_ids = FILE in stored
        parts = []
        for i, table in enumerate(self.tables):
            fields = dict.fromkeys(self.fields) | table.fields
            if needs_ids:
                fields[FILE] = self.file_ids[i]
            lacking = self._lacking_by_header.get(table.columns, frozenset())
            layout = (positions[table.columns], table.matrix_columns, fields, derivations, lacking)
            parts += [SourcePart(part, i, *layout) for part in table.parts]
        return parts

    def _derivations_of(self, wanted: Sequence[str]) -> tuple[Derivation, ...]:
        """List the derivations that make these columns, each after those that make its inputs."""
        # A derivation can have thousands of outputs, so it is not hashed for each.
        direct = {id(each): each for each in map(self.derivations.get, wanted) if each}
        needed: dict[int, Derivation] = {}
        for derivation in direct.values():
            for each in (*self._derivations_of(derivation.inputs), derivation):
                needed.setdefault(id(each), each)
        return tuple(needed.values())

    def _require_columns(
        self, table: RawTable, wanted: Sequence[str], positions: dict[str, int]
    ) -> None:
        seen: set[str] = set()
        for name in table.columns:
            if name in seen and name in positions:
                raise DataError(
                    f"{table.name} has two columns named {name!r}. Rename one, or exclude both."
                )
            seen.add(name)
        present = {*positions, *self.fields, FILE, *self._lacking_by_header.get(table.columns, ())}
        absent = [name for name in wanted if name not in present]
        if absent:
            others = self._by_header.values()
            other = next(other for other in others if set(other.columns) & set(absent))
            raise DataError(
                f"{table.name} lacks the column {listing(absent)}, which {other.name} has; it has "
                f"{listing(table.columns)}. Leave out the file, or the column (--exclude). If one "
                "of these files holds the labels, give it as --label-table. If they are different "
                "tables for the same bags, name each (--table), or give missing='indicate'."
            )

    def head(self, wanted: Sequence[str]) -> Head:
        """Read the first cells of some columns as they are written, from the first few tables."""
        key = tuple(wanted)
        if wanted and key not in self._heads:
            self._heads[key] = self._read_heads(wanted)
        return dict(self._heads.get(key, {}))

    def _read_heads(self, wanted: Sequence[str]) -> Head:
        firsts: dict[int, SourcePart] = {}
        for part in self.parts(wanted, lenient=True):
            firsts.setdefault(part.table, part)
        head: Head = {}
        for table in self.table_columns or [None]:
            parts = [part for part in firsts.values() if part.fields.get(TABLE) == table]
            for name, pieces in self._head_of(parts[:_HEAD_TABLES], wanted).items():
                head.setdefault(name, []).extend(pieces)
        return head

    @staticmethod
    def _head_of(parts: list[SourcePart], wanted: Sequence[str]) -> Head:
        if not parts:
            return {}
        if TABLE in parts[0].fields:
            parts = [replace(part, lacking=frozenset()) for part in parts]
        # The head of a Dask frame is a job of its own, which no task should start.
        if isinstance(parts[0].part, LazyPart):
            return _read_head(parts, wanted)
        graph = Graph()
        key = add_task(graph, unique_name("head"), _read_head, parts=parts, wanted=wanted)
        return run_graph(graph, [key])[0]


def _read_head(parts: list[SourcePart], wanted: Sequence[str]) -> Head:
    head: Head = {}
    n_rows = 0
    for each in parts:
        if not each.positions:
            continue
        columns = replace(each, part=each.part.head(), fields={}).read((), wanted)
        for name, cells in columns.items():
            head.setdefault(name, []).append(cells[:_HEAD_ROWS])
        n_rows += len(next(iter(columns.values())))
        if n_rows >= _HEAD_ROWS:
            break
    return head


def _ids_from_paths(tables: list[RawTable]) -> list[str]:
    """Make an id for each table: its path, without a shared folder or a needless extension."""
    paths = [table.path for table in tables]
    folders = {path.partition("/")[0] for path in paths}
    if len(folders) == 1 and all("/" in path for path in paths):
        paths = [path.partition("/")[2] for path in paths]
    stems = [tidy(without_extension(path)) for path in paths]
    return stems if len(set(stems)) == len(stems) else paths


def _without_empty(tables: list[RawTable], options: ReadOptions) -> list[RawTable]:
    """Keep the tables that have rows. Any other is a lost bag, unless writers leave such pieces."""
    empty = [table for table in tables if not table.parts]
    if not empty:
        return tables
    problem = f"There are no rows in {listing([table.name for table in empty])}"
    kept = [table for table in tables if table.parts]
    if not kept:
        raise DataError(f"{problem}.")
    if all(table.may_be_empty for table in empty):
        kept[0].notes.append(f"{problem}.")
    elif options.missing == "drop":
        warn("files-left-out", f"{problem}, which were left out.")
    else:
        raise DataError(
            f"{problem}. Remove such files, or skip them with missing='drop' (--missing drop)."
        )
    return kept


def _refuse_unequal_widths(tables: list[RawTable], earlier_width: int | None) -> None:
    """Refuse headerless tables of different widths, whose columns would shift unnoticed."""
    widths = {table.width: table.name for table in tables if not table.has_header}
    if widths and earlier_width:
        widths = {earlier_width: "the earlier data"} | widths
    if len(widths) > 1:
        first, second, *_ = widths
        raise DataError(
            f"{widths[first]} has {first} columns and {widths[second]} has {second}, and no header "
            "says which is which. Give the same columns, or name them with names= (--names)."
        )
