"""``Bags`` and ``Gaussians``, the two kinds of distribution that a user can give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from kmedist.compute.execution import compute
from kmedist.data.bag_statistics import bag_moments
from kmedist.data.bag_table import BagTable
from kmedist.data.checks import as_matrix, as_numbers, check_offsets, check_points, frame_columns
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.points import Piece, Points, offsets_of
from kmedist.data.sampling import thin
from kmedist.data.sparse_rows import dense_rows, is_sparse_matrix
from kmedist.errors import DataError, check_choice, check_integer, check_seed, listing
from kmedist.kernels import Kernel
from kmedist.typing import Array, Seed

_ONE_WEIGHT_EACH = "Give one for each point; weights of whole bags go in bag_weights."

COVARIANCES = ("full", "diagonal", "spherical")
# The column of ``meta`` that says how many points each Gaussian was fitted to.
N_POINTS = "n_points"


class Bags(Distributions):
    """m sets of points with the same d columns.

    Parameters
    ----------
    samples : NumPy, Dask or SciPy sparse array of shape (n, d)
        All the points, bag after bag. A large sparse array is made dense only a block at a time.
        Its values, like a Dask array's, are checked when a job reads them.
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
        if is_sparse_matrix(samples):
            samples = dense_rows([samples])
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
        if isinstance(arrays, np.ndarray) and arrays.ndim == 3 and arrays.size and weights is None:
            # Bags of one size need no check each.
            offsets = np.arange(len(arrays) + 1) * arrays.shape[1]
            return cls(arrays.reshape(-1, arrays.shape[2]).copy(), offsets, **options)
        arrays = list(arrays)
        if not arrays:
            raise DataError("There are no bags. Give at least one array.")
        ids = BagTable.from_arrays(len(arrays), options.get("ids")).ids
        names = frame_columns(arrays[0])
        if names:
            if options.get("columns") is None:
                options["columns"] = names
            arrays = _order_columns(arrays, ids, names, options["columns"])
        matrices = _check_matrices(arrays, ids)
        sizes = np.array([matrix.shape[0] for matrix in matrices])
        point_weights = None if weights is None else _join_weights(weights, sizes, ids)
        join = dense_rows if any(map(sparse.issparse, matrices)) else np.concatenate
        return cls(join(matrices), offsets_of(sizes), weights=point_weights, **options)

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
        matrix = _check_counts(counts, n_words)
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
        """Give each point's share of its bag as (n,): its weight, or one over the bag's size."""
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

    def _get_bag(self, row: int) -> np.ndarray:
        return compute(self.take(np.array([row])).samples)


def _order_columns(
    frames: list[Any], ids: np.ndarray, names: tuple[str, ...], columns: Sequence[str]
) -> list[ArrayLike]:
    """Give each frame the same columns in the same order. Arrays go by position.

    ``names`` are the first frame's columns. ``columns`` picks among them, unless it is a list of
    new names.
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


def _check_matrices(arrays: list[ArrayLike], ids: np.ndarray) -> list[Any]:
    """Convert each bag's points to numbers. All need rows, and the same number of columns."""
    titles = [f"Bag {str(bag)!r}" for bag in ids]
    matrices: list[Any] = [
        array if sparse.issparse(array) else as_numbers(array, title)
        for array, title in zip(arrays, titles, strict=True)
    ]
    width = matrices[0].shape[1] if matrices[0].ndim == 2 else "columns"
    for matrix, title in zip(matrices, titles, strict=True):
        if matrix.shape[:1] == (0,):
            raise DataError(f"{title} is empty. Leave it out.")
        if matrix.ndim != 2 or matrix.shape[1] != width:
            raise DataError(
                f"{title} has shape {matrix.shape}, but must have shape (points, {width})."
            )
    return matrices


