"""Ragged, weighted sets of points."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.cluster.graphs import Graph, add_task, array_of, graph_of, in_row_blocks, row_bounds, row_key, unique_name
from kmedist.cluster.planning import chunk_rows
from kmedist.cluster.running import compute, run
from kmedist.data.arrays import as_numbers
from kmedist.data.collection import Collection, check_columns
from kmedist.data.pieces import Piece, check_points, cut, offsets_of, rows_of
from kmedist.data.points import Points
from kmedist.data.table import BagTable
from kmedist.errors import DataError, listing
from kmedist.hashing import fingerprint
from kmedist.store.reading import Generation
from kmedist.store.writing import StoreWriter


class Bags(Collection):
    """m sets of points with the same d columns.

    Parameters
    ----------
    samples : NumPy or Dask array of shape (n, d)
        All the points, bag after bag. A Dask array's values are checked when a job reads them.
    offsets : array of m + 1 integers
        Bag i is ``samples[offsets[i]:offsets[i + 1]]``.
    weights : NumPy or Dask array of shape (n,), optional
        Each point's weight within its bag. They are normalised for each bag.
    columns : sequence of d str, optional
        With names, a model checks and orders the columns at prediction.
    ids, labels, groups, bag_weights : arrays of shape (m,), optional
        Bags of one group stay together in every split. A bag weight of 2 counts a bag twice.
    meta : DataFrame of m rows, optional
        Anything else, to be handed on.

    Examples
    --------
    >>> bags = Bags([[0.0], [1.0], [5.0]], [0, 2, 3], ids=["a", "b"])
    >>> bags.shape, bags.sizes.tolist(), bags[1].tolist()
    ((2, 1), [2, 1], [[5.0]])
    """

    kind = "bags"

    def __init__(
        self,
        samples: Any,
        offsets: Any,
        *,
        weights: Any = None,
        columns: Sequence[str] | None = None,
        ids: Any = None,
        labels: Any = None,
        groups: Any = None,
        bag_weights: Any = None,
        meta: Any = None,
    ) -> None:
        columns = _frame_columns(samples) if columns is None else columns
        samples = as_numbers(samples, "samples")
        if samples.ndim != 2 or not samples.shape[1]:
            raise DataError(
                f"samples must have shape (points, columns), not {samples.shape}. "
                "Reshape your data: for one column, use .reshape(-1, 1)."
            )
        if weights is not None and (weights := as_numbers(weights, "weights")).shape != (len(samples),):
            raise DataError(
                f"There are {len(samples):,} points, but weights has shape {weights.shape}. "
                "Give one for each point; weights of whole bags go in bag_weights."
            )
        offsets = _check_offsets(offsets, len(samples))
        self.table = BagTable.checked(len(offsets) - 1, ids, labels, groups, bag_weights, meta)
        self.columns = check_columns(columns, samples.shape[1])
        self.points = Points(samples, weights)
        self._starts, self._sizes = offsets[:-1], np.diff(offsets)
        self._totals: np.ndarray | None = None
        # The bags as they were made: whether weights make sense cannot be judged from a subset.
        self._whole: tuple[Bags, np.ndarray] | None = None
        if not self._sizes.all():
            raise DataError(f"Bag {str(self.ids[self._sizes.argmin()])!r} is empty. Leave it out.")
        if isinstance(samples, np.ndarray):
            check_points(samples, self._sizes, self.ids, self.columns)
        if isinstance(weights, np.ndarray):
            whole = Piece(0, 0, self._starts, self._sizes, self.ids, self._sizes, self.columns)
            self._totals = _check_weight_summary(whole.weight_summary(weights), self.ids)

    @classmethod
    def from_arrays(cls, arrays: Iterable[Any], *, weights: Iterable[Any] | None = None, **options: Any) -> Self:
        """Make bags from one (n_i, d) array each, and optionally one (n_i,) array of weights each.

        The other options are those of ``Bags``.

        >>> Bags.from_arrays([np.zeros((3, 2)), np.ones((5, 2))], labels=["x", "y"])
        Bags(2 bags, 8 points, 2 columns)
        """
        arrays = list(arrays)
        if not arrays:
            raise DataError("There are no bags. Give at least one array.")
        ids = BagTable.checked(len(arrays), options.get("ids"), None, None, None, None).ids
        if names := _frame_columns(arrays[0]):
            options.setdefault("columns", names)
            arrays = [_in_column_order(array, names, bag) for array, bag in zip(arrays, ids, strict=True)]
        arrays = [as_numbers(array, f"Bag {str(bag)!r}") for array, bag in zip(arrays, ids, strict=True)]
        for array, bag in zip(arrays, ids, strict=True):
            if array.shape[:1] == (0,):
                raise DataError(f"Bag {str(bag)!r} is empty. Leave it out.")
            if array.ndim != 2 or array.shape[1] != arrays[0].shape[1]:
                wanted = arrays[0].shape[1] if arrays[0].ndim == 2 else "columns"
                raise DataError(f"Bag {str(bag)!r} has shape {array.shape}, but must have shape (points, {wanted}).")
        if weights is not None:
            weights = [as_numbers(each, "weights") for each in weights]
            if len(weights) != len(arrays):
                raise DataError(f"There are {len(arrays):,} bags, but {len(weights):,} arrays of weights.")
            for each, array, bag in zip(weights, arrays, ids, strict=True):
                if each.shape != (len(array),):
                    raise DataError(
                        f"Bag {str(bag)!r} has {len(array):,} points, but weights of shape {each.shape}. "
                        "Give one for each point; weights of whole bags go in bag_weights."
                    )
            weights = np.concatenate(weights)
        return cls(np.concatenate(arrays), offsets_of(np.array(list(map(len, arrays)))), weights=weights, **options)

    def __repr__(self) -> str:
        return f"Bags({len(self):,} bags, {self._sizes.sum():,} points, {self.shape[1]:,} columns)"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.points.samples.shape[1]

    @property
    def sizes(self) -> np.ndarray:
        return self._sizes

    @property
    def dtype(self) -> np.dtype:
        return self.points.samples.dtype

    @property
    def offsets(self) -> np.ndarray:
        return offsets_of(self._sizes)

    @property
    def samples(self) -> Any:
        """The points, bag after bag, as (n, d)."""
        return self.gathered("samples")

    @property
    def weights(self) -> Any:
        """The points' weights as (n,), summing to 1 in each bag; None if no weights were given."""
        if self.points.weights is None:
            return None
        if not self.points.is_lazy:
            return self.gathered("weights") / np.repeat(self.weight_totals, self._sizes)
        return self.gathered("weights", lambda piece, chunk: piece.take(chunk) / np.repeat(piece.totals, piece.sizes))

    @property
    def weight_totals(self) -> np.ndarray:
        """Each bag's sum of weights before they were normalised; without weights, its size."""
        if self.points.weights is None:
            return self._sizes.astype(np.float64)
        if self._totals is None:
            self._totals = self._whole[0].weight_totals[self._whole[1]] if self._whole else self._sum_weights()
        return self._totals

    def _sum_weights(self) -> np.ndarray:
        weights, name = self.points.chunked("weights"), unique_name("weights")
        graph, pieces = graph_of(weights), self._pieces(weights, self._sizes)
        keys = [
            add_task(graph, (name, i), piece.weight_summary, row_key(weights, piece.chunk))
            for i, piece in enumerate(pieces)
        ]
        summary = np.tile([0.0, np.inf, 0.0], (len(self), 1))
        for piece, part in zip(pieces, run(graph, keys, "Checking weights"), strict=True):
            rows = summary[piece.first_bag : piece.first_bag + piece.n_bags]
            for column, ufunc in enumerate((np.add, np.minimum, np.maximum)):
                rows[:, column] = ufunc(rows[:, column], part[:, column])
        return _check_weight_summary(summary, self.ids)

    def take(self, rows: np.ndarray) -> Self:
        subset = super().take(rows)
        subset._whole = (self._whole[0], self._whole[1][rows]) if self._whole else (self, rows)
        return subset

    def _keep(self, rows: np.ndarray) -> None:
        self._starts, self._sizes, self._totals = self._starts[rows], self._sizes[rows], None

    def _one(self, row: int) -> np.ndarray:
        return compute(self.points.samples[self._starts[row] : self._starts[row] + self._sizes[row]])

    def _reordered(self, order: list[int]) -> Self:
        assert self.columns is not None
        reordered = copy.copy(self)
        identity = self.points.identity and fingerprint(self.points.identity, order)
        reordered.points = replace(self.points, samples=self.points.samples[:, order], identity=identity)
        reordered.columns = tuple(self.columns[i] for i in order)
        return reordered

    def in_source_order(self) -> tuple[Self, np.ndarray | None]:
        """These bags, once each, in the order of their rows; and the positions that restore this order."""
        if (np.diff(self._starts) > 0).all():
            return self, None
        _, first, restore = np.unique(self._starts, return_index=True, return_inverse=True)
        return self.take(first), restore

    def _pieces(self, source: da.Array, totals: np.ndarray, bag_cuts: Any = (), most_rows: int = 2**62) -> list[Piece]:
        cuts = cut(self._starts, self._sizes, row_bounds(source), np.asarray(bag_cuts, np.int64), most_rows)
        return [
            Piece(chunk, bags.start, starts, sizes, self.ids[bags], totals[bags], self.columns)
            for chunk, bags, starts, sizes in cuts
        ]

    @property
    def task_rows(self) -> int:
        """How many rows make a good task."""
        return chunk_rows(int(self._sizes.sum()), self.shape[1] * self.dtype.itemsize)

    def cut(self, bag_cuts: Any = (), most_rows: int | None = None) -> tuple[Graph, list[tuple[Piece, list[Any]]]]:
        """Pieces of bags that are in source order, each with the keys that ``Piece.block`` takes."""
        names = ["samples"] if self.points.weights is None else ["samples", "weights"]
        arrays = [self.points.chunked(name) for name in names]
        pieces = self._pieces(arrays[0], self.weight_totals, bag_cuts, most_rows or 2 * self.task_rows)
        return graph_of(*arrays), [(piece, [row_key(array, piece.chunk) for array in arrays]) for piece in pieces]

    def gathered(self, name: str, take: Callable[..., np.ndarray] | None = None) -> Any:
        """These bags' rows of one of the arrays of ``Points``, lazily if the bags are lazy."""
        array = self.points.array(name)
        if not self.points.is_lazy or not len(self):
            return array[rows_of(self._starts, self._sizes)]
        if take is None and self._whole is None:
            return array
        ordered, restore = self.in_source_order()
        source, task = self.points.chunked(name), unique_name("gather")
        graph = graph_of(source)
        pieces = ordered._pieces(source, ordered.weight_totals if take and name == "weights" else ordered.sizes)
        for i, piece in enumerate(pieces):
            add_task(
                graph, (task, i, 0)[: 1 + array.ndim], partial(take or Piece.take, piece), row_key(source, piece.chunk)
            )
        chunks = ([piece.sizes.sum() for piece in pieces], *source.chunks[1:])
        result = array_of(graph, task, chunks, np.float64 if take and name == "weights" else array.dtype)
        return result if restore is None else result[rows_of(ordered.offsets[restore], self._sizes)]

    def fingerprint(self) -> str:
        parts = (self._starts, self._sizes, self.columns, self.recipe)
        return fingerprint(self.points.fingerprint(), self.table.fingerprint(), parts)

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens lazily. Saving again resumes."""
        self.require_bags()
        attributes, arrays = self.table.header()
        attributes |= {"columns": self.columns, "recipe": self.recipe, "files": self.points.files}
        arrays |= {"offsets": (self.offsets, ("boundary",)), "weight_totals": (self.weight_totals, ("bag",))}
        blocks = {
            "samples": self.gathered("samples", Piece.checked_points),
            "source_rows": self.gathered("source_rows"),
        }
        if self.points.weights is not None:
            blocks["weights"] = self.gathered("weights")
        dimensions = ("point", "column")
        with StoreWriter(path, self.kind, self.fingerprint(), overwrite) as writer:
            writer.write_header(attributes, arrays)
            writer.write_blocks(
                {name: (in_row_blocks(rows, self.task_rows), dimensions[: rows.ndim]) for name, rows in blocks.items()},
                "Writing bags",
            )
            writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        lazy = {name: array.to_dask() for name, array in stored.arrays.items() if name in ("samples", "weights")}
        attributes = stored.attributes
        bags = cls(lazy["samples"], stored.arrays["offsets"].read(), columns=attributes["columns"])
        bags.table, bags.recipe = BagTable.from_store(stored), attributes["recipe"]
        bags._totals = stored.arrays["weight_totals"].read()
        files = tuple((name, count) for name, count in attributes["files"])
        source_rows = stored.arrays["source_rows"].to_dask()
        bags.points = Points(lazy["samples"], lazy.get("weights"), source_rows, files, attributes["fingerprint"])
        return bags


def _frame_columns(values: Any) -> tuple[str, ...] | None:
    names = tuple(getattr(values, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _in_column_order(frame: Any, names: tuple[str, ...], bag: Any) -> Any:
    own = _frame_columns(frame)
    if own is not None and set(own) != set(names):
        raise DataError(f"Bag {str(bag)!r} has the columns {listing(own)}, but the first bag has {listing(names)}.")
    return frame if own is None else frame[list(names)]


def _check_offsets(offsets: Any, n_points: int) -> np.ndarray:
    offsets = np.asarray(offsets)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or len(offsets) < 2:
        raise DataError("offsets must be whole numbers, one more than there are bags, and there must be a bag.")
    offsets = offsets.astype(np.int64)
    if offsets[0] != 0 or offsets[-1] != n_points or (np.diff(offsets) < 0).any():
        raise DataError(
            f"offsets must rise from 0 to the number of points, {n_points:,}; "
            f"these go from {offsets[0]:,} to {offsets[-1]:,}, or fall on the way."
        )
    return offsets


def _check_weight_summary(summary: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The bags' totals, from each one's sum, least and greatest weight."""
    totals, least, greatest = summary.T
    # Equal weights throughout, or weights of 1/size, are harmless ways to say "no weights".
    if (least == greatest).all() and np.ptp(least) > 0 and np.ptp(totals) > 1e-6 * totals.max():
        raise DataError(
            f"The point weights are constant within every bag (bag {str(ids[0])!r} has only {least[0]:g}), so they "
            "would have no effect. To weigh whole bags, give them as bag weights (bag_weights, or --bag-weight)."
        )
    if (bad := (totals == 0) | np.isinf(totals)).any():
        raise DataError(
            f"The weights of bag {str(ids[bad][0])!r} add up to {totals[bad][0]:g}, so it is in effect empty or "
            "cannot be normalised. Leave it out, or mend its weights."
        )
    return np.ascontiguousarray(totals)
