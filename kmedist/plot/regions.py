"""Pictures of the regions and columns that ``compare`` found to differ."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from kmedist.comparison.coding import CodedColumn, Coding, NumberColumn, TextColumn
from kmedist.comparison.confirmation import Confirmation
from kmedist.comparison.differences import Differences
from kmedist.comparison.search import SearchRecord
from kmedist.comparison.wording import as_percent
from kmedist.errors import DataError, OptionError
from kmedist.plot.canvas import add_legend, as_label, prepare_axes, sample_positions
from kmedist.plot.colours import COLOURS, INK, class_colours

BACKGROUND = "#d3d7dc"
MAX_BACKGROUND_DOTS = 12_000
MAX_REGION_DOTS = 2500
MAX_BAG_DOTS = 300
MAX_PROFILED_COLUMNS = 10
# Points have the coordinates of their bins, so they are scattered by about a bin's width.
_JITTER = 0.05


def search_of(result: Differences, needs_regions: bool = True) -> SearchRecord:
    """Check a plot's first argument, and give the search behind it."""
    if not isinstance(result, Differences):
        raise OptionError(f"This plot takes the result of compare, not {result!r:.60}.")
    if needs_regions and result.regions.empty:
        raise DataError("No region differs significantly, so there is none to draw.")
    return result.search


def region_map(result: Differences, *, ax: Axes | None = None) -> Axes:
    """Draw a sample of all the bags' points on one map, with the regions in colour.

    Its axes are the two mixtures of columns that show the regions best.

    Examples
    --------
    >>> from kmedist import compare
    >>> rng = np.random.default_rng(0)
    >>> ax = region_map(compare(rng.normal(size=(300, 2)), rng.normal(1, size=(300, 2))))
    """
    search = search_of(result, needs_regions=False)
    coding = search.atlas.coding
    numbers = search.atlas.assign_codes(search.sample.codes)
    coordinates = coding.coordinates(search.sample.codes).astype(np.float64)
    directions = _telling_directions(coordinates, numbers)
    rng = np.random.default_rng(0)
    places = coordinates @ directions + rng.normal(0, _JITTER, (len(numbers), 2))
    ax = prepare_axes(ax)
    # The largest go first, so that none hides a smaller one.
    for number in sorted(np.unique(numbers), key=lambda n: (n > 0, -np.sum(numbers == n))):
        own = places[numbers == number]
        limit = MAX_REGION_DOTS if number else MAX_BACKGROUND_DOTS
        own = own[sample_positions(len(own), limit)]
        colour = COLOURS[number - 1] if number else BACKGROUND
        area = np.clip(2500 / len(own), 3, 10)
        ax.scatter(own[:, 0], own[:, 1], s=area, c=colour, linewidths=0, alpha=0.75)
        if number:
            box = {"boxstyle": "circle,pad=0.2", "fc": "w", "ec": colour, "lw": 1.5}
            offset = (0, 0) if len(own) > 500 else (12, 12)
            middle = tuple(np.median(own, axis=0))
            ax.annotate(
                str(number), middle, offset, textcoords="offset points", bbox=box, ha="center"
            )
    ax.set(xlabel=_axis_name(directions[:, 0], coding), ylabel=_axis_name(directions[:, 1], coding))
    ax.set(xticks=[], yticks=[])
    return ax


