"""Fetching a few rows' numbers as their source has them, where the reader's floats would differ.

A squashed table shows real rows. Its points are floats with any gaps filled, so the chosen rows'
gaps, booleans, codes such as 007, and integers too large for a float are read again.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import Graph, add_value, unique_name
from kmedist.data.table import Table
from kmedist.read.formats.frames import as_frame, is_frame
from kmedist.read.options import ReadOptions
from kmedist.read.sniff import open_in_memory
from kmedist.read.source import PartsReader, Source, SourcePart, add_reading
from kmedist.read.values import (
    ColumnCells,
    as_arrow,
    as_floats,
    as_objects,
    as_text,
    declared_type,
    words_in,
)
from kmedist.typing import DataLike

_INTEGER = re.compile(r"[-+]?\d+")
_PADDED_INTEGER = re.compile(r"0\d+")


class _Request(NamedTuple):
    """The cells that are wanted of one part. ``codes`` are the names that are not to be parsed."""

    names: list[str]
    codes: list[str]
    rows: np.ndarray
    na_values: Sequence[str]


def source_values(
    given: DataLike,
    table: Table,
    names: Sequence[str],
    rows: np.ndarray,
    possible_codes: Sequence[str],
) -> pd.DataFrame:
    """Fetch the columns ``names`` at some rows of a table's source.

    ``given`` is what the user passed, and ``table`` was made of it. Integers keep all their digits,
    and gaps stay gaps. Those of ``possible_codes`` that hold booleans, or codes such as 007, are
    fetched too. Names that the source lacks are left out.
    """
    if table.written_numbers is not None:
        return table.written_numbers(names, rows, possible_codes)
    if names and isinstance(given, np.ndarray | da.Array) and given.dtype.kind in "iu":
        chosen = pd.DataFrame(compute(given[rows])).add_prefix("x")
        return chosen[chosen.columns.intersection(names)]
    if names and is_frame(given) and table.columns is not None:
        # A frame of nothing but numbers did not go through the reader.
        options = ReadOptions()
        source = Source([open_in_memory(as_frame(given), options.for_files())], options)
        return written_numbers(source, (), names, rows, possible_codes)
    return pd.DataFrame(index=range(len(rows)))


def written_numbers(
    source: Source,
    na_values: Sequence[str],
    names: Sequence[str],
    rows: np.ndarray,
    possible_codes: Sequence[str] = (),
) -> pd.DataFrame:
    """Read some columns of numbers at some rows, which count through the source's parts.

    Integers keep all their digits, and gaps stay gaps. Names that the source lacks are left out.
    ``possible_codes`` are read too if their first rows are booleans, or text such as 007.
    """
    possible_codes = [name for name in possible_codes if name in source.names.all]
    head = source.head(possible_codes)
    codes = [name for name in possible_codes if _holds_codes(head.get(name, ()))]
    names = [name for name in dict.fromkeys([*names, *codes]) if name in source.names.all]
    if not names:
        return pd.DataFrame(index=range(len(rows)))
    parts = source.parts(names)
    sizes = _run_on_parts(_count_rows, parts, [names[0]] * len(parts))
    starts = np.cumsum([0, *sizes])
    part_of_row = np.searchsorted(starts, rows, side="right") - 1
    used = np.unique(part_of_row)
    requests = [_Request(names, codes, rows[part_of_row == i] - starts[i], na_values) for i in used]
    found = _run_on_parts(_take_rows, [parts[i] for i in used], requests)
    by_part = np.concatenate(found)
    cells = by_part[np.argsort(np.argsort(part_of_row, kind="stable"))]
    return pd.DataFrame({name: _typed(cells[:, j]) for j, name in enumerate(names)})


def _holds_codes(pieces: Sequence[ColumnCells]) -> bool:
    declared = declared_type(pieces)
    if declared == "text":
        return any(map(_PADDED_INTEGER.fullmatch, words_in(pieces)))
    return declared == "boolean"


def _run_on_parts(read: PartsReader, parts: list[SourcePart], requests: Sequence[Any]) -> list[Any]:
    graph: Graph = {}
    name = unique_name("written")
    keys = []
    for i, (part, request) in enumerate(zip(parts, requests, strict=True)):
        request_key = add_value(graph, unique_name("request"), request)
        keys.append(add_reading(graph, (name, i), read, request_key, [part]))
    return run_graph(graph, keys, "Fetching rows")


def _count_rows(name: str, parts: list[SourcePart]) -> int:
    return len(parts[0].read([], [name])[name])


def _take_rows(request: _Request, parts: list[SourcePart]) -> np.ndarray:
    """Give a matrix of Python's own values, with None in the gaps."""
    names, codes, rows, na_values = request
    [part] = parts
    columns = part.read([], names)
    numbers = np.full((len(rows), len(names)), None)
    for j, name in enumerate(names):
        cells = as_arrow(columns[name]).take(rows)
        if name in codes:
            numbers[:, j] = cells.to_pylist()
            continue
        floats = as_floats(cells, part.part.decimal, na_values)
        words = as_objects(as_text(cells), blank="")
        for i in np.flatnonzero(~np.isnan(floats)):
            is_integer = _INTEGER.fullmatch(words[i]) and not pa.types.is_floating(cells.type)
            numbers[i, j] = int(words[i]) if is_integer else float(floats[i])
    return numbers


def _typed(numbers: np.ndarray) -> pd.Series:
    """Give a column the plainest type that holds all its numbers exactly."""
    column = pd.Series(numbers)
    present = column.dropna().tolist()
    if any(isinstance(value, str) for value in present):
        return column
    if present and all(isinstance(value, bool) for value in present):
        return column.astype("boolean" if column.hasnans else bool)
    if not present or not all(isinstance(number, int) for number in present):
        return column.astype(float)
    for dtype, with_gaps in ((np.int64, "Int64"), (np.uint64, "UInt64")):
        if np.iinfo(dtype).min <= min(present) and max(present) <= np.iinfo(dtype).max:
            return column.astype(with_gaps if column.hasnans else dtype)
    return column.map(str, na_action="ignore")
