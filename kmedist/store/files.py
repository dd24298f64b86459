"""Results that are single files, such as tables and reports."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from kmedist.cluster.dry_run import redirected
from kmedist.errors import OptionError
from kmedist.store.location import Location, storage_errors
from kmedist.typing import PathLike


def check_unused(path: PathLike, overwrite: bool) -> None:
    """Refuse a path that is taken. Call this before the work, so that none is wasted."""
    location = Location.of(path)
    if "://" not in location.url:
        _check_local(Path(location.url))
    if location.exists() and not overwrite:
        raise OptionError(
            f"{path} exists. Choose another path, or pass overwrite=True (--overwrite)."
        )


def _check_local(path: Path) -> None:
    with storage_errors(Location(str(path))):
        if path.is_dir():
            raise OptionError(f"{path} is a folder. Choose another name for the file.")
        for parent in filter(Path.is_file, path.parents):
            raise OptionError(f"Cannot write {path}, since {parent} is a file. Choose a folder.")


@contextmanager
def writing_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that appears at the path once it is whole. A dry run writes to its temporary folder.

    For a URL, the content waits in memory.
    """
    location = Location.of(redirected(path))
    with storage_errors(location):
        if "://" in location.url:
            content = io.BytesIO()
            yield content
            location.write_bytes(content.getbuffer())
            return
        target = Path(location.url)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".kmedist-{uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
