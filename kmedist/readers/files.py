"""From a path, folder, glob or archive to a list of files."""

import functools
import os
import posixpath
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import fsspec

from kmedist.cluster.storage_faults import Fault, classify, is_passing, reason_for, storage_failure
from kmedist.errors import DataError, KmedistError, OptionError, StorageError, listing, warn
from kmedist.readers.stored_file import StoredFile
from kmedist.store.file_search import details_of, files_below, matching

_FORMATS = {
    "text": ("csv", "tsv", "tab", "dat", "data"),
    "txt": ("txt",),
    "parquet": ("parquet", "pq", "parq"),
    "excel": ("xlsx", "xlsm"),
    "arrays": ("npy", "npz", "h5", "hdf5", "hdf"),
    "fcs": ("fcs", "lmd"),
    "anndata": ("h5ad",),
    "zip": ("zip",),
    "zarr": ("zarr",),
}
_FORMAT_OF = {extension: name for name, extensions in _FORMATS.items() for extension in extensions}
_EXTENSION = re.compile(rf"(?:\.({'|'.join(_FORMAT_OF)}))?(?:\.(?:gz|bz2|xz))?$", re.IGNORECASE)
_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_HIDDEN = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/|_(SUCCESS|metadata|common_metadata|committed|started|temporary))"
)


@dataclass(frozen=True)
class File:
    """``name`` is for messages, ``relative`` is below the folder that all share, and ``stamp`` changes with the file.

    ``member`` names a file within the zip archive at ``url``.
    """

    url: str
    name: str
    relative: str
    size: int
    stamp: Any
    member: str | None = None
    is_folder: bool = False

    def open_stored(self) -> StoredFile:
        """The file at ``url``, as it is stored."""
        place = self.name or self.url
        with file_errors(place):
            if "://" not in self.url:
                return StoredFile(open(self.url, "rb"), place)
            filesystem, path = fsspec.url_to_fs(self.url)
            return StoredFile(filesystem.open(path, "rb"), place)

    def archive(self) -> zipfile.ZipFile:
        return _archive(replace(self, name="", relative="", size=0, member=None), os.getpid())


@functools.lru_cache(maxsize=2)
def _archive(file: File, process: int) -> zipfile.ZipFile:
    """Kept open, or each of thousands of members would read the whole index again."""
    return zipfile.ZipFile(file.open_stored())


@contextmanager
def file_errors(name: str, form: str | None = None) -> Iterator[None]:
    """Name the file in a failure. With ``form``, another library is parsing it, and may raise anything."""
    earlier = sys.exception()
    try:
        yield
    except StorageError:
        # A handle that has gone stale must not outlast the fault.
        _archive.cache_clear()
        raise
    except KmedistError:
        raise
    except Exception as error:
        fault = classify(error, earlier)
        if fault is Fault.PASSING or (form is None and is_passing(error, earlier)):
            _archive.cache_clear()
            raise storage_failure(name, error) from error
        if fault is Fault.MISSING:
            raise DataError(
                f"There is no file {name}, or a worker cannot see it. Check the path; on a cluster, use one that "
                "every worker shares."
            ) from error
        if form is None and fault is None:
            raise
        if form is None or isinstance(error, PermissionError):
            raise DataError(
                f"Cannot read {name}: {reason_for(error)}. Check the path and its permissions."
            ) from error
        raise DataError(
            f"Cannot read {name} as {form}: {error}. Check that the file is whole, or export it again."
        ) from error


def without_extension(name: str) -> str:
    return _EXTENSION.sub("", name, count=1)


def _format(name: str) -> str | None:
    return _FORMAT_OF.get((_EXTENSION.search(name)[1] or "").lower())  # type: ignore[index]


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def list_files(source: Any, ignoring: Sequence[str] = ()) -> tuple[list[File], bool]:
    """The files, and whether the source is of a kind that holds many. ``ignoring`` names label tables."""
    paths = [source] if is_path(source) else source
    if (
        not isinstance(paths, list | tuple)
        or not paths
        or not all(is_path(each) and os.fspath(each) for each in paths)
    ):
        raise DataError(
            f"Expected a path, a list of paths or a frame, not {source!r:.60}. For arrays, use Bags.from_arrays."
        )
    files, several = [], not is_path(source)
    for path in map(os.fspath, paths):
        with file_errors(path):
            found, is_many = _expand(path, ignoring)
        for file in found:
            members = _members(file, ignoring) if _format(file.name) == "zip" else [file]
            files += members
            is_many |= len(members) > 1
        several |= is_many
    if repeated := [
        place for place, count in Counter((f.url, f.member) for f in files).items() if count > 1
    ]:
        raise OptionError(f"{repeated[0][0]} is given twice. Give each file once.")
    shared = len(posixpath.commonprefix([file.relative for file in files]).rpartition("/")[0])
    return [replace(file, relative=file.relative[shared:].lstrip("/")) for file in files], several


