"""Ragged, weighted sets of points."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from kmedist.compute.execution import compute
from kmedist.data.arrays import as_matrix, as_numbers, frame_columns
from kmedist.data.bag_table import BagTable
from kmedist.data.checks import check_offsets, check_points
from kmedist.data.distributions import Distributions
from kmedist.data.pieces import Piece, offsets_of
from kmedist.data.points import Points
from kmedist.data.thinning import thin
from kmedist.errors import DataError, check_integer, check_seed, listing
from kmedist.typing import Array, Seed

_ONE_WEIGHT_EACH = "Give one for each point; weights of whole bags go in bag_weights."


class Bags(Distributions):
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
        samples: ArrayLike,
        offsets: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        columns: Sequence[str] | None = None,
        ids: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        bag_weights: ArrayLike | None = None,
        meta: pd.DataFrame | None = None,
    ) -> None:
        matrix, columns = as_matrix(samples, "samples", columns)
        arrays = {"samples": matrix}
        if weights is not None:
            arrays["weights"] = as_numbers(weights, "weights")
            if arrays["weights"].shape != (len(matrix),):
                raise DataError(
                    f"There are {len(matrix):,} points, but weights has shape "
                    f"{arrays['weights'].shape}. {_ONE_WEIGHT_EACH}"
                )
        offsets = check_offsets(offsets, len(matrix))
        table = BagTable.from_arrays(len(offsets) - 1, ids, labels, groups, bag_weights, meta)
        self._assemble(Points(arrays), offsets, table, columns)

    @classmethod
    def from_arrays(
        cls,
        arrays: Iterable[ArrayLike],
        *,
        weights: Iterable[ArrayLike] | None = None,
        **options: Any,
    ) -> Self:
        """Make bags from one (n_i, d) array each, and optionally one (n_i,) array of weights
        each.

        The other options are those of ``Bags``.

        >>> Bags.from_arrays([np.zeros((3, 2)), np.ones((5, 2))], labels=["x", "y"])
        Bags(2 bags, 8 points, 2 columns)
        """
        arrays = list(arrays)
        if not arrays:
            raise DataError("There are no bags. Give at least one array.")
        ids = BagTable.from_arrays(len(arrays), options.get("ids")).ids
        names = frame_columns(arrays[0])
        if names:
            if options.get("columns") is None:
                options["columns"] = names
            arrays = _in_column_order(arrays, ids, names, options["columns"])
        matrices = _checked_matrices(arrays, ids)
        sizes = np.array([len(matrix) for matrix in matrices])
        point_weights = None if weights is None else _joined_weights(weights, sizes, ids)
        return cls(np.concatenate(matrices), offsets_of(sizes), weights=point_weights, **options)

    @classmethod
    def from_counts(
        cls,
        counts: ArrayLike | sparse.sparray | sparse.spmatrix,
        vocabulary: ArrayLike,
        *,
        columns: Sequence[str] | None = None,
        ids: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        bag_weights: ArrayLike | None = None,
        meta: pd.DataFrame | None = None,
    ) -> Self:
        """Make bags that are weights over one shared vocabulary: bags of words, or histograms.

        ``counts`` is (m, V), dense or SciPy sparse, and ``vocabulary`` is (V, d). Kernels and
        features are then evaluated once for each word, not once for each occurrence.

        >>> bags = Bags.from_counts([[2, 0, 1], [0, 5, 5]], vocabulary=[[0.0], [1.0], [2.0]])
        >>> bags.weights.round(2)
        array([0.67, 0.33, 0.5 , 0.5 ])
        """
        words, columns = as_matrix(vocabulary, "vocabulary", columns)
        n_words = len(words)
        matrix = _checked_counts(counts, n_words)
        words = compute(words)
        check_points(words, np.ones(n_words, np.int64), np.arange(n_words), columns, "Word")
        table = BagTable.from_arrays(matrix.shape[0], ids, labels, groups, bag_weights, meta)
        points = Points({"words": matrix.indices.astype(np.int64), "weights": matrix.data}, words)
        bags = cls.__new__(cls)
        bags._assemble(points, matrix.indptr.astype(np.int64), table, columns)
        return bags

    def __repr__(self) -> str:
        return f"Bags({len(self):,} bags, {self.sizes.sum():,} points, {self.shape[1]:,} columns)"

    @property
    def samples(self) -> Any:
        """The points, bag after bag, as (n, d)."""
        if self.points.vocabulary is None:
            return self.gather("samples")
        return self.points.vocabulary[compute(self.gather("words"))]

    @property
    def weights(self) -> Any:
        """The points' weights as (n,), summing to 1 in each bag; None if no weights were given."""
        if not self.points.has("weights"):
            return None
        return self.gather("weights", Piece.shares, np.float64)

    def shares(self) -> Array:
        """Each point's share of its bag as (n,): its weight, or else one over the bag's size."""
        weights = self.weights
        return np.repeat(1 / self.sizes, self.sizes) if weights is None else weights

    def thin(self, size: int, *, random_state: Seed = 0) -> Self:
        """Keep at most ``size`` random points of each bag, so that size cannot tell the label.

        Points are drawn without replacement, and keep their weights. Those of weight zero are left
        out. Lazy bags stay lazy, and a model that is fitted on them reads new files thinned too.

        >>> Bags.from_arrays([np.zeros((3, 2)), np.ones((50, 2))]).thin(10).sizes.tolist()
        [3, 10]
        """
        self.require_bags()
        return thin(self, check_integer("size", size), check_seed(random_state))

    def _one(self, row: int) -> np.ndarray:
        return compute(self.take(np.array([row])).samples)


