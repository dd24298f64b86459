"""Zip archives.

``file_list.py`` replaces one that is named .zip by its members, so only the others are opened.
"""

from typing import NoReturn

from kmedist.errors import DataError
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.options import ReadOptions


def _refuse(probe: Probe, options: ReadOptions) -> NoReturn:
    raise DataError(
        f"{probe.file.name} is a zip archive. Unpack it, or give it a name that ends in .zip."
    )


FORMAT = FileFormat(
    name="zip", extensions=("zip",), recognises=lambda probe: probe.is_zip, open=_refuse
)
