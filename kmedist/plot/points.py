"""Single points, on two of their columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kmedist.cluster.execution import compute
from kmedist.data import Bags, Gaussians, as_collection
from kmedist.data.coreset import Coreset
from kmedist.data.plain_input import Plain
from kmedist.errors import DataError, OptionError
from kmedist.kernels.gaussians import full_covariances
from kmedist.plot.canvas import (
    COLOURS,
    GREY,
    axes,
    coloured,
    column_names,
    ellipses,
    plain,
    position_of,
    sampled,
    sampled_rows,
    without_outliers,
)
from kmedist.tasks.targets import weights_of

_MOST_DOTS, _MOST_ELLIPSES, _MOST_BEHIND = 5000, 1000, 20_000


def contributions(
    model: Any,
    bags: Any,
    *,
    bag: Any = None,
    columns: Sequence[str | int] | None = None,
    target: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Up to 5,000 points of one bag, coloured by the scores that ``explain`` gives them, and sized by weight.

    Parameters
    ----------
    model : a fitted SMM
    bags : Bags, or list of (n_i, d) arrays
    bag : id, optional
        By default the first.
    columns : two names or positions, optional
        By default those along which the scores change most.
    target
        As for ``explain``.

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> y = np.arange(20) % 2
    >>> X = np.random.default_rng(0).normal(size=(20, 30, 2)) * (1 + y[:, None, None])
    >>> ax = contributions(SMMClassifier().fit(X, y), X, bag=3)
    """
    if not hasattr(model, "explain"):
        raise OptionError(f"contributions takes a fitted support measure machine, not {model!r}.")
    one = _one_bag(bags, bag)
    found, ax = model.explain(one, target=target), axes(ax)
    rows = sampled(len(found.points), _MOST_DOTS, ax, "points")
    points, x = found.points.iloc[rows], compute(one.samples[rows])
    scores, weights = points["score"].to_numpy(), points["weight"].to_numpy()
    names = column_names(one.columns, one.n_columns)
    shown = _chosen(
        columns, names, np.argsort([-_explained(each, scores) for each in x.T], kind="stable")
    )
    target = found.bags["target"][0]
    if getattr(model, "task", None) == "anomaly":
        scores, target = -scores, "anomaly"
    # Where all the points agree, it is their differences that there is to see.
    middle = (
        found.neutral
        if scores.min() <= found.neutral <= scores.max()
        else np.average(scores, weights=weights)
    )
    reach, order = (
        np.quantile(np.abs(scores - middle), 0.99) or 1.0,
        np.argsort(np.abs(scores - middle)),
    )
    sizes = np.clip(6000 / len(x), 5, 40) * np.clip(weights / weights.mean(), 0.1, 6)
    style: Any = {
        "cmap": "RdBu_r",
        "vmin": middle - reach,
        "vmax": middle + reach,
        "edgecolors": GREY,
        "linewidths": 0.15,
    }
    places = _on_axes(ax, x, names, shown, scores, "score")[order]
    dots = ax.scatter(places[:, 0], places[:, 1], s=sizes[order], c=scores[order], **style)
    ax.figure.colorbar(dots, ax=ax, label=f"score for {plain(target)}")
    without_outliers(ax, places)
    ax.set_title(f"bag {plain(one.ids[0])}", loc="left", fontsize="medium")
    return ax


