"""pandas and Dask frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from kmedist.readers.names import column_names, tidy
from kmedist.readers.sheets import Part, Sheet, row_ranges

_NAME = "the frame"


def is_frame(source: Any) -> bool:
    return isinstance(source, pd.DataFrame) or (
        hasattr(source, "to_delayed") and hasattr(source, "columns")
    )


def _index_levels(frame: Any) -> list[int]:
    return [
        i
        for i, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]


def series_as_column(series: Any) -> Any:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Such as numbers with a stray word, which is then found and named as it is in a file.
        return pa.array(
            [None if pd.isna(each) is True else str(each) for each in series], pa.string()
        )


@dataclass
class FramePart(Part):
    """``frame`` is a pandas frame, or a ``Delayed`` that a task swaps for one."""

    frame: Any
    n_bytes: int
    first_row: int = 0
    name: str = _NAME

    def head(self) -> Part:
        frame = (
            self.frame if isinstance(self.frame, pd.DataFrame) else self.frame.head(2000).compute()
        )
        return replace(self, frame=frame.iloc[:2000])

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, Any]:
        frame, levels, width = self.frame, _index_levels(self.frame), self.frame.shape[1]
        return {
            j: series_as_column(
                frame.iloc[:, j] if j < width else frame.index.get_level_values(levels[j - width])
            )
            for j in (*numbers, *others)
        }


def open_frame(frame: Any) -> Sheet:
    """A named index is a column too, but no feature."""
    meta = frame if isinstance(frame, pd.DataFrame) else frame._meta
    indices, row_bytes = (
        [tidy(meta.index.names[i]) for i in _index_levels(meta)],
        8 * max(1, meta.shape[1]),
    )
    parts: list[Part]
    if frame is meta:
        ranges = row_ranges(len(frame), row_bytes)
        parts = [
            FramePart(frame.iloc[start:stop], (stop - start) * row_bytes, start)
            for start, stop in ranges
        ]
    else:
        # Its size is not known, so each partition counts as large, and gets a task of its own.
        named = enumerate(frame.to_delayed())
        parts = [FramePart(each, 2**27, name=f"partition {i} of the frame") for i, each in named]
    return Sheet(
        _NAME,
        column_names([*meta.columns, *indices]),
        parts,
        passive=dict.fromkeys(indices, "an index"),
    )
