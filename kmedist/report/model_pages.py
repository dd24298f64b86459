"""Pages about a fitted model, and the sections on a model that an evaluation's page has too."""

import re
from dataclasses import replace
from itertools import pairwise, permutations
from typing import Any

import numpy as np
import pandas as pd

from kmedist import plot
from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.conditional.estimator import ConditionalEmbedding
from kmedist.conditional.scoring import ConditionalScores
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.description import preparation_notes
from kmedist.data.table import Table
from kmedist.embedding.space_fitting import asks_for_views
from kmedist.errors import withholding_warnings
from kmedist.learn.kernel_smm import KernelSMM
from kmedist.learn.model import Model
from kmedist.learn.smm import SupportMeasureMachine
from kmedist.learn.tasks import final_model
from kmedist.plot.canvas import column_names, sample_positions
from kmedist.plot.fitting import FittedSearch, column_importances
from kmedist.plot.tiles import Grid
from kmedist.read.names import words_of
from kmedist.report.data_pages import add_data, describe_approximation
from kmedist.report.page import Page

# Of several responses, only the first few get plots.
MAX_PLOTTED_OUTPUTS = 4
# A solver that took fewer steps has no curve worth drawing.
MIN_PLOTTED_STEPS = 4
# About this many points are explained.
_EXPLAINED_POINTS = 200_000
# This many of a bag's points are read to see which of its columns vary.
_HEAD_POINTS = 10_000
# The words by which the names of positions differ: across, and then down.
_NAMED_AXES = {("x", "y"), ("col", "row"), ("column", "row"), ("left", "top")}
_NUMBERED_AXES = {("0", "1"), ("1", "2")}
_NAME_OF_POSITIONS = re.compile(r"(?i)coord|pos|spatial|loc|centroid|xy")
_FACTS_SHOWN_ELSEWHERE = ("approximation_error", "level2_error", "columns", "task")


def model_page(model: Model, note: str) -> Page:
    """Make the page about a fitted model, when there is no data to score it on."""
    notes = [note, *preparation_notes(model.recipe_)]
    summary = model.summarize()
    page = Page.from_summary(
        replace(summary, title="A fitted model", subtitle=type(model).__name__, notes=notes)
    )
    add_model(page, model, "Model")
    return page


def distributions_page(
    model: ConditionalEmbedding, data: Collection | Table, scores: ConditionalScores
) -> Page:
    """Make the page about a conditional model's scores on held-out rows of ``data``."""
    page = Page.from_summary(scores.summary())
    page.notes += preparation_notes(model.recipe_)
    tested = scores.tested
    distributions = scores.distributions
    # A lone input column can be the horizontal axis.
    x = None
    if model.level2_ is None and tested.x.shape[1] == 1:
        x = pd.Series(tested.x[:, 0], name=(model.space_.columns or ["x"])[0])
    for output in range(min(MAX_PLOTTED_OUTPUTS, len(distributions.outputs))):
        caption = "About nine in ten of the observed values should lie within the outer band."
        page.draw(
            "Quantiles", caption, plot.quantile_fan, distributions, x, tested.y, target=output
        )
        caption = "At a few of the rows, from low predictions to high."
        page.draw("Densities", caption, plot.densities, distributions, target=output)
    add_data(page, data)
    add_model(page, model, "Model that was judged")
    return page


def add_model(page: Page, model: Model, heading: str) -> None:
    """Add pictures of a model's search and solver, its facts, and how exact its kernel is."""
    final = final_model(model)
    if isinstance(model, FittedSearch):
        caption = "Scores on held-out training bags. The choice is framed."
        page.draw("The search", caption, plot.tuning, model)
    if isinstance(final, KernelSMM) and len(final.duality_gaps_) >= MIN_PLOTTED_STEPS:
        caption = "The gap bounds how far the fit is from the best possible."
        page.draw("The solver", caption, plot.convergence, final)
    facts = model.facts()
    page.facts[heading] = facts | dict.fromkeys(_FACTS_SHOWN_ELSEWHERE)
    if asks_for_views(final.features_):
        page.facts[heading]["features"] = "views"
    if "solver" in facts and facts["level2"] is None:
        page.facts[heading]["level2"] = "linear"
    page.approximation = describe_approximation(
        final.features_, facts["approximation_error"] or 0.0, facts.get("level2_error")
    )


