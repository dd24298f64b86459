"""Making workers hand freed memory back.

Arrow and glibc keep hundreds of megabytes that tasks have freed. Dask cannot spill that, so a small worker would
pause and never resume.
"""

import ctypes
import sys
from contextlib import suppress
from typing import Any

from distributed import WorkerPlugin
from tornado.ioloop import PeriodicCallback

# Below the share of its memory at which a worker starts to spill.
_CROWDED = 0.55
_MILLISECONDS = 100


class MemoryTrimPlugin(WorkerPlugin):
    name, idempotent = "kmedist-trimming", True

    def setup(self, worker: Any) -> None:
        def trim() -> None:
            limit = worker.memory_manager.memory_limit
            if limit and worker.monitor.get_process_memory() > _CROWDED * limit:
                _release()

        self._callback = PeriodicCallback(trim, _MILLISECONDS)
        self._callback.start()

    def teardown(self, worker: Any) -> None:
        self._callback.stop()


def _release() -> None:
    if hasattr(arrow := sys.modules.get("pyarrow"), "default_memory_pool"):
        arrow.default_memory_pool().release_unused()  # type: ignore[union-attr]
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
