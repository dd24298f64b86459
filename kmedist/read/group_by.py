"""The second pass: to arrays in which each bag's rows lie together, in their original order."""

import math
from collections.abc import Iterable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.array as da
import numpy as np

from kmedist.compute.execution import active_client, run_graph
from kmedist.compute.persist import ArraysForCluster, persist_all
from kmedist.compute.planning import Resources
from kmedist.data.points import offsets_of
from kmedist.loops.grouping import next_places
from kmedist.read.batches import Batch
from kmedist.read.encoder import BatchEncoder
from kmedist.read.id_lookup import IdLookup
from kmedist.read.shuffle import LazyGrouping
from kmedist.read.survey import Survey


def grouped_arrays(
    survey: Survey, encoder: BatchEncoder, is_held: bool
) -> MutableMapping[str, np.ndarray] | MutableMapping[str, da.Array]:
    """The arrays of points: in memory if they fit, and else read from the files when needed.

    ``is_held`` says that the survey kept its batches in memory.
    """
    forms = encoder.forms().values()
    row_bytes = sum(math.prod(form.shape) * np.dtype(form.dtype).itemsize for form in forms)
    fits = Resources.current().can_hold(row_bytes * survey.n_rows)
    if fits and active_client() is None:
        return _in_this_process(survey, encoder)
    grouping = LazyGrouping(survey, encoder)
    from_files = partial(grouping.arrays, survey.parsing_graph)
    if not fits:
        return ArraysForCluster(from_files)
    lazy = grouping.arrays(survey.graph) if is_held else from_files()
    persisted = persist_all(list(lazy.values()), "Grouping")
    return ArraysForCluster(from_files, dict(zip(lazy, persisted, strict=True)))


def _in_this_process(survey: Survey, encoder: BatchEncoder) -> dict[str, np.ndarray]:
    """Group the rows into NumPy arrays, by a counting sort."""
    batches = run_graph(survey.graph, survey.keys)
    arrays = {name: form.empty(survey.n_rows) for name, form in encoder.forms().items()}

    def fill(batch: Batch, first_row: int, places: slice | np.ndarray) -> None:
        for name, values in encoder.arrays(batch, first_row).items():
            _as_items(arrays[name])[places] = _as_items(values)

    with ThreadPoolExecutor(Resources.current().threads) as pool:
        places: Iterable[slice | np.ndarray]
        if survey.is_grouped:
            bounds = offsets_of(np.array([outline.n_rows for outline in survey.outlines]))
            places = map(slice, bounds[:-1], bounds[1:])
        else:
            lookup = IdLookup.of(survey.bags.ids)
            id_columns = [batch.text[encoder.layout.bag] for batch in batches]
            cursors = offsets_of(survey.bags.sizes)
            places = (next_places(bags, cursors) for bags in pool.map(lookup.bags_of, id_columns))
        list(pool.map(fill, batches, survey.first_rows, places))
    for array in arrays.values():
        # Their fingerprint is that of the files.
        array.flags.writeable = False
    return arrays


def _as_items(array: np.ndarray) -> np.ndarray:
    """A view with each row as one item, which NumPy moves much faster."""
    if array.ndim == 1:
        return array
    return array.view(f"V{array.shape[1] * array.itemsize}").reshape(len(array))
