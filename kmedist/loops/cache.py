"""Keeping Numba's cache sound when many processes, on many kinds of processor, write to it."""

import hashlib
import pickle
from contextlib import suppress
from pathlib import Path

import llvmlite.binding
import numba
from numba.core import caching, codegen, config
from numba.core.runtime import rtsys

_DIGEST_BYTES = hashlib.sha256().digest_size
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
    """Names each file of machine code after its signature, and checks it before it is run.

    Numba takes the next free number from an index without a lock, so two processes that compile a
    loop for different types can take the same file. Here there is no index, and a file that is
    damaged or cannot be read is compiled again.
    """

    def save(self, key: object, data: object) -> None:
        self._save_data(self._name_for(key), (key, data))

    def load(self, key: object) -> object:
        try:
            content = Path(self._data_path(self._name_for(key))).read_bytes()
        except OSError:
            return None
        pickled = content[_DIGEST_BYTES:]
        if hashlib.sha256(pickled).digest() != content[:_DIGEST_BYTES]:
            return None
        saved_key, data = pickle.loads(pickled)
        return data if saved_key == key else None

    def _dump(self, entry: object) -> bytes:
        pickled = super()._dump(entry)
        return hashlib.sha256(pickled).digest() + pickled

    def _name_for(self, key: object) -> str:
        digest = hashlib.sha256(repr(key).encode()).digest()
        return self._data_name(int.from_bytes(digest[:8]))


class OptionalCache(caching.FunctionCache):
    """A cache that is quick to load. If it is full or read-only, the loop runs all the same."""

    def load_overload(self, signature: object, target_context: object) -> object:
        # Numba would first import and register all that it can compile, which takes 0.3 s.
        # Machine code needs only the runtime.
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def harden_cache(dispatcher: object) -> None:
    """Make a compiled function's cache use the classes above, for which Numba has no setting.

    Where its cache is built otherwise, or is off, nothing is changed.
    """
    cache = getattr(dispatcher, "_cache", None)
    if type(cache) is not caching.FunctionCache:
        return
    cache.__class__ = OptionalCache
    cache_file = getattr(cache, "_cache_file", None)
    if type(cache_file) is caching.IndexDataCacheFile:
        cache_file.__class__ = KeyedCacheFile
