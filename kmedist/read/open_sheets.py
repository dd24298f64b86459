"""Opening a source as sheets: each file by its format, or a frame."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_task, add_value, unique_name
from kmedist.errors import OptionError
from kmedist.read import limits
from kmedist.read.bag_names import NamePattern, partition_fields, pattern_fields
from kmedist.read.channels import share_channel_names
from kmedist.read.files import File
from kmedist.read.formats.anndata.in_memory import is_anndata, open_anndata
from kmedist.read.formats.base import Probe
from kmedist.read.formats.registry import format_by_content, without_extension
from kmedist.read.frames import as_frame, open_frame
from kmedist.read.options import ReadOptions
from kmedist.read.placed_parts import batched
from kmedist.read.sheets import Sheet


def sheets_of_file(file: File, options: ReadOptions) -> list[Sheet]:
    """Open a file in the format that its content shows."""
    probe = Probe(file)
    file_format = format_by_content(probe)
    sheets = file_format.open(probe, options)
    for name in ("entry", "delimiter", "header", "compensate"):
        if name not in file_format.options and options.is_newly_given(name):
            raise OptionError(
                f"{name} (--{name}) does not apply to the format of {file.name}. Leave it out."
            )
    limits.check_columns(file.name, max(len(sheet.columns) for sheet in sheets))
    if "names" in file_format.options:
        return sheets
    return [_renamed(sheet, options) for sheet in sheets]


def sheet_in_memory(source: Any, options: ReadOptions) -> Sheet:
    """Open a frame or an AnnData, refusing the options that only files have."""
    for name in ("entry", "delimiter", "header", "encoding", "name_pattern", "compensate"):
        if options.is_newly_given(name) and not (name == "entry" and is_anndata(source)):
            raise OptionError(f"{name} applies to files, not to a frame. Leave it out.")
    if is_anndata(source):
        return _renamed(open_anndata(source, options.entry), options)
    return _renamed(open_frame(as_frame(source)), options)


def sheets_of_files(files: Sequence[File], options: ReadOptions) -> list[Sheet]:
    """Open many files in parallel, and give each sheet the fields that its path holds."""
    graph = Graph()
    name = unique_name("open")
    shared = add_value(graph, unique_name("options"), replace(options, label_table=None))
    keys = [
        add_task(graph, (name, i), _open_batch, shared, files=batch)
        for i, batch in enumerate(batched(files, lambda file: file.size))
    ]
    sheets = [sheet for batch in run_graph(graph, keys, "Opening files") for sheet in batch]
    share_channel_names(sheets, options)
    return sheets


def _open_batch(options: ReadOptions, files: list[File]) -> list[Sheet]:
    pattern = NamePattern(options.name_pattern) if options.name_pattern else None
    # Equal tuples of names become one, so that they are sent and held once.
    headers: dict[tuple[str, ...], tuple[str, ...]] = {}
    sheets = []
    for file in files:
        for sheet in sheets_of_file(file, options):
            entry = sheet.path
            sheet.columns = headers.setdefault(sheet.columns, sheet.columns)
            sheet.path = f"{without_extension(file.relative)}/{entry}" if entry else file.relative
            sheet.fields = partition_fields(file.relative)
            for name, value in partition_fields(file.below_source).items():
                if name not in sheet.fields and name not in sheet.columns:
                    sheet.fields[name] = value
                    sheet.passive[name] = "a partition with one value"
            if pattern:
                location = file.url.partition("::")[0].replace("\\", "/")
                full_path = "/".join(piece for piece in (location, file.member, entry) if piece)
                sheet.fields |= pattern_fields(pattern, full_path)
            sheets.append(sheet)
    return sheets


def _renamed(sheet: Sheet, options: ReadOptions) -> Sheet:
    """Put ``names`` in place of a sheet's column names. They may leave out its passive columns."""
    if options.names is None or (sheet.has_header and not options.is_newly_given("names")):
        return sheet
    old_names = [name for name in sheet.columns if name != sheet.bag_column]
    main_names = [name for name in old_names if name not in sheet.passive]
    if len(options.names) == len(main_names):
        old_names = main_names
    if len(options.names) != len(old_names):
        raise OptionError(
            f"{sheet.name} has {len(old_names)} columns, but {len(options.names)} names were given."
        )
    new = dict(zip(old_names, options.names, strict=True))
    return replace(
        sheet,
        columns=tuple(new.get(name, name) for name in sheet.columns),
        passive={new.get(name, name): reason for name, reason in sheet.passive.items()},
        channels=(),
        nested=tuple(new.get(name, name) for name in sheet.nested),
    )
