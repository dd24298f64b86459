"""Finding, before a job, what would make it hang or fail: other versions on the cluster, and paths it cannot see.

The functions that run there are nested, so they are sent by value. Versions can be asked where kmedist is missing.
"""

import weakref
from typing import Any

from kmedist.errors import ClusterError, StorageError, listing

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
_SEEN: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def versions_on(client: Any) -> dict[str, dict[str, str | None]]:
    """For this process, the scheduler and each worker."""

    def versions(names: tuple[str, ...]) -> dict[str, str | None]:
        import platform
        from importlib import metadata

        found: dict[str, str | None] = {"Python": platform.python_version()}
        for name in names:
            try:
                found[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                found[name] = None
        return found

    workers = client.run(versions, PACKAGES, on_error="ignore")
    return {
        "here": versions(PACKAGES),
        "the scheduler": client.run_on_scheduler(versions, PACKAGES),
        **workers,
    }


def check_versions(client: Any) -> None:
    """kmedist must be the same everywhere, and the rest up to their minor version."""
    found = versions_on(client)
    here = found.pop("here")

    def series(name: str, version: str | None) -> Any:
        return version if name == "kmedist" or version is None else version.split(".")[:2]

    for place, there in found.items():
        if faults := [
            f"{name} is {f'version {version}' if version else 'not installed'} on {place}, but {here[name]} here"
            for name, version in there.items()
            if series(name, version) != series(name, here[name])
        ]:
            raise ClusterError(
                f"{'; '.join(faults)}. Use one environment for the client, the scheduler and the workers."
            )


def check_visible(client: Any, url: str) -> None:
    """That every worker finds something at an absolute path or a URL."""

    def problem(url: str) -> tuple[str, bool] | None:
        """Why the worker cannot see it, and whether that may pass."""
        import fsspec

        from kmedist.cluster.storage_faults import Fault, classify

        try:
            filesystem, path = fsspec.url_to_fs(url)
            filesystem.invalidate_cache()
            filesystem.info(path)
        except Exception as error:
            fault = classify(error)
            why = (
                "it is not there" if fault is Fault.MISSING else f"{type(error).__name__}: {error}"
            )
            return why, fault is Fault.PASSING
        return None

    if url in (seen := _SEEN.setdefault(client, set())):
        return
    answers = client.run(problem, url, on_error="ignore")
    problems = {worker: answer for worker, answer in answers.items() if answer}
    if blind := {worker: why for worker, (why, may_pass) in problems.items() if not may_pass}:
        raise ClusterError(
            f"Worker {listing(blind, 3)} cannot see {url} ({next(iter(blind.values()))}). Use a file system that every "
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
        seen.add(url)
