"""The parts of a page that describe a fitted model, and pages about a model alone."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kmedist import plot
from kmedist.cluster import progress
from kmedist.cluster.execution import compute
from kmedist.errors import withholding_warnings
from kmedist.models.description import model_facts
from kmedist.plot.canvas import COLOURS, axes, column_names, plain, sampled
from kmedist.report.data_pages import approximation_of, as_share
from kmedist.report.page import Page
from kmedist.tasks.predictions import final_model

_MOST_COLUMNS, _EXPLAINED_POINTS, _HEAD_POINTS = 12, 200_000, 10_000


def model_page(model: Any, note: str) -> Page:
    page = Page("A fitted model", type(model).__name__, notes=[note])
    add_model(page, model, "Model")
    return page


def add_model(page: Page, model: Any, heading: str) -> None:
    if hasattr(model, "cv_results_"):
        page.draw(
            "The search",
            "Scores on held-out training bags. The choice is framed.",
            plot.tuning,
            model,
        )
    final, facts = final_model(model), model_facts(model)
    if len(getattr(final, "duality_gaps_", ())) > 3:
        page.draw(
            "The solver",
            "The gap bounds how far the fit is from the best possible.",
            plot.convergence,
            final,
        )
    page.facts[heading] = facts | dict.fromkeys(
        ("approximation_error", "level2_error", "columns", "task")
    )
    if "solver" in facts:
        page.facts[heading]["level2"] = facts["level2"] or "linear"
    page.approximation = approximation_of(final.features_, facts["approximation_error"] or 0.0)
    if facts.get("level2_error"):
        page.approximation += (
            f" The kernel that the solver sees is a further {as_share(facts['level2_error'])} off."
        )


def add_explanation(page: Page, model: Any, bags: Any, target: Any) -> None:
    """From a sample of the bags. ``target`` is as for ``explain``."""
    some = bags[sampled(len(bags), int(np.clip(_EXPLAINED_POINTS // bags.sizes.mean(), 16, 1024)))]
    with withholding_warnings(), progress.stage("Explaining"), progress.listening(None):
        found = model.explain(some, top=1, target=target)
        listed = found.columns["column"].tolist() if bags.n_columns > 1 else [0]
    names, of = (
        column_names(bags.columns, bags.n_columns),
        "" if target is None else f" for {target}",
    )
    ranked = [names[each] if isinstance(each, int) else each for each in listed]
    if bags.n_columns > 1:
        caption = f"How much the scores{of} change when each bag takes a column from another bag."
        page.draw(
            "The columns that matter",
            caption,
            _importance,
            ranked,
            found.columns["importance"].to_numpy(),
        )
    if some.sizes.max() > 1:
        scores = found.bags["score"].to_numpy() * (-1 if model.task == "anomaly" else 1)
        one = some[
            [
                np.where(
                    some.sizes >= np.clip(np.median(some.sizes), 2, 100), scores, -np.inf
                ).argmax()
            ]
        ]
        varies = dict(
            zip(names, np.ptp(compute(one.samples[:_HEAD_POINTS]), axis=0) > 0, strict=True)
        )
        columns = sorted(ranked, key=lambda name: not varies[name])[:2]
        caption = "The points of the bag with the highest score in a sample. That score is their weighted mean."
        page.draw(
            "The points that matter",
            caption,
            plot.contributions,
            model,
            one,
            columns=columns,
            target=target,
        )


def _importance(names: list[str], importances: np.ndarray, ax: Axes) -> None:
    count = min(len(names), _MOST_COLUMNS)
    axes(ax).barh(-np.arange(count), importances[:count], color=COLOURS[0])
    ax.set_yticks(-np.arange(count), list(map(plain, names[:count])))
    ax.set(xlabel="change in the score")
