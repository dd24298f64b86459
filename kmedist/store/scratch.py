"""Making an array cheap to pass over many times: in memory if it fits, otherwise through Zarr."""

import atexit
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from uuid import uuid4

import dask
import dask.array as da
from dask.utils import format_bytes

from kmedist.compute.execution import active_client
from kmedist.compute.graphs import in_row_blocks
from kmedist.compute.persist import persist, remember_source
from kmedist.compute.planning import CHUNK_BYTES, Resources
from kmedist.compute.progress import StageLike
from kmedist.errors import OptionError, StoreError
from kmedist.store.disk import Access, make_folder
from kmedist.store.location import Location, storage_errors
from kmedist.store.lock import is_writer_running, process_tag
from kmedist.store.writer import StoreWriter

_NAME = "kmedist-scratch-"


@contextmanager
def materialize(
    array: da.Array, cheap: bool, beside: Location | None, stage: StageLike
) -> Iterator[tuple[da.Array, bool]]:
    """Yield the same matrix, ready for many passes, and whether it is in memory.

    A matrix that fits is kept in memory. A larger one is copied to a temporary store, unless it is
    ``cheap`` to read already. ``beside`` is a store that the workers share, next to which any copy
    goes.
    """
    resources = Resources.current()
    if resources.can_hold(array.nbytes):
        held = persist(array, stage)
        # Workers that do not last are given nothing to hold.
        if held is not array:
            if active_client() is not None:
                remember_source(held, lambda: array)
            yield held, True
            return
        cheap = cheap or (beside is None and not resources.one_host)
    if cheap:
        yield array, False
    else:
        with _spilled(array, beside, stage) as streamed:
            yield streamed, False


def spill_until_exit(arrays: Mapping[str, da.Array], stage: StageLike) -> dict[str, da.Array]:
    """Copy arrays of the same rows to a temporary store on this machine, which all workers are on.

    Nothing tells when the last graph that reads them is gone, so the store lasts until exit.
    """
    store = _new_store(None)
    atexit.register(store.remove)
    return _copied(arrays, store, stage)


@contextmanager
def _spilled(array: da.Array, beside: Location | None, stage: StageLike) -> Iterator[da.Array]:
    """Yield the same matrix, streamed from a temporary store that is removed afterwards."""
    if beside is None and not Resources.current().one_host:
        raise OptionError(
            f"The {array.shape[0]:,} × {array.shape[1]:,} matrix ({format_bytes(array.nbytes)}) "
            "does not fit in the workers' memory. Embed into a store that they share "
            "(embed(store=...), or `kmedist embed`), and fit on that: it is then streamed."
        )
    store = _new_store(beside)
    try:
        yield _copied({"values": array}, store, stage)["values"]
    finally:
        store.remove()


def _new_store(beside: Location | None) -> Location:
    """Place a store beside one that the workers share, or else in Dask's temporary directory."""
    name = f"{_NAME}{process_tag()}.{uuid4().hex}"
    if beside is not None:
        store = Location(f"{beside}.{name}")
        if beside.is_local:
            with storage_errors(store):
                make_folder(store.url, Access.from_path(beside.url))
    else:
        folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        store = Location.from_path(folder) / name
        # Every user of the machine can look into the temporary directory.
        with storage_errors(store):
            os.makedirs(store.url, stat.S_IRWXU)
    _remove_abandoned(Location(store.url.rpartition("/")[0]))
    return store


def _copied(
    arrays: Mapping[str, da.Array], store: Location, stage: StageLike
) -> dict[str, da.Array]:
    widest = max(arrays.values(), key=lambda array: array.nbytes)
    rows = max(1, min(len(widest), CHUNK_BYTES * len(widest) // widest.nbytes))
    blocks = {
        name: (in_row_blocks(array, rows), ("row", "column")[: array.ndim])
        for name, array in arrays.items()
    }
    with StoreWriter(store.url, "scratch", store.url, overwrite=False, inputs=()) as writer:
        writer.write_header({}, {})
        writer.write_blocks(blocks, stage)
        generation = writer.commit()
    return {name: generation.arrays[name].to_dask() for name in arrays}


def _remove_abandoned(folder: Location) -> None:
    """Remove the temporary stores of this machine's jobs that were killed."""
    with suppress(StoreError):
        for name in folder.children():
            if _NAME in name and is_writer_running(name.partition(_NAME)[2]) is False:
                (folder / name).remove()
