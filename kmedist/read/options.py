"""The options of reading: one record that is the flags, the arguments and what a recipe stores.

To add an option, add a field to ``ReadOptions``. Its ``Option`` says how the command shows it, how
it is checked, and whether recipes store it and ``like=`` repeats it.

``kmedist --help`` imports this module, so it imports nothing heavy at the top.
"""

# The calls in the fields of ReadOptions give dataclasses.field.
# ruff: noqa: RUF009

import codecs
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, cast

from kmedist.errors import OptionError, check_choice, check_integer, listing
from kmedist.read.names import folded

if TYPE_CHECKING:
    from kmedist.data.preprocessing import Preprocessor
    from kmedist.data.recipes import Recipe
    from kmedist.read.formats.frames import TableSource
    from kmedist.read.raw_table import FormatOptions
    from kmedist.read.values import DeclaredType

# How a flag is written: --x VALUE, that several times, --x NUMBER, --x alone, or --x and --no-x.
FlagForm: TypeAlias = Literal["text", "repeated", "integer", "switch", "toggle"]
# It takes an option's name and a user's value, and returns the value in its one form.
Check: TypeAlias = Callable[[str, Any], Any]

NUMERIC_AGGREGATES = ("mean", "median", "sum", "min", "max")
AGGREGATES = (*NUMERIC_AGGREGATES, "first", "last", "mode")

# The value of ``cutoff`` that passes over the dates of a label table.
NO_CUTOFF = "none"
_MISSING_POLICIES = ("refuse", "drop", "impute", "indicate")
_DELIMITER_WORDS = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " "}
# These act on the data once it is read. In Python they are methods, and no arguments.
_AFTER_READING = ("gaussians", "thin")
_MAX_HINTED_COLUMNS = 100
_FORMAT_OPTIONS = (
    *("entry", "delimiter", "decimal", "encoding", "header", "names", "row_names"),
    "compensate",
)


def _as_given(option: str, value: object) -> object:
    return value


def _entries(option: str, value: object) -> list[str]:
    """Make a list of text from one value or several.

    Commas are left alone, since only the header can tell those in names from separators.
    """
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [str(value)]
    return [str(entry) for entry in value]


def _split_entries(option: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",")]
    return _entries(option, value)


def _one_name(option: str, value: object) -> str:
    if not isinstance(value, str | int):
        raise OptionError(f"{option} takes one name, not {value!r:.60}.")
    return str(value)


def _joined_names(option: str, value: object) -> str:
    if isinstance(value, list | tuple) and value:
        return ",".join(_entries(option, value))
    return _one_name(option, value)


def _time_or_name(option: str, value: Any) -> str:
    if isinstance(value, bool) or (isinstance(value, Iterable) and not isinstance(value, str)):
        raise OptionError(
            f"{option} takes one date, number or column, not {value!r:.60}. Several cut-offs go in "
            "a label table, with a row for each bag."
        )
    return str(value)


def _span(option: str, value: object) -> str:
    from kmedist.data.timing import spelled_span

    return spelled_span(option, value)


def _one_of(choices: tuple[str, ...]) -> Check:
    def check(option: str, value: str) -> str:
        check_choice(option, value, choices)
        return value

    return check


def _date_formats(option: str, value: object) -> dict[str, str] | None:
    """Give each column's format, from a mapping, or from text such as "a,b" or "a=%d/%m/%Y"."""
    if isinstance(value, Mapping):
        return {str(name): str(form or "") for name, form in value.items()} or None
    pairs = (entry.partition("=") for entry in _entries(option, value))
    return {name: form for name, _, form in pairs} or None


def _pairs(option: str, value: object, default_key: str | None = None) -> dict[str, str]:
    """Make a mapping from one, or from text such as "a=b,c=d".

    In "a,b=c", both a and b map to c. A value that stands alone goes under ``default_key``.
    """
    if isinstance(value, Mapping):
        return {str(key): str(target) for key, target in value.items()}
    pairs: dict[str, str] = {}
    for text in _entries(option, value):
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
            raise OptionError(f"{option} takes pairs such as COLUMN=OTHER, not {text!r}.")
    return pairs


