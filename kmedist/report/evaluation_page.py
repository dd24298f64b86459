"""The page about an evaluation: its scores, its predictions, the data and the model."""

from collections.abc import Sequence

from kmedist import plot
from kmedist.data import Distributions
from kmedist.data.description import preparation_notes
from kmedist.data.recipes import recipe_of
from kmedist.errors import KmedistWarning
from kmedist.evaluation.summaries import (
    covariates_of,
    details_of,
    explainable_fit,
    plots_of,
    summarize_evaluation,
)
from kmedist.model_selection.results import CVResult
from kmedist.models.base import Model
from kmedist.report.comparison_page import add_regions_of_labels
from kmedist.report.data_pages import add_bags
from kmedist.report.model_pages import MAX_PLOTTED_OUTPUTS, add_explanation, add_model
from kmedist.report.page import Page, check_report_path
from kmedist.tasks.targets import output_names
from kmedist.typing import PathLike


def save_evaluation_report(
    evaluation: CVResult,
    path: PathLike,
    overwrite: bool,
    call: str,
    warnings: Sequence[KmedistWarning],
) -> None:
    """Write an evaluation's page, with the ``call`` that made it and the warnings that it gave."""
    check_report_path(path, overwrite, details_of(evaluation).data.input_paths)
    evaluation_page(evaluation).save(path, call, warnings)


def evaluation_page(evaluation: CVResult) -> Page:
    """Make the page about an evaluation. Its task says which metrics and plots there are."""
    details = details_of(evaluation)
    data = details.data
    model = details.model
    page = Page.from_summary(summarize_evaluation(evaluation))
    page.notes += preparation_notes(recipe_of(model) or data.recipe)
    _add_predictions(page, evaluation, len(output_names(data)))
    if details.views is not None and isinstance(data, Distributions):
        add_regions_of_labels(page, data, output_names(data)[0], covariates_of(model))
    fit = explainable_fit(evaluation)
    if fit is not None:
        add_explanation(page, fit.model, fit.bags, fit.target)
    # Only points need a kernel to be compared, and embeddings bring their own.
    add_bags(page, data, "auto" if fit is None else fit.model.kernel_)
    if not isinstance(model, Model):
        page.facts["Model"] = {"estimator": " ".join(repr(model).split())}
    elif details.is_prefit:
        add_model(page, model, "Model")
    else:
        add_model(page, model, "Model, as fitted in the last fold")
    return page


def _add_predictions(page: Page, evaluation: CVResult, n_outputs: int) -> None:
    """Draw the plots of held-out predictions that the evaluation's task asks for."""
    for wanted in plots_of(evaluation):
        if wanted.needs_metric and evaluation.metrics.get(wanted.needs_metric) is None:
            continue
        draw = wanted.draw or getattr(plot, wanted.name)
        if wanted.is_per_output:
            for output in range(min(MAX_PLOTTED_OUTPUTS, n_outputs)):
                page.draw(wanted.title, wanted.caption, draw, evaluation, target=output)
        else:
            page.draw(wanted.title, wanted.caption, draw, evaluation)
