"""The list of file formats, and how a file's format is found from its content or its name.

To add a format, write a function from an ``OpenFile`` to its tables, and enter it in ``FORMATS``.
tests/read/test_registry.py does that for Feather.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from kmedist.errors import DataError
from kmedist.read.files import OpenFile
from kmedist.read.formats import anndata, arrays, csv, excel, fcs, parquet
from kmedist.read.raw_table import FormatOptions, RawTable

_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)


@dataclass(frozen=True)
class FileFormat:
    """A kind of file that holds tables.

    Attributes
    ----------
    open
        Finds a file's tables and divides them into parts, reading as little as it can.
    extensions
        In lower case, with no dot. They choose the files of a folder or an archive, and are
        dropped from a file's name to name its bag. They do not decide how a file is opened.
    recognises
        Says whether a file's content is of this format. Text has no such test.
    options
        The reading options that ``open`` acts on. Any other of "entry", "delimiter", "header" and
        "compensate" is refused. Unless "names" is listed, the columns are renamed after opening.
    """

    open: Callable[[OpenFile, FormatOptions], list[RawTable]]
    extensions: tuple[str, ...]
    recognises: Callable[[OpenFile], bool] | None
    options: tuple[str, ...] = ()


# The first that recognises a file opens it, so AnnData precedes the containers that it is kept in.
FORMATS = {
    "csv": FileFormat(
        csv.open_csv,
        ("csv", "tsv", "tab", "dat", "data", "txt"),
        None,
        ("delimiter", "header", "names"),
    ),
    "excel": FileFormat(
        excel.open_workbook,
        ("xlsx", "xlsm", "xlsb", "xls"),
        excel.is_workbook,
        ("entry", "header", "names"),
    ),
    "parquet": FileFormat(parquet.open_parquet, ("parquet", "pq", "parq"), parquet.is_parquet_file),
    "fcs": FileFormat(fcs.open_fcs, ("fcs", "lmd"), fcs.is_fcs, ("entry", "compensate")),
    "anndata": FileFormat(
        anndata.open_anndata_file, ("h5ad",), anndata.is_anndata_file, ("entry",)
    ),
    "zarr": FileFormat(arrays.open_arrays, ("zarr",), arrays.is_zarr, ("entry",)),
    "arrays": FileFormat(
        arrays.open_arrays, ("npy", "npz", "h5", "hdf5", "hdf"), arrays.is_array_file, ("entry",)
    ),
}


def format_of(opened: OpenFile) -> FileFormat:
    """Find the format that a file's content shows. Whatever has no known mark is taken for text."""
    name = opened.file.name
    magic = opened.magic
    # A tar archive begins with a member's name, which could pass for another format's mark.
    if magic[257:262] == b"ustar" and b"\0" in magic[:100]:
        raise DataError(f"{name} is a tar archive. Unpack it, and give the folder.")
    for file_format in FORMATS.values():
        if file_format.recognises and file_format.recognises(opened):
            return file_format
    if b"opendocument" in magic and opened.is_zip:
        raise DataError(f"{name} is an OpenDocument file. Save it as .xlsx or CSV.")
    if opened.is_zip:
        raise DataError(f"{name} is a zip archive. Unpack it, or give it a name that ends in .zip.")
    if magic.startswith((b"\x80\x04\x95", b"\x80\x05\x95")):
        raise DataError(
            f"{name} is a pickle, which is never opened because it can run code. Save the data as "
            "Parquet."
        )
    return FORMATS["csv"]


def format_name_of(path: str) -> str | None:
    """Name the format that a path's extension stands for. It is "zip" for an archive."""
    extension = _last_extension(path)
    if extension == "zip":
        return "zip"
    return next((name for name, each in FORMATS.items() if extension in each.extensions), None)


def extension_of(path: str) -> str:
    """Return a known extension in lower case, such as "csv" for a.CSV.gz, or else ""."""
    return _last_extension(path) if format_name_of(path) else ""


def without_extension(path: str) -> str:
    """Drop a known extension, and that of any compression."""
    plain = _COMPRESSION.sub("", path)
    return plain.rpartition(".")[0] if format_name_of(path) else plain


def _last_extension(path: str) -> str:
    return posixpath.splitext(_COMPRESSION.sub("", path))[1][1:].lower()