def _truth(option: str, value: object) -> bool:
    return bool(value)


def _delimiter(option: str, value: object) -> str:
    mark = _DELIMITER_WORDS.get(str(value).lower(), str(value))
    if len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0':
        raise OptionError(
            f"delimiter is one ASCII character, 'tab' or 'whitespace', not {value!r}."
        )
    return mark


def _header_line(option: str, value: int | str) -> int:
    if value is False or (isinstance(value, str) and value.isdecimal()):
        value = int(value)
    return check_integer("header, the header's line or 0 for none,", value, 0)


def _encoding(option: str, value: str) -> str:
    try:
        # This refuses codecs that are not for text, such as base64.
        "".encode(value)
        return codecs.lookup(value).name
    except (LookupError, TypeError):
        raise OptionError(
            f"There is no encoding {value!r}. Try utf-8, cp1252 or shift_jis."
        ) from None


@dataclass(frozen=True)
class Option:
    """All that is known of one option, apart from its name and its value."""

    help: str
    metavar: str | None
    check: Check
    form: FlagForm = "text"
    # Whether a recipe stores its value as it was given.
    is_stored: bool = False
    # Whether data that is read with ``like=`` takes the recipe's value, unless it is given anew.
    is_repeated: bool = False


def _option(
    text: str,
    metavar: str | None,
    check: Check,
    form: FlagForm = "text",
    *,
    stored: bool = False,
    repeated: bool = False,
    default: bool | None = None,
) -> Any:
    """Declare a field of ``ReadOptions``."""
    option = Option(text, metavar, check, form, stored, repeated)
    return field(default=default, metadata={"option": option})


