"""The list of file formats, and finding a file's format by its name or by its content."""

import re
from importlib import import_module

from kmedist.read.formats.base import FileFormat, Probe

# Modules of this package, each with a ``FORMAT``. The first that recognises a file opens it.
_MODULES = (
    "tar",
    "excel",
    "anndata",
    "arrays",
    "zarr",
    "parquet",
    "fcs",
    # A new format goes above this line, since these take whatever is left.
    "zip",
    "unsupported",
    "text",
)
FORMATS: tuple[FileFormat, ...] = tuple(
    import_module(f"{__package__}.{module}").FORMAT for module in _MODULES
)

_BY_EXTENSION = {
    extension: file_format for file_format in FORMATS for extension in file_format.extensions
}
_EXTENSION = re.compile(
    rf"(?:\.({'|'.join(map(re.escape, _BY_EXTENSION))}))?(?:\.(?:gz|bz2|xz|zst))?$", re.IGNORECASE
)


def format_by_content(probe: Probe) -> FileFormat:
    return next(file_format for file_format in FORMATS if file_format.recognises(probe))


def format_by_extension(name: str) -> FileFormat | None:
    return _BY_EXTENSION.get(extension_of(name))


def extension_of(name: str) -> str:
    """A known extension in lower case, such as "csv" for a.CSV.gz; or else empty."""
    match = _EXTENSION.search(name)
    return match[1].lower() if match and match[1] else ""


def without_extension(name: str) -> str:
    """Drop a known extension, and that of any compression."""
    return _EXTENSION.sub("", name, count=1)
