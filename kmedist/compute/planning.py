"""How large blocks should be, and whether an array fits in the workers' memory."""

import math
from dataclasses import dataclass

from kmedist.compute import dask_internals
from kmedist.compute.execution import active_client, current_worker, local_threads

# Stored chunks depend on the data alone, so that any cluster can resume any other's job.
CHUNK_BYTES = 16 * 2**20
_MIN_CHUNK_ROWS = 2**16
_WANTED_CHUNKS = 64
# A worker's interpreter and libraries, before it holds any data.
_IDLE_BYTES = 300 * 2**20
# Dask starts to spill at this share of a worker's limit.
_SPILL_SHARE = 0.7


def chunk_rows(n_rows: int, row_bytes: int) -> int:
    """Choose the rows per chunk: enough to repay a task, and few enough to share out."""
    wanted = max(_MIN_CHUNK_ROWS, math.ceil(n_rows / _WANTED_CHUNKS))
    fitting = CHUNK_BYTES // max(1, row_bytes)
    return max(1, min(wanted, fitting, n_rows))


@dataclass(frozen=True)
class Resources:
    """What the active cluster, or this machine, has to work with."""

    threads: int
    spare_bytes: int
    one_host: bool

    @classmethod
    def current(cls) -> "Resources":
        """Find the resources of a job that starts now. Within a task, they are one thread's."""
        this_worker = current_worker()
        if this_worker is not None:
            threads, limit = dask_internals.worker_info(this_worker)
            return cls(1, _spare(limit or dask_internals.memory_limit()) // threads, one_host=True)
        client = active_client()
        if client is None:
            return cls(local_threads(), client_bytes(), one_host=True)
        from distributed import LocalCluster

        workers = dask_internals.workers_of(client)
        one_host = isinstance(client.cluster, LocalCluster)
        if not workers:
            return cls(local_threads(), client_bytes(), one_host)
        default_limit = dask_internals.memory_limit() // len(workers)
        return cls(
            threads=sum(worker.threads for worker in workers),
            spare_bytes=sum(_spare(worker.memory_limit or default_limit) for worker in workers),
            one_host=one_host,
        )

    def can_hold(self, n_bytes: int) -> bool:
        """Tell whether an array can stay in memory, with room for another and for tasks."""
        return 2 * n_bytes <= self.spare_bytes

    @property
    def block_bytes(self) -> int:
        """The size for blocks that live in memory only."""
        return max(2**20, min(2 * CHUNK_BYTES, self.spare_bytes // self.threads // 16))


def client_bytes() -> int:
    """Give the memory that this process can spare."""
    return _spare(dask_internals.memory_limit())


def _spare(limit: int) -> int:
    """Give the part of a process's memory limit that is left for data."""
    return max(limit // 10, int(_SPILL_SHARE * limit) - _IDLE_BYTES)
