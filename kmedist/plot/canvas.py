"""What the plots share: axes, colours, samples, and users' text shown as it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D

from kmedist.cluster.execution import compute
from kmedist.data.sampling import choose_bags
from kmedist.errors import OptionError, listing
from kmedist.models.regressor import output_names
from kmedist.tasks.targets import inferred_task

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
MOST_NAMES, _MOST_KEYS, _LONGEST_NAME = 12, 24, 28


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: Any) -> str:
    """Short enough for an axis, and safe from being read as a formula or hidden from a legend."""
    text = "".join(each if each.isprintable() else " " for each in str(text))
    text = (
        text
        if len(text) <= _LONGEST_NAME
        else f"{text[: _LONGEST_NAME // 2]}…{text[1 - _LONGEST_NAME // 2 :]}"
    )
    return " " * text.startswith("_") + text.replace("$", r"\$")


def sampled(count: int, most: int, ax: Axes | None = None, unit: str = "bags") -> np.ndarray:
    """Rising positions."""
    if count > most and ax is not None:
        ax.set_title(
            f"{most:,} of {count:,} {unit}", loc="right", fontsize="small", color="#555555"
        )
    return choose_bags(None, count, most, np.random.default_rng(0))


def sampled_rows(values: Any, weights: Any, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Of a table, with their weights."""
    rows = sampled(len(values), most)
    return compute(values[rows]), np.ones(len(rows)) if weights is None else compute(weights[rows])


def class_colours(count: int) -> np.ndarray:
    return (
        to_rgba_array(COLOURS[:count])
        if count <= len(COLOURS)
        else colormaps["turbo"](np.linspace(0, 1, count))
    )


def are_classes(labels: np.ndarray) -> bool:
    return inferred_task(labels)[0] == "classification"


def first_label(labels: np.ndarray | None) -> Any:
    return None if labels is None else labels.reshape(len(labels), -1)[:, 0]


def coloured(ax: Axes, data: Any, classes: Any = None) -> np.ndarray:
    """A colour for each bag's label, with the legend or colour bar that explains them."""
    if (labels := first_label(data.labels)) is None:
        return to_rgba_array(COLOURS[0])
    if classes is None and not are_classes(labels):
        key = ax.scatter([], [], c=[], cmap="viridis", vmin=labels.min(), vmax=labels.max())
        ax.figure.colorbar(key, ax=ax, label=plain(output_names(data)[0]))
        return key.to_rgba(labels)
    names = list(
        dict.fromkeys(map(str, [*(() if classes is None else classes), *np.unique(labels)]))
    )
    colours = class_colours(len(names))
    if len(names) <= _MOST_KEYS:
        handles = [Line2D([], [], color=each, marker="o", linestyle="") for each in colours]
        beside = (
            {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(names) // 13}
            if len(names) > 5
            else {}
        )
        legend(ax, handles, list(map(plain, names)), handletextpad=0.1, columnspacing=0.4, **beside)
    return colours[[names.index(str(each)) for each in labels]]


def legend(ax: Axes, *entries: Any, **options: Any) -> None:
    ax.legend(*entries, fontsize="small", framealpha=0.85, edgecolor="none", **options)


def column_names(columns: Sequence[str] | None, count: int) -> list[str]:
    return list(columns or (f"column {j}" for j in range(count)))


def position_of(wanted: Any, names: Sequence[Any], role: str) -> int:
    """Of something that is given by its name, or else by its position."""
    if str(wanted) in (texts := list(map(str, names))):
        return texts.index(str(wanted))
    if isinstance(wanted, int | np.integer) and 0 <= wanted < len(names):
        return int(wanted)
    raise OptionError(f"There is no {role} {wanted!r}. Choose from {listing(names)}.")


def without_outliers(ax: Axes, places: np.ndarray) -> None:
    """Keep a few far points from pressing the others into a corner."""
    low, high = np.quantile(places, [0.01, 0.99], axis=0)
    reach, hidden = np.where(high > low, (high - low) / 2, np.inf), np.zeros(len(places), bool)
    for values, start, stop, limit in zip(
        places.T, low - reach, high + reach, ("xlim", "ylim"), strict=True
    ):
        if (far := (values < start) | (values > stop)).any():
            inside, hidden = values[~far], hidden | far
            ax.set(
                **{limit: (inside.min() - np.ptp(inside) / 20, inside.max() + np.ptp(inside) / 20)}
            )
    if hidden.any():
        ax.text(
            0.99,
            0.01,
            f"{hidden.sum():,} beyond the axes",
            transform=ax.transAxes,
            ha="right",
            fontsize="x-small",
        )


def ellipses(ax: Axes, means: np.ndarray, covariances: np.ndarray, colours: Any) -> None:
    """At one standard deviation, for (n, 2) means and (n, 2, 2) covariances."""
    values, vectors = np.linalg.eigh(covariances)
    heights, widths = 2 * np.sqrt(np.maximum(values, 0)).T
    angles = np.degrees(np.arctan2(vectors[:, 1, 1], vectors[:, 0, 1]))
    style = {"facecolors": to_rgba_array(colours, 0.12), "edgecolors": colours, "linewidths": 0.8}
    ax.add_collection(
        EllipseCollection(
            widths,
            heights,
            angles,
            units="xy",
            offsets=means,
            offset_transform=ax.transData,
            **style,
        )
    )


def annotated_cells(ax: Axes, image: Any, values: np.ndarray, form: str) -> None:
    """Write each cell's value on a heatmap that has room for them."""
    width = values.shape[1] * max(len(format(value, form)) + 1 for value in values.flat)
    for (i, j), value in (
        np.ndenumerate(values) if len(values) <= MOST_NAMES and width <= 48 else ()
    ):
        if np.isfinite(value):
            is_dark = np.dot(image.to_rgba(image.get_array()[i, j])[:3], [0.3, 0.6, 0.1]) < 0.5
            size = "small" if values.shape[1] <= 6 else "x-small"
            ax.text(
                j,
                i,
                format(value, form),
                ha="center",
                va="center",
                color="w" if is_dark else "k",
                fontsize=size,
            )


def name_ticks(axis: Any, names: Sequence[Any], places: Any = None) -> None:
    step, places = (
        (len(names) - 1) // MOST_NAMES + 1,
        np.arange(len(names)) if places is None else places,
    )
    shown = list(map(plain, names[::step]))
    is_crowded = axis.axis_name == "x" and len(shown) * max(map(len, shown)) > 32
    axis.set_ticks(places[::step], shown, **({"rotation": 40, "ha": "right"} if is_crowded else {}))
