"""Pages that lead with scores on held-out examples."""

import pandas as pd
from sklearn.base import clone

from kmedist import plot
from kmedist.cluster import progress
from kmedist.data import Collection, Distributions
from kmedist.data.description import Facts
from kmedist.data.rows import Rows
from kmedist.data.table import Table
from kmedist.errors import withholding_warnings
from kmedist.model_selection.cross_validation import CVResult
from kmedist.models.base import Model
from kmedist.models.conditional.estimator import ConditionalEmbedding
from kmedist.report.comparison import Comparison
from kmedist.report.data_pages import add_bags, add_data
from kmedist.report.model_pages import add_explanation, add_model, add_views
from kmedist.report.page import Page
from kmedist.tasks import TASKS
from kmedist.tasks.outputs import final_model
from kmedist.tasks.targets import output_names, weights_of

_SEVERAL_RESPONSES = (
    "Each figure is the mean over the responses, so those with large units dominate all but R² "
    "and coverage."
)
_MOST_OUTPUTS = 4
_FEW_BAGS = 500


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
        Comparison("model", result.metrics, result.baselines),
        _notes_on(result),
    )
    if result._record.views is not None:
        add_views(page, result._record.views, result.n_folds)
    for name in task.plots:
        _PREDICTION_PLOTS[name](page, result)
    is_smm = isinstance(model, Model) and hasattr(final_model(model), "explain")
    if is_smm and isinstance(data, Distributions):
        _add_held_out_explanation(page, result)
    add_bags(page, data, model.kernel_ if is_smm else "auto")
    if not isinstance(model, Model):
        page.facts["Model"] = {"estimator": " ".join(repr(model).split())}
    elif result.n_folds > 1:
        add_model(page, model, "Model, as fitted in the last fold")
    else:
        add_model(page, model, "Model")
    return page


def _notes_on(result: CVResult) -> list[str]:
    """What a reader should know about how the scores were found."""
    data = result._record.data
    notes = []
    if result.n_folds > 1:
        note = (
            "Each bag was scored by a model that did not see it, and baselines had the same folds."
        )
        if data.groups is not None:
            note += " Groups stayed together."
        notes.append(note)
    if result._record.is_tuned:
        notes.append("The kernels and C were searched for within each fold.")
    if (weights_of(data) != 1).any():
        notes.append("Bags count by their weights.")
    if len(output_names(data)) > 1:
        notes.append(_SEVERAL_RESPONSES)
    if result.n_bags < _FEW_BAGS:
        notes.append(f"With {result.n_bags:,} bags, small differences may be chance.")
    return notes


def _add_roc(page: Page, result: CVResult) -> None:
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
    folds_of_last_repeat = result.predictions["fold"].to_numpy()[-result.n_bags :]
    held_out = folds_of_last_repeat == result.n_folds - 1
    if model._machine.route == "exact" and model._machine.bags is None:
        # The folds shared one Gram matrix, so this model holds no points.
        model = clone(model).set_params(kernel=model.kernel_, features=model.features_)
        with withholding_warnings(), progress.listening(None):
            model.fit(data[~held_out])
    target = TASKS[result.task].default_target(model, result.positive)
    add_explanation(page, model, data[held_out], target)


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
