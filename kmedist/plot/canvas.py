"""What all plots share: axes, legends and ticks; users' names; and samples of large data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_rgba_array
from matplotlib.image import AxesImage

from kmedist.compute.execution import compute
from kmedist.data.sampling import choose_bags
from kmedist.errors import OptionError, listing
from kmedist.typing import Array

MAX_TICKS = 12
# How many characters fit across a heatmap, and side by side under an axis.
MAX_HEATMAP_CHARACTERS = 48
MAX_TICK_CHARACTERS = 32
# The shares of red, green and blue in a colour's brightness.
_LUMINANCE = [0.3, 0.6, 0.1]
MAX_LABEL_LENGTH = 28


def prepare_axes(ax: Axes | None) -> Axes:
    """Take ``ax``, or make a new figure's axes, and remove the upper and right borders."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: Axes, *entries: Sequence[Any], **options: Any) -> None:
    """Call ``ax.legend`` in the style that all the plots share."""
    ax.legend(*entries, fontsize="small", framealpha=0.85, edgecolor="none", **options)


def crop_outliers(ax: Axes, places: np.ndarray) -> None:
    """Narrow the axes to leave out any far outliers among (n, 2) ``places``, and count them there.

    A few such points would otherwise press all the others into a corner.
    """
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


def annotate_heatmap(ax: Axes, image: AxesImage, values: np.ndarray, number_format: str) -> None:
    """Write ``values`` on the squares of the heatmap ``image``, if there is room for them."""
    n_rows, n_columns = values.shape
    text_width = max(len(format(value, number_format)) + 1 for value in values.flat)
    if n_rows > MAX_TICKS or n_columns * text_width > MAX_HEATMAP_CHARACTERS:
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
    """Put names along an axis, at ``places`` or 0, 1, 2... Of many names, only some are shown."""
    if places is None:
        places = np.arange(len(names))
    step = (len(names) - 1) // MAX_TICKS + 1
    labels = [as_label(name) for name in names[::step]]
    n_characters = len(labels) * max(map(len, labels))
    if isinstance(axis, XAxis) and n_characters > MAX_TICK_CHARACTERS:
        axis.set_ticks(places[::step], labels, rotation=40, ha="right")
    else:
        axis.set_ticks(places[::step], labels)


def set_heading(ax: Axes, text: str, size: str) -> None:
    """Put a heading on the left, a line above any note on the right, so the two never meet."""
    ax.set_title(f"{text}\n" if ax.get_title("right") else text, loc="left", fontsize=size)


def as_label(name: object) -> str:
    """Make a name short enough for an axis, and safe from matplotlib's own markup."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    if len(text) > MAX_LABEL_LENGTH:
        half = MAX_LABEL_LENGTH // 2
        text = f"{text[:half]}…{text[1 - half :]}"
    # A legend hides a label that starts with an underscore, and dollars enclose a formula.
    if text.startswith("_"):
        text = f" {text}"
    return text.replace("$", r"\$")


def column_names(columns: Sequence[str] | None, n_columns: int) -> list[str]:
    """List the columns' names, or "column 0", "column 1" and so on if they have none."""
    if columns:
        return list(columns)
    return [f"column {position}" for position in range(n_columns)]


def position_of(wanted: str | int, names: Sequence[Any] | np.ndarray, role: str) -> int:
    """Find ``wanted`` among ``names``, or else take it as a position.

    ``role`` says what the names are, such as "column", for the error message.
    """
    texts = [str(name) for name in names]
    if str(wanted) in texts:
        return texts.index(str(wanted))
    if isinstance(wanted, int | np.integer) and 0 <= wanted < len(names):
        return int(wanted)
    raise OptionError(f"There is no {role} {wanted!r}. Choose from {listing(names)}.")


def sample_positions(
    count: int, limit: int, ax: Axes | None = None, unit: str = "bags"
) -> np.ndarray:
    """Choose up to ``limit`` of ``count`` positions, in order and with a fixed seed.

    If some are left out and ``ax`` is given, its title says how many ``unit`` are shown.
    """
    if count > limit and ax is not None:
        note = f"{limit:,} of {count:,} {unit}"
        ax.set_title(note, loc="right", fontsize="small", color="#555555")
    return choose_bags(None, count, limit, np.random.default_rng(0))


def sample_rows(
    values: Array, weights: "Array | None", limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """Bring up to ``limit`` rows of a table into memory, with their weights."""
    rows = sample_positions(len(values), limit)
    if weights is None:
        return compute(values[rows]), np.ones(len(rows))
    return compute(values[rows]), compute(weights[rows])
