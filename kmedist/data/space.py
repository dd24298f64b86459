"""Keeping results in one space: the same fitted kernel, feature map and columns."""

from dataclasses import dataclass, field
from typing import Any, Self

from kmedist.data.bag_table import Header
from kmedist.data.stored_features import map_header, read_map
from kmedist.errors import DataError, OptionError
from kmedist.features import as_feature_map
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.level2 import Finish
from kmedist.store.generation import Generation


@dataclass(frozen=True)
class Space:
    """What a result or a fitted model has fixed. ``features`` is None on the exact route."""

    kernel: Kernel
    features: Any
    columns: tuple[str, ...] | None
    n_columns: int
    finish: Finish = field(default_factory=Finish)

    @classmethod
    def of(cls, result: Any) -> "Space":
        for name in ("space", "space_"):
            if isinstance(space := getattr(result, name, None), Space):
                return space
        raise OptionError(
            f"like= takes embeddings, a Gram matrix or a fitted model, not {result!r}. Open a store with kmedist.load."
        )

    def __str__(self) -> str:
        return f"{self.kernel}, {self.features or 'exact'}{self.finish}"

    @property
    def identity(self) -> str:
        return fingerprint(
            self.kernel.identity(), self.features and self.features.identity, self.finish.identity
        )

    def check_options(self, kernel: Any, features: Any) -> None:
        """Refuse arguments that ask for something other than what is fixed."""
        as_kernel(kernel, self.kernel)
        wanted = as_feature_map(features)
        if wanted is not None and self.features is not None and not wanted.covers(self.features):
            raise OptionError(
                f"The feature map {wanted} conflicts with {self.features}, which is already fixed here. "
                "Leave features at 'auto', or start again from the raw data."
            )

    def require_same(self, other: "Space") -> None:
        if other.identity != self.identity:
            raise DataError(
                f"This comes from another fitted kernel or feature map ({other}) than the one needed ({self}). "
                "Give the bags themselves, or compute it again with like= (--like)."
            )

    def header(self) -> Header:
        described, arrays = map_header(self.features, "features")
        own = {
            "kernel": self.kernel.to_json(),
            "columns": self.columns,
            "n_columns": self.n_columns,
        }
        # The identity ties stored rows to the very arrays of the map that made them.
        return described | own | {"finish": self.finish.to_json(), "space": self.identity}, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        attributes = stored.attributes
        return cls(
            Kernel.from_json(attributes["kernel"]),
            read_map(stored, "features"),
            attributes["columns"] and tuple(attributes["columns"]),
            attributes["n_columns"],
            Finish.from_json(attributes["finish"]),
        )
