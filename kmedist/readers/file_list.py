"""From a path, folder, glob or zip archive to a list of files."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import fsspec

from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.readers.files import File, file_errors, is_path, natural_order
from kmedist.readers.formats.registry import extension_of, format_by_extension, without_extension
from kmedist.store.file_search import details_of, files_below, matching

# What fsspec tells of a file or a folder.
FileInfo: TypeAlias = dict[str, Any]

_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_HIDDEN = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/|_(SUCCESS|metadata|common_metadata|committed|started|temporary))"
)


def list_files(source: object, ignoring: Sequence[str] = ()) -> tuple[list[File], bool]:
    """The files of a source, and whether it is of a kind that holds many.

    ``ignoring`` has the base names of label tables, which may lie among the data.
    """
    files: list[File] = []
    holds_many = not is_path(source)
    for path in _paths_of(source):
        with file_errors(path):
            expanded, is_collection = _expand(path, ignoring)
        holds_many |= is_collection
        for file in expanded:
            members = _zip_members(file, ignoring) if extension_of(file.name) == "zip" else [file]
            files += members
            holds_many |= len(members) > 1
    for (url, _), count in Counter((file.url, file.member) for file in files).items():
        if count > 1:
            raise OptionError(f"{url} is given twice. Give each file once.")
    shared_folder = posixpath.commonprefix([file.relative for file in files]).rpartition("/")[0]
    start = len(shared_folder)
    return [replace(file, relative=file.relative[start:].lstrip("/")) for file in files], holds_many


def _paths_of(source: object) -> list[str]:
    paths = [source] if is_path(source) else source
    if (
        not isinstance(paths, list | tuple)
        or not paths
        or not all(is_path(path) and os.fspath(path) for path in paths)
    ):
        raise DataError(
            f"Expected a path, a list of paths or a frame, not {source!r:.60}. For arrays, use "
            "Bags.from_arrays."
        )
    return [os.fspath(path) for path in paths]


class _SourcePath:
    """A path as the user wrote it, with its file system and its form within that system."""

    def __init__(self, path: str) -> None:
        self.written = path
        try:
            if "://" in path:
                self.filesystem, inner = fsspec.url_to_fs(path)
            else:
                self.filesystem = fsspec.filesystem("file")
                inner = path
        except (ImportError, ValueError) as error:
            raise OptionError(f"Cannot use {path}: {error}") from error
        self.filesystem.invalidate_cache()
        self.inner: str = self.filesystem._strip_protocol(inner)
        self._is_local = "file" in self.filesystem.protocol
        # The later links of a chained URL, such as zip://a.csv::s3://bucket/a.zip.
        self._chain = path[path.index("::") :] if "::" in path and not self._is_local else ""

    def file_at(self, inner: str, info: FileInfo, name: str | None = None) -> File:
        """Describe a file or a Zarr folder that this path led to."""
        if info.get("islink"):
            info = self.filesystem.info(os.path.realpath(inner))
        url = inner if self._is_local else self.filesystem.unstrip_protocol(inner) + self._chain
        is_folder = info["type"] == "directory"
        if is_folder:
            inside = files_below(self.filesystem, inner)
            stamp = str(sorted((path, _stamp(about)) for path, about in inside.items()))
            size = sum(about["size"] for about in inside.values())
        else:
            stamp = _stamp(info)
            size = info["size"] or 0
        if name is None:
            is_relative = self._is_local and not os.path.isabs(self.written)
            name = os.path.relpath(inner) if is_relative else url
        return File(url, name, inner, size, stamp, is_folder=is_folder)


def _stamp(info: FileInfo) -> str:
    """A file's size, and whatever its storage has to tell one version from another."""
    keys = ("ETag", "mtime", "LastModified", "created")
    version = next((info[key] for key in keys if info.get(key)), None)
    return f"{info['size']} {version}"


