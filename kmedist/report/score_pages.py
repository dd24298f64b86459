"""Pages that lead with scores on held-out examples."""

import numpy as np
import pandas as pd
from sklearn.base import clone

from kmedist import plot
from kmedist.compute import progress
from kmedist.conditional.estimator import ConditionalEmbedding
from kmedist.data import Collection, Distributions
from kmedist.data.description import Facts, format_estimate, format_score
from kmedist.data.recipes import recipe_of
from kmedist.data.rows import Rows
from kmedist.data.table import Table
from kmedist.errors import withholding_warnings
from kmedist.model_selection.prefit import digests_of
from kmedist.model_selection.result_text import (
    COVARIATES_ALONE,
    leading_metric,
    novelty_text,
    pvalue_text,
)
from kmedist.model_selection.results import CVResult
from kmedist.models.base import Model
from kmedist.report.comparison import Comparison
from kmedist.report.data_pages import add_bags, add_data, preparation_notes
from kmedist.report.difference_pages import add_regions_of_labels
from kmedist.report.model_pages import add_explanation, add_model, add_views
from kmedist.report.page import Page
from kmedist.tasks import TASKS
from kmedist.tasks.outputs import final_model
from kmedist.tasks.targets import output_names, weights_of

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
_MOST_OUTPUTS = 4
_FEW_GROUPS = 500


def evaluation_page(result: CVResult) -> Page:
    """The page about an evaluation: its scores, its predictions, the data and the model."""
    data = result._record.data
    model = result._record.model
    task = TASKS[result.task]
    outputs = output_names(data)
    # Labels that came without names are called y0, y1 and so on.
    title = task.title if outputs[0] == "y0" else f"{task.title}: {', '.join(outputs)}"
    _, _, method = result._heading.partition(": ")
    page = Page(
        title,
        f"{method} of {result.n_samples:,} points",
        Comparison("model", result.metrics, result.baselines, result.intervals, result.differences),
        _notes_on(result),
        _findings(result),
    )
    if result.group_metrics and result.group_intervals:
        name = f"model, on {result._n_groups:,} groups"
        page.by_group = Comparison(name, result.group_metrics, {}, result.group_intervals)
    if result._record.views is not None:
        add_views(page, result._record.views, result.n_folds)
    for name in task.plots:
        _PREDICTION_PLOTS[name](page, result)
    if result._record.views is not None and isinstance(data, Distributions):
        add_regions_of_labels(page, data, getattr(model, "covariates", None))
    is_smm = isinstance(model, Model) and hasattr(final_model(model), "explain")
    if is_smm and isinstance(data, Distributions):
        _add_held_out_explanation(page, result)
    add_bags(page, data, model.kernel_ if is_smm else "auto")
    if not isinstance(model, Model):
        page.facts["Model"] = {"estimator": " ".join(repr(model).split())}
    elif not result._record.is_prefit:
        add_model(page, model, "Model, as fitted in the last fold")
    else:
        add_model(page, model, "Model")
    return page


def _findings(result: CVResult) -> list[str]:
    """What the points add to any covariates, the p-value, and a new cohort's novelty."""
    findings = [pvalue_text(result), novelty_text(result)]
    metric = leading_metric(result)
    if gain := result.differences.get(COVARIATES_ALONE, {}).get(metric):
        names = ", ".join(result._record.model._covariates.names)
        alone = format_score(result.baselines[COVARIATES_ALONE][metric])
        added, interval = format_estimate(*gain)
        finding = (
            f"The covariates alone ({names}) score {alone}. The points add {added} "
            f"(95% interval {interval})"
        )
        findings.insert(0, finding + ("." if gain[1] > 0 else ", which may be nothing."))
    return [finding for finding in findings if finding]


