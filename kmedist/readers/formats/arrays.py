"""Arrays as tables, or as bags."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kmedist.errors import DataError, listing
from kmedist.readers import limits
from kmedist.readers.files import File, natural_order
from kmedist.readers.formats.anndata import open_anndata
from kmedist.readers.formats.containers import arrays_in, open_container
from kmedist.readers.names import Names, column_names, numbered_names
from kmedist.readers.options import ReadOptions
from kmedist.readers.sheets import Part, Sheet, row_ranges

# Where a column comes from: an array's name, and a position or field within its rows. No name means the bag's number.
Origin = tuple[str | None, int | str | None]
# A matrix beside the main one gives columns too if it is this narrow, as positions are.
_WIDEST_BESIDE = 4


@dataclass
class ArrayPart(Part):
    """Items ``start:stop`` along the first axis. In a 3-D array each is a bag of ``bag_size`` rows."""

    name: str
    file: File
    form: str
    origins: list[Origin]
    start: int
    stop: int
    bag_size: int

    def __post_init__(self) -> None:
        self.first_row = self.start * self.bag_size
        self.n_bytes = 8 * len(self.origins) * self.bag_size * (self.stop - self.start)

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.start + max(1, 500 // self.bag_size)))

    def _by_row(self, items: np.ndarray) -> np.ndarray:
        if items.ndim == 3:
            return items.reshape(-1, items.shape[2])
        return items.repeat(self.bag_size, axis=0) if self.bag_size > 1 else items

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, Any]:
        wanted = {j: self.origins[j] for j in (*numbers, *others)}
        with open_container(self.file, self.form) as root:
            keys = {key for key, _ in wanted.values() if key is not None}
            items = {None: np.arange(self.start, self.stop)} | {
                key: root[key][self.start : self.stop] for key in keys
            }
        rows: dict[Any, Any] = {key: self._by_row(each) for key, each in items.items()}
        return {
            j: rows[key]
            if inner is None
            else rows[key][inner]
            if isinstance(inner, str)
            else rows[key][:, inner]
            for j, (key, inner) in wanted.items()
        }


def open_arrays(file: File, options: ReadOptions, form: str) -> list[Sheet]:
    with open_container(file, form) as root:
        if getattr(root, "attrs", {}).get(
            "encoding-type"
        ) == "anndata" or file.name.lower().endswith(".h5ad"):
            return [open_anndata(file, form, root, options)]
        found = arrays_in(root, file.name)
    arrays = {key: found[key] for key in sorted(found, key=natural_order)}
    wide = [key for key, (shape, dtype) in arrays.items() if len(shape) > 1 or dtype.names]
    if options.entry is not None and not (wide := Names(arrays).matching(options.entry)):
        raise DataError(f"{file.name} has no array {options.entry!r}, only {listing(arrays)}.")
    if len(wide) > 1:
        if (
            len({(arrays[key][0][1:], arrays[key][1].names) for key in wide}) > 1
            or len(arrays[wide[0]][0]) > 2
        ):
            raise DataError(
                f"{file.name} has arrays of different shapes: {listing(wide)}. Choose the data with entry= (--entry), "
                "by name or by a pattern."
            )
        sheets = [_sheet(file, form, f"{file.name}/{key}", key, {key: arrays[key]}) for key in wide]
        return [
            replace(sheet, path=key, is_bag=True) for sheet, key in zip(sheets, wide, strict=True)
        ]
    if not arrays or (not wide and len({shape for shape, _ in arrays.values()}) > 1):
        raise DataError(
            f"{file.name} holds no table: its arrays are {listing(arrays) or 'none'}. Choose with entry= (--entry)."
        )
    return [_sheet(file, form, file.name, wide[0] if wide else None, arrays)]


def _sheet(
    file: File, form: str, name: str, main: str | None, arrays: dict[str, tuple[Any, Any]]
) -> Sheet:
    """One array's columns, and then those of each narrow array of the same length, under its own name."""
    shape, dtype = arrays[next(iter(arrays)) if main is None else main]
    if len(shape) > 3 or not all(shape[1:]) or math.prod(shape[1:][-1:]) > limits.MOST_COLUMNS:
        raise DataError(
            f"{name} has shape {shape}. Give (points, columns) or (bags, points, columns), with at most "
            f"{limits.MOST_COLUMNS:,} columns."
        )
    origins: dict[str, Origin] = {}
    if main is not None and dtype.names:
        origins = {each: (main, each) for each in dtype.names}
    elif main is not None:
        inner = range(shape[-1]) if len(shape) > 1 else [None]
        origins = dict(zip(numbered_names(len(inner)), ((main, j) for j in inner), strict=True))
    beside: dict[str, Origin] = {}
    for key, (own, kind) in arrays.items():
        if key != main and own[0] == shape[0] and not kind.names:
            if len(own) == 1:
                beside[key] = (key, None)
            elif len(own) == 2 and own[1] <= _WIDEST_BESIDE:
                beside |= {f"{key}_{j + 1}" if own[1] > 1 else key: (key, j) for j in range(own[1])}
    origins |= {key or "c1": origin for key, origin in beside.items()}
    bag_size, bag_column = (shape[1], "bag_number") if len(shape) == 3 else (1, None)
    origins |= {bag_column: (None, None)} if bag_column else {}
    listed = list(origins.values())
    ranges = row_ranges(shape[0], 8 * len(listed) * bag_size)
    parts: list[Part] = [
        ArrayPart(name, file, form, listed, start, stop, bag_size) for start, stop in ranges
    ]
    passive = dict.fromkeys(
        [*beside, *filter(None, [bag_column])] if main is not None else [], "not in the main array"
    )
    has_header = bool(dtype.names) or (main is None and list(beside) != [""])
    return Sheet(
        name,
        column_names(origins),
        parts,
        passive=passive,
        bag_column=bag_column,
        has_header=has_header,
    )