def _in_column_order(
    frames: list[Any], ids: np.ndarray, names: tuple[str, ...], columns: Sequence[str]
) -> list[ArrayLike]:
    """Each frame with the same columns in the same order. ``names`` are those of the first.

    ``columns`` picks among them, unless it is a list of new names. Arrays go by position.
    """
    wanted = list(columns if set(columns) <= set(names) else names)
    ordered = []
    for frame, bag in zip(frames, ids, strict=True):
        in_frame = frame_columns(frame)
        if in_frame is not None and set(in_frame) != set(names):
            raise DataError(
                f"Bag {str(bag)!r} has the columns {listing(in_frame)}, "
                f"but the first bag has {listing(names)}."
            )
        ordered.append(frame if in_frame is None else frame[wanted])
    return ordered


def _checked_matrices(arrays: list[ArrayLike], ids: np.ndarray) -> list[np.ndarray]:
    """Each bag's points as numbers. All have some rows, and the same number of columns."""
    titles = [f"Bag {str(bag)!r}" for bag in ids]
    matrices = [as_numbers(array, title) for array, title in zip(arrays, titles, strict=True)]
    width = matrices[0].shape[1] if matrices[0].ndim == 2 else "columns"
    for matrix, title in zip(matrices, titles, strict=True):
        if matrix.shape[:1] == (0,):
            raise DataError(f"{title} is empty. Leave it out.")
        if matrix.ndim != 2 or matrix.shape[1] != width:
            raise DataError(
                f"{title} has shape {matrix.shape}, but must have shape (points, {width})."
            )
    return matrices


def _joined_weights(weights: Iterable[ArrayLike], sizes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The weights of all the points, from an array for each bag."""
    arrays = [as_numbers(values, "weights") for values in weights]
    if len(arrays) != len(sizes):
        raise DataError(f"There are {len(sizes):,} bags, but {len(arrays):,} arrays of weights.")
    for array, size, bag in zip(arrays, sizes.tolist(), ids, strict=True):
        if array.shape != (size,):
            raise DataError(
                f"Bag {str(bag)!r} has {size:,} points, but weights of shape {array.shape}. "
                f"{_ONE_WEIGHT_EACH}"
            )
    return np.concatenate(arrays)


def _checked_counts(counts: Any, n_words: int) -> sparse.csr_array:
    """A copy of the counts, with one entry for each word that a bag has."""
    if not sparse.issparse(counts):
        counts = compute(as_numbers(counts, "counts"))
    if counts.ndim != 2 or counts.shape[1] != n_words or not counts.shape[0]:
        raise DataError(
            f"counts has shape {counts.shape}, but needs a row for each bag and a column for each "
            f"of the vocabulary's {n_words:,} words."
        )
    matrix = sparse.csr_array(counts, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix
