"""NumPy and HDF5 files: arrays as one table, or as bags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kmedist.errors import DataError, listing
from kmedist.read import limits
from kmedist.read.cells import ColumnCells
from kmedist.read.files import File, natural_order
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.formats.containers import (
    ArrayHeader,
    Container,
    arrays_in,
    check_declared,
    container_of,
    is_hdf5,
    is_npy,
    is_npz,
    open_container,
)
from kmedist.read.names import Names, column_names, numbered_names
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Part, Sheet, row_ranges

# A matrix beside the main one gives columns too if it is this narrow, as positions are.
_WIDEST_BESIDE = 4
_BAG_NUMBER = "bag_number"


class ArrayColumn(NamedTuple):
    """Where a column is stored: an array's name, and a position or a field within its rows.

    With no array, the column is the bag's number.
    """

    array: str | None
    within: int | str | None = None

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.within is None:
            return rows
        if isinstance(self.within, str):
            return rows[self.within]
        return rows[:, self.within]


@dataclass
class ArrayPart(Part):
    """Items ``start:stop`` along the first axis; in a 3-D array, bags of ``bag_size`` rows."""

    name: str
    file: File
    container: Container
    columns: list[ArrayColumn]
    start: int
    stop: int
    bag_size: int

    def __post_init__(self) -> None:
        self.first_row = self.start * self.bag_size
        self.n_bytes = 8 * len(self.columns) * self.bag_size * (self.stop - self.start)

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.start + max(1, 500 // self.bag_size)))

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        wanted = {j: self.columns[j] for j in (*numbers, *others)}
        items: dict[str | None, np.ndarray] = {None: np.arange(self.start, self.stop)}
        with open_container(self.file, self.container) as root:
            for key in {column.array for column in wanted.values()} - {None}:
                items[key] = root[key][self.start : self.stop]
        rows = {key: self._as_rows(values) for key, values in items.items()}
        return {j: column.take(rows[column.array]) for j, column in wanted.items()}

    def _as_rows(self, items: np.ndarray) -> np.ndarray:
        """Give each point a row. A value that belongs to a whole bag is repeated."""
        if items.ndim == 3:
            return items.reshape(-1, items.shape[2])
        return items.repeat(self.bag_size, axis=0) if self.bag_size > 1 else items


def open_arrays(probe: Probe, options: ReadOptions) -> list[Sheet]:
    """One table; or, where there are several matrices of one width, a bag for each."""
    file = probe.file
    container = container_of(probe)
    with open_container(file, container) as root:
        unordered = arrays_in(root, file)
    arrays = {key: unordered[key] for key in sorted(unordered, key=natural_order)}
    mains = _main_arrays(arrays, file.name, options.entry)
    if len(mains) > 1:
        _require_alike(mains, arrays, file.name)
        bags = []
        for key in mains:
            sheet = _sheet(file, container, f"{file.name}/{key}", key, {key: arrays[key]})
            bags.append(replace(sheet, path=key, is_bag=True))
        return bags
    if not mains and len({array.shape for array in arrays.values()}) != 1:
        raise DataError(
            f"{file.name} holds no table: its arrays are {listing(arrays) or 'none'}. Choose with "
            "entry= (--entry)."
        )
    return [_sheet(file, container, file.name, mains[0] if mains else None, arrays)]


def _main_arrays(arrays: dict[str, ArrayHeader], name: str, entry: str | None) -> list[str]:
    """The arrays of measurements: those that ``entry`` names, or else all with several columns."""
    if entry is None:
        return [key for key, array in arrays.items() if len(array.shape) > 1 or array.dtype.names]
    keys = Names(arrays).matching(entry)
    if not keys:
        raise DataError(f"{name} has no array {entry!r}, only {listing(arrays)}.")
    return keys


def _require_alike(keys: list[str], arrays: dict[str, ArrayHeader], name: str) -> None:
    shapes = [arrays[key].shape for key in keys]
    shapes = [shape[1:] if len(shape) == 3 and shape[0] == 1 else shape for shape in shapes]
    fields = {arrays[key].dtype.names for key in keys}
    if len({shape[1:] for shape in shapes}) > 1 or len(fields) > 1 or len(shapes[0]) > 2:
        raise DataError(
            f"{name} has arrays of different shapes: {listing(keys)}. Choose the data with entry= "
            "(--entry), by name or by a pattern."
        )


def _sheet(
    file: File, container: Container, name: str, main: str | None, arrays: dict[str, ArrayHeader]
) -> Sheet:
    """A table of the main array's columns, and then those of each narrow array of its length."""
    shape, dtype, _ = arrays[next(iter(arrays)) if main is None else main]
    is_too_wide = len(shape) > 1 and shape[-1] > limits.MOST_COLUMNS
    if len(shape) > 3 or not all(shape[1:]) or is_too_wide:
        raise DataError(
            f"{name} has shape {shape}. Give (points, columns) or (bags, points, columns), with at "
            f"most {limits.MOST_COLUMNS:,} columns."
        )
    columns = {} if main is None else _main_columns(main, arrays[main])
    beside = _columns_beside(main, arrays, shape)
    columns |= {key or "c1": column for key, column in beside.items()}
    for key in {column.array for column in columns.values()}:
        check_declared(arrays[key or ""], file)
    passive = list(beside)
    bag_size = 1
    bag_column = None
    if len(shape) == 3:
        bag_size = shape[1]
        bag_column = _BAG_NUMBER
        columns[bag_column] = ArrayColumn(None)
        passive.append(bag_column)
    listed = list(columns.values())
    parts: list[Part] = [
        ArrayPart(name, file, container, listed, start, stop, bag_size)
        for start, stop in row_ranges(shape[0], 8 * len(listed) * bag_size)
    ]
    return Sheet(
        name,
        column_names(columns),
        parts,
        passive={} if main is None else dict.fromkeys(passive, "not in the main array"),
        bag_column=bag_column,
        is_bag=len(shape) == 3 and shape[0] == 1,
        has_header=bool(dtype.names) or (main is None and list(beside) != [""]),
    )


def _main_columns(key: str, array: ArrayHeader) -> dict[str, ArrayColumn]:
    if array.dtype.names:
        return {field: ArrayColumn(key, field) for field in array.dtype.names}
    if len(array.shape) == 1:
        return {"c1": ArrayColumn(key)}
    return {name: ArrayColumn(key, j) for j, name in enumerate(numbered_names(array.shape[-1]))}


def _columns_beside(
    main: str | None, arrays: dict[str, ArrayHeader], main_shape: tuple[int, ...]
) -> dict[str, ArrayColumn]:
    """The columns of the other arrays that are narrow and of this length, named after them."""
    columns = {}
    for key, (shape, dtype, _) in arrays.items():
        if key == main or shape[0] != main_shape[0] or dtype.names:
            continue
        if len(shape) == 1:
            columns[key] = ArrayColumn(key)
        elif shape[1:] == (1,):
            columns[key] = ArrayColumn(key, 0)
        elif shape[:-1] in (main_shape[:1], main_shape[:-1]) and shape[-1] <= _WIDEST_BESIDE:
            columns |= {f"{key}_{j + 1}": ArrayColumn(key, j) for j in range(shape[-1])}
    return columns


FORMAT = FileFormat(
    name="arrays",
    extensions=("npy", "npz", "h5", "hdf5", "hdf"),
    recognises=lambda probe: is_npy(probe) or is_hdf5(probe) or is_npz(probe),
    open=open_arrays,
    options=("entry",),
)
