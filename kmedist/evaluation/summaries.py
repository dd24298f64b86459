"""Evaluations and fitted models in words, and what plots and pages need to know of them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from kmedist.compute import progress
from kmedist.data import Distributions
from kmedist.errors import withholding_warnings
from kmedist.model_selection.prefit import digests_of
from kmedist.model_selection.result_text import COVARIATES_ALONE, novelty_text, pvalue_text
from kmedist.model_selection.results import CVDetails, CVResult
from kmedist.model_selection.view_weights import VIEWS_HEADING, views_text, weighty_views
from kmedist.models.auto import AutoSMM
from kmedist.models.base import Model
from kmedist.models.description import model_facts
from kmedist.models.smm import SupportMeasureMachine
from kmedist.summary import (
    Entry,
    Metric,
    Plot,
    Scoreboard,
    Summary,
    SummaryTable,
    baseline_title,
    format_estimate,
    format_score,
    json_records,
)
from kmedist.tasks import TASKS
from kmedist.tasks.base import fold_masks, ranking_sets
from kmedist.tasks.outputs import final_model
from kmedist.tasks.targets import Label, output_names, weights_of

FLATTERY = "If the model was fitted on these examples and cannot tell so, the scores flatter it."
_NEW_BAGS = "None of these bags was recognised as one that the model was fitted on."
_ONE_CLASS = (
    "All these bags are of one class, so there is no AUROC and no trivial guess. For controls, "
    "the share that is predicted rightly is the specificity."
)
_HELD_OUT = "Each bag was scored by a model that did not see it, and baselines had the same folds."
_SEVERAL_RESPONSES = (
    "Each figure is the mean over the responses, so those with large units dominate all but R² "
    "and coverage."
)
# With fewer independent units than this, a page warns that small differences may be chance.
MIN_AMPLE_UNITS = 500
_JSON_FIELDS = (
    *("task", "n_bags", "n_samples", "n_folds", "n_repeats", "classes", "positive"),
    *("metrics", "baselines", "intervals", "differences", "pvalue"),
    *("group_metrics", "group_intervals"),
)

_AUROC = Metric("AUROC", 1, "1 is perfect, and 0.5 is chance")
_METRICS = {
    "classification": {
        "roc_auc": _AUROC,
        "accuracy": Metric("accuracy", 1, "the share of predictions that are right"),
        "balanced_accuracy": Metric("balanced accuracy", 1, "with each class counted equally"),
    },
    "regression": {
        "r2": Metric("R²", 1, "the share of the variance explained"),
        "rmse": Metric("RMSE", -1, "root mean square error"),
        "mae": Metric("MAE", -1, "mean absolute error"),
        "coverage_90": Metric("coverage", 0, "of the 90% intervals, so it should be near 0.9"),
    },
    "ranking": {
        "pairwise_accuracy": Metric("pairwise accuracy", 1, "the share of pairs in the right order")
    },
    "anomaly": {
        "roc_auc": _AUROC,
        "average_precision": Metric("average precision", 1, "higher is better"),
        "flagged": Metric("share flagged", 0, "of these bags, as anomalies"),
    },
}
_ROC = Plot(
    "roc",
    "ROC curves",
    "Hits against false alarms as the threshold moves. Nearer the top left is better. Of three or "
    "more classes, each is set against the rest.",
    needs_metric="roc_auc",
)
_PLOTS = {
    "classification": (
        _ROC,
        Plot("confusion", "Confusion", "Bags on the diagonal were predicted rightly."),
    ),
    "regression": (
        Plot(
            "residuals",
            "Residuals",
            "A good fit leaves an even band about zero.",
            is_per_output=True,
        ),
    ),
    "ranking": (Plot("residuals", "Labels and scores", "Higher labels should get higher scores."),),
    "anomaly": (_ROC,),
}


def details_of(evaluation: CVResult) -> CVDetails:
    """Give what an evaluation keeps for plots and pages."""
    return evaluation._record


def plots_of(evaluation: CVResult) -> tuple[Plot, ...]:
    """List the plots that suit an evaluation's task, in a page's order."""
    return _PLOTS[evaluation.task]


def score_column(evaluation: CVResult, label: Label) -> str:
    """Name the column of the predictions whose high scores point to ``label``."""
    return TASKS[evaluation.task].score_column(label)


def ranked_rows(evaluation: CVResult) -> list[np.ndarray]:
    """List the rows of each set of predictions whose scores the metrics rank together."""
    labels = evaluation.predictions["label"].to_numpy()
    sets = []
    start = 0
    for folds in evaluation._record.folds:
        rows = start + np.arange(len(folds))
        sets += [rows[mask] for mask in fold_masks(ranking_sets(labels[rows], folds))]
        start += len(folds)
    return sets


class HeldOutFit(NamedTuple):
    """A fitted SMM, some bags that it did not see, and the ``target`` for its ``explain``."""

    model: Model
    bags: Distributions
    target: Label | None


def explainable_fit(evaluation: CVResult) -> HeldOutFit | None:
    """Give the last fold's model and test bags, or None if they cannot be explained."""
    details = evaluation._record
    data = details.data
    model = final_model(details.model)
    is_smm = isinstance(details.model, Model) and isinstance(model, SupportMeasureMachine)
    if not is_smm or not isinstance(data, Distributions):
        return None
    if model._machine.route == "exact" and model._machine.bags is None:
        # The folds shared one Gram matrix, so this model holds no points.
        model = clone(model).set_params(kernel=model.kernel_, features=model.features_)
        with withholding_warnings(), progress.listening(None):
            model.fit(data[details.last_train])
    target = TASKS[evaluation.task].default_target(model, evaluation.positive)
    return HeldOutFit(model, data[details.last_test], target)


