"""`kmedist doctor`: checks to run before a long job."""

import math
import os
import uuid
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from kmedist.cli.outputs import Result
from kmedist.errors import ClusterError, OptionError, warn

if TYPE_CHECKING:
    from kmedist.compute.dask_internals import WorkerInfo

_MIN_BYTES_PER_THREAD = 500 * 10**6


def doctor(
    paths: Annotated[
        list[str] | None, Argument(help="Files, folders or URLs that a job will use.")
    ] = None,
) -> Result:
    """Check the installation, the cluster's workers and their versions, and that they see the same
    paths.
    """
    from kmedist import __version__
    from kmedist.compute import dask_internals
    from kmedist.compute.execution import active_client
    from kmedist.compute.planning import Resources

    client = active_client()
    workers = dask_internals.workers_of(client) if client else []
    n_threads = Resources.current().threads
    lines = [
        f"kmedist {__version__}, on {len(workers) or 'no'} worker(s) and {n_threads} thread(s)"
    ]
    if client:
        # Connecting has already compared the versions.
        lines.append(
            f"ok  the scheduler at {dask_internals.scheduler_address(client)} and every worker "
            "have this client's versions"
        )
    _warn_of_little_memory(workers)
    for path in paths or ():
        lines.append(f"ok  {path} {_check_path(path)}")
    _check_small_job()
    lines.append("ok  a small job gave the right answer")
    fields = {"version": __version__, "n_workers": len(workers), "paths": paths or []}
    return Result(fields, "\n".join(lines))


def _warn_of_little_memory(workers: "list[WorkerInfo]") -> None:
    n_small = sum(
        0 < worker.memory_limit < _MIN_BYTES_PER_THREAD * worker.threads for worker in workers
    )
    if n_small:
        warn(
            "little-memory",
            f"{n_small} worker(s) have under 500 MB for each thread. Give them fewer threads.",
        )


def _check_path(path: str) -> str:
    """Refuse a path that the workers do not share, and say what is known of one that they do."""
    from kmedist.compute.execution import require_visible
    from kmedist.store.location import Location, storage_errors

    location = Location.from_path(path)
    with storage_errors(location):
        filesystem, inner_path = location.filesystem()
        if not location.exists():
            raise OptionError(
                f"There is nothing at {path}. "
                "For an output, give the folder or bucket that will hold it."
            )
        require_visible(location.url)
        is_read_only = "://" not in location.url and not os.access(inner_path, os.W_OK)
        if location.is_file() or is_read_only:
            return "is there"
        # A worker's own disk may have a folder of the same name, so a new file has to show too.
        probe = location / f".kmedist-doctor-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        try:
            require_visible(probe.url)
        finally:
            filesystem.rm_file(probe.filesystem()[1])
    return "is there, shared and writable"


def _check_small_job() -> None:
    """Compute one value of a kernel, and compare it with its formula."""
    import numpy as np

    import kmedist as km

    value = float(np.asarray(km.gram([[0.0]], [[1.0]], kernel=km.RBF(1.0)).values)[0, 0])
    expected = math.exp(-0.5)
    if abs(value - expected) > 1e-5:
        raise ClusterError(
            f"A kernel that should be {expected:.5f} came out as {value:.5f}. "
            "Install kmedist afresh."
        )