def _expand(path: str, ignoring: Sequence[str]) -> tuple[list[File], bool]:
    try:
        filesystem, inner = (
            fsspec.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)
        )
    except (ImportError, ValueError) as error:
        raise OptionError(f"Cannot use {path}: {error}") from error
    filesystem.invalidate_cache()
    inner, is_local = filesystem._strip_protocol(inner), "file" in filesystem.protocol
    outer = path[path.index("::") :] if "::" in path and not is_local else ""

    def file(found: str, info: dict[str, Any], name: str | None = None) -> File:
        info = filesystem.info(os.path.realpath(found)) if info.get("islink") else info
        url = found if is_local else filesystem.unstrip_protocol(found) + outer
        if is_folder := info["type"] == "directory":
            inside = files_below(filesystem, found)
            stamp: Any = str(sorted((each, _stamp(about)) for each, about in inside.items()))
            info = {"size": sum(about["size"] for about in inside.values())}
        else:
            stamp = _stamp(info)
        shown = name or (os.path.relpath(found) if is_local and not os.path.isabs(path) else url)
        return File(url, shown, found, info["size"] or 0, stamp, is_folder=is_folder)

    details = details_of(filesystem, inner)
    if details and details["type"] == "file":
        return [file(inner, details, path)], False
    if details and details["type"] == "directory":
        found = files_below(filesystem, inner)
        if any(f"{inner}/{mark}" in found for mark in _ZARR_MARKS):
            return [file(inner, {"type": "directory"}, path)], False
        visible = [name for name in found if not _HIDDEN.search(name[len(inner) :])]
        stores = {re.sub(r"(?i)(?<=\.zarr)/.*", "", name[len(inner) :]) for name in visible}
        found = {inner + name: found.get(inner + name, {"type": "directory"}) for name in stores}
        names = _data_among(list(found), path, ignoring)
    else:
        found = matching(filesystem, inner) if re.search(r"[*?\[]", inner) else {}
        names = [
            name
            for name, info in found.items()
            if (info["type"] != "directory" or _format(name) == "zarr")
            and posixpath.basename(name) not in ignoring
            and not _HIDDEN.search(posixpath.basename(name))
        ]
        if not names:
            raise DataError(f"There is no file {path}. Check the path.")
    return [file(name, found[name]) for name in sorted(names, key=natural_order)], True


def _stamp(info: dict[str, Any]) -> str:
    changed = next(
        (info[key] for key in ("ETag", "mtime", "LastModified", "created") if info.get(key)), None
    )
    return f"{info['size']} {changed}"


def _members(file: File, ignoring: Sequence[str]) -> list[File]:
    with file_errors(file.name, "a zip archive"):
        infos = {each.filename: each for each in file.archive().infolist() if not each.is_dir()}
    names = [name for name in infos if not _HIDDEN.search(name)]
    if len(names) == 1:
        return [replace(file, member=names[0], size=infos[names[0]].file_size)]
    folder = without_extension(file.relative)
    return [
        replace(
            file,
            name=f"{file.name}/{name}",
            relative=f"{folder}/{name}",
            member=name,
            size=infos[name].file_size,
        )
        for name in sorted(_data_among(names, file.name, ignoring), key=natural_order)
    ]


def _data_among(names: list[str], folder: str, ignoring: Sequence[str]) -> list[str]:
    """The files of the commonest format. Beside other formats, a .txt file is taken for a note."""
    formats = {name: _format(name) for name in names if posixpath.basename(name) not in ignoring}
    counts = Counter(filter(None, formats.values()))
    if not counts:
        raise DataError(
            f"{folder} holds no file of a known format (it has {listing(map(posixpath.basename, formats)) or 'none'}). "
            "To read files whatever their extension, give a glob such as 'folder/*'."
        )
    chosen = max(counts, key=lambda name: (counts[name], name != "txt", name != "text"))
    others = [name for name, form in formats.items() if form not in (chosen, None)]
    if others := [
        posixpath.basename(name)
        for name in others
        if not re.search(r"(?i)read.?me|licen[cs]e", name)
    ]:
        warn(
            "files-left-out",
            f"Most files in {folder} are of another format than {listing(others)}, which were left out. "
            "To choose the files yourself, give a glob.",
        )
    return [
        name
        for name, form in formats.items()
        if form == chosen and not re.search(r"(?i)/readme\.txt$", name)
    ]


def natural_order(name: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [
        (int(each), each) if i % 2 else each
        for i, each in enumerate(re.split(r"([0-9]{1,18})", name))
    ]
