"""Finding what would make a job hang or fail: other versions on the cluster, and unseen paths.

The functions that run on the cluster are nested, so they are sent by value. Versions can then be
asked even where kmedist is missing.
"""

import weakref
from typing import TYPE_CHECKING

from kmedist.errors import ClusterError, StorageError, listing

if TYPE_CHECKING:
    from distributed import Client

PACKAGES = (
    "kmedist",
    "dask",
    "distributed",
    "numpy",
    "scipy",
    "numba",
    "pandas",
    "pyarrow",
    "scikit-learn",
    "zarr",
)
_VISIBLE_URLS: "weakref.WeakKeyDictionary[Client, set[str]]" = weakref.WeakKeyDictionary()


def versions_on(client: "Client") -> dict[str, dict[str, str | None]]:
    """Collect the packages' versions here, on the scheduler and on each worker.

    A package that is not installed has the version None.
    """

    def versions(names: tuple[str, ...]) -> dict[str, str | None]:
        import platform
        from importlib import metadata

        installed: dict[str, str | None] = {"Python": platform.python_version()}
        for name in names:
            try:
                installed[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                installed[name] = None
        return installed

    workers = client.run(versions, PACKAGES, on_error="ignore")
    return {
        "here": versions(PACKAGES),
        "the scheduler": client.run_on_scheduler(versions, PACKAGES),
        **workers,
    }


def check_versions(client: "Client") -> None:
    """Refuse a cluster with another kmedist, or another minor version of any other package."""
    places = versions_on(client)
    here = places.pop("here")
    for place, there in places.items():
        faults = [
            f"{name} is {_describe_version(version)} on {place}, but {here[name]} here"
            for name, version in there.items()
            if _minor_version(name, version) != _minor_version(name, here[name])
        ]
        if faults:
            raise ClusterError(
                f"{'; '.join(faults)}. "
                "Use one environment for the client, the scheduler and the workers."
            )


def _minor_version(package: str, version: str | None) -> str | None:
    """Cut a version to the part that must be the same everywhere."""
    if package == "kmedist" or version is None:
        return version
    return ".".join(version.split(".")[:2])


def _describe_version(version: str | None) -> str:
    return f"version {version}" if version else "not installed"


def check_visible(client: "Client", url: str) -> None:
    """Refuse an absolute path or a URL at which some worker finds nothing."""

    def problem(url: str) -> tuple[str, bool] | None:
        """Say why the worker cannot see the URL, and whether that may pass."""
        import fsspec

        from kmedist.compute.storage_faults import Fault, classify

        try:
            filesystem, path = fsspec.url_to_fs(url)
            filesystem.invalidate_cache()
            filesystem.info(path)
        except Exception as error:
            fault = classify(error)
            if fault is Fault.MISSING:
                return "it is not there", False
            return f"{type(error).__name__}: {error}", fault is Fault.PASSING
        return None

    visible = _VISIBLE_URLS.setdefault(client, set())
    if url in visible:
        return
    answers = client.run(problem, url, on_error="ignore")
    problems = {worker: answer for worker, answer in answers.items() if answer}
    lasting = {worker: why for worker, (why, may_pass) in problems.items() if not may_pass}
    if lasting:
        why = next(iter(lasting.values()))
        raise ClusterError(
            f"Worker {listing(lasting, 3)} cannot see {url} ({why}). Use a file system that every "
            "worker shares, or an object store whose credentials are in each worker's environment."
        )
    if problems:
        why, _ = next(iter(problems.values()))
        raise StorageError(
            f"Storage failed at {url}, on worker {listing(problems, 3)}: {why}. "
            "Once that is mended, run the same job again to resume."
        )
    # An adaptive cluster may have had no worker to ask.
    if answers:
        visible.add(url)
