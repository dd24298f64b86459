"""Refusing, before any work, a command whose output is one of its inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from kmedist.errors import KmedistError, withholding_warnings

# The names of all the commands' parameters that hold paths.
OUTPUTS = ("output", "report")
_DATA = ("source", "model", "data", "other", "like", "test", "merge", "pairs", "label_table")
INPUTS = (*_DATA, "scheduler", "tls_ca_file", "tls_cert", "tls_key")


def protect_inputs(arguments: Mapping[str, Any]) -> None:
    """Refuse an output that would replace an input. ``arguments`` are a command's, by name."""
    from kmedist.store.location import Location
    from kmedist.store.output_files import refuse_overlap

    for _, output in _paths(arguments, OUTPUTS):
        location = Location.from_path(output)
        # What does not exist yet is no file of a folder, and listing a folder may be slow.
        expand = location.exists()
        for name, path in _paths(arguments, INPUTS):
            is_appended_to = name == "like" and arguments.get("append")
            is_address = name == "scheduler" and "://" in path
            if not is_appended_to and not is_address:
                refuse_overlap(location.url, _files_and_stores(path, expand))


def _paths(arguments: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each path that one of the named arguments holds, after that argument's name."""
    for name in names:
        value = arguments.get(name) or []
        paths = [value] if isinstance(value, str) else value
        for path in paths:
            yield name, path


def _files_and_stores(path: str, expand: bool) -> Iterator[str]:
    """The URL of the store at a path; or else, with ``expand``, those of the files it names."""
    from kmedist.read.listing import list_files
    from kmedist.store.location import Location

    try:
        location = Location.from_path(path)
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
