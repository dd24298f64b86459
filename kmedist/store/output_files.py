"""Checking where a job may write, and writing results that are single files, such as reports.

No job writes over what it reads. Data and models carry their ``input_paths``, and
``refuse_overlap`` compares those with the output wherever one is opened: in ``check_unused`` for a
file, and in ``StoreWriter`` for a store.
"""

import filecmp
import io
import os
import posixpath
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from fsspec import get_filesystem_class
from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem

from kmedist import context
from kmedist.compute.dry_run import output_path
from kmedist.errors import OptionError
from kmedist.hashing import fingerprint
from kmedist.store import disk, zarr_internals
from kmedist.store.location import Location, storage_errors
from kmedist.store.lock import is_writer_running, locked, process_tag
from kmedist.typing import PathLike


def check_unused(path: PathLike, overwrite: bool, inputs: Iterable[str] = ()) -> None:
    """Refuse a path that is taken, or that would replace one of the job's ``inputs``.

    Call this before the work, so that none is wasted.
    """
    location = Location.from_path(path)
    if location.is_local:
        _check_local(Path(location.url))
    refuse_overlap(location.url, inputs)
    if overwrite:
        return
    if location.exists():
        raise OptionError(
            f"{path} exists. Choose another path, or pass overwrite=True (--overwrite)."
        )
    vacant_outputs = context.current().vacant_outputs
    if vacant_outputs is not None:
        vacant_outputs.add(location.url)


def _check_local(path: Path) -> None:
    with storage_errors(Location(str(path))):
        if path.is_dir():
            raise OptionError(f"{path} is a folder. Choose another name for the file.")
        for parent in filter(Path.is_file, path.parents):
            raise OptionError(f"Cannot write {path}, since {parent} is a file. Choose a folder.")


@contextmanager
def writing_file(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that appears at the path only once it is whole.

    It keeps the permissions of a file that it replaces. For a URL, the content waits in memory. A
    dry run writes to its temporary folder instead.
    """
    location = Location.from_path(output_path(path))
    must_be_new = location.url in (context.current().vacant_outputs or ())
    with storage_errors(location):
        if location.is_local:
            with _writing_local_file(Path(location.url), must_be_new) as file:
                yield file
            return
        content = io.BytesIO()
        yield content
        with _turn_at(location) if must_be_new else nullcontext():
            if must_be_new and location.exists() and location.read_bytes() != content.getvalue():
                raise _written_meanwhile(location)
            location.write_bytes(content.getbuffer())


@contextmanager
def _turn_at(file: Location) -> Iterator[None]:
    """Keep other jobs from a remote file. Not every object store can refuse to replace one."""
    folder = hidden_beside(file, "lock")
    try:
        with locked(folder):
            yield
    finally:
        folder.remove_if_empty()


def hidden_beside(file: Location, purpose: str) -> Location:
    """Name a hidden folder beside a file, for the use of the jobs that write it."""
    parent, _, name = file.url.rpartition("/")
    return Location(f"{parent}/.{name}.kmedist-{purpose}")


@contextmanager
def _writing_local_file(target: Path, must_be_new: bool) -> Iterator[BinaryIO]:
    prefix = f".kmedist-{fingerprint(target.name)[:12]}"
    with disk.temporary_file(target, f"{prefix}.{process_tag()}") as (file, partial):
        yield file
        file.close()
        try:
            _publish(partial, target, must_be_new)
        except FileNotFoundError:
            if not target.exists():
                raise
            raise _written_meanwhile(target) from None
    # These are the remains of killed jobs, or belong to one elsewhere that has been overtaken.
    with suppress(OSError):
        for leftover in target.parent.glob(f"{prefix}.*.partial"):
            if not is_writer_running(leftover.name):
                leftover.unlink(missing_ok=True)


def _publish(partial: Path, target: Path, must_be_new: bool) -> None:
    """Rename a whole temporary file to its target. With ``must_be_new``, replace no other."""
    if must_be_new:
        # Unlike a rename, a link fails if the name is taken. Some file systems have no links.
        with suppress(OSError):
            target.hardlink_to(partial)
            return
        if target.exists() and not filecmp.cmp(partial, target, shallow=False):
            raise _written_meanwhile(target)
    partial.replace(target)


def _written_meanwhile(path: object) -> OptionError:
    return OptionError(f"Another job wrote {path} while this one ran. Give each its own path.")


# Sparing the inputs


def refuse_overlap(output: str, inputs: Iterable[str]) -> None:
    """Refuse an output that is an input file or store, lies inside one, or contains one."""
    inputs = list(inputs)
    if not inputs:
        return
    target, *around_target = _identities_upwards(output)
    for path in inputs:
        source, *around_source = _identities_upwards(path)
        if source == target:
            problem = f"is the input {path}, which would be lost"
        elif source in around_target:
            problem = f"lies inside the input {path}, which would be altered"
        elif target in around_source:
            problem = f"contains the input {path}, which could be lost"
        else:
            continue
        raise OptionError(f"The output {output} {problem}. Choose another output path.")


def _identities_upwards(url: str) -> list[Hashable]:
    """Identify a path, and then each folder above it, however the path is spelled."""
    if "://" in url:
        # In a chain such as zip://a.csv::s3://bucket/a.zip, the last link is what is stored.
        url = url.rpartition("::")[2]
    filesystem = get_filesystem_class(split_protocol(url)[0])
    path = zarr_internals.path_within(filesystem, url)
    if issubclass(filesystem, LocalFileSystem):
        real = Path(os.path.realpath(path))
        return [_local_identity(place) for place in (real, *real.parents)]
    host = zarr_internals.host_of(filesystem, url)
    plain = PurePosixPath(posixpath.normpath(path))
    return [(filesystem, host, place) for place in (plain, *plain.parents)]


def _local_identity(path: Path) -> Hashable:
    """Identify a file by device and inode, which see through links, mounts and letter case."""
    try:
        status = path.stat()
    except OSError:
        return path
    # Some network drives give every file the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else path
