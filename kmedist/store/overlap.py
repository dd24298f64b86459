"""The guard that keeps a job from writing over what it reads, however the paths are spelled."""

import os
import posixpath
from collections.abc import Hashable, Iterable
from pathlib import Path, PurePosixPath

from fsspec import get_filesystem_class
from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem

from kmedist.errors import OptionError
from kmedist.store import zarr_internals


def refuse_overlap(output: str, inputs: Iterable[str]) -> None:
    """Refuse an output that is an input file or store, lies inside one, or contains one."""
    inputs = list(inputs)
    if not inputs:
        return
    target, *around_target = _with_parents(output)
    for path in inputs:
        source, *around_source = _with_parents(path)
        if source == target:
            problem = f"is the input {path}, which would be lost"
        elif source in around_target:
            problem = f"lies inside the input {path}, which would be altered"
        elif target in around_source:
            problem = f"contains the input {path}, which could be lost"
        else:
            continue
        raise OptionError(f"The output {output} {problem}. Choose another output path.")


def _with_parents(url: str) -> list[Hashable]:
    """What identifies a path, and each folder above it."""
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
    """A file's device and inode, which see through hard links, second mounts and letter case."""
    try:
        status = path.stat()
    except OSError:
        return path
    # Some network drives give every file the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else path
