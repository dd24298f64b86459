"""The table that is to be squashed: its weighted rows, their strata, and a sample of each stratum.

Squashing settles what it can on the sample, in memory, and then makes additive passes over all the
rows. The sample does not depend on how the rows are cut into blocks.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.compute.execution import run_each, run_graph
from kmedist.compute.graphs import add_tree
from kmedist.compute.progress import Stage
from kmedist.data.checks import check_finite, check_not_negative
from kmedist.data.points import content_fingerprint
from kmedist.data.rows import BlockFunction, Rows, in_blocks
from kmedist.data.space import Space, conform
from kmedist.data.table import Table
from kmedist.embedding.space_fitting import fit_kernel, refuse_views
from kmedist.errors import DataError, listing
from kmedist.hashing import as_stored_labels
from kmedist.kernels import Kernel
from kmedist.read.open import as_table, open_data, refuse_path
from kmedist.store.checkpoints import checkpointing_in
from kmedist.store.writer import StoreWriter
from kmedist.typing import Array, DataLike

SQUASHING = Stage("Squashing", is_long=True)

_SAMPLE_ROWS = 2**18
_SAMPLE_VALUES = 2**22
# A stratum gets at least this many rows of the sample, over the root of the number of strata.
_MIN_STRATUM_ROWS = 4096
# The rows on which an automatic kernel is fitted.
_KERNEL_ROWS = 16384


@runtime_checkable
class _LazySeries(Protocol):
    """A Dask series, whose class is slow to import."""

    def to_dask_array(self, lengths: bool) -> da.Array: ...


def open_table_to_squash(data: DataLike, like: object = None) -> Table:
    """Open the data as a table that keeps all its columns, conformed to the space of ``like``."""
    refuse_path(data)
    opened = open_data(data, like=like, every_column=True)
    table = as_table(opened)
    if table is None:
        raise DataError(
            f"This takes a table of single rows, not {opened}. For bags, use squash_bags."
        )
    return table if like is None else conform(table, space_to_keep(like), "like=")


def space_to_keep(like: object) -> Space:
    """Give the space of ``like``, whose embedding a summary is to preserve. Views are refused."""
    space = Space.from_result(like)
    refuse_views(
        space.features, "Squashing", "Leave out like= (--like), or give one without views."
    )
    return space


def weighted_rows(source: Table, y: Array, weights: ArrayLike | None) -> Rows:
    """Pair the table's rows with y. Their weights are the table's own times ``weights``."""
    rows = Rows.from_arrays(source.values, y, weights, None)
    if source.weights is None:
        return rows
    return replace(rows, weights=rows.weights * source.weights)


def source_identity(source: Table, names: np.ndarray | None, rows: Rows) -> object:
    """Give what a stored job's fingerprint takes from its data.

    ``names`` are the strata or classes whose codes are in ``rows.y``.
    """
    contents = [content_fingerprint(rows.y), content_fingerprint(rows.weights)]
    return source.fingerprint(), as_stored_labels(names), contents


def as_array(values: ArrayLike) -> Array:
    """Convert numbers or text to an array, which is lazy if they are."""
    if isinstance(values, _LazySeries):
        return values.to_dask_array(lengths=True)
    return values if isinstance(values, da.Array) else np.asarray(values)


def factorize(values: ArrayLike, n_rows: int, name: str) -> tuple[np.ndarray, Array]:
    """Find the sorted distinct values of a column, and each row's position among them.

    The (n_rows,) codes are lazy if the values are. ``name`` is the argument's, for error messages.
    """
    column = as_array(values)
    if column.shape not in ((n_rows,), (n_rows, 1)):
        raise DataError(
            f"The table has {n_rows:,} rows, but {name} has shape {column.shape}. "
            "Give one for each row."
        )
    column = column.reshape(n_rows)
    distinct = pd.unique(np.concatenate(run_each(pd.unique, in_blocks(column))))
    if pd.isna(distinct).any():
        raise DataError(f"Some rows have no value in {name}. Fill them in, or leave them out.")
    try:
        names = np.sort(distinct.astype(object) if distinct.dtype.kind == "U" else distinct)
    except TypeError:
        raise DataError(
            f"{name} mixes text and numbers, as in {listing(distinct, 4)}. Convert them to text."
        ) from None
    encode = pd.Index(names).get_indexer
    if isinstance(column, da.Array):
        return names, column.map_blocks(encode, dtype=np.int64, meta=np.empty(0, np.int64))
    return names, encode(column)


def one_stratum(x: Array) -> Array:
    """Make the (n,) codes that put all the rows of x in one stratum."""
    if isinstance(x, da.Array):
        return da.zeros(len(x), chunks=x.chunks[:1])
    return np.zeros(len(x), np.float32)


def rows_by_code(codes: np.ndarray, n_codes: int) -> list[np.ndarray]:
    """List, for each code from 0, the rising positions of the rows that have it."""
    if n_codes == 1:
        return [np.arange(len(codes))]
    ends = np.cumsum(np.bincount(codes, minlength=n_codes))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


def sum_long_pass(
    rows: Rows,
    function: BlockFunction,
    shared: object,
    identity: object,
    writer: StoreWriter | None,
) -> np.ndarray:
    """Sum one array over the blocks of rows, keeping checkpoints in any writer's store.

    ``identity`` covers whatever in ``shared`` another attempt at the same job could change.
    """
    with nullcontext() if writer is None else checkpointing_in(writer.checkpoints):
        [total] = rows.sum_blocks(function, shared, SQUASHING, identity)
    return total


@dataclass(frozen=True, eq=False)
class StratifiedSample:
    """Some rows of a table, with weights that stand for all its rows.

    ``x`` is (n, d). ``positions``, which rise, ``strata`` and ``weights`` are (n,). A sample that
    ``is_complete`` has every row that has any weight, and the weights are the rows' own.
    """

    positions: np.ndarray
    x: np.ndarray
    strata: np.ndarray
    weights: np.ndarray
    is_complete: bool


def fit_kernel_on_sample(kernel: Kernel, sample: StratifiedSample, seed: int) -> Kernel:
    """Set a kernel's automatic parameters from some of the sample's rows."""
    rows = np.random.default_rng([seed, 12]).permutation(len(sample.x))[:_KERNEL_ROWS]
    return fit_kernel(kernel, sample.x[rows].astype(np.float64), sample.weights[rows])


class StratifiedRows:
    """A table's rows, whose ``rows.y`` holds the codes of their strata, and samples of them.

    Making one takes a pass, which checks every value. ``counts`` and ``totals`` then have each
    stratum's number of rows with any weight, and its total weight.
    """

    def __init__(self, rows: Rows, n_strata: int, seed: int) -> None:
        counts, totals = rows.sum_blocks(_tally_block, n_strata, "Checking")
        if not totals.any():
            raise DataError("Every row has a weight of zero. Give some a positive weight.")
        self.rows = rows
        self.seed = seed
        self.counts = counts.astype(np.int64)
        self.totals = totals
        self._latest: tuple[np.ndarray, StratifiedSample] | None = None

    def sample(self, size: int) -> StratifiedSample:
        """Draw the sample from which a summary of this size is chosen. Small sizes share one."""
        budget = max(8 * size, min(_SAMPLE_ROWS, _SAMPLE_VALUES // self.rows.x.shape[1]))
        wanted = self.counts
        if self.counts.sum() > budget:
            by_weight = np.ceil(budget * self.totals / self.totals.sum())
            min_rows = _MIN_STRATUM_ROWS / len(self.totals) ** 0.5
            wanted = np.minimum(np.maximum(by_weight, min_rows).astype(np.int64), self.counts)
        if self._latest is None or not np.array_equal(self._latest[0], wanted):
            self._latest = (wanted, _priority_sample(self.rows, wanted, self.counts, self.seed))
        return self._latest[1]


class _Candidates(NamedTuple):
    """Rows that may yet be in the sample, with the priorities that decide it."""

    priorities: np.ndarray
    strata: np.ndarray
    positions: np.ndarray
    weights: np.ndarray
    x: np.ndarray


def _tally_block(
    n_strata: int, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> list[np.ndarray]:
    """Check one block's values, and sum each stratum's rows with any weight, and its weight."""
    check_finite(x, "the table", first_row)
    check_finite(weights, "the weights", first_row)
    check_not_negative(weights, first_row)
    strata = y[:, 0].astype(np.int64)
    return [np.bincount(strata, weights > 0, n_strata), np.bincount(strata, weights, n_strata)]


def _priority_sample(
    rows: Rows, wanted: np.ndarray, counts: np.ndarray, seed: int
) -> StratifiedSample:
    """Draw ``wanted`` of each stratum's ``counts`` rows, by priority sampling.

    A row's priority is its weight over a uniform number, and the highest priorities are kept. The
    next highest is a threshold: raising the kept weights to it makes their sums unbiased.
    """
    graph, keys = rows.tasks(_highest_in_block, (wanted + 1, seed))
    [candidates] = run_graph(
        graph, [add_tree(graph, keys, partial(_keep_highest, wanted + 1))], "Sampling"
    )
    lowest_priorities = np.full(len(wanted), np.inf)
    np.minimum.at(lowest_priorities, candidates.strata, candidates.priorities)
    thresholds = np.where(counts > wanted, lowest_priorities, 0)[candidates.strata]
    kept = np.flatnonzero(candidates.priorities > thresholds)
    kept = kept[np.argsort(candidates.positions[kept])]
    return StratifiedSample(
        positions=candidates.positions[kept],
        x=candidates.x[kept],
        strata=candidates.strata[kept],
        weights=np.maximum(candidates.weights, thresholds)[kept],
        is_complete=bool((counts <= wanted).all()),
    )


def _uniforms(seed: int, first_row: int, count: int) -> np.ndarray:
    """Draw random numbers in (0, 1] that depend only on the rows' positions."""
    return 1 - np.random.Generator(np.random.PCG64(seed).advance(first_row)).random(count)


