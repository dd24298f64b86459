"""Pictures of the distributions that ``predict_distribution`` gives."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy import stats

from kmedist.compute.execution import compute
from kmedist.conditional.distributions import ConditionalDistributions
from kmedist.errors import DataError, OptionError
from kmedist.plot.canvas import add_legend, as_label, position_of, prepare_axes, sample_positions
from kmedist.plot.colours import COLOURS, INK

MAX_CURVES = 6
MAX_QUERIES = 1000
_FAN_LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def densities(
    distributions: ConditionalDistributions, *, target: int | str = 0, ax: Axes | None = None
) -> Axes:
    """Draw the density of the response at each of up to six queries.

    Of more queries, six are chosen whose means span the others'. The density of a far query is
    dotted, and marked in the legend.

    Parameters
    ----------
    distributions : the result of ``ConditionalEmbedding.predict_distribution``
    target : int or str
        The position or name of one of several responses.

    Examples
    --------
    >>> from kmedist import RBF, ConditionalEmbedding
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    >>> model = ConditionalEmbedding(RBF(1.0)).fit(x, x + noise)
    >>> ax = densities(model.predict_distribution([[-1.0], [1.0]]))
    """
    output = _output_position(distributions, target)
    ax = prepare_axes(ax)
    rows = _spanning_queries(distributions, output)
    shown = distributions.take(rows)
    bandwidth = distributions.bandwidths[output]
    tails = _quantiles(shown, [0.002, 0.998], output)
    grid = np.linspace(tails.min() - 3 * bandwidth, tails.max() + 3 * bandwidth, 300)
    if len(shown.outputs) == 1:
        curves = shown.pdf(grid)
    else:
        curves = shown.expect(partial(_smoothing_kernels, grid, output, bandwidth))
    for row, curve, is_far, colour in zip(
        rows, curves, shown.diagnostics.far, COLOURS, strict=False
    ):
        if is_far:
            ax.plot(grid, curve, color=colour, linestyle=":", label=f"query {row:,} (far)")
            continue
        ax.plot(grid, curve, color=colour, label=f"query {row:,}")
        ax.fill_between(grid, curve, color=colour, alpha=0.1, linewidth=0)
    lowest = min(0, curves.min())
    ax.set(xlabel=as_label(shown.outputs[output]), ylabel="density", ylim=(lowest, None))
    add_legend(ax)
    return ax


def _spanning_queries(distributions: ConditionalDistributions, output: int) -> np.ndarray:
    """Choose the positions of a few queries whose means run from low to high."""
    rows = sample_positions(len(distributions), MAX_QUERIES)
    if len(rows) <= MAX_CURVES:
        return rows
    means = distributions.take(rows).mean().reshape(len(rows), -1)[:, output]
    ranks = (np.linspace(0.04, 0.96, MAX_CURVES) * len(rows)).astype(int)
    return rows[np.argsort(means)[ranks]]


def _smoothing_kernels(
    grid: np.ndarray, output: int, bandwidth: float, y: np.ndarray
) -> np.ndarray:
    """Evaluate on the grid a normal density about each of (n, k) responses, in one output.

    Their expectation under a distribution is that output's marginal density.
    """
    return stats.norm.pdf(grid, y[:, [output]], bandwidth)


def quantile_fan(
    distributions: ConditionalDistributions,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the median and the central 50% and 90% of the response, at up to 1,000 queries.

    A far query has a grey line of the plot's whole height in their place.

    Parameters
    ----------
    distributions, target
        As for ``densities``.
    x : array of shape (q,), optional
        Each query's place on the horizontal axis. By default they are put in the order of their
        medians.
    y : array of shape (q,) or (q, k), optional
        The responses that were observed.

    Examples
    --------
    >>> from kmedist import RBF, ConditionalEmbedding
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    >>> model = ConditionalEmbedding(RBF(1.0)).fit(x, x + noise)
    >>> ax = quantile_fan(model.predict_distribution(x), x, x + noise)
    """
    output = _output_position(distributions, target)
    n_queries = len(distributions)
    _check_shape("x", x, n_queries, 1)
    _check_shape("y", y, n_queries, len(distributions.outputs))
    ax = prepare_axes(ax)
    rows = sample_positions(n_queries, MAX_QUERIES, ax, "queries")
    shown = distributions.take(rows)
    quantiles = _quantiles(shown, _FAN_LEVELS, output)
    is_far = shown.diagnostics.far.to_numpy()
    if x is None:
        places = quantiles[:, _FAN_LEVELS.index(0.5)].argsort().argsort()
        x_label = "queries, by median"
    else:
        places = np.asarray(compute(x)).ravel()[rows]
        x_label = as_label(x.name) if isinstance(x, pd.Series) and x.name else "x"
    _draw_fan(ax, places, np.where(is_far[:, None], np.nan, quantiles))
    if is_far.any():
        whole_height = ax.get_xaxis_transform()
        ax.vlines(
            places[is_far], 0, 1, transform=whole_height, color=INK, alpha=0.2, label="far: unknown"
        )
    if y is not None:
        observed = np.asarray(compute(y)).reshape(n_queries, -1)[rows, output]
        area = np.clip(2000 / len(rows), 4, 14)
        ax.scatter(places, observed, s=area, c=INK, linewidths=0, label="observed")
    ax.set(xlabel=x_label, ylabel=as_label(distributions.outputs[output]))
    add_legend(ax)
    return ax


def _check_shape(name: str, values: ArrayLike | None, n_queries: int, width: int) -> None:
    """Refuse an argument that does not have ``width`` values for each query."""
    if values is None:
        return
    shape = np.shape(values)
    if shape[:1] != (n_queries,) or np.prod(shape) != n_queries * width:
        raise DataError(
            f"There are {n_queries:,} queries, but {name} has shape {shape}. Give one for each."
        )


def _draw_fan(ax: Axes, places: np.ndarray, quantiles: np.ndarray) -> None:
    """Draw the two bands and the median, from each query's quantiles at ``_FAN_LEVELS``."""
    order = np.argsort(places)
    x = places[order]
    lowest, low, median, high, highest = quantiles[order].T
    ax.fill_between(x, lowest, highest, color=COLOURS[0], alpha=0.18, linewidth=0, label="90%")
    ax.fill_between(x, low, high, color=COLOURS[0], alpha=0.35, linewidth=0, label="50%")
    ax.plot(x, median, color=COLOURS[0], label="median")


def _quantiles(
    distributions: ConditionalDistributions, levels: list[float], output: int
) -> np.ndarray:
    """Compute one response's quantiles, with a row for each query and a column for each level."""
    quantiles = distributions.quantile(levels)
    return quantiles.reshape(len(distributions), len(levels), -1)[..., output]


def _output_position(distributions: ConditionalDistributions, target: int | str) -> int:
    """Check a plot's first argument, and find the response that ``target`` names."""
    if not isinstance(distributions, ConditionalDistributions):
        raise OptionError(
            "This plot takes the result of predict_distribution, "
            f"not {type(distributions).__name__}."
        )
    return position_of(target, distributions.outputs, "output")
