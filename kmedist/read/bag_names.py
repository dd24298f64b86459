"""What the names of files and bags say, and when two names mean one bag.

A name pattern and the folders of a partitioned table give *fields*, which become columns.
``IdMatcher`` finds the bag that a label table means by ``slide0.svs``, ``P07`` or ``7.0``.
"""

import posixpath
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import unquote

import numpy as np
import pandas as pd

from kmedist.data.spelling import fold_spelling, without_zero_fraction
from kmedist.errors import DataError, OptionError, listing
from kmedist.read.formats.registry import without_extension
from kmedist.read.names import Names, tidy

if TYPE_CHECKING:
    from kmedist.read.options import ReadOptions

# Reduces an id to what two spellings of it have in common.
_Form: TypeAlias = Callable[[str], str]

_PLACEHOLDER = re.compile(r"\{(\w+)(?::((?:[^{}]|\{[^{}]*\})+))?\}|\*")
_MAX_NARROWED_FIELDS = 4
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# The extension of any kind of file. The 001 of tube.001 has no letter, so it is part of the name.
_ANY_EXTENSION = re.compile(r"(?i)(?<=[^/.])(\.ome)?\.(?=\d*[a-z])[a-z\d]{1,6}$")


class NamePattern:
    """A pattern such as ``{person}_{replicate}``, which names the fields in files' names.

    A field may give a regular expression, as in ``{well:[A-H]\\d+}``, and ``*`` is any text. A
    pattern with slashes reaches into the folders above the file.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._lazy = self._compile("+?")
            self._greedy = self._compile("+")
        except re.error as error:
            raise OptionError(f"The name pattern {text!r} is not valid: {error}.") from None
        self.fields = list(self._lazy.groupindex)
        if not self.fields:
            raise OptionError(
                f"The name pattern {text!r} has no field. Write one such as '{{person}}_{{visit}}'."
            )

    def fields_in(self, path: str) -> dict[str, str]:
        """Return each field's value in a path, or refuse one that fits in no way or in two."""
        for name in self._names_in(path):
            lazy, greedy = self._readings(name)
            if lazy and lazy == greedy:
                return lazy
            if lazy:
                raise DataError(
                    f"{name!r} fits the name pattern {self.text!r} in two ways: {lazy} and "
                    f"{greedy}. Say what the fields may hold, {self._narrower_example(name)}."
                )
        raise DataError(
            f"The file {name!r} does not fit the name pattern {self.text!r}. Mend it, or give a "
            "glob."
        )

    def fits(self, path: str) -> bool:
        """Say whether a path fits the pattern in at least one way."""
        return any(map(self._lazy.fullmatch, self._names_in(path)))

    def _names_in(self, path: str) -> tuple[str, str]:
        """Cut a path to as many parts as the pattern has, without and with its extension."""
        n_parts = 1 + _PLACEHOLDER.sub("", self.text).count("/")
        name = unicodedata.normalize("NFC", "/".join(path.split("/")[-n_parts:]))
        return without_extension(name), name

    def _compile(self, repeat: str) -> re.Pattern[str]:
        """Translate to a regular expression, in which a plain field has this quantifier."""
        pieces = []
        position = 0
        for placeholder in _PLACEHOLDER.finditer(self.text):
            pieces.append(re.escape(self.text[position : placeholder.start()]))
            field, expression = placeholder.groups()
            pieces.append(f"(?P<{field}>{expression or '[^/]' + repeat})" if field else "[^/]*")
            position = placeholder.end()
        pieces.append(re.escape(self.text[position:]))
        return re.compile("".join(pieces))

    def _readings(self, name: str) -> list[dict[str, str]]:
        """Read the fields with each as short as it can be, and as long. Empty means no fit."""
        matches = (form.fullmatch(name) for form in (self._lazy, self._greedy))
        return [match.groupdict() if match else {} for match in matches]

    def _narrower_example(self, name: str) -> str:
        """Suggest a pattern that fits in one way, because its last fields hold no separator."""
        separators = sorted(set(_PLACEHOLDER.sub("", self.text)) - set(string.ascii_letters))
        narrow = f"[^{re.escape(''.join(separators))}]+" if separators else r"\d+"
        for count in range(1, min(len(self.fields), _MAX_NARROWED_FIELDS) + 1):
            for fields in combinations(self.fields[::-1], count):
                text = self.text
                for field in fields:
                    text = text.replace(f"{{{field}}}", f"{{{field}:{narrow}}}")
                lazy, greedy = NamePattern(text)._readings(name)
                if lazy and lazy == greedy:
                    return f"as in '{text}'"
        return r"as {well:[A-H]\d\d} does"


