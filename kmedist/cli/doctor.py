import os
import uuid
from typing import Annotated, Any

from typer import Argument

from kmedist.cli.command import Result
from kmedist.errors import ClusterError

_LEAST_BYTES_PER_THREAD = 500 * 10**6


def doctor(
    paths: Annotated[
        list[str] | None, Argument(help="Files, folders or URLs that a job will use.")
    ] = None,
) -> Result:
    """Check the installation, the cluster's workers and their versions, and that they see the same paths."""
    import numpy as np

    import kmedist as km
    from kmedist.cluster.execution import active_client
    from kmedist.cluster.planning import Resources
    from kmedist.errors import warn

    client = active_client()
    workers: Any = client.scheduler_info(n_workers=-1)["workers"] if client else {}
    lines = [
        f"kmedist {km.__version__}, on {len(workers) or 'no'} worker(s) and {Resources.current().threads} thread(s)"
    ]
    if client:
        lines.append(
            f"ok  the scheduler at {client.scheduler.address} and every worker have this client's versions"
        )
    if small := [
        name
        for name, each in workers.items()
        if 0 < each["memory_limit"] < _LEAST_BYTES_PER_THREAD * each["nthreads"]
    ]:
        warn(
            "little-memory",
            f"{len(small)} worker(s) have under 500 MB for each thread. Give them fewer threads.",
        )
    for path in paths or ():
        lines.append(f"ok  {path} {_checked(path)}")
    value = float(np.asarray(km.gram([[0.0]], [[1.0]], kernel=km.RBF(1.0)).values)[0, 0])
    if abs(value - np.exp(-0.5)) > 1e-5:
        raise ClusterError(
            f"A kernel that should be {np.exp(-0.5):.5f} came out as {value:.5f}. Install kmedist afresh."
        )
    lines.append("ok  a small job gave the right answer")
    return Result(
        {"version": km.__version__, "n_workers": len(workers), "paths": paths or []},
        "\n".join(lines),
    )


def _checked(path: str) -> str:
    """A folder of the same name on a worker's own disk would not do, so a new file has to show there too."""
    from kmedist.cluster.execution import require_visible
    from kmedist.errors import OptionError
    from kmedist.store.location import Location, storage_errors

    location = Location.of(path)
    with storage_errors(location):
        filesystem, inner = location.filesystem()
        if not location.exists():
            raise OptionError(
                f"There is nothing at {path}. For an output, give the folder or bucket that will hold it."
            )
        require_visible(location.url)
        if location.is_file() or ("://" not in location.url and not os.access(inner, os.W_OK)):
            return "is there"
        (probe := location / f".kmedist-doctor-{uuid.uuid4().hex}").write_bytes(b"")
        try:
            require_visible(probe.url)
        finally:
            filesystem.rm_file(probe.filesystem()[1])
    return "is there, shared and writable"
