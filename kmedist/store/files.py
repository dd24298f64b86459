"""Results that are single files, such as tables and reports."""

from pathlib import Path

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


def write_file(path: PathLike, content: bytes | memoryview) -> None:
    """Write a whole file at once. A dry run writes it to its temporary folder."""
    location = Location.of(redirected(path))
    with storage_errors(location):
        location.write_bytes(content)
