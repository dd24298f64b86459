"""Listing a source's data files, whether it is a path, a URL, a folder, a glob or a zip archive.

No data file is skipped in silence or read twice, and what systems leave beside the data is not
taken for it.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import fsspec

from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.read import limits
from kmedist.read.files import (
    UNVERSIONED,
    File,
    file_errors,
    is_path,
    natural_order,
    sizes_in_archive,
)
from kmedist.read.formats.registry import extension_of, format_name_of, without_extension
from kmedist.store.file_search import InputSearch, details_of, files_below
from kmedist.store.zarr_internals import options_in, path_within

# What fsspec tells of a file or a folder.
FileInfo: TypeAlias = dict[str, Any]

# The names that storages have for what tells one version of a file from another.
_VERSION_KEYS = (
    *("ETag", "mtime", "LastModified", "created", "etag", "Last-Modified", "last_modified"),
    *("modify", "modificationTime", "Content-MD5", "Digest", "CRC"),
)
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):[^/@]*@")
_WILDCARD = re.compile(r"[*?\[]")
_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
# What systems and writers leave beside the data.
_HIDDEN = re.compile(
    r"\.|~\$|(__MACOSX|lost\+found)$"
    r"|_(SUCCESS|(common_|spark_)?metadata|(committed|started)[^.]*|temporary|change_data)$"
)
_LIKE_A_SIDE_FILE = re.compile(r"_(SUCCESS|metadata|common_metadata|committed|started|temporary)")
_NOTE = re.compile(r"(?i)read.?me|licen[cs]e")
# The kinds of table whose folders keep the files of removed rows. Each has the folder of its log,
# and the pattern of a name in there.
_TABLE_LOGS = {
    "a Delta": ("_delta_log", ""),
    "a Hudi": (".hoodie", ""),
    "an Iceberg": ("metadata", r"[^/]*\.metadata\.json"),
    "a Paimon": ("snapshot", r"snapshot-\d+$"),
}
# A folder between such a table's root and its files: a partition, a date's part, or a hash.
_FOLDER_WITHIN_TABLE = re.compile(r".+=.*|[\d-]+|\w\w|[0-9a-f]{8}|data|bucket-\d+")


def list_files(
    source: object, ignoring: Sequence[str] = (), labelled: Container[str] = ()
) -> tuple[list[File], bool]:
    """List the data files of a path, or of a list of paths.

    Parameters
    ----------
    ignoring
        The base names of label tables, which may lie among the data.
    labelled
        What a label table lists. A file whose path, base name or stem is in it is data, whatever
        its extension.

    Returns
    -------
    The files, and whether the source is of a kind that holds many, as a folder is.
    """
    files: list[File] = []
    holds_many = not is_path(source)
    for path in map(_SourcePath, _paths_of(source)):
        with file_errors(path.shown):
            expanded, is_collection = _expand(path, ignoring, labelled)
        holds_many |= is_collection
        for file in expanded:
            members = [file]
            if extension_of(file.name) == "zip":
                members = _zip_members(file, ignoring, labelled)
            files += members
            holds_many |= len(members) > 1
    for (url, _), count in Counter((file.url, file.member) for file in files).items():
        if count > 1:
            raise OptionError(f"{url} is given twice. Give each file once.")
    files = _without_second_paths(files)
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


def _without_second_paths(files: list[File]) -> list[File]:
    """Keep each file once, however many links lead to it. Its own path is preferred to a link."""
    chosen: dict[tuple[str, str | None], File] = {}
    for file in files:
        target = file.url if "://" in file.url else os.path.realpath(file.url)
        if file.url == target or (target, file.member) not in chosen:
            chosen[target, file.member] = file
    kept = set(chosen.values())
    repeated = [file.name for file in files if file not in kept]
    if repeated:
        warn("files-left-out", f"{listing(repeated)} links to another input, so was left out.")
    return [file for file in files if file in kept]


class _SourcePath:
    """A path or URL as the user gave it.

    ``shown`` is its form for messages, and ``inner`` the form that its file system uses.
    """

    def __init__(self, path: str) -> None:
        self.shown = _without_password(path)
        try:
            if "://" in path:
                self.filesystem, self.inner = fsspec.url_to_fs(path)
            else:
                self.filesystem = fsspec.filesystem("file")
                self.inner = path
        except (ImportError, ValueError) as error:
            raise OptionError(f"Cannot use {self.shown}: {error}") from error
        self.filesystem.invalidate_cache()
        self.inner = path_within(self.filesystem, self.inner)
        self.search = InputSearch(self.filesystem, _is_hidden)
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
        """Make a URL of one of fsspec's paths, which lack the host, the port and the account."""
        if not options_in(self.filesystem, self._first_link):
            return self.filesystem.unstrip_protocol(inner)
        given, query = re.split(r"(?=\?\w+=)|$", self._first_link, maxsplit=1)
        given = given.rstrip("/")
        own = self.inner.rstrip("/")
        # Drop the end that the two forms share, which leaves what precedes the path in the URL.
        while own and given.endswith(f"/{posixpath.basename(own)}") and "/" in own:
            given = given.rpartition("/")[0]
            own = own.rpartition("/")[0]
        return given + inner[len(own) :] + query


