"""The reader's first stage: open files, frames and AnnData as tables, without reading the rows."""

from collections.abc import Sequence
from typing import Any

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_task, add_value, unique_name
from kmedist.errors import OptionError
from kmedist.read import limits
from kmedist.read.bag_names import partition_fields
from kmedist.read.files import File, OpenFile
from kmedist.read.formats.anndata import is_anndata, open_anndata_object
from kmedist.read.formats.csv import share_decimal_comma
from kmedist.read.formats.fcs import share_channel_names, warn_of_missing_spillover
from kmedist.read.formats.frames import as_frame, open_frame
from kmedist.read.formats.registry import format_of, without_extension
from kmedist.read.raw_table import FormatOptions, RawTable

# These are refused where they would have no effect. A decimal mark or an encoding is not, since it
# may be meant for the label table.
_FORMAT_SPECIFIC_OPTIONS = ("entry", "delimiter", "header", "compensate")


def open_files(files: Sequence[File], options: FormatOptions) -> list[RawTable]:
    """Open many files in parallel, name each table after its path, and make the tables agree."""
    graph = Graph()
    name = unique_name("open")
    shared = add_value(graph, unique_name("options"), options)
    keys = [
        add_task(graph, (name, i), _open_batch, shared, files=batch)
        for i, batch in enumerate(limits.batched(files, lambda file: file.size))
    ]
    tables = [table for batch in run_graph(graph, keys, "Opening files") for table in batch]
    share_decimal_comma(tables)
    share_channel_names(tables, options.mentioned)
    warn_of_missing_spillover(tables, options)
    return tables


def open_file(file: File, options: FormatOptions) -> list[RawTable]:
    """Open one file in this process, in the format that its content shows."""
    opened = OpenFile(file)
    file_format = format_of(opened)
    tables = file_format.open(opened, options)
    for name in _FORMAT_SPECIFIC_OPTIONS:
        if _is_given(name, options) and name not in file_format.options:
            raise OptionError(
                f"{name} (--{name}) does not apply to the format of {file.name}. Leave it out."
            )
    for table in tables:
        limits.check_columns(file.name, len(table.columns))
        if "names" not in file_format.options:
            _apply_names(table, options)
    return tables


def open_in_memory(source: Any, options: FormatOptions) -> RawTable:
    """Open a frame or an AnnData, and refuse the options that only files have."""
    for name in (*_FORMAT_SPECIFIC_OPTIONS, "encoding"):
        if _is_given(name, options) and not (name == "entry" and is_anndata(source)):
            raise OptionError(f"{name} applies to files, not to a frame. Leave it out.")
    if is_anndata(source):
        table = open_anndata_object(source, options.entry)
    else:
        table = open_frame(as_frame(source))
    _apply_names(table, options)
    return table


def _is_given(name: str, options: FormatOptions) -> bool:
    """Say whether the user asked for something by an option. Every format can go uncompensated."""
    return name in options.given and not (name == "compensate" and not options.compensate)


def _open_batch(options: FormatOptions, files: list[File]) -> list[RawTable]:
    # Equal headers become one object, so that thousands of files' are sent and held once.
    headers: dict[tuple[str, ...], tuple[str, ...]] = {}
    tables = []
    for file in files:
        for table in open_file(file, options):
            table.columns = headers.setdefault(table.columns, table.columns)
            _add_path(table, file)
            tables.append(table)
    return tables


def _add_path(table: RawTable, file: File) -> None:
    """Give a table its file's path, and the columns that folders such as year=2024 stand for."""
    entry = table.path
    table.path = f"{without_extension(file.relative)}/{entry}" if entry else file.relative
    location = file.url.partition("::")[0].replace("\\", "/")
    table.full_path = "/".join(piece for piece in (location, file.member, entry) if piece)
    table.fields = partition_fields(file.relative)
    for name, value in partition_fields(file.below_source).items():
        if name not in table.fields and name not in table.columns:
            table.fields[name] = value
            table.ignored[name] = "a partition with one value"
    table.may_be_empty |= bool(table.fields) or file.has_name_of_a_part


def _apply_names(table: RawTable, options: FormatOptions) -> None:
    """Put ``options.names`` in place of a table's column names. They may skip ignored columns."""
    if options.names is None or (table.has_header and "names" not in options.given):
        return
    old_names = [name for name in table.columns if name != table.bag_column]
    main_names = [name for name in old_names if name not in table.ignored]
    if len(options.names) == len(main_names):
        old_names = main_names
    if len(options.names) != len(old_names):
        raise OptionError(
            f"{table.name} has {len(old_names)} columns, but {len(options.names)} names were given."
        )
    table.rename_columns(dict(zip(old_names, options.names, strict=True)))
    table.channels = ()