def _telling_directions(coordinates: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Find two principal axes of (n, d) points, with each region as heavy as all the points.

    ``numbers`` holds each point's region, or 0. The result is (d, 2).
    """
    if coordinates.shape[1] <= 2:
        return np.eye(2)[: coordinates.shape[1]]
    centred = coordinates - coordinates.mean(axis=0)
    rows = [centred[numbers == number].mean(axis=0) for number in np.unique(numbers) if number]
    some = centred[sample_positions(len(centred), 1000)]
    spread = np.vstack([*rows, 0.5 * some / len(some) ** 0.5])
    directions = np.linalg.svd(spread, full_matrices=False)[2][:2].T
    return directions * np.sign(directions[np.abs(directions).argmax(axis=0), [0, 1]])


def _axis_name(direction: np.ndarray, coding: Coding) -> str:
    """Name an axis by the one or two coordinates that weigh most along it."""
    strengths = np.abs(direction)
    leading = [i for i in np.argsort(-strengths)[:2] if strengths[i] > strengths.max() / 2]
    numbers = {column.name for column in coding.numbers}
    words = []
    for i in leading:
        name = coding.coordinate_names[i]
        if name in numbers:
            prefix = "higher " if direction[i] > 0 else "lower "
        else:
            prefix = "" if direction[i] > 0 else "not: "
        words.append(prefix + as_label(name).strip())
    separator = ",\n" if sum(map(len, words)) > 40 else ", "
    return f"{separator.join(words)} →" if words else ""


def region_profiles(result: Differences, *, ax: Axes | None = None) -> Axes:
    """Draw each region's median in the columns that set the regions apart, beside all points'.

    Red is higher than usual, and blue lower. Text shows the share of one value.

    Examples
    --------
    >>> from kmedist import compare
    >>> rng = np.random.default_rng(0)
    >>> ax = region_profiles(compare(rng.normal(size=(300, 2)), rng.normal(1, size=(300, 2))))
    """
    search = search_of(result)
    sample = search.sample
    numbers = search.atlas.assign_codes(sample.codes)
    n_regions = len(result.regions)
    profiles = []
    for column, codes in zip(sample.coding.columns, sample.codes.T, strict=True):
        places = numbers.astype(np.int64) * column.n_codes + codes
        masses = np.bincount(places, sample.weights, (n_regions + 1) * column.n_codes)
        masses = masses.reshape(n_regions + 1, -1)
        masses[0] = masses.sum(axis=0)
        profiles += _profiles_of(column, masses)
    profiles.sort(key=lambda profile: -np.abs(profile[1]).max())
    names, shades, texts = zip(*profiles[:MAX_PROFILED_COLUMNS], strict=True)

    ax = prepare_axes(ax)
    ax.imshow(shades, cmap="RdBu_r", vmin=-1.3, vmax=1.3, aspect="auto")
    for (row, place), shade in np.ndenumerate(shades):
        ink = "w" if abs(shade) > 0.8 else INK
        size = "x-small" if n_regions > 4 else "small"
        ax.text(place, row, texts[row][place], ha="center", va="center", color=ink, fontsize=size)
    ax.set_yticks(range(len(names)), map(as_label, names))
    ax.set_xticks(range(n_regions + 1), ["all", *map(str, result.regions["region"])])
    ax.set(xlabel="region")
    return ax


def _profiles_of(
    column: CodedColumn, masses: np.ndarray
) -> list[tuple[str, np.ndarray, list[str]]]:
    """Make a column's rows of the heatmap, each as its name, its shades and its texts.

    ``masses`` is (1 + regions, codes): the weight of each of the column's codes among all the
    points, and then in each region. One row is the share of the most telling category, or of gaps.
    A column of numbers also gets a row of medians, shaded by mean rank.
    """
    shares = masses / masses.sum(axis=1, keepdims=True).clip(1e-300)
    excess = np.where(shares.any(axis=1, keepdims=True), shares - shares[0], 0)
    code = int(np.abs(excess).max(axis=0).argmax()) if isinstance(column, TextColumn) else 0
    profiles = []
    if shares[0, code] > 0:
        texts = [f"{share:.0%}" for share in shares[:, code]]
        profiles.append((column.describe(code), excess[:, code], texts))
    if isinstance(column, NumberColumn) and masses[0, 1:].any():
        bins = masses[:, 1:] / masses[:, 1:].sum(axis=1, keepdims=True).clip(1e-300)
        ranks = np.cumsum(bins[0]) - bins[0] / 2
        shades = np.where(bins.any(axis=1), 2 * bins @ ranks - 1, 0)
        medians = zip(column.quantiles(bins, 0.5), bins.any(axis=1), strict=True)
        texts = [short_number(median) if has_values else "" for median, has_values in medians]
        profiles.append((column.name, shades, texts))
    return profiles


def short_number(value: float) -> str:
    """Write a number in about four characters, to fit a heatmap's square or a narrow axis."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e9:
            return f"{value / size:.0f}{suffix}"
    return f"{value:z.0f}" if 100 <= abs(value) < 1e9 else f"{value:z.2g}"


def region_shares(result: Differences | Confirmation, *, ax: Axes | None = None) -> Axes:
    """Draw each bag's share in each region, by side, with the sides' means and 95% intervals.

    Two tables have no bags, so only the means and intervals are drawn. It takes the result of
    ``confirm`` too.

    Examples
    --------
    >>> from kmedist import compare
    >>> rng = np.random.default_rng(0)
    >>> ax = region_shares(compare(rng.normal(size=(8, 90, 2)), rng.normal(1, size=(8, 90, 2))))
    """
    if isinstance(result, Confirmation) and result.regions.empty:
        raise DataError("There was no region to confirm, so there is none to draw.")
    search = result if isinstance(result, Confirmation) else search_of(result)
    cohort = search.cohort
    ax = prepare_axes(ax)
    rng = np.random.default_rng(0)
    width = 0.8 / len(cohort.side_names)
    colours = class_colours(len(cohort.side_names))
    for side, (name, colour) in enumerate(zip(cohort.side_names, colours, strict=True)):
        places = result.regions["region"].to_numpy() - 0.4 + (side + 0.5) * width
        means, low, high = (
            result.regions[f"{key}_{name}"] for key in ("share", "ci_low", "ci_high")
        )
        if not cohort.are_rows:
            shares = search.shares[cohort.sides == side]
            shares = shares[sample_positions(len(shares), MAX_BAG_DOTS)]
            scattered = places + rng.uniform(-0.3, 0.3, shares.shape) * width
            ax.scatter(
                scattered, shares, s=9, color=colour, alpha=0.55, linewidths=0, clip_on=False
            )
        ax.vlines(places, low, high, INK, linewidth=1.2)
        ax.scatter(
            places, means, s=30, color=colour, edgecolors=INK, zorder=3, label=as_label(name)
        )
    for number in result.regions["region"][1::2]:
        ax.axvspan(number - 0.5, number + 0.5, color=BACKGROUND, alpha=0.25, lw=0, zorder=0)
    # On a scale of roots, rare and common regions can both be read.
    ax.set_yscale(
        "function", functions=(lambda y: np.sign(y) * np.abs(y) ** 0.5, lambda y: y * abs(y))
    )
    ax.set_ylim(0, None)
    ticks = np.array(MaxNLocator(4).tick_values(0, ax.get_ylim()[1]))
    ax.set_yticks([0, ticks[1] / 10, *ticks[1:][ticks[1:] <= min(1, ax.get_ylim()[1])]])
    ax.yaxis.set_major_formatter(
        FuncFormatter(lambda share, _: as_percent(share).replace(".0%", "%"))
    )
    ax.set(xlabel="region", xticks=result.regions["region"], xlim=(0.4, len(result.regions) + 0.6))
    ax.set(ylabel="share of the rows" if cohort.are_rows else "share of a bag's points")
    add_legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, handletextpad=0.1)
    return ax


def column_distributions(result: Differences, position: int, *, ax: Axes) -> None:
    """Draw each side's cumulative distribution of a column of numbers, as it was observed."""
    search = result.search
    column: NumberColumn = search.atlas.coding.numbers[position]
    bins = search.tallies.shares[position][:, 1:]
    names = search.cohort.side_names
    prepare_axes(ax)
    pooled = np.cumsum(bins.sum(axis=0))[:-1] / bins.sum()
    first, last = np.searchsorted(pooled, [0.01, 0.98])
    shown = slice(max(first - 1, 0), last + 1)
    for side, colour in enumerate(class_colours(len(names))):
        masses = bins[search.design.sides == side].sum(axis=0)
        below = np.cumsum(masses)[:-1] / (masses.sum() or np.nan)
        style = "steps-post" if column.has_few_values else "default"
        label = as_label(names[side])
        ax.plot(column.cuts[shown], below[shown], color=colour, drawstyle=style, label=label)
    ax.locator_params(axis="x", nbins=5)
    if column.transform is not None:
        ax.set_xscale("symlog", linthresh=float(column.transform.invert(np.ones(1))[0]))
    ax.set(xlabel=as_label(column.name), ylabel="share at or below", ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax)