def _without_password(url: str) -> str:
    return _PASSWORD.sub(r"\1@", url)


def _stamp(info: FileInfo) -> str:
    """Join a file's size and whatever its storage has to tell one version from another."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), UNVERSIONED)
    return f"{info['size']} {version}"


def _expand(
    path: _SourcePath, ignoring: Sequence[str], labelled: Container[str]
) -> tuple[list[File], bool]:
    """Return the files that one path stands for, and whether it is a folder of them or a glob."""
    details = details_of(path.filesystem, path.inner)
    if details and details["type"] == "file":
        return [path.file_at(path.inner, details, path.shown)], False
    if details and details["type"] == "directory":
        root = path.inner
        if any(details_of(path.filesystem, f"{root}/{mark}") for mark in _ZARR_MARKS):
            return [path.file_at(root, {"type": "directory"}, path.shown)], False
        infos = _files_in_folder(path)
        tails = _choose_data([name[len(root) :] for name in infos], path.shown, ignoring, labelled)
    else:
        root = _WILDCARD.split(path.inner)[0].rpartition("/")[0]
        infos = _files_matching(path, root, ignoring)
        tails = [name[len(root) :] for name in infos]
    _refuse_logs_above(path, [root + tail for tail in tails])
    tails = _without_side_files(tails, path.shown, path.inner.split("/"))
    files = [
        replace(path.file_at(root + tail, infos[root + tail]), below_source=tail)
        for tail in sorted(tails, key=natural_order)
    ]
    return files, True


def _files_in_folder(path: _SourcePath) -> dict[str, FileInfo]:
    """Find the files that are not hidden. All those within a .zarr folder count as that folder."""
    below = path.search.files_below(path.inner)
    tails = [name[len(path.inner) :] for name in below]
    _refuse_logs_among(tails, path.shown)
    # The search has warned of links that lead nowhere. One that is named as data is an error.
    tails = [
        tail for tail in tails if extension_of(tail) or not below[path.inner + tail].get("islink")
    ]
    names = {
        path.inner + re.sub(r"(?i)(?<=\.zarr)/.*", "", tail)
        for tail in tails
        if not _is_hidden(tail)
    }
    return {name: below.get(name, {"type": "directory"}) for name in names}


def _files_matching(path: _SourcePath, root: str, ignoring: Sequence[str]) -> dict[str, FileInfo]:
    """Find the files that a glob matches. ``root`` is the folder before its first wildcard."""
    matches = path.search.matching(path.inner) if _WILDCARD.search(path.inner) else {}
    spelled = path.inner.split("/")
    infos = {
        name: info
        for name, info in matches.items()
        if (info["type"] != "directory" or extension_of(name) == "zarr")
        and posixpath.basename(name) not in ignoring
        and not _is_hidden(name[len(root) :], spelled)
    }
    if not infos:
        raise DataError(f"There is no file {path.shown}. Check the path.")
    return infos


def _zip_members(file: File, ignoring: Sequence[str], labelled: Container[str]) -> list[File]:
    """List the data files in an archive. A lone one, or a Zarr store, takes the archive's name."""
    with file_errors(file.name, "a zip archive"):
        sizes = sizes_in_archive(file.archive())
    limits.check_swelling(file.name, sum(sizes.values()), file.size)
    if any(name.startswith("/") for name in sizes):
        raise DataError(f"The members of {file.name} have absolute paths. Unpack it.")
    _refuse_logs_among(sizes, file.name)
    names = [name for name in sizes if not _is_hidden(name, (".", "..", *_ZARR_MARKS))]
    marks = [name for name in names if posixpath.basename(name) in _ZARR_MARKS]
    if marks:
        store = posixpath.dirname(min(marks, key=lambda name: name.count("/")))
        if store and not all(name.startswith(f"{store}/") for name in names):
            raise DataError(f"{file.name} holds Zarr among other things. Unpack it.")
        return [replace(file, member=store, size=sum(sizes.values()), is_folder=True)]
    if len(names) == 1:
        return [replace(file, member=names[0], size=sizes[names[0]])]
    names = _without_side_files(_choose_data(names, file.name, ignoring, labelled), file.name)
    folder = without_extension(file.relative)
    return [
        replace(
            file,
            name=f"{file.name}/{name}",
            relative=f"{folder}/{name}",
            below_source=name,
            member=name,
            size=sizes[name],
        )
        for name in sorted(names, key=natural_order)
    ]


def _is_hidden(path: str, spelled: Sequence[str] = ()) -> bool:
    """Say whether any part of a path is hidden, other than those that the user ``spelled`` out."""
    return any(_HIDDEN.match(part) for part in path.split("/") if part not in spelled)


