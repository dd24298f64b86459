"""How large blocks should be, and whether an array fits in the workers' memory."""

from dataclasses import dataclass

from kmedist.cluster.execution import active_client, current_worker, local_threads

# Stored chunks depend on the data alone, so that any cluster can resume any other's job.
CHUNK_BYTES = 16 * 2**20
_FEWEST_ROWS = 2**16
_WANTED_CHUNKS = 64
# A worker's interpreter and libraries, before it holds any data.
_IDLE_BYTES = 300 * 2**20


def chunk_rows(n_rows: int, row_bytes: int) -> int:
    """Rows per chunk: enough to repay a task, few enough to spread over workers and fit anywhere."""
    return max(
        1,
        min(
            max(_FEWEST_ROWS, -(-n_rows // _WANTED_CHUNKS)),
            CHUNK_BYTES // max(1, row_bytes),
            n_rows,
        ),
    )


@dataclass(frozen=True)
class Resources:
    """What the active cluster, or this machine, has to work with."""

    threads: int
    spare_bytes: int
    one_host: bool

    @classmethod
    def current(cls) -> "Resources":
        from distributed import LocalCluster
        from distributed.system import MEMORY_LIMIT

        if worker := current_worker():
            return cls(
                1,
                _spare(worker.memory_manager.memory_limit or MEMORY_LIMIT) // worker.state.nthreads,
                True,
            )
        client = active_client()
        workers = list(client.scheduler_info(n_workers=-1)["workers"].values()) if client else []
        if not workers:
            return cls(local_threads(), client_bytes(), client is None)
        return cls(
            sum(worker["nthreads"] for worker in workers),
            sum(
                _spare(worker["memory_limit"] or MEMORY_LIMIT // len(workers)) for worker in workers
            ),
            isinstance(client.cluster, LocalCluster),
        )

    def can_hold(self, n_bytes: int) -> bool:
        """Whether an array can stay in memory, leaving room for one more like it and for running tasks."""
        return 2 * n_bytes <= self.spare_bytes

    @property
    def block_bytes(self) -> int:
        """The size for blocks that live in memory only."""
        return max(2**20, min(2 * CHUNK_BYTES, self.spare_bytes // self.threads // 16))


def _spare(limit: int) -> int:
    # Dask starts to spill at 70% of a worker's limit.
    return max(limit // 10, int(0.7 * limit) - _IDLE_BYTES)


def client_bytes() -> int:
    """The memory that this process can spare."""
    from distributed.system import MEMORY_LIMIT

    return _spare(MEMORY_LIMIT)
