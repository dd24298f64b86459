"""Results that are single files, such as tables and reports."""

from typing import Any

from kmedist.cluster.dry_run import redirected
from kmedist.errors import OptionError
from kmedist.store.location import Location, storage_errors


def check_unused(path: Any, overwrite: bool) -> None:
    """Refuse before the work, not after it."""
    if Location.of(path).exists() and not overwrite:
        raise OptionError(
            f"{path} exists. Choose another path, or pass overwrite=True (--overwrite)."
        )


def write_file(path: Any, content: bytes) -> None:
    with storage_errors(location := Location.of(redirected(path))):
        location.write_bytes(content)
