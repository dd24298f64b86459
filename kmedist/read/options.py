"""How to read: the arguments that all readers share, checked, and filled in from earlier data."""

import codecs
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self, cast

from kmedist.data import Collection, Distributions
from kmedist.data.recipes import FILLING, NO_GROUP, Recipe, recipe_of
from kmedist.errors import OptionError, check_choice, check_integer, listing
from kmedist.read.aggregates import AGGREGATES
from kmedist.read.cells import DeclaredType
from kmedist.read.files import is_path
from kmedist.read.names import folded

if TYPE_CHECKING:
    from kmedist.read.frames import TableSource

DIALECT_OPTIONS = ("delimiter", "decimal", "encoding", "header", "names", "row_names")
_LISTS = ("label", "columns", "exclude", "keep", "categorical", "na_values", "names")
_SINGLE_NAMES = (
    "bag",
    "window",
    "label_key",
    "group",
    "weight",
    "bag_weight",
    "name_pattern",
    "entry",
)
_DELIMITER_WORDS = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " "}
# New data is read as the earlier data was, but need not have labels. The decimal mark only settles
# files that leave it open, so sniffing takes that from ``earlier``.
_REPLAYED = (
    *("bag", "weight", "columns", "missing", "na_values", "errors", "entry", "transform"),
    *("delimiter", "encoding", "header", "names", "row_names"),
    *("window", "label_from", "dates", "compensate"),
)
_INTERNAL = (
    "earlier",
    "carried",
    "is_compared",
    "scan_text",
    "earlier_kinds",
    "earlier_classes",
    "finds_groups",
)


@dataclass(frozen=True)
class ReadOptions:
    """The checked arguments of a reader, which ``read_bags`` documents. ``of`` makes them."""

    bag: str | None = None
    window: str | None = None
    label: list[str] | None = None
    label_from: str | None = None
    label_table: "TableSource | None" = None
    label_key: str | None = None
    group: str | None = None
    weight: str | None = None
    bag_weight: str | None = None
    name_pattern: str | None = None
    columns: list[str] | None = None
    exclude: list[str] | None = None
    keep: list[str] | None = None
    categorical: list[str] | None = None
    # Each name or pattern's format, which may be empty.
    dates: dict[str, str] | None = None
    errors: dict[str, str] | None = None
    missing: str | None = None
    na_values: list[str] | None = None
    transform: dict[str, str] | None = None
    compensate: bool | None = None
    entry: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    names: list[str] | None = None
    row_names: bool = False
    # The recipe of ``like``.
    earlier: Recipe = field(default_factory=lambda: Recipe())
    # Columns for ``meta``, taken wherever they are found with one value for each bag.
    carried: tuple[str, ...] = ()
    # Set by ``for_comparing``.
    is_compared: bool = False
    # Whether to cut text by reading it through, as line breaks within quotes need.
    scan_text: bool = False
    # By folded name, NumPy's kind of the labels, kept columns and meta of ``like``.
    earlier_kinds: dict[str, str] = field(default_factory=dict)
    # The classes of ``like`` that are text, whose spelling new labels take.
    earlier_classes: tuple[str, ...] = ()
    # False if the user gave ``group="none"``, here or for the earlier data.
    finds_groups: bool = True

    @classmethod
    def from_arguments(cls, like: object = None, **arguments: Any) -> Self:
        """Check a user's arguments, and take those that are left out from ``like``."""
        known = [option.name for option in fields(cls) if option.name not in _INTERNAL]
        unknown = sorted(arguments.keys() - set(known))
        if unknown:
            raise OptionError(
                f"There is no option {listing(unknown)}. The options are {listing(known, 30)}."
            )
        for name in ("row_names", "compensate"):
            if not arguments.get(name):
                arguments.pop(name, None)
        earlier = _earlier_recipe(like)
        values = _replayed(earlier)
        values |= {name: value for name, value in arguments.items() if value is not None}
        checked = _checked(values)
        kinds = _earlier_kinds(like, checked.get("label") or earlier.get("label") or [])
        checked["finds_groups"] = NO_GROUP not in (checked.get("group"), earlier.get("subject"))
        if checked.get("group") == NO_GROUP:
            del checked["group"]
        checked["earlier_classes"] = _earlier_classes(like)
        return cls(**checked, earlier=earlier, carried=carried_for(like), earlier_kinds=kinds)

    def type_of(self, name: str, declared: DeclaredType) -> DeclaredType:
        """A column's declared type, unless earlier data has it otherwise and the two must agree."""
        agreeing = {"boolean": "b", "text": "OUT", None: ""}[declared]
        return declared if self.earlier_kinds.get(folded(name), agreeing) in agreeing else None

    def carrying(self, names: Iterable[str]) -> Self:
        """The same options with more ``carried`` columns."""
        return replace(self, carried=(*self.carried, *names))

    def for_comparing(self) -> Self:
        """The same options for data in which a gap, or a new word, is itself a finding.

        Gaps are marked with ``GAP``, unless they are to be dropped or refused. Text keeps its own
        categories, may have more of them, and is used even if it is constant or mostly blank.
        """
        is_settled = self.missing == "drop" or (
            self.missing == "refuse" and self.is_newly_given("missing")
        )
        return replace(self, is_compared=True, missing=self.missing if is_settled else "impute")

    def is_newly_given(self, name: str) -> bool:
        """Whether an option has a value that does not just repeat the earlier data's."""
        return getattr(self, name) not in (None, self.earlier.get(name))

    @property
    def hints(self) -> frozenset[str]:
        """The names, folded, that the header is expected to have."""
        singles = (self.bag, self.group, self.weight, self.bag_weight, self.label_key)
        entries = [name for name in singles if name]
        entries += self.label or []
        entries += (self.columns or [])[:100]
        entries += self.errors or {}
        entries += self.dates or {}
        names = (name for entry in entries for name in (entry, *entry.split(",")))
        return frozenset(folded(name) for name in names if name.strip())

    @property
    def label_files(self) -> list[str]:
        """The base names of label tables, which often lie among the data files."""
        if is_path(self.label_table):
            return [posixpath.basename(str(self.label_table).replace("\\", "/"))]
        return list(self.earlier.get("label_files", []))


