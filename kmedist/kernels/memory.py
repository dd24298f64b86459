"""Refusing, before they are allocated, arrays that this process could not hold."""

import math
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

from kmedist.errors import OptionError

# Smaller requests are not worth reading the limits for.
_SMALL_BYTES = 2**26
_PROCESS = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")
FEWER_FEATURES = "Lower n_components (--n-components), or run where there is more memory."


def require_memory(n_bytes: int, purpose: str, remedy: str = FEWER_FEATURES) -> None:
    """Raise unless ``n_bytes`` more can be allocated here. ``purpose`` begins the message."""
    if n_bytes <= _SMALL_BYTES:
        return
    room, limit = min(_room_under_limits())
    if n_bytes > room:
        raise OptionError(
            f"{purpose} would take about {n_bytes / 1e9:,.1f} GB of memory, "
            f"but {limit} leaves {max(room, 0) / 1e9:,.1f} GB. {remedy}"
        )


def _room_under_limits() -> list[tuple[float, str]]:
    """List, for each limit on this process, the bytes that it leaves and its name."""
    mapped, resident, data = _bytes_in_use()
    rooms = [(_worker_memory_limit() - resident, "the worker's memory limit")]
    if sys.platform != "win32":
        import resource

        rooms.append((os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE - resident, "this machine"))
        rooms.append((_cgroup_limit() - resident, "the container's or batch job's limit"))
        for kind, used, flag in (
            (resource.RLIMIT_AS, mapped, "-v"),
            (resource.RLIMIT_DATA, data, "-d"),
        ):
            limit, _ = resource.getrlimit(kind)
            if limit != resource.RLIM_INFINITY:
                rooms.append((limit - used, f"the process's limit (ulimit {flag})"))
    return rooms


def _bytes_in_use() -> tuple[int, int, int]:
    """Read this process's address space, resident memory and data segment; zeros if unknown."""
    try:
        sizes = [int(pages) * mmap.PAGESIZE for pages in (_PROCESS / "statm").read_text().split()]
    except OSError:
        return 0, 0, 0
    return sizes[0], sizes[1], sizes[5]


def _cgroup_limit() -> float:
    """Find the tightest hard limit of this process's control group and those above (v1 or v2)."""
    try:
        memberships = (_PROCESS / "cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    limit = math.inf
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            # A group without a limit has no such file, or "max" in it.
            with suppress(OSError, ValueError):
                if not controllers:
                    limit = min(limit, int((_CGROUPS / folder / "memory.max").read_text()))
                elif "memory" in controllers.split(","):
                    limit = min(
                        limit,
                        int((_CGROUPS / "memory" / folder / "memory.limit_in_bytes").read_text()),
                    )
    return limit


def _worker_memory_limit() -> float:
    """Read the memory limit of the Dask worker that runs this task, or infinity if none does.

    Formulas must not import Dask. If nothing else has imported it, this is no worker.
    """
    try:
        return sys.modules["distributed"].get_worker().memory_manager.memory_limit or math.inf
    except (KeyError, ValueError):
        return math.inf
