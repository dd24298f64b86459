"""What every format is opened as: tables whose parts can be read apart, as Arrow batches.

Opening reads as little as it can. The parts are sent to the workers, which read the rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed, delayed

# The rows that ``Part.head`` aims at.
HEAD_ROWS = 500


@dataclass(frozen=True)
class FormatOptions:
    """The reading options that concern how files are opened. ``read_bags`` documents them."""

    entry: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    names: Sequence[str] | None = None
    row_names: bool = False
    compensate: bool | None = None
    # The names of the options above that the user gave, and that ``like`` did not supply.
    given: frozenset[str] = frozenset()
    # Folded names that the header is expected to have.
    hints: frozenset[str] = frozenset()
    # The entries of the options that choose columns.
    mentioned: Sequence[str] = ()
    # The recipe of ``like``.
    earlier: Mapping[str, Any] = field(default_factory=dict)


class Part(ABC):
    """Consecutive rows of a table, which one task can read."""

    # What messages call its table.
    name: str
    # Roughly how much memory its values take.
    n_bytes: int
    first_row: int = 0

    @property
    def decimal(self) -> str | None:
        """The decimal mark of the numbers that it holds as text, if that is known."""
        return None

    @abstractmethod
    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        """Read the columns at the given distinct positions, in that order.

        The batch has the types that ``arrow_column`` gives, and its fields' names mean nothing.
        A format without types gives text as it is written, but may give the columns in ``numbers``
        as floats, if all their fields are numbers or missing.
        """

    def read_matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        """Read some of the table's ``matrix_columns`` as an array of shape (rows, columns).

        For wide data that is much faster than a batch. Return None if any column is another one.
        """
        return None

    def head(self) -> "Part":
        """Return a part with enough of the first rows to tell what the columns hold."""
        return self

    def place(self, row: int) -> str:
        """Say, for a message, where the row with this position in the part is."""
        return f"{self.name}, row {self.first_row + row + 1}"


@dataclass
class LazyPart(Part):
    """A block of a Dask collection. ``to_part`` makes a readable part of the computed block.

    A task should take ``block`` as an input, and call ``to_part`` itself. The methods here start
    a job of their own, so they are for the client.
    """

    name: str
    n_bytes: int
    block: Delayed
    to_part: Callable[[Any], Part]

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        return self.to_part(self.block.compute()).read_batch(columns, numbers)

    def head(self) -> Part:
        return delayed(self.to_part, pure=False)(self.block).head().compute()


@dataclass
class RawTable:
    """One table of a file, or a frame, before its rows are read."""

    name: str
    columns: tuple[str, ...]
    # Empty if it has no rows.
    parts: list[Part]
    # Whether its format has types, which are then believed. Those of text files are inferred.
    is_typed: bool = True
    # The columns of a typed table whose values have mixed types, so that they come as text.
    untyped: frozenset[str] = frozenset()
    # The columns that are measurements only if they are asked for, each with the reason.
    ignored: dict[str, str] = field(default_factory=dict)
    # The positions of the columns that ``Part.read_matrix`` can read.
    matrix_columns: range = range(0)
    # Whether that matrix is stored as a sparse one.
    is_sparse: bool = False
    # The columns that may hold a vector in each row.
    nested: tuple[str, ...] = ()
    # The detector's name for each column, where an instrument has names of its own.
    channels: tuple[str, ...] = ()
    has_header: bool = True
    # The column that numbers its bags, if the format itself divides it into bags.
    bag_column: str | None = None
    # Whether it is one bag even when it is read alone.
    is_bag: bool = False
    # What its bag is named after. A format sets it only to tell a file's several tables apart,
    # and ``open_files`` puts the file's path before that.
    path: str = ""
    # Its file's URL, followed by its place within the file. Name patterns are matched to this.
    full_path: str = ""
    # Further columns with one value throughout, taken from its path.
    fields: dict[str, str | None] = field(default_factory=dict)
    # Whether it is a piece of a larger table, so that no bag is lost if it has no rows.
    may_be_empty: bool = False
    # What its column of times was called, before that took the name that the first table has.
    own_time: str | None = None
    # Entries for the recipe, by which later files are opened in the same way.
    recorded: dict[str, bool] = field(default_factory=dict)
    # Sentences for the summary.
    notes: list[str] = field(default_factory=list)
    # Each warning's code and message. They are issued on the client, where the user sees them.
    warnings: list[tuple[str, str]] = field(default_factory=list)

    @property
    def width(self) -> int:
        """The number of columns that are not ignored."""
        return len(self.columns) - len(self.ignored.keys() & self.columns)

    def has_type(self, column: str) -> bool:
        """Say whether the type in which a column is read can be believed."""
        return self.is_typed and column not in self.untyped

    def rename_columns(self, new_names: Mapping[str, str]) -> None:
        """Give the columns that are keys of ``new_names`` their new names."""

        def renamed(name: str) -> str:
            return new_names.get(name, name)

        self.columns = tuple(map(renamed, self.columns))
        self.untyped = frozenset(map(renamed, self.untyped))
        self.ignored = {renamed(name): reason for name, reason in self.ignored.items()}
        self.nested = tuple(map(renamed, self.nested))