def _notes_on(result: CVResult) -> list[str]:
    """What a reader should know about how the scores were found."""
    record = result._record
    data = record.data
    n_tested = len(np.unique(record.rows))
    notes = [_HELD_OUT]
    if record.is_prefit:
        digests = digests_of(record.model)
        notes = [_NEW_BAGS if digests is not None and digests.can_recognise(data) else FLATTERY]
    if data.groups is not None and not record.is_prefit:
        notes[0] += " Groups stayed together."
    notes += record.notes
    if n_tested < result.n_bags:
        notes.append("Bags that were in no test fold do not count.")
    if result.classes and result.predictions["label"].nunique() == 1:
        notes.append(_ONE_CLASS)
    elif TASKS[result.task].score_target and result.positive is not None:
        notes.append(f"The bags labelled {result.positive} count as the anomalies.")
    if record.is_tuned:
        notes.append("The kernels and C were searched for within each fold.")
    if (weights_of(data) != 1).any():
        notes.append("Bags count by their weights.")
    if len(output_names(data)) > 1:
        notes.append(_SEVERAL_RESPONSES)
    if data.groups is not None and result.group_metrics is None:
        notes.append("Some groups have several labels, so whole groups are not scored.")
    units = f"{n_tested:,} bags" if data.groups is None else f"{result._n_groups:,} groups"
    n_units = n_tested if record.units is None else len(np.unique(record.units[record.rows]))
    if n_units != (result._n_groups or n_tested):
        units = f"{n_units:,} sets of related bags"
    notes.append(
        f"The 95% intervals rest on {units}. They cover the luck of the sample, and not another "
        "site, instrument or time."
    )
    if n_units < _FEW_GROUPS:
        notes.append(f"With {units}, small differences may be chance.")
    return notes + preparation_notes(recipe_of(record.model) or data.recipe)


def _add_roc(page: Page, result: CVResult) -> None:
    if result.metrics["roc_auc"] is None:
        return
    caption = "Hits against false alarms as the threshold moves. Nearer the top left is better."
    if result.positive is None:
        caption += " Each class is set against the rest."
    page.draw("ROC curves", caption, plot.roc, result)


def _add_confusion(page: Page, result: CVResult) -> None:
    page.draw("Confusion", "Bags on the diagonal were predicted rightly.", plot.confusion, result)


def _add_labels_and_scores(page: Page, result: CVResult) -> None:
    caption = "Higher labels should get higher scores."
    page.draw("Labels and scores", caption, plot.residuals, result)


def _add_residuals(page: Page, result: CVResult) -> None:
    caption = "A good fit leaves an even band about zero."
    n_outputs = len(output_names(result._record.data))
    for output in range(min(_MOST_OUTPUTS, n_outputs)):
        page.draw("Residuals", caption, plot.residuals, result, target=output)


# By the names in ``Task.plots``.
_PREDICTION_PLOTS = {
    "roc": _add_roc,
    "confusion": _add_confusion,
    "labels_and_scores": _add_labels_and_scores,
    "residuals": _add_residuals,
}


def _add_held_out_explanation(page: Page, result: CVResult) -> None:
    """Explain the last fold's model, on the bags that it did not see."""
    data = result._record.data
    model = final_model(result._record.model)
    if model._machine.route == "exact" and model._machine.bags is None:
        # The folds shared one Gram matrix, so this model holds no points.
        model = clone(model).set_params(kernel=model.kernel_, features=model.features_)
        with withholding_warnings(), progress.listening(None):
            model.fit(data[result._record.last_train])
    target = TASKS[result.task].default_target(model, result.positive)
    add_explanation(page, model, data[result._record.last_test], target)


def conditional_page(
    model: ConditionalEmbedding,
    data: Collection | Table,
    tested: Rows,
    metrics: Facts,
    baselines: dict[str, Facts],
) -> Page:
    """The page about a conditional model that was scored on the rows ``tested``."""
    notes = [
        "The baseline, the marginal distribution, is that of all the responses, whatever the input."
    ]
    if len(model.outputs_) > 1:
        notes.append(_SEVERAL_RESPONSES)
    notes += preparation_notes(model.recipe_)
    comparison = Comparison("model", metrics, baselines)
    page = Page("Conditional distributions", f"judged on {len(tested):,} rows", comparison, notes)
    distributions = model._distributions_at(tested.x)
    # A lone input column can be the horizontal axis.
    x = None
    if model.level2_ is None and tested.x.shape[1] == 1:
        x = pd.Series(tested.x[:, 0], name=(model.space_.columns or ["x"])[0])
    for output in range(min(_MOST_OUTPUTS, len(distributions.outputs))):
        caption = "About nine in ten of the observed values should lie within the outer band."
        page.draw(
            "Quantiles", caption, plot.quantile_fan, distributions, x, tested.y, target=output
        )
        caption = "At a few of the rows, from low predictions to high."
        page.draw("Densities", caption, plot.densities, distributions, target=output)
    add_data(page, data)
    add_model(page, model, "Model that was judged")
    return page
