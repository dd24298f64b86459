"""Looking for files, without taking a failure to mean that nothing is there.

fsspec's own ``exists``, ``find`` and ``glob`` make that mistake.
"""

import sys
from typing import Any

from fsspec import AbstractFileSystem

from kmedist.cluster.storage_faults import Fault, classify, is_passing, storage_failure
from kmedist.store._compat import FileSystemView

Details = dict[str, Any]


def details_of(filesystem: AbstractFileSystem, path: str) -> Details | None:
    """fsspec's ``info`` of a file or folder, or None if there is none."""
    earlier = sys.exception()
    try:
        return filesystem.info(path)
    except Exception as error:
        fault = classify(error, earlier)
        is_no_path = isinstance(error, NotADirectoryError) or (
            fault is None and isinstance(error, ValueError)
        )
        if fault is Fault.MISSING or is_no_path:
            return None
        raise


def files_below(filesystem: AbstractFileSystem, path: str) -> dict[str, Details]:
    """Every file below a folder, by its path."""
    return _strict(filesystem).find(path, detail=True)


def matching(filesystem: AbstractFileSystem, pattern: str) -> dict[str, Details]:
    """Every file or folder that matches a glob pattern, by its path."""
    return _strict(filesystem).glob(pattern, detail=True)


def _strict(filesystem: AbstractFileSystem) -> AbstractFileSystem:
    # Object stores list a whole prefix at once, with code of their own that raises.
    return filesystem if filesystem.async_impl else _StrictListing(filesystem)


class _StrictListing(FileSystemView):
    """A file system whose passing faults are no OSError, so that fsspec's walk cannot skip them."""

    def info(self, path: str, **options: object) -> Details:
        return self.filesystem.info(path)

    def ls(self, path: str, detail: bool = True, **options: object) -> list[Details]:
        earlier = sys.exception()
        try:
            return self.filesystem.ls(path, detail=detail)
        except OSError as error:
            if is_passing(error, earlier):
                raise storage_failure(path, error) from error
            raise
