"""Keeping Numba's cache sound when many processes, on many kinds of processor, write to it."""

import hashlib
from pathlib import Path

import llvmlite.binding
import numba
from numba.core import caching, codegen, config

CPU_FEATURES: str = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
)


def build_tag() -> str:
    """A digest of all that shapes the machine code, for the names of cache files.

    Numba checks only a loop's own source file, though helpers and constants from the others are
    compiled in.
    """
    processor = config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    digest = hashlib.sha256(f"{numba.__version__} {processor} {CPU_FEATURES}".encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class KeyedCacheFile(caching.IndexDataCacheFile):
    """Names each file of machine code after its signature.

    Numba takes the next free number without a lock, so two processes that compile a loop for
    different types can take the same file. Here a race can only lose an entry of the index, which
    is compiled again.
    """

    def save(self, key: object, data: object) -> None:
        digest = hashlib.sha256(repr(key).encode()).digest()
        name = self._data_name(int.from_bytes(digest[:8]))
        self._save_data(name, data)
        self._save_index(self._load_index() | {key: name})


def name_files_by_signature(dispatcher: object) -> None:
    """Make a compiled function's cache use ``KeyedCacheFile``, for which Numba has no setting.

    Where its cache is built otherwise, or is off, nothing is changed.
    """
    cache_file = getattr(getattr(dispatcher, "_cache", None), "_cache_file", None)
    if type(cache_file) is caching.IndexDataCacheFile:
        cache_file.__class__ = KeyedCacheFile
