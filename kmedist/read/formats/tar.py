"""Tar archives, which are recognised only to be refused."""

from typing import NoReturn

from kmedist.errors import DataError
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.options import ReadOptions


def _is_tar(probe: Probe) -> bool:
    # An archive begins with a member's name, which could pass for another format's mark.
    return probe.magic[257:262] == b"ustar" and b"\0" in probe.magic[:100]


def _refuse(probe: Probe, options: ReadOptions) -> NoReturn:
    raise DataError(f"{probe.file.name} is a tar archive. Unpack it, and give the folder.")


FORMAT = FileFormat(name="tar", extensions=(), recognises=_is_tar, open=_refuse)
