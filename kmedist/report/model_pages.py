"""The parts of a page that describe a fitted model, and pages about a model alone."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from kmedist import plot
from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data import Bags, Distributions
from kmedist.errors import withholding_warnings
from kmedist.model_selection.view_weights import views_text, weighty_views
from kmedist.models.base import Model
from kmedist.models.description import model_facts
from kmedist.plot.canvas import prepare_axes
from kmedist.plot.colours import COLOURS
from kmedist.plot.names import as_label, column_names
from kmedist.plot.sampling import sample_positions
from kmedist.report.approximation import describe_approximation, describe_level2_error
from kmedist.report.data_pages import preparation_notes
from kmedist.report.page import Page
from kmedist.tasks import task_of
from kmedist.tasks.outputs import final_model

_MOST_COLUMNS = 12
_EXPLAINED_POINTS = 200_000
# This many of a bag's points are read to see which of its columns vary.
_HEAD_POINTS = 10_000
_FACTS_SHOWN_ELSEWHERE = ("approximation_error", "level2_error", "columns", "task")


def model_page(model: Model, note: str) -> Page:
    """The page about a fitted model, when there is no data to score it on."""
    page = Page("A fitted model", type(model).__name__, notes=[note])
    page.notes += preparation_notes(model.recipe_)
    if hasattr(model, "views_"):
        add_views(page, model.views_, n_fits=1)
    add_model(page, model, "Model")
    return page


def add_views(page: Page, views: pd.DataFrame, n_fits: int) -> None:
    """Add the views that have weight, from the mean of some fits' ``views_``."""
    shown = weighty_views(views)
    page.views = shown.to_dict("records")
    if shown.empty:
        page.views_note = views_text(views)
        return
    page.views_note = (
        f"The model looks at each bag in {len(views)} ways, and weighs them by how well they "
        "predict held-out bags. A view's error alone is 1 if it does no better than a constant "
        "guess. Views overlap, so one with little weight may still see the difference."
    )
    if n_fits > 1:
        page.views_note += " Figures are means over the folds."


def add_model(page: Page, model: Model, heading: str) -> None:
    """Add pictures of a model's search and solver, its facts, and how exact its kernel is."""
    final = final_model(model)
    if hasattr(model, "cv_results_"):
        caption = "Scores on held-out training bags. The choice is framed."
        page.draw("The search", caption, plot.tuning, model)
    if len(getattr(final, "duality_gaps_", ())) > 3:
        caption = "The gap bounds how far the fit is from the best possible."
        page.draw("The solver", caption, plot.convergence, final)
    facts = model_facts(model)
    page.facts[heading] = facts | dict.fromkeys(_FACTS_SHOWN_ELSEWHERE)
    if "solver" in facts and facts["level2"] is None:
        page.facts[heading]["level2"] = "linear"
    error = facts["approximation_error"] or 0.0
    page.approximation = describe_approximation(final.features_, error)
    if facts.get("level2_error"):
        page.approximation += f" {describe_level2_error(facts['level2_error'])}"


def add_explanation(
    page: Page, model: Model, bags: Distributions, target: str | float | None
) -> None:
    """Add pictures of the columns and points that give a sample of the bags their scores.

    ``target`` is as for ``explain``.
    """
    n_explained = int(np.clip(_EXPLAINED_POINTS // bags.sizes.mean(), 16, 1024))
    sample = bags[sample_positions(len(bags), n_explained)]
    with withholding_warnings(), progress.stage("Explaining"), progress.listening(None):
        explanation = model.explain(sample, top=1, target=target)
        # The table of columns is computed when it is first asked for.
        ranking = explanation.columns["column"].tolist() if bags.n_columns > 1 else [0]
    names = column_names(bags.columns, bags.n_columns)
    ranked_names = [names[column] if isinstance(column, int) else column for column in ranking]
    if bags.n_columns > 1:
        subject = "the scores" if target is None else f"the scores for {target}"
        caption = f"How much {subject} change when each bag takes a column from another bag."
        importances = explanation.columns["importance"].to_numpy()
        page.draw("The columns that matter", caption, _draw_importances, ranked_names, importances)
    if isinstance(sample, Bags) and sample.sizes.max() > 1:
        scores = explanation.bags["score"].to_numpy() * task_of(model).score_sign
        bag = _highest_scoring(sample, scores)
        page.draw(
            "The points that matter",
            "The points of the bag with the highest score in a sample. "
            "That score is their weighted mean.",
            plot.contributions,
            model,
            bag,
            columns=_columns_to_show(bag, names, ranked_names),
            target=target,
        )


def _highest_scoring(bags: Bags, scores: np.ndarray) -> Bags:
    """The one bag that scores highest, among those with enough points to make a picture."""
    is_large = bags.sizes >= np.clip(np.median(bags.sizes), 2, 100)
    return bags[[np.where(is_large, scores, -np.inf).argmax()]]


def _columns_to_show(bag: Bags, names: list[str], ranked_names: list[str]) -> list[str]:
    """The two most important columns, passing over any that are constant within the bag."""
    ranges = np.ptp(compute(bag.samples[:_HEAD_POINTS]), axis=0)
    varies = dict(zip(names, ranges > 0, strict=True))
    # Covariates are ranked too, but a point has none.
    columns = [name for name in ranked_names if name in varies]
    return sorted(columns, key=lambda name: not varies[name])[:2]


def _draw_importances(names: list[str], importances: np.ndarray, ax: Axes) -> None:
    """Draw a bar for each of the first columns, from the top down."""
    n_shown = min(len(names), _MOST_COLUMNS)
    places = -np.arange(n_shown)
    prepare_axes(ax).barh(places, importances[:n_shown], color=COLOURS[0])
    ax.set_yticks(places, [as_label(name) for name in names[:n_shown]])
    ax.set(xlabel="change in the score")
