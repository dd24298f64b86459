"""An appended generation's copy of its latest bases' metadata, so that an append opens few files.

A generation with k bases indexes as many as the largest power of two that divides k, as in a
Fenwick tree. So a chain of n is covered by log n files, none of which is ever rewritten. An index
only saves time: one that is absent or damaged is passed over, and ``load`` reads the generations
themselves.
"""

import gzip
import json
import math
import re
import zlib
from contextlib import suppress

from kmedist.store.arrays import SmallValues, StoredArray
from kmedist.store.generation import Generation, open_store
from kmedist.store.location import DamagedError, Location, storage_errors
from kmedist.typing import PathLike

_PER_BAG = re.compile(
    r"ids|labels|groups|bag_weights|offsets|weight_totals|sizes|vocabulary|meta_.*"
)
# A larger array repays the cost of opening it.
_MOST_VALUES = 1024


def _index_file(generation: Generation) -> Location:
    # In a group's folder, Zarr would warn of a file that it does not know.
    return generation.store / generation.name / "ids" / "bases.json.gz"


def write_index(generation: Generation) -> None:
    """Write a generation's index, unless it has no base or has an intact index already."""
    bases = generation.lineage[:-1]
    if not bases or _read_index(generation):
        return
    # This is the largest power of two that divides the number of bases.
    count = len(bases) & -len(bases)
    index = {
        "base": generation.attributes["base"],
        "parts": [
            {
                "name": part.name,
                "attributes": part.written_attributes,
                "arrays": {
                    name: [array.metadata, _small_values(array)]
                    for name, array in part.arrays.items()
                },
            }
            for part in reversed(bases[-count:])
        ],
    }
    _index_file(generation).write_bytes(
        gzip.compress(json.dumps(index).encode(), compresslevel=1, mtime=0)
    )


def _small_values(array: StoredArray) -> SmallValues | None:
    """A copy of an array's values, if it is small and an append will need it."""
    if array.small_values is not None:
        return array.small_values
    if not _PER_BAG.fullmatch(array.name) or math.prod(array.shape) > _MOST_VALUES:
        return None
    with suppress(DamagedError):
        values = array.read()
        return values.dtype.str, values.ravel().tolist()
    return None


def _read_index(generation: Generation) -> list[Generation]:
    """The bases that a generation indexes, newest first. Empty if it has no intact index."""
    store = generation.store
    with storage_errors(store):
        try:
            content = _index_file(generation).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return []
    try:
        index = json.loads(gzip.decompress(content))
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError):
        return []
    if index["base"] != generation.attributes["base"]:
        return []
    bases = []
    for part in index["parts"]:
        arrays = {
            name: StoredArray(store, part["name"], name, metadata, small_values)
            for name, (metadata, small_values) in part["arrays"].items()
        }
        bases.append(Generation(store, part["name"], part["attributes"], arrays))
    return bases


def open_for_appending(path: PathLike) -> Generation:
    """The finished generation, with its bases taken from the indexes. No chunk is checked."""
    return open_store(path, check_chunks=False, indexed_bases=_read_index)
