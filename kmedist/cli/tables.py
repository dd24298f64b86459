"""Writing a command's tables as CSV, TSV or Parquet, and resuming a job that writes one."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

from kmedist.cli.console import DataText
from kmedist.errors import DataError, OptionError

if TYPE_CHECKING:
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
# A spreadsheet would take these for formulas. Some skip blanks and control characters first.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\x7f-\x9f\ufeff]*([=@]|[-+](?![\d.]+([eE][-+]?\d+)?\Z))")
# Python's csv module leaves most of these bare, though some readers end a cell or a row at them.
_NEEDS_QUOTES = re.compile(r'[";\x00-\x1f\x7f-\x9f\u2028\u2029]')


def check_table_output(path: str | None, overwrite: bool) -> None:
    """Refuse, before any work, a path to which a table could not be written."""
    from kmedist.store.output_files import check_unused

    if path is None:
        return
    if not path.lower().endswith(TABLE_SUFFIXES):
        raise OptionError(f"The output must end in .csv, .tsv or .parquet, and {path} does not.")
    check_unused(path, overwrite)


def write_table(table: "pd.DataFrame", path: str) -> None:
    """Write a table in the format that the path's suffix names."""
    write_table_parts([table], path)


def write_table_parts(parts: "Iterable[pd.DataFrame]", path: str) -> int:
    """Write tables with the same columns as one, and give its number of rows."""
    from kmedist.store.output_files import writing_file

    parts = iter(parts)
    # The first part may take hours, and a job that is killed then should leave no file behind.
    first = next(parts)
    with writing_file(path) as file:
        if path.lower().endswith(".parquet"):
            return _write_parquet(first, parts, file)
        separator = "\t" if path.lower().endswith(".tsv") else ","
        n_rows = 0
        for part in chain([first], parts):
            text = as_csv(part, separator, with_header=part is first)
            file.write(text.encode(errors="backslashreplace"))
            n_rows += len(part)
        return n_rows


def _write_parquet(first: "pd.DataFrame", rest: "Iterable[pd.DataFrame]", file: BinaryIO) -> int:
    import pyarrow as pa
    from pyarrow import parquet

    n_rows = 0
    with parquet.ParquetWriter(file, pa.Schema.from_pandas(first, preserve_index=False)) as writer:
        for part in chain([first], rest):
            writer.write_table(pa.Table.from_pandas(part, preserve_index=False))
            n_rows += len(part)
    return n_rows


def as_csv(table: "pd.DataFrame", separator: str = ",", with_header: bool = True) -> str:
    """Format a table as delimited text, in which each text stays one cell and none is a formula."""
    header = [_text_cell(name, separator) for name in table.columns]
    columns = [_cells(column, separator) for _, column in table.items()]
    # A row of one empty cell would pass for a blank line.
    lines = [separator.join(row) or '""' for row in (header, *zip(*columns, strict=True))]
    return "\n".join([*(lines if with_header else lines[1:]), ""])


def as_printed_csv(table: "pd.DataFrame") -> DataText:
    """Format a table as a command's result on stdout."""
    return DataText(as_csv(table).removesuffix("\n"))


def _cells(column: "pd.Series", separator: str) -> list[str]:
    """Give the text of a column's cells. A missing value leaves its cell empty."""
    values = column.tolist()
    if column.dtype.kind == "f":
        # Nine digits give back any float32, and a float64 takes as many as it needs.
        spell = "{:.9g}".format if column.dtype.itemsize <= 4 else _all_digits
        cells = [spell(value) if isinstance(value, float) else "" for value in values]
    elif column.dtype.kind in "biu":
        cells = [str(value) for value in values]
    else:
        cells = [_text_cell(value, separator) for value in values]
    return [
        "" if is_missing else cell
        for cell, is_missing in zip(cells, column.isna().tolist(), strict=True)
    ]


def _all_digits(value: float) -> str:
    return repr(value).removesuffix(".0")


def _text_cell(value: object, separator: str) -> str:
    """Give a value as text, escaped if it looks like a formula, and quoted if it needs to be."""
    text = str(value)
    if isinstance(value, str) and _FORMULA.match(text):
        text = f"'{text}"
    if separator in text or _NEEDS_QUOTES.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text


@contextmanager
def resuming(output: str | None, describe_job: Callable[[], object]) -> Iterator[None]:
    """Let a job whose ``output`` is a single file go on from where it was killed.

    The checkpoints are kept in a hidden folder beside the output, until the job ends.
    ``describe_job`` gives all that the result depends on, so that no other job resumes from them.
    Without an output, nothing is kept.
    """
    from kmedist import __version__
    from kmedist.compute.dry_run import is_dry_run
    from kmedist.hashing import fingerprint
    from kmedist.store.checkpoints import checkpointing_in
    from kmedist.store.disk import Access, make_folder
    from kmedist.store.location import Location, storage_errors
    from kmedist.store.output_files import hidden_beside

    if output is None or is_dry_run():
        yield
        return
    target = Location.from_path(output)
    folder = hidden_beside(target, "unfinished")
    # The checkpoints hold the output's numbers, so they are as private as it is.
    access = Access.from_path(target.url) if target.is_local else None
    if access:
        with storage_errors(folder):
            make_folder(folder.url, access.for_folder())
    job = fingerprint((__version__, describe_job()))
    try:
        with checkpointing_in(folder / job):
            yield
    except (DataError, OptionError):
        # Bad input would fail again. The work of any other job stays.
        (folder / job).remove()
        folder.remove_if_empty()
        raise
    folder.remove()
