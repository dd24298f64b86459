"""How every loop is compiled."""

from collections.abc import Callable
from typing import Any

import numba


def loop(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and cache the machine code if some folder is writable."""
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


def reduction(function: Callable[..., Any]) -> Any:
    """A loop whose sums may be reordered, which lets the compiler vectorise them."""
    return loop(function, fastmath={"reassoc", "contract"})
