"""TEMPORARY: the old entrances to sniffing, until the scan reads batches."""

import re
from collections.abc import Sequence
from typing import Any

from kmedist.read.bag_names import NamePattern
from kmedist.read.files import File
from kmedist.read.formats.registry import format_name_of
from kmedist.read.options import ReadOptions
from kmedist.read.raw_table import FormatOptions, LazyPart, Part, RawTable
from kmedist.read.sniff import open_file, open_files, open_in_memory

Sheet = RawTable
PartitionPart = LazyPart
PART_NAME = re.compile(r"(^|/)part[-.]\d[^/]*$")


class CutInQuotesError(Exception):
    pass


def is_parquet(name: str) -> bool:
    return format_name_of(name) == "parquet"


def share_decimal_mark(parts: Sequence[Part]) -> str | None:
    marks = {part.decimal for part in parts}
    return marks.pop() if len(marks) == 1 else None


def _for_files(options: ReadOptions) -> FormatOptions:
    names = ("entry", "delimiter", "decimal", "encoding", "header", "names", "row_names")
    mentioned = [*(options.columns or ()), *(options.exclude or ()), *(options.keep or ())]
    mentioned += [*(options.categorical or ()), *(options.transform or ())]
    return FormatOptions(
        **{name: getattr(options, name) for name in names},
        compensate=bool(options.compensate),
        given=frozenset(filter(options.is_newly_given, (*names, "compensate"))),
        hints=options.hints,
        mentioned=mentioned,
        earlier=options.earlier,
    )


def _marked(tables: list[RawTable]) -> list[RawTable]:
    for table in tables:
        for part in table.parts:
            part.is_typed = table.is_typed
    return tables


def sheets_of_file(file: File, options: ReadOptions) -> list[RawTable]:
    return _marked(open_file(file, _for_files(options)))


def sheet_in_memory(source: Any, options: ReadOptions) -> RawTable:
    return open_in_memory(source, _for_files(options))


def sheets_of_files(files: Sequence[File], options: ReadOptions) -> list[RawTable]:
    tables = _marked(open_files(files, _for_files(options)))
    if options.name_pattern:
        pattern = NamePattern(options.name_pattern)
        for table in tables:
            table.fields |= pattern.fields_in(table.full_path)
    return tables
