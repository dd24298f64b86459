"""The parts of a page that describe data, and pages about data alone."""

import numpy as np
from matplotlib.axes import Axes

from kmedist import plot
from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions, Embeddings, Gaussians, Gram
from kmedist.data.coreset import Coreset
from kmedist.data.description import Facts, data_facts, fidelity_metrics, format_fact
from kmedist.data.recipes import Recipe
from kmedist.data.table import Table
from kmedist.embedding.bag_map import MOST_MAPPED_BAGS
from kmedist.embedding.feature_selection import sample_points
from kmedist.embedding.gram import gram
from kmedist.errors import warn, withholding_warnings
from kmedist.plot.canvas import prepare_axes
from kmedist.plot.colours import COLOURS
from kmedist.plot.names import column_names
from kmedist.plot.sampling import sample_positions, sample_rows
from kmedist.report.approximation import describe_approximation
from kmedist.report.comparison import Comparison
from kmedist.report.page import Page
from kmedist.typing import KernelLike

_MOST_COLUMNS = 24
_SAMPLE_ROWS = 16384
_SIZE_BINS = 30
_READING_FACTS = ("transformed", "left_out", "n_dropped_rows", "n_dropped_bags", "n_imputed")
_MMD_KINDS = {
    "exact": "The MMD is exact.",
    "estimated": "The MMD is estimated, with features that played no part in choosing the summary.",
    "bound": "The MMD is a bound: that of the merge, plus those of its parts.",
}


def data_page(data: Collection) -> Page:
    """The page about a collection that has no labels to predict."""
    subtitle = f"{len(data):,} bags of {data.sizes.sum():,} points"
    page = Page(f"{type(data).__name__} at a glance", subtitle)
    page.notes = preparation_notes(data.recipe)
    add_bags(page, data, "auto")
    if isinstance(data, Embeddings | Gram):
        page.approximation = describe_approximation(data.features, data.error)
    return page


def squashed_page(summary: Coreset | Bags | Gaussians, source: Collection | Table | None) -> Page:
    """The page about a squashed set: how faithful it is, and how it lies over its source."""
    fidelity = summary.fidelity
    page = Page("Squashed data", repr(summary), notes=["How faithful it is was not measured."])
    if fidelity:
        page.subtitle = (
            f"{fidelity['n_rows']:,} rows became {fidelity['n_kept']:,}: "
            f"{fidelity['compression_rows']:,.1f}× fewer, "
            f"in {fidelity['compression_bytes']:,.1f}× fewer bytes"
        )
        page.comparison = Comparison("summary", *fidelity_metrics(fidelity))
        page.notes = ["The random sample has as many rows as the summary."]
        page.approximation = _MMD_KINDS[fidelity["mmd_kind"]]
    caption = "A dot's area shows its weight."
    if source is not None:
        caption += " The source is in grey."
    page.draw("The summary", caption, plot.squashed, summary, source)
    if source is not None:
        if fidelity:
            _warn_of_other_source(source, fidelity["n_rows"])
        add_data(page, source)
    page.facts["Summary"] = data_facts(summary) | {"n_columns": None}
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


def preparation_notes(recipe: Recipe | None) -> list[str]:
    """Sentences that name any compensation, transform and thinning."""
    recipe = recipe or {}
    columns: dict[str, list[str]] = {}
    for name, function in (recipe.get("transform") or {}).items():
        columns.setdefault(function, []).append(name)
    notes = [
        f"The transform {function} was applied to {format_fact(names)}."
        for function, names in columns.items()
    ]
    if recipe.get("compensate"):
        notes.insert(0, "Each file was compensated by its own spillover matrix.")
    if "thin" in recipe:
        notes.append(f"Each bag was thinned to at most {recipe['thin']['size']:,} random points.")
    return notes


def add_bags(page: Page, data: Collection, kernel: KernelLike) -> None:
    """Add pictures of how the bags compare under a kernel, and then their description."""
    rows = sample_positions(len(data), MOST_MAPPED_BAGS)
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
        page.draw("Bag sizes", "A small bag has a noisy embedding.", _draw_sizes, data.sizes)
    add_data(page, data)


def _draw_sizes(sizes: np.ndarray, ax: Axes) -> None:
    """Draw a histogram of the bags' sizes, on a logarithmic axis if they differ widely."""
    if sizes.max() > 50 * sizes.min():
        scale = "log"
        edges = np.unique(np.geomspace(sizes.min(), sizes.max() + 1, _SIZE_BINS).round())
    else:
        scale = "linear"
        step = np.ptp(sizes) // _SIZE_BINS + 1
        edges = np.arange(sizes.min() - 0.5, sizes.max() + step, step)
    counts, _ = np.histogram(sizes, edges)
    prepare_axes(ax).stairs(counts, edges, fill=True, color=COLOURS[0])
    ax.set(xlabel="points in a bag", ylabel="bags", xscale=scale)


def add_data(page: Page, data: Collection | Table) -> None:
    """Add facts about a collection or a table, and the quantiles of its columns if it has rows."""
    page.facts = {"Data": _facts_of(data)} | page.facts
    if isinstance(data, Table):
        points, weights = sample_rows(data.values, data.weights, _SAMPLE_ROWS)
    elif isinstance(data, Distributions):
        points, weights = sample_points(data, 0)
    else:
        return
    if weights.any():
        _add_quantiles(page, column_names(data.columns, points.shape[1]), points, weights)


def _facts_of(data: Collection | Table) -> Facts:
    """The data's size and how it was read. Facts that the page gives elsewhere are None."""
    facts: Facts
    if isinstance(data, Table):
        facts = {"n_rows": len(data), "n_columns": data.n_columns}
    else:
        facts = data_facts(data) | {"approximation_error": None, "columns": None}
        if data.bag_weights is not None and (data.bag_weights != 1).any():
            facts["total_bag_weight"] = float(data.bag_weights.sum())
    summary = data.summary or {}
    return facts | {name: summary.get(name) or None for name in _READING_FACTS}


def _add_quantiles(page: Page, names: list[str], points: np.ndarray, weights: np.ndarray) -> None:
    """Fill the page's table of columns from a weighted sample."""
    levels = [0.05, 0.5, 0.95]
    quantiles = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
    rows = [
        [name, *map(format_fact, values)]
        for name, values in zip(names, quantiles.T.tolist(), strict=True)
    ]
    page.columns = rows[:_MOST_COLUMNS]
    page.columns_note = (
        "Quantiles of a sample of the points, with their weights, and after any transform."
    )
    if len(rows) > _MOST_COLUMNS:
        page.columns_note += f" {len(rows) - _MOST_COLUMNS:,} more columns are not shown."
