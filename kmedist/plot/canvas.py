"""Drawing that the plots share: axes, legends, ticks, ellipses and the cells of heatmaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_rgba_array
from matplotlib.image import AxesImage

from kmedist.plot.names import as_label

MOST_TICKS = 12
# How many characters fit across a heatmap's cells, and side by side under an axis.
_CELL_CHARACTERS = 48
_TICK_CHARACTERS = 32
# The shares of red, green and blue in a colour's brightness.
_LUMINANCE = [0.3, 0.6, 0.1]


def prepare_axes(ax: Axes | None) -> Axes:
    """Give ``ax``, or the axes of a new figure, without the upper and right borders."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: Axes, *entries: Sequence[Any], **options: Any) -> None:
    """Call ``ax.legend`` in the style that all the plots share."""
    ax.legend(*entries, fontsize="small", framealpha=0.85, edgecolor="none", **options)


def crop_outliers(ax: Axes, places: np.ndarray) -> None:
    """Keep a few far points from pressing the others into a corner, and say how many are hidden."""
    low, high = np.quantile(places, [0.01, 0.99], axis=0)
    reach = np.where(high > low, (high - low) / 2, np.inf)
    is_far = (places < low - reach) | (places > high + reach)
    for column, limits in enumerate(("xlim", "ylim")):
        if is_far[:, column].any():
            inside = places[~is_far[:, column], column]
            margin = np.ptp(inside) / 20
            ax.set(**{limits: (inside.min() - margin, inside.max() + margin)})
    n_hidden = is_far.any(axis=1).sum()
    if n_hidden:
        note = f"{n_hidden:,} beyond the axes"
        ax.text(0.99, 0.01, note, transform=ax.transAxes, ha="right", fontsize="x-small")


def draw_ellipses(
    ax: Axes, means: np.ndarray, covariances: np.ndarray, colours: np.ndarray
) -> None:
    """Draw Gaussians of (n, 2) means and (n, 2, 2) covariances, at one standard deviation."""
    variances, directions = np.linalg.eigh(covariances)
    heights, widths = 2 * np.sqrt(np.maximum(variances, 0)).T
    angles = np.degrees(np.arctan2(directions[:, 1, 1], directions[:, 0, 1]))
    ellipses = EllipseCollection(
        widths,
        heights,
        angles,
        units="xy",
        offsets=means,
        offset_transform=ax.transData,
        facecolors=to_rgba_array(colours, 0.12),
        edgecolors=colours,
        linewidths=0.8,
    )
    ax.add_collection(ellipses)


def annotate_cells(ax: Axes, image: AxesImage, values: np.ndarray, number_format: str) -> None:
    """Write each cell's value on a heatmap that has room for them."""
    n_rows, n_columns = values.shape
    cell_width = max(len(format(value, number_format)) + 1 for value in values.flat)
    if n_rows > MOST_TICKS or n_columns * cell_width > _CELL_CHARACTERS:
        return
    shades = np.asarray(image.get_array())
    size = "small" if n_columns <= 6 else "x-small"
    for (row, column), value in np.ndenumerate(values):
        if not np.isfinite(value):
            continue
        brightness = np.dot(image.to_rgba(shades[row, column])[:3], _LUMINANCE)
        ink = "w" if brightness < 0.5 else "k"
        text = format(value, number_format)
        ax.text(column, row, text, ha="center", va="center", color=ink, fontsize=size)


def name_ticks(
    axis: Axis, names: Sequence[Any] | np.ndarray, places: np.ndarray | None = None
) -> None:
    """Put names along an axis, at 0, 1, 2... by default. Of many names, only some are shown."""
    if places is None:
        places = np.arange(len(names))
    step = (len(names) - 1) // MOST_TICKS + 1
    labels = [as_label(name) for name in names[::step]]
    n_characters = len(labels) * max(map(len, labels))
    if isinstance(axis, XAxis) and n_characters > _TICK_CHARACTERS:
        axis.set_ticks(places[::step], labels, rotation=40, ha="right")
    else:
        axis.set_ticks(places[::step], labels)


def set_heading(ax: Axes, text: str, size: str) -> None:
    """Head the axes on the left, a line above any note on the right, so that the two never meet."""
    ax.set_title(f"{text}\n" if ax.get_title("right") else text, loc="left", fontsize=size)
