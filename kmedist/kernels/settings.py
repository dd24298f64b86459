"""What kernels and feature maps share: they are immutable values with named parameters."""

import dataclasses
from typing import Any, Self

from kmedist.errors import OptionError, listing


class Settings:
    """Base for frozen dataclasses that scikit-learn can look into, clone and search over."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        if not dataclasses.is_dataclass(self):
            return dict(vars(self))
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.init
        }

    def with_params(self, **changes: Any) -> Self:
        """A copy with some parameters changed."""
        params = self.get_params()
        unknown = changes.keys() - params.keys()
        if unknown:
            raise OptionError(
                f"{type(self).__name__} has no parameter {listing(sorted(unknown))}. "
                f"It has: {listing(params) or 'none'}."
            )
        return type(self)(**{**params, **changes})

    def __sklearn_clone__(self) -> Self:
        return self
