"""Pictures of whole bags: how they resemble one another, and their sizes."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.cluster import hierarchy
from scipy.spatial import distance

from kmedist.compute.execution import compute
from kmedist.data import Collection, Gram
from kmedist.data.kept_columns import bag_column
from kmedist.data.survival import plain_labels
from kmedist.embedding.bag_map import (
    MAX_MAPPED_BAGS,
    columns_of_rows,
    gram_of,
    principal_axes,
    square_values,
)
from kmedist.errors import DataError, OptionError, listing
from kmedist.kernels.distances import squared_mmd
from kmedist.learn.labels import output_names
from kmedist.plot.canvas import MAX_TICKS, name_ticks, prepare_axes, sample_positions
from kmedist.plot.colours import (
    COLOURS,
    are_classes,
    colour_by_column,
    colour_by_label,
    first_label,
)
from kmedist.read.open import as_collection
from kmedist.typing import DataLike

MAX_HEATMAP_BAGS = 300
_SIZE_BINS = 30


def gram_heatmap(data: DataLike, *, distances: bool = False, ax: Axes | None = None) -> Axes:
    """Draw the kernel between up to 300 bags, in the order of their labels or else by clustering.

    Parameters
    ----------
    data : Gram, Bags, Gaussians or Embeddings
        Unless it is a Gram matrix, one is computed with ``features="auto"``.
    distances : bool
        Show the distance that the kernel gives, which without a level 2 is the MMD.

    Examples
    --------
    >>> from kmedist import gram
    >>> ax = gram_heatmap(gram(np.random.default_rng(0).normal(size=(8, 50, 2))))
    """
    if isinstance(data, np.ndarray) and _looks_like_gram(data):
        raise DataError(
            "This array looks like a Gram matrix, but an array counts as a table. "
            "Give the result of gram."
        )
    bags = as_collection(data)
    ax = prepare_axes(ax)
    rows = sample_positions(len(bags), MAX_HEATMAP_BAGS, ax)
    labels = first_label(bags)
    matrix = gram_of(bags[rows])
    is_square = not isinstance(bags, Gram) or bool(np.isin(matrix.ids, bags.column_ids).all())
    if is_square:
        columns = columns_of_rows(matrix)
    else:
        columns = sample_positions(matrix.shape[1], MAX_HEATMAP_BAGS)
    values = compute(matrix.values[:, columns])
    if labels is None:
        order = _by_likeness(values, is_square)
    else:
        order = np.argsort(labels[rows], kind="stable")
    matrix = matrix[order]
    values = values[order]
    if is_square:
        columns = columns[order]
        values = values[:, order]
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
    elif len(columns) <= MAX_TICKS:
        name_ticks(ax.xaxis, matrix.column_ids[columns])
    ax.set(xlabel="bags")
    if is_square:
        ax.set(xlabel="bags, by likeness" if labels is None else "bags, by label")
    return ax


def _by_likeness(values: np.ndarray, is_square: bool) -> np.ndarray:
    """Order a Gram matrix's rows as the leaves of their average-linkage dendrogram."""
    if len(values) < 3:
        return np.arange(len(values))
    if is_square:
        squares = squared_mmd(values, np.diagonal(values), np.diagonal(values))
        distances = distance.squareform(np.sqrt(np.maximum(squares, 0)), checks=False)
    else:
        distances = distance.pdist(values)
    return hierarchy.leaves_list(hierarchy.linkage(distances, "average", optimal_ordering=True))


def _looks_like_gram(array: np.ndarray) -> bool:
    """Tell whether an array is symmetric, and too large to be so by chance."""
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
    """Choose names for a heatmap's rows, and their places: each class at its middle, or few ids."""
    labels = first_label(matrix)
    if labels is not None and are_classes(labels):
        classes, starts, counts = np.unique(labels, return_index=True, return_counts=True)
        return classes, starts + (counts - 1) / 2
    if len(matrix) <= MAX_TICKS:
        return matrix.ids, np.arange(len(matrix))
    return None


def bag_map(data: DataLike, *, color: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw up to 1,500 bags as dots, whose distances approximate their MMDs (kernel PCA).

    Parameters
    ----------
    data
        As for ``gram_heatmap``; a Gram matrix needs a column for each of its rows.
    color : str, optional
        A column of the bags' ``meta``, or "size", to colour by in place of the label.

    Examples
    --------
    >>> ax = bag_map(np.random.default_rng(0).normal(size=(20, 50, 2)))
    """
    bags = as_collection(data)
    values = None if color is None else _values_to_colour(bags, color)
    ax = prepare_axes(ax)
    rows = sample_positions(len(bags), MAX_MAPPED_BAGS, ax)
    matrix = gram_of(bags[rows])
    places, shares, _ = principal_axes(square_values(matrix), 2)
    area = np.clip(6000 / len(places), 7, 28)
    if values is None:
        colours = colour_by_label(ax, matrix)
    else:
        colours = colour_by_column(ax, values.iloc[rows], str(color))
    ax.scatter(places[:, 0], places[:, 1], s=area, c=colours, linewidths=0, alpha=0.8)
    ax.set(
        xlabel=f"first axis ({shares[0]:.0%} of the variance)",
        ylabel=f"second axis ({shares[1]:.0%})",
    )
    # Bags that are much alike have long labels, which would run together.
    ax.locator_params(axis="x", nbins=5)
    return ax


def _values_to_colour(bags: Collection, name: str) -> pd.Series:
    """Look up each bag's value of a column of ``meta``, of a label, or of "size"."""
    if not isinstance(name, str):
        raise OptionError("color takes the name of a column of the bags' meta, or 'size'.")
    values = bag_column(bags, name)
    if values is not None:
        return values
    if bags.labels is not None and name in list(output_names(bags)):
        return pd.DataFrame(plain_labels(bags.labels), columns=output_names(bags))[name]
    if name == "size":
        return pd.Series(bags.sizes)
    label_names = [] if bags.labels is None else list(output_names(bags))
    choices = [*bags.meta, *label_names, "size"]
    raise OptionError(f"There is no column {name!r}. Choose from {listing(choices)}.")


def bag_sizes(sizes: np.ndarray, *, ax: Axes) -> None:
    """Draw a histogram of the bags' sizes, on a logarithmic axis if they differ widely."""
    if sizes.max() > 50 * sizes.min():
        scale = "log"
        edges = np.unique(np.geomspace(sizes.min(), sizes.max() + 1, _SIZE_BINS).round())
    else:
        scale = "linear"
        step = np.ptp(sizes) // _SIZE_BINS + 1
        edges = np.arange(sizes.min() - 0.5, sizes.max() + step, step)
    counts, _ = np.histogram(sizes, edges)
    prepare_axes(ax).stairs(counts, edges, fill=True, color=COLOURS[0])
    ax.set(xlabel="points in a bag", ylabel="bags", xscale=scale)
