"""Small files in which a long fit keeps its progress, inside the store that it will write."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from zipfile import BadZipFile

import numpy as np

from kmedist.hashing import fingerprint
from kmedist.store.location import Location, storage_errors

_SECONDS_BETWEEN = 30.0
_folder: ContextVar[Location | None] = ContextVar("kmedist_checkpoints", default=None)


@contextmanager
def kept_in(folder: Location) -> Iterator[None]:
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def are_kept() -> bool:
    return _folder.get() is not None


class Checkpoint:
    """``identity`` tells it from the others of the same job."""

    def __init__(self, *identity: Any) -> None:
        folder = _folder.get()
        assert folder is not None
        self._file, self._last = folder / f"{fingerprint(identity)}.npz", time.monotonic()

    def read(self) -> list[np.ndarray] | None:
        """None if it is absent or damaged."""
        with storage_errors(self._file):
            try:
                content = self._file.read_bytes()
            except FileNotFoundError:
                return None
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                return [arrays[f"arr_{i}"] for i in range(len(arrays))]
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            return None

    def note(self, *arrays: Any, now: bool = False) -> None:
        if now or time.monotonic() - self._last >= _SECONDS_BETWEEN:
            np.savez(content := io.BytesIO(), *arrays)
            with storage_errors(self._file):
                self._file.write_bytes(content.getvalue())
            self._last = time.monotonic()
