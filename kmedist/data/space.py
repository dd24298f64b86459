"""Keeping results in one space: the same preprocessing, columns, fitted kernel and feature map."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from kmedist.data.bag_table import Header
from kmedist.data.conform import HasColumns
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe, preprocessor_of
from kmedist.data.stored_features import map_header, read_map
from kmedist.errors import DataError, OptionError
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import FeatureMap, as_feature_map
from kmedist.kernels.level2 import Finish
from kmedist.store.generation import Generation
from kmedist.typing import FeaturesLike, KernelLike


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
        """The space of a kernel and feature map that were fitted on this data."""
        return cls(kernel, features, data.columns, data.n_columns, preprocessor=data.preprocessor)

    @classmethod
    def from_result(cls, result: object) -> "Space":
        """The space of whatever a user passed as ``like``."""
        for name in ("space", "space_"):
            space = getattr(result, name, None)
            if isinstance(space, Space):
                return space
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
        """This space with a recipe's preprocessor, as it will be when read from a store."""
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
        """The attributes and arrays that store all but the preprocessor."""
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
