"""The names of columns, as files spell them and as people type them."""

import fnmatch
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
# HDR-T is Miltenyi's clock, and its counts of events and of volume rise with it.
_NAME_OF_A_CLOCK = re.compile(
    r"(?i)((acq|acquisition|event|elapsed)[ _.-]?)?time([ _.-]?(stamp|lsw|msw|[12]|m?s|sec))?"
    r"( ?[(\[].*)?|hdr-(t|ce|se|v)|clock"
)
_UNNAMED = re.compile(r"#?|Unnamed: \d+|__index_level_\d+__|__null_dask_index__|\.\.\.\d+")


def tidy(name: object) -> str:
    """Give a name composed accents, single spaces, and no byte-order mark."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").split())


@functools.lru_cache(maxsize=2**17)
def folded(name: str) -> str:
    """Return the form in which names that differ only in case and spacing are equal."""
    return tidy(name).casefold()


def column_names(cells: Iterable[object]) -> tuple[str, ...]:
    """Tidy a header. Columns with no name are called as pandas calls them."""
    return tuple(
        f"Unnamed: {i}" if is_unnamed(name) else name for i, name in enumerate(map(tidy, cells))
    )


def is_unnamed(name: str) -> bool:
    """Say whether a name is blank, or what pandas, Dask or R write for a column that has none."""
    return _UNNAMED.fullmatch(name) is not None


@functools.lru_cache(maxsize=2**12)
def words_of(name: str) -> str:
    """Spell a name as lower-case words, so that ImageNumber and image_number are alike."""
    return " ".join(re.findall(r"[^\W_]+", _HUMP.sub(" ", name))).casefold()


def is_name_of_a_clock(name: str) -> bool:
    """Say whether a name is what instruments call the time of acquisition."""
    return _NAME_OF_A_CLOCK.fullmatch(name.strip()) is not None


def at_the_ends(columns: Sequence[T], count: int) -> list[T]:
    """Give the first and the last few columns, which is where a wide table has its ids."""
    return list(dict.fromkeys([*columns[:count], *columns[-count:]]))


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(f"c{i + 1}" for i in range(count))


class Names:
    """Finds a column as it is spelled, or else whatever its case and spacing."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = list(names)
        self._positions = {name: i for i, name in enumerate(self.all)}
        self._folded_positions: dict[str, list[int]] = {}
        for i, name in enumerate(self.all):
            self._folded_positions.setdefault(folded(name), []).append(i)

    def extended(self, names: Iterable[str]) -> "Names":
        """Make a copy that also has those of ``names`` that are not found here."""
        new = dict.fromkeys(name for name in names if self.find(name) is None)
        return Names([*self.all, *new])

    def position(self, name: str) -> int | None:
        """Find a name's position, or return None if it is absent or could mean several."""
        if name in self._positions:
            return self._positions[name]
        alike = self._folded_positions.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def find(self, name: str) -> str | None:
        """Return a name as it is spelled here, or None."""
        position = self.position(name)
        return None if position is None else self.all[position]

    def find_all(self, names: Iterable[str]) -> list[str]:
        """List those of some names that are here, as they are spelled here."""
        return [spelling for spelling in map(self.find, names) if spelling]

    def matching(self, pattern: str) -> list[str]:
        """List the names that a name, or a pattern with * and ?, stands for."""
        exact = self.find(pattern)
        if exact is not None:
            return [exact]
        # Brackets are common in names, as in "mass [kg]", so they stand for themselves.
        escaped = folded(pattern).replace("[", "[[]")
        return [name for name in self.all if fnmatch.fnmatchcase(folded(name), escaped)]

    def split(self, entries: Sequence[str]) -> list[str]:
        """Split an option's entries at commas, unless a column has them in its name."""
        names = []
        for entry in entries:
            names += [entry] if self.find(entry) else entry.split(",")
        return [tidy(name) for name in names if name.strip()]
