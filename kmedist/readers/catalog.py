"""All the tables in a source: their columns, their fields, and the tasks that will read them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from dask.delayed import Delayed

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import Graph, add_task, add_value, unique_name
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.readers import limits
from kmedist.readers.files import File, without_extension
from kmedist.readers.formats import open_sheets
from kmedist.readers.formats.text import shared_decimal_mark
from kmedist.readers.names import NamePattern, Names, is_unnamed, partition_fields, tidy
from kmedist.readers.options import ReadOptions
from kmedist.readers.sheets import Part, Sheet

T = TypeVar("T")

# The field that names each sheet's own bag.
FILE = "<file>"
_MOST_IN_A_TASK = 256
_SAMPLE_ROWS, _SAMPLE_SHEETS = 500, 8


@dataclass(frozen=True)
class Source:
    """A part, with what a task needs to know of its sheet."""

    part: Any
    sheet: int
    positions: dict[str, int]
    fields: dict[str, str | None]


def batched(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items that make one task each."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and (total + size(item) > limits.PART_BYTES or len(batch) == _MOST_IN_A_TASK):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


def open_files(files: Sequence[File], options: ReadOptions, scan: bool) -> list[Sheet]:
    graph, name = Graph(), unique_name("open")
    shared = add_value(graph, unique_name("options"), replace(options, label_table=None))
    keys = [
        add_task(graph, (name, i), _open, shared, files=batch, scan=scan)
        for i, batch in enumerate(batched(files, lambda file: file.size))
    ]
    return [sheet for sheets in run(graph, keys, "Opening files") for sheet in sheets]


def _open(options: ReadOptions, files: list[File], scan: bool) -> list[Sheet]:
    pattern, opened = options.name_pattern and NamePattern(options.name_pattern), []
    # Equal tuples of names become one, so that they are sent and held once.
    known: dict[tuple[str, ...], tuple[str, ...]] = {}
    for file in files:
        for sheet in open_sheets(file, options, scan):
            inner, sheet.columns = sheet.path, known.setdefault(sheet.columns, sheet.columns)
            sheet.path = f"{without_extension(file.relative)}/{inner}" if inner else file.relative
            sheet.fields = partition_fields(file.relative)
            if pattern:
                whole = "/".join(
                    filter(
                        None, (file.url.partition("::")[0].replace("\\", "/"), file.member, inner)
                    )
                )
                sheet.fields |= pattern.parse(whole)
            opened.append(sheet)
    return opened


class Catalog:
    def __init__(self, sheets: list[Sheet], options: ReadOptions) -> None:
        for doubt in [doubt for sheet in sheets for doubt in sheet.doubts][:3]:
            warn("lines-skipped", doubt)
        if empty := [sheet.name for sheet in sheets if not sheet.parts]:
            if len(empty) == len(sheets) or options.missing != "drop":
                remedy = "Remove such files, or skip them with missing='drop' (--missing drop)."
                raise DataError(
                    f"There are no rows in {listing(empty)}. {remedy * (len(empty) < len(sheets))}".strip()
                )
            warn("files-left-out", f"There are no rows in {listing(empty)}, which were left out.")
        self.sheets = sheets = [sheet for sheet in sheets if sheet.parts]
        self.decimal = shared_decimal_mark([part for sheet in sheets for part in sheet.parts])
        self.name = sheets[0].name + (f" and {len(sheets) - 1:,} more" if len(sheets) > 1 else "")
        self.passive = {name: reason for sheet in sheets for name, reason in sheet.passive.items()}
        self.fields = list(dict.fromkeys(name for sheet in sheets for name in sheet.fields))
        self._headers = {sheet.columns: sheet for sheet in reversed(sheets)}
        names = Names(())
        for header in dict.fromkeys(sheet.columns for sheet in sheets):
            names = Names(
                [*names.all, *dict.fromkeys(name for name in header if names.find(name) is None)]
            )
        pattern = NamePattern(options.name_pattern).fields if options.name_pattern else []
        if clash := [name for name in pattern if names.find(name)]:
            raise OptionError(
                f"{listing(clash)} is both a column and a field of the name pattern. Rename the field."
            )
        self.names = Names(
            [*names.all, *(name for name in self.fields if names.find(name) is None)]
        )
        self.passive |= dict.fromkeys(pattern, "part of the file's name")
        self.passive |= {name: "it has no name" for name in names.all if is_unnamed(name)}

    def require(self, name: str, role: str) -> str:
        if (found := self.names.find(name)) is None:
            raise DataError(
                f"{self.name} has no {role} column {name!r}. Its columns are {listing(self.names.all, 20)}."
            )
        return found

    def is_everywhere(self, name: str) -> bool:
        return name in self.fields or all(names.find(name) for names in self._names_by_header)

    @cached_property
    def _names_by_header(self) -> list[Names]:
        return [Names(header) for header in self._headers]

    @cached_property
    def bag_names(self) -> list[str]:
        """For sheets that are one bag each."""
        paths = [sheet.path for sheet in self.sheets]
        if len({path.partition("/")[0] for path in paths}) == 1 and all(
            "/" in path for path in paths
        ):
            paths = [path.partition("/")[2] for path in paths]
        stems = [tidy(without_extension(path)) for path in paths]
        return stems if len(set(stems)) == len(stems) else paths

    def sources(self, wanted: Sequence[str], lenient: bool = False) -> list[Source]:
        """Every part, or an error if a sheet lacks one of the columns."""
        positions = {
            header: self._positions(sheet, wanted, lenient)
            for header, sheet in self._headers.items()
        }
        sources = []
        for i, sheet in enumerate(self.sheets):
            fields = (
                dict.fromkeys(self.fields)
                | sheet.fields
                | ({FILE: self.bag_names[i]} if FILE in wanted else {})
            )
            sources += [Source(part, i, positions[sheet.columns], fields) for part in sheet.parts]
        return sources

    def _positions(self, sheet: Sheet, wanted: Sequence[str], lenient: bool) -> dict[str, int]:
        own = Names(sheet.columns)
        found = {name: position for name in wanted if (position := own.position(name)) is not None}
        if len(set(sheet.columns)) < len(sheet.columns):
            seen: set[str] = set()
            for name in sheet.columns:
                if name in seen and name in found and not lenient:
                    raise DataError(
                        f"{sheet.name} has two columns named {name!r}. Rename one, or exclude both."
                    )
                seen.add(name)
        if not lenient and (
            absent := [
                name for name in wanted if name not in found and name not in (*self.fields, FILE)
            ]
        ):
            other = next(
                each for header, each in self._headers.items() if set(header) & set(absent)
            )
            raise DataError(
                f"{sheet.name} lacks the column {listing(absent)}, which {other.name} has; it has "
                f"{listing(sheet.columns)}. Leave out the file, or the column (--exclude). If one of these files holds "
                "the labels, give it as --label-table."
            )
        return found

    def sample(self, wanted: Sequence[str]) -> dict[str, list[Any]]:
        """The first cells of some columns, from the first few sheets: a list of arrays for each."""
        firsts = {source.sheet: source for source in reversed(self.sources(wanted, lenient=True))}
        sources = [firsts[i] for i in range(min(len(firsts), _SAMPLE_SHEETS))]
        if isinstance(getattr(sources[0].part, "frame", None), Delayed):
            return _sample(sources)
        graph = Graph()
        return run(graph, [add_task(graph, unique_name("sample"), _sample, sources=sources)])[0]


def _sample(sources: list[Source]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    rows = 0
    for source in sources:
        part: Part = source.part.head()
        columns = part.read((), list(source.positions.values())) if source.positions else {}
        for name, position in source.positions.items():
            found.setdefault(name, []).append(columns[position][:_SAMPLE_ROWS])
        if (rows := rows + len(next(iter(columns.values()), ()))) >= _SAMPLE_ROWS:
            break
    return found
