"""A module for each format, which turns a file into sheets."""

from dataclasses import replace

from kmedist.errors import DataError, OptionError
from kmedist.readers import limits
from kmedist.readers.files import File, file_errors
from kmedist.readers.formats import arrays, excel, fcs, parquet, text
from kmedist.readers.options import DIALECT, ReadOptions
from kmedist.readers.sheets import Sheet
from kmedist.readers.streams import Stream, seekable

_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an old Excel file. Save it as .xlsx or CSV",
    b"\x80\x04\x95": "a pickle, which is never opened because it can run code. Save the data as Parquet",
    b"\x80\x05\x95": "a pickle, which is never opened because it can run code. Save the data as Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it, or use gzip",
}


def open_sheets(file: File, options: ReadOptions, scan: bool = False) -> list[Sheet]:
    """The format is told by the content. ``scan`` cuts text by reading it through, as quoted line breaks need."""
    magic = b""
    if not file.is_folder:
        with Stream(file) as stream:
            magic = stream.read(262)
    for mark, what in _REFUSED.items():
        if magic.startswith(mark):
            raise DataError(f"{file.name} is {what}.")
    if magic[257:] == b"ustar" and b"\0" in magic[:100]:
        raise DataError(f"{file.name} is a tar archive. Unpack it, and give the folder.")
    used: tuple[str, ...] = ("entry",)
    if file.is_folder or magic.startswith((b"\x93NUMPY", b"\x89HDF")):
        sheets = arrays.open_arrays(
            file, options, "zarr" if file.is_folder else "npy" if magic[0] == 0x93 else "hdf5"
        )
    elif magic.startswith(b"PK\x03\x04"):
        sheets, used = _open_archive(file, options)
    elif magic.startswith(b"PAR1"):
        sheets, used = [parquet.open_parquet(file)], ()
    elif magic.startswith((b"FCS2.0", b"FCS3.")):
        sheets, used = [fcs.open_fcs(file)], ()
    else:
        sheets, used = [text.open_text(file, options, scan)], DIALECT
    for name in ("entry", "delimiter", "header"):
        if name not in used and getattr(options, name) not in (None, options.earlier.get(name)):
            raise OptionError(
                f"{name} (--{name}) does not apply to the format of {file.name}. Leave it out."
            )
    if max(len(sheet.columns) for sheet in sheets) > limits.MOST_COLUMNS:
        raise DataError(
            f"{file.name} has more than the limit of {limits.MOST_COLUMNS:,} columns. Is it transposed?"
        )
    return [sheet if "names" in used else renamed(sheet, options) for sheet in sheets]


def _open_archive(file: File, options: ReadOptions) -> tuple[list[Sheet], tuple[str, ...]]:
    import zipfile

    with seekable(file) as content, file_errors(file.name, "a zip archive"):
        members = zipfile.ZipFile(content).infolist()
    if any(each.filename.startswith("xl/") for each in members):
        return [excel.open_excel(file, options, members)], ("entry", "header", "names")
    if all(each.filename.endswith(".npy") for each in members) and file.member is None:
        return arrays.open_arrays(file, options, "npz"), ("entry",)
    raise DataError(
        f"{file.name} is a zip archive. Unpack it, or give it a name that ends in .zip."
    )


def renamed(sheet: Sheet, options: ReadOptions) -> Sheet:
    """With the names that were given in place of its own."""
    if options.names is None or (
        sheet.has_header and options.names == options.earlier.get("names")
    ):
        return sheet
    own = [name for name in sheet.columns if name != sheet.bag_column]
    if len(options.names) == len(main := [name for name in own if name not in sheet.passive]):
        own = main
    if len(options.names) != len(own):
        raise OptionError(
            f"{sheet.name} has {len(own)} columns, but {len(options.names)} names were given."
        )
    new = dict(zip(own, options.names, strict=True))
    passive = {new.get(name, name): reason for name, reason in sheet.passive.items()}
    return replace(
        sheet, columns=tuple(new.get(name, name) for name in sheet.columns), passive=passive
    )
