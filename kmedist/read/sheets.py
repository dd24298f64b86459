"""What every format is turned into: tables that can be read a part at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kmedist.read import limits
from kmedist.read.cells import ColumnCells


class Part:
    """Some rows of a table, which one task can read. It is sent to the worker that reads it."""

    # What messages call its table.
    name: str
    # Roughly how much reading it takes.
    n_bytes: int
    first_row: int = 0
    # Whether its format tells text from numbers.
    is_typed: bool = True

    @property
    def decimal(self) -> str | None:
        """The decimal mark of the numbers that it holds as text, if that is known."""
        return None

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        """The columns at these positions, as NumPy or Arrow arrays.

        A format with no types may parse ``numbers``, but must leave ``others`` as they are written.
        """
        raise NotImplementedError

    def head(self) -> "Part":
        """A part with enough of the first rows to tell what the columns hold."""
        return self

    def place(self, row: int) -> str:
        """Where one of its rows is, for a message."""
        return f"{self.name}, row {self.first_row + row + 1}"


@dataclass
class Sheet:
    """One table of a file, or a frame."""

    name: str
    columns: tuple[str, ...]
    parts: list[Part]
    # What its bag is named after, if it is one.
    path: str = ""
    # Columns that are features only if asked for, each with the reason.
    passive: dict[str, str] = field(default_factory=dict)
    # Further columns with one value throughout, taken from its path.
    fields: dict[str, str | None] = field(default_factory=dict)
    # Sentences for the summary.
    notes: list[str] = field(default_factory=list)
    # Warnings of what was skipped, and their code.
    doubts: list[str] = field(default_factory=list)
    doubt_code: str = "lines-skipped"
    # A second name for each column, where an instrument has its own.
    channels: tuple[str, ...] = ()
    # The columns that may hold a vector in each row.
    nested: tuple[str, ...] = ()
    # The column that numbers its bags, if the format itself divides it into bags.
    bag_column: str | None = None
    # Whether it is one bag even when it is read alone. That column may then be there too.
    is_bag: bool = False
    has_header: bool = True

    @property
    def width(self) -> int:
        """The number of columns that are not passive."""
        return len(self.columns) - len(self.passive.keys() & self.columns)


def row_ranges(n_rows: int, row_bytes: int) -> list[tuple[int, int]]:
    """The start and stop of each part, for rows of this size."""
    step = max(1, limits.PART_BYTES // max(1, row_bytes))
    return [(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
