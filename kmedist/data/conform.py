"""Giving new data the preprocessing and the columns that a fitted kernel or earlier data has."""

import copy
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

import dask.array as da
import numpy as np

from kmedist.compute.execution import compute, run_each
from kmedist.data.preprocessing import Conversion, Preprocessor, require_alike
from kmedist.data.recipes import Recipe
from kmedist.errors import DataError, listing, warn

if TYPE_CHECKING:
    from kmedist.data.collection import Collection
    from kmedist.data.distributions import Distributions
    from kmedist.data.table import Table

Examples = TypeVar("Examples", bound="Collection | Table")

_JUDGED_ROWS = 10_000


class HasColumns(Protocol):
    """What data can be conformed to: a ``Space``, or an earlier collection or table."""

    @property
    def columns(self) -> tuple[str, ...] | None: ...

    @property
    def n_columns(self) -> int: ...

    @property
    def preprocessor(self) -> Preprocessor | None: ...


def conform(data: Examples, space: HasColumns, user: str | None = None) -> Examples:
    """The data with the transforms, categories, filled gaps and order of columns of a space.

    Lazy data stays lazy, and data that conforms already is returned itself. What cannot be made to
    conform is refused. With the name of a ``user``, such as an estimator, a wrong number of columns
    is refused in scikit-learn's words.
    """
    if data.preprocessor is None:
        # Data that is refused needs no warning about its transforms.
        data = with_columns(data, space.columns, space.n_columns, user)
    data = preprocessed_as(data, space.preprocessor)
    return with_columns(data, space.columns, space.n_columns, user)


def preprocessed_as(data: Examples, wanted: Preprocessor | None) -> Examples:
    """The first half of ``conform``: data from files, as if it had been read with ``like=``."""
    if wanted is None:
        return data
    if data.preprocessor is None and wanted.transforms:
        data = _marked_if_raw(data, wanted)
    current = data.preprocessor
    if current is None:
        return data
    if data.is_convertible and data.columns == current.output_columns:
        conversion = Conversion.between(current, wanted)
        if conversion is not None:
            data = cast(Examples, data.converted(conversion))
            current = conversion.result
    require_alike(current, wanted)
    return data


def _marked_if_raw(data: Examples, wanted: Preprocessor) -> Examples:
    """Judge by their size whether numbers that no reader made have had the transforms.

    Raw ones with the columns' names get a recipe that says so. Without names they are refused.
    """
    names = wanted.output_columns
    is_aligned = data.n_columns == len(names) and data.columns in (None, names)
    if wanted.magnitudes and data.is_convertible and is_aligned:
        points = cast("Distributions | Table", data).points
        if wanted.finds_raw(compute(points.array("samples")[:_JUDGED_ROWS])):
            if data.columns is None:
                raise DataError(
                    f"The earlier data was read with a transform of {listing(wanted.transforms, 3)}"
                    ", which these arrays seem not to have had. Give raw values as a frame with "
                    "the columns' names, or read them with like=."
                )
            data = copy.copy(data)
            data.recipe = Recipe(
                columns=list(names), weight=wanted.weight, compensate=wanted.is_compensated
            )
            return data
    warn(
        "transform-assumed",
        f"The earlier data was read with a transform of {listing(wanted.transforms, 3)}. "
        "This data was not read from files, so it is taken as transformed already. "
        "If it is raw, pass it as a frame to read_bags or read_table, with like=.",
    )
    return data


def with_columns(
    data: Examples, columns: tuple[str, ...] | None, n_columns: int, user: str | None = None
) -> Examples:
    """The second half of ``conform``: columns go by name if both have names, or else by count."""
    if columns is not None and data.columns is not None and columns != data.columns:
        _require_same_names(data.columns, columns)
        return cast(Examples, data.reordered([data.columns.index(name) for name in columns]))
    if data.n_columns == n_columns:
        return data
    if user is None:
        raise DataError(
            f"This data has {data.n_columns} columns, but {n_columns} are needed. "
            "Give the same columns."
        )
    raise DataError(
        f"X has {data.n_columns} features, but {user} is expecting {n_columns} features as input. "
        "Give the same columns as for fit."
    )


def _require_same_names(columns: tuple[str, ...], needed: tuple[str, ...]) -> None:
    lacking = [name for name in needed if name not in columns]
    extra = [name for name in columns if name not in needed]
    problems = []
    if lacking:
        problems.append(f"lacks {listing(lacking)}")
    if extra:
        problems.append(f"also has {listing(extra)}")
    if problems:
        raise DataError(
            f"The columns differ from those needed: this data {' and '.join(problems)}. "
            f"Give exactly the columns {listing(needed)}; a reader picks them if you pass it like=."
        )


def require_recognisable_gaps(
    samples: da.Array, conversion: Conversion, is_subset: bool = False
) -> None:
    """If a conversion fills gaps again, read the samples once to see that it can find them."""
    if conversion.refills:
        counts = np.sum(run_each(conversion.count_filled, samples), axis=0)
        conversion.require_recognisable(counts, is_subset)


def lacks_categories(data: HasColumns, other: HasColumns) -> bool:
    """Whether a text column of ``other`` has a value that the same column of ``data`` never has."""
    preprocessor = data.preprocessor
    other_preprocessor = other.preprocessor
    if preprocessor is None or other_preprocessor is None:
        return False
    return preprocessor.lacks_categories_of(other_preprocessor)


def conform_to_each_other(first: Examples, second: Examples) -> tuple[Examples, Examples]:
    """Two samples conformed to each other: with every category of either, in the first's order."""
    if first.preprocessor is not None and second.preprocessor is not None:
        for_first = first.preprocessor.widened(second.preprocessor)
        for_second = second.preprocessor.widened(first.preprocessor)
        require_alike(for_second, for_first)
        first = preprocessed_as(first, for_first)
        second = preprocessed_as(second, for_second)
    return first, with_columns(second, first.columns, first.n_columns)
