"""The parts of a page that describe data, and pages about data alone."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kmedist import plot
from kmedist.cluster import progress
from kmedist.cluster.execution import compute
from kmedist.data import Distributions
from kmedist.data.description import as_text, data_facts, fidelity_metrics
from kmedist.data.plain_input import Plain
from kmedist.embedding.feature_selection import sample_points
from kmedist.embedding.gram import gram
from kmedist.errors import warn, withholding_warnings
from kmedist.plot.canvas import COLOURS, axes, column_names, sampled, sampled_rows
from kmedist.plot.similarity import MOST_MAPPED_BAGS
from kmedist.report.comparison import Comparison
from kmedist.report.page import Page

_MOST_COLUMNS, _SAMPLE_ROWS = 24, 16384
_OF_READING = ("transformed", "left_out", "n_dropped_rows", "n_dropped_bags", "n_imputed")
_MMD_KINDS = {
    "exact": "The MMD is exact.",
    "estimated": "The MMD is estimated, with features that played no part in choosing the summary.",
    "bound": "The MMD is a bound: that of the merge, plus those of its parts.",
}


def data_page(data: Any) -> Page:
    page = Page(
        f"{type(data).__name__} at a glance", f"{len(data):,} bags of {data.sizes.sum():,} points"
    )
    add_bags(page, data, "auto")
    if hasattr(data, "error"):
        page.approximation = approximation_of(data.features, data.error)
    return page


def squashed_page(summary: Any, source: Any) -> Page:
    fidelity = summary.fidelity
    page = Page("Squashed data", repr(summary), notes=["How faithful it is was not measured."])
    if fidelity:
        page.subtitle = (
            f"{fidelity['n_rows']:,} rows became {fidelity['n_kept']:,}: {fidelity['compression_rows']:,.1f}× fewer, "
            f"in {fidelity['compression_bytes']:,.1f}× fewer bytes"
        )
        page.comparison = Comparison("summary", *fidelity_metrics(fidelity))
        page.notes = ["The random sample has as many rows as the summary."]
        page.approximation = _MMD_KINDS[fidelity["mmd_kind"]]
    caption = "A dot's area shows its weight." + " The source is in grey." * (source is not None)
    page.draw("The summary", caption, plot.squashed, summary, source)
    if source is not None:
        _check_source(source, fidelity)
        add_data(page, source)
    page.facts["Summary"] = data_facts(summary) | {"n_columns": None}
    return page


def _check_source(source: Any, fidelity: Any) -> None:
    if hasattr(source, "sizes"):
        count = source.sizes.sum()
    else:
        count = len(source) if source.weights is None else int(compute(source.weights > 0).sum())
    if fidelity and count != fidelity["n_rows"]:
        warn(
            "other-source",
            f"The summary was made from {fidelity['n_rows']:,} rows, and this source has {count:,}. "
            "Its fidelity is to the former.",
        )


def add_bags(page: Page, data: Any, kernel: Any) -> None:
    """Their pictures and their description."""
    shown, rows = data, sampled(len(data), MOST_MAPPED_BAGS)
    some = f" From a sample of {len(rows):,} of the {len(data):,} bags." * (len(rows) < len(data))
    if isinstance(data, Distributions):
        with withholding_warnings(), progress.stage("Comparing bags"), progress.listening(None):
            shown = gram(data[rows], kernel=kernel, features="auto")
    caption = (
        "Each dot is a bag, and bags that are alike lie close. Labels play no part in placing them."
    )
    page.draw("A map of the bags", caption + some, plot.bag_map, shown)
    page.draw(
        "Distances between bags",
        f"Bright pairs are alike.{some and ' From the bags of the map.'}",
        plot.gram_heatmap,
        shown,
        distances=True,
    )
    if np.ptp(data.sizes):
        page.draw("Bag sizes", "A small bag has a noisy embedding.", _sizes, data.sizes)
    add_data(page, data)


def _sizes(sizes: np.ndarray, ax: Axes) -> None:
    if is_wide := sizes.max() > 50 * sizes.min():
        edges = np.unique(np.geomspace(sizes.min(), sizes.max() + 1, 30).round())
    else:
        step = np.ptp(sizes) // 30 + 1
        edges = np.arange(sizes.min() - 0.5, sizes.max() + step, step)
    axes(ax).stairs(np.histogram(sizes, edges)[0], edges, fill=True, color=COLOURS[0])
    ax.set(xlabel="points in a bag", ylabel="bags", xscale="log" if is_wide else "linear")


def add_data(page: Page, data: Any) -> None:
    """Of a collection or a plain table."""
    if hasattr(data, "sizes"):
        facts = data_facts(data) | {"approximation_error": None}
        sample = sample_points(data, 0) if isinstance(data, Distributions) else None
    else:
        table: Any = Plain.of(data)
        facts = {"n_rows": len(table.values), "n_columns": table.values.shape[1]}
        sample = sampled_rows(table.values, table.bag_weights, _SAMPLE_ROWS)
    if getattr(data, "bag_weights", None) is not None and (data.bag_weights != 1).any():
        facts["total_bag_weight"] = float(data.bag_weights.sum())
    read = getattr(data, "summary", None) or {}
    facts |= {name: read.get(name) or None for name in _OF_READING} | {"columns": None}
    page.facts = {"Data": facts} | page.facts
    if sample is not None and sample[1].any():
        names = column_names(data.columns, sample[0].shape[1])
        levels = np.quantile(
            sample[0], [0.05, 0.5, 0.95], axis=0, weights=sample[1], method="inverted_cdf"
        )
        page.columns = [
            [name, *map(as_text, own)] for name, own in zip(names, levels.T.tolist(), strict=True)
        ]
        page.columns_note = (
            "Quantiles of a sample of the points, with their weights, and after any transform."
        )
        if len(names) > _MOST_COLUMNS:
            del page.columns[_MOST_COLUMNS:]
            page.columns_note += f" {len(names) - _MOST_COLUMNS:,} more columns are not shown."


def approximation_of(features: Any, error: float) -> str:
    if features is None:
        return "The kernel is exact."
    kind = {"random": "random features", "nystrom": "Nyström features"}.get(
        features.name, "features"
    )
    return (
        f"The kernel is approximated by {features.n_components:,} {kind}. On a sample, their Gram matrix is "
        f"{as_share(error)} off the exact one."
    )


def as_share(error: float) -> str:
    return "under 0.01%" if error < 1e-4 else f"{error:.2%}"
