"""What each column is for. ``layout_plan.py`` guesses it, and ``revision.py`` corrects it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from kmedist.data.preprocessing import Transform
from kmedist.data.recipes import FILLING
from kmedist.errors import DataError
from kmedist.read.cells import DeclaredType
from kmedist.read.numbers import MISSING_WORDS, missing_words

# By role, the columns that have it.
RoleColumns: TypeAlias = dict[str, list[str]]

# The most values that a text column may have, to be encoded by default, and on request.
MOST_CATEGORIES = 20
MOST_CATEGORIES_ASKED_FOR = 1000
# Of a categorical column with more, so many of the commonest stay apart, and the others are pooled.
UNPOOLED_CATEGORIES = 100
# The default for data that is compared, where no model has to learn from each value.
MOST_CATEGORIES_COMPARED = 200


@dataclass
class Layout:
    """The use that is made of each of a source's columns."""

    # The column that names a row's bag, or None where each row stands alone.
    bag: str | None
    weight: str | None
    # See ``roles.RolePlan.in_data``.
    roles: RoleColumns
    # The measurements, in order.
    features: list[str]
    # The features that hold numbers, and then the error columns.
    numeric: list[str]
    # The features to one-hot encode.
    text: list[str]
    # The columns that have one value in a bag.
    per_bag: list[str]
    # The columns that are carried along, and whether each is carried as numbers.
    per_row: dict[str, bool]
    # Those of ``per_row`` that have a role, and so must not be missing.
    required: list[str]
    # The columns that go into ``meta``, unless they vary within a bag.
    optional: list[str]
    # Those of ``per_row`` that the user asked to keep.
    kept: list[str]
    # The error column of each feature that has one.
    errors: dict[str, str]
    transforms: dict[str, Transform]
    missing: str
    na_values: list[str] | None
    # The features that the user named outright, which are never left out silently.
    asked_for: set[str]
    # The columns that have no use, each with the reason.
    left_out: dict[str, str]
    # The most values of a text column that was not asked for.
    most_categories: int = MOST_CATEGORIES
    # The features of ``text`` that may have any number of values.
    categorical: list[str] = field(default_factory=list)
    # The features of ``numeric`` that are dates, each with its format if one was given.
    dates: dict[str, str] = field(default_factory=dict)
    # The labels of ``per_row`` from which each bag gets one.
    aggregated: list[str] = field(default_factory=list)
    # What a format with types says of the columns that are kept or have a role.
    types: dict[str, DeclaredType] = field(default_factory=dict)
    # Columns that are parsed as text in case they have one value in each bag, or name subjects.
    watched: list[str] = field(default_factory=list)
    # Those of ``left_out`` that would be measurements, but for what their values showed.
    screened_out: list[str] = field(default_factory=list)
    # The column that was found to group rows that stand alone.
    subject: str | None = None

    @property
    def fills_gaps(self) -> bool:
        return self.missing in FILLING

    def is_flag(self, name: str) -> bool:
        """Whether a column of ``per_row`` is parsed as numbers, and becomes booleans again."""
        is_boolean = self.types.get(name) == "boolean" and name not in self.aggregated
        return is_boolean and self.per_row[name] and name not in self.roles["bag_weight"]

    @property
    def as_numbers(self) -> list[str]:
        """The columns that are parsed into a batch's matrix. Any weight is the last."""
        return [*self.numeric, self.weight] if self.weight else list(self.numeric)

    @property
    def as_written(self) -> list[str]:
        """The columns that a batch holds one by one."""
        bag = [self.bag] if self.bag else []
        return list(dict.fromkeys([*bag, *self.text, *self.per_bag, *self.per_row, *self.watched]))

    @property
    def transform_functions(self) -> dict[str, str]:
        return {name: transform.function for name, transform in self.transforms.items()}

    def missing_markers(self, name: str) -> Sequence[str]:
        """What means "missing" in a column of text. An id can be NA."""
        holds_values = name in self.text or name in self.roles["label"] or name in self.watched
        return missing_words(self.na_values, MISSING_WORDS if holds_values else ())

    def leave_out(self, name: str, reason: str) -> None:
        """Stop using a feature, which is an error if it was asked for."""
        if name in self.asked_for:
            raise DataError(f"Column {name!r} cannot be a measurement: {reason}. Leave it out.")
        self.features = [other for other in self.features if other != name]
        self.numeric = [other for other in self.numeric if other != name]
        self.text = [other for other in self.text if other != name]
        self.dates.pop(name, None)
        self.transforms.pop(name, None)
        self.left_out[name] = reason

    def set_aside(self, name: str, reason: str) -> None:
        """Leave out a column for what its values showed."""
        self.leave_out(name, reason)
        self.screened_out.append(name)

    def watch(self, name: str) -> None:
        """Parse a column as text, unless it is carried as numbers."""
        if name not in self.watched and not self.per_row.get(name):
            self.watched.append(name)

    def carry(self, name: str) -> None:
        """Put a column of rows that stand alone into ``meta``."""
        if name not in self.per_row:
            self.roles["carried"].append(name)
            self.optional.append(name)
            self.per_row[name] = False

    def group_rows_by(self, name: str) -> None:
        """Make a column the group of rows that stand alone."""
        self.subject = name
        self.roles["group"] = [name]
        self.per_row.setdefault(name, False)
        self.optional = [other for other in self.optional if other != name]
        del self.left_out[name]

    def make_numeric(self, name: str) -> None:
        """Read as numbers a feature that was taken for text."""
        self.text.remove(name)
        self.numeric = [feature for feature in self.features if feature not in self.text]
        self.numeric += dict.fromkeys(self.errors.values())