def name_pattern_for(
    options: "ReadOptions", paths: Sequence[str], column_names: Names
) -> NamePattern | None:
    """Choose the pattern by which to read these paths, whose tables have ``column_names``.

    It is the user's. Otherwise it is that of the model or the earlier data, if the new files are
    named in the same way, and a label table or a carried column may need its fields.
    """
    if options.name_pattern:
        pattern = NamePattern(options.name_pattern)
        clashes = [field for field in pattern.fields if column_names.find(field)]
        if clashes:
            raise OptionError(
                f"{listing(clashes)} is both a column and a field of the name pattern. Rename the "
                "field."
            )
        return pattern
    earlier_text = options.earlier.get("name_pattern")
    if not earlier_text:
        return None
    pattern = NamePattern(earlier_text)
    is_needed = options.label_table is not None or Names(pattern.fields).find_all(options.carried)
    if not is_needed or column_names.find_all(pattern.fields):
        return None
    return pattern if all(map(pattern.fits, paths)) else None


def partition_fields(relative: str) -> dict[str, str | None]:
    """Return the columns that the folders of a path such as ``year=2024/a.csv`` stand for."""
    fields = {}
    for folder in relative.split("/")[:-1]:
        if "=" in folder[1:]:
            name, _, value = folder.partition("=")
            fields[tidy(unquote(name))] = None if value == _HIVE_NULL else unquote(value)
    return fields


def file_key(path: str) -> str:
    """Reduce a path to its base name, folded and with no extension of any kind."""
    return fold_spelling(_ANY_EXTENSION.sub("", posixpath.basename(_stem(path))))


class IdMatcher:
    """Finds which of some distinct ``ids`` each entry of another list means.

    An entry that equals an id means that id. The rest are compared in ever looser forms, each only
    if it keeps the ids apart: 7.0 is 7, and case and spacing do not count. Nor do the folders and
    the extensions of files. But 007 is not 7.
    """

    def __init__(self, ids: np.ndarray, are_files: bool) -> None:
        self.ids = ids
        self._are_files = are_files
        self._index = pd.Index(ids)
        self._indexes: dict[_Form, pd.Index] = {}

    def positions(self, entries: np.ndarray, exactly: bool = False) -> np.ndarray:
        """Return the position in ``ids`` of each of (n,) entries, or −1. None is a blank."""
        codes, distinct = pd.factorize(entries)
        positions = self._index.get_indexer(distinct)
        for id_form, entry_form in () if exactly else self._forms(distinct, positions):
            unmatched = np.flatnonzero(positions < 0)
            if not len(unmatched) or count_matched(positions) == len(self.ids):
                break
            if id_form not in self._indexes:
                self._indexes[id_form] = pd.Index([id_form(name) for name in self.ids])
            index = self._indexes[id_form]
            if index.is_unique:
                found = index.get_indexer([entry_form(entry) for entry in distinct[unmatched]])
                # An id that has its entry already is not given a second, less exact one.
                positions[unmatched] = np.where(np.isin(found, positions), -1, found)
        return np.append(positions, -1)[codes]

    @cached_property
    def _have_extensions(self) -> bool:
        return _all_have_extensions(self.ids)

    def _forms(self, entries: np.ndarray, exact: np.ndarray) -> Iterator[tuple[_Form, _Form]]:
        """Yield the pairs of forms in which to compare ids and entries, the strictest first."""
        yield without_zero_fraction, without_zero_fraction
        # The ids in a column may be files' names too, if that is what keeps all from matching.
        are_files = self._are_files or (
            (exact < 0).all() and (self._have_extensions or _all_have_extensions(entries))
        )
        if not are_files:
            yield fold_spelling, fold_spelling
            return
        yield _stem, _stem
        yield _base_stem, _base_stem
        # An ending that both sides have tells bags apart, as in p1.pre and p1.post.
        shared = _extensions(self.ids) & _extensions(entries)

        def bare(name: str) -> str:
            return _ANY_EXTENSION.sub(lambda end: end[0] * (end[0].lower() in shared), _stem(name))

        def bare_base(name: str) -> str:
            return fold_spelling(posixpath.basename(bare(name)))

        def folded_base(name: str) -> str:
            return fold_spelling(_base_stem(name))

        # Each side is tried alone first, since a name may have a dot of its own.
        yield from ((_stem, bare), (bare, _stem), (bare, bare))
        yield from ((folded_base, bare_base), (bare_base, folded_base), (bare_base, bare_base))


def count_matched(positions: np.ndarray) -> int:
    """Count the distinct ids that the ``positions`` of an ``IdMatcher`` point to."""
    return int(np.count_nonzero(np.bincount(positions[positions >= 0])))


def _stem(path: str) -> str:
    """Drop the extension of a format that can be read, and write folders with slashes."""
    return tidy(without_extension(path.replace("\\", "/").removeprefix("./")))


def _base_stem(path: str) -> str:
    return posixpath.basename(_stem(path))


def _extensions(names: Iterable[str]) -> set[str]:
    """Collect the endings that remain once the extensions of readable formats are gone."""
    matches = (_ANY_EXTENSION.search(_stem(name)) for name in names)
    return {match[0].lower() for match in matches if match}


def _all_have_extensions(names: Iterable[str]) -> bool:
    return all(map(_ANY_EXTENSION.search, names))
