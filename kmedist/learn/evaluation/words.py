"""An evaluation in plain words: its verdict, its evidence and its limits."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kmedist.data.batches import batch_column
from kmedist.errors import KmedistWarning, listing
from kmedist.learn.auto_smm import views_table
from kmedist.learn.evaluation.baselines import COVARIATES_ALONE
from kmedist.learn.evaluation.cohorts import digests_of
from kmedist.learn.labels import output_names, weights_of
from kmedist.learn.tasks import final_model
from kmedist.summary import (
    Entry,
    Scoreboard,
    Summary,
    SummaryTable,
    baseline_title,
    format_estimate,
    format_score,
    json_records,
)

if TYPE_CHECKING:
    from kmedist.learn.evaluation.result import Evaluation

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
# A class is neglected if it is predicted less than this share as often as it occurs.
_NEGLECTED_SHARE = 0.2


def summarize_evaluation(evaluation: "Evaluation") -> Summary:
    """Put an evaluation's scores, their evidence and their limits into words."""
    details = evaluation.details
    metrics = details.outcome.metrics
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
        name = f"model, on {evaluation.details.n_groups:,} groups"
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
        tables.append(views_table(details.views, evaluation.n_folds))
        fields["views"] = json_records(details.views)

    title = evaluation.details.outcome.title
    outputs = output_names(details.bags)
    # Labels that came without names are called y0, y1 and so on.
    if outputs[0] != "y0":
        title += details.outcome.naming(outputs)
    subtitle = f"{_method_text(evaluation)} of {evaluation.n_samples:,} points"
    if evaluation.classes:
        subtitle += f", in {len(evaluation.classes)} classes"
    findings = [_gain_text(evaluation, scores), _pvalue_text(evaluation), _novelty_text(evaluation)]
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


def _method_text(evaluation: "Evaluation") -> str:
    """Say how the bags were held out, and how many were tested."""
    details = evaluation.details
    n_bags = evaluation.n_bags
    if details.is_prefit:
        method = "a fitted model"
    elif details.is_forward:
        method = f"forward in time, in {evaluation.n_folds:,} fold{'s' * (evaluation.n_folds > 1)},"
    elif details.fold_column is not None:
        method = f"each of {evaluation.n_folds:,} values of {details.fold_column} left out,"
    elif len(details.rows) < n_bags * evaluation.n_repeats:
        method = "the given splits,"
    else:
        method = f"{evaluation.n_folds}-fold cross-validation"
        if evaluation.n_repeats > 1:
            method += f", {evaluation.n_repeats} times,"
    n_tested = np.count_nonzero(np.bincount(details.rows))
    count = f"{n_bags:,}" if n_tested == n_bags else f"{n_tested:,} of {n_bags:,}"
    return f"{method} on {count} bags"


def _evidence_table(evaluation: "Evaluation", scores: Scoreboard) -> SummaryTable:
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
        rows.append([Entry(f"for each of {evaluation.details.n_groups:,} groups"), entry])
    for name, differences in evaluation.differences.items():
        gain = differences[key]
        if gain:
            title = f"gain over {baseline_title(name)}"
            if name == COVARIATES_ALONE:
                title = "what the points add"
                gain = _gain_of_points(evaluation, key) or gain
            rows.append([Entry(title), Entry(*format_estimate(*gain))])
    return SummaryTable(
        "evidence", "", ["", f"{metric.title} (95% interval)"], rows, only_in="text"
    )


def _gain_of_points(evaluation: "Evaluation", key: str) -> tuple[float, float, float] | None:
    """Give the gain over the covariates alone, or over guessing if by chance that did better."""
    over_covariates = evaluation.differences.get(COVARIATES_ALONE, {}).get(key)
    over_guessing = evaluation.differences.get(evaluation.details.outcome.trivial_name, {}).get(key)
    if over_covariates and over_guessing:
        return min(over_covariates, over_guessing)
    return over_covariates


def _gain_text(evaluation: "Evaluation", scores: Scoreboard) -> str | None:
    """Say what the points add to the covariates, if the model has any."""
    key = next(iter(scores.measured), "")
    gain = _gain_of_points(evaluation, key)
    if not gain:
        return None
    names = ", ".join(evaluation.details.model.covariate_names)
    alone = format_score(evaluation.baselines[COVARIATES_ALONE][key])
    if gain != evaluation.differences[COVARIATES_ALONE][key]:
        alone += ", no better than guessing"
    added, interval = format_estimate(*gain)
    ending = "." if gain[1] > 0 else ", which may be nothing."
    return (
        f"The covariates alone ({names}) score {alone}. The points add {added} "
        f"(95% interval {interval}){ending}"
    )


