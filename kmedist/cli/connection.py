"""Connecting to the cluster that a command's flags ask for."""

import logging
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from kmedist.cli.options import Running

if TYPE_CHECKING:
    from distributed import Client


def wants_cluster(running: Running) -> bool:
    """Whether a flag, or Dask's own configuration, asks for a cluster."""
    import dask

    if any(value is not None for value in (running.scheduler, running.workers, running.memory)):
        return True
    return bool(_tls_files(running)) or bool(dask.config.get("scheduler-address", None))


def connect_to_cluster(running: Running) -> "AbstractContextManager[Client]":
    """Join or start the cluster, for the length of a ``with`` block."""
    from distributed import Security

    from kmedist import connect

    # Dask logs tracebacks when it loses its scheduler, which the command's own message covers.
    for name in ("distributed", "distributed.client", "tornado.application", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    files = _tls_files(running)
    security = Security(require_encryption=True, **files) if files else None
    return connect(
        running.scheduler, workers=running.workers, memory=running.memory, security=security
    )


def _tls_files(running: Running) -> dict[str, str]:
    """The TLS flags that were given, by their names in Dask's ``Security``."""
    files = {
        "tls_ca_file": running.tls_ca_file,
        "tls_client_cert": running.tls_cert,
        "tls_client_key": running.tls_key,
    }
    return {name: path for name, path in files.items() if path is not None}
