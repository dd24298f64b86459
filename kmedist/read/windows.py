"""Windows of a column of times, or of numbers, which divide rows into bags."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.errors import OptionError
from kmedist.read.cells import BadValueError, ColumnCells, as_floats
from kmedist.read.times import as_times

# NumPy's name for each unit. A lone m could mean minutes or months.
_UNITS = {"s": "s", "min": "m", "h": "h", "H": "h", "D": "D", "d": "D", "W": "W", "w": "W"}
_UNITS |= {"M": "M", "MS": "M", "Y": "Y", "YS": "Y"}
_WIDTH = re.compile(rf"(?P<number>\d*\.?\d+)|(?P<count>\d{{0,9}}) ?(?P<unit>{'|'.join(_UNITS)})")
_A_MONDAY = 4
_MOST_WINDOWS = 1e13


@dataclass(frozen=True)
class Window:
    """Windows of ``count`` units each, end to end. Without a unit, the column holds numbers."""

    column: str
    count: float
    unit: str | None

    @classmethod
    def of(cls, text: str) -> Self:
        column, _, width = text.rpartition(":")
        match = _WIDTH.fullmatch(width.strip())
        count = float(match["number"] or match["count"] or 1) if match else 0
        if not (column and match and count):
            raise OptionError(
                "window takes a column and a width, as in 'time:1D', with the units s, min, h, D, "
                f"W, M or Y; or a bare number for a column of numbers. {text!r} is neither."
            )
        return cls(column, count, _UNITS.get(match["unit"]))

    def names(
        self, cells: ColumnCells, form: str, decimal: str | None, missing: list[str]
    ) -> pa.DictionaryArray:
        """Each row's window, by its start."""
        if self.unit is None:
            codes, places = pd.factorize(self._places(as_floats(cells, decimal, missing)))
            names = [f"{place * self.count:z.15g}" for place in places]
        else:
            codes, starts = pd.factorize(self._starts(as_times(cells, form, missing)))
            shown = {"h": "m", "W": "D"}.get(self.unit, self.unit)
            names = starts.astype(f"datetime64[{shown}]").astype(str).tolist()
        indices = pa.array(codes, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()))

    def _places(self, values: np.ndarray) -> np.ndarray:
        """How many whole widths lie below each number."""
        ratios = values.astype(np.float64) / self.count
        precision = np.finfo(values.dtype if values.dtype.kind == "f" else float).eps
        is_too_large = np.abs(ratios) > min(_MOST_WINDOWS, 0.1 / precision)
        if is_too_large.any():
            problem = "has a number too large to divide so finely. Give wider windows"
            raise BadValueError(int(is_too_large.argmax()), problem)
        # 0.3 / 0.1 is a little less than 3.
        return np.floor(ratios + precision * np.abs(ratios))

    def _starts(self, times: np.ndarray) -> np.ndarray:
        """Windows count from the start of 1970, and weeks from its first Monday."""
        are_weeks = self.unit == "W"
        unit = "D" if are_weeks else self.unit
        count = int(self.count) * (7 if are_weeks else 1)
        origin = _A_MONDAY if are_weeks else 0
        times = times.astype(f"datetime64[{unit}]")
        excess = (times.astype(np.int64) - origin) % count
        return (times - excess.astype(f"timedelta64[{unit}]")).astype("datetime64[s]")
