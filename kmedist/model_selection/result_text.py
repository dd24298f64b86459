"""An evaluation's evidence in plain words: its intervals, gains, p-value and cautions."""

from collections import Counter
from typing import TYPE_CHECKING

from kmedist.errors import KmedistWarning, listing
from kmedist.summary import baseline_title, format_estimate, format_score
from kmedist.tasks import TASKS
from kmedist.tasks.outputs import final_model

if TYPE_CHECKING:
    from kmedist.model_selection.results import CVResult

COVARIATES_ALONE = "covariates_alone"
# A class is neglected if it is predicted less than this share as often as it occurs.
_NEGLECTED_SHARE = 0.2


def leading_metric(result: "CVResult") -> str:
    """The metric that sums a result up: the tested one, where it is defined."""
    names = [TASKS[result.task].tested_metric, *result.metrics]
    return next((name for name in names if result.metrics[name] is not None), names[0])


def evidence_text(result: "CVResult") -> str:
    """The leading metric with its interval, its gains over the baselines, and any p-value."""
    metric = leading_metric(result)
    rows = {"the model": _with_interval(result.metrics[metric], result.intervals[metric])}
    if result.group_metrics and result.group_intervals:
        by_group = _with_interval(result.group_metrics[metric], result.group_intervals[metric])
        rows[f"for each of {result._n_groups:,} groups"] = by_group
    for name, differences in result.differences.items():
        if gain := differences[metric]:
            title = baseline_title(name)
            rows["what the points add" if name == COVARIATES_ALONE else f"gain over {title}"] = (
                _with_interval(gain[0], gain[1:])
            )
    width = max(map(len, rows))
    lines = [f"{metric}, with 95% intervals:"]
    lines += [f"  {title:{width}}  {figures}" for title, figures in rows.items()]
    lines += filter(None, [pvalue_text(result), novelty_text(result)])
    return "\n".join([*lines, *result._record.notes])


def _with_interval(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None or interval is None:
        return format_score(value)
    return "{} ({})".format(*format_estimate(value, *interval))


def pvalue_text(result: "CVResult") -> str | None:
    if result.pvalue is None:
        return None
    count = result._record.n_permutations
    unit = "the labels" if result._n_groups is None else "whole groups' labels"
    n_as_good = round(result.pvalue * (count + 1)) - 1
    subject = f"p = {result.pvalue:.3g}"
    if COVARIATES_ALONE in result.baselines:
        subject += " for what the points add to the covariates"
        unit += " among like covariates"
    return f"{subject}: of {count:,} permutations of {unit}, {n_as_good:,} scored as well."


def novelty_text(result: "CVResult") -> str | None:
    """How many of a new cohort's bags are unlike the training bags."""
    if "novelty" not in result.predictions:
        return None
    reference = final_model(result._record.model)._reference
    level = reference.novel_level
    n_novel = reference.are_novel(result.predictions["novelty"]).sum()
    return (
        f"{n_novel:,} of the {result.n_bags:,} bags are unlike the training bags at "
        f"p ≤ {level:.2g}, where {level * result.n_bags:.1f} would be by chance."
    )


def neglected_classes(result: "CVResult") -> KmedistWarning | None:
    """A warning if some class is almost never predicted."""
    if not TASKS[result.task].predicts_classes:
        return None
    occurs, predicted = (Counter(result.predictions[name]) for name in ("label", "prediction"))
    names = [name for name in sorted(occurs) if predicted[name] < _NEGLECTED_SHARE * occurs[name]]
    if not names:
        return None
    counts = [
        sum(tally[name] for name in names) // result.n_repeats for tally in (predicted, occurs)
    ]
    return KmedistWarning(
        f"Class {listing(names)} is almost never predicted: the count is {counts[0]:,}, where "
        f"{counts[1]:,} bags have it. Accuracy hides that. To count the classes equally, fit with "
        "--class-weight balanced (class_weight='balanced').",
        "class-neglected",
    )
