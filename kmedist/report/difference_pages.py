"""The page about a comparison, and the regions on an evaluation's page."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from kmedist import plot
from kmedist.comparison.columns import Numbers
from kmedist.comparison.inputs import as_inputs
from kmedist.comparison.result import Findings, change_texts, faithfulness_text
from kmedist.data import Distributions
from kmedist.data.covariates import CovariateNames, covariate_names
from kmedist.errors import KmedistError, withholding_warnings
from kmedist.plot.canvas import add_legend, prepare_axes
from kmedist.plot.colours import class_colours
from kmedist.plot.names import as_label
from kmedist.report.data_pages import preparation_notes
from kmedist.report.page import Page, TextTable
from kmedist.tasks.targets import output_names

_MOST_COLUMNS = 24
_MOST_DRAWN_COLUMNS = 3
_PERMUTATIONS = 999
_REGIONS_NOTE = (
    "A region is a population of similar points, and its rule is a short description of it. "
    "Shares have 95% intervals. The regions were chosen for differing, so expect somewhat smaller "
    "differences in new data."
)


def differences_page(result: Findings) -> Page:
    search = result._search
    cohort = search.cohort
    page = Page("Where the distributions differ", result._heading, verdict=result._verdict)
    page.notes = result._notes + preparation_notes(cohort.parts[0].recipe)
    tables = [_regions_table(result, "Regions that differ"), _columns_table(result)]
    page.tables = tables[::-1] if cohort.are_rows else tables
    _draw_regions(page, result)
    numbers = {column.name: i for i, column in enumerate(search.atlas.coding.numbers)}
    changed = result._changed_columns
    changed = changed[~changed["measure"].str.match("correlation|share missing")]
    for name in [name for name in changed["column"] if name in numbers][:_MOST_DRAWN_COLUMNS]:
        caption = "A curve further to the right has higher values."
        if search.design.is_adjusted:
            caption += " These are as observed, with no allowance for groups or covariates."
        page.draw(f"The distribution of {name}", caption, _draw_column, result, numbers[name])
    page.facts["Data"] = {
        "n_bags": None if cohort.are_rows else len(cohort),
        "n_rows" if cohort.are_rows else "n_samples": int(cohort.sizes.sum()),
        "n_columns": len(search.atlas.coding.columns),
    }
    return page


def add_regions_of_labels(page: Page, data: Distributions, covariates: CovariateNames) -> None:
    """Add the regions that go with the bags' first label, or else the reason why there are none."""
    assert data.labels is not None
    title = "Regions that differ"
    if data.labels.ndim > 1:
        title += f" with {output_names(data)[0]}"
        data = data.with_table(replace(data.table, labels=data.labels[:, 0]))
    names = covariate_names(covariates)
    try:
        with withholding_warnings() as warned:
            result = Findings.of(as_inputs(data, None, names), names, _PERMUTATIONS, 0)
    except KmedistError as error:
        if error.retryable:
            raise
        page.tables.append(TextTable("regions", title, [], [], f"Not searched for. {error}"))
        return
    table = _regions_table(result, title)
    notes = [table.note, "They come from all the bags, and play no part in the scores."]
    page.tables.append(table._replace(note=" ".join([*notes, *result._notes, *map(str, warned)])))
    _draw_regions(page, result)


def _regions_table(result: Findings, title: str) -> TextTable:
    rows = [
        [
            (f"{region['region']}. {region['rule']}", faithfulness_text(region)),
            *result._share_texts(region),
            (f"{region['pvalue']:.3g}", f"{region['direction']} in {region['side']}"),
        ]
        for region in result.regions.to_dict("records")
    ]
    shares = [f"share of {side}" for side in result._search.cohort.side_names]
    note = _REGIONS_NOTE if rows else "No region differs significantly."
    return TextTable("regions", title, ["region and rule", *shares, "p"], rows, note)


def _columns_table(result: Findings) -> TextTable:
    changed = result._changed_columns
    rows = []
    for change in changed.head(_MOST_COLUMNS).to_dict("records"):
        value, rest, effect = change_texts(change)
        rows.append(
            [
                (change["column"], change["measure"]),
                (rest, result._rest_of(change["side"])),
                (value, change["side"]),
                (effect, ""),
                (f"{change['pvalue']:.3g}", ""),
            ]
        )
    note = f"{len(changed):,} of the {len(result.columns):,} columns differ significantly."
    if len(changed) > _MOST_COLUMNS:
        note += f" The {_MOST_COLUMNS} strongest are shown."
    headings = ["column and measure", "from", "to", "change", "p"]
    return TextTable("changes", "Columns that differ", headings, rows, note)


def _draw_regions(page: Page, result: Findings) -> None:
    if result.regions.empty:
        return
    caption = "A sample of the points of all sides. Grey ones lie in no region."
    page.draw("A map of the regions", caption, plot.region_map, result)
    caption = "Medians. Red is higher than among all the points, and blue is lower."
    page.draw("What the regions are like", caption, plot.region_profiles, result)
    caption = "Each side's share, with its 95% interval."
    if not result._search.cohort.are_rows:
        caption = "Small dots are bags. Large ones are the sides' means, with 95% intervals."
    page.draw("The regions' shares", caption, plot.region_shares, result)


def _draw_column(result: Findings, position: int, ax: Axes) -> None:
    """Draw each side's cumulative distribution of a column of numbers, as it was observed."""
    search = result._search
    column: Numbers = search.atlas.coding.numbers[position]
    bins = search.tallies.shares[position][:, 1:]
    names = search.cohort.side_names
    prepare_axes(ax)
    pooled = np.cumsum(bins.sum(axis=0))[:-1] / bins.sum()
    first, last = np.searchsorted(pooled, [0.01, 0.98])
    shown = slice(max(first - 1, 0), last + 1)
    for side, colour in enumerate(class_colours(len(names))):
        masses = bins[search.design.sides == side].sum(axis=0)
        below = np.cumsum(masses)[:-1] / (masses.sum() or np.nan)
        style = "steps-post" if column.has_few_values else "default"
        label = as_label(names[side])
        ax.plot(column.cuts[shown], below[shown], color=colour, drawstyle=style, label=label)
    ax.locator_params(axis="x", nbins=5)
    if column.transform is not None:
        ax.set_xscale("symlog", linthresh=float(column.transform.invert(np.ones(1))[0]))
    ax.set(xlabel=as_label(column.name), ylabel="share at or below", ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax)
