"""An appended generation's copy of its latest bases' metadata, so that the next append need not open them all.

A generation with k bases indexes as many as the largest power of two that divides k, as in a Fenwick tree. So a
chain of n is covered by log n files, none of which is ever rewritten. An index only saves time: one that is absent
or damaged is passed over, and ``load`` reads the generations themselves.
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

_PER_BAG = re.compile(
    r"ids|labels|groups|bag_weights|offsets|weight_totals|sizes|vocabulary|meta_.*"
)
# A larger array repays the cost of opening it.
_MOST_VALUES = 1024


def _file(generation: Generation) -> Location:
    # In a group's folder, Zarr would warn of a file that it does not know.
    return generation.store / generation.name / "ids" / "bases.json.gz"


def write_index(generation: Generation) -> None:
    bases = generation.lineage[:-1]
    if not bases or _read_index(generation):
        return
    count = len(bases) & -len(bases)
    index = {
        "base": generation.attributes["base"],
        "parts": [
            {
                "name": part.name,
                "attributes": part.attributes,
                "arrays": {
                    name: [array.metadata, _small_values(array)]
                    for name, array in part.arrays.items()
                },
            }
            for part in reversed(bases[-count:])
        ],
    }
    _file(generation).write_bytes(
        gzip.compress(json.dumps(index).encode(), compresslevel=1, mtime=0)
    )


def _small_values(array: StoredArray) -> SmallValues | None:
    if array.small_values is not None:
        return array.small_values
    if not _PER_BAG.fullmatch(array.name) or math.prod(array.shape) > _MOST_VALUES:
        return None
    with suppress(DamagedError):
        values = array.read()
        return values.dtype.str, values.ravel().tolist()
    return None


def _read_index(generation: Generation) -> list[Generation]:
    """The bases that a generation indexes, newest first. None, if its index is absent or damaged."""
    store = generation.store
    with storage_errors(store):
        try:
            content = _file(generation).read_bytes()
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


def open_for_appending(path: object) -> Generation:
    """The finished generation, with its bases taken from the indexes. No chunk is checked."""
    return open_store(path, check_chunks=False, indexed_bases=_read_index)