def _without_side_files(paths: list[str], source: str, spelled: Sequence[str] = ()) -> list[str]:
    """Leave out Parquet files with a name or folder that begins with _, as Arrow and Spark do."""

    def is_side_file(path: str) -> bool:
        parts = [part for part in path.split("/") if part not in spelled and "=" not in part]
        if format_name_of(path) == "parquet":
            return any(part.startswith("_") for part in parts)
        return any(map(_LIKE_A_SIDE_FILE.match, parts))

    side_files = dict.fromkeys(filter(is_side_file, paths))
    if len(side_files) in (0, len(paths)):
        return paths
    warn(
        "files-left-out",
        f"In {source}, {listing(side_files)} was left out, as a name that begins with _ marks no "
        "data. To read such files, list them.",
    )
    return [path for path in paths if path not in side_files]


def _choose_data(
    paths: list[str], folder: str, ignoring: Sequence[str], labelled: Container[str]
) -> list[str]:
    """Choose the files of the commonest format, and those of labelled samples that have no other.

    A warning names the other files that may be data.
    """
    kinds = {path: _kind_of(path) for path in paths if posixpath.basename(path) not in ignoring}
    counts = Counter(kind for kind in kinds.values() if kind is not None)
    # A tie goes against .txt files, which are often notes, and then against other text.
    commonest = max(
        counts, key=lambda kind: (counts[kind], kind != "txt", kind != "csv"), default=""
    )
    chosen = {
        path
        for path, kind in kinds.items()
        if kind == commonest and not re.search(r"(?i)/readme\.txt$", path)
    }
    chosen |= _labelled_without_file(kinds, {_stem(path) for path in chosen}, labelled)
    if not chosen:
        present = listing(map(posixpath.basename, kinds)) or "none"
        raise DataError(
            f"{folder} holds no file of a known format (it has {present}). "
            "To read files whatever their extension, give a glob such as 'folder/*'."
        )
    left_out = [
        posixpath.basename(path)
        for path, kind in kinds.items()
        if path not in chosen
        and (kind or _lacks_extension(path))
        and not _NOTE.search(posixpath.basename(path))
    ]
    if left_out:
        warn(
            "files-left-out",
            f"Most files in {folder} are of another format than {listing(left_out)}, which were "
            "left out. To choose the files yourself, give a glob.",
        )
    return [path for path in kinds if path in chosen]


def _labelled_without_file(
    kinds: dict[str, str | None], stems_read: set[str], labelled: Container[str]
) -> set[str]:
    """Choose files for the labelled samples whose stems are not among ``stems_read``.

    A file of unknown extension is taken only if its sample has none of a known format, since it
    is then likely to be a picture or a log.
    """
    candidates = [
        path
        for path in kinds
        if _stem(path) not in stems_read
        and any(
            spelling in labelled
            for spelling in (path.lstrip("/"), posixpath.basename(path), _stem(path))
        )
    ]
    stems_of_known = {_stem(path) for path in candidates if kinds[path]}
    return {path for path in candidates if kinds[path] or _stem(path) not in stems_of_known}


def _kind_of(path: str) -> str | None:
    """Name a file's format. A .txt file is a kind apart, since it is often a note."""
    return "txt" if extension_of(path) == "txt" else format_name_of(path)


def _lacks_extension(path: str) -> bool:
    """Say whether nothing in a name tells its kind, as with part-0000 and tube.001."""
    return not posixpath.splitext(path)[1].strip(".0123456789")


def _stem(path: str) -> str:
    """Return a file's base name without its extension, whether or not that is a known one."""
    name = posixpath.basename(path)
    return without_extension(name) if extension_of(name) else posixpath.splitext(name)[0]


def _refuse_logs_among(paths: Collection[str], source: str) -> None:
    """Refuse a source if any of the paths is in the log of a table that keeps removed rows."""
    for kind, (folder, pattern) in _TABLE_LOGS.items():
        in_log = re.compile(rf"(^|/){re.escape(folder)}/{pattern}")
        if any(map(in_log.search, paths)):
            raise DataError(
                f"{source} is {kind} table, of whose files only its log can tell the current ones. "
                "Export it as Parquet; or open it with its own library, and give that frame."
            )


def _refuse_logs_above(path: _SourcePath, names: list[str]) -> None:
    """Look for such a log above the files, since a glob or one partition's folder hides it."""
    parquet = sorted(name for name in names if format_name_of(name) == "parquet")
    roots = {root for name in (*parquet[:1], *parquet[-1:]) for root in _possible_roots(name)}
    for root in roots:
        for folder, pattern in _TABLE_LOGS.values():
            log = f"{root}/{folder}"
            if details_of(path.filesystem, log):
                inside = files_below(path.filesystem, log) if pattern else [f"{log}/"]
                _refuse_logs_among(inside, path.shown)


def _possible_roots(name: str) -> Iterator[str]:
    """Yield the folders above a file that could be the root of its table."""
    folder = posixpath.dirname(name)
    while folder.strip("/"):
        folder_name = posixpath.basename(folder)
        if "=" not in folder_name:
            yield folder
        if not _FOLDER_WITHIN_TABLE.fullmatch(folder_name):
            return
        folder = posixpath.dirname(folder)
