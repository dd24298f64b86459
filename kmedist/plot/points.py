"""Pictures of single points, on two of their columns or at their positions."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from sklearn.base import BaseEstimator

from kmedist.compute.execution import compute
from kmedist.data import Bags, Gaussians
from kmedist.data.coreset import Coreset
from kmedist.data.points import Points
from kmedist.data.recipes import preprocessor_of
from kmedist.data.sampling import limit_sizes
from kmedist.data.space import preprocessed_as, with_columns
from kmedist.data.table import Table
from kmedist.errors import DataError, OptionError
from kmedist.kernels.gaussians import full_covariances
from kmedist.learn.labels import weights_of
from kmedist.learn.model import Model
from kmedist.learn.smm import SupportMeasureMachine
from kmedist.learn.tasks import final_model
from kmedist.plot.canvas import (
    as_label,
    column_names,
    crop_outliers,
    draw_ellipses,
    position_of,
    prepare_axes,
    sample_positions,
    sample_rows,
    set_heading,
)
from kmedist.plot.colours import COLOURS, GREY, SCORE_COLOURS, colour_by_label
from kmedist.plot.tiles import Grid
from kmedist.read.open import as_collection, as_table
from kmedist.typing import DataLike

MAX_DOTS = 5000
_EXTREME_DOTS = 50
MAX_ELLIPSES = 1000
MAX_SOURCE_POINTS = 20_000
# A column with this many distinct values is as good for an axis as any.
_ENOUGH_VALUES = 32


def contributions(
    model: BaseEstimator,
    bags: DataLike,
    *,
    bag: str | int | None = None,
    columns: Sequence[str | int] | None = None,
    target: str | float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one bag's points, coloured by the scores that ``explain`` gives them.

    Up to 5,000 points are shown, those with the most extreme scores among them, and a dot's area
    shows its weight. On kept columns that form a grid, as a slide's patches do, every point is a
    tile of a heat map.

    Parameters
    ----------
    model : a fitted SMM
    bags : Bags, or list of (n_i, d) arrays
    bag : id, optional
        By default the first.
    columns : two names or positions, optional
        Measurements, or the names of kept columns such as a patch's position. By default the
        measurements along which the scores change most.
    target
        As for ``explain``.

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> y = np.arange(20) % 2
    >>> X = np.random.default_rng(0).normal(size=(20, 30, 2)) * (1 + y[:, None, None])
    >>> ax = contributions(SMMClassifier().fit(X, y), X, bag=3)
    """
    if not isinstance(model, Model) or not isinstance(final_model(model), SupportMeasureMachine):
        raise OptionError(f"contributions takes a fitted support measure machine, not {model!r}.")
    one_bag = _one_bag(bags, bag)
    explanation = model.explain(one_bag, target=target)
    calibration = model.outcome_type.calibration_type
    scores = explanation.points["score"].to_numpy() * calibration.shown_sign
    weights = explanation.points["weight"].to_numpy()
    label = f"score for {as_label(calibration.shown_target or explanation.bags['target'][0])}"
    # A model may count only some of a large bag's points, and those are the ones that have scores.
    counted = limit_sizes(one_bag, final_model(model).size_limit_)
    names = column_names(counted.columns, counted.n_columns)
    kept = {} if columns is None else _kept_numbers(counted, columns)
    ax = prepare_axes(ax)
    grid = Grid.from_positions(np.column_stack(list(kept.values()))) if len(kept) == 2 else None
    if grid is not None:
        _name_axes(ax, list(kept), [0, 1], "score")
        tiles = grid.draw(ax, scores, _colour_scale(scores, weights, explanation.neutral))
        ax.figure.colorbar(tiles, ax=ax, label=label)
    else:
        rows = _rows_to_show(scores, ax)
        points = np.column_stack(
            [compute(counted.samples[rows]), *(values[rows] for values in kept.values())]
        )
        merits = []
        if columns is None:
            merits = [_variation(column, scores[rows]) for column in points.T]
        names += kept
        shown = _choose_columns(columns, names, merits)
        _name_axes(ax, names, shown, "score")
        places = _places(points, shown, scores[rows])
        _draw_scores(ax, places, scores[rows], weights[rows], explanation.neutral, label)
    _name_bag(ax, one_bag)
    return ax


def _kept_numbers(bag: Bags, wanted: Sequence[str | int]) -> dict[str, np.ndarray]:
    """Read those of the ``wanted`` columns that are kept ones, with NaN in their gaps."""
    _check_columns(wanted)
    kept = {}
    for name in wanted:
        if not isinstance(name, str) or name not in bag.points.kept or name in (bag.columns or ()):
            continue
        values = compute(bag.kept[name])
        if values.dtype.kind not in "biuf" or not np.isfinite(values).any():
            raise OptionError(
                f"The kept column {name!r} holds no numbers, so it is no axis. Choose another."
            )
        kept[name] = values.astype(np.float64)
    return kept