def has_level2(model: Model) -> bool:
    """Tell whether a fitted model's score is a nonlinear function of a bag's embedding."""
    return final_model(model)._machine.level2 is not None


def covariates_of(model: BaseEstimator) -> list[str] | str | None:
    """Give the ``covariates`` argument of an estimator that has one."""
    return model.get_params(deep=False).get("covariates")


def summarize_model(model: Model) -> Summary:
    """Say what a fit chose and reached, and which views carried an automatic SMM's weight."""
    summary = Summary(facts=model_facts(model))
    views = model.views_ if isinstance(model, AutoSMM) else None
    if views is None:
        return summary
    return replace(summary, tables=[_views_table(views, 1)], fields={"views": json_records(views)})


def summarize_evaluation(evaluation: CVResult) -> Summary:
    """Put an evaluation's scores, their evidence and their limits into words."""
    details = evaluation._record
    metrics = _METRICS[evaluation.task]
    scores = Scoreboard(
        "model",
        metrics,
        evaluation.metrics,
        evaluation.baselines,
        evaluation.intervals,
        evaluation.differences,
    )
    tables = [scores.table(), _evidence_table(evaluation, scores), scores.differences_table()]
    if evaluation.group_metrics and evaluation.group_intervals:
        name = f"model, on {evaluation._n_groups:,} groups"
        groups = Scoreboard(name, metrics, evaluation.group_metrics, {}, evaluation.group_intervals)
        caption = "Each group counts once, and is predicted by the mean of its bags."
        tables.append(
            replace(
                groups.table(),
                key="groups",
                title="For each group",
                caption=caption,
                only_in="page",
            )
        )
    fields = {name: getattr(evaluation, name) for name in _JSON_FIELDS}
    if details.views is not None:
        tables.append(_views_table(details.views, evaluation.n_folds))
        fields["views"] = json_records(details.views)

    title = TASKS[evaluation.task].title
    outputs = output_names(details.data)
    # Labels that came without names are called y0, y1 and so on.
    if outputs[0] != "y0":
        title += f" of {', '.join(outputs)}"
    _, _, method = evaluation._heading.partition(": ")
    subtitle = f"{method} of {evaluation.n_samples:,} points"
    if evaluation.classes:
        subtitle += f", in {len(evaluation.classes)} classes"
    findings = [_gain_text(evaluation, scores), pvalue_text(evaluation), novelty_text(evaluation)]
    return Summary(
        title,
        subtitle,
        verdict=scores.verdict(),
        findings=[finding for finding in findings if finding],
        tables=tables,
        notes=details.notes,
        background=_background(evaluation),
        fields=fields,
    )


