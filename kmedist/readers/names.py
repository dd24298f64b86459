"""Names: of columns as people type them, and the fields in files' names."""

import fnmatch
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from kmedist.errors import DataError, OptionError
from kmedist.readers.files import without_extension

_UNNAMED = re.compile(r"#?|Unnamed: \d+|__index_level_\d+__|__null_dask_index__|\.\.\.\d+")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::((?:[^{}]|\{[^{}]*\})+))?\}|\*")


def tidy(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").split())


@functools.lru_cache(maxsize=2**17)
def folded(name: str) -> str:
    return tidy(name).casefold()


def column_names(cells: Iterable[object]) -> tuple[str, ...]:
    """Columns with no name of their own are called as pandas calls them."""
    return tuple(
        f"Unnamed: {i}" if is_unnamed(name) else name for i, name in enumerate(map(tidy, cells))
    )


def is_unnamed(name: str) -> bool:
    return _UNNAMED.fullmatch(name) is not None


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(f"c{i + 1}" for i in range(count))


class Names:
    """Finds a column as it is spelled, or else whatever its case and spacing."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = list(names)
        self._positions = {name: i for i, name in enumerate(self.all)}
        self._loose: dict[str, list[int]] = {}
        for i, name in enumerate(self.all):
            self._loose.setdefault(folded(name), []).append(i)

    def position(self, name: str) -> int | None:
        if name in self._positions:
            return self._positions[name]
        alike = self._loose.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def find(self, name: str) -> str | None:
        return None if (position := self.position(name)) is None else self.all[position]

    def matching(self, pattern: str) -> list[str]:
        """A name, a pattern with * and ?, or several of either with commas between."""
        if (found := self.find(pattern)) is not None:
            return [found]
        # Brackets are common in names, as in "mass [kg]", so they stand for themselves.
        escaped = folded(pattern).replace("[", "[[]")
        return [name for name in self.all if fnmatch.fnmatchcase(folded(name), escaped)]

    def split(self, listed: Sequence[str]) -> list[str]:
        """Commas separate names, unless a column has them in its own."""
        return [
            tidy(name)
            for each in listed
            for name in ([each] if self.find(each) else each.split(","))
            if name.strip()
        ]


class NamePattern:
    """Such as ``{person}_{replicate}``. A field may give a regular expression, as in ``{well:[A-H]\\d+}``."""

    def __init__(self, pattern: str) -> None:
        self.text = pattern
        try:
            self._lazy, self._greedy = (
                re.compile(self._expression(repeat)) for repeat in ("+?", "+")
            )
        except re.error as error:
            raise OptionError(f"The name pattern {pattern!r} is not valid: {error}.") from None
        self.fields = list(self._lazy.groupindex)
        if not self.fields:
            raise OptionError(
                f"The name pattern {pattern!r} has no field. Write one such as '{{person}}_{{visit}}'."
            )

    def _expression(self, repeat: str) -> str:
        parts, end = list[str](), 0
        for found in _PLACEHOLDER.finditer(self.text):
            field = f"(?P<{found[1]}>{found[2] or '[^/]' + repeat})" if found[1] else "[^/]*"
            parts, end = [*parts, re.escape(self.text[end : found.start()]), field], found.end()
        return "".join(parts) + re.escape(self.text[end:])

    def parse(self, path: str) -> dict[str, str]:
        """The pattern covers as many of the path's last parts as it has itself, with or without the extension."""
        name = unicodedata.normalize("NFC", "/".join(path.split("/")[-1 - self.text.count("/") :]))
        for text in (without_extension(name), name):
            if (lazy := self._lazy.fullmatch(text)) and (greedy := self._greedy.fullmatch(text)):
                if lazy.groupdict() != greedy.groupdict():
                    raise DataError(
                        f"{name!r} fits the name pattern {self.text!r} in two ways: {lazy.groupdict()} and "
                        f"{greedy.groupdict()}. Say what a field may hold, as in {{{self.fields[-1]}:[^_]+}}."
                    )
                return lazy.groupdict()
        raise DataError(
            f"The file {name!r} does not fit the name pattern {self.text!r}. Mend it, or give a glob."
        )


def partition_fields(relative: str) -> dict[str, str | None]:
    """The columns that folders such as ``year=2024`` stand for."""
    pairs = (folder.split("=", 1) for folder in relative.split("/")[:-1] if "=" in folder[1:])
    return {
        tidy(unquote(k)): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v)
        for k, v in pairs
    }