def _pvalue_text(evaluation: "Evaluation") -> str | None:
    if evaluation.pvalue is None:
        return None
    count = evaluation.details.n_permutations
    unit = "the labels" if evaluation.details.n_groups is None else "whole groups' labels"
    n_as_good = round(evaluation.pvalue * (count + 1)) - 1
    subject = f"p = {evaluation.pvalue:.3g}"
    if COVARIATES_ALONE in evaluation.baselines:
        subject += " for what the points add to the covariates"
        unit += " among like covariates"
    if batch_column(evaluation.details.bags):
        unit += " within batches"
    return f"{subject}: of {count:,} permutations of {unit}, {n_as_good:,} scored as well."


def _novelty_text(evaluation: "Evaluation") -> str | None:
    """Say how many of a new cohort's bags are unlike the training bags."""
    if "novelty" not in evaluation.predictions:
        return None
    novelty = final_model(evaluation.details.model).fit_.novelty
    level = novelty.novel_level
    n_novel = novelty.are_novel(evaluation.predictions["novelty"]).sum()
    return (
        f"{n_novel:,} of the {evaluation.n_bags:,} bags are unlike the training bags at "
        f"p ≤ {level:.2g}, where {level * evaluation.n_bags:.1f} would be by chance."
    )


def neglected_classes(evaluation: "Evaluation") -> KmedistWarning | None:
    """Make a warning if some class is almost never predicted."""
    if not evaluation.details.outcome.predicts_classes:
        return None
    occurs, predicted = (Counter(evaluation.predictions[name]) for name in ("label", "prediction"))
    names = [name for name in sorted(occurs) if predicted[name] < _NEGLECTED_SHARE * occurs[name]]
    if not names:
        return None
    counts = [
        sum(tally[name] for name in names) // evaluation.n_repeats for tally in (predicted, occurs)
    ]
    return KmedistWarning(
        f"Class {listing(names)} is almost never predicted: the count is {counts[0]:,}, where "
        f"{counts[1]:,} bags have it. Accuracy hides that. To count the classes equally, fit with "
        "--class-weight balanced (class_weight='balanced').",
        "class-neglected",
    )


def _background(evaluation: "Evaluation") -> list[str]:
    """Say how the scores were found, and what their intervals cover."""
    details = evaluation.details
    data = details.bags
    n_tested = len(np.unique(details.rows))
    if details.is_prefit:
        digests = digests_of(details.model)
        notes = [_NEW_BAGS if digests is not None and digests.can_recognise(data) else FLATTERY]
    elif data.groups is None:
        notes = [_HELD_OUT]
    elif details.is_forward:
        notes = [f"{_HELD_OUT} A group may be tested after its earlier bags were trained on."]
    else:
        notes = [f"{_HELD_OUT} Groups stayed together."]
    if n_tested < evaluation.n_bags:
        notes.append("Bags that were in no test fold do not count.")
    if evaluation.classes and evaluation.predictions["label"].nunique() == 1:
        notes.append(_ONE_CLASS)
    elif details.outcome.calibration_type.shown_target and evaluation.positive is not None:
        notes.append(f"The bags labelled {evaluation.positive} count as the anomalies.")
    notes += details.outcome.remarks()
    if details.is_tuned:
        notes.append("The kernels and C were searched for within each fold.")
    if (weights_of(data) != 1).any():
        notes.append("Bags count by their weights.")
    if details.outcome.n_joint_machines < details.outcome.n_machines:
        notes.append(_SEVERAL_RESPONSES)
    if data.groups is not None and evaluation.group_metrics is None and not details.is_forward:
        notes.append("Some groups have several labels, so whole groups are not scored.")
    units = (
        f"{n_tested:,} bags" if data.groups is None else f"{evaluation.details.n_groups:,} groups"
    )
    codes = details.jackknife.groups
    n_units = n_tested if codes is None else len(np.unique(codes[details.rows]))
    if n_units != (evaluation.details.n_groups or n_tested):
        units = f"{n_units:,} sets of related bags"
    notes.append(
        f"The 95% intervals rest on {units}. They cover the luck of the sample, and not another "
        "site, instrument or time."
    )
    if n_units < MIN_AMPLE_UNITS:
        notes.append(f"With {units}, small differences may be chance.")
    return notes
