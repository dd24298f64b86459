"""A path or URL that a user gave, and the files that it leads to."""

import os
import posixpath
import re
from typing import Any, TypeAlias

import fsspec

from kmedist.errors import DataError, OptionError
from kmedist.read.files import UNVERSIONED, File
from kmedist.read.folders import is_hidden
from kmedist.store.file_search import InputSearch

# What fsspec tells of a file or a folder.
FileInfo: TypeAlias = dict[str, Any]

# The names that storages have for what tells one version of a file from another.
_VERSION_KEYS = (
    *("ETag", "mtime", "LastModified", "created", "etag", "Last-Modified", "last_modified"),
    *("modify", "modificationTime", "Content-MD5", "Digest", "CRC"),
)
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):[^/@]*@")


class SourcePath:
    """``shown`` is the path as messages have it, and ``inner`` as its file system does."""

    def __init__(self, path: str) -> None:
        self.shown = _without_password(path)
        try:
            if "://" in path:
                self.filesystem, inner = fsspec.url_to_fs(path)
            else:
                self.filesystem = fsspec.filesystem("file")
                inner = path
        except (ImportError, ValueError) as error:
            raise OptionError(f"Cannot use {self.shown}: {error}") from error
        self.filesystem.invalidate_cache()
        self.inner: str = self.filesystem._strip_protocol(inner)
        self.search = InputSearch(self.filesystem, is_hidden)
        self._is_local = "file" in self.filesystem.protocol
        # A URL may be chained, as zip://a.csv::s3://bucket/a.zip is.
        self._first_link, *self._later_links = path.split("::")

    def file_at(self, inner: str, info: FileInfo, name: str | None = None) -> File:
        """Describe a file or a Zarr folder that this path led to."""
        if info.get("islink"):
            info = self.filesystem.info(os.path.realpath(inner))
        url = inner if self._is_local else "::".join([self._url_of(inner), *self._later_links])
        if name is None:
            is_relative = self._is_local and not os.path.isabs(self.shown)
            name = os.path.relpath(inner) if is_relative else _without_password(url)
        if info["type"] != "directory":
            if info["size"] is None:
                raise DataError(f"The server does not tell the size of {name}. Download it first.")
            return File(url, name, inner, info["size"], _stamp(info))
        inside = self.search.files_below(inner)
        stamp = str(sorted((path, _stamp(about)) for path, about in inside.items()))
        size = sum(about["size"] for about in inside.values())
        return File(url, name, inner, size, stamp, is_folder=True)

    def _url_of(self, inner: str) -> str:
        """fsspec's paths lack a URL's host, port and account, so those come from the one given."""
        if not self.filesystem._get_kwargs_from_urls(self._first_link):
            return self.filesystem.unstrip_protocol(inner)
        given, query = re.split(r"(?=\?\w+=)|$", self._first_link, maxsplit=1)
        given = given.rstrip("/")
        own = self.inner.rstrip("/")
        while own and given.endswith(f"/{posixpath.basename(own)}") and "/" in own:
            given = given.rpartition("/")[0]
            own = own.rpartition("/")[0]
        return given + inner[len(own) :] + query


def _without_password(url: str) -> str:
    return _PASSWORD.sub(r"\1@", url)


def _stamp(info: FileInfo) -> str:
    """A file's size, and whatever its storage has to tell one version from another."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), UNVERSIONED)
    return f"{info['size']} {version}"
