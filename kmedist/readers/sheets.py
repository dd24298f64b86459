"""What every format is turned into: tables that can be read a part at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from kmedist.errors import OptionError
from kmedist.readers import limits


class Part:
    """Some rows of a table, which one task can read. ``n_bytes`` is roughly how much that is."""

    name: str
    n_bytes: int
    first_row: int = 0
    decimal: str | None = None

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, Any]:
        """NumPy or Arrow columns by position. A format with no types may parse ``numbers``, but not ``others``."""
        raise NotImplementedError

    def head(self) -> "Part":
        """Enough rows to judge the columns by."""
        return self

    def place(self, row: int) -> str:
        """Where one of its rows is, for a message."""
        return f"{self.name}, row {self.first_row + row + 1}"


@dataclass
class Sheet:
    """One table. ``path`` is what its bag is named after, if it is one.

    ``passive`` columns are features only if asked for, and each has its reason. ``fields`` are further
    columns with one value throughout.
    """

    name: str
    columns: tuple[str, ...]
    parts: list[Part]
    path: str = ""
    passive: dict[str, str] = field(default_factory=dict)
    fields: dict[str, str | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    bag_column: str | None = None
    is_bag: bool = False
    has_header: bool = True

    @property
    def width(self) -> int:
        """Without the passive columns."""
        return len(self.columns) - len(self.passive.keys() & self.columns)


def row_ranges(n_rows: int, row_bytes: int) -> list[tuple[int, int]]:
    step = max(1, limits.PART_BYTES // max(1, row_bytes))
    return [(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def extra(module: str, name: str) -> Any:
    """Import a package that only some formats need."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise OptionError(
            f"Reading this format needs {package}, here and on every worker. Install it with `pip install {package}`, "
            f"or with `pip install '.[{name}]'` in kmedist's folder."
        ) from error
