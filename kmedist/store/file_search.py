"""Looking for files. fsspec's own ``exists``, ``find`` and ``glob`` take any failure to mean that nothing is there."""

import sys
from typing import Any

from fsspec import AbstractFileSystem

from kmedist.cluster.storage_faults import Fault, classify, is_passing, storage_failure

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
    return _strict(filesystem).find(path, detail=True)


def matching(filesystem: AbstractFileSystem, pattern: str) -> dict[str, Details]:
    return _strict(filesystem).glob(pattern, detail=True)


def _strict(filesystem: AbstractFileSystem) -> AbstractFileSystem:
    # Object stores list a whole prefix at once, with code of their own that raises.
    return filesystem if filesystem.async_impl else _StrictListing(filesystem)


class _StrictListing(AbstractFileSystem):
    """A view of a file system whose passing faults are no OSError, so that fsspec's walk cannot skip them."""

    cachable = False

    def __init__(self, filesystem: AbstractFileSystem) -> None:
        super().__init__()
        self._filesystem = filesystem
        self._strip_protocol = filesystem._strip_protocol

    def info(self, path: str, **options: object) -> Details:
        return self._filesystem.info(path)

    def ls(self, path: str, detail: bool = True, **options: object) -> list[Details]:
        earlier = sys.exception()
        try:
            return self._filesystem.ls(path, detail=detail)
        except OSError as error:
            if is_passing(error, earlier):
                raise storage_failure(path, error) from error
            raise
