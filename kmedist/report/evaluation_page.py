"""The page about an evaluation: its scores, its predictions, the data and the model."""

from collections.abc import Sequence
from typing import Any

from kmedist import plot
from kmedist.comparison.labelling import class_of_cases
from kmedist.data import Distributions
from kmedist.data.description import preparation_notes
from kmedist.data.recipes import recipe_of
from kmedist.errors import KmedistWarning
from kmedist.learn.evaluation.baselines import COVARIATES_ALONE
from kmedist.learn.evaluation.result import Evaluation
from kmedist.learn.labels import output_names
from kmedist.learn.model import Model
from kmedist.learn.smm import SupportMeasureMachine
from kmedist.report.comparison_page import add_regions_of_labels
from kmedist.report.data_pages import add_bags
from kmedist.report.methods import evaluation_methods
from kmedist.report.model_pages import MAX_PLOTTED_OUTPUTS, add_explanation, add_model
from kmedist.report.page import Page, Picture, check_report_path
from kmedist.typing import KernelLike, PathLike

# A permutation test shows skill with a p-value up to this.
_SKILL_LEVEL = 0.05


def save_evaluation_report(
    evaluation: Evaluation,
    path: PathLike,
    overwrite: bool,
    call: str,
    warnings: Sequence[KmedistWarning],
) -> None:
    """Write an evaluation's page, with the ``call`` that made it and the warnings that it gave."""
    check_report_path(path, overwrite, evaluation.details.bags.input_paths)
    evaluation_page(evaluation).save(path, call, warnings)


def evaluation_page(evaluation: Evaluation) -> Page:
    """Make the page about an evaluation. Its task says which metrics and plots there are."""
    details = evaluation.details
    data = details.bags
    model = details.model
    page = Page.from_summary(evaluation.summarize())
    page.notes += preparation_notes(recipe_of(model) or data.recipe)
    page.methods = evaluation_methods(evaluation)
    _add_predictions(page, evaluation, len(output_names(data)))
    if details.views is not None and isinstance(data, Distributions):
        covariates = model.covariate_names or None
        add_regions_of_labels(page, data, output_names(data)[0], covariates, details.is_prefit)
    explainable = details.explainable_fit()
    kernel: KernelLike = "auto"
    if explainable is not None:
        smm, tested = explainable
        _add_explanation_if_skilled(page, evaluation, smm, tested)
        kernel = smm.kernel_
    # Only points need a kernel to be compared, and embeddings bring their own.
    add_bags(page, data, kernel)
    if not isinstance(model, Model):
        page.facts["Model"] = {"estimator": " ".join(repr(model).split())}
    elif details.is_prefit:
        add_model(page, model, "Model")
    else:
        add_model(page, model, "Model, as fitted in the last fold")
    return page


def _add_explanation_if_skilled(
    page: Page, evaluation: Evaluation, model: SupportMeasureMachine[Any], tested: Distributions
) -> None:
    """Explain the model as far as it has shown skill. Beyond that, pictures would show noise."""
    trivial = evaluation.details.outcome.trivial_name
    if _may_be_no_better(evaluation, trivial):
        caption = (
            "On held-out bags the model did not do clearly better than guessing, so whatever it "
            "relies on may be noise."
        )
        page.pictures.append(Picture("No columns or points are singled out", caption, ""))
        return
    with_points = not _may_be_no_better(evaluation, COVARIATES_ALONE)
    target = model.fit_.calibration.default_target(
        class_of_cases(evaluation.classes, evaluation.positive)
    )
    add_explanation(page, model, tested, target, with_points)
    if not with_points:
        caption = "On held-out bags the points did not clearly add to the covariates."
        page.pictures.append(Picture("No points are singled out", caption, ""))


def _may_be_no_better(evaluation: Evaluation, baseline: str) -> bool:
    """Say whether neither the leading metric's interval nor a p-value shows a gain on a baseline.

    Without that baseline, as in a cohort of one class, nothing speaks against the model.
    """
    if baseline not in evaluation.differences:
        return False
    if evaluation.pvalue is not None and evaluation.pvalue <= _SKILL_LEVEL:
        return False
    for key, metric in evaluation.details.outcome.metrics.items():
        gain = evaluation.differences[baseline].get(key)
        if gain is not None and metric.direction:
            _, low, high = gain
            return min(metric.direction * low, metric.direction * high) <= 0
    return True


def _add_predictions(page: Page, evaluation: Evaluation, n_outputs: int) -> None:
    """Draw the plots of held-out predictions that the evaluation's task asks for."""
    for wanted in evaluation.details.outcome.plots:
        if wanted.needs_metric and evaluation.metrics.get(wanted.needs_metric) is None:
            continue
        draw = wanted.draw or getattr(plot, wanted.name)
        if wanted.is_per_output:
            for output in range(min(MAX_PLOTTED_OUTPUTS, n_outputs)):
                page.draw(wanted.title, wanted.caption, draw, evaluation, target=output)
        else:
            page.draw(wanted.title, wanted.caption, draw, evaluation)
