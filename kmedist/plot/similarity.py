"""How bags resemble one another."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import linalg

from kmedist.cluster.execution import compute
from kmedist.data import Collection, Gram, as_collection
from kmedist.embedding.gram import gram
from kmedist.errors import DataError
from kmedist.kernels.level2 import squared_mmd
from kmedist.plot.canvas import (
    MOST_NAMES,
    are_classes,
    axes,
    coloured,
    first_label,
    name_ticks,
    sampled,
)

_MOST_ROWS, MOST_MAPPED_BAGS = 300, 1500


def gram_heatmap(data: Any, *, distances: bool = False, ax: Axes | None = None) -> Axes:
    """The kernel between up to 300 bags, in the order of their labels.

    Parameters
    ----------
    data : Gram; or Bags, Gaussians or Embeddings, whose Gram matrix is computed with ``features="auto"``
    distances : bool
        Show the distance that the kernel gives, which without a level 2 is the MMD.

    Examples
    --------
    >>> ax = gram_heatmap(gram(np.random.default_rng(0).normal(size=(8, 50, 2))))
    """
    if (
        isinstance(data, np.ndarray)
        and data.ndim == 2
        and data.shape[0] == data.shape[1] > 2
        and (data == data.T).all()
    ):
        raise DataError(
            "This array looks like a Gram matrix, but an array counts as a table. Give the result of gram."
        )
    data, ax = as_collection(data), axes(ax)
    rows, labels = sampled(len(data), _MOST_ROWS, ax), first_label(data.labels)
    rows = rows if labels is None else rows[np.argsort(labels[rows], kind="stable")]
    is_square = not isinstance(data, Gram) or bool(np.isin(data.ids[rows], data.column_ids).all())
    matrix = _gram_of(data, rows)
    columns = _own_columns(matrix) if is_square else sampled(matrix.shape[1], _MOST_ROWS)
    values = compute(matrix.values[:, columns])
    if distances:
        values = np.sqrt(
            np.maximum(
                squared_mmd(values, matrix.self_kernels, matrix.column_self_kernels[columns]), 0
            )
        )
    # A few odd bags would take the whole scale.
    low, high = np.quantile(values, [0.005, 0.995])
    colours = "viridis_r" if distances else "viridis"
    image = ax.imshow(
        values, cmap=colours, vmin=low, vmax=high, aspect="auto", interpolation="none"
    )
    ax.figure.colorbar(
        image, ax=ax, label=("distance" if matrix.level2 else "MMD") if distances else "kernel"
    )
    ticks = _ticks(matrix)
    if ticks is not None:
        name_ticks(ax.yaxis, *ticks)
    if is_square and ticks is not None:
        name_ticks(ax.xaxis, *ticks)
    elif len(columns) <= MOST_NAMES:
        name_ticks(ax.xaxis, matrix.column_ids[columns])
    ax.set(xlabel="bags" if labels is None or not is_square else "bags, by label")
    return ax


def _ticks(data: Collection) -> tuple[Any, np.ndarray] | None:
    if (labels := first_label(data.labels)) is not None and are_classes(labels):
        names, starts, counts = np.unique(labels, return_index=True, return_counts=True)
        return names, starts + (counts - 1) / 2
    return (data.ids, np.arange(len(data))) if len(data) <= MOST_NAMES else None


def bag_map(data: Any, *, ax: Axes | None = None) -> Axes:
    """Up to 1,500 bags as dots, coloured by label, whose distances approximate their MMDs (kernel PCA).

    ``data`` is as for ``gram_heatmap``; a Gram matrix needs a column for each of its rows.

    Examples
    --------
    >>> ax = bag_map(np.random.default_rng(0).normal(size=(20, 50, 2)))
    """
    data, ax = as_collection(data), axes(ax)
    matrix = _gram_of(data, sampled(len(data), MOST_MAPPED_BAGS, ax))
    values = compute(matrix.values[:, _own_columns(matrix)]).astype(np.float64)
    values -= values.mean(axis=0)
    values -= values.mean(axis=1, keepdims=True)
    variances, vectors = linalg.eigh(
        values, subset_by_index=[max(0, len(values) - 2), len(values) - 1]
    )
    variances, vectors = (
        np.maximum(np.r_[variances[::-1], 0][:2], 0),
        np.c_[vectors[:, ::-1], vectors[:, 0]][:, :2],
    )
    places = vectors * np.sqrt(variances) * np.sign(vectors[np.abs(vectors).argmax(axis=0), [0, 1]])
    ax.scatter(
        places[:, 0],
        places[:, 1],
        s=np.clip(6000 / len(places), 7, 28),
        c=coloured(ax, matrix),
        linewidths=0,
        alpha=0.8,
    )
    first, second = variances / max(np.trace(values), variances.sum(), 1e-300)
    ax.set(xlabel=f"first axis ({first:.0%} of the variance)", ylabel=f"second axis ({second:.0%})")
    return ax


def _gram_of(data: Collection, rows: np.ndarray) -> Gram:
    return data[rows] if isinstance(data, Gram) else gram(data[rows], features="auto")


def _own_columns(matrix: Gram) -> np.ndarray:
    return matrix.column_side.find(matrix.row_side, "bags in its rows")
