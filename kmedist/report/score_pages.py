"""Pages that lead with scores on held-out examples."""

from typing import Any

import pandas as pd
from sklearn.base import clone

from kmedist import plot
from kmedist.cluster import progress
from kmedist.data import Distributions
from kmedist.data.rows import Rows
from kmedist.errors import withholding_warnings
from kmedist.model_selection.cross_validation import CVResult
from kmedist.models.base import Model
from kmedist.models.regressor import output_names
from kmedist.report.comparison import Comparison
from kmedist.report.data_pages import add_bags, add_data
from kmedist.report.model_pages import add_explanation, add_model
from kmedist.report.page import Page
from kmedist.tasks.predictions import final_model

_TITLES = {"anomaly": "Anomaly detection"}
_SEVERAL = "Each figure is the mean over the responses, so those with large units dominate all but R² and coverage."
_MOST_OUTPUTS, _FEW_BAGS = 4, 500


def evaluation_page(found: CVResult) -> Page:
    data, model = found._record.data, found._record.model
    names = output_names(data)
    page = Page(
        _TITLES.get(found.task, found.task.capitalize())
        + f": {', '.join(names)}" * (names[0] != "y0"),
        f"{found._heading.partition(': ')[2]} of {found.n_samples:,} points",
        Comparison("model", found.metrics, found.baselines),
    )
    if found.n_folds > 1:
        grouped = " Groups stayed together." * (data.groups is not None)
        page.notes.append(
            f"Each bag was scored by a model that did not see it, and baselines had the same folds.{grouped}"
        )
    if found._record.is_tuned:
        page.notes.append("The kernels and C were searched for within each fold.")
    if (data.bag_weights != 1).any():
        page.notes.append("Bags count by their weights.")
    page.notes += [_SEVERAL] * (len(names) > 1)
    if found.n_bags < _FEW_BAGS:
        page.notes.append(f"With {found.n_bags:,} bags, small differences may be chance.")
    _add_predictions(page, found)
    is_ours = isinstance(model, Model) and hasattr(final_model(model), "explain")
    if is_ours and isinstance(data, Distributions):
        _add_held_out_explanation(page, found)
    add_bags(page, data, model.kernel_ if is_ours else "auto")
    if isinstance(model, Model):
        add_model(page, model, "Model" + ", as fitted in the last fold" * (found.n_folds > 1))
    else:
        page.facts["Model"] = {"estimator": " ".join(repr(model).split())}
    return page


def _add_predictions(page: Page, found: CVResult) -> None:
    if found.classes is not None:
        caption = "Hits against false alarms as the threshold moves. Nearer the top left is better."
        page.draw(
            "ROC curves",
            caption + " Each class is set against the rest." * (found.positive is None),
            plot.roc,
            found,
        )
    if found.task == "classification":
        page.draw(
            "Confusion", "Bags on the diagonal were predicted rightly.", plot.confusion, found
        )
    elif found.task == "ranking":
        page.draw(
            "Labels and scores", "Higher labels should get higher scores.", plot.residuals, found
        )
    elif found.task == "regression":
        for output in range(min(_MOST_OUTPUTS, len(output_names(found._record.data)))):
            page.draw(
                "Residuals",
                "A good fit leaves an even band about zero.",
                plot.residuals,
                found,
                target=output,
            )


def _add_held_out_explanation(page: Page, found: CVResult) -> None:
    data, model = found._record.data, final_model(found._record.model)
    held_out = found.predictions["fold"].to_numpy()[-found.n_bags :] == found.n_folds - 1
    if model._machine.route == "exact" and model._machine.bags is None:
        # The folds shared one Gram matrix, so this model holds no points.
        with withholding_warnings(), progress.listening(None):
            model = (
                clone(model)
                .set_params(kernel=model.kernel_, features=model.features_)
                .fit(data[~held_out])
            )
    targets = {
        "classification": found.positive,
        "regression": getattr(model, "outputs_", [None])[0],
    }
    add_explanation(page, model, data[held_out], targets.get(found.task))


def conditional_page(model: Any, data: Any, tested: Rows, metrics: Any, baselines: Any) -> Page:
    page = Page(
        "Conditional distributions",
        f"judged on {len(tested):,} rows",
        Comparison("model", metrics, baselines),
        [
            "The baseline, the marginal distribution, is that of all the responses, whatever the input."
        ],
    )
    page.notes += [_SEVERAL] * (len(model.outputs_) > 1)
    found, x = model._distributions_at(tested.x), None
    if model.level2_ is None and tested.x.shape[1] == 1:
        x = pd.Series(tested.x[:, 0], name=(model.space_.columns or ["x"])[0])
    for output in range(min(_MOST_OUTPUTS, len(found.outputs))):
        caption = "About nine in ten of the observed values should lie within the outer band."
        page.draw("Quantiles", caption, plot.quantile_fan, found, x, tested.y, target=output)
        page.draw(
            "Densities",
            "At a few of the rows, from low predictions to high.",
            plot.densities,
            found,
            target=output,
        )
    add_data(page, data)
    add_model(page, model, "Model that was judged")
    return page
