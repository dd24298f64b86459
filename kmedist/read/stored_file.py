"""An open input file that reports the faults of its storage, whichever library is parsing it."""

import io
import re
import sys
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from kmedist.compute.storage_faults import is_passing, storage_failure
from kmedist.errors import DataError, KmedistError

T = TypeVar("T")
# fsspec has no class of error for this.
_NO_RANGES = re.compile("range requests|seek streaming")


class StoredFile(io.BufferedIOBase):
    """A file that raises a passing fault as a StorageError.

    zipfile and others take any OSError for a corrupt file. ``fault`` keeps the error, for the
    parsers that replace even this with one of their own.
    """

    def __init__(self, file: BinaryIO, place: str) -> None:
        self._file = file
        self._place = place
        self.fault: KmedistError | None = None

    def _guarded(self, operation: Callable[..., T], *arguments: int | None) -> T:
        earlier = sys.exception()
        try:
            return operation(*arguments)
        except Exception as error:
            if isinstance(error, ValueError) and _NO_RANGES.search(str(error)):
                self.fault = DataError(
                    f"The server of {self._place} cannot send parts of a file. Download it first."
                )
                raise self.fault from error
            if not is_passing(error, earlier):
                raise
            self.fault = storage_failure(self._place, error)
            raise self.fault from error

    def read(self, size: int | None = -1) -> bytes:
        return self._guarded(self._file.read, size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._guarded(self._file.seek, offset, whence)

    def tell(self) -> int:
        return self._guarded(self._file.tell)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._guarded(self._file.close)