def _columns_option(text: str, *, stored: bool = False, repeated: bool = False) -> Any:
    return _option(text, "A,B,C*", _entries, "repeated", stored=stored, repeated=repeated)


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. ``read_bags`` documents each option.

    The constructor checks the options as they are given, with None for one that is left out.
    ``following`` then fills in from ``like=``, and its result is what the reader takes. New data
    need not have labels, so the options about those are stored but not repeated.
    """

    bag: str | None = _option(
        "The column that says which bag a row is in, or A,B. [default: a file is a bag]",
        "COLUMN",
        _joined_names,
        stored=True,
        repeated=True,
    )
    window: str | None = _option(
        "Divide the bags by time, as in time:1D.",
        "COLUMN:WIDTH",
        _one_name,
        stored=True,
        repeated=True,
    )
    time: str | None = _option(
        "The rows are events, at the dates or numbers in this column.",
        "COLUMN",
        _joined_names,
        repeated=True,
    )
    cutoff: str | None = _option(
        "Use only the rows before this time, or before those in this column of the label table; "
        "or none.",
        "TIME|COLUMN",
        _time_or_name,
    )
    lookback: str | None = _option("Use only rows up to this age, as in 180D.", "SPAN", _span)
    label: list[str] | None = _option(
        "The column of labels, in the data or the label table; or A,B for several.",
        "COLUMN",
        _entries,
        stored=True,
    )
    event: str | None = _option(
        "For survival, with the times as the label: the column that says whose event came.",
        "COLUMN",
        _one_name,
        stored=True,
    )
    label_from: str | None = _option(
        "For a label that varies: mean, median, sum, min, max, first, last or mode.",
        "HOW",
        _one_of(AGGREGATES),
        stored=True,
        repeated=True,
    )
    label_table: "TableSource | None" = _option(
        "A table with a row for each bag.", "FILE", _as_given
    )
    label_key: str | None = _option(
        "The field to look up in the label table, or its column of ids.",
        "COLUMN",
        _one_name,
        stored=True,
    )
    group: str | None = _option(
        "Bags with the same value stay together in every split; or none. "
        "[default: any subject that is found]",
        "COLUMN",
        _one_name,
        stored=True,
    )
    batch: str | None = _option(
        "Align the runs or sites that this column names, and allow for them in every test.",
        "COLUMN",
        _one_name,
        repeated=True,
    )
    weight: str | None = _option(
        "The column of points' weights within their bag.", "COLUMN", _one_name, repeated=True
    )
    bag_weight: str | None = _option(
        "The column of whole bags' weights.", "COLUMN", _one_name, stored=True
    )
    name_pattern: str | None = _option(
        "Fields in file names: '{person}_{visit}'.", "PATTERN", _one_name, stored=True
    )
    columns: list[str] | None = _columns_option(
        "The measurements. [default: all other columns]", repeated=True
    )
    exclude: list[str] | None = _columns_option("Columns to leave out.")
    keep: list[str] | None = _columns_option(
        "Columns to carry along, which are no measurements.", stored=True
    )
    categorical: list[str] | None = _columns_option(
        "Columns to one-hot encode, even if they hold numbers or look like ids."
    )
    # Each name or pattern's format, which may be empty.
    dates: dict[str, str] | None = _option(
        "Dates, to use as a trend and as cycles.",
        "COLUMNS[=FORMAT]",
        _date_formats,
        "repeated",
        repeated=True,
    )
    missing: str | None = _option(
        "refuse, drop, impute, or indicate (impute and mark). [default: mark, and drop no row]",
        "POLICY",
        _one_of(_MISSING_POLICIES),
        repeated=True,
    )
    na_values: list[str] | None = _option(
        "Further spellings of a missing value.", "A,B", _split_entries, stored=True, repeated=True
    )
    transform: dict[str, str] | None = _option(
        "log1p, arcsinh:COFACTOR, or lognorm for single-cell counts.",
        "[COLUMNS=]NAME",
        partial(_pairs, default_key="*"),
        "repeated",
        repeated=True,
    )
    # The FCS reader itself follows what a recipe records of this.
    compensate: bool | None = _option(
        "Apply each FCS file's spillover matrix. [default: unless it is compensated already]",
        None,
        _truth,
        "toggle",
    )
    entry: str | None = _option(
        "The worksheet, array, FCS data set, layer or obsm entry.",
        "NAME",
        _one_name,
        stored=True,
        repeated=True,
    )
    delimiter: str | None = _option(
        "A character, tab or whitespace. [default: found]",
        "MARK",
        _delimiter,
        stored=True,
        repeated=True,
    )
    # A stored mark only settles files that show none, so it is not repeated outright.
    decimal: str | None = _option(
        "The decimal mark, . or , [default: found]", "MARK", _one_of((".", ",")), stored=True
    )
    encoding: str | None = _option(
        "The text encoding. [default: found]", "NAME", _encoding, stored=True, repeated=True
    )
    header: int | None = _option(
        "The header's line, or 0 for none. [default: found]",
        "LINE",
        _header_line,
        "integer",
        stored=True,
        repeated=True,
    )
    names: list[str] | None = _option(
        "Every column's name, in place of the header.",
        "A,B,C",
        _split_entries,
        stored=True,
        repeated=True,
    )
    row_names: bool = _option(
        "The first field has no name in the header, as in R.",
        None,
        _truth,
        "switch",
        stored=True,
        repeated=True,
        default=False,
    )
    errors: dict[str, str] | None = _option(
        "Each row is a Gaussian, with this column's standard deviation in that one.",
        "VALUE=ERROR",
        _pairs,
        "repeated",
        repeated=True,
    )
    gaussians: str | None = _option(
        "Fit a full, diagonal or spherical Gaussian to each bag.", "FORM", _as_given
    )
    thin: int | None = _option(
        "Keep at most this many random points of each bag.", "N", _as_given, "integer"
    )

    # The rest are no options. This is the seed of ``thin``.
    seed: int = field(default=0, compare=False)
    # The recipe of ``like``.
    earlier: "Recipe" = field(default_factory=lambda: cast("Recipe", {}))
    # What makes the points of ``like``, if those are events.
    earlier_events: "Preprocessor | None" = None
    # By folded name, NumPy's kind of the labels, kept columns and meta of ``like``.
    earlier_kinds: dict[str, str] = field(default_factory=dict)
    # The classes of ``like`` that are text, whose spelling new labels take.
    earlier_classes: tuple[str, ...] = ()
    # Columns for ``meta``, taken wherever they are found with one value for each bag.
    carried: tuple[str, ...] = ()
    # Names and patterns of columns that are kept wherever they are found, beside those of ``keep``.
    earlier_keep: tuple[str, ...] = ()
    # False if the user gave ``group="none"``, here or for the earlier data.
    finds_groups: bool = True
    # Set by ``for_comparing``.
    is_compared: bool = False
    # Whether compared data is only assigned to the regions that a comparison has found.
    is_assigned: bool = False

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, OPTIONS[name].check(name, value))

    @classmethod
    def from_arguments(cls, like: object = None, **arguments: Any) -> Self:
        """Check a reader's keyword arguments, and take those that are left out from ``like``."""
        known = [name for name in OPTIONS if name not in _AFTER_READING]
        unknown = sorted(arguments.keys() - set(known))
        if unknown:
            raise OptionError(
                f"There is no option {listing(unknown)}. The options are {listing(known, 30)}."
            )
        given = {name: value for name, value in arguments.items() if value is not None}
        return cls(**given).following(like)

    def given(self) -> dict[str, Any]:
        """Return the options that are set, by name."""
        values = {name: getattr(self, name) for name in OPTIONS}
        if not self.row_names:
            del values["row_names"]
        return {name: value for name, value in values.items() if value is not None}

    def following(self, like: object) -> Self:
        """Fill in the options that are left out from earlier data, a model, or None."""
        from kmedist.data.recipes import NO_GROUP
        from kmedist.read.earlier import (
            carried_for,
            earlier_classes,
            earlier_events,
            earlier_kinds,
            earlier_recipe,
            kept_for,
        )

        if self.label_key is not None and self.label_table is None:
            raise OptionError(
                "label_key (--label-key) needs a label table. Give one, or leave the key out."
            )
        earlier = earlier_recipe(like)
        values = _repeated_options(earlier) | self.given()
        if self.group == NO_GROUP:
            values["group"] = None
        values |= self._survival_columns(earlier)
        return replace(
            self,
            **values,
            earlier=earlier,
            earlier_events=earlier_events(like),
            earlier_kinds=earlier_kinds(like, self.label or earlier.get("label") or []),
            earlier_classes=earlier_classes(like),
            carried=(*carried_for(like), *self.carried, *filter(None, [values.get("batch")])),
            earlier_keep=kept_for(like),
            finds_groups=self.finds_groups and NO_GROUP not in (self.group, earlier.get("subject")),
        )

    def _survival_columns(self, earlier: "Recipe") -> dict[str, Any]:
        """Make any ``event`` the label's last column. The earlier data's goes with its times."""
        if not self.label:
            if self.event:
                raise OptionError(
                    "event (--event) says whose event came, and needs the column of times beside "
                    "it. Name that with label= (--label)."
                )
            return {}
        event = self.event
        if event is None and self.label[:1] == (earlier.get("label") or [])[:1]:
            event = earlier.get("event")
        if event is None:
            return {}
        return {"event": event, "label": [*(name for name in self.label if name != event), event]}

    def stored(self) -> "Recipe":
        """Return the options that a recipe stores as they were given."""
        values = {name: getattr(self, name) for name, option in OPTIONS.items() if option.is_stored}
        values["decimal"] = self.decimal or self.earlier.get("decimal")
        # Whoever reads a recipe asks whether it has these keys.
        for name in ("window", "label_from", "event"):
            if values[name] is None:
                del values[name]
        return cast("Recipe", values)

    def for_files(self) -> "FormatOptions":
        """Return the part of the options that concerns how files are opened."""
        from kmedist.read.raw_table import FormatOptions

        choosing = (self.columns, self.exclude, self.keep, self.categorical, self.transform)
        return FormatOptions(
            **{name: getattr(self, name) for name in _FORMAT_OPTIONS},
            given=frozenset(filter(self.is_newly_given, _FORMAT_OPTIONS)),
            hints=self.hints,
            mentioned=[entry for entries in choosing for entry in entries or ()],
            earlier=self.earlier,
        )

    def carrying(self, names: Iterable[str]) -> Self:
        """Make a copy with more ``carried`` columns."""
        return replace(self, carried=(*self.carried, *names))

    def for_comparing(self) -> Self:
        """Make a copy for data in which a gap, or a new word, is itself a finding.

        Gaps and infinite values are marked with ``GAP``, unless they are to be dropped or refused.
        Text keeps its own categories, and a column is used even if it is constant or empty.
        """
        is_refused = self.missing == "refuse" and self.is_newly_given("missing")
        is_settled = is_refused or self.missing == "drop"
        return replace(self, is_compared=True, missing=self.missing if is_settled else "impute")

    @property
    def has_cutoff(self) -> bool:
        return self.cutoff not in (None, NO_CUTOFF)

    @property
    def time_names(self) -> list[str]:
        """The column of times, and then what other tables call it."""
        return [name.strip() for name in self.time.split(",")] if self.time else []

    def is_newly_given(self, name: str) -> bool:
        """Say whether an option has a value that does not just repeat the earlier data's."""
        return getattr(self, name) not in (None, self.earlier.get(name))

    def type_of(self, name: str, declared: "DeclaredType") -> "DeclaredType":
        """Return a column's declared type, or None if ``like`` holds that column as another."""
        agreeing = {"boolean": "b", "text": "OUT", None: ""}[declared]
        return declared if self.earlier_kinds.get(folded(name), agreeing) in agreeing else None

    @property
    def hints(self) -> frozenset[str]:
        """The names, folded, that the header is expected to have."""
        singles = (self.bag, self.time, self.group, self.weight, self.bag_weight, self.label_key)
        entries = [name for name in singles if name]
        entries += self.label or []
        entries += (self.columns or [])[:_MAX_HINTED_COLUMNS]
        entries += self.errors or {}
        entries += self.dates or {}
        names = (name for entry in entries for name in (entry, *entry.split(",")))
        return frozenset(folded(name) for name in names if name.strip())

    @property
    def label_files(self) -> list[str]:
        """The base names of label tables, which often lie among the data files."""
        if isinstance(self.label_table, str | os.PathLike):
            return [posixpath.basename(str(self.label_table).replace("\\", "/"))]
        return list(self.earlier.get("label_files", []))


# Every option, in the order of --help.
OPTIONS: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(ReadOptions) if each.metadata
}


def _repeated_options(earlier: "Recipe") -> dict[str, Any]:
    """Return the options that carry over from a recipe."""
    from kmedist.read.bag_names import NamePattern

    values = {name: earlier.get(name) for name, option in OPTIONS.items() if option.is_repeated}
    if "other_times" in earlier:
        values["time"] = ",".join([earlier["time"], *earlier["other_times"]])
    if earlier.get("passes_over_dates"):
        values["cutoff"] = NO_CUTOFF
    if earlier.get("keeps_rows"):
        del values["missing"]
    pattern = earlier.get("name_pattern")
    if pattern and set((earlier.get("bag") or "").split(",")) & set(NamePattern(pattern).fields):
        values["name_pattern"] = pattern
    return {name: value for name, value in values.items() if value is not None}
