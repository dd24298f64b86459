"""Making workers hand freed memory back.

Arrow and glibc keep hundreds of megabytes that tasks have freed. Dask cannot spill that, so a
small worker would pause and never resume. This imports ``distributed``, which is slow, so it is
itself imported only once there is a cluster.
"""

import ctypes
import sys
from contextlib import suppress

from distributed import Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from kmedist.compute import dask_internals

# Below the share of its memory at which a worker starts to spill.
_CROWDED = 0.55
_MILLISECONDS = 100


class MemoryTrimPlugin(WorkerPlugin):
    """Releases freed memory whenever a worker nears its limit."""

    name = "kmedist-trimming"
    idempotent = True

    def setup(self, worker: Worker) -> None:
        def trim() -> None:
            limit = dask_internals.worker_info(worker).memory_limit
            if limit and dask_internals.worker_memory_in_use(worker) > _CROWDED * limit:
                _release_freed_memory()

        self._callback = PeriodicCallback(trim, _MILLISECONDS)
        self._callback.start()

    def teardown(self, worker: Worker) -> None:
        self._callback.stop()


def _release_freed_memory() -> None:
    # pyarrow may not be imported, or another thread may be part of the way through importing it.
    with suppress(KeyError, AttributeError):
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
