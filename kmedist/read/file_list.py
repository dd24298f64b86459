"""From a path, folder, glob or zip archive to a list of files."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.read import folders
from kmedist.read.files import File, file_errors, is_path, natural_order
from kmedist.read.formats.registry import extension_of, without_extension
from kmedist.read.source_path import FileInfo, SourcePath
from kmedist.read.streams import check_swelling
from kmedist.store.file_search import details_of

_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")


def list_files(
    source: object, ignoring: Sequence[str] = (), labelled: Collection[str] = ()
) -> tuple[list[File], bool]:
    """The files of a source, and whether it is of a kind that holds many.

    ``ignoring`` has the base names of label tables, which may lie among the data. Files
    whose names are ``labelled`` there are data, whatever their format.
    """
    files: list[File] = []
    holds_many = not is_path(source)
    for path in map(SourcePath, _paths_of(source)):
        with file_errors(path.shown):
            expanded, is_collection = _expand(path, ignoring, labelled)
        holds_many |= is_collection
        for file in expanded:
            members = (
                _zip_members(file, ignoring, labelled)
                if extension_of(file.name) == "zip"
                else [file]
            )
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
    """Each file once, however many links lead to it. Its own path is preferred to a link."""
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


def _expand(
    path: SourcePath, ignoring: Sequence[str], labelled: Collection[str]
) -> tuple[list[File], bool]:
    """The files that one path stands for, and whether it is a folder of them or a glob."""
    details = details_of(path.filesystem, path.inner)
    if details and details["type"] == "file":
        return [path.file_at(path.inner, details, path.shown)], False
    if details and details["type"] == "directory":
        root = path.inner
        if any(details_of(path.filesystem, f"{root}/{mark}") for mark in _ZARR_MARKS):
            return [path.file_at(root, {"type": "directory"}, path.shown)], False
        infos = _in_folder(path)
        tails = folders.data_among(
            [name[len(root) :] for name in infos], path.shown, ignoring, labelled
        )
    else:
        root = re.split(r"[*?\[]", path.inner)[0].rpartition("/")[0]
        infos = _matching(path, root, ignoring)
        tails = [name[len(root) :] for name in infos]
    _refuse_logged_tables(path, [root + tail for tail in tails])
    tails = folders.without_side_files(tails, path.shown, path.inner.split("/"))
    files = [
        replace(path.file_at(root + tail, infos[root + tail]), below_source=tail)
        for tail in sorted(tails, key=natural_order)
    ]
    return files, True


def _in_folder(path: SourcePath) -> dict[str, FileInfo]:
    """The files that are not hidden. All those within a .zarr folder count as that folder."""
    below = path.search.files_below(path.inner)
    tails = [name[len(path.inner) :] for name in below]
    folders.refuse_logs_among(tails, path.shown)
    # The search has warned of links that lead nowhere. One that is named as data is an error.
    tails = [
        tail for tail in tails if extension_of(tail) or not below[path.inner + tail].get("islink")
    ]
    names = {
        path.inner + re.sub(r"(?i)(?<=\.zarr)/.*", "", tail)
        for tail in tails
        if not folders.is_hidden(tail)
    }
    return {name: below.get(name, {"type": "directory"}) for name in names}


def _matching(path: SourcePath, root: str, ignoring: Sequence[str]) -> dict[str, FileInfo]:
    """The files that a glob matches below ``root``, where its first wildcard is."""
    matches = path.search.matching(path.inner) if re.search(r"[*?\[]", path.inner) else {}
    spelled = path.inner.split("/")
    infos = {
        name: info
        for name, info in matches.items()
        if (info["type"] != "directory" or extension_of(name) == "zarr")
        and posixpath.basename(name) not in ignoring
        and not folders.is_hidden(name[len(root) :], spelled)
    }
    if not infos:
        raise DataError(f"There is no file {path.shown}. Check the path.")
    return infos


def _refuse_logged_tables(path: SourcePath, names: list[str]) -> None:
    """A glob, or one partition's folder, does not show the log that lies above its files."""
    parquet = sorted(filter(folders.is_parquet, names))
    for name in {*parquet[:1], *parquet[-1:]}:
        table = re.sub(r"(/[^/]+=[^/]*)*/[^/]*$", "", name)
        for log in folders.TABLE_LOGS:
            if table != name and details_of(path.filesystem, f"{table}/{log}"):
                raise folders.refusal_of_logged_table(path.shown, log)


def _zip_members(file: File, ignoring: Sequence[str], labelled: Collection[str]) -> list[File]:
    """The data files in an archive. A lone one, or a Zarr store, goes by the archive's name."""
    with file_errors(file.name, "a zip archive"):
        members = file.archive().infolist()
        sizes = {member.filename: member.file_size for member in members if not member.is_dir()}
    check_swelling(file.name, sum(sizes.values()), file.size)
    folders.refuse_logs_among(sizes, file.name)
    names = [name for name in sizes if not folders.is_hidden(name, (".", "..", *_ZARR_MARKS))]
    if marks := [name for name in names if posixpath.basename(name) in _ZARR_MARKS]:
        store = posixpath.dirname(min(marks, key=lambda name: name.count("/")))
        if store and not all(name.startswith(f"{store}/") for name in names):
            raise DataError(f"{file.name} holds Zarr among other things. Unpack it.")
        return [replace(file, member=store, size=sum(sizes.values()), is_folder=True)]
    if len(names) == 1:
        return [replace(file, member=names[0], size=sizes[names[0]])]
    names = folders.without_side_files(
        folders.data_among(names, file.name, ignoring, labelled), file.name
    )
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
