"""Refusing, before any work, a command whose output is one of its inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from kmedist.errors import KmedistError, withholding_warnings

OUTPUTS = ("output", "report")
_DATA = ("source", "model", "data", "other", "like", "test", "merge", "pairs", "label_table")
INPUTS = (*_DATA, "scheduler", "tls_ca_file", "tls_cert", "tls_key")


def protect_inputs(arguments: Mapping[str, Any]) -> None:
    """``arguments`` are a command's arguments and flags, by name."""
    from kmedist.store.location import Location
    from kmedist.store.overlap import refuse_overlap

    for output in filter(None, map(arguments.get, OUTPUTS)):
        location = Location.of(output)
        # What does not exist yet is no file of a folder, and listing a folder may be slow.
        expand = location.exists()
        for name in INPUTS:
            if name == "like" and arguments.get("append"):
                continue
            given = arguments.get(name) or []
            for path in [given] if isinstance(given, str) else given:
                refuse_overlap(location.url, _files_and_stores(path, name, expand))


def _files_and_stores(path: str, name: str, expand: bool) -> Iterator[str]:
    from kmedist.readers.files import list_files
    from kmedist.store.location import Location

    if name == "scheduler" and "://" in path:
        return
    try:
        location = Location.of(path)
        if location.is_store():
            yield location.url
        elif expand:
            with withholding_warnings():
                files, _ = list_files(path)
            yield from (file.url for file in files)
    except KmedistError as error:
        # The command itself says what is wrong with an input, where it reads it.
        if error.retryable:
            raise
