"""Keeping results in one space: the same fitted kernel, feature map and columns."""

from dataclasses import dataclass
from typing import Any

from kmedist.data import Collection
from kmedist.errors import OptionError
from kmedist.kernels import FeatureMap, Kernel, as_feature_map, as_kernel


@dataclass(frozen=True)
class Space:
    """What an earlier result or a fitted model has fixed. ``features`` is None on the exact route."""

    kernel: Kernel
    features: FeatureMap | None
    columns: tuple[str, ...] | None
    n_columns: int

    @classmethod
    def of(cls, result: Any) -> "Space":
        if isinstance(space := getattr(result, "space_", None), Space):
            return space
        if isinstance(result, Collection) and hasattr(result, "kernel"):
            return cls(result.kernel, getattr(result, "features", None), result.columns, result.n_columns)
        raise OptionError(
            f"like= takes an earlier result or a fitted model, not {result!r}. Open a store with kmedist.load."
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
