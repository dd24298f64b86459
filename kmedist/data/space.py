"""Keeping data and results in one *space*: the same preprocessing, columns, kernel and feature map.

A ``Space`` is what a result or a fitted model has fixed. ``conform`` gives new data the
preprocessing and the columns of a space, or of earlier data.
"""

import copy
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast, runtime_checkable

import dask.array as da
import numpy as np

from kmedist.compute.execution import compute, run_each
from kmedist.data.alignment import Alignment
from kmedist.data.bag_table import Header
from kmedist.data.collection import Collection
from kmedist.data.conversion import Conversion, require_alike
from kmedist.data.lacking_columns import may_differ
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe, preprocessor_of
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import FeatureMap, as_feature_map
from kmedist.kernels.level2 import Finish
from kmedist.store.generation import Generation
from kmedist.typing import FeaturesLike, KernelLike

if TYPE_CHECKING:
    from kmedist.data.distributions import Distributions
    from kmedist.data.table import Table

Examples = TypeVar("Examples", bound="Collection | Table")

_JUDGED_ROWS = 10_000
_JUDGED_VALUES = 2**22


# Conforming new data


class HasColumns(Protocol):
    """What data can be conformed to: a ``Space``, or an earlier collection or table."""

    @property
    def columns(self) -> tuple[str, ...] | None: ...

    @property
    def n_columns(self) -> int: ...

    @property
    def preprocessor(self) -> Preprocessor | None: ...


def conform(data: Examples, space: HasColumns, user: str | None = None) -> Examples:
    """Give data the transforms, categories, filled gaps and order of columns of a space.

    Lazy data stays lazy, and data that conforms already is returned itself. What cannot be made to
    conform is refused. With the name of a ``user``, such as an estimator, a wrong number of columns
    is refused in scikit-learn's words.
    """
    if data.preprocessor is None and not _has_other_columns(data, space.preprocessor):
        # Data that is refused needs no warning about its transforms.
        data = with_columns(data, space.columns, space.n_columns, user)
    data = preprocessed_as(data, space.preprocessor)
    return with_columns(data, space.columns, space.n_columns, user)


def _has_other_columns(data: "Collection | Table", wanted: Preprocessor | None) -> bool:
    """Say whether data names other columns than the wanted ones, and is wide enough to do so."""
    if wanted is None or data.columns is None or not data.is_convertible:
        return False
    return set(data.columns) != set(wanted.output_columns) and may_differ(wanted, data.columns)


def preprocessed_as(data: Examples, wanted: Preprocessor | None) -> Examples:
    """Preprocess data from files as if it had been read with ``like=``.

    This is the first half of ``conform``. ``wanted`` is the earlier data's preprocessor.
    """
    if wanted is None:
        return data
    if isinstance(data, Collection) and (anew := data.preprocessed_anew(wanted)) is not None:
        return cast(Examples, anew)
    if data.preprocessor is None and wanted.timing is not None:
        raise DataError(
            "The earlier data were events, read with time=, and arrays have no times. Give a frame "
            "with the same columns, or read the files with like=."
        )
    if data.preprocessor is None and wanted.transforms:
        data = _mark_if_raw(data, wanted)
    if data.preprocessor is None and _has_other_columns(data, wanted):
        data = _with_recipe(data, wanted, is_transformed=True)
    current = data.preprocessor
    if current is None and wanted.alignment is not None:
        raise _refusal_of_unaligned(wanted.alignment)
    if current is None:
        return data
    if data.is_convertible and data.columns == current.output_columns:
        conversion = Conversion.between(current, wanted)
        if conversion is not None:
            data = cast(Examples, data.converted(conversion))
            current = conversion.result
    if wanted.alignment is not None and current.alignment is None and data.is_convertible:
        require_alike(replace(current, alignment=wanted.alignment), wanted)
        return cast(Examples, _aligned(data, wanted.alignment))
    require_alike(current, wanted)
    return data


def _aligned(data: "Collection | Table", like: Alignment) -> Collection:
    # Imported here because bags themselves import this module.
    from kmedist.data.batches import aligned

    if not isinstance(data, Collection):
        raise _refusal_of_unaligned(like)
    return aligned(data, like.column, like)