def _expand(written: str, ignoring: Sequence[str]) -> tuple[list[File], bool]:
    """The files that one path stands for, and whether it is a folder of them or a glob."""
    path = _SourcePath(written)
    details = details_of(path.filesystem, path.inner)
    if details and details["type"] == "file":
        return [path.file_at(path.inner, details, written)], False
    if details and details["type"] == "directory":
        below = files_below(path.filesystem, path.inner)
        if any(f"{path.inner}/{mark}" in below for mark in _ZARR_MARKS):
            return [path.file_at(path.inner, {"type": "directory"}, written)], False
        infos = _visible_in_folder(path.inner, below)
        names = _data_among(list(infos), written, ignoring)
    else:
        infos = matching(path.filesystem, path.inner) if re.search(r"[*?\[]", path.inner) else {}
        names = [
            name
            for name, info in infos.items()
            if (info["type"] != "directory" or extension_of(name) == "zarr")
            and posixpath.basename(name) not in ignoring
            and not _HIDDEN.search(posixpath.basename(name))
        ]
        if not names:
            raise DataError(f"There is no file {written}. Check the path.")
    return [path.file_at(name, infos[name]) for name in sorted(names, key=natural_order)], True


def _visible_in_folder(folder: str, below: dict[str, FileInfo]) -> dict[str, FileInfo]:
    """The files that are not hidden. All those within a .zarr folder count as that folder."""
    tails = [name[len(folder) :] for name in below]
    names = {
        folder + re.sub(r"(?i)(?<=\.zarr)/.*", "", tail)
        for tail in tails
        if not _HIDDEN.search(tail)
    }
    return {name: below.get(name, {"type": "directory"}) for name in names}


def _zip_members(file: File, ignoring: Sequence[str]) -> list[File]:
    """The data files in an archive. A lone one goes by the archive's name."""
    with file_errors(file.name, "a zip archive"):
        members = file.archive().infolist()
        sizes = {member.filename: member.file_size for member in members if not member.is_dir()}
    names = [name for name in sizes if not _HIDDEN.search(name)]
    if len(names) == 1:
        return [replace(file, member=names[0], size=sizes[names[0]])]
    folder = without_extension(file.relative)
    return [
        replace(
            file,
            name=f"{file.name}/{name}",
            relative=f"{folder}/{name}",
            member=name,
            size=sizes[name],
        )
        for name in sorted(_data_among(names, file.name, ignoring), key=natural_order)
    ]


def _kind_of_file(name: str) -> str | None:
    """The name of a file's format. A .txt file is a kind apart, since it is often a note."""
    if extension_of(name) == "txt":
        return "txt"
    file_format = format_by_extension(name)
    return None if file_format is None else file_format.name


def _data_among(names: list[str], folder: str, ignoring: Sequence[str]) -> list[str]:
    """The files of the commonest format. Notes lose a tie, and then other text does."""
    kinds = {
        name: _kind_of_file(name) for name in names if posixpath.basename(name) not in ignoring
    }
    counts = Counter(kind for kind in kinds.values() if kind is not None)
    if not counts:
        present = listing(map(posixpath.basename, kinds)) or "none"
        raise DataError(
            f"{folder} holds no file of a known format (it has {present}). "
            "To read files whatever their extension, give a glob such as 'folder/*'."
        )
    chosen = max(counts, key=lambda kind: (counts[kind], kind != "txt", kind != "text"))
    left_out = [
        posixpath.basename(name)
        for name, kind in kinds.items()
        if kind not in (chosen, None) and not re.search(r"(?i)read.?me|licen[cs]e", name)
    ]
    if left_out:
        warn(
            "files-left-out",
            f"Most files in {folder} are of another format than {listing(left_out)}, which were "
            "left out. To choose the files yourself, give a glob.",
        )
    return [
        name
        for name, kind in kinds.items()
        if kind == chosen and not re.search(r"(?i)/readme\.txt$", name)
    ]
