"""Each region on two of its markers, with a panel for each side, as cytometry draws a gate."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from kmedist.comparison.coding import NumberColumn
from kmedist.comparison.cohort import split_by_part
from kmedist.comparison.differences import Differences
from kmedist.comparison.wording import as_percent
from kmedist.data.preprocessing import GAP
from kmedist.data.sampling import sample_bags
from kmedist.plot.canvas import as_label, prepare_axes, sample_positions
from kmedist.plot.colours import COLOURS, INK
from kmedist.plot.regions import BACKGROUND, short_number

_POINTS_OF_A_SIDE = 6000
_MIN_POINTS_OF_A_SIDE = 500
_VALUES_OF_A_SIDE = 2**23
# Tied values are scattered by this share of the column's range, so that their number shows.
_JITTER = 0.012
# Positive values that span this ratio get a logarithmic axis.
_MIN_LOG_RATIO = 20
_MIN_SHORTENED = 10_000


class SideSample(NamedTuple):
    """Some (n, d) ``points`` of one side, and each one's region."""

    points: np.ndarray
    regions: np.ndarray


def sample_sides(result: Differences) -> list[SideSample]:
    """Draw points from each side of a comparison, evenly from its bags."""
    cohort = result.search.cohort
    affordable = _VALUES_OF_A_SIDE // result.template.n_columns
    n_points = 2 * min(affordable, _POINTS_OF_A_SIDE) // len(cohort.side_names)
    n_points = max(n_points, _MIN_POINTS_OF_A_SIDE)
    rng = np.random.default_rng(0)
    samples = []
    for side in range(len(cohort.side_names)):
        masks = split_by_part((cohort.sides == side) & (cohort.sizes > 0), cohort.parts)
        drawn = [
            sample_bags(part.take(np.flatnonzero(mask)), n_points, n_points, rng)[0].points
            for part, mask in zip(cohort.parts, masks, strict=True)
            if mask.any()
        ]
        points = np.vstack([np.empty((0, result.template.n_columns)), *drawn])
        regions = result.atlas.assign_codes(result.atlas.coding.codes(points))
        samples.append(SideSample(points, regions))
    return samples


def marker_pairs(result: Differences) -> list[list[int]]:
    """Choose two columns of numbers for each region: its rule's, and then its strongest markers."""
    sample = result.search.sample
    numbers = result.atlas.assign_codes(sample.codes)
    pairs = []
    for number, conditions in enumerate(result.rules, 1):
        in_rule = {condition.column for condition in conditions}
        columns = sample.telling_columns(numbers == number)
        columns = [column for column in columns if column < len(sample.coding.numbers)]
        pairs.append(sorted(columns, key=lambda column: column not in in_rule)[:2])
    return pairs


def two_markers(
    result: Differences, samples: list[SideSample], number: int, columns: list[int], *, ax: Axes
) -> None:
    """Draw a region on two ``columns``, in a panel for the controls and one for the cases.

    Of more than two sides, the panels are the region's own side and the rest.
    """
    names = result.study.side_names
    region = result.regions.iloc[number - 1]
    own: int = 1 if len(names) == 2 else names.index(region["side"])
    others = [side for side in range(len(names)) if side != own]
    shares = np.array([region[f"share_{name}"] for name in names])
    sizes = np.array(result.study.side_sizes)
    # The controls are the first side, and stay on the left.
    by_panel: list[list[int]] = [others, [own]] if own else [[own], others]
    shown = [result.atlas.coding.numbers[column] for column in columns]
    placed = [_places([samples[side] for side in sides], shown) for sides in by_panel]
    n_dots = min(len(places) for places, _ in placed) or _POINTS_OF_A_SIDE

    ax.set_axis_off()
    left = prepare_axes(ax.inset_axes((0, 0, 0.48, 1)))
    right = prepare_axes(ax.inset_axes((0.52, 0, 0.48, 1), sharex=left, sharey=left))
    right.tick_params(labelleft=False)
    for panel, sides, (places, regions) in zip((left, right), by_panel, placed, strict=True):
        title = names[sides[0]] if len(sides) == 1 else "the rest"
        chosen = sample_positions(len(places), n_dots)
        is_inside = regions[chosen] == number
        for mask, colour, area in (
            (~is_inside, BACKGROUND, 3),
            (is_inside, COLOURS[number - 1], 6),
        ):
            x, y = places[chosen[mask]].T
            panel.scatter(x, y, s=area, c=colour, linewidths=0, rasterized=True)
        share = np.average(shares[sides], weights=sizes[sides])
        panel.set_title(f"{as_label(title)}: {as_percent(share)}", fontsize="medium")
        panel.set_xlabel(as_label(shown[0].name))
        _draw_cuts(panel, result, number, columns)
    left.set_ylabel(as_label(shown[1].name))
    everything = np.vstack([places for places, _ in placed])
    is_inside = np.concatenate([regions for _, regions in placed]) == number
    for i, (name, column) in enumerate(zip("xy", shown, strict=True)):
        _scale_axis(left, name, column, everything[:, i], is_inside)


def _places(samples: list[SideSample], shown: list[NumberColumn]) -> tuple[np.ndarray, np.ndarray]:
    """Give the (n, 2) values, in their own units, and the regions of the points that have both."""
    positions = [column.position for column in shown]
    places = np.vstack([sample.points[:, positions] for sample in samples])
    is_known = (places != GAP).all(axis=1)
    places = places[is_known]
    rng = np.random.default_rng(0)
    for values, column in zip(places.T, shown, strict=True):
        if column.is_lumpy and len(values):
            reach = np.ptp(np.quantile(values, [0.01, 0.99]))
            values += rng.normal(0, _JITTER * reach, len(values))
        if column.transform is not None:
            values[:] = column.transform.invert(values)
    return places, np.concatenate([sample.regions for sample in samples])[is_known]


def _draw_cuts(panel: Axes, result: Differences, number: int, columns: list[int]) -> None:
    """Draw the cuts that a region's rule makes in the two columns."""
    for condition in result.rules[number - 1]:
        if condition.column not in columns:
            continue
        column = result.atlas.coding.numbers[condition.column]
        # The first condition is about gaps, and has no cut.
        place = condition.number % (len(column.cuts) + 1)
        draw = panel.axvline if condition.column == columns[0] else panel.axhline
        if place:
            draw(column.cuts[place - 1], color=INK, linewidth=0.7, linestyle="--")


def _scale_axis(
    panel: Axes, name: str, column: NumberColumn, values: np.ndarray, is_inside: np.ndarray
) -> None:
    """Scale the axis "x" or "y" to suit its column, and leave out far outliers."""
    if not len(values):
        return
    kept = [np.quantile(own, [0.005, 0.995]) for own in (values, values[is_inside]) if len(own)]
    least, greatest = np.min(kept), np.max(kept)
    axis = panel.xaxis if name == "x" else panel.yaxis
    set_scale = panel.set_xscale if name == "x" else panel.set_yscale
    if column.transform is not None:
        threshold = float(column.transform.invert(np.ones(1))[0])
        set_scale("symlog", linthresh=10 ** np.round(np.log10(threshold)))
    elif 0 < least * _MIN_LOG_RATIO < greatest:
        set_scale("log")
        axis.set_minor_formatter(NullFormatter())
    else:
        axis.set_major_locator(MaxNLocator(3))
        if greatest - least > _MIN_SHORTENED:
            axis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
    scale = axis.get_transform()
    low, high = scale.transform([least, greatest])
    margin = 0.06 * (high - low) or 0.5
    panel.set(**{f"{name}lim": scale.inverted().transform([low - margin, high + margin])})
