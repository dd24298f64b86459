"""Ragged, weighted sets of points."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from kmedist.cluster.execution import compute
from kmedist.data.arrays import as_matrix, as_numbers, frame_columns
from kmedist.data.bag_table import BagTable
from kmedist.data.checks import check_offsets, check_points
from kmedist.data.distributions import Distributions
from kmedist.data.pieces import Piece, offsets_of
from kmedist.data.points import Points
from kmedist.errors import DataError, listing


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
        samples, columns = as_matrix(samples, "samples", columns)
        arrays = {"samples": samples}
        if weights is not None:
            arrays["weights"] = as_numbers(weights, "weights")
            if arrays["weights"].shape != (len(samples),):
                raise DataError(
                    f"There are {len(samples):,} points, but weights has shape {arrays['weights'].shape}. "
                    "Give one for each point; weights of whole bags go in bag_weights."
                )
        offsets = check_offsets(offsets, len(samples))
        table = BagTable.checked(len(offsets) - 1, ids, labels, groups, bag_weights, meta)
        self._assemble(Points(arrays), offsets, table, columns)

    @classmethod
    def from_arrays(
        cls, arrays: Iterable[Any], *, weights: Iterable[Any] | None = None, **options: Any
    ) -> Self:
        """Make bags from one (n_i, d) array each, and optionally one (n_i,) array of weights each.

        The other options are those of ``Bags``.

        >>> Bags.from_arrays([np.zeros((3, 2)), np.ones((5, 2))], labels=["x", "y"])
        Bags(2 bags, 8 points, 2 columns)
        """
        arrays = list(arrays)
        if not arrays:
            raise DataError("There are no bags. Give at least one array.")
        ids = BagTable.checked(len(arrays), options.get("ids"), None, None, None, None).ids
        if names := frame_columns(arrays[0]):
            given = options.get("columns")
            chosen = tuple(given) if given is not None and set(given) <= set(names) else names
            options["columns"] = chosen if given is None else given
            arrays = [
                _in_column_order(array, names, chosen, bag)
                for array, bag in zip(arrays, ids, strict=True)
            ]
        arrays = [
            as_numbers(array, f"Bag {str(bag)!r}") for array, bag in zip(arrays, ids, strict=True)
        ]
        for array, bag in zip(arrays, ids, strict=True):
            if array.shape[:1] == (0,):
                raise DataError(f"Bag {str(bag)!r} is empty. Leave it out.")
            if array.ndim != 2 or array.shape[1] != arrays[0].shape[1]:
                wanted = arrays[0].shape[1] if arrays[0].ndim == 2 else "columns"
                raise DataError(
                    f"Bag {str(bag)!r} has shape {array.shape}, but must have shape (points, {wanted})."
                )
        if weights is not None:
            weights = [as_numbers(each, "weights") for each in weights]
            if len(weights) != len(arrays):
                raise DataError(
                    f"There are {len(arrays):,} bags, but {len(weights):,} arrays of weights."
                )
            for each, array, bag in zip(weights, arrays, ids, strict=True):
                if each.shape != (len(array),):
                    raise DataError(
                        f"Bag {str(bag)!r} has {len(array):,} points, but weights of shape {each.shape}. "
                        "Give one for each point; weights of whole bags go in bag_weights."
                    )
            weights = np.concatenate(weights)
        return cls(
            np.concatenate(arrays),
            offsets_of(np.array(list(map(len, arrays)))),
            weights=weights,
            **options,
        )

    @classmethod
    def from_counts(
        cls,
        counts: Any,
        vocabulary: Any,
        *,
        columns: Sequence[str] | None = None,
        ids: Any = None,
        labels: Any = None,
        groups: Any = None,
        bag_weights: Any = None,
        meta: Any = None,
    ) -> Self:
        """Make bags that are weights over one shared vocabulary: bags of words, or histograms.

        ``counts`` is (m, V), dense or SciPy sparse, and ``vocabulary`` is (V, d). Kernels and features are
        then evaluated once for each word, not once for each occurrence.

        >>> Bags.from_counts([[2, 0, 1], [0, 5, 5]], vocabulary=[[0.0], [1.0], [2.0]]).weights.round(2)
        array([0.67, 0.33, 0.5 , 0.5 ])
        """
        vocabulary, columns = as_matrix(vocabulary, "vocabulary", columns)
        counts = counts if sparse.issparse(counts) else compute(as_numbers(counts, "counts"))
        if counts.ndim != 2 or counts.shape[1] != len(vocabulary) or not counts.shape[0]:
            raise DataError(
                f"counts has shape {counts.shape}, but needs a row for each bag and a column for each of the "
                f"vocabulary's {len(vocabulary):,} words."
            )
        vocabulary = compute(vocabulary)
        check_points(
            vocabulary,
            np.ones(len(vocabulary), np.int64),
            np.arange(len(vocabulary)),
            columns,
            "Word",
        )
        counts = sparse.csr_array(counts, dtype=np.float64, copy=True)
        counts.sum_duplicates()
        counts.eliminate_zeros()
        bags, table = (
            cls.__new__(cls),
            BagTable.checked(counts.shape[0], ids, labels, groups, bag_weights, meta),
        )
        points = Points(
            {"words": counts.indices.astype(np.int64), "weights": counts.data}, vocabulary
        )
        bags._assemble(points, counts.indptr.astype(np.int64), table, columns)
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

    def _one(self, row: int) -> np.ndarray:
        return compute(self.take(np.array([row])).samples)


def _in_column_order(frame: Any, names: tuple[str, ...], wanted: tuple[str, ...], bag: Any) -> Any:
    own = frame_columns(frame)
    if own is not None and set(own) != set(names):
        raise DataError(
            f"Bag {str(bag)!r} has the columns {listing(own)}, but the first bag has {listing(names)}."
        )
    return frame if own is None else frame[list(wanted)]
