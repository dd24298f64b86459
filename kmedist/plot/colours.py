"""The palette, and colouring bags by their labels."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.dates import DateFormatter, date2num
from matplotlib.lines import Line2D

from kmedist.data import Collection
from kmedist.data.spelling import without_zero_fraction
from kmedist.data.survival import first_column
from kmedist.learn.labels import output_names
from kmedist.learn.outcomes import infer_outcome
from kmedist.plot.canvas import add_legend, as_label

# These stay apart for the colour-blind.
COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#5d3a9b",
    "#8c564b",
    "#b8b016",
    "#444444",
)
GREY = "#8a8f98"
INK = "#222222"
# From blue, through a grey that shows on a white page, to red.
SCORE_COLOURS = "coolwarm"
_GAP_COLOUR = "#c4c8ce"
MAX_LEGEND_KEYS = 24
MAX_KEYS_WITHIN_AXES = 5


def class_colours(n_classes: int) -> np.ndarray:
    """Make an RGBA row for each class: from the palette, or from a rainbow if that has too few."""
    if n_classes <= len(COLOURS):
        return to_rgba_array(COLOURS[:n_classes])
    return colormaps["turbo"](np.linspace(0, 1, n_classes))


def are_classes(labels: np.ndarray) -> bool:
    """Tell whether labels name classes, as opposed to measuring something."""
    outcome_type, _ = infer_outcome(labels)
    return outcome_type.predicts_classes


def first_label(data: Collection) -> np.ndarray | None:
    """Take each bag's label, or the first of its several labels."""
    if data.labels is None:
        return None
    return first_column(data.labels)


def colour_by_label(ax: Axes, data: Collection, classes: np.ndarray | None = None) -> np.ndarray:
    """Give an RGBA row for each bag's label, and add the legend or colour bar that explains them.

    A model's ``classes`` take the first colours. Without labels, one row serves for all the bags.
    """
    labels = first_label(data)
    if labels is None:
        return to_rgba_array(COLOURS[0])
    if classes is None and not are_classes(labels):
        return _colour_by_number(ax, labels, output_names(data)[0])
    model_classes = [] if classes is None else list(classes)
    names = list(dict.fromkeys(str(name) for name in [*model_classes, *np.unique(labels)]))
    colours = class_colours(len(names))
    if len(names) <= MAX_LEGEND_KEYS:
        _add_class_legend(ax, names, colours)
    return colours[[names.index(str(label)) for label in labels]]


def colour_by_column(ax: Axes, column: pd.Series, name: str) -> np.ndarray:
    """Give an RGBA row for each of any values, and add a legend or colour bar. Gaps are grey."""
    is_known = column.notna().to_numpy()
    known = column[is_known].infer_objects()
    colours = np.tile(to_rgba_array(_GAP_COLOUR), (len(column), 1))
    is_date = known.dtype.kind == "M"
    if is_date or (known.dtype.kind in "iuf" and known.nunique() > len(COLOURS)):
        numbers = date2num(known) if is_date else known.to_numpy(np.float64)
        colours[is_known] = _colour_by_number(ax, numbers, name, is_date)
        return colours
    codes, values = pd.factorize(known if known.dtype.kind in "iuf" else known.astype(str), True)
    names = [without_zero_fraction(str(value)) for value in values]
    palette = class_colours(len(names))
    colours[is_known] = palette[codes]
    if not is_known.all():
        names.append("missing")
        palette = np.vstack([palette, to_rgba_array(_GAP_COLOUR)])
    if len(names) <= MAX_LEGEND_KEYS:
        _add_class_legend(ax, names, palette, as_label(name))
    return colours


def _colour_by_number(
    ax: Axes, numbers: np.ndarray, name: str, are_dates: bool = False
) -> np.ndarray:
    """Map numbers to RGBA rows on a continuous scale, and add its colour bar."""
    scale = ax.scatter([], [], c=[], cmap="viridis", vmin=numbers.min(), vmax=numbers.max())
    ticks = DateFormatter("%Y-%m-%d") if are_dates else None
    ax.figure.colorbar(scale, ax=ax, label=as_label(name), format=ticks)
    return scale.to_rgba(numbers)


def _add_class_legend(
    ax: Axes, names: list[str], colours: np.ndarray, title: str | None = None
) -> None:
    """Add a dot and a name for each class, beside the axes if they would cover the data."""
    dots = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours]
    labels = [as_label(name) for name in names]
    placement = {}
    if len(names) > MAX_KEYS_WITHIN_AXES:
        placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(names) // 13}
    add_legend(ax, dots, labels, handletextpad=0.1, columnspacing=0.4, title=title, **placement)