def _join_weights(weights: Iterable[ArrayLike], sizes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Join the weights of all the points, from an array for each bag."""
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


def _check_counts(counts: Any, n_words: int) -> sparse.csr_array:
    """Copy the counts to a CSR matrix, with one entry for each word that a bag has."""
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


class Gaussians(Distributions):
    """m Gaussians in d dimensions.

    Parameters
    ----------
    means : NumPy or Dask array of shape (m, d)
    covariances : NumPy or Dask array
        Variances of shape (m,) or (m, d), or whole matrices of shape (m, d, d). They may be
        singular.
    columns, ids, labels, groups, bag_weights, meta
        As for ``Bags``.

    Examples
    --------
    >>> stars = Gaussians([[19.2, 18.7], [20.1, 19.9]], np.square([[0.02, 0.01], [0.3, 0.1]]))
    >>> stars
    Gaussians(2 Gaussians, 2 columns, diagonal)
    >>> mean, variances = stars[1]
    """

    kind = "gaussians"

    def __init__(
        self,
        means: ArrayLike,
        covariances: ArrayLike,
        *,
        columns: Sequence[str] | None = None,
        ids: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        bag_weights: ArrayLike | None = None,
        meta: pd.DataFrame | None = None,
    ) -> None:
        centres, columns = as_matrix(means, "means", columns)
        spreads = as_numbers(_order_variances(covariances, columns), "covariances")
        m, d = centres.shape
        if spreads.shape not in ((m,), (m, d), (m, d, d)):
            raise DataError(
                f"The means have shape {(m, d)}, so covariances must have shape {(m,)}, {(m, d)} "
                f"or {(m, d, d)}, not {spreads.shape}."
            )
        if not m:
            raise DataError("There are no Gaussians. Give at least one.")
        table = BagTable.from_arrays(m, ids, labels, groups, bag_weights, meta)
        points = Points({"samples": centres, "covariances": spreads})
        self._assemble(points, np.arange(m + 1), table, columns)

    @classmethod
    def from_bags(cls, bags: Bags | Iterable[ArrayLike], *, covariance: str = "full") -> Self:
        """Fit one Gaussian to each bag: its weighted mean, and its weighted covariance about that
        mean.

        ``covariance`` is "full", "diagonal" or "spherical". A bag of one point gets a covariance of
        zero. ``meta["n_points"]`` keeps each bag's size, since a fit to fewer points is noisier.

        >>> Gaussians.from_bags([np.array([[0.0], [4.0]])]).covariances
        array([[[4.]]])
        """
        check_choice("covariance", covariance, COVARIANCES)
        if isinstance(bags, Collection) and not isinstance(bags, Bags):
            raise DataError(f"Gaussians are fitted to bags of points, not to {bags}.")
        if not isinstance(bags, Bags):
            bags = Bags.from_arrays(bags)
        bags.require_bags()
        means, covariances = bag_moments(bags, full=covariance == "full")
        if covariance == "spherical":
            covariances = covariances.mean(axis=1)
        fitted = cls(means, covariances, columns=bags.columns)
        if bags.recipe:
            fitted.recipe = bags.recipe | {"gaussians": covariance}
        return fitted.with_table(bags.table.with_meta({N_POINTS: bags.sizes}))

    def __repr__(self) -> str:
        form = COVARIANCES[3 - self.points.array("covariances").ndim]
        return f"Gaussians({len(self):,} Gaussians, {self.shape[1]:,} columns, {form})"

    @property
    def model_params(self) -> dict[str, Any]:
        """The arguments for the ``SMMClassifier`` or ``SMMRegressor`` that a result of
        ``squash_supervised`` was made for.
        """
        if self.made_for is None:
            raise AttributeError("Only a result of squash_supervised has model_params.")
        params = self.made_for["params"]
        return params | {"kernel": Kernel.from_json(params["kernel"])}

    @property
    def means(self) -> Any:
        return self.gather("samples")

    @property
    def covariances(self) -> Any:
        return self.gather("covariances")

    def _get_bag(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        gaussian = self.take(np.array([row]))
        return compute(gaussian.means)[0], compute(gaussian.covariances)[0]


def _order_variances(variances: Any, columns: tuple[str, ...] | None) -> ArrayLike:
    """Order a frame of variances by the means' columns. Anything else goes by position."""
    if columns and set(columns) <= set(frame_columns(variances) or ()):
        return variances[list(columns)]
    return variances


# Putting two collections together


def concatenate(first: Distributions, second: Distributions) -> Distributions:
    """Join the bags of two collections, without their ids or labels."""
    if isinstance(first, Bags) and isinstance(second, Bags):
        return _concatenate_bags(first, second)
    if isinstance(first, Gaussians) and isinstance(second, Gaussians):
        return _concatenate_gaussians(first, second)
    raise DataError(f"{first} and {second} are of different kinds. Give both in the same form.")


def _concatenate_bags(first: Bags, second: Bags) -> Bags:
    weights = None
    if first.points.has("weights") or second.points.has("weights"):
        weights = _stack(first.shares(), second.shares())
    samples = _stack(first.samples, second.samples)
    offsets = offsets_of(np.concatenate([first.sizes, second.sizes]))
    return Bags(samples, offsets, weights=weights, columns=first.columns)


def _concatenate_gaussians(first: Gaussians, second: Gaussians) -> Gaussians:
    ndim = max(first.covariances.ndim, second.covariances.ndim)
    means = _stack(first.means, second.means)
    covariances = _stack(_covariances_as(first, ndim), _covariances_as(second, ndim))
    return Gaussians(means, covariances, columns=first.columns)


def _stack(first: Array, second: Array) -> Array:
    if isinstance(first, da.Array) or isinstance(second, da.Array):
        return da.concatenate([first, second])
    return np.concatenate([first, second])


def _covariances_as(gaussians: Gaussians, ndim: int) -> Array:
    """Give the covariances ``ndim`` axes: make spherical ones diagonal, or either full."""
    covariances = gaussians.covariances
    if covariances.ndim == 1 and ndim > 1:
        covariances = covariances[:, None] * np.ones(gaussians.n_columns)
    if covariances.ndim < ndim:
        covariances = covariances[:, :, None] * np.eye(gaussians.n_columns)
    return covariances
