"""The values that a file's path holds, which become columns of its rows."""

import unicodedata
from urllib.parse import unquote

from kmedist.errors import KeyMismatchError
from kmedist.read.formats.registry import without_extension
from kmedist.read.name_pattern import NamePattern
from kmedist.read.names import tidy

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def pattern_fields(pattern: NamePattern, path: str) -> dict[str, str]:
    """Match a pattern to as many of a path's last parts as it has, with or without extension."""
    n_parts = 1 + pattern.text.count("/")
    name = unicodedata.normalize("NFC", "/".join(path.split("/")[-n_parts:]))
    for text in (without_extension(name), name):
        fields = pattern.match(text, name)
        if fields is not None:
            return fields
    raise KeyMismatchError(
        f"The file {name!r} does not fit the name pattern {pattern.text!r}. Mend it, or give a "
        "glob."
    )


def partition_fields(relative: str) -> dict[str, str | None]:
    """The columns that folders such as ``year=2024`` stand for."""
    fields = {}
    for folder in relative.split("/")[:-1]:
        if "=" in folder[1:]:
            name, _, value = folder.partition("=")
            fields[tidy(unquote(name))] = None if value == _HIVE_NULL else unquote(value)
    return fields
