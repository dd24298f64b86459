"""What a file format is."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import ModuleType

from kmedist.errors import OptionError
from kmedist.read.files import File, file_errors
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Sheet
from kmedist.read.streams import Stream, seekable

# Enough to reach the mark of a tar archive.
_MAGIC_BYTES = 262


class Probe:
    """A file, with what formats look at to recognise it.

    ``magic`` is its first bytes, decompressed. A folder has none.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        self.magic = b""
        if not file.is_folder:
            with Stream(file) as stream:
                self.magic = stream.read(_MAGIC_BYTES)

    @property
    def is_zip(self) -> bool:
        return self.magic.startswith(b"PK\x03\x04")

    @cached_property
    def zip_members(self) -> list[zipfile.ZipInfo]:
        """The index of a file that is a zip archive inside, as workbooks are."""
        with seekable(self.file) as content, file_errors(self.file.name, "a zip archive"):
            return zipfile.ZipFile(content).infolist()


@dataclass(frozen=True)
class FileFormat:
    """A kind of file that holds tables.

    Attributes
    ----------
    name
        Tells it from the other formats.
    extensions
        In lower case, with no dot. They choose the files of a folder or an archive, and are
        dropped from a file's name to name its bag. They never decide how a file is opened.
    recognises
        Whether a file's content is of this format.
    open
        Finds a file's tables, and cuts them into parts, reading as little as it can.
    options
        The reading options that ``open`` acts on. Any other of "entry", "delimiter", "header" and
        "compensate" is refused. Unless "names" is listed, the columns are renamed after opening.
    """

    name: str
    extensions: tuple[str, ...]
    recognises: Callable[[Probe], bool]
    open: Callable[[Probe, ReadOptions], list[Sheet]]
    options: tuple[str, ...] = ()


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package that only some formats need, and that kmedist's ``extra`` installs."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise OptionError(
            f"Reading this format needs {package}, here and on every worker. Install it with "
            f"`pip install {package}`, or with `pip install '.[{extra}]'` in kmedist's folder."
        ) from error