def carried_for(like: object) -> tuple[str, ...]:
    """The columns that a fitted SMM needs of new bags, or can be judged by."""
    if not hasattr(like, "novelty"):
        return ()
    recipe = recipe_of(like) or {}
    labels = [name for listed in recipe.get("label") or () for name in (listed, *listed.split(","))]
    key_field = (recipe.get("label_key") or "").partition("=")[0]
    names = [*getattr(like, "covariate_columns_", ()), *labels, recipe.get("group"), key_field]
    return tuple(dict.fromkeys(name for name in names if name))


def _earlier_kinds(like: object, label_names: list[str]) -> dict[str, str]:
    columns: dict[str, Any] = {}
    labels = getattr(like, "classes_", None)
    if isinstance(like, Distributions):
        columns = {name: like.points.arrays[f"kept_{i}"] for i, name in enumerate(like.points.kept)}
    if isinstance(like, Collection):
        columns.update(like.meta.items())
        labels = like.labels
    if labels is not None:
        columns |= dict.fromkeys(label_names, labels)
    return {folded(name): values.dtype.kind for name, values in columns.items()}


def _earlier_classes(like: object) -> tuple[str, ...]:
    labels = like.labels if isinstance(like, Collection) else getattr(like, "classes_", None)
    if labels is None or labels.dtype.kind not in "OU":
        return ()
    return tuple(
        label for label in dict.fromkeys(labels.ravel().tolist()) if isinstance(label, str)
    )


def _earlier_recipe(like: object) -> Recipe:
    """How an earlier result's files were read; or, if it was not read from files, its columns."""
    if like is None:
        return {}
    space: Any = getattr(like, "space_", like)
    if not hasattr(space, "columns") or not (hasattr(like, "recipe") or hasattr(like, "recipe_")):
        raise OptionError(
            f"like= takes data, a result or a fitted model, not {like!r:.60}. Open a store with "
            "load."
        )
    recipe = recipe_of(like)
    if recipe:
        return recipe.copy()
    return cast(Recipe, {"columns": None if space.columns is None else list(space.columns)})