def _evidence_table(evaluation: CVResult, scores: Scoreboard) -> SummaryTable:
    """Give the leading metric for whole groups, and its gain over each baseline."""
    if not scores.measured:
        return SummaryTable("evidence", "")
    key, metric = next(iter(scores.measured.items()))
    rows = []
    if evaluation.group_metrics and evaluation.group_intervals:
        value = evaluation.group_metrics[key]
        interval = evaluation.group_intervals[key]
        entry = Entry(format_score(value))
        if value is not None and interval is not None:
            entry = Entry(*format_estimate(value, *interval))
        rows.append([Entry(f"for each of {evaluation._n_groups:,} groups"), entry])
    for name, differences in evaluation.differences.items():
        gain = differences[key]
        if gain:
            title = f"gain over {baseline_title(name)}"
            if name == COVARIATES_ALONE:
                title = "what the points add"
            rows.append([Entry(title), Entry(*format_estimate(*gain))])
    return SummaryTable(
        "evidence", "", ["", f"{metric.title} (95% interval)"], rows, only_in="text"
    )


def _gain_text(evaluation: CVResult, scores: Scoreboard) -> str | None:
    """Say what the points add to the covariates, if the model has any."""
    key = next(iter(scores.measured), "")
    gain = evaluation.differences.get(COVARIATES_ALONE, {}).get(key)
    if not gain:
        return None
    names = ", ".join(evaluation._record.model._covariates.names)
    alone = format_score(evaluation.baselines[COVARIATES_ALONE][key])
    added, interval = format_estimate(*gain)
    ending = "." if gain[1] > 0 else ", which may be nothing."
    return (
        f"The covariates alone ({names}) score {alone}. The points add {added} "
        f"(95% interval {interval}){ending}"
    )


def _views_table(views: pd.DataFrame, n_fits: int) -> SummaryTable:
    """Tabulate the views that have weight, from the mean of some fits' ``views_``."""
    shown = weighty_views(views)
    if shown.empty:
        return SummaryTable("views", VIEWS_HEADING, note=views_text(views))
    rows = [
        [Entry(view.sees, bar=view.weight), Entry(f"{view.weight:.0%}"), Entry(f"{view.loss:.2f}")]
        for view in shown.itertuples()
    ]
    caption = (
        f"The model looks at each bag in {len(views)} ways, and weighs them by how well they "
        "predict held-out bags. A view's error alone is 1 if it does no better than a constant "
        "guess. Views overlap, so one with little weight may still see the difference."
    )
    if n_fits > 1:
        caption += " Figures are means over the folds."
    headings = ["what the view sees", "weight", "error alone"]
    return SummaryTable("views", VIEWS_HEADING, headings, rows, caption=caption)


def _background(evaluation: CVResult) -> list[str]:
    """Say how the scores were found, and what their intervals cover."""
    details = evaluation._record
    data = details.data
    n_tested = len(np.unique(details.rows))
    if details.is_prefit:
        digests = digests_of(details.model)
        notes = [_NEW_BAGS if digests is not None and digests.can_recognise(data) else FLATTERY]
    elif data.groups is None:
        notes = [_HELD_OUT]
    else:
        notes = [f"{_HELD_OUT} Groups stayed together."]
    if n_tested < evaluation.n_bags:
        notes.append("Bags that were in no test fold do not count.")
    if evaluation.classes and evaluation.predictions["label"].nunique() == 1:
        notes.append(_ONE_CLASS)
    elif TASKS[evaluation.task].score_target and evaluation.positive is not None:
        notes.append(f"The bags labelled {evaluation.positive} count as the anomalies.")
    if details.is_tuned:
        notes.append("The kernels and C were searched for within each fold.")
    if (weights_of(data) != 1).any():
        notes.append("Bags count by their weights.")
    if len(output_names(data)) > 1:
        notes.append(_SEVERAL_RESPONSES)
    if data.groups is not None and evaluation.group_metrics is None:
        notes.append("Some groups have several labels, so whole groups are not scored.")
    units = f"{n_tested:,} bags" if data.groups is None else f"{evaluation._n_groups:,} groups"
    n_units = n_tested if details.units is None else len(np.unique(details.units[details.rows]))
    if n_units != (evaluation._n_groups or n_tested):
        units = f"{n_units:,} sets of related bags"
    notes.append(
        f"The 95% intervals rest on {units}. They cover the luck of the sample, and not another "
        "site, instrument or time."
    )
    if n_units < MIN_AMPLE_UNITS:
        notes.append(f"With {units}, small differences may be chance.")
    return notes
