"""Looking for files, without taking a failure to mean that nothing is there.

fsspec's own ``exists``, ``find`` and ``glob`` make that mistake.
"""

import os
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem

from kmedist.compute.storage_faults import Fault, classify, is_passing, reason_for, storage_failure
from kmedist.errors import DataError, warn
from kmedist.store.zarr_internals import FileSystemView

Details = dict[str, Any]


def details_of(filesystem: AbstractFileSystem, path: str) -> Details | None:
    """Give fsspec's ``info`` of a file or folder, or None if there is nothing at the path."""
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
    """Find every file below a folder, and give its ``info`` by its path."""
    return _strict(filesystem).find(path, detail=True)


class InputSearch:
    """A search for a user's files, which follows links.

    It refuses a folder that it cannot list, unless ``is_ignored`` is true of the folder's name.
    """

    def __init__(self, filesystem: AbstractFileSystem, is_ignored: Callable[[str], bool]) -> None:
        self._view = filesystem if filesystem.async_impl else _InputListing(filesystem, is_ignored)

    def files_below(self, path: str) -> dict[str, Details]:
        return self._view.find(path, detail=True)

    def matching(self, pattern: str) -> dict[str, Details]:
        """Find every file or folder that matches a glob, and give its ``info`` by its path."""
        if isinstance(self._view, _InputListing):
            self._view.pattern = pattern
        return self._view.glob(pattern, detail=True)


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


class _InputListing(_StrictListing):
    """Shows a link as what it leads to. It lists only folders that can match its ``pattern``."""

    def __init__(self, filesystem: AbstractFileSystem, is_ignored: Callable[[str], bool]) -> None:
        super().__init__(filesystem)
        self._is_ignored = is_ignored
        self.pattern = "**"

    def info(self, path: str, **options: object) -> Details:
        return self._followed(self.filesystem.info(path))

    def ls(self, path: str, detail: bool = True, **options: object) -> list[Details]:
        wanted = self.pattern.partition("**")[0].split("/")[:-1]
        if not all(map(fnmatchcase, path.split("/"), wanted)):
            return []
        try:
            entries = super().ls(path)
        except OSError as error:
            is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            if is_absent or self._is_ignored(os.path.basename(path)):
                return []
            raise DataError(
                f"Cannot list {path}: {reason_for(error)}. Mend its permissions, or give a glob "
                "that leaves it out."
            ) from error
        return [self._followed(entry) for entry in entries if not self._leads_back(entry)]

    def _is_link(self, entry: Details) -> bool:
        return bool(entry.get("islink")) and "file" in self.filesystem.protocol

    def _leads_back(self, entry: Details) -> bool:
        """Tell whether an entry links to a folder above it, which would be listed for ever."""
        if not self._is_link(entry):
            return False
        above = map(os.path.realpath, Path(entry["name"]).parents)
        return os.path.realpath(entry["name"]) in above

    def _followed(self, entry: Details) -> Details:
        if not self._is_link(entry):
            return entry
        name = entry["name"]
        if os.path.exists(name):
            return self.filesystem.info(os.path.realpath(name)) | {"name": name}
        if not self._is_ignored(os.path.basename(name)):
            warn("files-left-out", f"The link {name} leads nowhere. Mend it if it is to be read.")
        return entry