def _refusal_of_unaligned(like: Alignment) -> DataError:
    return DataError(
        f"The earlier data was aligned by {like.column!r}, and this names no batches. Give a frame "
        "with that column too, or read the files with like=."
    )


def _mark_if_raw(data: Examples, wanted: Preprocessor) -> Examples:
    """Judge by their size whether numbers that no reader made have had the transforms.

    Raw numbers with the columns' names get a recipe that says so, and can then be converted. Raw
    numbers without names are refused. Others are taken as transformed, with a warning.
    """
    names = wanted.output_columns
    is_aligned = data.n_columns == len(names) and data.columns in (None, names)
    is_known = is_aligned or _has_other_columns(data, wanted)
    if wanted.magnitudes and data.is_convertible and is_known:
        points = cast("Distributions | Table", data).points
        n_rows = min(_JUDGED_ROWS, _JUDGED_VALUES // data.n_columns)
        if wanted.finds_raw(compute(points.array("samples")[:n_rows]), data.columns or names):
            if data.columns is None:
                raise DataError(
                    f"The earlier data was read with a transform of {listing(wanted.transforms, 3)}"
                    ", which these arrays seem not to have had. Give raw values as a frame with "
                    "the columns' names, or read them with like=."
                )
            return _with_recipe(data, wanted, is_transformed=False)
    warn(
        "transform-assumed",
        f"The earlier data was read with a transform of {listing(wanted.transforms, 3)}. "
        "This data was not read from files, so it is taken as transformed already. "
        "If it is raw, pass it as a frame to read_bags or read_table, with like=.",
    )
    return data


def _with_recipe(data: Examples, wanted: Preprocessor, is_transformed: bool) -> Examples:
    """Give named numbers that no reader made a recipe, so that they can be converted."""
    assert data.columns is not None
    columns = list(data.columns)
    transforms = wanted.transforms if is_transformed else {}
    data = copy.copy(data)
    data.recipe = Recipe(columns=columns, weight=wanted.weight, compensate=wanted.is_compensated)
    if transforms:
        data.recipe["transform"] = {n: transforms[n] for n in columns if n in transforms}
    return data


def with_columns(
    data: Examples, columns: tuple[str, ...] | None, n_columns: int, user: str | None = None
) -> Examples:
    """Order the data's columns by name if both sides have names, or else check their count.

    This is the second half of ``conform``, which describes ``user``.
    """
    if columns is not None and data.columns is not None and columns != data.columns:
        _require_same_names(data.columns, columns)
        positions = {name: i for i, name in enumerate(data.columns)}
        return cast(Examples, data.reordered([positions[name] for name in columns]))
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
    shared = set(columns) & set(needed)
    lacking = [name for name in needed if name not in shared]
    extra = [name for name in columns if name not in shared]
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
    """Tell whether a text column of ``other`` has a value that it never has in ``data``."""
    preprocessor = data.preprocessor
    other_preprocessor = other.preprocessor
    if preprocessor is None or other_preprocessor is None:
        return False
    return preprocessor.lacks_categories_of(other_preprocessor)


def conform_to_each_other(first: Examples, second: Examples) -> tuple[Examples, Examples]:
    """Give two samples every category of either, and the first's order of columns."""
    if first.preprocessor is not None and second.preprocessor is not None:
        for_first = first.preprocessor.widened(second.preprocessor)
        for_second = second.preprocessor.widened(first.preprocessor)
        require_alike(for_second, for_first)
        first = preprocessed_as(first, for_first)
        second = preprocessed_as(second, for_second)
    return first, with_columns(second, first.columns, first.n_columns)


# The space


@runtime_checkable
class _Result(Protocol):
    space: object


@runtime_checkable
class _FittedModel(Protocol):
    space_: object


@dataclass(frozen=True)
class Space:
    """What a result or a fitted model has fixed. ``conform`` brings new data into it.

    ``features`` is None on the exact route, and ``preprocessor`` is None unless the data was read
    from files. The preprocessor is stored within the recipe of the result or model. It is no part
    of equality or ``identity``: samples with different means can be in one space.
    """

    kernel: Kernel
    features: Any
    columns: tuple[str, ...] | None
    n_columns: int
    finish: Finish = field(default_factory=Finish)
    preprocessor: Preprocessor | None = field(kw_only=True, repr=False, compare=False)

    @classmethod
    def for_data(cls, data: HasColumns, kernel: Kernel, features: FeatureMap | None) -> Self:
        """Make the space of a kernel and feature map that were fitted on this data."""
        return cls(kernel, features, data.columns, data.n_columns, preprocessor=data.preprocessor)

    @classmethod
    def from_result(cls, result: object) -> "Space":
        """Find the space of whatever a user passed as ``like``."""
        if isinstance(result, _Result) and isinstance(result.space, Space):
            return result.space
        # A model that has the attribute as a property raises AttributeError until it is fitted.
        with suppress(AttributeError):
            if isinstance(result, _FittedModel) and isinstance(result.space_, Space):
                return result.space_
        raise OptionError(
            f"like= takes embeddings, a Gram matrix or a fitted model, not {result!r}. "
            "Open a store with kmedist.load."
        )

    def __str__(self) -> str:
        return f"{self.kernel}, {self.features or 'exact'}{self.finish}"

    @property
    def identity(self) -> str:
        """A fingerprint of the formulas alone. ``conform`` sees to the columns."""
        features = None if self.features is None else self.features.identity
        return fingerprint(self.kernel.identity(), features, self.finish.identity)

    def with_recipe(self, recipe: Recipe | None) -> Self:
        """Return this space with a recipe's preprocessor, as it will be when read from a store."""
        return replace(self, preprocessor=preprocessor_of(recipe))

    def check_options(self, kernel: KernelLike, features: FeaturesLike) -> None:
        """Refuse arguments that ask for something other than what is fixed."""
        as_kernel(kernel, self.kernel)
        wanted = as_feature_map(features)
        if (
            wanted is not None
            and self.features is not None
            and not wanted.is_compatible(self.features)
        ):
            raise OptionError(
                f"The feature map {wanted} conflicts with {self.features}, which is already fixed "
                "here. Leave features at 'auto', or start again from the raw data."
            )

    def require_same(self, other: "Space") -> None:
        """Refuse a result that was computed in another space."""
        if other.identity != self.identity:
            raise DataError(
                f"This comes from another fitted kernel or feature map ({other}) than the one "
                f"needed ({self}). Give the bags themselves, or compute it again with like= "
                "(--like)."
            )

    def header(self) -> Header:
        """Collect the attributes and arrays that store all but the preprocessor."""
        attributes, arrays = map_header(self.features, "features")
        attributes |= {
            "kernel": self.kernel.to_json(),
            "columns": self.columns,
            "n_columns": self.n_columns,
            "finish": self.finish.to_json(),
            # The identity ties stored rows to the very arrays of the map that made them.
            "space": self.identity,
        }
        return attributes, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        attributes = stored.attributes
        columns = attributes["columns"]
        return cls(
            Kernel.from_json(attributes["kernel"]),
            read_map(stored, "features"),
            None if columns is None else tuple(columns),
            attributes["n_columns"],
            Finish.from_json(attributes["finish"]),
            preprocessor=preprocessor_of(attributes.get("recipe")),
        )


def map_header(features: FeatureMap | None, name: str) -> Header:
    """Collect the attribute and the arrays that store a feature map under a name."""
    if features is None:
        return {name: None}, {}
    arrays = {f"{name}_{part}": (values, None) for part, values in features.arrays.items()}
    return {name: features.to_json()}, arrays


def read_map(
    stored: Generation, name: str, description: dict[str, Any] | None = None
) -> FeatureMap | None:
    """Read the feature map of this name. By default, the attribute of that name describes it."""
    description = description or stored.attributes[name]
    if description is None:
        return None
    parts = description.get("arrays", ())
    arrays = {part: stored.arrays[f"{name}_{part}"].read() for part in parts}
    return FeatureMap.from_json(description, arrays)