def _replayed(earlier: Recipe) -> dict[str, Any]:
    """The options that carry over from earlier data."""
    from kmedist.read.bag_names import NamePattern

    values = {name: earlier.get(name) for name in _REPLAYED if earlier.get(name) is not None}
    pattern = earlier.get("name_pattern")
    if pattern and set((earlier.get("bag") or "").split(",")) & set(NamePattern(pattern).fields):
        values["name_pattern"] = pattern
    return values


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    """The options that have a value, each in its one form."""
    values = dict(values)
    if isinstance(values.get("bag"), list | tuple) and values["bag"]:
        values["bag"] = ",".join(_entries(values["bag"]))
    for name in _LISTS:
        if name in values:
            values[name] = _as_list(name, values[name])
    for name in _SINGLE_NAMES:
        if name in values:
            if not isinstance(values[name], str | int):
                raise OptionError(f"{name} takes one name, not {values[name]!r:.60}.")
            values[name] = str(values[name])
    if "missing" in values:
        check_choice("missing", values["missing"], ("refuse", "drop", *FILLING))
    if "label_from" in values:
        check_choice("label_from", values["label_from"], AGGREGATES)
    if "dates" in values:
        values["dates"] = _as_formats(values["dates"]) or None
    if "decimal" in values:
        check_choice("decimal", values["decimal"], (".", ","))
    if "delimiter" in values:
        values["delimiter"] = _checked_delimiter(values["delimiter"])
    if "header" in values:
        values["header"] = _checked_header(values["header"])
    if "encoding" in values:
        values["encoding"] = _checked_encoding(values["encoding"])
    if "label_key" in values and "label_table" not in values:
        raise OptionError(
            "label_key (--label-key) needs a label table. Give one, or leave the key out."
        )
    if "errors" in values:
        values["errors"] = _as_pairs("errors", values["errors"])
    if "transform" in values:
        values["transform"] = _as_pairs("transform", values["transform"], default_key="*")
    return values


def _entries(value: object) -> list[str]:
    """One value or several, as a list of text."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [str(value)]
    return [str(entry) for entry in value]


def _as_list(name: str, value: object) -> list[str]:
    # The other lists name columns, whose commas only the header can tell from separators.
    if name in ("na_values", "names") and isinstance(value, str):
        return [entry.strip() for entry in value.split(",")]
    return _entries(value)


def _as_formats(value: object) -> dict[str, str]:
    """Each column's format, from a mapping, or from text such as "a,b" or "a=%d/%m/%Y"."""
    if isinstance(value, Mapping):
        return {str(name): str(form or "") for name, form in value.items()}
    return {name: form for name, _, form in (entry.partition("=") for entry in _entries(value))}


def _checked_delimiter(delimiter: str) -> str:
    mark = _DELIMITER_WORDS.get(str(delimiter).lower(), str(delimiter))
    if len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0':
        raise OptionError(
            f"delimiter is one ASCII character, 'tab' or 'whitespace', not {delimiter!r}."
        )
    return mark


def _checked_header(header: int | str) -> int:
    if header is False or (isinstance(header, str) and header.isdecimal()):
        header = int(header)
    return check_integer("header, the header's line or 0 for none,", header, 0)


def _checked_encoding(encoding: str) -> str:
    try:
        # This refuses codecs that are not for text, such as base64.
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise OptionError(
            f"There is no encoding {encoding!r}. Try utf-8, cp1252 or shift_jis."
        ) from None


def _as_pairs(name: str, value: object, default_key: str | None = None) -> dict[str, str]:
    """A mapping, from one or from text such as "a=b,c=d".

    In "a,b=c", both a and b map to c. A value that stands alone goes under ``default_key``.
    """
    if isinstance(value, Mapping):
        return {str(key): str(target) for key, target in value.items()}
    pairs: dict[str, str] = {}
    for text in _entries(value):
        waiting: list[str] = []
        for item in text.replace(":cofactor=", ":").split(","):
            if "=" in item:
                key, _, target = item.rpartition("=")
                pairs |= dict.fromkeys([*waiting, key], target)
                waiting = []
            else:
                waiting.append(item)
        if len(waiting) == 1 and default_key is not None:
            pairs[default_key] = waiting[0]
        elif waiting:
            raise OptionError(f"{name} takes pairs such as COLUMN=OTHER, not {text!r}.")
    return pairs
