"""Results that are single files, such as tables and reports."""

from kmedist.cluster.dry_run import redirected
from kmedist.errors import OptionError
from kmedist.store.location import Location, storage_errors
from kmedist.typing import PathLike


def check_unused(path: PathLike, overwrite: bool) -> None:
    """Refuse a path that is taken. Call this before the work, so that none is wasted."""
    if Location.of(path).exists() and not overwrite:
        raise OptionError(
            f"{path} exists. Choose another path, or pass overwrite=True (--overwrite)."
        )


def write_file(path: PathLike, content: bytes | memoryview) -> None:
    """Write a whole file at once. A dry run writes it to its temporary folder."""
    location = Location.of(redirected(path))
    with storage_errors(location):
        location.write_bytes(content)