def add_explanation(
    page: Page,
    model: SupportMeasureMachine[Any],
    bags: Distributions,
    target: str | float | None,
    with_points: bool,
) -> None:
    """Add pictures of the columns that give a sample of the bags their scores, and of the points.

    ``target`` is as for ``explain``.
    """
    n_explained = int(np.clip(_EXPLAINED_POINTS // bags.sizes.mean(), 16, 1024))
    sample = bags[sample_positions(len(bags), n_explained)]
    with withholding_warnings(), progress.stage("Explaining"), progress.listening(None):
        explanation = model.explain(sample, top=1, target=target)
        # The table of columns is computed when it is first asked for.
        ranking = explanation.columns
    names = column_names(bags.columns, bags.n_columns)
    ranked_names = [names[each] if isinstance(each, int) else each for each in ranking["column"]]
    if len(ranking) > 1:
        subject = "the scores" if target is None else f"the scores for {target}"
        caption = f"How much {subject} change when bags exchange a column."
        importances = ranking["importance"].to_numpy()
        page.draw("The columns that matter", caption, column_importances, ranked_names, importances)
    if not with_points or not isinstance(sample, Bags) or sample.sizes.max() == 1:
        return
    scores = explanation.bags["score"].to_numpy() * model.fit_.calibration.shown_sign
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
    positions = _position_columns(bag)
    if positions is not None:
        caption = "The same bag's points at their positions. Red ones raise its score."
        page.draw(
            "Where they lie",
            caption,
            plot.contributions,
            model,
            bag,
            columns=positions,
            target=target,
        )


def _highest_scoring(bags: Bags, scores: np.ndarray) -> Bags:
    """Take the bag that scores highest, among those with enough points to make a picture."""
    is_large = bags.sizes >= np.clip(np.median(bags.sizes), 2, 100)
    return bags[[np.where(is_large, scores, -np.inf).argmax()]]


def _columns_to_show(bag: Bags, names: list[str], ranked_names: list[str]) -> list[str]:
    """Name the two most important columns, passing over any that are constant in the bag."""
    ranges = np.ptp(compute(bag.samples[:_HEAD_POINTS]), axis=0)
    varies = dict(zip(names, ranges > 0, strict=True))
    # Covariates and text are ranked too, but neither is a point's place on an axis.
    columns = dict.fromkeys([*(name for name in ranked_names if name in varies), *names])
    return sorted(columns, key=lambda name: not varies[name])[:2]


def _position_columns(bag: Bags) -> list[str] | None:
    """Name two kept columns that look like positions, by their names or as they form a grid."""
    head = {
        name: compute(values[:_HEAD_POINTS])
        for name, values in bag.kept.items()
        if values.dtype.kind in "iuf"
    }
    varying = [name for name, values in head.items() if pd.Series(values).nunique() > 1]
    for x, y in permutations(varying, 2):
        if _name_across_and_down(x, y):
            return [x, y]
    for x, y in pairwise(varying):
        grid = Grid.from_positions(np.column_stack([head[x], head[y]]))
        if grid is not None and grid.is_compact:
            return [x, y]
    return None


def _name_across_and_down(first: str, second: str) -> bool:
    """Say whether two names differ only as the axes of positions do, like tile_x and tile_y."""
    words = [re.findall(r"[^\W\d_]+|\d+", words_of(name)) for name in (first, second)]
    if len(words[0]) != len(words[1]):
        return False
    differing = [pair for pair in zip(*words, strict=True) if pair[0] != pair[1]]
    if len(differing) != 1:
        return False
    is_numbered = differing[0] in _NUMBERED_AXES and _NAME_OF_POSITIONS.search(first) is not None
    return is_numbered or differing[0] in _NAMED_AXES
