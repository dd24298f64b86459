"""Files that cannot be read, but are common enough for the error to say what they are."""

from typing import NoReturn

from kmedist.errors import DataError
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.options import ReadOptions

_PICKLE = "a pickle, which is never opened because it can run code. Save the data as Parquet"
_BY_MARK = {
    b"\xd0\xcf\x11\xe0": "an old Excel file. Save it as .xlsx or CSV",
    b"\x80\x04\x95": _PICKLE,
    b"\x80\x05\x95": _PICKLE,
}


def _refuse(probe: Probe, options: ReadOptions) -> NoReturn:
    description = next(text for mark, text in _BY_MARK.items() if probe.magic.startswith(mark))
    raise DataError(f"{probe.file.name} is {description}.")


FORMAT = FileFormat(
    name="unsupported",
    extensions=(),
    recognises=lambda probe: probe.magic.startswith(tuple(_BY_MARK)),
    open=_refuse,
)
