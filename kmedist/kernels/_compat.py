"""The one thing that formulas need of Dask's internals, got without importing Dask.

tests/kernels/test_memory.py tries it on the installed version.
"""

import math
import sys


def worker_memory_limit() -> float:
    """The limit of the Dask worker whose task this is."""
    try:
        return sys.modules["distributed"].get_worker().memory_manager.memory_limit or math.inf
    except (KeyError, ValueError):
        return math.inf
