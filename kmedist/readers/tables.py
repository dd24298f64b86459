"""Opening CSV files, Parquet files and frames as Arrow tables."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from kmedist.errors import DataError, listing


@dataclass(frozen=True)
class Table:
    """``stamp`` changes when the file does; a frame has none."""

    name: str
    content: Any
    stamp: Any = None

    @property
    def columns(self) -> list[str]:
        return self.content.column_names

    def column(self, name: str, role: str) -> Any:
        if name not in self.columns:
            raise DataError(f"{self.name} has no {role} column {name!r}. Its columns are {listing(self.columns, 20)}.")
        return self.content[name]

    def text(self, name: str, role: str) -> Any:
        """A column as text, with blank cells as nulls."""
        text = pc.utf8_trim_whitespace(pc.cast(self.column(name, role), pa.large_string()))
        return pc.if_else(pc.equal(text, ""), None, text)

    def numbers(self, name: str, role: str) -> np.ndarray:
        column = self.column(name, role)
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or column.type == pa.bool_()):
            column = self.text(name, role)
        try:
            kind = pa.float32() if column.type == pa.float32() else pa.float64()
            return pc.cast(column, kind, safe=False).to_numpy()
        except pa.ArrowInvalid:
            words = column.to_pandas()
            row = int((pd.to_numeric(words, errors="coerce").isna() & words.notna()).argmax())
            raise DataError(
                f"{self.name}, data row {row + 1}: column {name!r} holds {words[row]!r}, which is not a number. "
                "Mend it, or choose the numeric columns with columns= (--columns)."
            ) from None


def open_table(source: Any, text_columns: Sequence[str] | None) -> Table:
    """``text_columns`` (None: all) are read from a CSV file exactly as written, so that 007 is not 7."""
    if isinstance(source, pd.DataFrame):
        table = Table("The frame", _from_frame(source))
    elif isinstance(source, str | os.PathLike):
        table = _read_file(os.fspath(source), text_columns)
    else:
        raise DataError(f"Expected the path of a CSV or Parquet file, or a pandas frame, not {type(source).__name__}.")
    if (repeated := pd.Index(table.columns).duplicated()).any():
        raise DataError(f"{table.name} has two columns named {table.columns[repeated.argmax()]!r}. Rename one.")
    if not len(table.content):
        raise DataError(f"{table.name} has no rows.")
    return table


def _from_frame(frame: pd.DataFrame) -> Any:
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    try:
        return pa.table(
            [pa.array(column, from_pandas=True) for _, column in frame.items()], list(map(str, frame.columns))
        )
    except pa.ArrowException as error:
        raise DataError(f"A column of the frame mixes types ({error}). Convert it to text or to numbers.") from error


def _read_file(path: str, text_columns: Sequence[str] | None) -> Table:
    try:
        filesystem, inner = fsspec.url_to_fs(path)
        if not filesystem.isfile(inner):
            raise DataError(f"There is no file {path}. Check the path.")
        info = filesystem.info(inner)
        with filesystem.open(inner, compression="infer") as file:
            is_parquet = file.read(4) == b"PAR1"
            file.seek(0)
            content = parquet.read_table(file) if is_parquet else _read_csv(file, text_columns)
    except DataError:
        raise
    except (OSError, EOFError, ValueError, ImportError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path} as a CSV or Parquet table: {error}") from error
    content = content.select(
        [i for i, name in enumerate(content.column_names) if not name.startswith("__index_level_")]
    )
    return Table(path, content, [inner, info["size"], info.get("ETag") or info.get("mtime") or info.get("created")])


def _read_csv(file: Any, text_columns: Sequence[str] | None) -> Any:
    content = pa.py_buffer(file.read())
    names = csv.open_csv(content).schema.names if text_columns is None else text_columns
    options = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    return csv.read_csv(content, convert_options=options)