def _rows_to_show(scores: np.ndarray, ax: Axes) -> np.ndarray:
    """Sample a bag's points, but miss none of the few that stand out most."""
    rows = sample_positions(len(scores), MAX_DOTS, ax, "points")
    if len(rows) == len(scores):
        return rows
    extremes = np.argsort(np.abs(scores - np.median(scores)))[-_EXTREME_DOTS:]
    others = np.random.default_rng(0).permutation(np.setdiff1d(rows, extremes))
    return np.union1d(extremes, others[: MAX_DOTS - _EXTREME_DOTS])


def _variation(column: np.ndarray, scores: np.ndarray) -> float:
    """Measure how much scores change along a column, as their sum of squares between its bands."""
    n_bands = np.clip(len(column) // 8, 2, 8)
    edges = np.quantile(column, np.arange(1, n_bands) / n_bands)
    bands = np.searchsorted(edges, column)
    band_sums = np.bincount(bands, scores - scores.mean())
    return float((band_sums**2 / np.bincount(bands).clip(1)).sum())


def _colour_scale(scores: np.ndarray, weights: np.ndarray, neutral: float) -> CenteredNorm:
    """Centre a scale on the neutral score, and let it reach nearly all the points' scores."""
    middle = neutral
    if not scores.min() <= neutral <= scores.max():
        # Where all the points agree, it is their differences that there is to see.
        middle = np.average(scores, weights=weights)
    strengths = np.abs(scores - middle)
    # A few key points that tower over the rest must not share their colour with the runners-up.
    reach = max(np.quantile(strengths, 0.99), strengths.max() / 4)
    return CenteredNorm(middle, reach or 1.0)


def _draw_scores(
    ax: Axes,
    places: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    neutral: float,
    label: str,
) -> None:
    """Draw points in red above the neutral score and in blue below it, the strongest in front."""
    scale = _colour_scale(scores, weights, neutral)
    order = np.argsort(np.abs(scores - scale.vcenter))
    areas = np.clip(6000 / len(places), 5, 40) * np.clip(weights / weights.mean(), 0.1, 6)
    dots = ax.scatter(
        places[order, 0],
        places[order, 1],
        s=areas[order],
        c=scores[order],
        cmap=SCORE_COLOURS,
        norm=scale,
        edgecolors=GREY,
        linewidths=0.15,
    )
    ax.figure.colorbar(dots, ax=ax, label=label)
    crop_outliers(ax, places[np.isfinite(places).all(axis=1)])


def squashed(
    summary: Coreset | Bags | Gaussians,
    source: "DataLike | None" = None,
    *,
    bag: str | int | None = None,
    columns: Sequence[str | int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a squashed set, its points sized by weight, over up to 20,000 of its source's in grey.

    Parameters
    ----------
    summary : a squashed set
        A result of ``squash_rows``, ``merge_coresets``, ``squash_bags`` or ``squash_supervised``.
    source : the table or bags that were squashed, optional
    bag : id, optional
        Of squashed bags, the one to show. By default the first.
    columns : two names or positions, optional
        By default the first two that have more than a few values.

    Examples
    --------
    >>> from kmedist import squash_rows
    >>> x = np.random.default_rng(0).normal(size=(2000, 2))
    >>> ax = squashed(squash_rows(x, 30), x)
    """
    if isinstance(summary, Bags):
        summary = _one_bag(summary, bag)
    elif not isinstance(summary, Coreset | Gaussians) or bag is not None:
        raise OptionError(
            "squashed takes squashed rows or Gaussians, or squashed bags and a bag=, "
            f"not {summary!r}."
        )
    points, weights = _weighted_points(summary)
    source_table = None if source is None else _source_table(summary, source)
    ax = prepare_axes(ax)
    names = column_names(summary.columns, points.shape[1])
    n_values = [min(len(np.unique(column)), _ENOUGH_VALUES) for column in points.T]
    shown = _choose_columns(columns, names, n_values)
    _name_axes(ax, names, shown, "weight, of the mean")
    source_places = None
    if source_table is not None:
        table = preprocessed_as(source_table, preprocessor_of(summary.recipe))
        table = with_columns(table, summary.columns, points.shape[1], "the summary")
        values, source_weights = sample_rows(table.values, table.weights, MAX_SOURCE_POINTS)
        source_places = _places(values, shown, np.zeros(len(values)))
        _draw_source(ax, source_places, source_weights)
    _draw_summary(ax, summary, points, weights / weights.mean(), shown)
    if source_places is not None and len(shown) == 2:
        crop_outliers(ax, source_places)
    if isinstance(summary, Bags):
        _name_bag(ax, summary)
    return ax


def _weighted_points(summary: Coreset | Bags | Gaussians) -> tuple[np.ndarray, np.ndarray]:
    """Give the (n, d) points of a squashed set, or its Gaussians' means, and their weights."""
    if isinstance(summary, Bags):
        return compute(summary.samples), summary.as_block().weights
    if isinstance(summary, Gaussians):
        return compute(summary.means), weights_of(summary)
    return summary.points, summary.weights


def _source_table(summary: Coreset | Bags | Gaussians, source: DataLike) -> Table:
    """Open the rows that a squashed set stands for: a whole table, or the points of its bag."""
    if isinstance(summary, Bags):
        bag = _one_bag(source, summary.ids[0])
        points = Points({"samples": bag.samples})
        return Table.from_points(
            points, bag.columns, weights=bag.weights, recipe=bag.recipe, is_subset=True
        )
    table = as_table(source, summary)
    if table is None:
        raise DataError(
            "This summary was made from a table, and the source is bags. Give that table."
        )
    return table


def _draw_source(ax: Axes, places: np.ndarray, weights: np.ndarray) -> None:
    """Draw the points that were squashed, in grey that is the fainter the more there are."""
    areas = 3 * np.clip(weights / (weights.mean() or 1), 0, 20)
    opacity = np.clip(4000 / len(places), 0.2, 0.6)
    ax.scatter(places[:, 0], places[:, 1], s=areas, color=GREY, alpha=opacity, linewidths=0)


def _draw_summary(
    ax: Axes,
    summary: Coreset | Bags | Gaussians,
    points: np.ndarray,
    weights: np.ndarray,
    shown: list[int],
) -> None:
    """Draw a squashed set's points, whose weights average 1. Gaussians also get their ellipses."""
    limit = MAX_ELLIPSES if isinstance(summary, Gaussians) else MAX_DOTS
    rows = sample_positions(len(points), limit, ax, "points")
    places = _places(points[rows], shown, weights[rows])
    areas = np.clip(3000 / len(rows), 5, 30) * np.clip(weights[rows], 0.1, 8)
    colours: str | np.ndarray = COLOURS[0]
    if isinstance(summary, Gaussians):
        areas = areas / 2
        colours = colour_by_label(ax, summary[rows])
        if len(shown) == 2:
            covariances = full_covariances(summary[rows].as_block())
            draw_ellipses(ax, places, covariances[:, shown][:, :, shown], colours)
    x, y = places.T
    ax.scatter(x, y, s=areas, c=colours, alpha=0.85, edgecolors="w", linewidths=0.3)


def _one_bag(data: DataLike, bag_id: str | int | None) -> Bags:
    """Take the bag that has this id, or else the first, as a collection of one."""
    bags = as_collection(data)
    if not isinstance(bags, Bags):
        raise DataError(
            f"This plot shows the points of a bag, which {bags} does not hold. Give the bags."
        )
    position = 0 if bag_id is None else position_of(str(bag_id), bags.ids, "bag")
    return bags[[position]]


def _choose_columns(
    wanted: Sequence[str | int] | None, names: list[str], merits: Sequence[float]
) -> list[int]:
    """Find the positions of the columns ``wanted``, or else of the two with the highest merit."""
    if wanted is None:
        best_first = np.argsort(np.negative(merits), kind="stable")
        return sorted(best_first[:2].tolist())
    _check_columns(wanted)
    return [position_of(column, names, "column") for column in wanted]


def _check_columns(wanted: Sequence[str | int]) -> None:
    if isinstance(wanted, str) or not 1 <= len(wanted) <= 2:
        raise OptionError(f"columns is a list of one or two names or positions, not {wanted!r}.")


def _places(points: np.ndarray, shown: list[int], heights: np.ndarray) -> np.ndarray:
    """Give each point's (x, y) on the axes. If only one column is shown, y is from ``heights``."""
    return np.c_[points[:, shown], heights][:, :2]


def _name_axes(ax: Axes, names: list[str], shown: list[int], height_name: str) -> None:
    """Label the axes to match ``_places``."""
    y_label = as_label(names[shown[1]]) if len(shown) > 1 else height_name
    ax.set(xlabel=as_label(names[shown[0]]), ylabel=y_label)


def _name_bag(ax: Axes, bag: Bags) -> None:
    set_heading(ax, f"bag {as_label(bag.ids[0])}", "medium")
