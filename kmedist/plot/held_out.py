"""Pictures of the held-out predictions of an evaluation."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve

from kmedist.errors import OptionError
from kmedist.learn.evaluation.result import Evaluation
from kmedist.learn.labels import weights_of
from kmedist.learn.outcomes.metrics import with_ties
from kmedist.plot.canvas import (
    add_legend,
    annotate_heatmap,
    as_label,
    name_ticks,
    position_of,
    prepare_axes,
    sample_positions,
)
from kmedist.plot.colours import COLOURS, GREY
from kmedist.summary import baseline_title

# Where the folds' ROC curves are read off, to be averaged.
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 501)
MAX_DOTS = 4000


def check_evaluation(evaluation: Evaluation, name: str) -> None:
    """Refuse anything but an evaluation whose task lists the plot of this name."""
    if not isinstance(evaluation, Evaluation):
        raise OptionError(f"{name} takes the result of evaluate, not {type(evaluation).__name__}.")
    suited = [wanted.name for wanted in evaluation.details.outcome.plots]
    if name not in suited:
        built_in = [
            wanted.name for wanted in evaluation.details.outcome.plots if wanted.draw is None
        ]
        remedy = " or ".join(built_in) or "its save_report"
        raise OptionError(f"{name} does not suit an evaluation of {evaluation.task}. Use {remedy}.")


def prediction_weights(evaluation: Evaluation) -> np.ndarray:
    """Give the weight of the bag in each row of the evaluation's predictions."""
    details = evaluation.details
    return weights_of(details.bags)[details.rows]


def roc(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw the ROC curves of the model and its baselines, averaged over the folds and classes.

    Examples
    --------
    >>> from kmedist import SMMClassifier, evaluate
    >>> y = np.arange(20) % 2
    >>> X = np.random.default_rng(0).normal(size=(20, 30, 2)) * (1 + y[:, None, None])
    >>> ax = roc(evaluate(SMMClassifier(), X, y))
    """
    check_evaluation(evaluation, "roc")
    ax = prepare_axes(ax)
    learners = [("model", evaluation.predictions, evaluation.metrics)]
    for name, predictions in evaluation.details.baseline_predictions.items():
        learners.append((baseline_title(name), predictions, evaluation.baselines[name]))
    for (name, predictions, metrics), colour in zip(learners, COLOURS, strict=False):
        curves = _roc_curves(evaluation, predictions)
        if curves:
            x = np.r_[0, _FALSE_POSITIVE_RATES]
            y = np.r_[0, np.mean(curves, axis=0)]
            ax.plot(x, y, color=colour, label=f"{as_label(name)}, area {metrics['roc_auc']:.3f}")
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="chance")
    y_label = "true positive rate"
    if evaluation.positive is not None:
        y_label += f" ({as_label(evaluation.positive)})"
    ax.set(xlabel="false positive rate", ylabel=y_label)
    add_legend(ax, loc="lower right")
    return ax


def _roc_curves(evaluation: Evaluation, predictions: pd.DataFrame) -> list[np.ndarray]:
    """Compute one learner's true positive rates at ``_FALSE_POSITIVE_RATES``.

    There is a curve for each class in each fold that has bags both in that class and out of it.
    """
    table = evaluation.predictions
    weights = prediction_weights(evaluation)
    sets = evaluation.details.ranked_rows()
    classes = evaluation.classes if evaluation.positive is None else [evaluation.positive]
    curves = []
    for name in classes or ():
        truth = (table["label"] == name).to_numpy()
        scores = predictions[
            evaluation.details.outcome.calibration_type.score_column(name)
        ].to_numpy()
        for rows in sets:
            if 0 < truth[rows].sum() < len(rows):
                false_rates, true_rates, _ = roc_curve(
                    truth[rows], with_ties(scores[rows]), sample_weight=weights[rows]
                )
                curves.append(np.interp(_FALSE_POSITIVE_RATES, false_rates, true_rates))
    return curves


def confusion(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix: how many bags of each class got each prediction.

    Counts are means over the repeats, and shades are shares of a row.

    Examples
    --------
    >>> from kmedist import SMMClassifier, evaluate
    >>> x = np.random.default_rng(0).normal(size=(30, 2))
    >>> ax = confusion(evaluate(SMMClassifier(), x, x[:, 0] > 0, baselines=[]))
    """
    check_evaluation(evaluation, "confusion")
    ax = prepare_axes(ax)
    classes = evaluation.classes or []
    weights = prediction_weights(evaluation)
    rows = pd.Index(classes).get_indexer(evaluation.predictions["label"])
    columns = pd.Index(classes).get_indexer(evaluation.predictions["prediction"])
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, (rows, columns), weights / evaluation.n_repeats)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-300)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    annotate_heatmap(ax, image, counts, ",.0f" if np.allclose(counts, counts.round()) else ",.1f")
    name_ticks(ax.xaxis, classes)
    name_ticks(ax.yaxis, classes)
    ax.set(xlabel="prediction", ylabel="label")
    if (weights != 1).any():
        ax.set_title("bags count by their weights", loc="right", fontsize="small")
    return ax


def residuals(evaluation: Evaluation, *, target: int | str = 0, ax: Axes | None = None) -> Axes:
    """Draw a regression's errors against its predictions, or a ranking's labels against scores.

    Up to 4,000 bags are shown.

    ``target`` is the name or position of one of several responses.

    Examples
    --------
    >>> from kmedist import SMMRegressor, evaluate
    >>> x = np.random.default_rng(0).normal(size=(30, 2))
    >>> ax = residuals(evaluate(SMMRegressor(), x, x[:, 0], baselines=[]))
    """
    check_evaluation(evaluation, "residuals")
    ax = prepare_axes(ax)
    table = evaluation.predictions
    if "repeat" in table:
        table = table[table["repeat"] == 0]
    table = table.iloc[sample_positions(len(table), MAX_DOTS, ax)]
    # A lone response's column is "label", so its name is empty. Several are "label_NAME".
    outputs = [name[len("label_") :] for name in table if name.startswith("label")]
    output = outputs[position_of(target, outputs, "output")]
    if "score_higher" in table:
        recipe = evaluation.details.bags.recipe or {}
        _draw_labels_against_scores(ax, table, recipe.get("order"))
    else:
        _draw_residuals(ax, table, output)
    return ax


def _draw_labels_against_scores(ax: Axes, table: pd.DataFrame, order: list[str] | None) -> None:
    """Draw a ranking's predictions. ``order`` names the levels, if the labels were text."""
    _draw_dots(ax, table["score_higher"], table["label"])
    ax.set(xlabel="score", ylabel="label")
    if order:
        name_ticks(ax.yaxis, order)


def _draw_residuals(ax: Axes, table: pd.DataFrame, output: str) -> None:
    """Draw the errors in one response of a regression."""
    suffix = f"_{output}" if output else ""
    predicted = table[f"prediction{suffix}"]
    _draw_dots(ax, predicted, table[f"label{suffix}"] - predicted)
    ax.axhline(0, color=GREY, linewidth=1)
    x_label = f"predicted {as_label(output)}" if output else "prediction"
    ax.set(xlabel=x_label, ylabel="label − prediction")


def _draw_dots(ax: Axes, x: pd.Series, y: pd.Series) -> None:
    ax.scatter(x, y, color=COLOURS[0], s=np.clip(4000 / len(x), 4, 22), alpha=0.7, linewidths=0)
