"""The held-out predictions of an evaluation."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve

from kmedist.data.description import baseline_title
from kmedist.errors import OptionError
from kmedist.plot.canvas import (
    COLOURS,
    GREY,
    annotated_cells,
    axes,
    legend,
    name_ticks,
    plain,
    position_of,
    sampled,
)

_RATES, _MOST_DOTS = np.linspace(0, 1, 501), 4000


def _predictions(evaluation: Any, plot: str, *tasks: str) -> pd.DataFrame:
    """With the bags' weights."""
    if not hasattr(evaluation, "baselines"):
        raise OptionError(f"{plot} takes the result of evaluate, not {type(evaluation).__name__}.")
    if evaluation.task not in tasks:
        raise OptionError(
            f"{plot} is for {' or '.join(tasks)}, and this evaluation is of {evaluation.task}."
        )
    return evaluation.predictions.assign(
        weight=np.tile(evaluation._record.data.bag_weights, evaluation.n_repeats)
    )


def roc(evaluation: Any, *, ax: Axes | None = None) -> Axes:
    """ROC curves of the model and its baselines, averaged over the folds, and over the classes if there are several.

    Examples
    --------
    >>> from kmedist import SMMClassifier, evaluate
    >>> y = np.arange(20) % 2
    >>> X = np.random.default_rng(0).normal(size=(20, 30, 2)) * (1 + y[:, None, None])
    >>> ax = roc(evaluate(SMMClassifier(), X, y))
    """
    table, ax = _predictions(evaluation, "roc", "classification", "anomaly"), axes(ax)
    scored = evaluation.classes if evaluation.positive is None else [evaluation.positive]
    folds = list(
        table.groupby([name for name in ("repeat", "fold") if name in table]).indices.values()
    )
    learners = [("model", table, evaluation.metrics)] + [
        (baseline_title(name), each, evaluation.baselines[name])
        for name, each in evaluation._record.rivals.items()
    ]
    for (name, own, metrics), colour in zip(learners, COLOURS, strict=False):
        curves = []
        for each in scored:
            truth = (table["label"] == each).to_numpy()
            scores = own[
                "score_anomaly" if evaluation.task == "anomaly" else f"score_{each}"
            ].to_numpy()
            for rows in (rows for rows in folds if 0 < truth[rows].sum() < len(rows)):
                false, true, _ = roc_curve(
                    truth[rows], scores[rows], sample_weight=table["weight"].to_numpy()[rows]
                )
                curves.append(np.interp(_RATES, false, true))
        if curves:
            label = f"{name}, area {metrics['roc_auc']:.3f}"
            ax.plot(np.r_[0, _RATES], np.r_[0, np.mean(curves, axis=0)], color=colour, label=label)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="chance")
    of = "" if evaluation.positive is None else f" ({plain(evaluation.positive)})"
    ax.set(xlabel="false positive rate", ylabel=f"true positive rate{of}")
    legend(ax, loc="lower right")
    return ax


def confusion(evaluation: Any, *, ax: Axes | None = None) -> Axes:
    """How many bags of each class got each prediction, in one repeat on average. Shades are shares of a row.

    Examples
    --------
    >>> from kmedist import SMMClassifier, evaluate
    >>> x = np.random.default_rng(0).normal(size=(30, 2))
    >>> ax = confusion(evaluate(SMMClassifier(), x, x[:, 0] > 0, baselines=[]))
    """
    table, ax, classes = (
        _predictions(evaluation, "confusion", "classification"),
        axes(ax),
        evaluation.classes,
    )
    counts = np.zeros((len(classes), len(classes)))
    codes = tuple(pd.Index(classes).get_indexer(table[name]) for name in ("label", "prediction"))
    np.add.at(counts, codes, table["weight"].to_numpy() / evaluation.n_repeats)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-300)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    annotated_cells(ax, image, counts, ",.0f" if np.allclose(counts, counts.round()) else ",.1f")
    for axis in (ax.xaxis, ax.yaxis):
        name_ticks(axis, classes)
    ax.set(xlabel="prediction", ylabel="label")
    if (table["weight"] != 1).any():
        ax.set_title("bags count by their weights", loc="right", fontsize="small")
    return ax


def residuals(evaluation: Any, *, target: int | str = 0, ax: Axes | None = None) -> Axes:
    """A regression's errors against its predictions, for up to 4,000 bags. For a ranking, labels against scores.

    ``target`` is the name or position of one of several responses.

    Examples
    --------
    >>> from kmedist import SMMRegressor, evaluate
    >>> x = np.random.default_rng(0).normal(size=(30, 2))
    >>> ax = residuals(evaluate(SMMRegressor(), x, x[:, 0], baselines=[]))
    """
    table, ax = _predictions(evaluation, "residuals", "regression", "ranking"), axes(ax)
    table = table.iloc[sampled(evaluation.n_bags, _MOST_DOTS, ax)]
    names = [name.removeprefix("label")[1:] for name in table if name.startswith("label")]
    name = names[position_of(target, names, "output")]
    suffix, style = (
        f"_{name}" * bool(name),
        {"s": np.clip(4000 / len(table), 4, 22), "alpha": 0.7, "linewidths": 0},
    )
    if evaluation.task == "ranking":
        ax.scatter(table["score_higher"], table["label"], color=COLOURS[0], **style)
        ax.set(xlabel="score", ylabel="label")
        if order := (evaluation._record.data.recipe or {}).get("order"):
            name_ticks(ax.yaxis, order)
        return ax
    predicted = table[f"prediction{suffix}"]
    ax.scatter(predicted, table[f"label{suffix}"] - predicted, color=COLOURS[0], **style)
    ax.axhline(0, color=GREY, linewidth=1)
    ax.set(xlabel=f"predicted {plain(name)}" if name else "prediction", ylabel="label − prediction")
    return ax