def _explained(column: np.ndarray, scores: np.ndarray) -> float:
    """The scores' sum of squares between bands of the column."""
    count = np.clip(len(column) // 8, 2, 8)
    bands = np.searchsorted(np.quantile(column, np.arange(1, count) / count), column)
    return float(
        (np.bincount(bands, scores - scores.mean()) ** 2 / np.bincount(bands).clip(1)).sum()
    )


def squashed(
    summary: Any,
    source: Any = None,
    *,
    bag: Any = None,
    columns: Sequence[str | int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A squashed set, its points sized by weight, over up to 20,000 points of its source in grey.

    Parameters
    ----------
    summary : a result of ``squash_rows``, ``merge_coresets``, ``squash_bags`` or ``squash_supervised``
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
        x, weights = compute(summary.samples), summary.as_block().weights
        source = None if source is None else _one_bag(source, summary.ids[0])
        behind = source and Plain(source.samples, source.columns, bag_weights=source.weights)
    elif isinstance(summary, Coreset) and bag is None:
        x, weights, behind = summary.points, summary.weights, _table(source)
    elif isinstance(summary, Gaussians) and bag is None:
        x, weights, behind = compute(summary.means), weights_of(summary), _table(source)
    else:
        raise OptionError(
            f"squashed takes squashed rows or Gaussians, or squashed bags and a bag=, not {summary!r}."
        )
    ax, names = axes(ax), column_names(summary.columns, x.shape[1])
    weights = weights / weights.mean()
    shown = _chosen(
        columns, names, np.argsort([-min(len(np.unique(each)), 32) for each in x.T], kind="stable")
    )
    if behind is not None:
        values = behind.conformed(summary.columns, x.shape[1], None, "the summary")
        values, shares = sampled_rows(values, behind.bag_weights, _MOST_BEHIND)
        under = _on_axes(ax, values, names, shown, np.zeros(len(values)), "")
        areas, shade = (
            3 * np.clip(shares / (shares.mean() or 1), 0, 20),
            np.clip(4000 / len(under), 0.2, 0.6),
        )
        ax.scatter(under[:, 0], under[:, 1], s=areas, color=GREY, alpha=shade, linewidths=0)
    are_gaussians = isinstance(summary, Gaussians)
    rows = sampled(len(x), _MOST_ELLIPSES if are_gaussians else _MOST_DOTS, ax, "points")
    places = _on_axes(ax, x[rows], names, shown, weights[rows], "weight, of the mean")
    colours: Any = coloured(ax, summary[rows]) if isinstance(summary, Gaussians) else COLOURS[0]
    if isinstance(summary, Gaussians) and len(shown) == 2:
        ellipses(
            ax, places, full_covariances(summary[rows].as_block())[:, shown][:, :, shown], colours
        )
    sizes = np.clip(3000 / len(rows), 5, 30) * np.clip(weights[rows], 0.1, 8) / (1 + are_gaussians)
    ax.scatter(
        places[:, 0], places[:, 1], s=sizes, c=colours, alpha=0.85, edgecolors="w", linewidths=0.3
    )
    if behind is not None and len(shown) == 2:
        without_outliers(ax, under)
    if isinstance(summary, Bags):
        ax.set_title(f"bag {plain(summary.ids[0])}", loc="left", fontsize="medium")
    return ax


def _table(source: Any) -> Plain | None:
    if source is not None and Plain.of(source) is None:
        raise DataError(
            "This summary was made from a table, and the source is bags. Give that table."
        )
    return None if source is None else Plain.of(source)


def _one_bag(given: Any, bag: Any) -> Bags:
    if not isinstance(bags := as_collection(given), Bags):
        raise DataError(
            f"This plot shows the points of a bag, which {bags} does not hold. Give the bags."
        )
    return bags[[0 if bag is None else position_of(str(bag), bags.ids, "bag")]]  # type: ignore[arg-type]


def _chosen(columns: Any, names: list[str], ranked: np.ndarray) -> list[int]:
    if columns is None:
        return sorted(ranked[:2].tolist())
    if isinstance(columns, str) or not 1 <= len(columns) <= 2:
        raise OptionError(f"columns is a list of one or two names or positions, not {columns!r}.")
    return [position_of(each, names, "column") for each in columns]


def _on_axes(
    ax: Axes, x: np.ndarray, names: list[str], shown: list[int], other: np.ndarray, name: str
) -> np.ndarray:
    """Name the axes, and give the points' places. Above a lone column goes ``other``."""
    ax.set(xlabel=plain(names[shown[0]]), ylabel=plain(names[shown[1]]) if len(shown) > 1 else name)
    return np.c_[x[:, shown], other][:, :2]