def _highest_in_block(
    shared: tuple[np.ndarray, int],
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    first_row: int,
) -> _Candidates:
    wanted, seed = shared
    candidates = _Candidates(
        priorities=weights / _uniforms(seed, first_row, len(x)),
        strata=y[:, 0].astype(np.int64),
        positions=first_row + np.arange(len(x)),
        weights=weights.astype(np.float64),
        x=x,
    )
    return _keep_highest(wanted, candidates)


def _keep_highest(wanted: np.ndarray, *parts: _Candidates) -> _Candidates:
    """Join some parts, and keep the ``wanted`` highest priorities of each stratum."""
    candidates = parts[0]
    if len(parts) > 1:
        candidates = _Candidates(*map(np.concatenate, zip(*parts, strict=True)))
    counts = np.bincount(candidates.strata, minlength=len(wanted))
    ends = np.cumsum(counts)
    by_stratum = np.argsort(candidates.strata, kind="stable")
    is_kept = candidates.priorities > 0
    for stratum in np.flatnonzero(counts > wanted):
        rows = by_stratum[ends[stratum] - counts[stratum] : ends[stratum]]
        ranked = np.argpartition(-candidates.priorities[rows], wanted[stratum])
        is_kept[rows[ranked[wanted[stratum] :]]] = False
    if is_kept.all():
        return candidates
    return _Candidates(*(values[is_kept] for values in candidates))
