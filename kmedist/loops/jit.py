"""How every loop is compiled."""

from collections.abc import Callable
from typing import Any

import numba

from kmedist.loops.cache import build_tag, harden_cache

_BUILD = build_tag()


def loop(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and cache the machine code if some folder is writable."""
    # No loop is called through a C pointer, so no wrapper for that is compiled.
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
    function.__qualname__ += f"_{_BUILD}"
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)
    harden_cache(compiled)
    return compiled


def reduction(function: Callable[..., Any]) -> Any:
    """A loop whose sums may be reordered, which lets the compiler vectorise them."""
    return loop(function, fastmath={"reassoc", "contract"})


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that is too short to repay a call."""
    return loop(function, forceinline=True)
