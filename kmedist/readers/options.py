"""How to read: the arguments that all readers share, checked, and filled in from an earlier result."""

import codecs
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from kmedist.data.recipes import recipe_of
from kmedist.errors import OptionError, check_choice, check_integer, listing
from kmedist.readers.files import is_path
from kmedist.readers.names import NamePattern, folded

_LISTS = ("label", "columns", "exclude", "keep", "categorical", "na_values", "names")
_DELIMITERS = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " "}
# New data is read as the earlier data was, but need not have labels.
_REPLAYED = ("bag", "weight", "columns", "missing", "na_values", "errors", "entry", "transform")
DIALECT = ("delimiter", "decimal", "encoding", "header", "names", "row_names")


@dataclass(frozen=True)
class ReadOptions:
    """``read_bags`` documents these. ``earlier`` is the recipe of ``like``."""

    bag: str | None = None
    label: Any = None
    label_table: Any = None
    label_key: str | None = None
    group: str | None = None
    weight: str | None = None
    bag_weight: str | None = None
    name_pattern: str | None = None
    columns: Any = None
    exclude: Any = None
    keep: Any = None
    categorical: Any = None
    errors: Any = None
    missing: str | None = None
    na_values: Any = None
    transform: Any = None
    entry: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    names: Any = None
    row_names: bool = False
    earlier: Any = None

    @classmethod
    def of(cls, like: Any = None, **given: Any) -> Self:
        known = [each.name for each in fields(cls) if each.name != "earlier"]
        if unknown := given.keys() - set(known):
            raise OptionError(
                f"There is no option {listing(sorted(unknown))}. The options are {listing(known, 30)}."
            )
        given["row_names"] = given.get("row_names") or None
        given = {name: value for name, value in given.items() if value is not None}
        earlier = _earlier_recipe(like)
        replayed = {
            name: earlier[name] for name in (*_REPLAYED, *DIALECT) if earlier.get(name) is not None
        }
        # The decimal mark only settles files that leave it open, so sniffing takes it from ``earlier``.
        replayed.pop("decimal", None)
        if (pattern := earlier.get("name_pattern")) and earlier.get("bag") in NamePattern(
            pattern
        ).fields:
            replayed["name_pattern"] = pattern
        return cls(**replayed | given, earlier=earlier)._checked()

    def _checked(self) -> Self:
        changes: dict[str, Any] = {}
        for name in _LISTS:
            if (value := getattr(self, name)) is not None:
                listed = (
                    [value] if isinstance(value, str) or not hasattr(value, "__iter__") else value
                )
                changes[name] = [str(each) for each in listed]
        for name in ("na_values", "names"):
            if name in changes and isinstance(getattr(self, name), str):
                changes[name] = [each.strip() for each in getattr(self, name).split(",")]
        for name in ("bag", "label_key", "group", "weight", "bag_weight", "name_pattern", "entry"):
            if not isinstance(value := getattr(self, name), str | int | None):
                raise OptionError(f"{name} takes one name, not {value!r:.60}.")
            changes[name] = None if value is None else str(value)
        if self.missing is not None:
            check_choice("missing", self.missing, ("refuse", "drop", "impute"))
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.delimiter is not None:
            mark = changes["delimiter"] = _DELIMITERS.get(
                str(self.delimiter).lower(), str(self.delimiter)
            )
            if len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0':
                raise OptionError(
                    f"delimiter is one ASCII character, 'tab' or 'whitespace', not {self.delimiter!r}."
                )
        if self.header is not None:
            is_text = isinstance(self.header, str) and self.header.isdecimal()
            line = int(self.header) if is_text or self.header is False else self.header
            changes["header"] = check_integer("header, the header's line or 0 for none,", line, 0)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                changes["encoding"] = codecs.lookup(self.encoding).name
            except (LookupError, TypeError):
                raise OptionError(
                    f"There is no encoding {self.encoding!r}. Try utf-8, cp1252 or shift_jis."
                ) from None
        if self.label_table is None and self.label_key is not None:
            raise OptionError(
                "label_key (--label-key) needs a label table. Give one, or leave the key out."
            )
        changes |= {
            "errors": _pairs("errors", self.errors),
            "transform": _pairs("transform", self.transform, "*"),
        }
        return replace(self, **changes)

    @property
    def hints(self) -> frozenset[str]:
        """Names that the header is expected to have."""
        single = (self.bag, self.group, self.weight, self.bag_weight, self.label_key)
        listed = (
            *(self.label or ()),
            *(self.columns or ())[:100],
            *(self.errors or ()),
            *filter(None, single),
        )
        return frozenset(
            folded(name) for each in listed for name in (each, *each.split(",")) if name.strip()
        )

    @property
    def label_files(self) -> list[str]:
        """Label tables often lie among the data files."""
        own = (
            [posixpath.basename(str(self.label_table).replace("\\", "/"))]
            if is_path(self.label_table)
            else []
        )
        return own or list(self.earlier.get("label_files", []))


def _pairs(name: str, given: Any, default_key: str | None = None) -> dict[str, str] | None:
    """A mapping, from one or from text such as "a=b,c=d". In "a,b=c", both a and b map to c."""
    if given is None or isinstance(given, Mapping):
        return None if given is None else {str(key): str(value) for key, value in given.items()}
    pairs: dict[str, str] = {}
    for text in [given] if isinstance(given, str) or not hasattr(given, "__iter__") else given:
        keys: list[str] = []
        for item in str(text).replace(":cofactor=", ":").split(","):
            key, is_pair, value = item.rpartition("=")
            if is_pair:
                pairs |= dict.fromkeys([*keys, key], value)
            keys = [] if is_pair else [*keys, item]
        if keys and (default_key is None or len(keys) > 1):
            raise OptionError(f"{name} takes pairs such as COLUMN=OTHER, not {text!r}.")
        pairs |= {str(default_key): keys[0]} if keys else {}
    return pairs


def _earlier_recipe(like: Any) -> dict[str, Any]:
    """How an earlier result's files were read; or, if it was not read from files, its columns."""
    if like is None:
        return {}
    space = getattr(like, "space_", like)
    if not hasattr(space, "columns") or not (hasattr(like, "recipe") or hasattr(like, "recipe_")):
        raise OptionError(
            f"like= takes data, a result or a fitted model, not {like!r:.60}. Open a store with load."
        )
    return dict(recipe_of(like) or {}) or {"columns": space.columns and list(space.columns)}
