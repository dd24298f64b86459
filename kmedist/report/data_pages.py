"""Pages about data alone, and the sections on data that other pages have too."""

import numpy as np

from kmedist import plot
from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions, Embeddings, Gaussians, Gram
from kmedist.data.coreset import Coreset
from kmedist.data.description import data_facts, preparation_notes, summarize_fidelity
from kmedist.data.table import Table
from kmedist.embedding.bag_map import MAX_MAPPED_BAGS
from kmedist.embedding.pairwise import gram
from kmedist.embedding.space_fitting import sample_points
from kmedist.errors import warn, withholding_warnings
from kmedist.kernels.features import FeatureMap
from kmedist.plot.canvas import column_names, sample_positions, sample_rows
from kmedist.plot.similarity import bag_sizes
from kmedist.report.page import Page
from kmedist.summary import Entry, Facts, SummaryTable, format_fact
from kmedist.typing import KernelLike

MAX_LISTED_COLUMNS = 24
_SAMPLE_ROWS = 16384
_READING_FACTS = ("transformed", "left_out", "n_dropped_rows", "n_dropped_bags", "n_imputed")
_FEATURE_TITLES = {"random": "random features", "nystrom": "Nyström features"}


def data_page(data: Collection) -> Page:
    """Make the page about a collection that has no labels to predict."""
    subtitle = f"{len(data):,} bags of {data.sizes.sum():,} points"
    page = Page(f"{type(data).__name__} at a glance", subtitle)
    page.notes = preparation_notes(data.recipe)
    add_bags(page, data, "auto")
    if isinstance(data, Embeddings | Gram):
        page.approximation = describe_approximation(data.features, data.error)
    return page


def squashed_page(squashed: Coreset | Bags | Gaussians, source: Collection | Table | None) -> Page:
    """Make the page about a squashed set: how faithful it is, and how it lies over its source."""
    fidelity = squashed.fidelity
    if fidelity:
        page = Page.from_summary(summarize_fidelity(fidelity))
    else:
        page = Page("Squashed data", repr(squashed), notes=["How faithful it is was not measured."])
    caption = "A dot's area shows its weight."
    if source is not None:
        caption += " The source is in grey."
    page.draw("The summary", caption, plot.squashed, squashed, source)
    if source is not None:
        if fidelity:
            _warn_of_other_source(source, fidelity["n_rows"])
        add_data(page, source)
    page.facts["Summary"] = data_facts(squashed) | {"n_columns": None}
    return page


def _warn_of_other_source(source: Collection | Table, n_squashed: int) -> None:
    """Warn if the source does not have as many rows as were squashed."""
    if isinstance(source, Collection):
        n_rows = int(source.sizes.sum())
    elif source.weights is None:
        n_rows = len(source)
    else:
        n_rows = int(compute(source.weights > 0).sum())
    if n_rows != n_squashed:
        warn(
            "other-source",
            f"The summary was made from {n_squashed:,} rows, and this source has {n_rows:,}. "
            "Its fidelity is to the former.",
        )


def add_bags(page: Page, data: Collection, kernel: KernelLike) -> None:
    """Add a map and a heatmap of the bags under ``kernel``, their sizes, and the data's facts."""
    rows = sample_positions(len(data), MAX_MAPPED_BAGS)
    compared = data
    if isinstance(data, Distributions):
        with withholding_warnings(), progress.stage("Comparing bags"), progress.listening(None):
            compared = gram(data[rows], kernel=kernel, features="auto")
    map_caption = (
        "Each dot is a bag, and bags that are alike lie close. Labels play no part in placing them."
    )
    heatmap_caption = "Bright pairs are alike."
    if len(rows) < len(data):
        map_caption += f" From a sample of {len(rows):,} of the {len(data):,} bags."
        heatmap_caption += " From the bags of the map."
    page.draw("A map of the bags", map_caption, plot.bag_map, compared)
    page.draw(
        "Distances between bags", heatmap_caption, plot.gram_heatmap, compared, distances=True
    )
    if data.sizes.min() < data.sizes.max():
        page.draw("Bag sizes", "A small bag has a noisy embedding.", bag_sizes, data.sizes)
    add_data(page, data)


def add_data(page: Page, data: Collection | Table) -> None:
    """Add facts about a collection or a table, and the quantiles of its columns if it has rows."""
    page.facts = {"Data": _page_facts(data)} | page.facts
    if isinstance(data, Table):
        points, weights = sample_rows(data.values, data.weights, _SAMPLE_ROWS)
    elif isinstance(data, Distributions):
        points, weights = sample_points(data, 0)
    else:
        return
    if weights.any():
        names = column_names(data.columns, points.shape[1])
        page.columns = _quantile_table(names, points, weights)


def _page_facts(data: Collection | Table) -> Facts:
    """Gather the data's size and how it was read. Facts that a page gives elsewhere are None."""
    facts: Facts
    if isinstance(data, Table):
        facts = {"n_rows": len(data), "n_columns": data.n_columns}
    else:
        facts = data_facts(data) | {"approximation_error": None, "columns": None}
        if data.bag_weights is not None and (data.bag_weights != 1).any():
            facts["total_bag_weight"] = float(data.bag_weights.sum())
    reading = data.summary or {}
    return facts | {name: reading.get(name) or None for name in _READING_FACTS}


def _quantile_table(names: list[str], points: np.ndarray, weights: np.ndarray) -> SummaryTable:
    """Tabulate three quantiles of each column of a weighted (n, d) sample."""
    levels = [0.05, 0.5, 0.95]
    quantiles = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
    rows = [
        [Entry(name), *(Entry(format_fact(value)) for value in values)]
        for name, values in zip(names, quantiles.T.tolist(), strict=True)
    ]
    note = "Quantiles of a sample of the points, with their weights, and after any transform."
    if len(rows) > MAX_LISTED_COLUMNS:
        note += f" {len(rows) - MAX_LISTED_COLUMNS:,} more columns are not shown."
    headings = ["column", "5%", "median", "95%"]
    return SummaryTable("columns", "", headings, rows[:MAX_LISTED_COLUMNS], note)


def describe_approximation(
    features: FeatureMap | None, error: float, level2_error: float | None = None
) -> str:
    """Say which features stand for the kernel, and the relative error of their Gram matrix."""
    sentences = []
    if features is None:
        sentences.append("The kernel is exact.")
    # Views stand for no one kernel, so they have no error.
    elif features.is_mean_embedding:
        title = _FEATURE_TITLES.get(features.name, "features")
        sentences.append(
            f"The kernel is approximated by {features.n_components:,} {title}. On a sample, their "
            f"Gram matrix is {_format_error(error)} off the exact one."
        )
    if level2_error:
        sentences.append(
            f"The kernel that the solver sees is a further {_format_error(level2_error)} off."
        )
    return " ".join(sentences)


def _format_error(error: float) -> str:
    return "under 0.01%" if error < 1e-4 else f"{error:.2%}"
