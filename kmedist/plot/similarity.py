"""Pictures of how bags resemble one another."""

import numpy as np
from matplotlib.axes import Axes
from scipy import linalg

from kmedist.cluster.execution import compute
from kmedist.data import Collection, Gram, as_collection
from kmedist.embedding.gram import gram
from kmedist.errors import DataError
from kmedist.kernels.level2 import squared_mmd
from kmedist.plot.canvas import MOST_TICKS, name_ticks, prepare_axes
from kmedist.plot.colours import are_classes, colour_by_label, first_label
from kmedist.plot.sampling import sample_positions
from kmedist.typing import DataLike

MOST_MAPPED_BAGS = 1500
_MOST_HEATMAP_BAGS = 300


def gram_heatmap(data: DataLike, *, distances: bool = False, ax: Axes | None = None) -> Axes:
    """The kernel between up to 300 bags, in the order of their labels.

    Parameters
    ----------
    data : Gram, Bags, Gaussians or Embeddings
        Unless it is a Gram matrix, one is computed with ``features="auto"``.
    distances : bool
        Show the distance that the kernel gives, which without a level 2 is the MMD.

    Examples
    --------
    >>> ax = gram_heatmap(gram(np.random.default_rng(0).normal(size=(8, 50, 2))))
    """
    if isinstance(data, np.ndarray) and _looks_like_gram(data):
        raise DataError(
            "This array looks like a Gram matrix, but an array counts as a table. "
            "Give the result of gram."
        )
    bags = as_collection(data)
    ax = prepare_axes(ax)
    rows = sample_positions(len(bags), _MOST_HEATMAP_BAGS, ax)
    labels = first_label(bags)
    if labels is not None:
        rows = rows[np.argsort(labels[rows], kind="stable")]
    matrix = _gram_of(bags, rows)
    is_square = not isinstance(bags, Gram) or bool(np.isin(matrix.ids, bags.column_ids).all())
    if is_square:
        columns = _columns_of_rows(matrix)
    else:
        columns = sample_positions(matrix.shape[1], _MOST_HEATMAP_BAGS)
    values = compute(matrix.values[:, columns])
    if distances:
        squares = squared_mmd(values, matrix.self_kernels, matrix.column_self_kernels[columns])
        label = "distance" if matrix.level2 else "MMD"
        _draw_heatmap(ax, np.sqrt(np.maximum(squares, 0)), "viridis_r", label)
    else:
        _draw_heatmap(ax, values, "viridis", "kernel")
    ticks = _row_ticks(matrix)
    if ticks is not None:
        name_ticks(ax.yaxis, *ticks)
    if is_square and ticks is not None:
        name_ticks(ax.xaxis, *ticks)
    elif len(columns) <= MOST_TICKS:
        name_ticks(ax.xaxis, matrix.column_ids[columns])
    ax.set(xlabel="bags, by label" if is_square and labels is not None else "bags")
    return ax


def _looks_like_gram(array: np.ndarray) -> bool:
    """Whether an array is symmetric, and too large to be so by chance."""
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1]
    return is_square and len(array) > 2 and bool((array == array.T).all())


def _draw_heatmap(ax: Axes, values: np.ndarray, colour_map: str, label: str) -> None:
    # A few odd bags would take the whole scale.
    low, high = np.quantile(values, [0.005, 0.995])
    image = ax.imshow(
        values, cmap=colour_map, vmin=low, vmax=high, aspect="auto", interpolation="none"
    )
    ax.figure.colorbar(image, ax=ax, label=label)


def _row_ticks(matrix: Gram) -> tuple[np.ndarray, np.ndarray] | None:
    """Names for a heatmap's rows, and their places: each class at its middle, or a few ids."""
    labels = first_label(matrix)
    if labels is not None and are_classes(labels):
        classes, starts, counts = np.unique(labels, return_index=True, return_counts=True)
        return classes, starts + (counts - 1) / 2
    if len(matrix) <= MOST_TICKS:
        return matrix.ids, np.arange(len(matrix))
    return None


def bag_map(data: DataLike, *, ax: Axes | None = None) -> Axes:
    """Up to 1,500 bags as dots, coloured by label, whose distances approximate their MMDs (kernel
    PCA).

    ``data`` is as for ``gram_heatmap``; a Gram matrix needs a column for each of its rows.

    Examples
    --------
    >>> ax = bag_map(np.random.default_rng(0).normal(size=(20, 50, 2)))
    """
    bags = as_collection(data)
    ax = prepare_axes(ax)
    matrix = _gram_of(bags, sample_positions(len(bags), MOST_MAPPED_BAGS, ax))
    places, shares = _kernel_pca(compute(matrix.values[:, _columns_of_rows(matrix)]))
    area = np.clip(6000 / len(places), 7, 28)
    colours = colour_by_label(ax, matrix)
    ax.scatter(places[:, 0], places[:, 1], s=area, c=colours, linewidths=0, alpha=0.8)
    ax.set(
        xlabel=f"first axis ({shares[0]:.0%} of the variance)",
        ylabel=f"second axis ({shares[1]:.0%})",
    )
    return ax


def _kernel_pca(kernel_matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each bag's place on the first two principal axes, and the axes' shares of the variance."""
    n_bags = len(kernel_matrix)
    centred = kernel_matrix.astype(np.float64)
    centred -= centred.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    variances, vectors = linalg.eigh(centred, subset_by_index=[max(0, n_bags - 2), n_bags - 1])
    # The largest goes first. A lone bag has one axis, so it gets a second without variance.
    variances = np.maximum(np.r_[variances[::-1], 0][:2], 0)
    vectors = np.c_[vectors[:, ::-1], vectors[:, 0]][:, :2]
    # An eigenvector's sign is arbitrary, so its largest entry is made positive.
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), [0, 1]])
    total_variance = max(np.trace(centred), variances.sum(), 1e-300)
    return vectors * np.sqrt(variances) * signs, variances / total_variance


def _gram_of(bags: Collection, rows: np.ndarray) -> Gram:
    """Some rows of a Gram matrix, or the Gram matrix of some bags."""
    if isinstance(bags, Gram):
        return bags[rows]
    return gram(bags[rows], features="auto")


def _columns_of_rows(matrix: Gram) -> np.ndarray:
    """The position of the column that holds each row's bag."""
    return matrix.column_side.find(matrix.row_side, "bags in its rows")
