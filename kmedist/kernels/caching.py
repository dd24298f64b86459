"""What an object derives from its own fields, and need not be copied or sent."""

from functools import cached_property
from typing import Any


class DropsCaches:
    """A base whose copies and pickles leave out the values of its cached properties."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
