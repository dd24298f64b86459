"""What ``predict_distribution`` gives."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from kmedist.cluster.execution import compute
from kmedist.errors import DataError, OptionError
from kmedist.models.conditional.distributions import ConditionalDistributions
from kmedist.plot.canvas import COLOURS, axes, legend, plain, position_of, sampled

_MOST_CURVES, _MOST_QUERIES = 6, 1000
_LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def densities(distributions: Any, *, target: int | str = 0, ax: Axes | None = None) -> Axes:
    """The density of the response at each query; or, of more than six, at six whose means span the others'.

    Parameters
    ----------
    distributions : the result of ``ConditionalEmbedding.predict_distribution``
    target : int or str
        The position or name of one of several responses.

    Examples
    --------
    >>> from kmedist import RBF, ConditionalEmbedding
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    >>> ax = densities(ConditionalEmbedding(RBF(1.0)).fit(x, x + noise).predict_distribution([[-1.0], [1.0]]))
    """
    j, ax = _output(distributions, target), axes(ax)
    rows = sampled(len(distributions), _MOST_QUERIES)
    if len(rows) > _MOST_CURVES:
        order = np.argsort(distributions._take(rows).mean().reshape(len(rows), -1)[:, j])
        rows = rows[order[(np.linspace(0.04, 0.96, _MOST_CURVES) * len(rows)).astype(int)]]
    some, width = distributions._take(rows), distributions._machine.bandwidths[j]
    ends = some.quantile([0.002, 0.998]).reshape(len(rows), 2, -1)[..., j]
    grid = np.linspace(ends.min() - 3 * width, ends.max() + 3 * width, 300)
    curves = (
        some.pdf(grid) if len(some.outputs) == 1 else some.expect(partial(_bumps, grid, j, width))
    )
    for row, curve, colour in zip(rows, curves, COLOURS, strict=False):
        ax.plot(grid, curve, color=colour, label=f"query {row:,}")
        ax.fill_between(grid, curve, color=colour, alpha=0.1, linewidth=0)
    ax.set(xlabel=plain(some.outputs[j]), ylabel="density", ylim=(min(0, curves.min()), None))
    legend(ax)
    return ax


def _bumps(grid: np.ndarray, j: int, width: float, y: np.ndarray) -> np.ndarray:
    return stats.norm.pdf(grid, y[:, [j]], width)


def quantile_fan(
    distributions: Any,
    x: Any = None,
    y: Any = None,
    *,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """The median and the central 50% and 90% of the response, at up to 1,000 queries.

    Parameters
    ----------
    distributions, target
        As for ``densities``.
    x : array of shape (q,), optional
        Each query's place on the horizontal axis. By default they are put in the order of their medians.
    y : array of shape (q,) or (q, k), optional
        The responses that were observed.

    Examples
    --------
    >>> from kmedist import RBF, ConditionalEmbedding
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    >>> ax = quantile_fan(ConditionalEmbedding(RBF(1.0)).fit(x, x + noise).predict_distribution(x), x, x + noise)
    """
    j, count = _output(distributions, target), len(distributions)
    given = {"x": (x, 1), "y": (y, len(distributions.outputs))}
    for name, (values, width) in given.items():
        if values is not None and (
            np.shape(values)[:1] != (count,) or np.prod(np.shape(values)) != count * width
        ):
            raise DataError(
                f"There are {count:,} queries, but {name} has shape {np.shape(values)}. Give one for each."
            )
    ax = axes(ax)
    rows = sampled(count, _MOST_QUERIES, ax, "queries")
    quantiles = (
        distributions._take(rows).quantile(_LEVELS).reshape(len(rows), len(_LEVELS), -1)[..., j]
    )
    places = (
        quantiles[:, 2].argsort().argsort() if x is None else np.asarray(compute(x)).ravel()[rows]
    )
    order = np.argsort(places)
    for band, shade, label in ((0, 0.18, "90%"), (1, 0.35, "50%")):
        low, high = quantiles[order, band], quantiles[order, -1 - band]
        ax.fill_between(
            places[order], low, high, color=COLOURS[0], alpha=shade, linewidth=0, label=label
        )
    ax.plot(places[order], quantiles[order, 2], color=COLOURS[0], label="median")
    if y is not None:
        observed = np.asarray(compute(y)).reshape(count, -1)[rows, j]
        ax.scatter(
            places,
            observed,
            s=np.clip(2000 / len(rows), 4, 14),
            c="#222222",
            linewidths=0,
            label="observed",
        )
    across = "queries, by median" if x is None else plain(getattr(x, "name", None) or "x")
    ax.set(xlabel=across, ylabel=plain(distributions.outputs[j]))
    legend(ax)
    return ax


def _output(distributions: Any, target: int | str) -> int:
    if not isinstance(distributions, ConditionalDistributions):
        raise OptionError(
            f"This plot takes the result of predict_distribution, not {type(distributions).__name__}."
        )
    return position_of(target, distributions.outputs, "output")
